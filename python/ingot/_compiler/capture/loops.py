"""Decides what becomes of a Python loop whose number of turns follows from a size, or from a value that is read."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Generator, Iterator
from types import FrameType
from typing import Any

import torch

from ingot._compiler.capture import comprehensions
from ingot._compiler.capture.decisions import Decisions
from ingot._compiler.capture.liveness import is_iterated, loop_at
from ingot._compiler.capture.recorder import DEVICE, Recorder
from ingot._compiler.capture.state import State
from ingot._compiler.capture.turns import Turns
from ingot._compiler.kernels.sizes import known
from ingot._compiler.sizes.exprs import expr_of, symbols_of
from ingot._torch.fake import FakeTensor

# A loop that never has more turns is unrolled, in a variant for each count.
_FEW_TURNS = 8
# Up to here, each place that `nonzero` may find gets a branch.
_MOST_PLACES = 1024


def _have_rows(values: tuple[Any, ...]) -> bool:
    return bool(values) and all(type(value) is FakeTensor and value.ndim for value in values)


def _close(turns: Callable[[], Generator[Any, None, None] | None]) -> None:
    if unfinished := turns():
        unfinished.close()


class Loops:
    """With no `decisions`, tracing cannot start again, and every loop is unrolled."""

    def __init__(self, recorder: Recorder, state: State, decisions: Decisions | None) -> None:
        self._recorder, self._state, self._decisions = recorder, state, decisions
        # After an error, a comprehension's frame keeps its turns from ending for as long as the traceback lives.
        self.open = contextlib.ExitStack()

    def _turns(self, frame: FrameType, callee: str, *, statement: bool = False) -> Turns | None:
        site, decisions = (frame.f_code, frame.f_lasti), self._decisions
        if decisions is None or self._recorder.env.is_forked or site in decisions.unrolled:
            return None
        code = loop_at(*site, callee) or (None if statement else comprehensions.loop_at(frame, callee))
        return Turns(self._recorder, self._state, decisions, frame, code) if code else None

    def _looped(self, frame: FrameType, callee: str, item: Callable[[Any], Any], count: Any) -> Iterator[Any] | None:
        env, symbols = self._recorder.env, symbols_of(expr_of(count))
        most = env.bounds(expr_of(count))[1] if symbols else 0
        many = most is None or most > (_FEW_TURNS if symbols <= env.point.keys() else 0)
        turns = self._turns(frame, callee) if many and symbols.isdisjoint(env.counters) else None
        if turns is None:
            return None
        looped = turns.looped(item, count)
        self.open.callback(_close, weakref.ref(looped))
        return looped

    def builtins(self) -> dict[str, Any]:
        """What the model calls in place of Python's own."""
        return {} if self._decisions is None else {"range": self._range, "zip": self._zip, "enumerate": self._enumerate}

    def _range(self, *args: Any) -> Any:
        frame = sys._getframe(1)
        if not 1 <= len(args) <= 3 or not {torch.SymInt} <= set(map(type, args)) <= {int, torch.SymInt}:
            return range(*args)
        start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
        if step == 0:
            return range(*args)
        span, stride = (stop - start, step) if step > 0 else (start - stop, -step)
        count = (span + stride - 1) // stride
        if type(step) is int and (turns := self._looped(frame, "range", lambda turn: start + step * turn, count)):
            return turns
        if not is_iterated(frame.f_code, frame.f_lasti):
            return range(*args)
        # Only the number of turns is fixed, which for long steps is the same at many sizes.
        return range(*args) if known(stride == 1) else [start + step * turn for turn in range(torch.sym_max(count, 0))]

    def _zip(self, *args: Any, **options: Any) -> Any:
        if _have_rows(args) and options.keys() <= {"strict"}:
            count = functools.reduce(torch.sym_min, (x.shape[0] for x in args))
            equal = not options.get("strict") or all(known(x.shape[0] == count) for x in args)
            if equal and (turns := self._looped(sys._getframe(1), "zip", lambda t: tuple(x[t] for x in args), count)):
                return turns
        return zip(*args, **options)

    def _enumerate(self, *args: Any, **options: Any) -> Any:
        frame, plain = sys._getframe(1), len(args) == 1 and not options and _have_rows(args)
        turns = self._looped(frame, "enumerate", lambda t: (t, args[0][t]), args[0].shape[0]) if plain else None
        return turns or enumerate(*args, **options)

    def unbind(self, frame: FrameType, x: torch.Tensor, dim: Any = 0) -> Iterator[Any] | None:
        """The parts, if a `for` in the caller's frame takes them, and the plan can decide how many there are."""
        callee = "unbind"
        if frame.f_code is torch.Tensor.__iter__.__code__ and frame.f_back is not None:
            frame, callee = frame.f_back, ""
        if type(x) is not FakeTensor or type(dim) is not int or not -x.ndim <= dim < x.ndim:
            return None
        if dim == 0 and (size := self._places(x)) and (turns := self._turns(frame, callee, statement=True)):
            found = torch.zeros(size, dtype=torch.bool, device=DEVICE).index_fill(0, x.flatten(), True).tolist()
            items = (functools.partial(torch.full, x.shape[1:], place, device=DEVICE) for place in range(size))
            return turns.picked(zip(found, items, strict=True), x)
        return self._looped(frame, callee, lambda turn: x.select(dim, turn), x.shape[dim])

    def _places(self, x: torch.Tensor) -> int:
        """The length of the vector, if `x` is all that `nonzero` found in it, and that length is fixed."""
        storage = self._recorder.outermost(x)
        size, count = self._recorder.places.get(storage), storage.owner.layout
        if type(size) is not int or size > _MOST_PLACES or storage.written or x.dtype != torch.int64:
            return 0
        whole = known(x.shape[0] == x.numel()) and known(
            x.numel() * x.itemsize == storage.elements * count.dtype.itemsize
        )
        return size if whole and known(x.stride(0) == 1) and type(x.shape[0]) is not int else 0
