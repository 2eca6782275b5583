import concurrent.futures
import copy
import io
import math
import re

import layer_formulas as formulas
import pytest
import torch
import triton
from layer_formulas import near, randomized, with_gradients
from test_kernels_gpus import TARGET, Compiler
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from ingot import nn
from ingot._compiler.triton.intercept import intercept
from ingot.nn.kernels.curves import IDENTITY, Activation
from ingot.nn.kernels.pointwise import cast_fp8

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ROWS, WIDTH, INNER = 70, 48, 80


@pytest.fixture
def device(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8 products")
    return device


@pytest.fixture(autouse=True)
def _poisoned(monkeypatch):
    """What a kernel leaves unwritten is NaN, in every float format, rather than the zeros of a fresh page."""
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        tensor = new_empty(*args, **kwargs)
        if type(tensor) is torch.Tensor and not torch.compiler.is_compiling():
            tensor.untyped_storage().fill_(255)
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


class Slot:
    """One tensor's delayed scaling, in plain Python."""

    def __init__(self, dtype, recipe):
        self.dtype, self.recipe, self.scale, self.history = dtype, recipe, 1.0, [0.0] * recipe.amax_history_len

    def cast(self, x):
        self.history[0] = max(self.history[0], x.abs().max().item())
        limit = torch.finfo(self.dtype).max
        return (x * self.scale).clamp(-limit, limit).to(self.dtype).float() / self.scale

    def update(self):
        amax = max(self.history) if self.recipe.amax_compute_algo == "max" else self.history[0]
        self.history = [0.0, *(self.history[1:] + self.history[:1])[1:]]
        if 0 < amax < math.inf:
            self.scale = (torch.finfo(self.dtype).max / torch.tensor(amax).double() / 2**self.recipe.margin).item()


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, slots):
        ctx.x, ctx.weight, ctx.slot = slots[0].cast(x), slots[1].cast(weight), slots[2]
        return ctx.x @ ctx.weight.T

    @staticmethod
    def backward(ctx, grad):
        grad = ctx.slot.cast(grad)
        ctx.slot.update()
        return grad @ ctx.weight, grad.T @ ctx.x, None


def slots_for(recipe):
    return [
        Slot(E4M3, recipe),
        Slot(E4M3, recipe),
        Slot(E5M2 if recipe.fp8_format is nn.Format.HYBRID else E4M3, recipe),
    ]


def under(recipe, function):
    def run(*args):
        with nn.fp8_autocast(fp8_recipe=recipe):
            return function(*args)

    return run


def mostly_near(got, expected, tolerance):
    """A last bit before a cast can move an element by a whole step of FP8, so this bounds the mean error."""
    for index, (a, b) in enumerate(zip(got, expected, strict=True)):
        assert (a - b).float().abs().mean() <= tolerance * b.float().abs().mean() + 1e-6, f"tensor {index}"


def sample(step, device, dtype=torch.float32):
    return (torch.randn(ROWS, WIDTH, device=device, dtype=dtype) * (1, 4, 0.5, 0.25, 2)[step]).requires_grad_()


def states(model):
    return [value for name, value in model.state_dict().items() if name.endswith("_extra_state")]


@pytest.mark.parametrize(
    ("activation", "recipe"),
    [
        ("gelu", nn.DelayedScaling(amax_history_len=3)),
        ("swiglu", nn.DelayedScaling(1, nn.Format.E4M3, 2, "most_recent")),
    ],
)
def test_an_mlp_follows_delayed_scaling_written_out(device, activation, recipe):
    layer = randomized(nn.LayerNormMLP(WIDTH, INNER, activation=activation, device=device))
    p, first, second = dict(layer.named_parameters()), slots_for(recipe), slots_for(recipe)

    def formula(x):
        inner = Product.apply(formulas.first_norm(p, x), p["fc1_weight"], first) + p["fc1_bias"]
        out = Product.apply(formulas.ACTIVATIONS[activation](inner), p["fc2_weight"], second) + p["fc2_bias"]
        for slot in (*first[:2], *second[:2]):
            slot.update()
        return out

    # A GPU's FP8 sums keep about 14 bits.
    tolerance = 2e-3 if device == "cpu" else 3e-2
    for step in range(5):
        inputs = [sample(step, device)]
        got = with_gradients(under(recipe, layer), inputs, p.values())
        mostly_near(got, with_gradients(formula, inputs, p.values()), tolerance)
        for key, columns, slots in [
            ("scaling_fwd", [0, 1, 3, 4], [*first[:2], *second[:2]]),
            ("scaling_bwd", [0, 2], [first[2], second[2]]),
        ]:
            scale, history = (tensor[..., columns].cpu() for tensor in layer.fp8_meta[key])
            torch.testing.assert_close(scale, torch.tensor([s.scale for s in slots]), rtol=0.05, atol=0)
            torch.testing.assert_close(history.T, torch.tensor([s.history for s in slots]), rtol=0.05, atol=0)
            # Scales that differ at all would round the next step's elements differently.
            for slot, value in zip(slots, scale.tolist()):
                slot.scale = value


