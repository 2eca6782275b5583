"""Gathers the report of a finished export."""

from __future__ import annotations

import pathlib
import re
from collections.abc import Iterator
from typing import Any

import sympy

from ingot._compiler.capture.tape import Op
from ingot._compiler.capture.trace import Trace
from ingot._compiler.pipeline.entries import Entry
from ingot._compiler.plan.emit import NESTED
from ingot._compiler.plan.program import Program
from ingot._compiler.sizes.exprs import symbols_of
from ingot._compiler.sizes.space import Range, Space
from ingot._compiler.triton.targets import Target
from ingot._compiler.validation.package import Findings
from ingot._export.report import Report, TargetReport

_FAR = 2**40
_BOTH = [True, False], [False, True]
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


def _once(texts: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))


def _asserts(steps: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    for step in steps:
        if step["op"] == "assert":
            yield step["source"], step["text"]
        for field in NESTED:
            yield from _asserts(step.get(field, []))


def _checks(entry: Entry, programs: list[Program], variants: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """Each condition on the values of a call, with its line. An int input's limits are among the sizes."""
    for variant in variants:
        floats = [s["name"] for s in variant["symbols"] if s.get("float") and s["source"]["kind"] == "scalar"]
        for guard in variant["guards"]:
            if any(re.search(rf"(?<![\w.]){re.escape(name)}(?![\w.])", guard["text"]) for name in floats):
                yield guard["source"], guard["text"]
        yield from _asserts(variant["steps"])
    for index, name in enumerate(entry.arguments.names):
        specs = [variant["inputs"][index] for variant in variants]
        values = list(dict.fromkeys(spec["value"] for spec in specs if "value" in spec))
        if values and all("value" in spec or spec["kind"] == "none" for spec in specs) and values not in _BOTH:
            yield "", f"{name} is {' or '.join(map(str, values))}"
    for record in (record for program in programs for record in program.trace.tape.all_records()):
        if isinstance(record, Op) and "_assert_async" in str(record.op):
            yield record.source, next((a for a in record.args if isinstance(a, str) and a), "torch._assert_async")


def report(
    path: pathlib.Path,
    plans: dict[Target, dict[str, Any]],
    programs: dict[Target, list[tuple[Entry, list[Program]]]],
    findings: dict[Target, Findings],
    notes: list[str],
    seconds: float,
    stages: dict[str, float],
) -> Report:
    targets, checks = {}, []
    for target, plan in plans.items():
        variants = [variant for entry in plan["entries"] for variant in entry["variants"]]
        kernels, found = tuple(kernel["name"] for kernel in plan["kernels"]), findings.get(target, Findings())
        counts = kernels, len(variants), len(variants[0]["steps"])
        lists = tuple(found.calls), _once(found.left_out), _once(found.not_compared)
        targets[target.name] = TargetReport(*counts, bool(found.calls), found.largest, found.relative, *lists)
        notes = [*notes, *found.not_compared]
        for (entry, own), written in zip(programs[target], plan["entries"], strict=True):
            for source, text in _checks(entry, own, written["variants"]):
                checks.append(": ".join(filter(None, (entry.name, source, text))))
    sizes = _sizes([program for _, own in next(iter(programs.values())) for program in own])
    liftings = [each for plan in plans.values() for each in plan.get("liftings", ())]
    lifted = _once([each["kernel"] for each in liftings if not each["reason"]])
    reasons = {each["kernel"]: each["reason"] for each in liftings if each["reason"]}
    details = _once(notes), seconds, _once(checks), stages, lifted, reasons
    return Report(str(path), path.stat().st_size, targets, sizes, *details)
