"""The ways from one Python object to another, each a kind and a key. None of them runs the object's own code."""

from __future__ import annotations

import contextvars
import enum
import gc
import importlib
import os
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import torch

from ingot._compiler.capture.bodies import DEFINITIONS
from ingot._compiler.capture.holders import Cache, Slots, is_own
from ingot._compiler.capture.reach import ABSENT
from ingot._guards.uses import nested
from ingot._torch.dispatch import OPDEFS, custom_op

HEAP_TYPE, IMMUTABLE_TYPE = 1 << 9, 1 << 8
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
# What a wrapper, a kernel or a custom op leads to.
PARTS = frozenset(
    {"__func__", "__self__", "__wrapped__", "__defaults__", "__kwdefaults__", "__code__", "__bases__", "__class__"}
    | {"fget", "fset", "func", "args", "keywords", "fn", "value", "values", "src"}
)
NO_TABLE: dict[str, Any] = {}


def code_of(function: Any) -> Any:
    return getattr(getattr(function, "__func__", function), "__code__", None)


def renames(kind: type) -> bool:
    member = vars(kind)["__getattribute__"]
    return is_own(kind) and isinstance(getattr(member, "own", member), types.FunctionType)


def shapes_a_graph(value: Any) -> bool:
    return value is None or isinstance(value, torch.Tensor | bool | str | torch.dtype | enum.Enum)


def is_installed(scope: dict[str, Any]) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(str(scope.get("__file__")).split(os.sep))


def is_private(scope: dict[str, Any], name: str, value: Any) -> bool:
    """An installed package keeps its caches and registries in such globals, and fills them as it pleases."""
    return name.startswith("_") and not callable(value) and is_installed(scope)


def functions_of_op(name: str) -> Any:
    """The Python behind an `ingot.op` or a `torch.library.custom_op`."""
    if (ours := DEFINITIONS.get(name)) is not None:
        return ours.body, ours.formula.backward, ours.formula.setup_context
    if (found := custom_op(name)) is not None:
        return *found.bodies.values(), found.backward, found.setup_context
    return ABSENT


def names_of_ops() -> list[str]:
    return [*DEFINITIONS, *OPDEFS]


def attributes_of(value: Any) -> dict[str, Any]:
    kind = type(value)
    if issubclass(kind, threading.local):
        return threading.local.__getattribute__(value, "__dict__")
    return object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else NO_TABLE


def table_of(parent: Any, kind: str) -> dict[Any, Any] | None:
    """The dict that holds the value, for the kinds that have one."""
    if kind == "attribute":
        return attributes_of(parent)
    if kind in MODULE_TABLES:
        return attributes_of(parent).get(kind, NO_TABLE)
    if kind == "member":
        return gc.get_referents(vars(parent))[0]
    if kind == "global":
        return parent.__globals__
    if kind == "hooks":
        return vars(torch.nn.modules.module)
    return parent if kind == "item" and isinstance(parent, dict) else None


def _item(parent: Any, key: Any) -> Any:
    items = tuple if isinstance(parent, tuple) else list if isinstance(parent, list) else type(parent)
    return items.__getitem__(parent, key) if type(key) is int and -len(parent) <= key < len(parent) else ABSENT


def _contents(parent: Any, key: None) -> Any:
    if type(parent) is contextvars.ContextVar:
        return parent.get(ABSENT)
    try:
        return parent.cell_contents
    except ValueError:
        return ABSENT


def _import(function: Any, name: str) -> Any:
    """Only what the function itself would import."""
    if not any(name.lstrip(".") in code.co_names for code in nested(function.__code__)):
        return ABSENT
    try:
        return importlib.import_module(name, function.__globals__.get("__package__"))
    except ImportError:
        return ABSENT


def _cached(wrapper: Any, key: None) -> tuple[Any, ...]:
    return tuple(value for value in Cache(wrapper).read().values() if not isinstance(value, torch.Tensor))


GETTERS: dict[str, Callable[[Any, Any], Any]] = {
    "item": _item,
    "slot": lambda parent, name: Slots(parent).read().get(name, ABSENT),
    "part": lambda parent, name: getattr(parent, name, ABSENT) if name in PARTS else ABSENT,
    "cell": lambda function, name: dict(zip(function.__code__.co_freevars, function.__closure__ or ())).get(name),
    "contents": _contents,
    "referent": lambda reference, _: reference(),
    "cached": _cached,
    "import": _import,
    # The roots. Their parent is the model's modules by path.
    "submodule": lambda modules, path: modules.get(path, ABSENT),
    "module": lambda _, name: sys.modules.get(name, ABSENT),
    "op": lambda _, name: functions_of_op(name),
    "environ": lambda _, name: os.environ.get(name, ABSENT),
    "object": lambda _, value: value,
}


def get(parent: Any, kind: str, key: Any) -> Any:
    table = table_of(parent, kind)
    return GETTERS[kind](parent, key) if table is None else dict.get(table, key, ABSENT)


def can_put(kind: str, key: Any) -> bool:
    fixed = kind in ("position", "referent", "cached")
    return not fixed and (kind != "part" or key in ("__defaults__", "args"))


def put(parent: Any, kind: str, key: Any, value: Any) -> None:
    if kind == "member":
        type.__delattr__(parent, key) if value is ABSENT else type.__setattr__(parent, key, value)
    elif kind == "slot" or (kind == "part" and key == "__defaults__"):
        object.__delattr__(parent, key) if value is ABSENT else object.__setattr__(parent, key, value)
    elif kind == "part":
        parent.__setstate__((parent.func, value, parent.keywords, vars(parent) or None))
    elif kind == "contents":
        parent.set(value) if type(parent) is contextvars.ContextVar else setattr(parent, "cell_contents", value)
    else:
        table = parent if kind == "item" else table_of(parent, kind)
        base: Any = next(k for k in type(table).__mro__ if k.__module__ in ("builtins", "collections"))
        base.__delitem__(table, key) if value is ABSENT else base.__setitem__(table, key, value)
