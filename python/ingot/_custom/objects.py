"""Generators and stateful objects, which reach an op's body as themselves.

A graph holds only tensors and numbers. So an object travels as a handle, a host tensor whose value names it, and its
own tensors travel beside that, where the compiler sees them being read and written.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ingot._base.locks import Lock
from ingot._torch.dispatch import disable_current_modes
from ingot._torch.fake import FakeTensor, is_fake
from ingot._torch.tensors import tensor_tables
from ingot.errors import ExportError, InputError

_serials = itertools.count(1)
_lock = Lock()
# An object lives as long as the memory of its handle, which may be saved for a backward pass.
_handles: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# The objects that graphs were traced with, by number.
_traced: list[Callable[[], Any]] = []


def new_handle(value: Any) -> torch.Tensor:
    with disable_current_modes():
        handle = torch.tensor(serial := next(_serials), device="cpu")
    storage: Any = handle.untyped_storage()
    storage.held, _handles[serial] = value, storage
    return handle


def new_token() -> torch.Tensor:
    """Each call that is given an object claims to write this, so the compiler keeps them all, and in order."""
    with disable_current_modes():
        return torch.zeros((), dtype=torch.int64, device="cpu")


def held_by(handle: torch.Tensor) -> Any:
    return _handles[int(handle)].held


def number_of(value: Any) -> int:
    """Names the object for as long as it lives."""
    with _lock:
        number = next((number for number, known in enumerate(_traced) if known() is value), None)
        if number is None:
            number = len(_traced)
            try:
                _traced.append(weakref.ref(value))
            except TypeError:
                _traced.append(lambda: value)
        return number


def numbered(number: int) -> Any:
    value = _traced[number]() if number < len(_traced) else None
    if value is None:
        raise InputError("an object that was passed to an ingot.op while this graph was traced no longer exists")
    return value


def attribute_names(value: Any) -> tuple[str, ...]:
    """Those of its tensors and settings. Numbers are taken for state, and cause no recompile."""
    names = list(getattr(value, "__dict__", ()))
    if isinstance(value, torch.nn.Module):
        names = [
            *(name for name in names if not name.startswith("_")),
            *(name for table in tensor_tables(value) for name in table),
        ]
    return tuple(name for name in names if isinstance(a := getattr(value, name), torch.Tensor) or is_setting(a))


def numbers_of(value: Any) -> dict[str, Any]:
    return {name: a for name, a in getattr(value, "__dict__", {}).items() if type(a) in (int, float)}


@dataclasses.dataclass
class Site:
    """One place in a graph where an op is given an object.

    `numbers` is what the object had when that was traced, and `read_later` the attributes that the compiled function
    goes on to read.
    """

    numbers: dict[str, Any]
    read_later: set[str] = dataclasses.field(default_factory=set)


SITES: list[Site] = []


def new_site(value: Any) -> int:
    with _lock:
        SITES.append(Site(numbers_of(value)))
        return len(SITES) - 1


def tensors_of(value: Any) -> dict[str, torch.Tensor]:
    return {name: a for name in attribute_names(value) if isinstance(a := getattr(value, name), torch.Tensor)}


def is_setting(value: Any) -> bool:
    """Whether an attribute may decide the form of a result."""
    return value is None or isinstance(value, (bool, str, torch.dtype, enum.Enum))


def _put(value: Any, name: str, tensor: torch.Tensor) -> None:
    tables: list[Any] = tensor_tables(value) if isinstance(value, torch.nn.Module) else []
    next((table for table in tables if name in table), vars(value))[name] = tensor


@contextlib.contextmanager
def holding(value: Any, tensors: dict[str, torch.Tensor]) -> Iterator[Any]:
    """The object with the graph's versions of its tensors. One that the body replaces is written in place instead."""
    own = {name: getattr(value, name) for name in tensors}
    for name, tensor in tensors.items():
        _put(value, name, tensor)
    try:
        yield value
        for name, tensor in tensors.items():
            now = getattr(value, name)
            if now is tensor:
                continue
            if not isinstance(now, torch.Tensor) or (now.shape, now.dtype) != (tensor.shape, tensor.dtype):
                raise InputError(
                    f"the op replaces {type(value).__name__}.{name} with a value of another shape or dtype, which a "
                    "compiled graph cannot follow; allocate it once and write into it"
                )
            tensor.copy_(now)
    finally:
        for name, tensor in own.items():
            _put(value, name, tensor)


@contextlib.contextmanager
def as_state(value: Any, op: str) -> Iterator[None]:
    """For export, where the object's tensors become the package's state, and nothing else about it can change."""
    if isinstance(value, torch.Generator):
        raise ExportError(f"op {op} is given a generator, which a package cannot hold; pass None")

    def summary() -> dict[str, Any]:
        items = getattr(value, "__dict__", {}).items()
        return {
            name: len(a) if isinstance(a, list | dict) else a if isinstance(a, int | float) else id(a)
            for name, a in items
        }

    saved, before = dict(getattr(value, "__dict__", {})), summary()
    try:
        with holding(value, tensors_of(value)):
            yield
        if changed := [name for name, now in summary().items() if name not in before or before[name] != now]:
            raise ExportError(
                f"op {op} keeps state in Python ({type(value).__name__}.{changed[0]}), but a package's state must be "
                "tensors that exist before the call"
            )
    finally:
        if saved:
            vars(value).clear()
            vars(value).update(saved)


def stand_in(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """A copy with fake tensors, which tracing may change at will. An object that has no copy stands for itself."""
    try:
        with disable_current_modes():
            copied = copy.deepcopy(value, {id(getattr(value, name)): tensor for name, tensor in tensors.items()})
    except (TypeError, RuntimeError, copy.Error):
        return value
    return copied


def are_fake(tensors: list[torch.Tensor]) -> bool:
    return any(isinstance(tensor, FakeTensor) or is_fake(tensor) for tensor in tensors)
