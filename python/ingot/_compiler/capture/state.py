"""What a model keeps in Python from one call to the next.

Each tensor that a call leaves behind becomes a weight that the package writes. All the rest, such as flags and which
attributes are still None, is a phase: each phase is traced by itself, and a call moves the package on to the next one.
Two kinds of value are in no phase: those that no later call looks at, and memos, which later calls can do without.
An integer that takes too many values is in a phase only as a count, whose value the runtime keeps.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import re
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch

from ingot._compiler.capture import counts, keys
from ingot._compiler.capture.holders import (
    PLAIN,
    Cache,
    Contents,
    Holder,
    Sequence,
    Unkept,
    holders_of,
    joined,
    rebuilt,
    same_contents,
)
from ingot._compiler.capture.reach import (
    ABSENT,
    WHOLE,
    Change,
    Reach,
    Snapshot,
    changes,
    leaves,
    unrecorded,
    unrolled,
    walk,
)
from ingot._compiler.capture.recorder import Recorder
from ingot._compiler.capture.stores import Store, Stores, fits, is_fixed
from ingot._compiler.capture.tripwire import Tripwire
from ingot._compiler.capture.varying import varying_storages
from ingot._compiler.capture.weights import Weight, Weights, overlap
from ingot._compiler.sizes.exprs import expr_of, symbols_of
from ingot._torch.fake import FakeTensor
from ingot.errors import ExportError

_PHASE_LIMIT = 16
_SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
REMEDY = "keep it in a tensor of a fixed size, such as a buffer"


class Revised(BaseException):
    """Something that earlier traces assumed of the model's state is untrue, so they must be made again."""


@dataclasses.dataclass
class Phase:
    """`contents` is what differs from the user's own."""

    contents: dict[Holder, Contents]
    key: keys.Key
    origin: Callable[[], dict[Weight, torch.Tensor]] = dict
    # As the first trace that led here left them.
    counts: list[counts.Left] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def values(self) -> dict[Weight, torch.Tensor]:
        """What the examples' calls have written on the way here. It steers code that branches on a value."""
        return self.origin()


def listed(paths: Any) -> str:
    names = sorted(paths)
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _kin(path: str) -> str:
    """What a path shares with the same attribute of the other layers."""
    return re.sub(r"\.\d+(?=\.|$)", "", path)


def _numbers(value: Any) -> tuple[Any, ...]:
    return tuple(value) if type(value) is torch.Size else (value,) if type(value) in _SYMBOLIC else ()


def _is_opaque(value: Any) -> bool:
    kind = type(value)
    compared = kind.__eq__ is not object.__eq__ and kind.__hash__ is not None  # type: ignore[comparison-overlap]
    known = callable(value) or issubclass(kind, tuple | types.ModuleType)
    return not (kind in PLAIN or compared or known or next(holders_of(value), None))


