"""Traces the turns of a Python `for` as a loop or as branches of the plan.

In a loop, one turn is traced with a symbol for its number, and stands for the others. In a branch, a turn runs in some
calls only. Either is right if the turn leaves Python as it found it, but for tensors in the function's variables, which
the plan carries, and in a loop one more tensor in each list that is only stacked. Otherwise tracing starts again, and
unrolls that `for`.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from types import FrameType
from typing import Any, NoReturn

import torch

from ingot._base.source import user_line
from ingot._compiler.capture import builtins, comprehensions, control
from ingot._compiler.capture.decisions import Decisions
from ingot._compiler.capture.holders import same
from ingot._compiler.capture.liveness import ForLoop
from ingot._compiler.capture.reach import ABSENT, WHOLE, Change, Snapshot, changes, leaves, unrecorded, unrolled, walk
from ingot._compiler.capture.recorder import DEVICE, Recorder
from ingot._compiler.capture.rest import Rest
from ingot._compiler.capture.state import State
from ingot._compiler.capture.tape import Op, Storage
from ingot._compiler.kernels.sizes import is_channels_last, known
from ingot._compiler.sizes.exprs import expr_of, symbols_of
from ingot._torch.fake import FakeTensor


def _replaced(value: Any, tensors: Iterator[torch.Tensor]) -> Any:
    if type(value) is not tuple:
        return next(tensors) if isinstance(value, torch.Tensor) else value
    return tuple(_replaced(item, tensors) for item in value)


def _parts(value: Any) -> list[Any]:
    """A tuple's length, and then the parts of its items."""
    return [len(value), *(part for item in value for part in _parts(item))] if type(value) is tuple else [value]


def _same_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    return all(known(size == 1) or bool(x == y) for size, x, y in zip(a.shape, a.stride(), b.stride(), strict=True))


