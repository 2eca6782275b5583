"""After a mismatch: finds the first line of the model at which the package and eager part ways."""

from __future__ import annotations

import collections
import copy
import dataclasses
from typing import Any

import torch

import ingot
from ingot.capture.tape import Launch, Layout, Op, Tape, Value, View
from ingot.launch.targets import Target
from ingot.lower.emit import Contents
from ingot.lower.program import lower
from ingot.pipeline import reference, validate, write
from ingot.pipeline.compare import difference, tolerance
from ingot.pipeline.validate import Case
from ingot.source import outside_model, user_line


class _Visits:
    """Numbers each unbroken stay on a line, which is what a trace and an eager run have in common."""

    def __init__(self) -> None:
        self.last: dict[tuple[str, int], tuple[str, Any]] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._line: str | None = None

    def note(self, line: str, name: str, value: Any) -> None:
        self._counts[line] += line != self._line
        self._line = line
        self.last[line, self._counts[line]] = name, value


def _with_probes(tape: Tape) -> tuple[Tape, _Visits]:
    """The tape with a copy of what each visit to a line left behind as its outputs."""
    records: list[Any] = []
    visits = _Visits()
    for record in tape.records:
        records.append(record)
        if isinstance(record, Op) and not record.op.is_view and "empty" not in str(record.op):
            name, value = (
                str(record.op),
                next((v for v in (*record.results, *record.args) if isinstance(v, Value)), None),
            )
        elif isinstance(record, Launch) and (
            written := [s for s, a in zip(record.storages, record.access, strict=True) if "w" in a]
        ):
            name = next(call.name for _, call in record.paths if call)
            value = Value(Layout(written[0].owner.layout.dtype, (written[0].elements,), (1,)))
            records.append(View(written[0], value, record.source))
        else:
            continue
        if value is not None:
            probe = Value(value.layout)
            records.append(Op(torch.ops.aten.clone.default, (value,), {}, [probe], record.source))
            visits.note(record.source, name, probe)
    return dataclasses.replace(tape, records=records, outputs=[probe for _, probe in visits.last.values()]), visits


def first_difference(case: Case, target: Target, device: str, path: str, settings: write.Settings) -> str:
    eager = _Visits()
    with outside_model():
        reference.run(
            case.entry.subject, case.example, lambda name, t: eager.note(user_line(), name, t.detach().clone())
        )
    trace = copy.copy(case.trace)
    trace.tape, visits = _with_probes(case.trace.tape)
    with trace.recorder.fake_mode:
        trace.results = [torch.empty(value.layout.sizes, dtype=value.layout.dtype) for value in trace.tape.outputs]
    trace.result_tree = {"list": list(range(len(trace.results)))}
    contents = Contents()
    programs = [(case.entry, [lower(trace, target, optimize=settings.optimize)])]
    write.package(path, [write.plan(programs, target, contents, settings, lambda text: None)], contents, [])
    results = validate.call(ingot.load(path, device), case.entry, case.example, device).results
    for (visit, (name, _)), got in zip(visits.last.items(), results, strict=True):
        expected = eager.last.get(visit, ("", None))[1]
        if expected is None or (expected.numel(), expected.dtype) != (got.numel(), got.dtype):
            continue
        if problem := difference(got.flatten(), expected.flatten(), tolerance(case.trace.tape)).problem:
            return f"The first step that differs is {name} at {visit[0]}: {problem}."
    if case.expected.autocast_on_cpu:
        return (
            "Under torch.autocast a package follows the GPU's rules, and eager followed the CPU's, which keep other "
            "ops in float32. Cast the result yourself, or export with the model on a GPU."
        )
    return "No single line differs when each one's result is kept, so the difference comes from fusing them."
