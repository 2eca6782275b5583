"""Turns SymPy expressions into a plan's expression DAG, and has the runtime evaluate them."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import sympy
import torch

from ingot import _core
from ingot._compiler.sizes.opaque import HIGHEST, LOWEST, Opaque, plain_constant
from ingot._torch.symbols import FloorDiv, Max, Min
from ingot.errors import ExportError

# A Python number or a SymPy expression.
Expr = Any

_FOLDED = {
    "Add": "add",
    "Mul": "mul",
    "Min": "min",
    "Max": "max",
    "And": "and",
    "Or": "or",
    "FloorDiv": "floordiv",
    "CleanDiv": "floordiv",
    "Mod": "mod",
    "PythonMod": "mod",
    "IntTrueDiv": "truediv",
    "FloatTrueDiv": "truediv",
    "PowByNatural": "pow",
    "FloatPow": "pow",
    "Equality": "eq",
    "Unequality": "ne",
    "StrictLessThan": "lt",
    "LessThan": "le",
    "BitwiseFn_bitwise_and": "bitand",
    "BitwiseFn_bitwise_or": "bitor",
    "BitwiseFn_bitwise_xor": "bitxor",
}
_MATH = ("sqrt", "log", "log2", "exp", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh")
_DIRECT = {
    "Not": "not",
    "Abs": "abs",
    "Where": "select",
    "ITE": "select",
    "ToFloat": "to_float",
    "FloorToInt": "floor",
    "CeilToInt": "ceil",
    "TruncToInt": "trunc",
    "RoundToInt": "round",
    "RoundDecimal": "round_digits",
    **{f"OpaqueUnaryFn_{name}": name for name in _MATH},
}
_MIRRORED = {"StrictGreaterThan": "lt", "GreaterThan": "le"}


def expr_of(number: Any) -> Expr:
    """A Python number where the value is fixed, and otherwise a SymPy expression."""
    if type(number) is int:
        return number
    if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        number = number.node.expr
    if isinstance(number, sympy.Integer):
        return int(number)
    if isinstance(number, sympy.logic.boolalg.BooleanAtom):
        return bool(number)
    return float(number) if isinstance(number, sympy.Float) else number


@functools.lru_cache(maxsize=4096, typed=True)
def _made(kind: Any, *args: Expr) -> Expr:
    """PyTorch's functions are slow to simplify, and each layer of a model asks for the same ones."""
    # In PyTorch 2.10, `Max` fails on a plain number.
    return expr_of(kind(*map(sympy.sympify, args)))


def largest(*values: Expr) -> Expr:
    return _made(Max, *map(expr_of, values))


def smallest(*values: Expr) -> Expr:
    return _made(Min, *map(expr_of, values))


def blocks_of(count: Expr, block: Expr) -> Expr:
    """How many blocks hold `count` elements."""
    return _made(FloorDiv, expr_of(count + block - 1), expr_of(block))


def quotient(a: Expr, b: Expr) -> Expr:
    """`a // b` for sizes, where a `b` of 0 means that `a` is 0 too."""
    return _made(FloorDiv, expr_of(a), largest(b, 1))


@functools.lru_cache(maxsize=4096)
def _free(expr: sympy.Basic) -> tuple[sympy.Symbol, ...]:
    return tuple(expr.free_symbols)


def symbols_of(*exprs: Expr) -> set[sympy.Symbol]:
    return {symbol for expr in exprs if isinstance(expr, sympy.Basic) for symbol in _free(expr)}