CASTS = [
    (torch.float32, IDENTITY, False, E4M3),
    (torch.bfloat16, IDENTITY, False, E5M2),
    (torch.bfloat16, Activation("gelu"), True, E5M2),
    (torch.float32, Activation("swish", True), True, E4M3),
]


def cast_both_ways(device, dtype, kind, backward, narrow):
    x, state = torch.randn(ROWS, 2 * INNER, device=device, dtype=dtype), torch.ones(1, 2, device=device)
    grad = torch.randn_like(x[:, : INNER if kind.gated else None]) if backward else None
    return cast_fp8([x], 1, grad, *kind, state, 0, narrow, True, False)[:2]


@pytest.mark.parametrize("case", CASTS)
def test_a_cast_and_its_transpose_hold_the_same_values(device, case):
    cast, turned = (tensor.float() for tensor in cast_both_ways(device, *case))
    assert torch.equal(turned, torch.nn.functional.pad(cast.t(), (0, -ROWS % 16)))


def test_no_fp8_conversion_is_both_packed_and_taken_apart(monkeypatch):
    """ptxas miscompiles that, which neither the CPU device nor the PTX's own meaning would show."""
    kernels, original = [], triton.compile
    monkeypatch.setattr(triton, "compile", lambda *a, **k: kernels.append(original(*a, **k)) or kernels[-1])
    with intercept(Compiler(TARGET)):
        for case in CASTS:
            cast_both_ways("meta", *case)
    assert len(kernels) == len(CASTS)
    for ptx in (kernel.asm["ptx"] for kernel in kernels):
        converted = set(re.findall(r"cvt\.rn\.satfinite\.e\dm\dx2\.f32\s+(%rs\d+)", ptx))
        packed = converted & {name for pair in re.findall(r"mov\.b32.*{(%rs\d+), (%rs\d+)}", ptx) for name in pair}
        mentions = re.findall(r"%rs\d+", ptx)
        assert {mentions.count(name) for name in packed} == {2}


def test_a_transformer_layer_in_fp8_stays_near_bfloat16(device):
    options = {"hidden_dropout": 0, "attention_dropout": 0, "params_dtype": torch.bfloat16, "device": device}
    layer = randomized(nn.TransformerLayer(WIDTH, INNER, 6, 2, **options))
    inputs, weights = [sample(0, device, torch.bfloat16)], [p for n, p in layer.named_parameters() if "key_b" not in n]
    exact = with_gradients(layer, inputs, weights)
    for _ in range(2):
        got = with_gradients(under(None, layer), inputs, weights)
    mostly_near(got, exact, 0.2)
    assert not torch.equal(got[0], exact[0])


def test_a_sequential_in_fp8_equals_its_members(device):
    members = nn.Linear(WIDTH, INNER), nn.GELU(), nn.Linear(INNER, WIDTH), nn.Linear(WIDTH, INNER), nn.GELU()
    fused = randomized(nn.Sequential(*members).to(device))
    fused[0].requires_grad_(False)
    apart = torch.nn.Sequential(*copy.deepcopy(fused))
    for step in range(3):
        inputs = [sample(step, device).detach()]
        got, expected = (with_gradients(under(None, m), inputs, m.parameters()) for m in (fused, apart))
        mostly_near(got, expected, 2e-3)
    near(states(fused), states(apart), 1e-3)


def test_an_amax_of_zero_infinity_or_nan_keeps_the_scale(device):
    layer, recipe = nn.Linear(WIDTH, INNER, device=device), nn.DelayedScaling(amax_history_len=1)
    largest = torch.finfo(torch.float32).max
    for value, scale in [(2, 224), (0, 224), (math.inf, 224), (math.nan, 224), (-7, 64), (2e-37, largest)]:
        x = torch.zeros(ROWS, WIDTH, device=device)
        x[-1, -1] = value
        out = under(recipe, layer)(x)
        assert layer.fp8_meta["scaling_fwd"].scale[0] == scale
        assert out.isnan().any() == math.isnan(value)


