"""The tilings of the matmul template, and the ranges of row counts for which one is chosen."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import sympy
import torch

from ingot._compiler import _ir
from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.sizes.exprs import Expr, symbols_of, value_at
from ingot._compiler.triton.targets import Target

# Upper ends of the ranges of row counts. The last also serves all above it.
_BUCKETS = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 16384)
# Up to here requests tend to differ in size, and a graph that holds a library call serves only one.
FEW_ROWS = _ir.FEW_ROWS
_UNKNOWN_SIZE = 256
_LONGEST_LINE = 8192
_CPU_PROGRAMS = 8
_LEAST_SPLIT, _MOST_SPLITS = 256, 32
LARGEST_TILE, _MOST_EXAMPLES = 128, 8


@dataclasses.dataclass(frozen=True, order=True)
class Tiling:
    """`shares` splits the depth among warps. `tma` loads through descriptors, and `programs` makes it persistent.

    A `specialised` one gives its warps different jobs. An `unrolled` one has no loop; its weights wait in registers,
    or `staged` in shared memory.
    `splits` shares the depth among so many programs, and a second launch adds their sums. Where a thread has two sums,
    `n` counts the columns of both. One of a single row uses no tensor cores unless it is unrolled, and then its `k`
    counts bytes.
    """

    m: int
    n: int
    k: int
    warps: int = 4
    stages: int = 4
    shares: int = 1
    tma: bool = False
    programs: int = 0
    splits: int = 1
    specialised: bool = False
    unrolled: bool = False
    staged: bool = False

    @property
    def language(self) -> str:
        return "gluon" if self.specialised or self.unrolled else "triton"

    @property
    def template(self) -> str:
        return "matmul" if not self.unrolled else "one_row" if self.m == 1 else "few_rows"

    @property
    def registers(self) -> int:
        """Of a thread in Gluon: half of an SM's. The rest are for a specialised kernel's other warps, or for the next
        kernel, which can then start early.
        """
        return min(1024 // self.warps, 255)


@dataclasses.dataclass(frozen=True)
class Choice:
    """`tiling` serves alone, or where the library is missing. If it splits, it leaves at most so many `parts`.

    A choice that was measured has the microseconds that it `took`.
    """

    tiling: Tiling
    library: bool = False
    parts: int = 0
    took: float | None = None


@dataclasses.dataclass(frozen=True)
class Shape:
    batch: int
    m: int
    n: int
    k: int


# Measures the candidates for a matmul at given sizes, and gives the best, or None if it cannot.
# The flag says that the depth may be split.
Tuner = Callable[[Any, dict[sympy.Symbol, int], Shape, bool], Choice | None]


def fit(size: int, largest: int) -> int:
    return max(16, min(largest, 1 << max(size - 1, 0).bit_length()))


def tiles(tiling: Tiling, shape: Shape) -> int:
    return max(shape.batch * -(-shape.m // tiling.m) * -(-shape.n // tiling.n), 1)


def of_lines(shape: Shape, elements: int, warps: int) -> Tiling:
    """For one row. A tile is about so many elements of the right operand, in whole lines if they are that short."""
    depth = fit(shape.k, _LONGEST_LINE)
    return Tiling(1, min(max(elements // depth, 1), fit(shape.n, 256)), depth, warps, 1)


def of_one_row(columns: int, warps: int) -> Tiling:
    """Each thread loads 16 bytes at once, and four threads share a line."""
    return Tiling(1, columns, 64 * warps, warps, unrolled=True)


def in_place(shape: Shape) -> Tiling:
    """The CPU device reads the operands in place, skips masked rows, and packs the right one for each tile."""
    across = shape.batch * -(-shape.n // 64)
    rows = next((m for m in (256, 128) if across * -(-shape.m // m) >= _CPU_PROGRAMS), 64)
    # A shallow tile spends much of its time on the rows of its result, and longer ones move faster.
    wide = shape.k <= 256 and shape.n % 128 == 0 and rows == 256 and across * -(-shape.m // rows) >= 2 * _CPU_PROGRAMS
    return Tiling(fit(shape.m, rows), 128 if wide else 64, fit(shape.k, 1024))


def default_tiling(shape: Shape, dtype: torch.dtype, target: Target) -> Tiling:
    """The largest tile that still gives most SMs a program."""
    if target.is_cpu:
        return Tiling(fit(shape.m, 128), 64, 64)
    wide = dtype.itemsize > 2
    for m, n in ((64, 64), (32, 32), (16, 16)) if wide else ((128, 128), (64, 128), (64, 64), (32, 32), (32, 16)):
        m, n = fit(shape.m, m), fit(shape.n, n)
        if shape.batch * -(-shape.m // m) * -(-shape.n // n) >= target.sm_count * 3 // 4:
            break
    depth = fit(shape.k, 32 if wide else 64 if m * n > 1024 and dtype.itemsize == 2 else 128)
    return Tiling(m, n, depth, 8 if m * n > 8192 else 4, 3 if wide or m * n > 8192 else 4)


def split(tiling: Tiling, shape: Shape, target: Target) -> Tiling:
    """The tiling with its depth shared among as many programs as fill the SMs, if that is at least four."""
    splits = min(target.sm_count // tiles(tiling, shape), shape.k // _LEAST_SPLIT, _MOST_SPLITS)
    return dataclasses.replace(tiling, splits=1 << splits.bit_length() - 1) if splits >= 4 else tiling


def rows_at_no_cost(tiling: Tiling, shape: Shape, target: Target) -> int:
    """The most rows that give no SM more tiles than the shape's own do."""
    across = shape.batch * -(-shape.n // tiling.n)
    return -(-tiles(tiling, shape) // target.sm_count) * target.sm_count // across * tiling.m


def point_near(rows: Expr, bucket: int, others: list[Expr], env: SizeEnv) -> dict[sympy.Symbol, int]:
    """Sizes near the examples' at which `rows` is about `bucket`."""
    start = {s: max(env.point.get(s, _UNKNOWN_SIZE), 1) for s in symbols_of(rows, *others)}
    point = dict(start)
    for symbol in sorted(symbols_of(rows), key=lambda s: (start[s], str(s)), reverse=True):
        low, high = env.bounds(symbol)
        # Sizes add up as often as they multiply, so the slope is taken, and not the ratio.
        now, doubled = (value_at(rows, point | {symbol: value}) for value in (point[symbol], 2 * point[symbol]))
        if doubled > now:
            wanted = point[symbol] + (bucket - now) * point[symbol] // (doubled - now)
            point[symbol] = min(max(wanted, low or 1, 1), high or max(wanted, 1))
    return point


def buckets(rows: Expr, env: SizeEnv) -> list[int]:
    """Each example gets a range that ends near it. How well tiles fill the SMs can differ much within a wide one."""
    symbols = symbols_of(rows)
    seen = [value_at(rows, point) for point in env.examples or [env.point] if symbols and symbols <= point.keys()]
    own = [-(-count // LARGEST_TILE) * LARGEST_TILE for count in seen[:_MOST_EXAMPLES] if count > FEW_ROWS]
    return sorted({*_BUCKETS, *own})
