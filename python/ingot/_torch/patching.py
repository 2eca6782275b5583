"""Replaces attributes of other libraries for one thread. Every other thread keeps seeing the originals."""

from __future__ import annotations

import contextlib
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from ingot._base import locks

_ABSENT: Any = object()
_lock = locks.Lock()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.replacements: dict[_Switch, Any] = {}


_thread = _Thread()


class _Switch:
    """Stands in a class for one attribute, and gives each thread its own version of it."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name, self.users = owner, name, 0
        self.own = vars(owner).get(name, _ABSENT)
        self.original = inspect.getattr_static(owner, name, _ABSENT)

    def current(self) -> Any:
        if (value := _thread.replacements.get(self, self.original)) is _ABSENT:
            raise AttributeError(self.name)
        return value

    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        value = self.current()
        return value.__get__(instance, kind) if hasattr(type(value), "__get__") else value

    def install(self) -> None:
        setattr(self.owner, self.name, self)

    def remove(self) -> None:
        delattr(self.owner, self.name) if self.own is _ABSENT else setattr(self.owner, self.name, self.own)


class _ObjectSwitch(_Switch):
    """An attribute of a module or an instance. The owner gets a subclass of its class, which holds the switch."""

    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        if self not in _thread.replacements and self.own is _ABSENT:
            return super().__get__(instance, kind)
        return self.current()

    def __set__(self, instance: Any, value: Any) -> None:
        if self in _thread.replacements:
            _thread.replacements[self] = value
        else:
            self.own = self.original = value

    # A module's own code reads its globals directly, and finds the switch there in place of a function or a flag.
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.current()(*args, **kwargs)

    def __bool__(self) -> bool:
        return bool(self.current())

    def install(self) -> None:
        kind = type(self.owner)
        if "_switched" not in vars(kind):
            members: dict[str, Any] = {"_switched": set(), "__module__": kind.__module__, "__slots__": ()}
            if isinstance(self.owner, types.ModuleType):
                # Triton copies each global of a kernel whose type is not exactly that of a module.
                members["__deepcopy__"] = lambda module, memo: module
            self.owner.__class__ = kind = type(kind.__name__, (kind,), members)
        vars(kind)["_switched"].add(self.name)
        setattr(kind, self.name, self)
        if isinstance(self.owner, types.ModuleType) and not isinstance(self.own, type):
            vars(self.owner)[self.name] = self

    def remove(self) -> None:
        kind = type(self.owner)
        vars(self.owner).pop(self.name, None) if self.own is _ABSENT else vars(self.owner).update({self.name: self.own})
        delattr(kind, self.name)
        kind._switched.remove(self.name)
        if not kind._switched:
            self.owner.__class__ = kind.__base__


def own_class(value: Any) -> Any:
    """The value's class, as it is while none of its attributes is replaced."""
    kind = type(value)
    return kind.__base__ if "_switched" in vars(kind) else kind


_switches: dict[tuple[int, str], _Switch] = {}


def _acquire(owner: Any, name: str) -> _Switch:
    with _lock:
        if (id(owner), name) not in _switches:
            made = (_Switch if isinstance(owner, type) else _ObjectSwitch)(owner, name)
            made.install()
            _switches[id(owner), name] = made
        switch = _switches[id(owner), name]
        switch.users += 1
        return switch


def _release(switch: _Switch) -> None:
    with _lock:
        switch.users -= 1
        if switch.users == 0:
            switch.remove()
            del _switches[id(switch.owner), switch.name]


@contextlib.contextmanager
def in_this_thread(owner: Any, /, **replacements: Any) -> Iterator[None]:
    """`owner` is a module, a class or an instance. It need not have the attributes yet."""
    with contextlib.ExitStack() as stack:
        for name, value in replacements.items():
            stack.callback(_release, switch := _acquire(owner, name))
            if switch in _thread.replacements:
                stack.callback(_thread.replacements.__setitem__, switch, _thread.replacements[switch])
            else:
                stack.callback(_thread.replacements.pop, switch)
            _thread.replacements[switch] = value
        yield


def for_workers() -> Callable[[], None]:
    """The initializer of a pool whose threads work for this one, and so must see what it sees now."""
    replacements = dict(_thread.replacements)
    return lambda: _thread.replacements.update(replacements)
