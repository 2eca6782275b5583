"""`ingot.op` eagerly, under PyTorch's compiler, and through export."""

import dataclasses
import enum
import os
import subprocess
import sys
import typing
import warnings
from collections.abc import Callable

import pytest
import torch
import triton
from exporting import agree, compiled, dim
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._dynamo.testing import CompileCounterWithBackend
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import checkpoint
from user_kernels import scale_kernel

import ingot
from ingot._base import switches
from ingot._compiler.triton.anywhere import launch


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def traced(function, **options):
    """Functionalised and partitioned as for Inductor, with no C++ to compile."""
    counter = CompileCounterWithBackend(
        aot_autograd(
            fw_compiler=boxed_nop, partition_fn=min_cut_rematerialization_partition, keep_inference_input_mutations=True
        )
    )
    result = torch.compile(function, backend=counter, fullgraph=True, **options)
    result.graphs = lambda: counter.frame_count
    return result


@ingot.op("test_op::scale")
def scale(x: Tensor, factor: float = 2.0) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    launch(scale_kernel, (triton.cdiv(x.numel(), 64),), x, out, factor, x.numel(), BLOCK=64)
    return out


def _keep_factor(ctx, inputs, output):
    ctx.factor = inputs[1]


scale.register_autograd(lambda ctx, grad: (scale(grad, ctx.factor), None), setup_context=_keep_factor)


@ingot.op("test_op::push", mutates=("cache",))
def push(cache: Tensor | tuple[Tensor, Tensor], row: Tensor, *, at: int) -> None:
    keys, values = cache.unbind() if isinstance(cache, Tensor) else cache
    keys[at], values[at] = row, -row


class Rounding(enum.Enum):
    DOWN = "down"
    UP = "up"


class Bounds(typing.NamedTuple):
    low: float
    high: float


@dataclasses.dataclass(frozen=True)
class Recipe:
    rounding: Rounding
    bounds: Bounds | None
    gain: Tensor
    copies: int = 1
    dtype: torch.dtype = torch.float32


@ingot.op("test_op::cook")
def cook(x: Tensor, recipe: Recipe) -> Tensor:
    y = x * recipe.gain
    y = y.floor() if recipe.rounding is Rounding.DOWN else y.ceil()
    y = y if recipe.bounds is None else y.clamp(*recipe.bounds)
    return y.repeat(recipe.copies).to(recipe.dtype)


class Quantiser:
    def __init__(self, step, device):
        self.step, self.calls, self.largest = step, 0, torch.zeros((), device=device)


@ingot.op("test_op::quantise")
def quantise(x: Tensor, quantiser: Quantiser) -> Tensor:
    quantiser.calls += 1
    quantiser.largest = torch.maximum(quantiser.largest, x.abs().max())
    return (x / quantiser.step).round() * quantiser.step + quantiser.calls


def _keep_quantiser(ctx, inputs, output):
    ctx.quantiser = inputs[1]


quantise.register_autograd(lambda ctx, grad: (quantise(grad, ctx.quantiser), None), setup_context=_keep_quantiser)


@ingot.op("test_op::noise")
def noise(x: Tensor, generator: torch.Generator | None = None) -> Tensor:
    return torch.rand(x.shape, generator=generator, device=x.device)


@ingot.op("test_op::jitter")
def jitter(x: Tensor) -> Tensor:
    return torch.rand_like(x)


def test_a_kernel_has_its_gradient_eagerly_and_compiled_for_all_sizes(device):
    function = traced(lambda x: scale(x.sin(), 3.0).square().sum(), dynamic=True)
    for run in (lambda x: scale(x.sin(), factor=3.0).square().sum(), function):
        for n in (5, 130):
            x = torch.randn(n, 3, device=device, requires_grad=True)
            expected = (3 * x.sin()).square().sum()
            agree((got := run(x), torch.autograd.grad(got, x)), (expected, torch.autograd.grad(expected, x)))
    assert function.graphs() == 1
    torch.library.opcheck(torch.ops.test_op.scale.default, (x, 2.0))


