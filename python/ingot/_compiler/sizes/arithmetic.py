"""Python's arithmetic on the symbolic numbers of a trace.

SymPy gets what it does exactly: sums, products, comparisons and division by a positive number, all of integers. The
rest is `Opaque`. A rule gives None where it does not apply, as where Python would raise. The numbers are then fixed
at their values, under a guard, and Python itself does the operation.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode

from ingot._compiler.sizes.exprs import expr_of
from ingot._compiler.sizes.opaque import HIGHEST, KINDS, LOWEST, constant

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_CLASSES: dict[type, Any] = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}
_LARGEST_EXPANDED_POWER = 4
# From 3.12 on, `sum` makes up for the rounding of the floats that it adds, and from 3.14 on for that of the ints too.
_COMPENSATED = {kind for kind in (float, int) if sum([1e16, kind(1), kind(1)]) != 1e16}


def is_symbolic(value: Any) -> bool:
    return type(value) in SYMBOLIC


def _is_float(*values: Any) -> bool:
    return any(type(value) in (float, torch.SymFloat) for value in values)


def _number(like: Any, kind: type, expr: Any, hint: Any) -> Any:
    if type(value := expr_of(expr)) is kind:
        return value
    return _CLASSES[kind](SymNode(expr, like.node.shape_env, kind, hint))


def _opaque(kind: type, op: str, *args: Any) -> Any:
    made = KINDS[kind, op]
    like = next(filter(is_symbolic, args), None)
    if like is None:
        return made.operation.function(*args)
    hints = [a.node.hint if is_symbolic(a) else a for a in args]
    hint = None if None in hints else made.operation.at(*hints)
    expr = made(*(a.node.expr if is_symbolic(a) else constant(a) for a in args))
    if op == "to_int":
        return _number(like, int, expr, hint if hint is None else int(hint))
    return _number(like, kind, sympy.Eq(expr, 1) if kind is bool else expr, hint)


def _at_least(value: Any, low: int) -> bool:
    """Whether that is known without a guard."""
    known = value.node.shape_env.bounds(value.node.expr)[0] if is_symbolic(value) else value
    return known is not None and known >= low


def fixed(value: Any) -> Any:
    """The plain number, under a guard that it is that number."""
    if type(value) is not torch.SymFloat:
        return value.node.pytype(value) if is_symbolic(value) else value
    plain = float(value.node.shape_env.current_value(value.node.expr))
    bool(_opaque(bool, "isnan", value) if math.isnan(plain) else _opaque(bool, "eq", value, plain))
    if plain == 0:
        bool(_opaque(bool, "lt", _opaque(float, "copysign", 1.0, value), 0))
    return plain


def as_int(value: Any) -> Any:
    if _is_float(value):
        return _rounding("trunc", value)
    return _opaque(bool, "to_int", value) if type(value) in (bool, torch.SymBool) else value


def as_float(value: Any) -> Any:
    return value if _is_float(value) else _opaque(float, "to_float", value)


def _ring(op: str, a: Any, b: Any) -> Any:
    return _opaque(float, op, a, b) if _is_float(a, b) else getattr(operator, op)(a, b)


def _comparison(op: str, a: Any, b: Any) -> Any:
    if not _is_float(a, b):
        return getattr(operator, op)(a, b)
    if op == "ne":
        return torch.sym_not(_opaque(bool, "eq", a, b))
    return _opaque(bool, op.replace("g", "l"), *((b, a) if op in ("gt", "ge") else (a, b)))


def _division(op: str, a: Any, b: Any) -> Any:
    kind = float if op == "truediv" or _is_float(a, b) else int
    if kind is int and _at_least(b, 1):
        return getattr(operator, op)(a, b)
    return _opaque(kind, op, a, b) if _comparison("ne", b, 0) else None


def _divmod(a: Any, b: Any) -> Any:
    quotient = _division("floordiv", a, b)
    return None if quotient is None else (quotient, _division("mod", a, b))


def _math(op: str, *args: Any) -> Any:
    """Python raises where numbers give an infinity or NaN."""
    result = _opaque(float, op, *args)
    nans = (_opaque(bool, "isnan", a) for a in args if type(a) is torch.SymFloat)
    return result if functools.reduce(operator.or_, nans, _opaque(bool, "isfinite", result)) else None


def _float_power(a: Any, b: Any) -> Any:
    return _math("pow", as_float(a), as_float(b)) if _comparison("ne", a, 0) | _comparison("ge", b, 0) else None


def _power(a: Any, b: Any, modulus: Any = None) -> Any:
    if modulus is not None:
        return None
    if _is_float(a, b) or b < 0:
        return _float_power(a, b)
    if type(b) is int and b <= _LARGEST_EXPANDED_POWER:
        return math.prod([a] * b)
    return _opaque(int, "pow", a, b)


def _shift_left(a: Any, b: Any) -> Any:
    return None if _is_float(a, b) or b < 0 else a * _opaque(int, "pow", 2, b)


def _shift_right(a: Any, b: Any) -> Any:
    if _is_float(a, b) or b < 0:
        return None
    if type(b) is int and b < 31:
        return a // 2**b
    # In two steps, since 2 ** 63 is no int64.
    a = _opaque(int, "floordiv", a, _opaque(int, "pow", 2, torch.sym_min(b, 62)))
    return a if _at_least(-b, -62) else _opaque(int, "floordiv", a, torch.sym_min(torch.sym_max(b - 61, 1), 2))


def _bitwise(op: str, a: Any, b: Any) -> Any:
    return None if _is_float(a, b) else _opaque(int, op, a, b)


def _absolute(a: Any) -> Any:
    return _opaque(float, "abs", a) if _is_float(a) else a if _at_least(a, 0) else torch.sym_max(a, -a)


def _rounding(op: str, a: Any) -> Any:
    if not _is_float(a):
        return a
    return _opaque(int, op, a) if _opaque(bool, "isfinite", a) else None


def _round(a: Any, digits: Any = None) -> Any:
    if digits is None:
        return _rounding("round", a)
    if type(digits) is not int or digits < -17:
        return None
    if _is_float(a):
        return _opaque(float, "round_digits", a, digits) if digits >= 0 else None
    unit = 10 ** max(-digits, 0)
    return a if unit == 1 else (a + unit // 2 - 1 + a // unit % 2) // unit * unit


def _log(a: Any, base: Any = None) -> Any:
    logs = [_math("log", as_float(x)) for x in (a, base) if x is not None]
    return None if any(log is None for log in logs) else logs[0] if base is None else _division("truediv", *logs)


def _extreme(op: str, a: Any, b: Any) -> Any:
    """Of an int and a float, the type of the result depends on which wins."""
    if _is_float(a) != _is_float(b):
        return b if _comparison("lt" if op == "min" else "gt", b, a) else a
    return _opaque(float, op, a, b) if _is_float(a) else getattr(torch, f"sym_{op}")(a, b)


def _integer_root(a: Any) -> Any:
    if _is_float(a) or a < 0:
        return None
    root = _opaque(int, "trunc", _opaque(float, "sqrt", as_float(a)))
    return root - as_int(root * root > a)


def _is_integer(a: Any) -> Any:
    return _opaque(bool, "eq", _opaque(float, "mod", a, 1.0), 0) if _is_float(a) else True


def next_power_of_2(a: Any) -> Any:
    """Triton's gives 0 for what is not positive."""
    return torch.sym_max(torch.sym_min(a, 1), 0) * _power(2, _opaque(int, "bit_length", torch.sym_max(a - 1, 0)))


