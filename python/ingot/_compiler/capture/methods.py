"""Makes a symbolic number behave, for the model's code, as the int, float or bool that it stands for.

PyTorch's own code keeps PyTorch's methods, and so do other threads.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import numbers
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
import triton

from ingot._base.source import is_library
from ingot._compiler.capture import usage
from ingot._compiler.sizes import arithmetic
from ingot._compiler.sizes.arithmetic import is_symbolic
from ingot._compiler.sizes.numbers import MATH, apply, fixed, is_traced, product, type_of
from ingot._torch import patches

_OPERATORS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "lshift": operator.lshift,
    "rshift": operator.rshift,
    "pow": pow,
    "divmod": divmod,
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_UNARY = {
    **{name: getattr(operator, name) for name in ("neg", "pos", "invert")},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc")},
    "abs": abs,
    "round": round,
}


def _model_frame(frame: FrameType | None) -> FrameType | None:
    """The model's frame, if that is who asks, itself or through the standard library, NumPy or `torch.sym_*`."""
    while frame is not None:
        # Generated code, such as a `GraphModule`'s, belongs to no module.
        module = frame.f_globals.get("__name__") or "__main__"
        if not is_library(module) or module.startswith(("ingot._backend.", "torch.fx.interpreter")):
            return frame
        if module.startswith(("torch.", "ingot.", "triton", "sympy")):
            return None
        frame = frame.f_back
    return None


def _result(function: Callable[..., Any], frame: FrameType | None, *args: Any, **kwargs: Any) -> Any:
    result = apply(function, *args, *kwargs.values())
    is_plain = type(result) is torch.SymBool and frame and (_tracing.plain_truths or usage.tests_identity(frame))
    return fixed(result) if is_plain else result


def _binary(function: Callable[..., Any], reflected: bool, frame: FrameType, a: Any, b: Any, *more: Any) -> Any:
    if not (is_symbolic(b) or isinstance(b, numbers.Number | np.bool_)):
        return NotImplemented
    return _result(function, frame, *((b, a) if reflected else (a, b)), *more)


def _text(show: Callable[..., str], frame: FrameType, value: Any, *spec: str) -> str:
    if not usage.makes_message(frame):
        return show(fixed(value), *spec)
    return str(value.node.expr) if value.node.hint is None else show(type_of(value)(value.node.hint), *spec)


def _to_float(frame: FrameType, value: Any) -> float:
    return float(fixed(value))


def _hash(frame: FrameType, value: Any) -> int:
    # It computes without its cache when a size cannot be hashed, and the size then stays symbolic.
    if frame.f_globals.get("__name__", "").startswith("einops."):
        raise TypeError("unhashable type: SymInt")
    # A cache that misses only calls its function. The key is this trace's alone.
    if usage.calls_cache(frame):
        return hash((id(value.node.shape_env), value.node.expr))
    return hash(fixed(value))


def _attribute(frame: FrameType, value: Any, name: str) -> Any:
    kind = type_of(value)
    if name.startswith("__") or not hasattr(kind, name):
        raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
    if name in ("real", "numerator") and kind is not bool:
        return value
    if callable(getattr(kind, name)):
        return lambda *args, **kwargs: getattr(fixed(value), name)(*args, **kwargs)
    return getattr(kind(1) if name in ("imag", "denominator") else fixed(value), name)


