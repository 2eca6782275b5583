"""Sorts Python objects into the kinds that a walk treats differently."""

from __future__ import annotations

import functools
import types
from typing import Any

import torch

from ingot._base.source import is_library
from ingot._guards import places, texts
from ingot._guards.uses import nested


def is_own_function(value: Any) -> bool:
    return type(value) is types.FunctionType and not is_library(value.__globals__.get("__name__") or "torch")


def has_identity(value: Any) -> bool:
    """Whether two ways to it must lead to one object again."""
    return not (
        texts.is_plain(value) or issubclass(type(value), tuple | types.MethodType | types.CodeType | torch.Tensor)
    )


def is_kernel(value: Any) -> bool:
    return type(value).__module__.startswith("triton.") and hasattr(value, "fn")


def is_service(value: Any) -> bool:
    """Its state, such as a logger's cache or a tensor's, is nothing that a model computes with."""
    return isinstance(value, torch.Tensor) or type(value).__module__.partition(".")[0] in ("logging", "triton", "ingot")


def slots_of(kind: type) -> list[str]:
    return [name for name, member in vars(kind).items() if type(member) is types.MemberDescriptorType]


def parts_of(value: Any) -> list[str]:
    """The attributes by which a wrapper or a kernel leads to what it wraps."""
    kind = type(value)
    if is_kernel(value):
        own = is_own_function(getattr(value, "base_fn", value.fn)) or is_kernel(value.fn)
        return [name for name in ("fn", "src", "values") if own and hasattr(value, name)]
    if kind.__module__.startswith("triton.") and kind.__name__ == "constexpr":
        return ["value"]
    if issubclass(kind, functools.partial):
        return ["func", "args", "keywords"]
    if issubclass(kind, property | functools.cached_property):
        return ["fget", "fset"] if issubclass(kind, property) else ["func"]
    if kind in (types.MethodType, staticmethod, classmethod):
        return ["__func__", *["__self__"] * (kind is types.MethodType)]
    if kind in (types.BuiltinMethodType, types.MethodWrapperType):
        return ["__self__"] * (not isinstance(value.__self__, types.ModuleType | type | None))
    return ["__wrapped__"] * ("__wrapped__" in places.attributes_of(value))


def runs(value: Any, codes: Any) -> bool:
    """Whether a call of the value comes to one of these code objects."""
    if is_own_function(value) and any(code in codes for code in nested(value.__code__)):
        return True
    if type(value) is types.FunctionType:
        return runs(vars(value).get("__wrapped__"), codes)
    names = parts_of(value) if callable(value) or hasattr(type(value), "__get__") else ()
    return any(runs(getattr(value, name), codes) for name in names if name != "__self__")
