"""`ingot.cuda_kernel`. NVRTC compiles for real; without a GPU, references and a fake driver do the running."""

import dataclasses
import os
import re
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch
from exporting import agree, compiled, dim, plan_of

import ingot
from ingot._compiler.triton import resources
from ingot._cuda import nvrtc

AXPY = """
#include <cuda_bf16.h>
using index_t = long long;
namespace blas {
template <class T> __global__ void axpy(const T* __restrict__ x, const T* bias, T* y, float a, index_t n) {
  for (index_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
    y[i] = T(a * float(x[i]) + float(y[i]) + (bias ? float(bias[0]) : 0.0f));
  }
}
}
"""
GEOMETRY = """
extern "C" __global__ void geometry(int* out) {
  unsigned shared;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(shared));
  const unsigned found[] = {gridDim.x, gridDim.y, gridDim.z, blockDim.x, blockDim.y, blockDim.z, shared};
  for (int i = 0; i < 7; ++i) out[i] = found[i];
}
"""
STORE = """
#include <cuda_fp16.h>
enum class Mode : short { a, b };
extern "C" __global__ void store(void* out, TYPE value) { *static_cast<TYPE*>(out) = value; }
"""
SCALARS = {
    "bool": (torch.bool, True),
    "Mode": (torch.int16, -3),
    "unsigned": (torch.uint32, 2**32 - 2),
    "size_t": (torch.int64, 2**40 + 1),
    "__half": (torch.float16, 0.1),
    "float": (torch.float32, 0.1),
    "double": (torch.float64, 0.1),
}


@pytest.fixture(autouse=True, scope="module")
def _has_nvrtc():
    try:
        nvrtc._library()
    except ingot.ExportError as error:
        pytest.skip(str(error))


def axpy_reference(x, bias, y, a, n):
    y.view(-1)[:n] += a * x.view(-1)[:n] + (0 if bias is None else bias[0])


@pytest.fixture(scope="module")
def axpy():
    return ingot.cuda_kernel(AXPY, "blas::axpy<float>", reference=axpy_reference)