def test_inductor_takes_every_kind_of_argument(device):
    def step(x, cache, recipe, quantiser, generator):
        push(cache, scale(x), at=1)
        return cook(x, recipe), quantise(x, quantiser), noise(x, generator), noise(x, generator)

    def run(function):
        cache, quantiser = torch.zeros(2, 3, 8, device=device), Quantiser(0.5, device)
        recipe = Recipe(Rounding.UP, Bounds(-1.0, 1.0), torch.full((), 3.0, device=device))
        results = function(x, cache, recipe, quantiser, torch.Generator(device).manual_seed(1))
        return results, cache, quantiser.largest, quantiser.calls

    x = torch.randn(8, device=device)
    agree(run(torch.compile(step, fullgraph=True)), run(step), 0)


@pytest.mark.parametrize("split", [False, True])
def test_writes_reach_the_callers_tensors(device, split):
    cache, row = torch.randn(2, 4, 3, device=device), torch.randn(3, device=device)
    expected = cache.clone()
    expected[0, 2], expected[1, 2] = row, -row

    def step(cache, row):
        push(cache.unbind() if split else cache, row, at=2)
        return cache.sum()

    agree((traced(step)(cache, row), cache), (expected.sum(), expected))


def test_a_slice_of_one_layer_of_a_cache_is_written_in_the_right_place(device):
    layers, row = torch.zeros(3, 2, 6, 3, device=device), torch.randn(3, device=device)
    expected = layers.clone()
    expected[1, 0, 3], expected[1, 1, 3] = row, -row
    traced(lambda cache, row: push(cache[:, 2:], row, at=1))(layers[1], row)
    agree(layers, expected)


@pytest.mark.parametrize("write", ["add_", "__iadd__", "mul_", "div_", "fill_"])
def test_deriving_a_fake_leaves_outside_tensors_alone(write):
    outside = torch.randn(3)
    expected = getattr(outside.clone(), write)(3)

    @ingot.op(f"outside::by_{write.strip('_')}")
    def double(x: Tensor) -> Tensor:
        assert getattr(outside, write)(3) is outside
        return x * 2

    x = torch.randn(4)
    torch.testing.assert_close(traced(lambda x: double(x))(x), x * 2)
    torch.testing.assert_close(outside, expected)


def test_an_op_without_results_counts_only_its_real_calls():
    calls = torch.zeros(())

    @ingot.op("outside::counted", mutates=("x",))
    def counted(x: Tensor) -> None:
        calls.add_(1)
        x.mul_(2)

    x = torch.randn(4)
    expected = x * 2
    traced(lambda x: counted(x))(x)
    torch.testing.assert_close(x, expected)
    assert calls.item() == 1


def test_an_eager_write_invalidates_what_autograd_saved(device):
    @ingot.op("test_op::double_", mutates="x")
    def double_(x: Tensor) -> None:
        launch(scale_kernel, (1,), x, x, 2.0, x.numel(), BLOCK=64)

    weight, x = torch.randn(4, device=device, requires_grad=True), torch.randn(4, device=device)
    y = (weight * x).sum()
    double_(x)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.backward()
    with pytest.raises(ingot.InputError, match="writes a tensor that needs a gradient"):
        double_(weight * 2)


def test_enums_and_records_choose_the_graph_but_their_tensors_do_not(device):
    function, x = traced(lambda x, recipe: cook(x, recipe)), torch.randn(9, device=device)
    for gain in (2.0, 7.0):
        recipe = Recipe(Rounding.DOWN, None, torch.full((), gain, device=device))
        agree(function(x, recipe), (x * gain).floor())
    assert function.graphs() == 1
    recipe = Recipe(Rounding.UP, Bounds(-2.0, 1.0), recipe.gain, 2, torch.int32)
    agree(function(x, recipe), (x * 7).ceil().clamp(-2, 1).repeat(2).int())


def test_one_graph_serves_all_objects_and_their_state_moves_on(device):
    def step(x, quantiser):
        quantise(2 * x.detach(), quantiser)
        return quantise(x, quantiser) * quantiser.largest.clone()

    function = traced(step)
    for step_size in (0.25, 0.5, 1.0):
        ours, theirs = Quantiser(step_size, device), Quantiser(step_size, device)
        for _ in range(2):
            x = torch.randn(6, device=device, requires_grad=True)
            got, expected = function(x, ours), step(x, theirs)
            agree((got, torch.autograd.grad(got.sum(), x)), (expected, torch.autograd.grad(expected.sum(), x)))
            ours.step = theirs.step = 0.125
        assert ours.calls == theirs.calls == 6
        agree(ours.largest, theirs.largest)
    assert function.graphs() == 1


