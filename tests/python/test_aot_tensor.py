"""AOT-Tensor's interface: marked kernels, the lowered module and its native ops, and the package."""

import concurrent.futures
import contextlib
import copy
import gc
import subprocess
import sys

import aot_tensor_ranker as ranker
import pytest
import torch
import triton
import triton.language as tl
from exporting import agree, target
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget

import ingot
from ingot.aot_tensor import _variants
from ingot.aot_tensor.api.exporting import ExportOptions, export_model
from ingot.aot_tensor.api.loading import load_model
from ingot.aot_tensor.api.lowering import LoweringOptions, lower_model
from ingot.aot_tensor.compile.triton.adapter import TritonCompileConfig
from ingot.aot_tensor.types import AnnotationHint, triton_aot


@triton.jit
def affine(x, bias, out, count, step, scale, negate=False, BLOCK: tl.constexpr = 64):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at * step, at < count) * scale
    if bias is not None:
        value += tl.load(bias)
    tl.store(out + at, tl.where(negate, -value, value), at < count)


@triton_aot({"number": "i64"})
@triton.jit
def square(out, number):
    tl.store(out, number * number)


free = triton_aot({})(affine)
hinted = triton_aot({"x": ("*fp32", 16), "count": AnnotationHint("i32", 8), "step": ("i32", 1), "scale": "fp32"})(
    affine
)


def run(kernel, x, scale=2.0, bias=None, **options):
    out = x.new_empty(len(x))
    kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, bias, out, len(x), x.stride(0), scale, **options)
    return out


def lowered(function, examples, folder, **config):
    """Lowers a module whose one node calls the function."""
    graph = torch.fx.Graph()
    graph.output(graph.call_function(function, tuple(graph.placeholder(f"a{i}") for i in range(len(examples[0])))))
    options = LoweringOptions((TritonCompileConfig(**config),))
    return lower_model(torch.fx.GraphModule({}, graph), examples, work_dir=folder, options=options)


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "aten":
            self.launches.append((op, args))
        return op(*args, **(kwargs or {}))


def test_a_model_lowered_at_64_runs_at_37(device, tmp_path, monkeypatch):
    model = ranker.Ranker().to(device)
    traced = torch.fx.symbolic_trace(model)
    code = traced.code
    lowering = lower_model(traced, [ranker.request(64, device)], work_dir=tmp_path / "new")
    assert traced.code == code and lowering.module.table is model.table
    assert (lowering.op_namespace, lowering.work_dir) == ("aot_tensor", tmp_path.resolve() / "new")
    assert lowering.gpu_target == target(device).replace("sm_", "cuda:sm")
    assert all((lowering.work_dir / artifact.path).stat().st_size for artifact in lowering.artifacts)

    with monkeypatch.context() as patch:
        patch.setattr(_variants, "compile_kernel", None)
        for module, batch in ((lowering.module, 64), (lowering.module, 37), (copy.deepcopy(lowering.module), 1)):
            inputs = ranker.request(batch, device)
            with Ops() as seen:
                agree(module(*inputs), model.plain(*inputs), 1e-3)
            assert [op.overloadpacket for op, _ in seen.launches] == [
                torch.ops.aot_tensor.mean_of_bags,
                torch.ops.aot_tensor.gated_sum,
            ]
    written = [argument.name for argument in seen.launches[0][0]._schema.arguments if argument.is_write]
    assert written == ["out"]

    path = export_model(lowering, options=ExportOptions(validation_inputs=[ranker.request(3, device)]))
    loaded = load_model(path)
    for batch in (37, 1, 300):
        inputs = ranker.request(batch, device)
        agree(loaded(*inputs), model.plain(*inputs), 1e-3)
    script = "import sys; sys.modules['torch'] = None\nfrom ingot.aot_tensor.api.loading import load_model\n"
    subprocess.run([sys.executable, "-c", script + "load_model(sys.argv[1])", path], check=True)


