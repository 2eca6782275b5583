"""Kernels that finish a matmul whose sums another launch has left in memory."""

import triton
import triton.language as tl

from ingot._compiler.kernels.signature import Int, Ptr, Tile


@triton.jit
def _corner(m: Int, n: Int, INDEX: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[Int, Int, Int]:
    program, down, across = tl.program_id(0).to(INDEX), tl.cdiv(m, ROWS), tl.cdiv(n, COLUMNS)
    return program // across // down, program // across % down * ROWS, program % across * COLUMNS


@triton.jit
def after_library(
    REST: tl.constexpr, parameters: Tile, m: Int, n: Int,
    INDEX: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The part of the epilogue that a vendor library has left undone."""
    matrix, top, first = _corner(m, n, INDEX, ROWS, COLUMNS)
    row, column = top + tl.arange(0, ROWS)[:, None], first + tl.arange(0, COLUMNS)[None, :]
    REST(matrix, row, column, row < m, column < n, parameters)


@triton.jit
def after_splits(
    PRELOAD: tl.constexpr, FINISH: tl.constexpr, parameters: Tile, parts: Ptr, m: Int, n: Int,
    INDEX: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """It adds the parts in one order, so that every call gives the same bits."""
    matrix, top, first = _corner(m, n, INDEX, ROWS, COLUMNS)
    row, column = top + tl.arange(0, ROWS)[:, None], first + tl.arange(0, COLUMNS)[None, :]
    loaded = PRELOAD(matrix, row, column, row < m, column < n, parameters)
    parts += (matrix * SPLITS * m + row) * n + column
    total = tl.load(parts, (row < m) & (column < n), 0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(parts + split * m * n, (row < m) & (column < n), 0)
    FINISH(total, total, loaded, first, matrix, row, column, row < m, column < n, parameters, True)