def test_generators_give_eager_s_numbers_with_no_recompile(device):
    def draws(x, generator):
        return x * noise(x.detach(), generator) - x * noise(x.detach(), generator)

    function, x = traced(draws), torch.randn(16, device=device, requires_grad=True)
    for seed in range(3):
        ours, theirs = (torch.Generator(device).manual_seed(seed) for _ in range(2))
        agree([function(x, ours), function(x, ours)], [draws(x, theirs), draws(x, theirs)])
    assert function.graphs() == 1


@pytest.mark.parametrize("draw", [noise, jitter])
def test_two_random_calls_are_never_merged(device, draw):
    x, like = torch.ones(64, device=device, requires_grad=True), torch.ones(64, device=device)
    assert traced(lambda x: x * (draw(like) - draw(like)))(x).abs().min() > 0


def test_a_checkpoint_recomputes_the_same_random_numbers(device):
    x = torch.ones(64, device=device, requires_grad=True)
    y = traced(lambda x: checkpoint(lambda x: x * jitter(x.detach()), x, use_reentrant=False))(x)
    agree(torch.autograd.grad(y.sum(), x)[0], y.detach())


def test_a_host_tensor_is_read_at_each_call(device):
    @ingot.op("test_op::shift", host=("plan",))
    def shift(x: Tensor, plan: Tensor) -> Tensor:
        assert plan.is_cpu
        return x + plan[1].item()

    function, x = traced(lambda x, plan: shift(x, plan)), torch.randn(4, device=device)
    for amount in (3, 5):
        agree(function(x, torch.tensor([0, amount])), x + amount)
    assert function.graphs() == 1
    agree(shift(x, torch.tensor([0, 2], device=device)), x + 2)


def test_results_may_be_optional_lists_or_aliases():
    @ingot.op("test_op::pieces")
    def pieces(x: Tensor, both: bool) -> tuple[Tensor, Tensor | None, list[Tensor]]:
        return x, x + 1 if both else None, list(x.chunk(2))

    x = torch.randn(4)
    for both in (False, True):
        got = traced(lambda x, both: pieces(x, both))(x, both)
        agree(got, (x, x + 1 if both else None, list(x.chunk(2))))
        assert got[0].data_ptr() != x.data_ptr()


def test_gradients_follow_the_structure_of_the_inputs():
    @ingot.op("test_op::blend")
    def blend(pair: tuple[Tensor, Tensor], *, weight: float) -> Tensor:
        return pair[0] * pair[1] * weight

    def setup(ctx, inputs, keyword_only_inputs, output):
        ctx.save_for_backward(*inputs[0])
        ctx.weight = keyword_only_inputs["weight"]

    def backward(ctx, grad):
        assert ctx.needs_input_grad == (True,)
        return (tuple(grad * ctx.weight * other for other in reversed(ctx.saved_tensors)),)

    blend.register_autograd(backward, setup_context=setup)
    a, b = (torch.randn(3, requires_grad=True) for _ in range(2))
    for function in (blend, traced(lambda pair, weight: blend(pair, weight=weight))):
        agree(torch.autograd.grad(function((a, b), weight=2.0).sum(), (a, b)), (2 * b, 2 * a))


def test_a_missing_gradient_is_an_error():
    with pytest.raises(RuntimeError, match=r"test_op::jitter has no gradient.*register_autograd"):
        jitter(torch.randn(3, requires_grad=True)).sum().backward()


def test_autocast_stops_at_the_op(device):
    @ingot.op("test_op::gram")
    def gram(x: Tensor) -> Tensor:
        return x @ x.T

    x = torch.randn(4, 4, device=device)
    with torch.autocast(device, torch.bfloat16):
        got = gram(x), traced(lambda x: gram(x))(x)
    agree(got, (x @ x.T, x @ x.T))