def test_scales_change_only_on_leaving_the_outermost_region_with_gradients(device):
    layer, idle = nn.Linear(WIDTH, INNER, device=device), nn.Linear(WIDTH, INNER, device=device)
    x = torch.ones(ROWS, WIDTH, device=device)

    def newest():
        scale, history = layer.fp8_meta["scaling_fwd"]
        return scale[0].item(), history[0, 0].item(), history[-1, 0].item()

    with torch.no_grad(), nn.fp8_autocast():
        layer(x)
    assert newest() == (1, 1, 0)
    with pytest.raises(KeyError), nn.fp8_autocast():
        {}[layer(2 * x).dim()]
    assert newest() == (1, 2, 0)
    with nn.fp8_autocast():
        with nn.fp8_autocast():
            layer(4 * x)
        with nn.fp8_autocast(enabled=False):
            assert torch.equal(idle(x / 3), torch.nn.functional.linear(x / 3, idle.weight, idle.bias))
        layer(3 * x)
        assert newest() == (1, 4, 0)
    assert newest() == (112, 0, 4)
    assert not idle.fp8_meta["scaling_fwd"].amax_history.any()


def test_a_recipes_own_functions_choose_the_amax_and_the_scale(device):
    layer, x = nn.Linear(WIDTH, INNER, device=device), torch.ones(ROWS, WIDTH, device=device)
    summed = nn.DelayedScaling(amax_history_len=2000, amax_compute_algo=lambda history: history.sum(0))
    for value in (3, 4):
        under(summed, layer)(value * x)
    assert layer.fp8_meta["scaling_fwd"].scale[0] == 64
    assert layer.fp8_meta["scaling_fwd"].amax_history[1998:, 0].tolist() == [3, 4]
    own = nn.DelayedScaling(5, scaling_factor_compute_algo=lambda amax, old, limit, r: amax + old + limit + r.margin)
    under(own, layer)(2 * x)
    assert layer.fp8_meta["scaling_fwd"].scale[0] == 2 + 64 + 448 + 5


@pytest.mark.parametrize("compiled", [False, True])
def test_a_reentrant_checkpoint_recomputes_in_fp8_or_fails(device, compiled):
    torch.compiler.reset()
    layer, x = randomized(nn.Linear(WIDTH, INNER, device=device)), sample(0, device).requires_grad_()
    twin = copy.deepcopy(layer)
    call = torch.compile(layer, backend="aot_eager") if compiled else layer
    with nn.fp8_autocast():
        checkpoint(call, x, use_reentrant=True).sum().backward()
        twin(x).sum().backward()
    near([layer.weight.grad], [twin.weight.grad], 0)
    with nn.fp8_autocast():
        late, plain = checkpoint(call, x, use_reentrant=True), checkpoint(torch.sin, x, use_reentrant=True)
    x.grad = None
    plain.sum().backward()
    near([x.grad], [x.cos()])
    with pytest.raises(RuntimeError, match="Call backward inside the region"):
        late.sum().backward()


def test_a_checkpoint_recomputes_in_the_precision_of_its_own_region(device):
    layer, x = randomized(nn.Linear(WIDTH, INNER, device=device)), sample(0, device)
    with nn.fp8_autocast():
        with nn.fp8_autocast(enabled=False):
            out = checkpoint(layer, x, use_reentrant=True)
        out.sum().backward()
    near([x.grad], [layer.weight.sum(0).expand_as(x)])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_region_is_its_own_threads(device, compiled):
    torch.compiler.reset()
    layer, x = nn.Linear(WIDTH, INNER, device=device), torch.full((ROWS, WIDTH), 1 / 3, device=device)
    call = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    exact, theirs = torch.nn.functional.linear(x, layer.weight, layer.bias), nn.fp8_autocast()
    with concurrent.futures.ThreadPoolExecutor(1) as other:
        with nn.fp8_autocast():
            assert not torch.equal(call(x), exact)
            assert torch.equal(other.submit(call, x).result(), exact)
            other.submit(under(None, int)).result()
            assert layer.fp8_meta["scaling_fwd"].scale[0] == 1
            other.submit(theirs.__enter__).result()
        assert layer.fp8_meta["scaling_fwd"].scale[0].item() == pytest.approx(3 * 448)
        assert not torch.equal(other.submit(call, x).result(), exact)
        other.submit(theirs.__exit__, None, None, None).result()
    assert torch.equal(call(x), exact)