def _sum(start: Any, *items: Any) -> Any:
    lost = None
    for item in items:
        if _is_float(start) and (float if _is_float(item) else int) in _COMPENSATED:
            error = _opaque(float, "lost", start, as_float(item))
            lost = error if lost is None else _ring("add", lost, error)
        start = _ring("add", start, item)
    return start if lost is None else _ring("add", start, _opaque(float, "correction", lost))


def plain_sum(start: Any, *items: Any) -> Any:
    return sum(items, start)


def bit_length(a: int) -> int:
    return a.bit_length()


def is_integer(a: float) -> bool:
    return a.is_integer()


def _unary(op: str) -> Callable[[Any], Any]:
    return lambda a: _math(op, as_float(a))


_COMPARISONS = {getattr(operator, op): op for op in ("eq", "ne", "lt", "le", "gt", "ge")}
_UNARY = "sqrt log2 log10 log1p exp expm1 sin cos tan asin acos atan sinh cosh tanh erf".split()  # noqa: SIM905
RULES: dict[Callable[..., Any], Callable[..., Any]] = {
    **{getattr(operator, op): functools.partial(_ring, op) for op in ("add", "sub", "mul")},
    **{getattr(operator, op): functools.partial(_division, op) for op in ("truediv", "floordiv", "mod")},
    **{function: functools.partial(_comparison, op) for function, op in _COMPARISONS.items()},
    **{getattr(math, op): functools.partial(_rounding, op) for op in ("floor", "ceil", "trunc")},
    **{getattr(math, op): _unary(op) for op in _UNARY},
    **{getattr(math, op): functools.partial(_opaque, bool, op) for op in ("isfinite", "isnan")},
    **{getattr(math, op): functools.partial(_opaque, float, op) for op in ("atan2", "copysign")},
    operator.and_: functools.partial(_bitwise, "bitand"),
    operator.or_: functools.partial(_bitwise, "bitor"),
    operator.xor: functools.partial(_bitwise, "bitxor"),
    operator.lshift: _shift_left,
    operator.rshift: _shift_right,
    operator.invert: lambda a: None if _is_float(a) else -a - 1,
    operator.neg: lambda a: _ring("mul", a, -1),
    operator.pos: lambda a: a,
    divmod: _divmod,
    pow: _power,
    abs: _absolute,
    round: _round,
    int: as_int,
    float: as_float,
    bool: lambda a: bool(_comparison("ne", a, 0)),
    min: functools.partial(_extreme, "min"),
    max: functools.partial(_extreme, "max"),
    plain_sum: _sum,
    bit_length: lambda a: _opaque(int, "bit_length", a),
    is_integer: _is_integer,
    math.log: _log,
    math.pow: _float_power,
    math.fabs: lambda a: _absolute(as_float(a)),
    math.isinf: lambda a: _comparison("eq", _absolute(as_float(a)), math.inf),
    math.isqrt: _integer_root,
    math.radians: lambda a: _ring("mul", a, math.pi / 180),
    math.degrees: lambda a: _ring("mul", a, 180 / math.pi),
}
_LOGIC = {operator.and_: operator.and_, operator.or_: operator.or_, operator.xor: lambda a, b: as_int(a) != as_int(b)}


def _fits(value: Any) -> bool:
    value = value.node.hint if is_symbolic(value) else value
    return type(value) is not int or LOWEST <= value <= HIGHEST


def compute(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` for Python's own numbers and symbolic ones, or None where no rule applies."""
    truths = [type(a) in (bool, torch.SymBool) for a in args]
    if all(truths) and function in _LOGIC:
        return _LOGIC[function](*sorted(args, key=is_symbolic, reverse=True))
    if function not in RULES or (any(truths) and function in (min, max)):
        return None
    if not all(map(_fits, args)) and (function not in _COMPARISONS or _is_float(*args)):
        return None
    try:
        result = RULES[function](*(as_int(a) if truth else a for a, truth in zip(args, truths, strict=True)))
    except (ArithmeticError, ValueError):
        # The numbers that are not symbolic already make Python raise.
        return None
    return result if _fits(result) else None