def test_other_arguments_than_the_examples_get_their_own_kernels(device, tmp_path):
    def model(x, scale, bias, options):
        return run(free, x, scale, bias, **options)

    x, bias = torch.randn(300, device=device), torch.randn(1, device=device)
    module = lowered(model, [(x[:64], 2.0, None, {})], tmp_path).module
    big = torch.full((3,), 2**24 + 1, device=device)
    cases = [
        ((x[:37], 3.0, None, {}), 3 * x[:37]),
        ((x[1:65], 2.0, None, {}), 2 * x[1:65]),
        ((x[::3], 2.0, bias, {}), 2 * x[::3] + bias),
        ((x.half(), 2.0, None, {"negate": True}), -2 * x.half()),
        ((x, 1.0, None, {"BLOCK": 16, "num_warps": 1}), x),
        ((x[:0], 2.0, None, {}), x[:0]),
        # An int multiplies exactly, and a float rounds to 24 bits.
        ((big, 1.0, None, {}), big - 1),
        ((big, 1, None, {}), big),
        ((big, 2**33, None, {}), big * 2**33),
    ]
    for watching in (contextlib.nullcontext, contextlib.nullcontext, Ops):
        for arguments, expected in cases:
            with watching():
                got = module(*arguments)
            agree(got, expected, 1e-6 if expected.is_floating_point() else 0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        module(*cases[0][0])
    assert "aot_tensor::affine" in [event.name for event in profile.events()]


def test_a_call_that_breaks_an_annotation_is_refused(device, tmp_path):
    def model(x):
        return run(hinted, x)

    x = torch.randn(200, device=device)
    lowering = lowered(model, [(x[:64],)], tmp_path)
    cases = {
        "count to be a multiple of 8, got 37": x[:37],
        "step to be equal to 1, got 2": x[:32:2],
        "x to be aligned to 16 bytes": x[1:9],
        "x to be a tensor of torch.float32, got torch.float64": x.double(),
    }
    for version in (model, lowering.module):
        for message, argument in cases.items():
            with pytest.raises(ingot.InputError, match=f"kernel affine: by its annotation, expected {message}"):
                version(argument)
            agree(version(x[:24]), 2 * x[:24])
    loaded = load_model(export_model(lowering))
    agree(loaded(x[:24]), 2 * x[:24])
    with pytest.raises(ingot.InputError, match="37"):
        loaded(x[:37])


def test_an_annotation_sets_the_width_of_a_number(device, tmp_path):
    def model(out, number):
        square[(1,)](out, number)
        return out + 0

    out = torch.zeros(1, dtype=torch.int64, device=device)
    module = lowered(model, [(out, 3)], tmp_path).module
    assert out.item() == 0
    for version in (model, module):
        assert version(out, 2**20).item() == 2**40
        for number, message in ((2**63, "within the range of i64"), (0.5, "of type i64, got a float")):
            with pytest.raises(RuntimeError, match=message):
                version(out, number)


def test_bad_annotations():
    for kind, hint in (("i32", 4), ("*fp32", 8), ("*fp32", 1), ("fp32", 16), ("int", 16)):
        with pytest.raises(RuntimeError, match="expected"):
            AnnotationHint(kind, hint)
    with pytest.raises(ingot.InputError, match="has no parameter 'size'"):
        triton_aot({"size": "i32"})(affine)
    with pytest.raises(TypeError, match=r"a kernel from triton\.jit"):
        triton_aot({})(run)
    with pytest.raises(TypeError, match="a dict of annotations"):
        triton_aot(affine)


def test_an_autotuner_keeps_its_hooks_and_its_pruning(device, tmp_path):
    blocks = []
    configs = [triton.Config({"BLOCK": n}, pre_hook=lambda args: blocks.append(args["BLOCK"])) for n in (16, 64, 256)]

    def prune(configs, args, **kwargs):
        return [config for config in configs if config.kwargs["BLOCK"] >= args["count"]]

    kernel = triton_aot({})(triton.autotune(configs, ["count"], {"early_config_prune": prune})(affine))

    def double(x):
        kernel[(1,)](x, None, x, len(x), 1, 2.0)

    x = torch.ones(200, device=device)
    module = lowered(double, [(x[:10],)], tmp_path).module
    assert x.sum() == 200
    blocks.clear()
    module(x), module(x)
    assert blocks == [256, 256] and x.sum() == 800


def test_leaf_modules_threads_and_a_shared_namespace(device, tmp_path):
    class Scale(torch.nn.Module):
        def __init__(self, block):
            super().__init__()
            self.block = block

        def forward(self, x):
            return run(free, x, float(self.block), BLOCK=self.block)

    def make(block):
        tracer, model = torch.fx.Tracer(), torch.nn.Sequential(Scale(block))
        tracer.is_leaf_module = lambda module, name: True
        options = LoweringOptions((TritonCompileConfig(op_namespace="shared_space"),))
        traced, x = torch.fx.GraphModule(model, tracer.trace(model)), torch.ones(3, device=device)
        return lower_model(traced, [(x,)], work_dir=tmp_path / str(block), options=options).module

    modules = {block: make(block) for block in (16, 64)}

    def work(size):
        x = torch.randn(size, device=device)
        return all(torch.equal(module(x), x * block) for _ in range(50) for block, module in modules.items())

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, (1, 16, 37, 500)))
    with Ops() as seen:
        modules[16](torch.ones(3, device=device))
    ((op, arguments),) = seen.launches
    assert op.overloadpacket is torch.ops.shared_space.affine
    with pytest.raises(RuntimeError, match="a grid of 1 to 3 axes, got 4"):
        op(arguments[0], [1, 1, 1, 1], *arguments[2:])
    modules.clear()
    gc.collect()
    with pytest.raises(RuntimeError, match="a lowered module that is still alive"):
        op(*arguments)