def test_faults_in_a_definition_are_named():
    @ingot.op("test_op::sneaky")
    def sneaky(x: Tensor) -> Tensor:
        return x.add_(1) * 2

    @ingot.op("test_op::positives")
    def positives(x: Tensor) -> Tensor:
        return x[: int((x > 0).sum())].clone()

    with pytest.raises(Exception, match="test_op::sneaky writes 'x', so mutates must name it"):
        traced(lambda x: sneaky(x))(torch.randn(3))
    with pytest.raises(Exception, match=r"(?s)test_op::positives fails on fake tensors.*register_fake"):
        traced(lambda x: positives(x))(torch.randn(3))
    with pytest.raises(ValueError, match="library::op"):
        ingot.op("plain")
    with pytest.raises(ValueError, match="no parameter 'y'"):
        ingot.op("test_op::typo", mutates=("y",))(lambda x: x)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_an_op_that_cannot_be_registered_warns_once_and_names_the_cause(fullgraph):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")

        @ingot.op("test_op::apply")
        def apply(x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
            return function(x)

        x = torch.randn(3)
        agree([apply(x, torch.sin), apply(x, torch.cos)], [x.sin(), x.cos()])
    assert ["parameter 'function' has an unsupported type" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(ingot.ExportError, match=r"test_op::apply cannot be compiled.*'function'.*Callable") as raised:
        torch.compile(lambda x: apply(x + 1, torch.sin), fullgraph=fullgraph, backend="eager")(x)
    assert switches.CUSTOM_OPS not in str(raised.value)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_with_registration_off_eager_works_and_compiling_names_the_flag(monkeypatch, fullgraph):
    monkeypatch.setattr(switches, "_custom_ops", False)
    off = ingot.op("test_op::scale_off")(scale.__wrapped__)
    off.register_autograd(lambda ctx, grad: (off(grad, ctx.factor), None), setup_context=_keep_factor)
    x = torch.randn(70, requires_grad=True)
    assert torch.equal(off(x, 0.3), scale(x, 0.3))
    agree(torch.autograd.grad(off(x, 0.3).sum(), x)[0], torch.full((70,), 0.3))
    assert not hasattr(torch.ops.test_op, "scale_off")
    for function in (off, lambda x: off(x.sin()) + 1):
        with pytest.raises(ingot.ExportError, match=r"test_op::scale_off.*INGOT_USE_TORCH_CUSTOM_OPS"):
            torch.compile(function, fullgraph=fullgraph, backend="eager")(x)


@pytest.mark.parametrize(
    ("value", "expected"),
    [(None, True), ("1", True), ("true", True), (" ON ", True), ("0", False), ("false", False), ("off", False)],
)
def test_the_flag_in_a_fresh_process(value, expected):
    env = {name: text for name, text in os.environ.items() if name != switches.CUSTOM_OPS}
    env |= {} if value is None else {switches.CUSTOM_OPS: value}
    command = [sys.executable, "-c", "import ingot; print(ingot.use_torch_custom_ops_enabled())"]
    assert subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout.strip() == str(expected)


def test_export_traces_through_ops(device, tmp_path):
    recipe = Recipe(Rounding.UP, Bounds(-3.0, 3.0), torch.full((), 2.5, device=device))

    def model(x, cache):
        push(cache, x[:3], at=1)
        return cook(torch.ops.test_op.scale(scale(x), factor=0.5), recipe)

    x, cache = torch.randn(20, device=device), torch.zeros(2, 2, 3, device=device)
    loaded = compiled(model, (x, cache), tmp_path, device, ({0: dim(low=4)}, None))
    x = torch.randn(77, device=device)
    agree((loaded(x, cache), cache[1, 1]), ((x * 2.5).ceil().clamp(-3, 3), -x[:3]))


def test_export_keeps_an_objects_tensors_as_state_and_refuses_the_rest(device, tmp_path, monkeypatch):
    monkeypatch.setattr(switches, "_custom_ops", False)

    @ingot.op("test_op::track")
    def track(x: Tensor, quantiser: Quantiser) -> Tensor:
        quantiser.largest = torch.maximum(quantiser.largest, x.max())
        return x / quantiser.largest

    quantiser, x = Quantiser(1.0, device), torch.rand(5, device=device)
    largest = quantiser.largest
    loaded = compiled(lambda x: track(x, quantiser), (x,), tmp_path, device)
    agree([loaded(2 * x), loaded(x)], [x / x.max(), x / x.max() / 2])
    assert quantiser.largest is largest and largest == 0
    for model, message in (
        (lambda x: quantise(x, quantiser), r"keeps state in Python \(Quantiser.calls\)"),
        (lambda x: noise(x, torch.Generator(device)), "is given a generator"),
    ):
        with pytest.raises(ingot.ExportError, match=message):
            compiled(model, (x,), tmp_path, device)
