"""Sizes as the tracer has them, in SymPy, and as the IR has them."""

from __future__ import annotations

import functools
import math
from typing import Any

import sympy

from ingot._compiler import _ir
from ingot._compiler._ir import Index
from ingot._compiler.kernels.sizes import require
from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.sizes.exprs import Expr, expr_of, largest, quotient, smallest, symbols_of, value_at

# What heuristics take a number for that is only read at run time.
_UNKNOWN_SIZE = 256
_BACK = {"quotient": quotient, "minimum": smallest, "maximum": largest}


def _fitting(bound: int | None) -> int | None:
    return bound if bound is not None and abs(bound) < 2**62 else None


class Sizes:
    """What the IR has no operation for, such as the floor of a float, is one more symbol to it."""

    def __init__(self, env: SizeEnv) -> None:
        self.env = env
        self.symbols: list[Expr] = []
        self.reals: list[Expr] = []
        self._indices: dict[Expr, Index] = {}
        self._exprs: dict[Index, Expr] = {}

    def index(self, number: Any) -> Index:
        if (expr := expr_of(number)) not in self._indices:
            self._indices[expr] = self._converted(expr)
        return self._indices[expr]

    def real(self, number: Any) -> int:
        if (expr := expr_of(number)) not in self.reals:
            self.reals.append(expr)
        return self.reals.index(expr)

    def _converted(self, expr: Expr) -> Index:
        if isinstance(expr, int):
            return Index(int(expr))
        kind, args = type(expr).__name__, expr.args
        if args and all(getattr(arg, "is_integer", False) and not _is_huge(arg) for arg in args):
            parts = [self.index(arg) for arg in args]
            if kind in ("Add", "Mul"):
                return sum(parts[1:], parts[0]) if kind == "Add" else math.prod(parts[1:], start=parts[0])
            if kind in ("Min", "Max"):
                return functools.reduce(_ir.minimum if kind == "Min" else _ir.maximum, parts)
            if kind == "Pow" and parts[1].constant in (2, 3, 4):
                return math.prod([parts[0]] * int(args[1]), start=Index(1))
            if kind in ("FloorDiv", "CleanDiv", "Mod", "PythonMod") and _ir.is_non_negative(parts[1] - 1):
                return parts[0] // parts[1] if kind.endswith("Div") else parts[0] % parts[1]
        self.symbols.append(expr)
        low, high = map(_fitting, self.env.bounds(expr)) if getattr(expr, "is_integer", False) else (0, 1)
        hint = int(value_at(expr, {symbol: self._hint(symbol) for symbol in symbols_of(expr)}))
        return _ir.symbol(len(self.symbols) - 1, low, high, max(min(hint, 2**31), -(2**31)))

    def _hint(self, symbol: sympy.Symbol) -> int:
        low, high = self.env.bounds(symbol) if symbol.is_integer else (None, None)
        typical = max(_UNKNOWN_SIZE, low or 0)
        return self.env.point.get(symbol, typical if high is None else min(typical, high))

    def expr(self, index: Index) -> Expr:
        """The inverse of `index`, for an expression with no variable."""
        if (constant := index.constant) is not None:
            return constant
        if index not in self._exprs:
            terms = (math.prod((self._atom(*atom) for atom in atoms), start=factor) for factor, atoms in index.terms)
            self._exprs[index] = expr_of(sum(terms))
        return self._exprs[index]

    def _atom(self, kind: str, number: int, left: Index, right: Index) -> Expr:
        if kind != "symbol":
            return _BACK[kind](self.expr(left), self.expr(right))
        expr = self.symbols[number]
        return expr if getattr(expr, "is_integer", False) else sympy.Piecewise((1, expr), (0, True))

    def require(self, margin: Index | int, failure: str) -> None:
        """Raises now if the margin is negative, or else has the package refuse the sizes at which it is."""
        if not _ir.is_non_negative(margin):
            holds = sympy.Ge(self.expr(Index(0) + margin), 0)
            require(self.env.create_symboolnode(holds) if holds.free_symbols else bool(holds), failure)

    def equal(self, a: Index, b: Index) -> bool:
        """Also by what the trace has assumed."""
        return a == b or ((a - b).constant is None and self.env.equal(self.expr(a), self.expr(b)))


def _is_huge(expr: Expr) -> bool:
    return bool(expr.is_Integer and abs(expr) >= 2**62)
