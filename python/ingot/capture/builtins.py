"""Keeps sizes symbolic through `int()`, `len()`, `max()`, `math.sqrt` and the like.

Python makes these give plain numbers, which would tie a package to one size. While a function of the model's that
calls one of them is running, its module sees a version that passes symbolic numbers through.
"""

from __future__ import annotations

import builtins
import contextlib
import dis
import functools
import math
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import triton

from ingot.source import is_library

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _number(value: Any) -> Any:
    value = value.item() if isinstance(value, torch.Tensor) else value
    return torch.sym_ite(value, 1, 0) if isinstance(value, torch.SymBool) else value


class _StandIn(type):
    """The class of `int` and `float` as the model sees them."""

    real: type
    symbolic: type
    convert: Callable[[Any], Any]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], (torch.Tensor, *_SYMBOLIC)):
            return cls.convert(_number(args[0]))
        return cls.real(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, (cls.real, cls.symbolic))

    def __eq__(cls, other: object) -> bool:
        return other in (cls.real, cls.symbolic) if other is not cls else True

    def __hash__(cls) -> int:
        return hash(cls.real)


def _stand_in(real: type, symbolic: type, convert: Callable[[Any], Any]) -> type:
    return _StandIn(real.__name__, (), {"real": real, "symbolic": symbolic, "convert": staticmethod(convert)})


def _extreme(plain: Callable[..., Any], symbolic: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def pick(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            return plain(*args, **kwargs)
        items = list(args[0] if len(args) == 1 else args)
        numbers = all(isinstance(item, int | float | torch.SymInt | torch.SymFloat) for item in items)
        if numbers and any(isinstance(item, _SYMBOLIC) for item in items):
            return functools.reduce(symbolic, items)
        return plain(items)

    return pick


def _isinstance(value: Any, kinds: Any) -> bool:
    for symbolic, example in ((torch.SymInt, 2), (torch.SymFloat, 2.0), (torch.SymBool, True)):
        if isinstance(value, symbolic) and isinstance(example, kinds):
            return True
    return isinstance(value, kinds)


_NAMES: dict[str, Any] = {
    "int": _stand_in(int, torch.SymInt, torch.sym_int),
    "float": _stand_in(float, torch.SymFloat, torch.sym_float),
    "len": lambda value: value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value),
    "min": _extreme(builtins.min, torch.sym_min),
    "max": _extreme(builtins.max, torch.sym_max),
    "isinstance": _isinstance,
}
LENT = frozenset(_NAMES)


@functools.cache
def _called_names(code: types.CodeType) -> tuple[str, ...]:
    # The low bit of LOAD_GLOBAL's argument marks a name that is loaded in order to be called.
    called = {i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL" and (i.arg or 0) & 1}
    return tuple(called & _NAMES.keys())


class _Injector:
    def __init__(self, entered: Callable[[types.FrameType], None] | None) -> None:
        self.entered = entered
        self.lent: dict[types.FrameType, list[str]] = {}

    def __call__(self, frame: types.FrameType, event: str, arg: Any) -> None:
        scope = frame.f_globals
        if event == "call" and not is_library(scope.get("__name__") or "torch"):
            if self.entered:
                self.entered(frame)
            if not getattr(scope.get("__spec__"), "_initializing", False):
                self.lent[frame] = [name for name in _called_names(frame.f_code) if name not in scope]
                scope.update({name: _NAMES[name] for name in self.lent[frame]})
        elif event == "return" and frame in self.lent:
            self.take_back(frame)

    def take_back(self, frame: types.FrameType) -> None:
        for name in self.lent.pop(frame):
            frame.f_globals.pop(name, None)


def _log2(value: Any) -> Any:
    return torch.sym_float(value).__sym_log2__()


def _bit_length(value: Any) -> Any:
    # Exact below 2**47, where a double still tells 2n + 1 from the next power of two.
    return torch.sym_max(torch.sym_int(_log2(2 * abs(value) + 1)), 0)


def _next_power_of_2(value: Any) -> Any:
    return torch.sym_min(value, 1) * 2 ** _bit_length(torch.sym_max(value - 1, 0))


def _either(plain: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: (symbolic if any(isinstance(a, _SYMBOLIC) for a in args) else plain)(*args, **kwargs)


@contextlib.contextmanager
def _profiler(function: Any) -> Iterator[None]:
    previous = sys.getprofile()
    sys.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(previous)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """For stretches that run none of the model's code, where watching each call would only cost time."""
    with _profiler(None):
        yield


@contextlib.contextmanager
def symbolic(entered: Callable[[types.FrameType], None] | None = None) -> Iterator[None]:
    """`entered` sees the frame of each call of the model's own Python, before any name is lent to its globals."""
    functions: dict[str, Any] = {
        "sqrt": _either(math.sqrt, lambda value: torch.sym_sqrt(torch.sym_float(value))),
        "log2": _either(math.log2, _log2),
        "log": _either(math.log, lambda value, base=math.e: _log2(value) / math.log2(base)),
        "pow": _either(math.pow, lambda base, power: torch.sym_float(base) ** power),
    }
    power = triton.next_power_of_2
    injector = _Injector(entered)
    with (
        mock.patch.multiple(math, **functions),
        mock.patch.object(power, "fn", _either(power.fn, _next_power_of_2)),
        mock.patch.object(torch.SymInt, "bit_length", _bit_length),
        _profiler(injector),
    ):
        try:
            yield
        finally:
            for frame in list(injector.lent):
                injector.take_back(frame)