def test_a_faulty_launch_is_an_error_and_runs_once(tmp_path):
    def model(x, count, rows):
        free[(count, rows)](x, None, x, count * 64, 1, 2.0)

    module, x = lowered(model, [(torch.ones(128), 2, 1)], tmp_path).module, torch.ones(128)
    module(x, 2, 1)
    for watching in (contextlib.nullcontext, Ops):
        with watching(), pytest.raises(ingot.DeviceError, match="affine"):
            module(x, 3, 1)
        with watching(), pytest.raises(ingot.InputError, match="grid axis 1"):
            module(x, 2, 70_000)
    assert x.max() <= 8
    with pytest.raises(ingot.InputError, match=r"got them on \['meta'\]"):
        module(x.to("meta"), 2, 1)


def test_lowering_for_another_gpu(tmp_path):
    lowering = lowered(lambda x: run(free, x), [(torch.ones(8),)], tmp_path, gpu_target=GPUTarget("cuda", 80, 32))
    binaries = [tmp_path / artifact.path for artifact in lowering.artifacts if artifact.kind == "kernel_binary"]
    assert lowering.gpu_target == "cuda:sm80" and len(binaries) == 2
    assert all(path.read_bytes().startswith(b"\x7fELF") for path in binaries)
    agree(lowering.module(torch.ones(5)), torch.full((5,), 2.0))


def test_launches_follow_the_current_stream_into_a_graph(gpu, tmp_path):
    x = torch.ones(64, device=gpu)
    module = lowered(lambda x: run(free, x), [(x,)], tmp_path).module
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = module(x)
    x.fill_(3)
    graph.replay()
    agree(out, 2 * x)


def test_what_cannot_be_lowered(tmp_path, tmp_path_factory):
    x, log = torch.ones(8), tmp_path_factory.mktemp("log") / "calls"

    def model(x):
        return run(free, x)

    def drifting(x):
        with log.open("a") as file:
            file.write(".")
        return run(free, x, float(log.stat().st_size))

    with pytest.raises(ingot.ExportError, match="output 0 differs from the original's"):
        lowered(drifting, [(x,)], tmp_path)
    with pytest.raises(ingot.ExportError, match="but none did"):
        lowered(lambda x: x + 1, [(x,)], tmp_path)
    with pytest.raises(ingot.InputError, match="expected negate to be a tensor, a number or None"):
        lowered(lambda x: run(free, x, negate=tl.constexpr(True)), [(x,)], tmp_path)
    with pytest.raises(ValueError, match="op_namespace"):
        lowered(model, [(x,)], tmp_path, op_namespace="a::b")
    with pytest.raises(ingot.ExportError, match="unknown target 'sm_35'"):
        lowered(model, [(x,)], tmp_path, gpu_target=GPUTarget("cuda", 35, 32))
    library = torch.library.Library("taken_space", "FRAGMENT")
    library.define("affine() -> ()")
    with pytest.raises(ingot.ExportError, match="already exists"):
        lowered(model, [(x,)], tmp_path, op_namespace="taken_space")
    traced = torch.fx.symbolic_trace(torch.nn.ReLU())
    with pytest.raises(TypeError, match=r"such as \[\(x, y\)\]"):
        lower_model(traced, (x,), work_dir=tmp_path)
    with pytest.raises(TypeError, match="GraphModule, got a ReLU"):
        lower_model(torch.nn.ReLU(), [(x,)], work_dir=tmp_path)
    with pytest.raises(ValueError, match="exactly one TritonCompileConfig"):
        lower_model(traced, [(x,)], work_dir=tmp_path, options=LoweringOptions(()))
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="must be empty"):
        lowered(model, [(x,)], tmp_path)


GAIN = tl.constexpr(2.0)


@triton_aot({})
@triton.jit
def gained(x):
    tl.store(x, tl.load(x) * GAIN)


def test_a_lowered_module_never_mixes_two_values_of_a_constant(tmp_path, monkeypatch):
    def model(x):
        gained[(1,)](y := x.clone())
        return y

    module = lowered(model, [(torch.ones(1),)], tmp_path).module
    assert module(torch.ones(1)) == 2
    monkeypatch.setitem(globals(), "GAIN", tl.constexpr(3.0))
    with pytest.raises(ingot.ExportError, match="kernel gained has changed"):
        module(torch.ones(1).double())
