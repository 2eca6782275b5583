"""The matrix product. Generated functions load its operands, and finish and store its result."""

import triton
import triton.language as tl

from ingot.kernels.signature import Int, Tile


@triton.jit
def _corner(tile: Int, m: Int, n: Int, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[Int, Int]:
    """Tiles sweep bands of 8 row blocks, so that those running together share operands in the L2 cache."""
    down, across = tl.cdiv(m, ROWS), tl.cdiv(n, COLUMNS)
    # A short kernel feels every division, and a single band needs only one.
    if ROWS <= 64 and down <= 8:
        row, column = tile % down, tile // down
    else:
        band = tile // (8 * across) * 8
        height = tl.minimum(down - band, 8)
        row, column = band + tile % (8 * across) % height, tile % (8 * across) // height
    return row * ROWS, column * COLUMNS


@triton.jit
def matmul(
    LEFT: tl.constexpr, RIGHT: tl.constexpr, FINISH: tl.constexpr, parameters: Tile, m: Int, n: Int, k: Int,
    INDEX: tl.constexpr, SUM: tl.constexpr, PRECISION: tl.constexpr, WHOLE_DEPTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(m, ROWS) * tl.cdiv(n, COLUMNS)
    matrix = (tl.program_id(0) // tiles).to(INDEX)
    top, first = _corner(tl.program_id(0).to(INDEX) % tiles, m, n, ROWS, COLUMNS)
    row, column = top + tl.arange(0, ROWS)[:, None], first + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), SUM)
    for start in range(0, k, DEPTH):
        depth = start + tl.arange(0, DEPTH).to(INDEX)
        inside = tl.full([DEPTH], True, tl.int1) if WHOLE_DEPTH else depth < k
        a = tl.broadcast_to(LEFT(matrix, row, depth[None, :], row < m, inside[None, :], parameters), ROWS, DEPTH)
        b = RIGHT(matrix, depth[:, None], column, inside[:, None], column < n, parameters)
        total = tl.dot(a, tl.broadcast_to(b, DEPTH, COLUMNS), total, input_precision=PRECISION, out_dtype=SUM)
    FINISH(total, matrix, row, column, row < m, column < n, parameters)