class Table:
    """`nodes` is a plan's `exprs`. `symbols` lists the symbols in the order of their indices."""

    def __init__(self, symbols: list[sympy.Symbol] | None = None) -> None:
        self.nodes: list[tuple[Any, ...]] = []
        self.symbols = list(symbols or ())
        self._indices: dict[tuple[Any, ...], int] = {}
        self._converted: dict[sympy.Basic, int] = {}

    def symbol(self, symbol: sympy.Symbol) -> int:
        if symbol not in self.symbols:
            self.symbols.append(symbol)
        return self.symbols.index(symbol)

    def __call__(self, expr: Expr) -> int:
        expr = expr_of(expr)
        if isinstance(expr, int):
            return self._node("int", int(expr) - 2**64 if expr >= 2**63 else int(expr))
        if isinstance(expr, float):
            # The text is part of the key so that 0.0 and -0.0 stay apart.
            return self._node("float", expr if math.isfinite(expr) else str(expr), key=expr.hex())
        if expr not in self._converted:
            self._converted[expr] = self._convert(expr)
        return self._converted[expr]

    def _node(self, *node: Any, key: str = "") -> int:
        index = self._indices.setdefault((*node, key), len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return index

    def _convert(self, expr: sympy.Basic) -> int:
        kind, args = type(expr).__name__, expr.args
        if isinstance(expr, sympy.Symbol):
            return self._node("symbol", self.symbol(expr))
        if isinstance(expr, Opaque):
            return self._convert_opaque(expr)
        if kind in ("Infinity", "NegativeInfinity", "NaN") or isinstance(expr, sympy.Rational):
            return self(float(expr))
        if kind in ("IntInfinity", "NegativeIntInfinity"):
            return self(HIGHEST if kind == "IntInfinity" else LOWEST)
        if kind in ("Mul", "Pow", "Add") and _divides(expr):
            top, bottom = expr.as_numer_denom()
            return self._node(
                "floordiv" if top.is_integer and bottom.is_integer else "truediv", self(top), self(bottom)
            )
        if expr.is_Relational and any(map(_exceeds_int64, args)) and all(side.is_integer for side in args):
            # Every number that a package can hold lies on the same side of such a bound as 0 does.
            return self(expr.func(*(side if _exceeds_int64(side) else 0 for side in args)))
        if any(map(_exceeds_int64, args)):
            raise ExportError(f"a package computes sizes in 64 bits, and {expr} needs more")
        if kind in _FOLDED or kind == "Pow":
            return functools.reduce(lambda a, b: self._node(_FOLDED.get(kind, "pow"), a, b), map(self, args))
        if kind in _DIRECT:
            return self._node(_DIRECT[kind], *map(self, args))
        if kind in _MIRRORED:
            return self._node(_MIRRORED[kind], self(args[1]), self(args[0]))
        return self._convert_compound(kind, expr)

    def _convert_opaque(self, expr: Opaque) -> int:
        op, node = expr.operation.op, self._node
        if op == "of_bits":
            return self(plain_constant(expr))
        first, *rest = map(self, expr.args)
        if op == "to_int":
            return first
        if op == "isnan":
            return node("ne", first, first)
        if op == "isfinite":
            return node("lt", node("abs", first), self(math.inf))
        if op == "lost":
            added = node("sub", total := node("add", first, *rest), first)
            return node("add", node("sub", first, node("sub", total, added)), node("sub", *rest, added))
        if op == "correction":
            finite = node("lt", node("abs", first), self(math.inf))
            return node("select", node("and", finite, node("ne", first, self(0))), first, self(-0.0))
        if op == "bit_length":
            # The logarithm may round up to the next integer, and the comparison makes up for that.
            size = node("abs", first)
            power = node("min", node("trunc", node("log2", node("max", size, self(1)))), self(62))
            return node("add", power, node("le", node("pow", self(2), power), size))
        return node(op, first, *rest)

    def _convert_compound(self, kind: str, expr: sympy.Basic) -> int:
        args = expr.args
        if kind == "Identity":
            return self(args[0])
        if kind == "ModularIndexing":
            return self._node("mod", self._node("floordiv", self(args[0]), self(args[1])), self(args[2]))
        if kind in ("floor", "ceiling"):
            top, bottom = args[0].as_numer_denom()
            return self._node("floor" if kind == "floor" else "ceil", self._node("truediv", self(top), self(bottom)))
        if kind == "TruncToFloat":
            return self._node("to_float", self._node("trunc", self(args[0])))
        if kind == "Piecewise":
            result = self(args[-1].expr)
            for case in reversed(args[:-1]):
                result = self._node("select", self(case.cond), self(case.expr), result)
            return result
        raise ExportError(f"a package cannot compute {kind} of a size or scalar, as in {expr}")


def _exceeds_int64(expr: sympy.Basic) -> bool:
    return bool(expr.is_Integer and not LOWEST <= expr <= HIGHEST)


def _divides(expr: sympy.Basic) -> bool:
    factors = [factor for term in sympy.Add.make_args(expr) for factor in sympy.Mul.make_args(term)]
    return any((f.is_Rational and not f.is_Integer) or (f.is_Pow and f.exp.is_negative) for f in factors)


@functools.lru_cache(maxsize=4096, typed=True)
def _alone(expr: Expr) -> tuple[Table, int]:
    table = Table()
    return table, table(expr)


def evaluate_checked(expr: Expr, points: Mapping[sympy.Symbol, Any]) -> tuple[Any, Any]:
    """The value at each point, and whether there is one: not after an overflow or a division by zero."""
    table, root = _alone(expr_of(expr))
    return _core.evaluate(table.nodes, [points[symbol] for symbol in table.symbols], (root,))[0]


def evaluate(expr: Expr, points: Mapping[sympy.Symbol, Any]) -> Any:
    """The value at each point, given a number or a vector of int64 for each symbol.

    Where there is none, an integer is 0, so that a condition does not hold, and a float is NaN.
    """
    return evaluate_checked(expr, points)[0]


def value_at(expr: Expr, point: Mapping[sympy.Symbol, Any]) -> Any:
    """The Python number that the expression has at one point."""
    if not isinstance(expr, sympy.Basic):
        return expr
    # A value that was read from a tensor may be a bool, or too large for int64.
    if expr.is_Symbol and type(point[expr]) in (bool, int):
        return point[expr]
    value = evaluate(expr, point)
    return bool(value) if (expr.is_Boolean and not expr.is_Symbol) or expr.is_Relational else value
