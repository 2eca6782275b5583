"""Times the host's part of a launch: Triton's own, and that of a module lowered by ingot.aot_tensor."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

import ingot
from ingot.aot_tensor.api.lowering import lower_model
from ingot.aot_tensor.types import triton_aot

TARGET = 1 / 3
# Fewer than the driver can queue, so that the host never waits for the GPU.
LAUNCHES = 200
SIZE = 16


@triton.jit
def add(x, y, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < count) + tl.load(y + at, at < count), at < count)


@triton.jit
def add_strided(x, y, out, rows, columns, x0, x1, y0, y1, out0, out1, scale, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < columns)
    total = tl.load(x + row * x0 + column * x1, inside) + scale * tl.load(y + row * y0 + column * y1, inside)
    tl.store(out + row * out0 + column * out1, total, inside)


def few(kernel: Any, x: torch.Tensor, y: torch.Tensor, out: torch.Tensor, times: int) -> None:
    for _ in range(times):
        kernel[(1,)](x, y, out, SIZE * SIZE, BLOCK=256)


def many(kernel: Any, x: torch.Tensor, y: torch.Tensor, out: torch.Tensor, times: int) -> None:
    for _ in range(times):
        kernel[(1,)](x, y, out, SIZE, SIZE, SIZE, 1, SIZE, 1, SIZE, 1, 1.0, ROWS=SIZE, COLUMNS=SIZE, num_warps=2)


def tuned(kernel: Any, x: torch.Tensor, y: torch.Tensor, out: torch.Tensor, times: int) -> None:
    for _ in range(times):
        kernel[lambda meta: (SIZE * SIZE // meta["BLOCK"],)](x, y, out, SIZE * SIZE)


def microseconds(run: Callable[..., None], device: str) -> float:
    x, y, out = torch.randn(3, SIZE, SIZE, device=device)
    run(x, y, out, 1)
    if not torch.equal(out, x + y):
        raise ValueError("wrong results")
    times = []
    for _ in range(50 if device == "cuda" else 5):
        if device == "cuda":
            torch.cuda.synchronize()
        began = time.perf_counter()
        run(x, y, out, LAUNCHES)
        times.append((time.perf_counter() - began) * 1e6 / LAUNCHES)
    return statistics.median(times)


def measure(kernel: Any, loop: Callable[..., None], device: str) -> str:
    marked = triton_aot({})(kernel)

    def launches(*arguments: Any) -> None:
        loop(marked, *arguments)

    graph = torch.fx.Graph()
    graph.output(graph.call_function(launches, tuple(map(graph.placeholder, ("x", "y", "out", "times")))))
    with tempfile.TemporaryDirectory() as folder:
        example = (*torch.randn(3, SIZE, SIZE, device=device), 1)
        ours = microseconds(lower_model(torch.fx.GraphModule({}, graph), [example], work_dir=folder).module, device)
    with ingot.on_cpu() if device == "cpu" else contextlib.nullcontext():
        theirs = microseconds(lambda *arguments: loop(kernel, *arguments), device)
    verdict = "" if device == "cpu" else "met" if ours <= TARGET * theirs else "MISSED"
    return f"{theirs:.2f} | {ours:.2f} | {ours / theirs:.2f} | {verdict}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="on the cpu, times include the kernel"
    )
    device = parser.parse_args().device
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA GPU; --device cpu tries the script")
    card, other = (torch.cuda.get_device_name(), "Triton") if device == "cuda" else ("CPU", "ingot.on_cpu")
    print(f"{card}, torch {torch.__version__}, triton {triton.__version__}")
    print(f"| Kernel | {other}, µs | Lowered, µs | Ratio | Target of a third |\n|---|--:|--:|--:|---|")
    autotuned = triton.autotune([triton.Config({"BLOCK": block}) for block in (128, 256)], ["count"])(add)
    failed = False
    for name, kernel, loop in (
        ("5 arguments", add, few),
        ("14 arguments", add_strided, many),
        ("autotuned", autotuned, tuned),
    ):
        try:
            print(f"| {name} | {measure(kernel, loop, device)} |", flush=True)
        except Exception as error:
            failed = True
            print(f"| {name} | FAILED: {type(error).__name__}: {error} |", flush=True)
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
