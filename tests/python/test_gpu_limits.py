"""What a package asks of a card and its driver. None of this needs a GPU."""

import functools
import pathlib
import re

import pytest
import safetensors
import torch
import triton
import triton.language as tl
from exporting import dim, plan_of
from triton.runtime.errors import OutOfResources

import ingot
from ingot._compiler.capture import launches
from ingot._compiler.triton import fake_device, targets
from ingot._compiler.triton.binding import bind
from ingot._compiler.triton.call import specialize
from ingot._compiler.triton.compiler import compile_kernel
from ingot._torch import toolchain

pytestmark = pytest.mark.usefixtures("opaque_kernels")


def packaged(model, examples, folder, name, shapes=None):
    """The report, and the plan's kernels by name."""
    report = ingot.export(model, examples, folder / "m.ingot", shapes, [name], tune=False, validate=False)
    return report, {kernel["name"]: kernel for kernel in plan_of(folder / "m.ingot", name)["kernels"]}


@triton.jit
def squared(x, out, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    m, n, inner = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    total = tl.zeros((M, N), tl.float32)
    gate = total
    for start in range(0, k, K):
        a, b = tl.load(x + m * k + start + inner[None, :]), x + (start + inner[:, None]) * 512 + n
        total, gate = tl.dot(a, tl.load(b), total), tl.dot(a, tl.load(b + 256), gate)
    tl.store(out + m * N + n, (total * gate).to(tl.float16))


@pytest.mark.parametrize(
    ("name", "sizes", "options"),
    [
        pytest.param("sm_100", (256, 256, 16), {"num_warps": 8, "num_stages": 1}, id="tensor memory"),
        pytest.param("sm_86", (64, 64, 128), {"num_stages": 6}, id="shared memory, once aligned"),
        pytest.param("sm_90", (32, 32, 16), {"num_warps": 64}, id="threads"),
        pytest.param("sm_90", (32, 32, 16), {"num_ctas": 32}, id="large cluster"),
        pytest.param("sm_80", (32, 32, 16), {"num_ctas": 2}, id="no clusters"),
    ],
)
def test_a_config_that_could_not_be_launched_is_passed_over(tmp_path, name, sizes, options):
    configs = [triton.Config(dict(zip("MNK", sizes)), **options), triton.Config(dict.fromkeys("MNK", 16))]
    tuned = triton.autotune(configs, key=[])(squared)

    def model(x):
        tuned[(1,)](x, out := x.new_empty(512, 512), len(x))
        return out

    packaged(model, (torch.ones(512, 512).half(),), tmp_path, name, ({0: dim(low=256)},))
    kernels = plan_of(tmp_path / "m.ingot", name)["kernels"]
    assert len(kernels) == 2 and all("M=16, N=16" in kernel["config"] for kernel in kernels)


def test_a_config_that_won_at_the_example_must_fit_too(tmp_path, monkeypatch):
    configs = [triton.Config(dict.fromkeys("MNK", 16), num_warps=warps) for warps in (2, 64)]
    tuned = triton.autotune(configs, key=[])(squared)
    monkeypatch.setattr(launches, "nearest", lambda *_: configs[1])
    _, kernels = packaged(lambda x: tuned[(1,)](x, x, 16) and None, (torch.ones(512, 512).half(),), tmp_path, "sm_90")
    assert kernels["squared"]["threads"] == 64


@triton.jit
def held(x, N: tl.constexpr):
    values = tl.load(x + tl.arange(0, N))
    tl.store(x + tl.arange(0, N), values / tl.sum(values))


def test_more_registers_than_a_block_can_have_do_not_fit():
    request = specialize(bind(held, (1,), (torch.ones(1), 65536), {"num_warps": 32, "maxnreg": 128}))
    with pytest.raises(OutOfResources, match="threads, Required: 1024"):
        compile_kernel(request, targets.find("sm_80"))


CUDA = """
__global__ void __launch_bounds__(64) bounded(float* x) { x[threadIdx.x] = 1; }
__global__ void staged(float* x) { __shared__ float s[8192]; s[threadIdx.x] = x[0]; __syncthreads(); x[1] = s[5]; }
__global__ void summed(float* x) { for (int i = blockIdx.x; i < x[1]; i += gridDim.x) atomicAdd(x, 1.f); }
__global__ void meeting(float* x) { atomicAdd(x, 1.f); while (*(volatile float*)x < gridDim.x) {} }
"""


@pytest.mark.parametrize(
    ("name", "fits", "too_large", "what"),
    [("bounded", (64,), (65,), "threads"), ("staged", (32, 195 << 10), (32, (195 << 10) + 1), "shared memory")],
)
def test_a_cuda_kernel_that_could_not_be_launched_is_refused(tmp_path, name, fits, too_large, what):
    kernel = ingot.cuda_kernel(CUDA, name)
    packaged(lambda x: kernel[1, *fits](x), (torch.ones(64),), tmp_path, "sm_90")
    with pytest.raises(ingot.ExportError, match=f"out of resource: {what}"):
        packaged(lambda x: kernel[1, *too_large](x), (torch.ones(64),), tmp_path, "sm_90")


@triton.jit
def blocks(x, KIND: tl.constexpr):
    if KIND == "barrier":
        tl.atomic_add(x, 1)
        while tl.atomic_add(x, 0) < tl.num_programs(0):
            pass
    elif KIND == "volatile":
        while tl.load(x, volatile=True) < tl.program_id(0):
            pass
    elif KIND == "queue":
        item = tl.atomic_add(x, 1)
        while item < 100:
            tl.store(x + 1 + item, 1)
            item = tl.atomic_add(x, 1)
    elif KIND == "by SM":
        tl.store(x + tl.extra.cuda.smid(), 1)
    else:
        tl.store(x + tl.program_id(0), 1)


def sms():
    return torch.cuda.get_device_properties(0).multi_processor_count


def sms_by_triton():
    return triton.runtime.driver.active.utils.get_device_properties(0)["multiprocessor_count"]


@pytest.fixture(autouse=True)
def nothing_told(monkeypatch):
    monkeypatch.setattr(fake_device, "SM_COUNTS_TOLD", set())


def test_a_count_that_was_kept_from_another_target_is_the_one_recorded(tmp_path):
    kept = functools.cache(sms)
    for name in ("sm_89", "sm_80"):
        _, kernels = packaged(
            lambda x: blocks[(kept(),)](x, "barrier") and None, (torch.zeros(4).int(),), tmp_path, name
        )
        assert kernels["blocks"]["sm_count"] == kept()


@pytest.mark.parametrize(
    ("kind", "grid", "options", "expected"),
    [
        ("plain", sms, {}, {}),
        ("queue", sms, {}, {}),
        ("plain", lambda: 2 * sms(), {"launch_cooperative_grid": True}, {"sm_count": 72}),
        ("plain", lambda: 5, {"launch_cooperative_grid": True}, {"sm_count": 5}),
        ("barrier", lambda: sms() - 2, {}, {"sm_count": 70}),
        ("volatile", lambda: sms_by_triton() - 1, {}, {"sm_count": 71}),
        ("barrier", lambda: 72, {}, {"sm_count": 72}),
        ("barrier", lambda: 50, {}, {}),
        ("barrier", lambda: 2 * 170, {}, {}),
        ("by SM", sms, {}, {"sm_count": 72, "sm_exact": True}),
    ],
)
def test_only_a_launch_that_relies_on_the_sm_count_records_it(tmp_path, kind, grid, options, expected):
    def model(x):
        blocks[(grid(),)](x, kind, **options)

    report, kernels = packaged(model, (torch.zeros(200, dtype=torch.int32),), tmp_path, "sm_86")
    assert {field: value for field, value in kernels["blocks"].items() if field.startswith("sm_")} == expected
    assert [note.split()[-1] for note in report.notes if "SMs" in note] == [str(n) for n in [*expected.values()][:1]]


@pytest.mark.parametrize(("name", "expected"), [("summed", None), ("meeting", 72)])
def test_a_cuda_kernel_whose_blocks_wait_records_the_sm_count(tmp_path, name, expected):
    kernel = ingot.cuda_kernel(CUDA, name)
    _, kernels = packaged(lambda x: kernel[sms(), 1](x), (torch.ones(2),), tmp_path, "sm_86")
    assert [record.get("sm_count") for record in kernels.values()] == [expected]


def test_launches_whose_blocks_wait_are_not_merged(tmp_path):
    def model(a, b):
        for x in (a, b):
            blocks[(sms(),)](x, "barrier")

    counters = tuple(torch.zeros(4, dtype=torch.int32) for _ in range(2))
    assert list(packaged(model, counters, tmp_path, "sm_86")[1]) == ["blocks"]


@pytest.mark.parametrize(("version", "driver"), [("7.8", 11080), ("8.5", 12050), ("8.7", 12080), ("9.0", 13000)])
def test_ptx_needs_the_release_that_brought_it(version, driver):
    assert toolchain.driver_needs(12, 80, f"//\n.version {version}\n") == {"cuda": 12000, "ptx_cuda": driver}


def test_a_package_records_its_driver_whether_or_not_inductor_has_run(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_PTXAS_PATH", raising=False)
    major, minor = map(int, triton.knobs.nvidia.ptxas.version.split("."))
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(pathlib.Path(torch.__file__).parent / "bin" / "ptxas"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = packaged(lambda x: held[(1,)](x, 8) and None, (torch.ones(8),), tmp_path, "sm_80")[1]["held"]
    assert (kernel["cuda"], kernel["ptx_cuda"]) == (major * 1000, major * 1000 + minor * 10)
    with safetensors.safe_open(tmp_path / "m.ingot", "np") as package:
        cubin = package.get_tensor(f"__ingot__/kernel/{kernel['binary']}").tobytes()
    assert set(re.findall(rb"release ([\d.]+)", cubin)) <= {f"{major}.{minor}".encode()}
