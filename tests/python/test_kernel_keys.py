"""No cache serves a kernel after something that it reads has changed."""

import dataclasses
import importlib
import math
import sys
import types

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from exporting import agree, compiled, plan_of

import ingot
from ingot._compiler.triton.call import Constant, KernelCall, Pointer, Scalar, specialize
from ingot._compiler.triton.keys import key_of

LIBRARY = """
import numpy as np
import triton
import triton.language as tl

FACTOR = tl.constexpr({0})
TABLE = np.full(2000, 1.0)
TABLE[1000] = {0}

class Nested:
    class Inner:
        factor = tl.constexpr({0})

class Options:
    @property
    def factor(self):
        return FACTOR

OPTIONS = Options()

@triton.jit
def by_global(x):
    return x * FACTOR

@triton.jit
def by_default(x, factor: tl.constexpr = FACTOR):
    return x * factor

@triton.jit
def by_text(x):
    return x * {0}

@triton.constexpr_function
def looked_up():
    return float(TABLE[1000])

def closing_over(factor):
    @triton.jit
    def by_closure(x):
        return x * factor
    return by_closure

by_closure = closing_over(FACTOR)

@tl.core._aggregate
class Scaled:
    factor: tl.constexpr

    @triton.constexpr_function
    def __init__(self):
        self.factor = FACTOR
"""
WAYS = (
    "x * library.FACTOR",
    "x * library.Nested.Inner.factor",
    "x * library.OPTIONS.factor",
    "x * getattr(library, NAME)",
    "x * library.looked_up()",
    "x * library.Scaled().factor",
    "library.by_global(x)",
    "library.by_default(x)",
    "library.by_text(x)",
    "library.by_closure(x)",
    "PASSED(x)",
)
KERNEL = """
@triton.jit
def kernel{0}(source, out, PASSED: tl.constexpr, NAME: tl.constexpr):
    x = tl.load(source + tl.arange(0, 8))
    tl.store(out + tl.arange(0, 8), {1})
"""


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Writes the library with a factor. Gives the kernels, either those of before or as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    head = "import triton\nimport triton.language as tl\nimport edited_library as library\n"
    (tmp_path / "edited_kernels.py").write_text(head + "".join(KERNEL.format(*way) for way in enumerate(WAYS)))

    def run(factor, anew):
        (tmp_path / "edited_library.py").write_text(LIBRARY.format(factor))
        importlib.invalidate_caches()
        importlib.reload(importlib.import_module("edited_library"))
        kernels = importlib.import_module("edited_kernels")
        return importlib.reload(kernels) if anew else kernels

    yield run
    del sys.modules["edited_library"], sys.modules["edited_kernels"]


def every_way(kernels, x):
    rows = [torch.empty_like(x) for _ in WAYS]
    for index, row in enumerate(rows):
        passed = kernels.library.by_global if "PASSED" in WAYS[index] else None
        getattr(kernels, f"kernel{index}")[(1,)](x, row, passed, "FACTOR")
    return torch.stack(rows)


@pytest.mark.parametrize("anew", [False, True], ids=["same kernels", "imported again"])
def test_a_launch_and_an_export_follow_each_edit(tmp_path, device, edit, anew):
    x = torch.randn(8, device=device)
    for factor in (2.0, 5.25):
        kernels, expected = edit(factor, anew), (x * factor).expand(len(WAYS), 8)
        with ingot.on_cpu():
            agree(every_way(kernels, x.cpu()), expected.cpu())
        agree(compiled(lambda x, k=kernels: every_way(k, x), (x,), tmp_path, device, validate=False)(x), expected)


def test_tritons_disk_cache_does_not_serve_the_old_constant(tmp_path, edit):
    def ptx(factor):
        with ingot.on_cpu():
            return edit(factor, True).kernel0.warmup(torch.float32, torch.float32, None, "", grid=None).asm["ptx"]

    for factor in (7.0, 11.25):
        assert f"0f{np.float32(factor).view(np.uint32):08X}" in ptx(factor)


def test_the_key_is_the_same_for_the_same_code(edit):
    def keys(factor):
        kernels = edit(factor, True)
        return [key_of(getattr(kernels, f"kernel{index}")) for index in range(len(WAYS))]

    assert keys(3.0) == keys(3.0)


