"""Gathers the report of a finished export."""

from __future__ import annotations

import pathlib
from typing import Any

import sympy

from ingot.capture.trace import Trace
from ingot.launch.targets import Target
from ingot.lower.program import Program
from ingot.pipeline.compare import Difference
from ingot.pipeline.entries import Entry
from ingot.pipeline.report import Report, TargetReport
from ingot.sizes.exprs import symbols_of
from ingot.sizes.space import Range, Space

_FAR = 2**40
Ends = tuple[int | None, int | None]


def _extent(trace: Trace, symbol: sympy.Symbol, ends: Ends) -> Ends:
    """The values of one size that the trace serves, as far as conditions on that size alone limit them."""
    conditions = [c.expr for c in trace.conditions() if symbols_of(c.expr) == {symbol}]
    span = Range(-_FAR if ends[0] is None else ends[0], _FAR if ends[1] is None else ends[1])
    if not conditions:
        return ends
    space = Space({symbol: span}, {symbol: trace.env.point[symbol]}, conditions)
    space.remove(sympy.Not(sympy.And(*conditions)))
    low, high = space.extent(symbol) or (span.low, span.high)
    return None if low == -_FAR else low, None if high == _FAR else high


def _sizes(programs: list[Program]) -> dict[str, Ends]:
    found: dict[str, list[Ends]] = {}
    for trace in (program.trace for program in programs):
        for dimension, symbol in trace.symbols.items():
            found.setdefault(dimension.name, []).append(_extent(trace, symbol, trace.ranges[dimension]))
    return {
        name: tuple(
            None if None in side else pick(side) for pick, side in zip((min, max), zip(*ends, strict=True), strict=True)
        )  # type: ignore[misc]
        for name, ends in found.items()
    }


def report(
    path: pathlib.Path,
    plans: dict[Target, dict[str, Any]],
    programs: dict[Target, list[tuple[Entry, list[Program]]]],
    errors: dict[Target, Difference | None],
    notes: list[str],
    seconds: float,
) -> Report:
    targets = {}
    for target, plan in plans.items():
        variants = [variant for entry in plan["entries"] for variant in entry["variants"]]
        kernels, error = tuple(kernel["name"] for kernel in plan["kernels"]), errors[target]
        measured = (False, None, None) if error is None else (True, error.largest, error.relative)
        targets[target.name] = TargetReport(kernels, len(variants), len(variants[0]["steps"]), *measured)
    sizes = _sizes([program for _, found in next(iter(programs.values())) for program in found])
    return Report(str(path), path.stat().st_size, targets, sizes, tuple(dict.fromkeys(notes)), seconds)