def test_a_checkpoint_resumes_identically_and_casts_leave_the_scales(device):
    def step(model, x):
        return with_gradients(under(nn.DelayedScaling(amax_history_len=3), model), [x], model.parameters())

    model, batches = randomized(nn.LayerNormMLP(WIDTH, INNER, device=device)), [sample(i, device) for i in range(4)]
    for x in batches[:2]:
        step(model, x)
    torch.save(model.state_dict(), file := io.BytesIO())
    resumed = nn.LayerNormMLP(WIDTH, INNER, device="meta")
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True), assign=True)
    for x in batches[2:]:
        near(step(resumed, x) + states(resumed), step(model, x) + states(model), 0)
    near(states(resumed.bfloat16()), states(model), 0)


@pytest.mark.parametrize(("backend", "region"), [("inductor", "outside"), ("aot_eager", "inside")])
def test_compiled_and_eager_steps_keep_the_same_scales(device, backend, region):
    """Two layers share one graph, and each step runs two forward passes before their backward passes."""
    torch.compiler.reset()
    recipe = nn.DelayedScaling(amax_history_len=4)
    options = {"hidden_dropout": 0, "attention_dropout": 0, "device": device}
    layers = [randomized(nn.TransformerLayer(WIDTH, INNER, 6, **options)) for _ in range(2)]
    twins = copy.deepcopy(layers)

    def call(layer, x):
        return layer(x)

    def scaled_call(layer, x):
        with nn.fp8_autocast(fp8_recipe=recipe):
            return layer(x)

    def run(function, layer, batches):
        results = [function(layer, x) for x in batches]
        weight = layer.layernorm_mlp.fc1_weight
        return results + [g for out, x in zip(results, batches) for g in torch.autograd.grad(out.sum(), [x, weight])]

    compiled = torch.compile(scaled_call if region == "inside" else call, fullgraph=True, backend=backend)
    for step in range(3):
        for index, (layer, twin) in enumerate(zip(layers, twins)):
            batches = [sample(step + ahead, device) for ahead in range(2 if torch.__version__ >= (2, 11) else 1)]
            with torch.compiler.set_stance("fail_on_recompile" if step or index else "default"):
                got = run(compiled if region == "inside" else under(recipe, compiled), layer, batches)
            mostly_near(got, run(scaled_call, twin, batches), 2e-2)
            for own, expected in zip(states(layer), states(twin), strict=True):
                torch.testing.assert_close(own, expected, rtol=1e-3 if device == "cpu" else 0.1, atol=0)
            twin.load_state_dict(layer.state_dict())
    assert layers[1].layernorm_mlp.fp8_meta["scaling_bwd"].amax_history[1:, 0].all()


def test_replays_of_a_cuda_graph_update_the_scales(gpu):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8 products")
    torch.compiler.reset()
    recipe = nn.DelayedScaling(amax_history_len=4)
    layer = randomized(nn.TransformerLayer(WIDTH, INNER, 6, hidden_dropout=0, attention_dropout=0, device=gpu))
    twin, compiled = copy.deepcopy(layer), torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    skips = counters["inductor"]["cudagraph_skips"]

    def run(function, layer, x):
        out = under(recipe, function)(x)
        return [out.detach(), *torch.autograd.grad(out, [x, layer.layernorm_mlp.fc1_weight], x.detach() * 2)]

    for step in range(6):
        torch.compiler.cudagraph_mark_step_begin()
        x = sample(step % 3, gpu)
        mostly_near(run(compiled, layer, x), run(twin, twin, x), 2e-2)
        for own, expected in zip(states(layer), states(twin), strict=True):
            torch.testing.assert_close(own, expected, rtol=0.1, atol=0)
        twin.load_state_dict(layer.state_dict())
    assert counters["inductor"]["cudagraph_skips"] == skips


def test_what_fp8_cannot_do_is_refused():
    with pytest.raises(ValueError, match=r"multiples of 16, got shape \[24, 16\]"):
        under(None, nn.Linear(16, 24, device="cpu"))(torch.ones(4, 16))
    with pytest.raises(ValueError, match="fp8_format"):
        nn.DelayedScaling(fp8_format=nn.Format.E5M2)
    with pytest.raises(ValueError, match="amax_compute_algo"):
        nn.DelayedScaling(amax_compute_algo="mean")
    with pytest.raises(TypeError, match="fp8_recipe"):
        under("delayed", print)()
    with pytest.raises(ValueError, match=r"_extra_state of float32 \[5, n\]"):
        nn.Linear(16, 16).load_state_dict({"_extra_state": torch.ones(10, 9)}, strict=False)
