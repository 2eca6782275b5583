"""Times what the host spends on a call: of an `ingot.op`, of a `cuda_kernel`, and of a graph of `backend="ingot"`."""

from __future__ import annotations

import argparse
import enum
import sys
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import ingot
from ingot._backend.entry import compile_graph

OP_TARGET = 1.0
Row = tuple[str, Callable[[], str]]


def microseconds(run: Callable[[], object], calls: int, wait: Callable[[], None] = lambda: None) -> float:
    """The best of many short batches, which other work on the machine disturbs least."""
    best = float("inf")
    for _ in range(40):
        began = time.perf_counter()
        for _ in range(calls):
            run()
        wait()
        best = min(best, time.perf_counter() - began)
    return best / calls * 1e6


class Mode(enum.Enum):
    FAST = 1


def one(x: Tensor) -> Tensor:
    return x


def eight(a: Tensor, b: Tensor, c: Tensor, d: Tensor, e: Tensor, f: Tensor, g: Tensor, h: Tensor, n: int) -> Tensor:
    return a


def writes(cache: Tensor, x: Tensor, positions: Tensor) -> None:
    pass


def mixed(x: Tensor, bias: Tensor | None, mode: Mode, generator: torch.Generator | None) -> Tensor:
    return x


def pair(cache: tuple[Tensor, Tensor], x: Tensor) -> None:
    pass


def op_rows(device: str) -> Iterator[Row]:
    x = torch.ones(4, device=device)
    for label, body, mutates, arguments in (
        ("one tensor", one, (), (x,)),
        ("eight tensors and a number", eight, (), (*[x] * 8, 3)),
        ("three tensors, one written", writes, ("cache",), (x, x, x)),
        ("an optional, an enum and a generator", mixed, (), (x, None, Mode.FAST, torch.Generator(device))),
        ("a written pair of tensors", pair, ("cache",), ((x, x), x)),
    ):
        wrapped = ingot.op(f"benchmark::{body.__name__}", mutates=mutates)(body)

        def measure(body=body, wrapped=wrapped, arguments=arguments) -> str:
            extra = microseconds(lambda: wrapped(*arguments), 500) - microseconds(lambda: body(*arguments), 500)
            return f"{extra:.2f} | {'met' if extra <= OP_TARGET else 'MISSED'}"

        yield f"`ingot.op` over the bare function: {label}", measure

    def dispatched() -> str:
        theirs = torch.library.custom_op("benchmark::theirs", writes, mutates_args=("cache",))
        return f"{microseconds(lambda: theirs(x, x, x), 100) - microseconds(lambda: writes(x, x, x), 100):.2f} | "

    yield "`torch.library.custom_op` over the bare function: three tensors, one written", dispatched


def graph_rows(device: str) -> Iterator[Row]:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    layers = [part for _ in range(8) for part in (torch.nn.Linear(16, 16), torch.nn.GELU())]
    models = {"one addition": lambda x: x + 1, "eight small layers": torch.nn.Sequential(*layers).to(device)}
    ways = {"eager": None, '`backend="ingot"`': {"backend": compile_graph}}
    if device == "cuda":
        ways |= {"Inductor": {}, "Inductor, `reduce-overhead`": {"mode": "reduce-overhead"}}
    x = torch.randn(4, 16, device=device)
    for label, model in models.items():
        for way, options in ways.items():

            @torch.no_grad()
            def measure(model=model, options=options) -> str:
                torch.compiler.reset()
                run = model if options is None else torch.compile(model, **options)
                for _ in range(3):
                    torch.testing.assert_close(run(x), model(x), rtol=1e-4, atol=1e-4)
                return f"{microseconds(lambda: run(x), 20, wait):.1f} | "

            yield f"{label}, {way}", measure


def launch_rows(device: str) -> Iterator[Row]:
    def measure() -> str:
        source = "__global__ void fill(float* x, float value) { x[threadIdx.x] = value; }"
        fill, x = ingot.cuda_kernel(source, "fill"), torch.zeros(32, device=device)
        taken = microseconds(lambda: fill[1, 32](x, 2.5), 50, torch.cuda.synchronize)
        torch.testing.assert_close(x, torch.full_like(x, 2.5))
        return f"{taken:.1f} | "

    if device == "cuda":
        yield "an eager launch of a `cuda_kernel`", measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    device = parser.parse_args().device
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA GPU; --device cpu runs on the CPU device")
    torch.manual_seed(0)
    card = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{card}, Python {sys.version.split()[0]}, torch {torch.__version__}\n")
    print(f"| Call | µs | Target of {OP_TARGET:g} µs |\n|---|--:|---|")
    failed = False
    for name, measure in (*op_rows(device), *launch_rows(device), *graph_rows(device)):
        try:
            print(f"| {name} | {measure()} |", flush=True)
        except Exception as error:
            failed = True
            print(f"| {name} | FAILED: {type(error).__name__}: {error} | |", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
