"""The matmul's loop for one row, without the tensor cores. A tile is then a few long lines of the right operand."""

import triton
import triton.language as tl

from ingot._compiler.kernels.signature import Int, Tile
from ingot._compiler.templates.unpacking import unpacked


@triton.jit
def _fours(x: Tile) -> tuple[Tile, Tile, Tile, Tile]:
    even, odd = x.reshape(x.shape[0], x.shape[1], x.shape[2] // 4, 2, 2).split()
    return even.split() + odd.split()


@triton.jit
def _summed(a: Tile, b: Tile, terms: Tile, FUSED: tl.constexpr, PTX: tl.constexpr) -> Tile:
    """`terms`, if any, plus their products. If FUSED, a term is for four depths, and takes no separate additions."""
    b = unpacked(b, a.dtype, PTX)
    if FUSED:
        left, right = _fours(tl.broadcast_to(a, b.shape)), _fours(b)
        total = left[0] * right[0] if terms is None else tl.fma(left[0], right[0], terms)
        for index in tl.static_range(1, 4):
            total = tl.fma(left[index], right[index], total)
    else:
        total = a * b if terms is None else terms + a * b
    return total


@triton.jit
def by_lines(
    LEFT: tl.constexpr, RIGHT: tl.constexpr, OTHER: tl.constexpr, parameters: Tile, matrix: Int, row: Tile,
    column: Tile, m: Int, present: Tile, k: Int, SUM: tl.constexpr, WHOLE_DEPTH: tl.constexpr, FIELDS: tl.constexpr,
    PTX: tl.constexpr, DISTANCE: tl.constexpr, DEPTH: tl.constexpr,
) -> tuple[Tile, Tile]:  # fmt: skip
    row, column, present = row[:, :, None], column[:, :, None], present[:, :, None]
    total = tl.zeros((row.shape[0], column.shape[1]), SUM)
    second = total
    FUSED: tl.constexpr = WHOLE_DEPTH and tl.float32 == SUM
    # So weak a promise keeps loads to 8 bytes or 4 words, and a thread then has the same depths of each operand.
    RUN: tl.constexpr = 8 if FIELDS == 1 else 4
    for start in range(0, k, DEPTH):
        depth = start + tl.multiple_of(tl.arange(0, DEPTH)[None, None, :], [1, 1, RUN]).to(matrix.dtype)
        inside = tl.full(depth.shape, True, tl.int1) if WHOLE_DEPTH else depth < k
        terms, others = None, None
        for field in tl.static_range(FIELDS):
            tap = tl.full([], field, matrix.dtype)
            b = RIGHT(matrix, tap, depth, column, inside, present, parameters)
            if OTHER is not None:
                c = OTHER(matrix, tap, depth, column + DISTANCE, inside, present, parameters)
            a = LEFT(matrix, tap, row, depth, row < m, inside, parameters).to(SUM)
            terms = _summed(a, b, terms, FUSED, PTX)
            if OTHER is not None:
                others = _summed(a, c, others, FUSED, PTX)
        if OTHER is None:
            total += tl.sum(terms, 2)
        else:
            sums = tl.sum(tl.join(terms, others), 2).split()
            total, second = total + sums[0], second + sums[1]
    return total, second
