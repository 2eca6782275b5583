"""What the benchmarks of layers and ops share: a command line, a table's rows, and the copy to compare with."""

from __future__ import annotations

import argparse
from collections.abc import Callable

import torch
import triton


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds `--device`, seeds PyTorch, and prints what is being measured on."""
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the script, small")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA GPU; --device cpu tries the script")
    torch.manual_seed(0)
    card = torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU"
    print(f"{card}, torch {torch.__version__}, triton {triton.__version__}")
    return arguments


class Rows:
    """Prints a table's rows, and goes on after one that fails."""

    def __init__(self) -> None:
        self.failures: list[str] = []

    def report(self, name: str, measure: Callable[[], str]) -> None:
        try:
            print(f"| {name} | {measure()} |", flush=True)
        except Exception as error:
            self.failures.append(name)
            print(f"| {name} | FAILED: {type(error).__name__}: {error} |", flush=True)


def copies(source: torch.Tensor) -> list[Callable[[], object]]:
    """The driver's copy, and a kernel that moves the same bytes. A baseline is the faster of the two."""
    words = source.view(torch.int32)
    target = torch.empty_like(words)
    return [lambda: target.copy_(words), lambda: torch.bitwise_not(words, out=target)]
