"""Gives every entry its programs for one target, in each phase that the model's state in Python can be in."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from ingot._base.source import outside_model
from ingot._compiler.capture import copies
from ingot._compiler.capture.digest import Digest
from ingot._compiler.capture.state import REMEDY, Revised, listed
from ingot._compiler.capture.trace import Trace
from ingot._compiler.capture.weights import Weight
from ingot._compiler.pipeline import containers, fakeness, memos
from ingot._compiler.pipeline.cover import Cover
from ingot._compiler.pipeline.entries import Entry
from ingot._compiler.plan.program import Program
from ingot._compiler.sizes.exprs import expr_of
from ingot._compiler.triton.targets import Target
from ingot.errors import ExportError

Programs = list[tuple[Entry, list[Program]]]


def _used(programs: list[Program]) -> list[tuple[Weight, bool]]:
    inputs = (storage for program in programs for storage in program.trace.tape.inputs)
    return [(storage.origin, storage.written) for storage in inputs if isinstance(storage.origin, Weight)]


def _effect(program: Program) -> bytes:
    """Equal for two programs that accept the same calls and do the same with them."""
    trace, digest = program.trace, Digest(weights_by_value=False)
    results = [None if isinstance(leaf, torch.Tensor) else expr_of(leaf) for leaf in trace.results]
    conditions = [condition.expr for condition in trace.conditions()]
    digest.add([trace.next_counts, list(trace.counts)])
    digest.add([trace.tape, trace.inputs, list(trace.ranges.values()), conditions, results, trace.result_tree])
    return digest.hash.digest()


class _Phases:
    """For each phase and entry, `found` has the programs, or why the entry cannot be called then."""

    def __init__(self, entries: list[Entry], target: Target, optimize: bool, progress: Callable[[str], None]) -> None:
        self._entries, self._target, self._optimize, self._progress = entries, target, optimize, progress
        self._state, launcher = entries[0].subject.state, entries[0].subject.launcher
        self._winners = launcher.winners if launcher.target == target else {}
        self.found: dict[tuple[int, str], Cover | ExportError] = {}

    def programs(self, phase: int | None = None, entry: Entry | None = None) -> list[Program]:
        covers = (
            c for (k, name), c in sorted(self.found.items()) if phase in (None, k) and (not entry or name == entry.name)
        )
        return [program for cover in covers if isinstance(cover, Cover) for program in cover.programs]

    def run(self) -> None:
        state, weights = self._state, self._entries[0].subject.weights
        while True:
            while missing := [
                (k, e) for k in range(len(state.phases)) for e in self._entries if (k, e.name) not in self.found
            ]:
                self._cover(*missing[0])
            self._check_failures()
            used = _used(self.programs())
            for weight in (weight for weight, written in used if written):
                weight.state = True
            if weights.join_overlapping({weight for weight, _ in used}):
                state.revise()
            stale = [key for key, cover in self.found.items() if isinstance(cover, Cover) and self._is_stale(cover)]
            if not stale:
                break
            self.found = {key: cover for key, cover in self.found.items() if key not in stale}
        state.stores.check_sharing()

    def _is_stale(self, cover: Cover) -> bool:
        """Whether it left out an assignment that a call reads, or took for constant a weight that a call writes."""
        dropped = any(program.trace.dropped & self._state.stores.read for program in cover.programs)
        folded = (weight for p in cover.programs if p.folded for weight in p.folded.sources)
        settings = (weight for p in cover.programs for weight in p.trace.recorder.settings)
        return dropped or any(weight.state for weight in (*folded, *settings))

    def _cover(self, phase: int, entry: Entry) -> None:
        subject = entry.subject if phase == 0 else dataclasses.replace(entry.subject, phase=phase, readings={})
        cover, known = (
            Cover(subject, self._target, self._winners, self._optimize, self._progress),
            len(self._state.phases),
        )
        try:
            cover.run(entry.arguments.examples)
        except ExportError as error:
            if phase > 0 or self._state.memos:
                self._state.doubt()
            # One entry may need another to have run, and the model itself then fails.
            if len(self._entries) == 1 or isinstance(error.__cause__, ExportError | None):
                raise (
                    error if phase == 0 else ExportError(f"{error} (in a call that follows others)")
                ) from error.__cause__
            self.found[phase, entry.name] = error
            return
        self.found[phase, entry.name] = cover
        if phase > 0 and len(self._state.phases) > known:
            self._look_ahead(cover.programs[0].trace)

    def _look_ahead(self, trace: Trace) -> None:
        """State that never settles is refused before each of its phases has been lowered."""
        point = {dimension: trace.env.point[symbol] for dimension, symbol in trace.symbols.items()}
        seen = set(range(trace.subject.phase + 1))
        while trace.next_phase not in seen:
            seen.add(trace.next_phase)
            subject = dataclasses.replace(trace.subject, phase=trace.next_phase, readings={})
            trace = Trace(subject, trace.example, trace.inputs, point)
            # Any other error is met again, and explained, when the phase is covered.
            with outside_model(), contextlib.suppress(RuntimeError, TypeError, ValueError, LookupError):
                trace.run(self._target, self._winners)

    def _check_failures(self) -> None:
        for (phase, name), error in self.found.items():
            entry = next(entry for entry in self._entries if entry.name == name)
            if isinstance(error, ExportError) and not (self.programs(phase) and self.programs(entry=entry)):
                if self._state.memos and not self.programs(entry=entry):
                    raise ExportError(
                        f"{error}. If it needs what another call leaves in Python ({listed(self._state.memos)}): "
                        f"that changes its size or follows a size; {REMEDY}"
                    ) from error.__cause__
                raise error

    def merged(self) -> list[int]:
        """For each phase, the first one that no sequence of calls can tell from it."""
        phases = range(len(self._state.phases))
        if len(phases) == 1:
            return [0]
        marks: list[Any] = [[list(map(_effect, self.programs(k, entry))) for entry in self._entries] for k in phases]
        first: list[int] = []
        while first != (first := [marks.index(mark) for mark in marks]):
            marks = [(first[k], [first[program.trace.next_phase] for program in self.programs(k)]) for k in phases]
        return first


def build_programs(
    entries: list[Entry],
    target: Target,
    built: dict[Target, Programs],
    optimize: bool,
    progress: Callable[[str], None],
    notes: list[str],
) -> Programs:
    """`built` has the programs of earlier targets, which serve this one too where they asked nothing about theirs."""
    for earlier in built.values():
        if all(program.trace.portable for _, programs in earlier for program in programs):
            return earlier
    state = entries[0].subject.state
    while True:
        state.restart()
        with contextlib.suppress(Revised):
            (phases := _Phases(entries, target, optimize, progress)).run()
            fakeness.check(entries)
            memos.check([(entry, p.trace) for entry in entries for p in phases.programs(entry=entry)], progress)
            break
    for entry in entries:
        containers.check(entry, [program.trace for program in phases.programs(entry=entry)])
    entries[0].subject.weights.conceal_settings()
    copies.mark(entries[0].subject.weights, state.reach, dict(_used(phases.programs())))
    first = phases.merged()
    kept = sorted(set(first))
    for (phase, name), cover in phases.found.items():
        if isinstance(cover, ExportError):
            when = "before any other call" if phase == 0 else "after some sequences of calls"
            notes.append(f"entry {name!r} is refused {when}, since {cover}")
        elif phase in kept:
            notes += cover.notes
            for trace in (program.trace for program in cover.programs if len(kept) > 1):
                trace.phase = kept.index(phase), kept.index(first[trace.next_phase])
    return [(entry, [program for phase in kept for program in phases.programs(phase, entry)]) for entry in entries]
