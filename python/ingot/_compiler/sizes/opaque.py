"""Operations that SymPy must not rearrange. The runtime computes each one as Python does, in Python's order.

SymPy takes floats for real numbers, so it would turn `n / 100 * 70` into `0.7 * n`, which rounds differently.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
import struct
from collections.abc import Callable
from typing import Any, ClassVar

import sympy

from ingot import _core
from ingot._torch.symbols import ValueRanges, add_range_rule, int_oo

LOWEST, HIGHEST = -(2**63), 2**63 - 1

# The least and the greatest value. A float that may be infinite or NaN has none.
Span = tuple[Any, Any]
Bound = Callable[..., Span | None]


@dataclasses.dataclass(frozen=True)
class Operation:
    """`op` is its name in a plan. `bound(function, *spans)` gives the span of its result."""

    op: str
    function: Callable[..., Any]
    result: type
    bound: Bound
    symbol: str = ""

    def at(self, *values: Any) -> Any:
        """Where Python raises, the runtime answers. The guard that keeps a package from there looks at it."""
        try:
            return self.result(self.function(*values))
        except (ArithmeticError, ValueError):
            if self.result is not float:
                return 0
            nodes = [*(("float", float(value)) for value in values), (self.op, *range(len(values)))]
            return _core.evaluate(nodes, [], (len(values),))[0][0]


def _corners(function: Callable[..., Any], *spans: Span) -> Span:
    """For a function that is monotonic in each argument. Rounding keeps it so."""
    values = [function(*corner) for corner in itertools.product(*spans)]
    return min(values), max(values)


def _quotient(function: Callable[..., Any], a: Span, b: Span) -> Span | None:
    return None if b[0] <= 0 <= b[1] else _corners(function, a, b)


def _remainder(function: Callable[..., Any], a: Span, b: Span) -> Span:
    step = isinstance(a[0], int) and isinstance(b[0], int)
    return min(b[0] + step, 0), max(b[1] - step, 0)


def _power(function: Callable[..., Any], a: Span, b: Span) -> Span | None:
    if function is not operator.pow:
        return _corners(function, a, b) if a[0] > 0 else None
    return _corners(function, a, (min(max(b[0], 0), 64), min(max(b[1], 0), 64))) if a[0] > 0 else None


def _magnitude(function: Callable[..., Any], a: Span) -> Span:
    return _corners(function, (*a, 0) if a[0] < 0 < a[1] else a)  # type: ignore[arg-type]


def _bits(function: Callable[..., Any], *spans: Span) -> Span | None:
    highs = [high for low, high in spans if low >= 0]
    if function is operator.and_ and highs:
        return 0, min(highs)
    return (0, 2 ** max(highs).bit_length() - 1) if len(highs) == len(spans) else None


def _equality(function: Callable[..., Any], a: Span, b: Span) -> Span | None:
    return (0, 0) if a[1] < b[0] or b[1] < a[0] else None


def _within(low: float, high: float) -> Bound:
    return lambda function, *spans: (low, high)


def _of_bits(bits: int) -> float:
    return float(struct.unpack("d", struct.pack("q", bits))[0])


def _lost(a: float, b: float) -> float:
    """The rounding error of `a + b`, by Knuth's two-sum."""
    added = (total := a + b) - a
    return (a - (total - added)) + (b - added)


def _correction(lost: float) -> float:
    """Adding -0.0 changes no number."""
    return lost if lost and math.isfinite(lost) else -0.0


