"""The ways in which kernel libraries launch their kernels."""

import collections
import functools

import pytest
import torch
import triton
import triton.language as tl
from exporting import agree, compiled, dim, kernels, target, variants
from packages import command
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.tools.tensor_descriptor import TensorDescriptor
from user_kernels import add_one_2d, row_sum_kernel, scale, scale_kernel, softmax

import ingot
from ingot._compiler.triton.eager import EagerLauncher

pytestmark = pytest.mark.usefixtures("opaque_kernels")


def contiguous_on_device(function):
    @functools.wraps(function)
    def wrapper(ctx, x):
        assert x.is_cuda
        assert not torch.compiler.is_compiling()
        with torch.cuda.device(x.device), torch.profiler.record_function("double"):
            return function(ctx, x.contiguous())

    return wrapper


class Double(torch.autograd.Function):
    @staticmethod
    @contiguous_on_device
    def forward(ctx, x):
        ctx.save_for_backward(x.flatten().argsort())
        return scale(x)


@torch.library.custom_op("ingot_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return add_one_2d(scale(x))


@torch.compiler.disable
def disabled(x):
    assert x.data_ptr() % 16 == 0
    return scale(x, 0.5)


def test_functions_custom_ops_and_decorators(tmp_path, device):
    def model(x):
        return torch.compile(torch.sin)(disabled(twice(Double.apply(x.T))))

    x = torch.randn(3, 5, device=device)
    agree(compiled(model, (x,), tmp_path, device)(x + 1), ((x.T + 1) * 2 + 0.5).sin())
    assert not any("sort" in kernel["name"] for kernel in kernels(tmp_path, device))


Strides = collections.namedtuple("Strides", ["row", "column"])


@triton.jit
def negate(x):
    return -x


@triton.jit(do_not_specialize=["n"])
def options_kernel(
    pointers, strides, bias, n, flip, F: tl.constexpr, MODE: tl.constexpr, TYPE: tl.constexpr, BLOCK: tl.constexpr = 16
):
    at = tl.arange(0, BLOCK)
    x = tl.load(pointers[0] + tl.program_id(0) * strides.row + at * strides.column, mask=at < n).to(TYPE)
    if bias is not None:
        x += tl.load(bias + at, mask=at < n).to(TYPE)
    if MODE == "square":
        x *= x
    if flip:
        x = F(x)
    tl.store(pointers[1] + tl.program_id(0) * n + at, x, mask=at < n)


def test_every_kind_of_argument(tmp_path, device):
    def model(x, bias):
        outs = [x.new_empty(x.shape) for _ in range(2)]
        rest = {"F": negate, "TYPE": tl.float32}
        options_kernel[(x.shape[0],)]((x, outs[0]), Strides(*x.stride()), None, x.shape[1], True, MODE="square", **rest)
        arguments = ((x, outs[1]), Strides(*x.stride()), bias, x.shape[1], x.shape[0] > 2, negate, "plain", tl.float16)
        options_kernel[x.shape[0], 1](*arguments)
        return outs

    package = compiled(
        model, (torch.randn(3, 7, device=device), torch.randn(7, device=device)), tmp_path, device, ({0: dim()}, None)
    )
    for rows in (1, 5):
        x, bias = torch.randn(rows, 7, device=device), torch.randn(7, device=device)
        agree(package(x, bias), [-x * x, (x.half() + bias.half()).float() * (-1 if rows > 2 else 1)], 2e-3)


@triton.jit
def accumulate_kernel(x, total, n, BLOCK: tl.constexpr, EVEN: tl.constexpr, PARTS: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at) if EVEN else tl.load(x + at, mask=at < n, other=0.0)
    tl.atomic_add(total, tl.sum(values) * PARTS)


class Subclassed(triton.runtime.Autotuner):
    def run(self, *args, **kwargs):
        return super().run(*args, **kwargs)


def test_autotuners_heuristics_and_hooks(tmp_path, device):
    configs = [triton.Config({"BLOCK": block}, pre_hook=lambda args: args["total"].zero_()) for block in (1024, 16, 32)]
    prune = {"early_config_prune": lambda configs, args, **kwargs: configs[1:]}
    inner = triton.heuristics({"EVEN": lambda args: False})(accumulate_kernel)
    tuned = Subclassed(inner, accumulate_kernel.arg_names, configs, ["n"], None, None, prune_configs_by=prune)
    hooked = triton.heuristics({"PARTS": lambda args: 2})(tuned)
    choosing = triton.heuristics(
        {"EVEN": lambda a: a["n"] % 32 == 0, "PARTS": lambda a: 3 if a["x"].shape[0] > 50 else 1}
    )(accumulate_kernel)

    def model(x):
        first, second = torch.ones(1, device=x.device), torch.zeros(1, device=x.device)
        hooked[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, first, len(x))
        choosing[(triton.cdiv(len(x), 32),)](x, second, len(x), BLOCK=32)
        return first, second

    package = compiled(model, (torch.randn(64, device=device),), tmp_path, device, ({0: dim()},), tune=True)
    assert len(variants(tmp_path, device)) == 1
    assert not tuned.cache
    assert not any("1024" in kernel["config"] for kernel in kernels(tmp_path, device))
    for n in (1, 32, 50, 64, 99):
        x = torch.randn(n, device=device)
        agree(package(x), (2 * x.sum(0, True), x.sum(0, True) * (3 if n > 50 else 1)))


def test_tuning_does_not_repeat_an_update(tmp_path, device):
    halve = triton.autotune([triton.Config({"BLOCK": b}) for b in (16, 32, 64)], ["n"])(scale_kernel)
    add = triton.autotune([triton.Config({"BLOCK": b}) for b in (16, 32)], ["n"], reset_to_zero=["total"])(
        accumulate_kernel
    )

    def model(x):
        halve[lambda meta: (triton.cdiv(100, meta["BLOCK"]),)](x, x, 0.5, 100)
        total = x.new_zeros(1)
        add[lambda meta: (triton.cdiv(100, meta["BLOCK"]),)](x, total, 100, EVEN=False, PARTS=1)
        return total

    x = torch.full((100,), 64.0, device=device)
    package = compiled(model, (x,), tmp_path, device, tune=True)
    assert x.eq(64).all()
    assert package(x.clone()).item() == package(x).item() == 3200
    assert x.eq(32).all()


@pytest.mark.parametrize(("narrow", "wide"), [(128, 1024), (1024, 128)])
def test_each_call_takes_the_config_of_the_nearer_example(tmp_path, device, monkeypatch, narrow, wide):
    """The configs really run, but the test says which is the faster at each example."""
    tuned = triton.autotune([triton.Config({"BLOCK": block}) for block in (128, 1024)], ["columns"])(row_sum_kernel)
    measure = EagerLauncher._measure

    def ruled(launcher, calls):
        assert measure(launcher, calls) > 0
        *_, columns, block = calls[0].args
        return 1.0 if block.value == (narrow if columns.value == 128 else wide) else 2.0

    monkeypatch.setattr(EagerLauncher, "_measure", ruled)

    def model(x):
        out = x.new_empty(x.shape[0])
        tuned[(x.shape[0],)](x, out, x.shape[1])
        return out

    examples = [(torch.randn(shape, device=device),) for shape in ((64, 128), (4, 131072))]
    package = compiled(model, examples, tmp_path, device, ({0: dim("rows"), 1: dim("width", 1, 2**17)},), tune=True)
    for width, block in ((200, narrow), (4000, narrow), (4200, wide), (100_000, wide)):
        x = torch.randn(3, width, device=device)
        agree(package(x), x.sum(1), 2e-3)
        shown = command("inspect", tmp_path / "model.ingot", "--sizes", f"rows=3,width={width}").stdout
        (taken,) = (line for line in shown.splitlines() if line.lstrip().startswith(">"))
        assert f"BLOCK={block}," in taken


def test_warps_from_a_size_and_a_size_as_a_constexpr(tmp_path, device):
    def model(x):
        out = torch.empty_like(x)
        options_kernel[(2,)]((x, out), Strides(*x.stride()), None, x.shape[1], False, negate, "plain", tl.float32)
        return softmax(out, num_warps=min(max(x.shape[1] // 4, 1), 2)), unrolled_sum(x)

    package = compiled(model, (torch.randn(2, 4, device=device),), tmp_path, device, ({1: dim("n", 1, 9)},))
    for n in (1, 5, 8, 9):
        x = torch.randn(2, n, device=device)
        agree(package(x), (x.softmax(1), x[0].sum()))


@triton.jit
def unrolled_kernel(x, out, N: tl.constexpr):
    total = 0.0
    for i in tl.static_range(N):
        total += tl.load(x + i)
    tl.store(out, total)


def unrolled_sum(x):
    out = x.new_empty(())
    unrolled_kernel[(1,)](x, out, x.shape[1])
    return out


def test_strided_views_of_one_buffer_written_in_place(tmp_path, device):
    def model(x, add_one=add_one_2d):
        packed = x.repeat(1, 3) * 2
        q, k, v = packed.chunk(3, dim=1)
        add_one(q, out=k)
        before = k * 1
        add_one(k[:, 1:], out=v[:, :-1])
        add_one(v.T, out=v.T)
        return packed, before

    package = compiled(model, (torch.randn(3, 5, device=device),), tmp_path, device, ({0: dim()},))
    for rows in (1, 18):
        x = torch.randn(rows, 5, device=device)
        agree(package(x), model(x, lambda source, out: out.copy_(source + 1)))


@triton.jit
def persistent_kernel(x, out, n, ARCH: tl.constexpr):
    for at in range(tl.program_id(0), n, tl.num_programs(0)):
        tl.store(out + at, tl.load(x + at) + ARCH)


def test_device_queries_are_answered_for_the_target(tmp_path, device):
    def model(x):
        out = torch.empty_like(x)
        programs = torch.cuda.get_device_properties(x.device).multi_processor_count
        persistent_kernel[(min(programs, len(x)),)](x, out, len(x), torch.cuda.get_device_capability()[0])
        return out

    x = torch.randn(500, device=device)
    report = ingot.export(model, (x,), tmp_path / "m.ingot", ({0: dim()},), [target(device), "sm_100"])
    assert list(report.targets) == [target(device), "sm_100"]
    major = 8 if device == "cpu" else torch.cuda.get_device_capability()[0]
    agree(ingot.load(tmp_path / "m.ingot", device)(x[:300]), x[:300] + major)


@triton.jit
def host_descriptor_kernel(source, out, ROWS: tl.constexpr):
    out.store([tl.program_id(0) * ROWS, 0], source.load([tl.program_id(0) * ROWS, 0]) * 2)


@triton.jit
def device_descriptor_kernel(x, out, rows):
    source = tl.make_tensor_descriptor(x, [rows, 32], [32, 1], [8, 32])
    result = tl.make_tensor_descriptor(out, [rows, 32], [32, 1], [8, 32])
    result.store([tl.program_id(0) * 8, 0], source.load([tl.program_id(0) * 8, 0]) + 1)


def set_blocks(args):
    args["source"].block_shape = args["out"].block_shape = [args["ROWS"], 32]


def test_host_and_device_descriptors(tmp_path, device):
    tuned = triton.autotune([triton.Config({"ROWS": n}, pre_hook=set_blocks) for n in (8, 16)], [])(
        host_descriptor_kernel
    )

    def model(x):
        middle, out = torch.empty_like(x), torch.empty_like(x)
        descriptors = (TensorDescriptor.from_tensor(tensor, [1, 1]) for tensor in (x, middle))
        tuned[lambda meta: (triton.cdiv(len(x), meta["ROWS"]),)](*descriptors)
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=x.device))
        device_descriptor_kernel[(triton.cdiv(len(x), 8),)](middle, out, len(x))
        return out

    example = (torch.randn(20, 32, device=device),)
    package = compiled(model, example, tmp_path, device, ({0: dim()},), tune=True)
    for rows in (1, 20, 77, 20):
        x = torch.randn(rows, 32, device=device)
        agree(package(x), x * 2 + 1)
    assert ingot.export(model, example, tmp_path / "hopper.ingot", targets=["sm_90"], tune=False).kernels


@gluon.jit
def gluon_kernel(x, out, n):
    at = gl.program_id(0) * 128 + gl.arange(0, 128, layout=gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(out + at, gl.load(x + at, mask=at < n) * 3, mask=at < n)


def tripled(x):
    out = torch.empty_like(x)
    gluon_kernel[(triton.cdiv(len(x), 128),)](x, out, len(x))
    return out + 1


def test_gluon_kernels_build_for_gpus_only(tmp_path):
    report = ingot.export(tripled, (torch.randn(9),), tmp_path / "m.ingot", targets=["sm_100"])
    assert "gluon_kernel" in report.kernels
    with pytest.raises(ingot.ExportError, match="Gluon"):
        ingot.export(tripled, (torch.randn(9),), tmp_path / "m.ingot", targets=["cpu"])


def test_gluon_kernels_run(tmp_path, gpu):
    x = torch.randn(300, device=gpu)
    agree(compiled(tripled, (x[:9],), tmp_path, gpu, ({0: dim()},))(x), x * 3 + 1)


def test_independent_launches_merge(tmp_path, device):
    def model(x):
        return torch.cat([scale(row.clone(), float(i + 2)) for i, row in enumerate(x)])

    x = torch.randn(5, 100, device=device)
    expected = (x * torch.arange(2, 7, device=device)[:, None]).flatten()
    agree(compiled(model, (x,), tmp_path, device, optimize=False)(x), expected)
    apart = [step["name"] for step in variants(tmp_path, device)[0]["steps"]]
    agree(compiled(model, (x,), tmp_path, device)(x), expected)
    assert apart.count("scale_kernel") == 5
    assert "scale_kernel x5" in [step["name"] for step in variants(tmp_path, device)[0]["steps"]]
