"""Control flow, messages and launches on the CPU device."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close

import ingot


@pytest.fixture(autouse=True)
def _on_cpu():
    with ingot.on_cpu():
        yield


@triton.jit(noinline=True)
def collatz(n):
    if n <= 1:
        return 0, n
    steps, peak = 0, n
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps, peak = steps + 1, max(peak, n)
    return steps, peak


@triton.jit
def clipped(n):
    if n > 40:
        return 40
    if n < 3:
        return n * 7
    return n + 1


@triton.jit
def branching(n):
    steps, peak = collatz(n)
    a, b = 0, 1
    for i in range(steps, 0, -2):
        for j in range(i % 3):
            a, b = b, (a + b + j) % 1000
        if i % 5 == 0:
            a += peak % 7
    return a * clipped(steps) + b


@triton.jit
def branching_kernel(out, end):
    n = tl.program_id(0) + tl.num_programs(0) * (tl.program_id(1) + tl.num_programs(1) * tl.program_id(2))
    if n >= end:
        return
    tl.assume(n >= 0)
    tl.store(out + n, branching(n))


def test_loops_branches_and_calls_match_the_same_python():
    plain = {"collatz": collatz.fn, "clipped": clipped.fn}
    reference = type(branching.fn)(branching.fn.__code__, plain)
    out = torch.full((60,), -1)
    branching_kernel[5, 4, 3](out, 55)
    assert out.tolist() == [reference(n) for n in range(55)] + [-1] * 5


@triton.jit
def rotate_kernel(out, x, n):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    a = tl.load(x + at)
    b, c, stale = a * 0.5, tl.zeros_like(a), a
    for i in range(n):
        stale = c
        c = tl.dot(c, b, c) + a
        a, b = tl.trans(b), a * 0.25
        if i % 2 == 1:
            b += tl.sum(stale, 0)[None, :] * 0.01
    tl.store(out + at, a + b + c + stale)


@pytest.mark.parametrize("n", [0, 2, 5])
def test_tiles_that_a_loop_swaps_and_reuses(n):
    x, out = torch.randn(2, 16, 16)
    rotate_kernel[(1,)](out, x, n)
    a, b, c, stale = x, x * 0.5, torch.zeros_like(x), x
    for i in range(n):
        stale, c, a, b = c, c @ b + c + a, b.T, a * 0.25
        b = b + stale.sum(0) * 0.01 * (i % 2)
    assert_close(out, a + b + c + stale, rtol=1e-4, atol=1e-4)


@triton.jit
def scalar_kernel(out, flag, small, large, single: tl.float32, double: tl.float64, half: tl.float16):
    values = (flag, small, large, single, double, half)
    for index in tl.static_range(len(values)):
        tl.store(out + index, values[index])


def test_scalars_keep_their_widths():
    out = torch.empty(6, dtype=torch.float64)
    scalar_kernel[(1,)](out, True, -5, 2**40 + 1, 0.1, 0.1, 0.1)
    assert out.tolist() == [1, -5, 2**40 + 1, torch.tensor(0.1).item(), 0.1, torch.tensor(0.1).half().item()]


@triton.jit(debug=True)
def talking_kernel(x):
    tile = tl.load(x + tl.arange(0, 2))
    tl.device_assert(tile < 10, "must be < 10\n")
    tl.device_print("tile", tile, tile * 0.5)
    tl.device_print("bits", tl.load(x), hex=True)


def test_print_and_assert(capfd):
    talking_kernel[(1,)](torch.tensor([-1, 3], dtype=torch.int32))
    assert capfd.readouterr().out.splitlines() == [
        "pid (0, 0, 0) idx (0) tile: (operand 0) -1",
        "pid (0, 0, 0) idx (1) tile: (operand 0) 3",
        "pid (0, 0, 0) idx (0) tile: (operand 1) -0.500000",
        "pid (0, 0, 0) idx (1) tile: (operand 1) 1.500000",
        "pid (0, 0, 0) idx () bits: 0xffffffff",
    ]
    with pytest.raises(ingot.DeviceError, match=r"talking_kernel.*at test_tile_control.py:\d+: must be < 10\\n"):
        talking_kernel[(1,)](torch.tensor([0, 10], dtype=torch.int32))


@triton.jit
def exotic_kernel(x):
    tl.store(x, tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1) + 1)
    tl.store(x + 1, tl.inline_asm_elementwise("activemask.b32 $0;", "=r", [], tl.int32, False, 1))


def test_everything_missing_is_named_at_once():
    with pytest.raises(ingot.ExportError, match=r"exotic_kernel.*%laneid.* at test_tile_control.py:\d+;.*activemask"):
        exotic_kernel[(1,)](torch.zeros(2))


@triton.jit
def double_kernel(out, x):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + at, tl.load(x + at) * 2)


def doubles(x):
    out = torch.empty_like(x)
    double_kernel[(len(x) // 1024,)](out, x)
    return (out.numpy() == x.numpy() * 2).all()


def test_threads_launch_at_once():
    inputs = torch.randn(4, 256 * 1024)
    assert doubles(inputs[0])
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(doubles, list(inputs) * 25))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_launches():
    x = torch.randn(256 * 1024)
    assert doubles(x)
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if doubles(x) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_grid_that_a_gpu_refuses_is_refused():
    with pytest.raises(ingot.Error, match="from 0 to 65535 on axis 1"):
        double_kernel[1, 65536](torch.zeros(1024), torch.zeros(1024))


@pytest.mark.parametrize(("bits", "threads"), [("128", "1"), ("256", "5")])
def test_narrower_vector_units_and_other_thread_counts(bits, threads):
    chosen = "test_dot or layout or ulps or narrow_floats or wrap or saturate or reductions"
    chosen += " or spin_lock or a_choice or runs_once"
    files = [__file__.replace("control", part) for part in ("numbers", "tensors", "memory", "products")]
    environment = os.environ | {"INGOT_CPU_VECTOR_BITS": bits, "INGOT_NUM_THREADS": threads}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", chosen, *files]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout
