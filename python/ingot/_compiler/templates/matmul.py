"""The matmul, and the convolution, which is a sum of matmuls over its taps.

Generated functions load the operands, and finish and store the result.
"""

import triton
import triton.language as tl

from ingot._compiler.kernels.signature import Int, Ptr, Tile

# Such a tile has the registers to load for its epilogue before its loop, and would otherwise end by waiting for that.
_SMALL_TILE = tl.constexpr(4096)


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
def _sum_of_shares(x: Tile) -> Tile:
    """Along the last axis. This brings an element's shares into one thread at once, where `tl.sum` takes many steps."""
    for _ in tl.static_range(3):
        if x.shape[2] > 1:
            even, odd = x.reshape(x.shape[0], x.shape[1], x.shape[2] // 2, 2).split()
            x = even + odd
    return tl.sum(x, 2)


@triton.jit
def _by_loaders(
    LEFT: tl.constexpr, RIGHT: tl.constexpr, parameters: Tile, matrix: Int, row: Tile, column: Tile,
    m: Int, n: Int, k: Int, taps: Int, SUM: tl.constexpr, PRECISION: tl.constexpr, TAPPED: tl.constexpr,
    WHOLE_DEPTH: tl.constexpr, DEPTH: tl.constexpr, SHARES: tl.constexpr,
) -> Tile:  # fmt: skip
    """With SHARES above 1, each warp sums its own share of each block of depth, which shortens a small tile's loop."""
    lane = tl.arange(0, DEPTH // SHARES).to(matrix.dtype)
    if SHARES == 1:
        across, down = lane[None, :], lane[:, None]
        total = tl.zeros((row.shape[0], column.shape[1]), SUM)
    else:
        share = tl.arange(0, SHARES)[:, None, None] * (DEPTH // SHARES)
        across, down = share + lane[None, None, :], share + lane[None, :, None]
        total = tl.zeros((SHARES, row.shape[0], column.shape[1]), SUM)
    blocks = tl.cdiv(k, DEPTH)
    for step in range(taps * blocks):
        tap = (step // blocks).to(matrix.dtype)
        start = tl.cast(step % blocks if TAPPED else step, matrix.dtype) * DEPTH
        if WHOLE_DEPTH:
            in_left, in_right = tl.full(across.shape, True, tl.int1), tl.full(down.shape, True, tl.int1)
        else:
            in_left, in_right = start + across < k, start + down < k
        # The weight is first, since it may load while the kernel before this one still runs.
        b = RIGHT(matrix, tap, start + down, column, in_right, column < n, parameters)
        a = LEFT(matrix, tap, row, start + across, row < m, in_left, parameters)
        total = tl.dot(a, b, total, input_precision=PRECISION, out_dtype=SUM)
    return total if SHARES == 1 else _sum_of_shares(total.permute(1, 2, 0))


@triton.jit
def _by_lines(
    LEFT: tl.constexpr, RIGHT: tl.constexpr, parameters: Tile, matrix: Int, row: Tile, column: Tile,
    m: Int, n: Int, k: Int, SUM: tl.constexpr, WHOLE_DEPTH: tl.constexpr, DEPTH: tl.constexpr,
) -> Tile:  # fmt: skip
    """Without tensor cores, for fewer rows than they take. A tile can then be a few long lines of the right operand."""
    row, column = row[:, :, None], column[:, :, None]
    total = tl.zeros((row.shape[0], column.shape[1]), SUM)
    for start in range(0, k, DEPTH):
        depth = start + tl.arange(0, DEPTH)[None, None, :].to(matrix.dtype)
        inside = tl.full(depth.shape, True, tl.int1) if WHOLE_DEPTH else depth < k
        b = RIGHT(matrix, 0, depth, column, inside, column < n, parameters)
        a = LEFT(matrix, 0, row, depth, row < m, inside, parameters)
        total += tl.sum(a.to(SUM) * b.to(SUM), 2)
    return total


@triton.jit
def _tile(
    LEFT: tl.constexpr, RIGHT: tl.constexpr, PRELOAD: tl.constexpr, FINISH: tl.constexpr, parameters: Tile,
    matrix: Int, tile: Int, a: Ptr, b: Ptr, out: Ptr, m: Int, n: Int, k: Int, taps: Int,
    SUM: tl.constexpr, PRECISION: tl.constexpr, TAPPED: tl.constexpr, WHOLE_DEPTH: tl.constexpr,
    TURN_A: tl.constexpr, TURN_B: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SHARES: tl.constexpr, HALVES: tl.constexpr,
) -> None:  # fmt: skip
    top, first = _corner(tile, m, n, ROWS, COLUMNS)
    row, column = top + tl.arange(0, ROWS)[:, None], first + tl.arange(0, COLUMNS)[None, :]
    if ROWS * COLUMNS <= _SMALL_TILE:
        loaded = PRELOAD(matrix, row, column, row < m, column < n, parameters)
    if ROWS < 16:
        total = _by_lines(LEFT, RIGHT, parameters, matrix, row, column, m, n, k, SUM, WHOLE_DEPTH, DEPTH)
    elif a is None:
        total = _by_loaders(
            LEFT, RIGHT, parameters, matrix, row, column, m, n, k, taps,
            SUM, PRECISION, TAPPED, WHOLE_DEPTH, DEPTH, SHARES,
        )  # fmt: skip
    else:
        total = tl.zeros((ROWS, COLUMNS), SUM)
        for start in range(0, k, DEPTH):
            x = a.load([start, top]).T if TURN_A else a.load([top, start])
            y = b.load([first, start]).T if TURN_B else b.load([start, first])
            total = tl.dot(x, y, total)
    parts = total.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split() if HALVES else (total,)
    for part in tl.static_range(len(parts)):
        edge = first + part * (COLUMNS // 2)
        column = edge + tl.arange(0, COLUMNS // len(parts))[None, :]
        if ROWS * COLUMNS > _SMALL_TILE:
            loaded = PRELOAD(matrix, row, column, row < m, column < n, parameters)
        result = FINISH(parts[part], loaded, matrix, row, column, row < m, column < n, parameters, out is None)
        if out is not None:
            out.store([top, edge], tl.broadcast_to(result, parts[part].shape))


@triton.jit
def matmul(
    LEFT: tl.constexpr, RIGHT: tl.constexpr, PRELOAD: tl.constexpr, FINISH: tl.constexpr, parameters: Tile,
    a: Ptr, b: Ptr, out: Ptr, m: Int, n: Int, k: Int, taps: Int,
    INDEX: tl.constexpr, SUM: tl.constexpr, PRECISION: tl.constexpr, BATCHED: tl.constexpr, TAPPED: tl.constexpr,
    WHOLE_DEPTH: tl.constexpr, TURN_A: tl.constexpr, TURN_B: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SHARES: tl.constexpr, HALVES: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:  # fmt: skip
    """Tensor descriptors `a` and `b`, if given, take the place of the loaders. TURN says that one has the transpose.

    With PROGRAMS, so many take the tiles of one matrix in turn, and each loads for its next while it finishes the last.
    """
    program, tiles = tl.program_id(0).to(INDEX), tl.cdiv(m, ROWS) * tl.cdiv(n, COLUMNS)
    matrix = program // tiles
    if PROGRAMS == 0:
        _tile(
            LEFT, RIGHT, PRELOAD, FINISH, parameters, matrix, program % tiles if BATCHED else program, a, b, out,
            m, n, k, taps, SUM, PRECISION, TAPPED, WHOLE_DEPTH, TURN_A, TURN_B, ROWS, COLUMNS, DEPTH, SHARES, HALVES,
        )  # fmt: skip
    else:
        for tile in tl.range(program, tiles, PROGRAMS, flatten=True):
            _tile(
                LEFT, RIGHT, PRELOAD, FINISH, parameters, matrix, tile, a, b, out,
                m, n, k, taps, SUM, PRECISION, TAPPED, WHOLE_DEPTH, TURN_A, TURN_B,
                ROWS, COLUMNS, DEPTH, SHARES, HALVES,
            )  # fmt: skip


@triton.jit
def after_library(
    REST: tl.constexpr, parameters: Tile, m: Int, n: Int,
    INDEX: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The part of the epilogue that a vendor library has left undone."""
    program, down, across = tl.program_id(0).to(INDEX), tl.cdiv(m, ROWS), tl.cdiv(n, COLUMNS)
    row = program // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    column = program % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    REST(program // across // down, row, column, row < m, column < n, parameters)
