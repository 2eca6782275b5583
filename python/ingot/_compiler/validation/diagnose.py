"""After a mismatch: finds the first line of the model at which the package and eager part ways.

A trace may carry out a line with other ops than eager does, and in another layout. So only what a line hands on to
later ones is looked at, and the line is blamed only if nothing that eager computes there equals that.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch

from ingot._base.source import outside_model, user_line
from ingot._compiler.capture.tape import Launch, Layout, Op, Step, Storage, Tape, Value, View
from ingot._compiler.capture.trace import Trace
from ingot._compiler.compile import compile_trace
from ingot._compiler.eager import kernels, reference
from ingot._compiler.eager.compare import Comparison
from ingot._compiler.eager.reference import tensors_in
from ingot._compiler.eager.screen import Rehearsals
from ingot._compiler.pipeline import write
from ingot._compiler.plan.emit import Contents
from ingot._compiler.triton.call import KernelCall
from ingot._compiler.triton.eager import EagerLauncher
from ingot._compiler.triton.targets import Target
from ingot._compiler.validation import package
from ingot._compiler.validation.judge import Case
from ingot._compiler.validation.shadow import Shadows
from ingot._runtime.host import EVERY_OP
from ingot._torch import pytree
from ingot.model import load

# A line, and the number of this unbroken stay on it. That is what a trace and an eager run have in common.
Visit = tuple[str, int]


class _Visits:
    def __init__(self) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        self.current: Visit = "", 0

    def enter(self, line: str) -> Visit:
        if line != self.current[0]:
            self.counts[line] += 1
            self.current = line, self.counts[line]
        return self.current


def _computes(op: Any) -> bool:
    return not op.is_view and "empty" not in str(op)


class _Watched(Shadows):
    """Keeps each tensor that a visit computes, with its shadow."""

    def __init__(self, *, on_gpu: bool) -> None:
        super().__init__(Rehearsals(), torch.inf, 0, on_gpu=on_gpu)
        self.visits = _Visits()
        self.made: dict[Visit, list[tuple[torch.Tensor, torch.Tensor]]] = collections.defaultdict(list)

    def _note(self, tensors: list[torch.Tensor]) -> None:
        self.made[self.visits.enter(user_line())] += [(t.clone(), self.memory.value(t).clone()) for t in tensors]

    def apply(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = super().apply(op, args, kwargs)
        if _computes(op):
            self._note(tensors_in(result))
        return result

    def launch(self, launcher: EagerLauncher, call: KernelCall) -> None:
        super().launch(launcher, call)
        self._note([kernels.whole(tensor) for tensor in launcher.written(call)])


def _read_by(record: Any) -> Iterator[Value]:
    if isinstance(record, Op):
        yield from (leaf for leaf in pytree.tree_leaves((record.args, record.kwargs)) if isinstance(leaf, Value))
    elif isinstance(record, Step):
        yield from (storage.owner for storage in record.storages)


def _with_probes(tape: Tape, visits: _Visits) -> tuple[Tape, list[tuple[Visit, str]]]:
    """The tape with a copy of what each step hands on to other lines as its outputs, and where each was made."""
    readers: dict[Value, set[str]] = collections.defaultdict(set, {value: {"the caller"} for value in tape.outputs})
    for record in tape.records:
        for value in _read_by(record):
            readers[value].add(record.source)
    records: list[Any] = []
    storages = dict(tape.storages)
    probes: dict[tuple[Visit, Any], tuple[str, Value]] = {}
    for record in tape.records:
        records.append(record)
        made: dict[Any, Value] = {}
        if isinstance(record, Op) and _computes(record.op):
            name, visit = str(record.op), visits.enter(record.source)
            made = {value: value for value in record.results if value and readers[value] - {record.source}}
        elif isinstance(record, Launch):
            call = next((call for _, call in record.paths if call), None)
            name, visit = call.name if call else "", visits.enter(record.source)
            if call and not kernels.is_ours(call, "ingot._compiler.kernels."):
                written = (s for s, access in zip(record.storages, record.access, strict=True) if "w" in access)
                made = {s: Value(Layout(s.owner.layout.dtype, (s.elements,), (1,))) for s in written}
                records += [View(storage, value, record.source) for storage, value in made.items()]
                storages |= {value: storage for storage, value in made.items()}
        for key, value in made.items():
            probes[visit, key] = name, (probe := Value(value.layout.packed()))
            storages[probe] = Storage(probe, tuple(range(len(probe.layout.sizes))), math.prod(probe.layout.sizes))
            records.append(Op(torch.ops.aten.clone.default, (value,), {}, [probe], record.source))
    outputs = [probe for _, probe in probes.values()]
    probed = dataclasses.replace(tape, records=records, outputs=outputs, storages=storages)
    return probed, [(visit, name) for (visit, _), (name, _) in probes.items()]


def _problem(got: torch.Tensor, candidates: list[tuple[torch.Tensor, torch.Tensor]]) -> str:
    """Empty if some candidate agrees, or none is comparable. Otherwise, the difference from the last."""
    problem = ""
    for expected, precise in candidates:
        if (expected.numel(), expected.dtype) != (got.numel(), got.dtype):
            continue
        tensors = [got, expected, precise]
        if expected.shape != got.shape:
            # The order of the elements is unknown.
            tensors = [torch.view_as_real(x) if x.is_complex() else x for x in tensors]
            tensors = [x.flatten().double().sort().values.to(x.dtype) for x in tensors]
        (comparison := Comparison(tensors[0], tensors[1])).explain(tensors[2])
        if not (problem := comparison.problem):
            break
    return problem


def first_difference(
    case: Case, original: Trace, target: Target, device: str, path: str, settings: write.Settings
) -> str:
    if case.earlier:
        return "The calls before it may have left another state."
    subject = case.entry.subject
    eager, visits = _Watched(on_gpu=device != "cpu" or not subject.launcher.target.is_cpu), _Visits()
    with outside_model():
        autocast_on_cpu = reference.run(subject, case.example, eager).autocast_on_cpu
    if autocast_on_cpu:
        return (
            "Under torch.autocast a package follows the GPU's rules, and eager followed the CPU's, which keep other "
            "ops in float32. Cast the result yourself, or export with the model on a GPU."
        )
    trace = copy.copy(original)
    trace.tape, places = _with_probes(original.tape, visits)
    with trace.recorder.fake_mode:
        trace.results = [torch.empty(value.layout.sizes, dtype=value.layout.dtype) for value in trace.tape.outputs]
    trace.result_tree, trace.phase = {"list": list(range(len(trace.results)))}, None
    contents = Contents()
    programs = [(case.entry, [compile_trace(trace, target, optimize=settings.optimize)])]
    write.package(path, [write.plan(programs, target, contents, settings, lambda text: None)], contents, [])
    with subject.reach.restored():
        results = package.call(load(path, device, host_ops=EVERY_OP), case.entry, case.example, device).results
    for (visit, name), got in zip(places, results[: len(places)], strict=True):
        line = visit[0]
        if visits.counts[line] == eager.visits.counts[line] and (problem := _problem(got, eager.made[visit])):
            return f"The first step that differs is {name} at {line}: {problem}."
    return "No line was found to differ when each one's result is kept, so the difference may come from fusing them."