class Turns:
    def __init__(self, recorder: Recorder, state: State, decisions: Decisions, frame: FrameType, code: ForLoop) -> None:
        self._recorder, self._state, self._decisions, self._frame, self._code = recorder, state, decisions, frame, code
        self._site, self._line = (frame.f_code, frame.f_lasti), user_line()
        self._is_whole = False
        self._outside: set[Any] = set()
        # The list that a comprehension is filling.
        self._result: list[Any] | None = None
        variables = frame.f_locals
        # A list that only its variable refers to is also counted in `variables`, and as the argument.
        self._lists = {
            name
            for name, joiners in code.collecting.items()
            if type(variables.get(name)) is list
            and sys.getrefcount(variables[name]) == 3
            and all(frame.f_globals.get(joiner) is torch for joiner in joiners)
        }

    def _give_up(self, reason: str) -> None:
        if self._is_whole:
            self._decisions.peeled.add(self._site)
        else:
            self._decisions.unrolled.setdefault(self._site, (self._line, reason))
        self._state.must_revise = True

    def _unroll(self, reason: str) -> NoReturn:
        self._give_up(reason)
        self._state.revise()

    @contextlib.contextmanager
    def _or_unrolled(self) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:
            self._give_up("a turn leaves the loop, or fails")
        except Exception as error:
            self._unroll(str(error))

    def _variables(self) -> dict[str, Any]:
        variables = self._frame.f_locals
        return {name: variables.get(name, ABSENT) for name in sorted(self._code.live)}

    def _assign(self, values: dict[str, Any]) -> None:
        self._frame.f_locals.update(values)
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self._frame), ctypes.c_int(0))

    def _refusal(self, name: str) -> Callable[[], NoReturn]:
        return functools.partial(self._unroll, f"{name!r} is kept from a turn, and its memory is also written in place")

    def _freeze(self, name: str, tensor: torch.Tensor) -> None:
        """The loop keeps a copy of the tensor, and a later write to either would not reach the other."""
        storage = self._recorder.storage(tensor)
        if isinstance(storage.origin, Storage) and storage.written:
            self._refusal(name)()
        self._recorder.frozen[self._recorder.outermost(tensor)] = self._refusal(name)

    def _tensors(self, name: str, value: Any, like: Any) -> list[torch.Tensor]:
        """Those in a variable, which must otherwise equal `like`."""
        ours, theirs = _parts(value), _parts(like)
        pairs = [(a, b) for a, b in zip(ours, theirs) if type(a) is not FakeTensor or type(b) is not FakeTensor]
        if len(ours) != len(theirs) or not all(same(a, b) and not isinstance(a, torch.Tensor) for a, b in pairs):
            self._unroll(f"{name!r} outlives a turn, and changes in more than the values of tensors")
        return [part for part in ours if type(part) is FakeTensor]

    def _carry(self, name: str, value: Any, like: Any) -> list[torch.Tensor]:
        tensors = self._tensors(name, value, like)
        for tensor, other in zip(tensors, self._tensors(name, like, like), strict=True):
            if tensor.dtype != other.dtype or tensor.shape != other.shape or not _same_strides(tensor, other):
                self._unroll(f"{name!r} changes its dtype, sizes or strides from turn to turn")
        return tensors

    def _snapshot(self, variables: dict[str, Any]) -> Snapshot:
        with unrecorded():
            found = walk([*variables.items(), *self._state.reach.roots], lambda holder: holder.read())
            own = walk(variables.items(), lambda holder: holder.read())
        for path, value in (*(leaf for item in variables.items() for leaf in unrolled(*item)), *leaves(own)):
            if hasattr(type(value), "__next__"):
                self._unroll(f"a turn may advance the iterator {path!r}")
        return found

    def _changes(self, before: Snapshot, reached: set[Any]) -> list[Change]:
        reach = self._state.reach
        if self._reshapes_outer():
            self._unroll("a turn reshapes a tensor in place")
        # Code that no earlier turn ran has brought its globals into reach.
        late = reach.snapshot(reach.start) if len(reach.start) > len(reached) else {}
        before |= {holder: found for holder, found in late.items() if holder not in reached and holder not in before}
        reached.update(reach.start)
        with unrecorded():
            return changes(before)

    def _collect(self, found: list[Change], variables: dict[str, Any], turn: Any, count: Any) -> None:
        """Takes what the turn has appended, and refuses any other change."""
        for change in found:
            name = next((name for name in self._lists if variables[name] is change.holder.owner), "")
            if not name or change.key is not WHOLE or len(change.new) != len(change.old) + 1:
                self._unroll(f"a turn changes {change.path!r} in Python")
            self._stack(name, variables[name], turn, count)
        if self._result is not None:
            self._stack("the comprehension", self._result, turn, count)

    def _stack(self, name: str, items: list[Any], turn: Any, count: Any) -> None:
        """The list's last tensor, which is the turn's, makes way for those of all later turns."""
        if type(item := items.pop()) is not FakeTensor or is_channels_last(item):
            self._unroll(f"what {name!r} collects is no row-major tensor")
        if not symbols_of(*map(expr_of, item.shape)) <= self._outside:
            self._unroll(f"the tensors that {name!r} collects differ in their sizes")
        self._freeze(name, item)
        with self._recorder.enclosing():
            items.append(rest := Rest(torch.empty(count - 1, *item.shape, dtype=item.dtype, device=DEVICE)))
        rest.tensor.select(0, turn).copy_(item)

    def _first_turn(self, item: Any) -> Iterator[Any]:
        filled = comprehensions.watch_for_list() if self._code.is_comprehension else None
        yield item
        if filled:
            self._result = filled()
            if self._result is None:
                self._unroll("a turn gives no tensor, or fills another list too")

    def looped(self, item: Callable[[Any], Any], count: Any) -> Generator[Any, None, None]:
        """`item` gives that of a turn. A count that is read may be 0, so a first turn that is alike is not peeled."""
        first, is_read = self._variables(), not symbols_of(expr_of(count)) <= self._recorder.env.point.keys()
        collects = self._lists or self._code.is_comprehension
        self._is_whole = is_read and not collects and self._site not in self._decisions.peeled
        if not self._is_whole:
            if not count > 0:
                return
            yield from self._first_turn(item(0))
        if is_read or count > 1:
            with self._or_unrolled():
                yield from self._later_turns(first, item, count)

    def picked(self, turns: Iterable[tuple[Any, Callable[[], torch.Tensor]]], source: torch.Tensor) -> Iterator[Any]:
        """Each turn runs if its condition holds. Its item stands for a part of `source`."""
        recorder = self._recorder
        with self._or_unrolled():
            with builtins.suspended():
                self._freeze("the loop's tensor", source)
                before, reached = self._snapshot(self._variables()), set(self._state.reach.start)
            for condition, item in turns:
                variables = self._variables()
                with control.only_if(recorder, condition), recorder.env.guessing(self._unroll):
                    self._freeze("the loop's tensor", own := item())
                    yield own
                    with builtins.suspended():
                        if found := self._changes(before, reached):
                            self._unroll(f"a turn changes {found[0].path!r} in Python")
                        now = self._variables()
                        changed = (name for name in now if not same(now[name], variables[name]))
                        kept = {name: self._merged(name, now[name], variables[name]) for name in changed}
                self._assign(kept)

    def _merged(self, name: str, new: Any, old: Any) -> Any:
        """A value that is `new` if the current branch runs, and otherwise `old`."""
        results, olds = self._carry(name, new, old), self._tensors(name, old, old)
        with self._recorder.enclosing():
            targets = [tensor.clone() for tensor in olds]
        self._carry(name, new, merged := _replaced(old, iter(targets)))
        control.store("a loop's turns", targets, results)
        for tensor in (*results, *olds):
            self._freeze(name, tensor)
        with self._recorder.enclosing():
            self._recorder.frozen |= {self._recorder.outermost(t): self._refusal(name) for t in targets}
        return merged

    def _later_turns(self, first: dict[str, Any], item: Callable[[Any], Any], count: Any) -> Iterator[Any]:
        recorder, kept, begin = self._recorder, {}, int(not self._is_whole)
        self._outside = set(recorder.env.var_to_range)
        with builtins.suspended():
            for name, value in self._variables().items():
                if not same(value, first[name]) and any(isinstance(part, torch.Tensor) for part in _parts(value)):
                    kept[name] = _replaced(value, (tensor.clone() for tensor in self._tensors(name, value, value)))
                    for tensor in self._carry(name, value, kept[name]):
                        self._freeze(name, tensor)
            self._assign(kept)
            variables = self._variables()
            before, reached = self._snapshot(variables), set(self._state.reach.start)
            targets = [(name, tensor) for name, value in kept.items() for tensor in self._tensors(name, value, value)]
        with (
            control.repeated(recorder, count - begin) as turn,
            recorder.env.turning(expr_of(turn), expr_of(count - begin - 1), self._unroll),
        ):
            yield item(turn + begin)
            with builtins.suspended():
                now = self._variables()
                if changed := [name for name in now if name not in kept and not same(now[name], variables[name])]:
                    self._unroll(f"{changed[0]!r} outlives a turn, and changes in more than the values of tensors")
                self._collect(self._changes(before, reached), variables, turn, count)
                results = [(name, tensor) for name in kept for tensor in self._carry(name, now[name], kept[name])]
                ours = {recorder.outermost(target) for _, target in targets}
                for name, tensor in (*targets, *results):
                    self._freeze(name, tensor)
                lifted = {storage: recorder.frozen.pop(storage) for storage in ours}
                control.store("a loop's turns", [target for _, target in targets], [result for _, result in results])
                recorder.frozen |= lifted
        self._assign(kept)

    def _reshapes_outer(self) -> bool:
        tape = self._recorder.tape
        ops = (record for record in tape.records if isinstance(record, Op) and torch.Tag.inplace_view in record.op.tags)
        return any(tape.storages[op.args[0]].origin is not None for op in ops)
