"""Makes a loop in the plan of a Python `for` over `range(size)`.

The first turn is traced as it is. The second is traced with a symbol for its number, and stands for all the others.
That is right if it leaves Python as it found it, but for tensors in the function's variables, which the plan carries,
and one more tensor in each list that is only stacked. Otherwise tracing starts again, and unrolls that loop.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NoReturn

import torch

from ingot._base.source import user_line
from ingot._compiler.capture import builtins, control
from ingot._compiler.capture.holders import same
from ingot._compiler.capture.liveness import ForLoop, is_iterated, loop_at
from ingot._compiler.capture.reach import ABSENT, WHOLE, Snapshot, changes, leaves, unrecorded, unrolled, walk
from ingot._compiler.capture.recorder import DEVICE, Recorder
from ingot._compiler.capture.state import State
from ingot._compiler.capture.tape import Op, Storage
from ingot._compiler.kernels.sizes import is_channels_last, known
from ingot._compiler.sizes.exprs import expr_of, symbols_of
from ingot._torch.fake import FakeTensor

# A loop that never has more turns is unrolled, in a variant for each count.
_FEW_TURNS = 8
# For each loop that must be unrolled, its line and the reason.
Unrolled = dict[tuple[CodeType, int], tuple[str, str]]


class _Rest:
    """Stands in a list for the tensors of all turns but the first, which `tensor` has along its first axis."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        (items, *dims), options = args, dict(kwargs or {})
        dim = dims[0] if dims else options.pop("dim", options.pop("axis", 0))

        def part(item: Any) -> torch.Tensor:
            if not isinstance(item, _Rest):
                return item.unsqueeze(dim) if function is torch.stack else item
            if function is torch.stack:
                return item.tensor.movedim(0, dim)
            axis = range(item.tensor.ndim - 1)[dim]
            return item.tensor.movedim(0, axis).flatten(axis, axis + 1)

        return torch.cat(list(map(part, items)), dim, **options).contiguous()


def _replaced(value: Any, tensors: Iterator[torch.Tensor]) -> Any:
    if type(value) is not tuple:
        return next(tensors) if isinstance(value, torch.Tensor) else value
    return tuple(_replaced(item, tensors) for item in value)


def _parts(value: Any) -> list[Any]:
    """A tuple's length, and then the parts of its items."""
    return [len(value), *(part for item in value for part in _parts(item))] if type(value) is tuple else [value]


def _same_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    return all(known(size == 1) or bool(x == y) for size, x, y in zip(a.shape, a.stride(), b.stride(), strict=True))


