"""Keeps sizes symbolic through `int()`, `len()`, `max()` and the like.

Python makes these give plain numbers, which would tie a package to one size. While the model is traced, its calls of
them reach versions that pass symbolic numbers through.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ingot._base.source import is_library
from ingot._compiler.capture import exported, methods, usage
from ingot._compiler.capture.rest import Rest
from ingot._compiler.sizes.arithmetic import is_symbolic, plain_sum
from ingot._compiler.sizes.numbers import apply, is_traced, type_of


def _conversion(kind: type) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:
            return kind(*args, **kwargs)
        return apply(kind, args[0].item() if isinstance(args[0], torch.Tensor) else args[0])

    return convert


def _are_scalars(items: list[Any]) -> bool:
    """Whether they are integers, of which some are in tensors."""
    ranks = {item.ndim for item in items if isinstance(item, torch.Tensor)}
    return ranks == {0} and all(map(usage.is_long, items))


def _len(value: Any) -> Any:
    if type(value) is list and value and type(value[-1]) is Rest:
        return len(value) - 1 + value[-1].tensor.shape[0]
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


def _extreme(plain: Callable[..., Any]) -> Callable[..., Any]:
    def pick(*args: Any, **kwargs: Any) -> Any:
        items = list(args[0] if len(args) == 1 else args)
        # Python would branch on the tensor's value, and give the tensor in some calls and the int in others.
        if not kwargs and _are_scalars(items) and usage.makes_bound(sys._getframe(1), plain):
            items = [item.item() if isinstance(item, torch.Tensor) else item for item in items]
        if not kwargs and any(map(is_symbolic, items)) and all(type_of(item) in (int, float) for item in items):
            return functools.reduce(functools.partial(apply, plain), items)
        return plain(*([items] if len(args) == 1 else args), **kwargs)

    return pick


def _sum(values: Any, /, start: Any = 0) -> Any:
    items = [start, *values]
    if any(map(is_traced, items)) and all(type_of(item) in (int, float, bool) for item in items):
        return apply(plain_sum, *items)
    return sum(items[1:], start)


def _type(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 1:
        return type_of(args[0])
    # A new class takes its module from the caller.
    return type(
        *args[:2], *({"__module__": sys._getframe(1).f_globals.get("__name__")} | a for a in args[2:]), **kwargs
    )


_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_NAMES: dict[str, Any] = {
    "int": _conversion(int),
    "float": _conversion(float),
    "len": _len,
    "min": _extreme(min),
    "max": _extreme(max),
    "sum": _sum,
    "type": _type,
    "range": range,
    "zip": zip,
    "enumerate": enumerate,
}


@functools.lru_cache(maxsize=4096)
def _calls(code: types.CodeType) -> dict[int, str]:
    """By offset, the instructions that load one of the names in order to call it, or to have `map` call it."""
    if _NAMES.keys().isdisjoint(code.co_names):
        return {}
    found = {}
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for before, load, after in zip(steps, steps[1:], steps[2:], strict=False):
        if load.opname in _LOADS and load.argval in _NAMES and after.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            # What will be called has a null beside it, which LOAD_GLOBAL pushes if the low bit of its argument is set.
            beside = (before if sys.version_info < (3, 13) else after).opname == "PUSH_NULL"
            marked = load.opname == "LOAD_GLOBAL" and (load.arg or 0) & 1
            if beside or marked or (before.opname in _LOADS and before.argval == "map"):
                found[load.offset] = load.argval
    return found


class _Key(str):
    """A key in a module's globals that only the tracing thread finds, and only where it calls the name.

    So `type(x) is int` and `dtype=int` see the real `int`, as does all code in other threads.
    """

    thread: int

    def __eq__(self, name: object) -> bool:
        frame = sys._getframe(1)
        called = self.thread == threading.get_ident() and frame.f_lasti in _calls(frame.f_code)
        return called and str.__eq__(self, name) is True and name not in frame.f_globals

    def __ne__(self, name: object) -> bool:
        return True

    __hash__ = str.__hash__


def is_lent(name: str, frame: types.FrameType) -> bool:
    """Whether the frame's calls of that name reach the version here."""
    keys = (key for key in list(frame.f_globals) if type(key) is _Key and key.thread == threading.get_ident())
    return name in _calls(frame.f_code).values() and any(str.__eq__(key, name) for key in keys)


class _Lender:
    def __init__(self, entered: Callable[[types.FrameType], None] | None, names: dict[str, Any]) -> None:
        self._entered, self._names = entered, names
        self._lent: dict[tuple[int, str], tuple[dict[str, Any], _Key]] = {}

    def __call__(self, frame: types.FrameType, event: str, arg: Any) -> None:
        if event != "call":
            return
        scope, code = frame.f_globals, frame.f_code
        # Generated code, such as a `GraphModule`'s, belongs to no module.
        module = scope.get("__name__")
        if module and is_library(module):
            return
        if module and self._entered:
            self._entered(frame)
        if getattr(scope.get("__spec__"), "_initializing", False):
            return
        for name in _calls(code).values():
            if (id(scope), name) not in self._lent and name not in scope:
                (key := _Key(name)).thread = threading.get_ident()
                scope[key], self._lent[id(scope), name] = self._names[name], (scope, key)
        if usage.has_identity_test(code):
            variables = frame.f_locals
            variables.update({name: bool(v) for name, v in variables.items() if type(v) is torch.SymBool})

    def take_back(self) -> None:
        for scope, key in self._lent.values():
            scope.pop(key, None)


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
def symbolic(entered: Callable[[types.FrameType], None] | None = None, **iterators: Any) -> Iterator[None]:
    """Inside, this thread's Python on sizes is exact. `entered` sees the frame of each call of the model's own code."""
    lender = _Lender(entered, _NAMES | iterators)
    try:
        with methods.exact(), exported.checking_inputs(), _profiler(lender):
            yield
    finally:
        lender.take_back()
