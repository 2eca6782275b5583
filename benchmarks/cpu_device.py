"""Times ordinary Triton kernels on the CPU device against PyTorch's own CPU ops, with the same threads.

python benchmarks/cpu_device.py [--threads N] [--repeats N]
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
from collections.abc import Callable, Iterator

import torch
import triton
import triton.language as tl

import ingot

Run = Callable[[], object]


@triton.jit
def product(a, b, c, m, n, k, a_row, a_depth, b_depth, b_column, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, k, BLOCK):
        depths = start + tl.arange(0, BLOCK)
        a_mask = (rows[:, None] < m) & (depths[None, :] < k)
        b_mask = (depths[:, None] < k) & (columns[None, :] < n)
        left = tl.load(a + rows[:, None] * a_row + depths[None, :] * a_depth, a_mask, other=0.0)
        right = tl.load(b + depths[:, None] * b_depth + columns[None, :] * b_column, b_mask, other=0.0)
        total += tl.dot(left, right, input_precision="ieee")
    tl.store(c + rows[:, None] * n + columns[None, :], total, (rows[:, None] < m) & (columns[None, :] < n))


@triton.jit
def softmax(x, y, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + columns, columns < n, other=-float("inf"))
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(y + tl.program_id(0) * n + columns, powers / tl.sum(powers, 0), columns < n)


def cases() -> Iterator[tuple[str, Run, Run, torch.Tensor, torch.Tensor]]:
    """A name, our run and PyTorch's, and the tensors that each writes."""
    n = 1024
    a, b, ours, theirs = torch.randn(4, n, n)
    for name, right in (("product 1024^3", b), ("product 1024^3, b transposed", b.T)):
        yield (
            name,
            lambda b=right: product[n // 64, n // 64](a, b, ours, n, n, n, *a.stride(), *b.stride(), BLOCK=64),
            lambda b=right: torch.mm(a, b, out=theirs),
            ours,
            theirs,
        )
    x, y, z = torch.randn(3, 4096, n)
    yield "softmax 4096 x 1024", lambda: softmax[(4096,)](x, y, n, BLOCK=n), lambda: torch.softmax(x, 1, out=z), y, z


def milliseconds(run: Run, repeats: int) -> tuple[float, float]:
    """The median wall time, and the median CPU time of all threads together."""
    run()
    # Lets the other side's idle threads stop spinning.
    time.sleep(0.2)
    walls, cpus = [], []
    for _ in range(repeats):
        wall, cpu = time.perf_counter(), time.process_time()
        run()
        walls.append(time.perf_counter() - wall)
        cpus.append(time.process_time() - cpu)
    return 1e3 * statistics.median(walls), 1e3 * statistics.median(cpus)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, default=21)
    options = parser.parse_args()
    os.environ["INGOT_NUM_THREADS"] = str(options.threads)
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    print(f"{options.threads} threads; median milliseconds of wall time, and of CPU time in brackets")
    print(f"{'':30}{'Ingot':>18}{'PyTorch':>18}{'ratio':>16}")
    with ingot.on_cpu():
        for name, ours, theirs, result, expected in cases():
            (wall, cpu), (their_wall, their_cpu) = (milliseconds(run, options.repeats) for run in (ours, theirs))
            torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-5 * float(expected.abs().max()))
            times = f"{wall:9.2f} ({cpu:6.2f}){their_wall:9.2f} ({their_cpu:6.2f})"
            print(f"{name:30}{times}{wall / their_wall:9.2f} ({cpu / their_cpu:4.2f})")


if __name__ == "__main__":
    main()
