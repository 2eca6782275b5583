"""Checks that the model can do without its memos: the tables and last results that a package does not keep.

One sequence of eager calls runs twice, once as it is and once with the memos undone after each call.
"""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import re
from collections.abc import Callable
from typing import Any

import torch

from ingot._compiler.capture.arguments import Example
from ingot._compiler.capture.holders import PLAIN
from ingot._compiler.capture.reach import changes, leaves, unrecorded
from ingot._compiler.capture.state import REMEDY, State, listed
from ingot._compiler.capture.trace import Trace
from ingot._compiler.eager import experiment, reference
from ingot._compiler.eager.values import Vary, example_at
from ingot._compiler.pipeline.entries import Entry
from ingot.errors import ExportError

Traces = list[tuple[Entry, Trace]]


@dataclasses.dataclass
class _Seen:
    """`moved` has each memo whose layout, or whose values, the call has left otherwise than the call before did."""

    outcome: reference.Outcome | Exception
    moved: set[tuple[str, str]]


def _nudged(example: Example) -> Example:
    """Near enough for a cache that compares its keys loosely."""
    floats = (
        (leaf.double() * 1.01).to(leaf.dtype) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() else leaf
        for leaf in example.leaves
    )
    return dataclasses.replace(example, leaves=list(floats))


def _sequence(traces: Traces, vary: Vary) -> list[tuple[Entry, Example]]:
    """Each variant at its own sizes, at larger ones, and at its own again; then each entry after all the others."""
    calls: list[tuple[Entry, Example]] = []
    done: dict[Any, tuple[Entry, Example]] = {}
    for entry, trace in traces:
        point = {dimension: trace.env.point[symbol] for dimension, symbol in trace.symbols.items()}
        if (key := (entry.name, trace.inputs, *point.values())) in done:
            continue
        larger = {d: n + n // 2 + 1 for d, n in point.items()}
        larger = {d: n if (high := trace.ranges[d][1]) is None else min(n, high) for d, n in larger.items()}
        first, wide, last = (
            example_at(trace.example, at, vary, len(calls) + i) for i, at in enumerate((point, larger, point))
        )
        examples = [first, *([wide] if larger != point and trace.admits(wide) else []), last, *[_nudged(last)] * 2]
        calls += [(entry, example) for example in examples]
        done[key] = entry, first
    return calls + (list(done.values()) if len(done) > 1 else [])


def _contents(state: State) -> dict[tuple[str, str], set[Any]]:
    """Sets, since what an `lru_cache` holds comes in the order of its addresses, which also numbers equal paths."""
    found: dict[tuple[str, str], set[Any]] = collections.defaultdict(set)
    for path, value in leaves(state.reach.snapshot()):
        place = re.sub(r"#\d+", "", path)
        for memo in (memo for memo in state.memos if f"{path}.".startswith(f"{memo}.".lstrip("."))):
            if isinstance(value, torch.Tensor) and value.layout == torch.strided:
                data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
                found[memo, "layout"].add((place, value.shape))
                found[memo, "values"].add((place, hashlib.blake2b(data.tobytes()).digest()))
            else:
                found[memo, "layout"].add((place, type(value)))
                found[memo, "values"].add((place, repr(value) if type(value) in PLAIN else None))
    return found


def _run(state: State, calls: list[tuple[Entry, Example]], *, forgetful: bool) -> list[_Seen]:
    seen: list[_Seen] = []
    last: dict[tuple[str, str], set[Any]] = {}
    with reference.session(calls[0][0].subject) as eager:
        for entry, example in calls:
            before = state.reach.snapshot()
            outcome = experiment.attempt(eager, entry.subject, example)
            with unrecorded():
                now = _contents(state)
                for change in changes(before) if forgetful else ():
                    if change.path in state.memos:
                        change.put(change.old)
            seen.append(_Seen(outcome, {key for key in now if now[key] != last.get(key)}))
            last = now
    return seen


def _needed(state: State, traces: Traces) -> set[str]:
    ran: collections.Counter[str] = collections.Counter()
    for vary in Vary:
        calls = _sequence(traces, vary)
        kept, forgotten = (_run(state, calls, forgetful=flag) for flag in (False, True))
        for index, (ours, theirs) in enumerate(zip(kept, forgotten, strict=True)):
            # A memo has nothing to learn from the same call again. What goes on changing may matter much later.
            if index and calls[index][1] is calls[index - 1][1] and (drifting := ours.moved - theirs.moved):
                return {path for path, _ in drifting}
            if not experiment.agree(ours.outcome, theirs.outcome):
                return set(state.memos)
        failures = [seen.outcome for seen in kept if isinstance(seen.outcome, Exception)]
        ran.update(entry.name for (entry, _), seen in zip(calls, kept) if not isinstance(seen.outcome, Exception))
        if not failures:
            return set()
    if all(ran[entry.name] > 1 for entry, _ in traces):
        return set()
    if any(state.memos.values()):
        return set(state.memos)
    raise ExportError(
        f"a call leaves {listed(state.memos)} in Python. To learn whether later calls need that, export must run the "
        f"model, which fails here: {failures[0]}"
    )


def check(traces: Traces, progress: Callable[[str], None]) -> None:
    """Raises `Revised` if a memo must be state after all."""
    state = traces[0][0].subject.state
    if not state.memos:
        return
    progress(f"checking that no call needs {listed(state.memos)}")
    if needed := _needed(state, traces):
        if state.keep(needed):
            state.revise()
        raise ExportError(
            f"the model keeps state in Python ({listed(needed)}) that later calls depend on, and that changes its "
            f"size or follows a size; {REMEDY}"
        )