def test_a_launch_is_spelled_as_in_released_tuning_files():
    kernel = types.SimpleNamespace(cache_key="K", arg_names=["x", "n", "B"])
    call = KernelCall(kernel, (Pointer(0, "*fp32", 64), Scalar(9), Constant(4)), {"num_warps": 2}, (3, 1, 1))
    assert call.numbers() == [64, 9, 3, 1, 1]
    expected = "('K', {'x': '*fp32', 'n': 'i32', 'B': 'constexpr'}, [((2,), 4)], (), [('num_warps', 2)])"
    assert specialize(call).tritons_key == expected


@dataclasses.dataclass
class Tile:
    width: int
    note: str = dataclasses.field(default="", repr=False)


def test_constants_that_print_alike_have_keys_of_their_own():
    def closing_over(factor):
        @triton.jit
        def helper(x):
            return x * factor

        return helper

    helpers = [closing_over(tl.constexpr(factor)) for factor in (1, 1.0, "1", True, 0.0, -0.0)]
    values = [*helpers, *((helper,) for helper in helpers), Tile(4), Tile(4, "other"), Tile(8)]
    assert len(set(map(key_of, values))) == len(values)


SETTINGS = types.ModuleType("settings")


@triton.jit
def shifted(x):
    tl.store(x, tl.load(x) + SETTINGS.SHIFT)


def test_a_constant_that_changes_during_the_trace_is_refused(tmp_path):
    def model(x):
        y = x.clone()
        for shift in (1.0, 2.0):
            SETTINGS.SHIFT = tl.constexpr(shift)
            shifted[(1,)](y)
        return y

    SETTINGS.SHIFT = tl.constexpr(2.0)
    with pytest.raises(ingot.ExportError, match=r"SHIFT|kernel shifted changed after the model had launched it"):
        compiled(model, (torch.ones(1),), tmp_path, "cpu", validate=False)


@triton.jit
def by_architecture(old, new):
    if tl.target_info.cuda_capability_geq(9):
        tl.store(new, 1.0)
    else:
        tl.store(old, 1.0)


def test_what_a_kernel_writes_is_found_for_each_target_that_it_asks_about(tmp_path):
    path, names = tmp_path / "m.ingot", ["sm_80", "sm_90", "cpu"]
    for _ in range(2):
        ingot.export(
            lambda a, b: by_architecture[(1,)](a, b) and None, (torch.ones(1), torch.ones(1)), path, None, names
        )
        for name, written in zip(names, (0, 1, 0)):
            (variant,) = plan_of(path, name)["entries"][0]["variants"]
            operands = [operand for step in variant["steps"] for operand in step["operands"]]
            assert {variant["buffers"][o["buffer"]]["index"] for o in operands if "w" in o["access"]} == {written}


@triton.constexpr_function
def from_settings(width):
    import os

    from torch.cuda import get_device_capability

    return math.log2(width) * float(os.environ["KERNEL_GAIN"]) * get_device_capability()[0]


@triton.jit
def by_settings(x, WIDTH: tl.constexpr):
    i = tl.arange(0, triton.next_power_of_2(WIDTH))
    tl.store(x + i, tl.log2(tl.load(x + i)) * math.pi * from_settings(WIDTH))


def test_a_kernel_may_use_the_environment_and_what_a_trace_patches(tmp_path, monkeypatch):
    def model(x):
        by_settings[(1,)](y := x.clone(), 4)
        return y

    x = torch.rand(4) + 1
    for gain in (3, 5):
        monkeypatch.setenv("KERNEL_GAIN", str(gain))
        agree(compiled(model, (x,), tmp_path, "cpu")(x), x.log2() * math.pi * 2 * gain * 8)


def test_a_cuda_kernel_follows_its_header_and_refuses_a_later_edit(tmp_path):
    def made(factor):
        (tmp_path / "factor.h").write_text(f"#define FACTOR {factor}f\n")
        source = '#include "factor.h"\n__global__ void times(float* x) { x[threadIdx.x] *= FACTOR; }'
        return ingot.cuda_kernel(source, "times", options=[f"-I{tmp_path}"])

    first, second = made(2.0), made(3.0)
    assert key_of(first._function) != key_of(second._function) == key_of(made(3.0)._function)
    with pytest.raises(ingot.ExportError, match="a header of CUDA kernel times has changed"):
        ingot.export(lambda x: first[1, 4](x), (torch.ones(4),), tmp_path / "m.ingot", targets=["sm_86"], tune=False)
