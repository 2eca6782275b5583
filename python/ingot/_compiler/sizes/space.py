"""Searches the declared sizes for a point that no known condition covers.

The search is by sampling: exhaustive for one symbol of moderate range, and otherwise on the values where code tends
to change course. A point that it misses is refused at run time, since every condition is checked there.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping

import numpy as np
import sympy

from ingot._compiler.sizes.exprs import Expr, evaluate, evaluate_checked

Point = dict[sympy.Symbol, int]

_EXHAUSTIVE = 1 << 17
_SWEEP = 4200
_RANDOM_POINTS = 20_000
_CORNER_SYMBOLS = 6
# How far a size without an upper bound is followed.
OPEN_LIMIT = 1 << 20


@dataclasses.dataclass(frozen=True)
class Range:
    """`promised` says that the user declared both ends, so that all of it must run."""

    low: int
    high: int
    promised: bool = False


def _landmarks(span: Range, hint: int, constants: Iterable[int]) -> np.ndarray:
    centres = [hint, span.low, span.high, *(1 << bit for bit in range(62)), *constants]
    values = np.array([c + step for c in centres if abs(c) < 2**62 for step in (-1, 0, 1)], dtype=np.int64)
    values = np.concatenate([values, np.arange(span.low, span.low + 66)])
    return np.unique(values[(values >= span.low) & (values <= span.high)])


class Space:
    def __init__(
        self, ranges: Mapping[sympy.Symbol, Range], hint: Point, conditions: Iterable[Expr] = (), sweep: int = 0
    ) -> None:
        """`conditions` only suggest values worth sampling. `sweep` makes the sample about that small."""
        numbers = (n for c in conditions if isinstance(c, sympy.Basic) for n in c.atoms(sympy.Integer, sympy.Float))
        constants = {abs(int(n)) for n in numbers}
        self.symbols = list(ranges)
        self._hint = np.array([hint[s] for s in self.symbols], dtype=np.int64)
        spans = list(ranges.values())
        marks = [_landmarks(span, hint[s], constants) for s, span in ranges.items()]
        blocks = [self._hint[None, :]]
        for axis, span in enumerate(spans):
            count = min(span.high - span.low + 1, sweep // len(spans) or (_EXHAUSTIVE if len(spans) == 1 else _SWEEP))
            values = np.concatenate([marks[axis], span.low + np.arange(count)])
            block = np.tile(self._hint, (len(values), 1))
            block[:, axis] = values
            blocks.append(block)
        if len(spans) > 1:
            random = np.random.default_rng(0)
            blocks.append(np.stack([random.choice(values, sweep or _RANDOM_POINTS) for values in marks], axis=1))
            every = np.unique(np.concatenate(marks))
            blocks.append(np.stack([np.clip(every, span.low, span.high) for span in spans], axis=1))
        if 1 < len(spans) <= _CORNER_SYMBOLS:
            ends = [{span.low, min(span.low + 1, span.high), hint[s], span.high} for s, span in ranges.items()]
            blocks.append(np.array(list(itertools.product(*ends)), dtype=np.int64))
        self._points = np.concatenate(blocks)

    def tie(self, symbol: sympy.Symbol, expr: Expr) -> None:
        """Makes `symbol` follow the others at every point."""
        self._points[:, self.symbols.index(symbol)] = evaluate(expr, self.columns())

    def remove(self, condition: Expr) -> None:
        """Also drops the points at which it overflows: no trace could serve them. Those with a size of 0 stay."""
        values, valid = evaluate_checked(condition, self.columns())
        left = np.broadcast_to(values == 0, len(self._points))
        if not np.all(valid):
            left = left & (valid | (self._points == 0).any(axis=1))
        self._points = self._points[left]

    def pick(self) -> Point | None:
        """The remaining point that is most like the hint. Sizes 0 and 1 come last, as they generalise least."""
        if len(self._points) == 0:
            return None
        sizes = np.log2(np.abs(self._points) + 1.0)
        distance = np.abs(sizes - np.log2(np.abs(self._hint) + 1.0)).sum(axis=1)
        special = (self._points == 1).sum(axis=1) + 100 * (self._points == 0).sum(axis=1)
        best = self._points[np.argmin(distance + 1000.0 * special)]
        return dict(zip(self.symbols, best.tolist(), strict=True))

    def extent(self, symbol: sympy.Symbol) -> tuple[int, int] | None:
        values = self._points[:, self.symbols.index(symbol)]
        return (int(values.min()), int(values.max())) if len(values) else None

    def columns(self) -> dict[sympy.Symbol, np.ndarray]:
        return {symbol: self._points[:, axis] for axis, symbol in enumerate(self.symbols)}


def at_point(point: Point) -> Expr:
    return sympy.And(*(sympy.Eq(symbol, value, evaluate=False) for symbol, value in point.items()))
