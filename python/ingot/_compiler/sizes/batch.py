"""Evaluates a plan's expressions at many points at once, with the results that the runtime gives at each."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_EXACT_IN_DOUBLE = 2**53


def _to_integer(rounding: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: np.asarray(value if _is_integer(value) else rounding(value)).astype(np.int64)


def _as_number(condition: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: np.asarray(condition(*values)).astype(np.int64)


def _is_integer(*values: Any) -> bool:
    return all(np.asarray(value).dtype.kind != "f" for value in values)


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def exact(a: Any, b: Any) -> Any:
        return compare(a, b) if _is_integer(a) == _is_integer(b) else compare(np.longdouble(a), np.longdouble(b))

    return _as_number(exact)


def _by_python(function: Callable[..., float], outside: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy's own functions may differ from the C library's in the last bit. `outside` is for where Python raises."""

    def one(*values: Any) -> float:
        try:
            return function(*values)
        except (ArithmeticError, ValueError):
            return float(outside(*values))

    return np.vectorize(one, otypes=[np.float64])


def _true_divide(a: Any, b: Any) -> Any:
    wide = _is_integer(a, b) and any(np.any(np.abs(value) > _EXACT_IN_DOUBLE) for value in (a, b))
    return _by_python(operator.truediv, np.true_divide)(a, b) if wide else np.true_divide(a, b)


def _power(a: Any, b: Any) -> Any:
    return np.power(a, np.maximum(b, 0)) if _is_integer(a, b) else _by_python(math.pow, np.float_power)(a, b)


_MATH = ("log", "log2", "log10", "log1p", "exp", "expm1", "sin", "cos", "tan", "sinh", "cosh", "tanh")
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "min": lambda a, b: np.where(b < a, b, a),
    "max": lambda a, b: np.where(a < b, b, a),
    "pow": _power,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "truediv": _true_divide,
    "bitand": np.bitwise_and,
    "bitor": np.bitwise_or,
    "bitxor": np.bitwise_xor,
    **{name: _comparison(getattr(operator, name)) for name in ("eq", "ne", "lt", "le")},
    **{name: _as_number(getattr(np, f"logical_{name}")) for name in ("and", "or", "not")},
    "select": np.where,
    "abs": np.abs,
    "to_float": lambda value: np.asarray(value, dtype=np.float64),
    **{name: _to_integer(getattr(np, name)) for name in ("floor", "ceil", "trunc")},
    "round": _to_integer(np.rint),
    "round_digits": _by_python(round, lambda value, digits: value),
    "sqrt": np.sqrt,
    "copysign": np.copysign,
    "erf": _by_python(math.erf, float),
    **{name: _by_python(getattr(math, name), getattr(np, name)) for name in _MATH},
    **{f"a{name}": _by_python(getattr(math, f"a{name}"), getattr(np, f"arc{name}")) for name in ("sin", "cos", "tan")},
    "atan2": _by_python(math.atan2, np.arctan2),
}
_LEAVES = ("int", "float", "symbol")


class Batch:
    """`symbols` has an array or a number for each symbol, or None for one that has no value here."""

    def __init__(self, nodes: Sequence[Sequence[Any]], symbols: Sequence[Any]) -> None:
        self._nodes = nodes
        self._values: list[Any] = []
        with np.errstate(all="ignore"):
            for op, *args in nodes:
                if op in _LEAVES:
                    leaf = symbols[args[0]] if op == "symbol" else (np.int64 if op == "int" else np.float64)(args[0])
                    self._values.append(leaf)
                else:
                    given = [self._values[index] for index in args]
                    self._values.append(None if any(v is None for v in given) else FUNCTIONS[op](*given))

    def value(self, index: int) -> Any:
        """None if it needs a symbol that has no value. Where it is not `valid`, it means nothing."""
        return self._values[index]

    def valid(self, index: int) -> Any:
        """False where the runtime would find an overflow or a division by zero."""
        return self._valid[index]

    @functools.cached_property
    def _valid(self) -> list[Any]:
        found: list[Any] = []
        with np.errstate(all="ignore"):
            for (op, *args), result in zip(self._nodes, self._values, strict=True):
                if op in _LEAVES or result is None:
                    found.append(np.True_)
                else:
                    found.append(_validity(op, result, [self._values[i] for i in args], [found[i] for i in args]))
        return found


def _validity(op: str, result: Any, given: list[Any], valid: list[Any]) -> Any:
    if op == "select":
        return valid[0] & np.where(given[0], valid[1], valid[2])
    every = functools.reduce(np.logical_and, valid)
    if op in ("and", "or"):
        decides = [ok & ((value != 0) == (op == "or")) for value, ok in zip(given, valid, strict=True)]
        return every | decides[0] | decides[1]
    if op in ("floordiv", "mod", "truediv"):
        return every & (given[1] != 0)
    if op == "pow":
        every = every & ((given[1] >= 0) | ((given[0] != 0) & (not _is_integer(result))))
    if op in ("floor", "ceil", "trunc", "round") and not _is_integer(*given):
        return every & (np.abs(given[0]) < 2.0**63)
    if op in ("add", "sub", "mul", "pow") and _is_integer(result):
        # A result that has wrapped is off by 2 ** 64 or more.
        rough = (np.power if op == "pow" else FUNCTIONS[op])(*(np.asarray(value, np.float64) for value in given))
        return every & (np.abs(rough - result) < 2.0**62)
    return every