class _Loop:
    def __init__(self, loops: Loops, frame: FrameType, code: ForLoop) -> None:
        self._loops, self._recorder, self._frame, self._code = loops, loops.recorder, frame, code
        self._site, self._line = (frame.f_code, frame.f_lasti), user_line()
        variables = frame.f_locals
        # A list that only its variable refers to is also counted in `variables`, and as the argument.
        self._lists = {
            name
            for name, joiners in code.collecting.items()
            if type(variables.get(name)) is list
            and sys.getrefcount(variables[name]) == 3
            and all(frame.f_globals.get(joiner) is torch for joiner in joiners)
        }

    def _unroll(self, reason: str) -> NoReturn:
        self._loops.unrolled.setdefault(self._site, (self._line, reason))
        self._loops.state.revise()

    def _variables(self) -> dict[str, Any]:
        variables = self._frame.f_locals
        return {name: variables.get(name, ABSENT) for name in sorted(self._code.live)}

    def _assign(self, values: dict[str, Any]) -> None:
        self._frame.f_locals.update(values)
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self._frame), ctypes.c_int(0))

    def _freeze(self, name: str, tensor: torch.Tensor) -> None:
        """The loop keeps a copy of the tensor, and a later write to either would not reach the other."""
        reason = f"{name!r} is kept from a turn, and its memory is also written in place"
        storage = self._recorder.storage(tensor)
        if isinstance(storage.origin, Storage) and storage.written:
            self._unroll(reason)
        self._recorder.frozen[self._recorder.outermost(tensor)] = functools.partial(self._unroll, reason)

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
            found = walk([*variables.items(), *self._loops.state.reach.roots], lambda holder: holder.read())
            own = walk(variables.items(), lambda holder: holder.read())
        for path, value in (*(leaf for item in variables.items() for leaf in unrolled(*item)), *leaves(own)):
            if hasattr(type(value), "__next__"):
                self._unroll(f"a turn may advance the iterator {path!r}")
        return found

    def _collect(self, before: Snapshot, variables: dict[str, Any], turn: Any, count: Any) -> None:
        """Takes what the turn has appended, and refuses any other change."""
        with unrecorded():
            found = changes(before)
        for change in found:
            name = next((name for name in self._lists if variables[name] is change.holder.owner), "")
            if not name or change.key is not WHOLE or len(change.new) != len(change.old) + 1:
                self._unroll(f"a turn changes {change.path!r} in Python")
            if type(item := variables[name].pop()) is not FakeTensor or is_channels_last(item):
                self._unroll(f"what {name!r} collects is no row-major tensor")
            if not symbols_of(*map(expr_of, item.shape)) <= self._recorder.env.point.keys():
                self._unroll(f"the tensors that {name!r} collects differ in their sizes")
            self._freeze(name, item)
            with self._recorder.enclosing():
                variables[name].append(
                    rest := _Rest(torch.empty(count - 1, *item.shape, dtype=item.dtype, device=DEVICE))
                )
            rest.tensor.select(0, turn - 1).copy_(item)

    def turns(self, start: Any, step: int, count: Any) -> Iterator[Any]:
        first = self._variables()
        yield start
        try:
            yield from self._later_turns(first, start, step, count)
        except GeneratorExit:
            self._loops.unrolled.setdefault(self._site, (self._line, "a turn leaves the loop, or fails"))
            self._loops.state.must_revise = True
        except Exception as error:
            self._unroll(str(error))

    def _later_turns(self, first: dict[str, Any], start: Any, step: int, count: Any) -> Iterator[Any]:
        recorder, reach, kept = self._recorder, self._loops.state.reach, {}
        with builtins.suspended():
            for name, value in self._variables().items():
                if not same(value, first[name]) and any(isinstance(part, torch.Tensor) for part in _parts(value)):
                    kept[name] = _replaced(value, (tensor.clone() for tensor in self._tensors(name, value, value)))
                    for tensor in self._carry(name, value, kept[name]):
                        self._freeze(name, tensor)
            self._assign(kept)
            variables = self._variables()
            before, reached = self._snapshot(variables), set(reach.start)
            targets = [(name, tensor) for name, value in kept.items() for tensor in self._tensors(name, value, value)]
        with control.counted(recorder, 1, count) as counter, self._numbered(counter, count) as turn:
            yield start + step * turn
            with builtins.suspended():
                now = self._variables()
                if changed := [name for name in now if name not in kept and not same(now[name], variables[name])]:
                    self._unroll(f"{changed[0]!r} outlives a turn, and changes in more than the values of tensors")
                if self._reshapes_outer():
                    self._unroll("a turn reshapes a tensor in place")
                # Code that the first turn did not run has brought its globals into reach.
                late = reach.snapshot(reach.start) if len(reach.start) > len(reached) else {}
                self._collect(
                    {h: found for h, found in late.items() if h not in reached} | before, variables, turn, count
                )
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

    @contextlib.contextmanager
    def _numbered(self, counter: torch.Tensor, count: Any) -> Iterator[Any]:
        turn = control.read_counter(self._recorder, counter)
        with self._recorder.env.turning(expr_of(turn), 1, expr_of(count - 1), self._unroll):
            yield turn


class Loops:
    def __init__(self, recorder: Recorder, state: State, unrolled: Unrolled) -> None:
        self.recorder, self.state, self.unrolled = recorder, state, unrolled

    def range(self, *args: Any) -> Any:
        """What the model calls in place of `range`."""
        frame, env = sys._getframe(1), self.recorder.env
        if not 1 <= len(args) <= 3 or not {torch.SymInt} <= set(map(type, args)) <= {int, torch.SymInt}:
            return range(*args)
        start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
        if type(step) is not int or step == 0:
            return range(*args)
        count = ((stop - start if step > 0 else start - stop) + abs(step) - 1) // abs(step)
        symbols, most = symbols_of(expr_of(count)), env.bounds(expr_of(count))[1]
        many = symbols and symbols <= env.point.keys() and (most is None or most > _FEW_TURNS)
        site = frame.f_code, frame.f_lasti
        if many and not env.is_forked and site not in self.unrolled and (code := loop_at(*site)):
            return _Loop(self, frame, code).turns(start, step, count) if count > 1 else [start][: 1 if count > 0 else 0]
        if not is_iterated(*site):
            return range(*args)
        # Only the number of turns is fixed, which for long steps is the same at many sizes.
        return [start + step * turn for turn in range(torch.sym_max(count, 0))] if abs(step) > 1 else range(*args)