def _ufunc(frame: FrameType, value: Any, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    if method != "__call__" or kwargs or not is_traced(value):
        return getattr(ufunc, method)(*map(fixed, args), **kwargs)
    return apply(ufunc, *(a[()] if type(a) is np.ndarray and a.ndim == 0 else a for a in args))


def _applying(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(_result, function)


def _promoting(function: Callable[..., Any]) -> Callable[..., Any]:
    """Unlike Python's own, `torch.sym_max` of an int and a float is a float."""

    def pick(frame: FrameType, *args: Any) -> Any:
        floats = any(issubclass(type_of(a), float) for a in args)
        return apply(function, *(apply(float if floats else int, a) for a in args))

    return pick


# Each takes the model's frame, and then the method's arguments.
_METHODS: dict[str, Callable[..., Any]] = {
    **{f"__{name}__": functools.partial(_binary, f, False) for name, f in (_OPERATORS | _COMPARISONS).items()},
    **{f"__r{name}__": functools.partial(_binary, f, True) for name, f in _OPERATORS.items()},
    **{f"__{name}__": _applying(function) for name, function in _UNARY.items()},
    **{f"__{show.__name__}__": functools.partial(_text, show) for show in (repr, str, format)},
    "__sym_min__": _promoting(min),
    "__sym_max__": _promoting(max),
    "__sym_float__": _applying(float),
    "__hash__": _hash,
    "__getattr__": _attribute,
    "__copy__": lambda frame, value: value,
    "__deepcopy__": lambda frame, value, memo: value,
    "__reduce_ex__": lambda frame, value, protocol: (type_of(value), (fixed(value),)),
    "__array__": lambda frame, value, dtype=None, copy=None: np.asarray(fixed(value), dtype),
    "__array_ufunc__": _ufunc,
}
_OWN_METHODS: dict[type, dict[str, Callable[..., Any]]] = {
    torch.SymInt: {"bit_length": _applying(arithmetic.bit_length)},
    torch.SymFloat: {
        "__float__": _to_float,
        "__bool__": _applying(bool),
        "is_integer": _applying(arithmetic.is_integer),
    },
    torch.SymBool: {"__index__": lambda frame, value: int(fixed(value))},
}


class _Tracing(threading.local):
    depth = 0
    plain_truths = False


_tracing, _lock = _Tracing(), threading.Lock()
_users: list[None] = []


class _Method:
    """Gives the model our method. Anyone else gets what the class had, or what having none would lead to."""

    def __init__(self, kind: type, name: str, ours: Callable[..., Any]) -> None:
        self._name, self._ours = name, ours
        self.own, self._original = vars(kind).get(name), inspect.getattr_static(kind, name, None)

    def __get__(self, value: Any, kind: type | None = None) -> Any:
        frame = _model_frame(sys._getframe(1)) if _tracing.depth else None
        if value is None:
            # NumPy and `copy` ask the class.
            if frame is not None and self._original is None:
                return functools.partial(self._ours, frame)
        elif (frame is not None and is_traced(value)) or (_tracing.depth and self._name == "bit_length"):
            return functools.partial(self._ours, frame, value)
        if self._original is not None:
            return self._original.__get__(value, kind)
        if self._name.strip("_").removeprefix("r") in _OPERATORS or self._name.strip("_") in _OPERATORS:
            return lambda *args: NotImplemented
        raise AttributeError(self._name)


def _class(value: Any) -> Any:
    """`isinstance` asks for this once the real type has not matched."""
    return type_of(value) if _tracing.depth and _model_frame(sys._getframe(1)) else type(value)


_CLASS = property(_class)
_PATCHES = {
    kind: {name: _Method(kind, name, ours) for name, ours in (_METHODS | own).items()}
    for kind, own in _OWN_METHODS.items()
}


def _install(ours: bool) -> None:
    for kind, methods in _PATCHES.items():
        wanted = {name: method if ours else method.own for name, method in methods.items()}
        patches.set_methods_of_sizes(kind, wanted | {"__class__": _CLASS if ours else None})


@contextlib.contextmanager
def _exact_methods() -> Iterator[None]:
    """The classes have our methods while any thread traces."""
    with _lock:
        _users.append(None)
        if len(_users) == 1:
            _install(True)
    _tracing.depth += 1
    try:
        yield
    finally:
        _tracing.depth -= 1
        with _lock:
            _users.pop()
            if not _users:
                _install(False)


@contextlib.contextmanager
def plain_truths(wanted: bool) -> Iterator[None]:
    outer, _tracing.plain_truths = _tracing.plain_truths, wanted
    try:
        yield
    finally:
        _tracing.plain_truths = outer


def _either(plain: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs or not any(map(is_symbolic, args)):
            return plain(*args, **kwargs)
        return symbolic(sys._getframe(1), *args)

    return call


def _next_power_of_2(frame: FrameType, value: Any) -> Any:
    if is_traced(value):
        return arithmetic.next_power_of_2(value)
    return torch.sym_min(value, 1) * 2 ** apply(arithmetic.bit_length, torch.sym_max(value - 1, 0))


# These ask the number itself.
_MATH_PATCHES = {
    name: _either(function, _applying(function)) for name, function in MATH.items() if function not in _UNARY.values()
}
_PRODUCT = functools.partial(product, np.prod)
_NEXT_POWER = _either(triton.next_power_of_2.fn, _next_power_of_2)


@contextlib.contextmanager
def exact() -> Iterator[None]:
    with _exact_methods(), patches.functions_of_sizes(_MATH_PATCHES, _PRODUCT, _NEXT_POWER), patches.script_functions():
        yield
