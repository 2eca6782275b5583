"""Lowers a trace to a program: its steps, over buffers, with the tensors that it returns."""

from __future__ import annotations

import dataclasses

from ingot.capture.trace import Trace
from ingot.capture.weights import Weight
from ingot.errors import ExportError
from ingot.launch.targets import Target
from ingot.lower import cache, steps


@dataclasses.dataclass
class Prepare:
    """Steps that compute `results` from `sources`, ahead of any call."""

    sources: list[Weight]
    results: list[Weight]
    steps: list[steps.Step]


@dataclasses.dataclass
class Program:
    trace: Trace
    steps: list[steps.Step]
    random: bool = False
    folded: Prepare | None = None


class Unsupported(ExportError):
    def __init__(self, found: list[tuple[str, str]]) -> None:
        self.found = list(dict.fromkeys(found))
        listed = "".join(f"\n  {source or 'unknown line'}: {op}" for op, source in self.found)
        super().__init__(
            f"these ops have no form that a package can run:{listed}\n"
            "Rewrite them with other ops, or name them in host_ops to have the serving program run them."
        )


def _lower(trace: Trace, target: Target, optimize: bool) -> tuple[list[steps.Step], bool, Prepare | None]:
    # Importing Inductor would take a fifth of an export that finds its lowering on disk.
    from ingot.lower import lowering

    return lowering.lower(trace, target, optimize)


def lower(trace: Trace, target: Target, *, optimize: bool = True) -> Program:
    return Program(trace, *cache.cached(trace, target, optimize, lambda: _lower(trace, target, optimize)))
