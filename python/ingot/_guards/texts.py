"""Describes one Python value, without what it refers to, in words that are the same in every process."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import hashlib
import inspect
import types
from typing import Any

import numpy as np
import torch

from ingot._base.source import is_library
from ingot._compiler.capture.holders import PLAIN, Packed, holders_of, is_own
from ingot._compiler.capture.reach import ABSENT

TENSOR = "a tensor"
CONTAINERS = (dict, list, tuple, collections.deque)
_LONGEST = 120


def digest(text: str | bytes) -> str:
    return hashlib.sha256(text.encode() if isinstance(text, str) else text).hexdigest()[:16]


def is_plain(value: Any) -> bool:
    """Whether its text says all about it."""
    kind = type(value)
    if kind in (tuple, frozenset, torch.Size):
        return all(map(is_plain, value))
    return kind in PLAIN or issubclass(kind, np.generic | torch.memory_format) or value is ABSENT


def _plain(value: Any) -> str:
    if type(value) in (tuple, frozenset):
        items = list(map(_plain, value))
        return f"({', '.join(items)})" if type(value) is tuple else f"{{{', '.join(sorted(items))}}}"
    return "nothing" if value is ABSENT else repr(value)


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 20]}... {digest(text)}"


@functools.lru_cache(maxsize=8192)
def _bytecode(code: types.CodeType) -> str:
    constants = [_bytecode(c) if isinstance(c, types.CodeType) else _plain(c) for c in code.co_consts]
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_argcount, code.co_kwonlyargcount
    return digest(f"{code.co_code.hex()}{code.co_exceptiontable.hex()}{constants}{names}")


def source_of(code: types.CodeType) -> str:
    """Stands in for the bytecode where a step is loaded by another version of Python."""
    with contextlib.suppress(OSError, TypeError):
        return f"the code of {code.co_qualname} {digest(inspect.getsource(code))}"
    return f"the code of {code.co_qualname}"


def is_value(value: Any) -> bool:
    """Whether an equal one of its kind would do as well, as with a `Fraction` or a `Path`."""
    kind: type = type(value)
    compares = kind.__eq__ is not object.__eq__ and kind.__hash__ is not None  # type: ignore[comparison-overlap]
    return compares and not is_own(kind) and not callable(value) and " at 0x" not in repr(value)


def describe(value: Any) -> str:
    kind = type(value)
    if is_plain(value):
        return _short(_plain(value))
    if issubclass(kind, torch.Tensor):
        return TENSOR
    if kind is types.CodeType:
        return f"the code of {value.co_qualname} {_bytecode(value)}"
    if issubclass(kind, types.ModuleType):
        return f"the module {value.__name__}" if is_library(value.__name__) else "a module"
    if issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType | types.MethodDescriptorType):
        return f"the {'class' if issubclass(kind, type) else 'function'} {value.__name__}"
    if issubclass(kind, enum.Enum):
        return f"{kind.__name__}.{value._name_}"
    if base := next((base for base in (int, float, str) if issubclass(kind, base)), None):
        return f"{kind.__name__}({base.__repr__(value)})"
    if (kind.__module__, kind.__name__) == ("ingot._cuda.kernel", "CudaKernel"):
        return f"{value!r} {digest(value._function._source)}"
    if not issubclass(kind, CONTAINERS) and kind.__name__ != "constexpr" and is_value(value):
        return _short(repr(value))
    return f"a {kind.__name__}"


def items_of(container: Any) -> list[Any]:
    """A dict's keys and then its values, or a sequence's items, whatever a subclass makes of its methods."""
    base: Any = next(k for k in (collections.OrderedDict, *CONTAINERS) if isinstance(container, k))
    return [*base.__iter__(container), *(base.values(container) if isinstance(container, dict) else ())]


def outline(container: Any, counted: bool = False) -> str:
    """A container's plain keys and items. With `counted` only their number, as the keys of hooks are serial numbers."""
    items = items_of(container)
    texts = [_plain(item) if is_plain(item) else "..." for item in items]
    if isinstance(container, dict):
        texts = [f"{key}: {text}" for key, text in zip(texts, texts[len(texts) // 2 :])] if items else []
    return f"{len(texts)} item(s)" if counted else _short(f"[{', '.join(texts)}]")


def packed(value: Any, _: None = None) -> Any:
    """The contents of a set or an array, as one value; ABSENT for other kinds."""
    if isinstance(value, np.ndarray):
        return value.shape, str(value.dtype), value.tobytes()
    if isinstance(value, set | frozenset):
        return frozenset(value)
    holder = None if isinstance(value, torch.Generator) else next(holders_of(value), None)
    return holder.read()[""] if type(holder) is Packed else ABSENT


def contents(value: Any) -> str:
    found = packed(value)
    return _short(str(sorted(map(describe, found)))) if isinstance(found, frozenset) else digest(repr(found))