_INCREASING = ("sqrt", "log", "log2", "log10", "log1p", "exp", "expm1", "asin", "atan", "sinh", "tanh", "erf")
# By the type of the result and the name. A truth value is the integer 0 or 1.
OPERATIONS = {
    (operation.result, operation.op): operation
    for operation in (
        Operation("add", operator.add, float, _corners, "+"),
        Operation("sub", operator.sub, float, _corners, "-"),
        Operation("mul", operator.mul, float, _corners, "*"),
        Operation("truediv", operator.truediv, float, _quotient, "/"),
        *(Operation("floordiv", operator.floordiv, kind, _quotient, "//") for kind in (int, float)),
        *(Operation("mod", operator.mod, kind, _remainder, "%") for kind in (int, float)),
        Operation("pow", operator.pow, int, _power, "**"),
        Operation("pow", math.pow, float, _power, "**"),
        Operation("min", min, float, _corners),
        Operation("max", max, float, _corners),
        Operation("abs", abs, float, _magnitude),
        Operation("to_float", float, float, _corners),
        Operation("of_bits", _of_bits, float, lambda function, bits: None),
        Operation("lost", _lost, float, lambda function, a, b: None),
        Operation("correction", _correction, float, lambda function, a: None),
        Operation("round_digits", round, float, _corners),
        *(Operation(name, getattr(math, name), float, _corners) for name in (*_INCREASING, "acos")),
        *(Operation(name, getattr(math, name), float, _within(-1, 1)) for name in ("sin", "cos")),
        Operation("tan", math.tan, float, _within(-1e300, 1e300)),
        Operation("atan2", math.atan2, float, _within(-math.pi, math.pi)),
        Operation("cosh", math.cosh, float, _magnitude),
        Operation("copysign", math.copysign, float, lambda function, a, b: (-max(map(abs, a)), max(map(abs, a)))),
        *(Operation(name, getattr(math, name), int, _corners) for name in ("floor", "ceil", "trunc")),
        Operation("round", round, int, _corners),
        Operation("bit_length", int.bit_length, int, _magnitude),
        Operation("bitand", operator.and_, int, _bits, "&"),
        Operation("bitor", operator.or_, int, _bits, "|"),
        Operation("bitxor", operator.xor, int, _bits, "^"),
        Operation("to_int", int, bool, _corners),
        Operation("eq", operator.eq, bool, _equality, "=="),
        Operation("lt", operator.lt, bool, _corners, "<"),
        Operation("le", operator.le, bool, _corners, "<="),
        Operation("isfinite", math.isfinite, bool, _corners),
        Operation("isnan", math.isnan, bool, _corners),
    )
}


def plain_constant(number: Any) -> Any:
    """The Python number that a constant expression is, or None."""
    if isinstance(number, Opaque) and number.operation.op == "of_bits":
        return _of_bits(int(number.args[0]))
    if isinstance(number, sympy.logic.boolalg.BooleanAtom):
        return bool(number)
    return int(number) if number.is_Integer else float(number) if number.is_Number else None


def constant(value: float) -> Any:
    """SymPy's floats have no negative zero, and its infinities and NaN follow other rules."""
    if isinstance(value, int):
        return sympy.Integer(int(value))
    if math.isfinite(value) and str(value) != "-0.0":
        return sympy.Float(value)
    return KINDS[float, "of_bits"](struct.unpack("q", struct.pack("d", value))[0])


class Opaque(sympy.Function):
    operation: ClassVar[Operation]

    @classmethod
    def eval(cls, *args: Any) -> Any:
        values = list(map(plain_constant, args))
        if None in values or cls.operation.op == "of_bits":
            return None
        return constant(cls.operation.at(*values))

    @classmethod
    def _should_evalf(cls, arg: Any) -> int:
        return -1

    def _eval_evalf(self, precision: int) -> None:
        return None

    def _sympystr(self, printer: Any) -> str:
        operation = self.operation
        if operation.op == "of_bits":
            return str(plain_constant(self))
        if operation.symbol:
            left, right = (printer.parenthesize(arg, 60) for arg in self.args)
            return f"({left} {operation.symbol} {right})"
        return f"{operation.op.removeprefix('to_')}({', '.join(map(printer._print, self.args))})"


def _span(known: ValueRanges[Any]) -> Span | None:
    if known.is_bool:
        return bool(known.lower), bool(known.upper)
    if known.is_int:
        return int(max(known.lower, LOWEST)), int(min(known.upper, HIGHEST))
    ends = float(known.lower), float(known.upper)
    return ends if all(map(math.isfinite, ends)) else None


def _range(operation: Operation, *known: ValueRanges[Any]) -> ValueRanges[Any]:
    spans = list(map(_span, known))
    try:
        span = None if None in spans else operation.bound(operation.function, *spans)
    except (ArithmeticError, ValueError):
        span = None
    if operation.result is float:
        return ValueRanges(*map(float, span)) if span and all(map(math.isfinite, span)) else ValueRanges.unknown()
    low, high = span or ((0, 1) if operation.result is bool else (LOWEST, HIGHEST))
    return ValueRanges(
        -int_oo if low <= LOWEST else min(int(low), HIGHEST), int_oo if high >= HIGHEST else max(int(high), LOWEST)
    )


def _kind(operation: Operation) -> Any:
    name = f"ingot_{operation.result.__name__}_{operation.op}"
    facts = {"is_real": True} if operation.result is float else {"is_integer": True}
    members = {"operation": operation, "_torch_handler_name": name, "__module__": __name__, **facts}
    # PyTorch finds the range of a function's values by this name, and pickle finds the class.
    add_range_rule(name, functools.partial(_range, operation))
    return globals().setdefault(name, type(name, (Opaque,), members))


KINDS = {key: _kind(operation) for key, operation in OPERATIONS.items()}
