"""Applies a function to symbolic numbers, with the value and the type that it gives in eager."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ingot._compiler.sizes import arithmetic
from ingot._compiler.sizes.arithmetic import SYMBOLIC, is_symbolic
from ingot._compiler.sizes.env import SizeEnv

# NumPy's 64-bit scalars agree with Python on these, wherever Python does not raise and a package does not refuse.
_UFUNCS: dict[Any, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.true_divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.negative: operator.neg,
    np.absolute: abs,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.sqrt: math.sqrt,
}
MATH = {name: function for name, function in vars(math).items() if callable(function) and function in arithmetic.RULES}
_LIKE_PYTHON = {*_UFUNCS.values(), *MATH.values(), int, float, bool}
_PLAIN = {int: int, float: float, bool: bool, np.int64: int, np.float64: float, np.bool_: bool}
# Under another compiler's symbols, only what PyTorch can express stays symbolic.
_PYTORCHS: dict[Any, Callable[..., Any]] = {
    int: torch.sym_int,
    float: torch.sym_float,
    min: torch.sym_min,
    max: torch.sym_max,
    math.sqrt: torch.sym_sqrt,
    math.log2: lambda a: torch.sym_float(a).__sym_log2__(),
    math.pow: lambda a, b: torch.sym_float(a) ** b,
    arithmetic.bit_length: lambda a: torch.sym_max(torch.sym_int(torch.sym_float(2 * abs(a) + 1).__sym_log2__()), 0),
}


def is_traced(value: Any) -> bool:
    return is_symbolic(value) and isinstance(getattr(value.node, "shape_env", None), SizeEnv)


def type_of(value: Any) -> Any:
    """The type that the value has in eager. A number that came out of NumPy has one of NumPy's."""
    if not is_symbolic(value):
        return type(value)
    return vars(value).get("numpy_type") or (int, float, bool)[SYMBOLIC.index(type(value))]


def fixed(value: Any) -> Any:
    if not is_symbolic(value):
        return value
    return type_of(value)(arithmetic.fixed(value) if is_traced(value) else value)


def apply(function: Callable[..., Any], *args: Any) -> Any:
    """What `function(*args)` gives in eager: symbolic where a rule says how, and otherwise under a guard."""
    if not any(map(is_traced, args)):
        if function not in _PYTORCHS or not any(map(is_symbolic, args)):
            return function(*args)
        return _PYTORCHS[function](*(torch.sym_ite(a, 1, 0) if type(a) is torch.SymBool else a for a in args))
    kinds, result = list(map(type_of, args)), None
    if all(kind in _PLAIN for kind in kinds):
        rule = _UFUNCS.get(function, function)
        plain = [a if is_symbolic(a) else _PLAIN[kind](a) for a, kind in zip(args, kinds, strict=True)]
        if rule is function and all(_PLAIN[kind] is kind for kind in kinds):
            result = arithmetic.compute(rule, *plain)
        elif rule in _LIKE_PYTHON and not {bool, np.bool_} & set(kinds):
            result = typed(arithmetic.compute(rule, *plain), lambda: type(function(*(kind(1) for kind in kinds))))
    return function(*map(fixed, args)) if result is None else result


def typed(result: Any, kind: Callable[[], type]) -> Any:
    if not is_symbolic(result):
        return None if result is None else kind()(result)
    marked = type(result)(result.node)
    marked.numpy_type = kind()
    return marked


def product(plain: Callable[..., Any], values: Any, *args: Any, **kwargs: Any) -> Any:
    """`np.prod(x.shape)`, which would otherwise make an array of the sizes."""
    sizes = isinstance(values, tuple | list) and all(type_of(value) in (int, np.int64) for value in values)
    if sizes and any(map(is_symbolic, values)) and not args and not kwargs:
        return typed(math.prod(v if is_symbolic(v) else int(v) for v in values), lambda: np.int64)
    return plain(values, *args, **kwargs)


def as_tensor_data(value: Any) -> Any:
    """`torch.tensor` makes a float of NumPy's a double, and one of Python's the default dtype."""
    is_double = is_symbolic(value) and type_of(value) is np.float64
    return torch.scalar_tensor(value, dtype=torch.float64) if is_double else value
