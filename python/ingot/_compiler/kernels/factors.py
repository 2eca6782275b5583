"""LU and Cholesky factors and triangular solves of small matrices. Each matrix stays in one program's registers."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ingot._compiler.kernels.signature import Int, Ptr, Tile
from ingot._compiler.kernels.sizes import Size, block_for, cdiv, dense, known

_LARGEST = 64
_COLUMNS = 32


def is_small(a: Tensor) -> bool:
    return a.dtype in (torch.float32, torch.float64) and all(known(size <= _LARGEST) for size in a.shape[-2:])


def _block(size: Size) -> int:
    return next(block for block in (4, 8, 16, 32, _LARGEST) if known(size <= block))


@triton.jit
def _pick(tile: Tile, chosen: Tile, axis: tl.constexpr) -> Tile:
    return tl.sum(tl.where(chosen, tile, 0), axis, keep_dims=True)


@triton.jit(do_not_specialize=["m", "n"])
def lu_factor(matrices: Ptr, pivots: Ptr, info: Ptr, m: Int, n: Int, M: tl.constexpr, N: tl.constexpr) -> None:
    batch = tl.program_id(0).to(tl.int64)
    row, column = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    at, inside = matrices + (batch * m + row) * n + column, (row < m) & (column < n)
    a = tl.load(at, inside, 0)
    steps = tl.minimum(m, n)
    singular = 0
    for k in range(steps):
        sizes = tl.abs(_pick(a, column == k, 1))
        sizes = tl.where((row >= k) & (row < m), tl.where(sizes == sizes, sizes, float("inf")), -1)
        best = tl.min(tl.where(sizes == tl.max(sizes), row, M))
        tl.store(pivots + batch * steps + k, best + 1)
        top = _pick(a, row == best, 0)
        a = tl.where(row == k, top, tl.where(row == best, _pick(a, row == k, 0), a))
        pivot = tl.sum(tl.where(column == k, top, 0))
        singular = tl.where((singular == 0) & (pivot == 0), k + 1, singular)
        factors = _pick(a, column == k, 1) / tl.where(pivot == 0, 1, pivot)
        a = tl.where((row > k) & (column >= k), tl.where(column == k, factors, a - factors * top), a)
    tl.store(at, a, inside)
    tl.store(info + batch, singular)


def lu(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """LAPACK's results: both factors in one matrix, the row swaps counted from 1, and the first pivot that is 0."""
    *batch, m, n = a.shape
    factors = a.clone(memory_format=torch.contiguous_format)
    pivots, info = (a.new_empty(shape, dtype=torch.int32) for shape in ([*batch, torch.sym_min(m, n)], batch))
    lu_factor[(math.prod(batch),)](factors, pivots, info, m, n, M=_block(m), N=_block(n))
    return factors, pivots, info


@triton.jit(do_not_specialize=["steps", "m"])
def apply_swaps(pivots: Ptr, out: Ptr, steps: Int, m: Int, M: tl.constexpr) -> None:
    batch = tl.program_id(0).to(tl.int64)
    row = tl.arange(0, M)
    order = row
    for k in range(steps):
        other = tl.load(pivots + batch * steps + k).to(tl.int32) - 1
        here, there = _pick(order, row == k, 0), _pick(order, row == other, 0)
        order = tl.where(row == k, there, tl.where(row == other, here, order))
    tl.store(out + batch * m + row, order, row < m)


def row_order(pivots: Tensor, rows: Size) -> Tensor:
    """For each row of the factors, the row of the matrix that it came from."""
    *batch, steps = pivots.shape
    out = pivots.new_empty([*batch, rows], dtype=torch.int64)
    apply_swaps[(math.prod(batch),)](dense(pivots), out, steps, rows, M=_block(rows))
    return out


@triton.jit(do_not_specialize=["n"])
def cholesky_factor(matrices: Ptr, info: Ptr, n: Int, N: tl.constexpr) -> None:
    batch = tl.program_id(0).to(tl.int64)
    row, column = tl.arange(0, N)[:, None], tl.arange(0, N)[None, :]
    at, inside = matrices + (batch * n + row) * n + column, (row < n) & (column < n)
    a = tl.load(at, inside & (row >= column), 0)
    failed = 0
    for k in range(n):
        factors = _pick(a, column == k, 1)
        pivot = tl.sum(tl.where(row == k, factors, 0))
        failed = tl.where((failed != 0) | (pivot > 0), failed, k + 1)
        factors = factors / tl.sqrt(pivot)
        a = tl.where((row >= column) & (column >= k), tl.where(column == k, factors, a - factors * factors.T), a)
    tl.store(at, a, inside)
    tl.store(info + batch, failed)


def cholesky(a: Tensor) -> tuple[Tensor, Tensor]:
    """The lower factor, from the lower triangle alone, and the order of the first minor that is not positive."""
    *batch, _, n = a.shape
    factor, info = a.clone(memory_format=torch.contiguous_format), a.new_empty(batch, dtype=torch.int32)
    cholesky_factor[(math.prod(batch),)](factor, info, n, N=_block(n))
    return factor, info


@triton.jit(do_not_specialize=["n", "width"])
def substitute(
    matrices: Ptr, sides: Ptr, n: Int, width: Int,
    UPPER: tl.constexpr, UNIT: tl.constexpr, N: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(width, COLUMNS)
    batch = (tl.program_id(0) // blocks).to(tl.int64)
    row, column = tl.arange(0, N)[:, None], tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, inside = sides + (batch * n + row) * width + column, (row < n) & (column < width)
    b = tl.load(at, inside, 0)
    for step in range(n):
        k = n - 1 - step if UPPER else step
        solved = _pick(b, row == k, 0)
        if not UNIT:
            solved = solved / tl.load(matrices + (batch * n + k) * n + k)
        waiting = (row < k) if UPPER else (row > k) & (row < n)
        factors = tl.load(matrices + (batch * n + row) * n + k, waiting, 0)
        b = tl.where(row == k, solved, tl.where(waiting, b - factors * solved, b))
    tl.store(at, b, inside)


def solve_triangle(a: Tensor, b: Tensor, *, upper: bool, unit: bool = False) -> Tensor:
    """The x of `a @ x == b`, from one triangle of `a`. With `unit`, its diagonal counts as ones."""
    batch, (n, width) = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), b.shape[-2:]
    x = b.expand([*batch, n, width]).clone(memory_format=torch.contiguous_format)
    columns = block_for(width, 1, _COLUMNS)
    substitute[(math.prod(batch) * cdiv(width, columns),)](
        dense(a.expand([*batch, n, n])), x, n, width, UPPER=upper, UNIT=unit, N=_block(a.shape[-1]), COLUMNS=columns
    )
    return x