def model_of(axpy):
    def model(x, bias):
        y = x.cos()
        axpy[(x.numel() + 63) // 64, 64](x, bias, y, 0.5, x.numel())
        axpy[2, 32](x, None, y, 2, x.numel())
        return y * 2

    return model


def expected(x, bias):
    return (x.cos() + 2.5 * x + bias) * 2


@pytest.mark.parametrize("backend", [None, "aot_eager", "ingot"])
def test_it_runs_eagerly_and_compiled_for_all_sizes(axpy, device, backend):
    torch.compiler.reset()
    model = model_of(axpy)
    model = torch.compile(model, backend=backend, fullgraph=True, dynamic=True) if backend else model
    for n in (5, 300):
        x, bias = torch.randn(n, device=device), torch.randn(1, device=device)
        agree(model(x, bias), expected(x, bias))


def test_inductor_and_bfloat16_on_a_gpu(axpy, gpu):
    x, bias = torch.randn(1000, device=gpu), torch.randn(1, device=gpu)
    agree(torch.compile(model_of(axpy), fullgraph=True)(x, bias), expected(x, bias))
    x, y = x.bfloat16(), torch.ones(1000, device=gpu, dtype=torch.bfloat16)
    ingot.cuda_kernel(AXPY, "blas::axpy<__nv_bfloat16>")[4, 128](x, None, y, 2.0, 1000)
    agree(y, 2 * x + 1, 1e-2)


def test_it_exports_as_a_launch_and_the_reference_serves_the_cpu(axpy, device, tmp_path):
    x, bias = torch.randn(100, device=device), torch.randn(1, device=device)
    loaded = compiled(model_of(axpy), (x, bias), tmp_path, device, ({0: dim(low=2)}, None))
    agree(loaded(x := torch.randn(777, device=device), bias), expected(x, bias))


def test_the_plan_has_the_kernels_own_widths_and_accesses(axpy, tmp_path):
    def model(x, y):
        axpy[(x.numel() + 63) // 64, 64](x, None, y, 0.5, x.numel())

    shapes = ({0: dim()}, {0: dim()})
    ingot.export(model, (torch.randn(9), torch.randn(9)), tmp_path / "m", shapes, ["cpu", "sm_80"], tune=False)
    plan = plan_of(tmp_path / "m", "sm_80")
    (kernel,) = plan["kernels"]
    assert (kernel["params"], kernel["threads"]) == (["ptr", "u64", "ptr", "f32", "i64"], 64)
    assert kernel["name"].startswith("_ZN4blas4axpyIf") and kernel["ptx"]
    ((step,),) = (variant["steps"] for variant in plan["entries"][0]["variants"])
    assert (step["op"], [operand["access"] for operand in step["operands"]]) == ("launch", ["r", "rw"])


def scalars_and_geometry():
    stores = {name: ingot.cuda_kernel(STORE, "store", options=[f"-DTYPE={name}"]) for name in SCALARS}
    geometry = ingot.cuda_kernel(GEOMETRY, "geometry")

    def model(x):
        results = [torch.empty(1, dtype=dtype, device=x.device) for dtype, _ in SCALARS.values()]
        for (name, (_, value)), out in zip(SCALARS.items(), results):
            stores[name][1, 1](out, value)
        results.append(torch.empty(7, dtype=torch.int32, device=x.device))
        geometry[(x.shape[0], 3), (8, 4, 2), 256](results[-1])
        return results

    wanted = [[torch.tensor(value, dtype=dtype).item()] for dtype, value in SCALARS.values()]
    return model, [*wanted, [11, 3, 1, 8, 4, 2, 256]]


def test_scalars_and_geometry_reach_a_gpu(gpu, tmp_path):
    model, wanted = scalars_and_geometry()
    loaded = compiled(model, (torch.ones(4, device=gpu),), tmp_path, gpu, ({0: dim()},))
    for run in (model, loaded):
        assert [result.tolist() for result in run(torch.ones(11, device=gpu))] == wanted


def test_scalars_and_geometry_reach_a_fake_driver(tmp_path, monkeypatch):
    folder = Path(__file__).resolve().parents[2] / "build" / "fake_cuda"
    if not (folder / "libcuda.so.1").exists():
        pytest.skip("the fake driver has not been built")

    def as_text(*arguments):
        """The fake driver reads a kernel's parameters from PTX, where they are plain bits."""
        made = real(*arguments)
        return dataclasses.replace(made, cubin=re.sub(rb"\.param \.[usf]", b".param .b", made.ptx))

    real = nvrtc.compile_source
    monkeypatch.setattr(nvrtc, "compile_source", as_text)
    monkeypatch.setattr(resources, "usage", lambda *_: resources.Usage(32, 0, 0))
    model, wanted = scalars_and_geometry()
    ingot.export(model, (torch.ones(4),), tmp_path / "m", ({0: dim()},), ["sm_90"], tune=False, validate=False)
    safetensors.torch.save_file({"x": torch.ones(11)}, tmp_path / "in")
    command = ["ingot", "run", tmp_path / "m", "--inputs", tmp_path / "in", "--outputs", tmp_path / "out"]
    subprocess.run([*command, "--device", "cuda:0"], env=os.environ | {"LD_LIBRARY_PATH": str(folder)}, check=True)
    got = safetensors.torch.load_file(tmp_path / "out")
    assert [got[f"output{index}"].tolist() for index in range(len(got))] == wanted


def test_a_compile_error_has_the_compilers_message():
    with pytest.raises(ingot.ExportError, match=r'(?s)broken does not compile.*\(2\).*"missing" is undefined'):
        ingot.cuda_kernel("__global__ void broken(int* x) {\n  *x = missing;\n}", "broken")
    with pytest.raises(ingot.ExportError, match='"absent" is undefined'):
        ingot.cuda_kernel(GEOMETRY, "absent")
    with pytest.raises(ingot.ExportError, match="parameter 1 to be a pointer or a number"):
        ingot.cuda_kernel("struct S { int a; }; __global__ void f(S* p, S s) {}", "f")
    with pytest.raises(ingot.ExportError, match=r"pointers that are not const, \[1\], got 0"):
        ingot.cuda_kernel("__global__ void f(const int* p, int* q) {}", "f", writes=[0])


def test_writes_names_the_pointers_that_change(device):
    source = "__global__ void twice(float* x, float* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }"
    twice = ingot.cuda_kernel(source, "twice", writes=[1], reference=lambda x, y: y.copy_(2 * x))
    x, y = torch.randn(8, device=device), torch.empty(8, device=device)
    twice[1, 8](x, y)
    agree(y, 2 * x)
    assert x._version == 0 < y._version


def test_a_flag_compiles(device):
    source = "__global__ void mark(int* y, bool on) { y[threadIdx.x] = on; }"
    mark = ingot.cuda_kernel(source, "mark", reference=lambda y, on: y.fill_(on))
    run = torch.compile(lambda y, on: mark[1, 4](y, on), backend="aot_eager", fullgraph=True)
    for on in (True, False):
        run(y := torch.full((4,), 7, dtype=torch.int32, device=device), on)
        assert y.tolist() == [on] * 4


def test_bad_launches_are_named(axpy, tmp_path):
    x, y = torch.ones(4), torch.ones(4)
    for launch, message in (
        (lambda: axpy[1, 4](x, None, y, 1.0), "expected 5 arguments, got 4"),
        (lambda: axpy[1, 4](x.double(), None, y, 1.0, 4), r"argument 0 to suit float\*, got a tensor of torch.float64"),
        (lambda: axpy[1, 4](x, None, y, 1.0, 4.0), "argument 4 to be an integer"),
        (lambda: axpy[1, 4](x, 3, y, 1.0, 4), "argument 1 to be a tensor or None"),
        (lambda: axpy[1, (64, 32)](x, None, y, 1.0, 4), "at most 1024 threads"),
        (lambda: axpy[1.5, 4], "the grid to be one to three integers"),
        (lambda: axpy[1], r"expected \[grid, block\]"),
    ):
        with pytest.raises(ingot.InputError, match=message):
            launch()
    bare = ingot.cuda_kernel(GEOMETRY, "geometry")
    with pytest.raises(ingot.InputError, match="given no reference"):
        bare[1, 1](x.int())
    with pytest.raises(ingot.ExportError, match="given no reference"):
        ingot.export(lambda x: bare[1, 1](x), (x.int(),), tmp_path / "m", targets=["cpu"])