class State:
    def __init__(self, reach: Reach, weights: Weights) -> None:
        self.reach, self._weights = reach, weights
        self.phases = [Phase({}, {})]
        self.stores = Stores()
        # The memos' paths, each with whether it could be state after all.
        self.memos: dict[str, bool] = {}
        self._kept: set[str] = set()
        self._wires: dict[str, Tripwire] = {}
        self.looked_at: set[str] = set()
        # The kin of the integers that are counts; and by memo, of those that could be.
        self._counted: set[str] = set()
        self._integers: dict[str, set[str]] = {}
        self.must_revise = False

    def restart(self) -> None:
        del self.phases[1:]
        self._wires.clear()
        self.must_revise = False

    def revise(self) -> NoReturn:
        # The model may catch it, as with a bare `except`.
        self.must_revise = True
        raise Revised

    def keep(self, paths: set[str]) -> bool:
        """These were taken for memos, and are not. False if none of them can be state."""
        possible = {path for path in paths if self.memos.get(path)}
        self._kept |= possible
        self._counted.update(*(self._integers.get(path, ()) for path in possible))
        self.memos = {path: flag for path, flag in self.memos.items() if path not in possible}
        return bool(possible)

    def doubt(self) -> None:
        """A trace has failed. Revises whatever was left out of the phases, if anything was."""
        if wired := set(map(_kin, self._wires)):
            self.looked_at |= wired
        if wired or self.keep(set(self.memos)):
            self.revise()

    def values(self) -> dict[str, torch.Tensor]:
        """After eager calls, the tensor that each assigned weight must equal, by the weight's name."""
        places = self.stores.by_path()
        now = dict(leaves(self.reach.snapshot())) if places else {}
        with unrecorded():
            found = {path: self._weights.locate(place) for path, place in places.items()}
            alike = (p for p, place in places.items() if isinstance(now.get(p), torch.Tensor) and fits(place, now[p]))
            return {found[path][0].name: now[path] for path in alike if found[path][1] is None}

    @contextlib.contextmanager
    def unchanged(self, what: str) -> Iterator[None]:
        before = self.reach.snapshot()
        yield
        with unrecorded():
            found = {change.path for change in changes(before) if type(change.holder) is not Cache}
        if found:
            raise ExportError(f"{what} changes {listed(found)} in Python; return the new value instead")

    def after_call(
        self, recorder: Recorder, phase: int, origin: Callable[[], Any]
    ) -> tuple[int, list[Store], list[counts.Left]]:
        """The phase that a traced call leads to, the copies with which it must end, and the counts that it leaves."""
        if self.must_revise:
            raise Revised
        self.stores.note(recorder)
        view = self.reach.start | self.phases[phase].contents
        moved = recorder.moved()
        with unrecorded():
            self._check_arrays(recorder)
            if not moved and all(same_contents(contents, holder.read()) for holder, contents in view.items()):
                return phase, [], []
            before = self.reach.snapshot(view)
            old = dict(leaves(before))
            left = counts.take_out(recorder, self.reach.snapshot(), old, lambda path: _kin(path) in self._counted)
            found = changes(before)
            if kinds := [type(change.holder) for change in found if isinstance(change.holder, Unkept)]:
                paths = {change.path for change in found if type(change.holder) is kinds[0]}
                raise ExportError(kinds[0].complaint.format(listed(paths)))
            self._wire_logs(found)
            self._forget_memos(recorder, changes(before), before, old)
            first = self.reach.snapshot(self.reach.start)
            after = self.reach.snapshot()
            # An object that has moved, as in a swap, takes its old contents along to its new path.
            old |= leaves({holder: (path, view[holder]) for holder, (path, _) in after.items() if holder in before})
            data = {id(real): fake for real, fake in moved if self._keeps_data(recorder, real, fake, old)}
            placed, stores = self.stores.place(recorder, dict(leaves(after)), old, dict(leaves(first)), data)
            contents = self._settled(after, view, placed, old)
            key = keys.difference(self.reach.snapshot(contents), first)
            key |= {f"<count {each.count.index}>": (each.count,) for each in left}
        different = {holder: found for holder, found in contents.items() if found is not self.reach.start.get(holder)}
        return self._number(Phase(different, key, origin, left)), stores, left

    def _number(self, phase: Phase) -> int:
        known = [other.key for other in self.phases]
        if phase.key in known:
            return known.index(phase.key)
        if len(known) == _PHASE_LIMIT:
            changing = {path for path in phase.key if phase.key[path] != known[-1].get(path)} or phase.key
            if integers := {_kin(path) for path in changing if keys.is_integer(phase.key, path)} - self._counted:
                self._counted |= integers
                self.revise()
            raise ExportError(
                f"the model keeps state in Python ({listed(changing)}) that it reads, and that takes more than "
                f"{_PHASE_LIMIT} values from call to call; {REMEDY}"
            )
        self.phases.append(phase)
        return len(known)

    def _forget_memos(self, recorder: Recorder, found: list[Change], before: Snapshot, old: dict[str, Any]) -> None:
        """A memo is a new tensor that follows from the weights alone, or anything that no phase can hold.

        What changes beside one in the same object, such as the length that it was made for, is taken to belong to it.
        """
        varying = varying_storages(recorder, self.stores.assigned)
        memos: dict[str, bool] = {}
        plain: dict[str, list[str]] = collections.defaultdict(list)
        stateful = set()
        for change in found:
            inside, keyed_by = _inside(change, before)
            tensors = {path: value for path, value in inside if type(value) is FakeTensor}
            numbers = {path: _numbers(value) for path, value in inside if _kin(path) in self.looked_at}
            if read := {
                path for path, n in numbers.items() if symbols_of(*map(expr_of, n)) - recorder.env.point.keys()
            }:
                raise ExportError(f"the model keeps a number from its data in Python ({listed(read)}); {REMEDY}")
            sizes = [n for group in (*numbers.values(), *(t.shape for t in tensors.values())) for n in group]
            fresh = [tensor for path, tensor in tensors.items() if not fits(old.get(path), tensor)]
            owner = change.path.rpartition(".")[0]
            if any(type(value) is counts.Count for _, value in inside):
                stateful.add(owner)
                if self.keep({change.path}):
                    self.revise()
            if type(change.holder) is Cache or not is_fixed(*sizes, *keyed_by):
                integers = {path for path, value in inside if type(value) is torch.SymInt}
                others = (n for path, group in numbers.items() if path not in integers for n in group)
                countable = is_fixed(*others, *keyed_by, *(n for t in tensors.values() for n in t.shape))
                memos[change.path] = countable and type(change.holder) is not Cache and change.path not in self._kept
                self._integers[change.path] = set(map(_kin, integers))
            elif any(recorder.storage(t) in varying for t in tensors.values()) or change.path in self._kept:
                stateful |= {owner} if fresh else set()
                if self.keep({change.path}):
                    self.revise()
                self._kept.add(change.path)
            elif fresh:
                memos[change.path] = True
            elif not tensors and type(change.new) is not counts.Count:
                plain[owner].append(change.path)
        owners = {path.rpartition(".")[0] for path in memos} - stateful
        memos |= {path: True for owner in owners for path in plain[owner]}
        added = {path for path, flag in memos.items() if path not in self.memos or self.memos[path] > flag}
        self.memos |= {path: memos[path] for path in added}
        if added & self._kept or (added and len(self.phases) > 1):
            self.revise()
        for change in (change for change in found if change.path in self.memos):
            change.put(change.old)

    def _wire(self, path: str, kind: type) -> Tripwire:
        def tripped() -> NoReturn:
            self.looked_at.add(_kin(path))
            self.revise()

        return self._wires.setdefault(path, Tripwire(kind, tripped))

    def _wire_logs(self, found: list[Change]) -> None:
        """A list that has only grown gives way to a tripwire, if every way to it can be changed."""
        for change in found:
            grown = type(change.holder) is Sequence and change.key is WHOLE and len(change.new) > len(change.old)
            log = change.holder.owner
            if not grown or type(log) is not list or _kin(change.path) in self.looked_at:
                continue
            now = self.reach.snapshot()
            swapped = {
                holder: {key: self._wire(change.path, list) if v is log else v for key, v in contents.items()}
                for holder, (_, contents) in now.items()
                if any(value is log for value in contents.values())
            }
            if change.holder not in self.reach.snapshot({h: c for h, (_, c) in now.items()} | swapped):
                change.put(change.old)
                for holder, contents in swapped.items():
                    holder.write(contents)

    def _settled(
        self, after: Snapshot, view: dict[Holder, Contents], placed: dict[str, torch.Tensor], old: dict[str, Any]
    ) -> dict[Holder, Contents]:
        """The contents of each holder, with nothing of the trace left in them."""
        known = {id(value) for value in old.values()}

        def convert(path: str, value: Any) -> Any:
            kind, was = type(value), old.get(path, ABSENT)
            if value is was or kind is Tripwire or issubclass(kind, torch.Tensor):
                return placed.get(path, value)
            if numbers := _numbers(value):
                if not is_fixed(*numbers):
                    return self._wire(path, _SYMBOLIC.get(kind, kind))
                value = torch.Size(map(expr_of, numbers)) if kind is torch.Size else expr_of(value)
            counted = type(value) in (int, float) and type(was) in (int, float) and value != was
            unknown = type(was) is Tripwire or counted or (id(value) not in known and _is_opaque(value))
            if unknown and _kin(path) not in self.looked_at and (type(was) is not Tripwire or isinstance(was, kind)):
                return self._wire(path, type(value))
            return value

        return {
            holder: view[holder]
            if holder in view and same_contents(view[holder], contents)
            else {key: rebuilt(holder.path_of(path, key), value, convert) for key, value in contents.items()}
            for holder, (path, contents) in after.items()
        }

    def _keeps_data(self, recorder: Recorder, real: torch.Tensor, fake: torch.Tensor, old: dict[str, Any]) -> bool:
        """Whether `real.data = fake` makes state. If not, it makes a memo."""
        path = next((path for path, value in old.items() if value is real), "")
        tensors = (value for value in old.values() if type(value) in (torch.Tensor, torch.nn.Parameter))
        if not path or any(other is not real and overlap(other, real) for other in tensors):
            raise ExportError(f"the model gives other memory or sizes to {path or 'a tensor'!r}, which another views")
        if fits(real, fake) and recorder.storage(fake).origin is not self._weights.locate(real)[0]:
            return True
        self.memos[joined(path, "data")] = False
        return False

    def _check_arrays(self, recorder: Recorder) -> None:
        """A write that passes between a tensor and an array in the same memory would be lost."""
        written = [address for address, storage in recorder.wrapped if storage.written]
        states = [s.origin.tensor for s in recorder.tape.inputs if s.written and isinstance(s.origin, Weight)]
        written += [tensor.data_ptr() for tensor in states if tensor.is_cpu and tensor.numel()]
        arrays = [holder for holder in self.reach.start if type(holder.owner) is np.ndarray] if written else []
        for holder in arrays:
            low, high = np.lib.array_utils.byte_bounds(holder.owner)
            if any(low <= address < high for address in written):
                path = self.reach.snapshot(self.reach.start)[holder][0]
                raise ExportError(f"the model writes the NumPy array {path!r} through a tensor; {REMEDY}")


def _inside(change: Change, before: Snapshot) -> tuple[list[tuple[str, Any]], list[Any]]:
    """What the change has made reachable, and the symbolic numbers among its keys."""
    whole = change.key is WHOLE
    items = [(change.holder.path_of(change.path, k), v) for k, v in change.new.items()] if whole else []
    items = items if whole else [(change.path, change.new)]
    fresh = walk(items, lambda holder: None if holder in before else holder.read())
    found = [*(change.new if whole else ()), *(key for _, contents in fresh.values() for key in contents)]
    numbers = [number for key in found for _, item in unrolled("", key) for number in _numbers(item)]
    return [*(leaf for item in items for leaf in unrolled(*item)), *leaves(fresh)], numbers
