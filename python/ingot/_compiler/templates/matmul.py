"""The matmul, and the convolution, which is a sum of matmuls over its taps.

Generated functions load the operands, and finish and store the result. A thread may have a second sum: with another
right operand, OTHER, or of the column DISTANCE further on. A tile then has COLUMNS of each.
"""

import triton
import triton.language as tl

from ingot._compiler.kernels.signature import Int, Ptr, Tile
from ingot._compiler.templates.lines import by_lines
from ingot._compiler.templates.unpacking import unpacked


@triton.jit
def corner_of(tile: Int, m: Int, n: Int, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[Int, Int]:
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
def _dot(a: Tile, b: Tile, total: Tile, PRECISION: tl.constexpr, PTX: tl.constexpr = False) -> Tile:
    """The tensor cores sum 8-bit floats in fewer bits, so an exact matmul takes each block's sum out of them."""
    if a.dtype.primitive_bitwidth > 8:
        b = unpacked(b, a.dtype, PTX)
    if PRECISION == "ieee" and a.dtype.is_fp8():
        total = tl.dot(a, b, total, max_num_imprecise_acc=a.shape[1])
    else:
        total = tl.dot(a, b, total, input_precision=PRECISION, out_dtype=total.dtype)
    return total


@triton.jit
def _by_loaders(
    LEFT: tl.constexpr, RIGHT: tl.constexpr, OTHER: tl.constexpr, parameters: Tile, matrix: Int, row: Tile,
    column: Tile, m: Int, present: Tile, k: Int, low: Int, high: Int, SUM: tl.constexpr, PRECISION: tl.constexpr,
    TAPPED: tl.constexpr, WHOLE_DEPTH: tl.constexpr, FIELDS: tl.constexpr, PTX: tl.constexpr, DISTANCE: tl.constexpr,
    DEPTH: tl.constexpr, SHARES: tl.constexpr,
) -> tuple[Tile, Tile]:  # fmt: skip
    """With SHARES above 1, each warp sums its own share of each block of depth, which shortens a small tile's loop."""
    lane = tl.arange(0, DEPTH // SHARES).to(matrix.dtype)
    if SHARES == 1:
        across, down = lane[None, :], lane[:, None]
        total = tl.zeros((row.shape[0], column.shape[1]), SUM)
    else:
        share = tl.arange(0, SHARES)[:, None, None] * (DEPTH // SHARES)
        across, down = share + lane[None, None, :], share + lane[None, :, None]
        total = tl.zeros((SHARES, row.shape[0], column.shape[1]), SUM)
    blocks, second = tl.cdiv(k, DEPTH), total
    for step in range(low, high):
        start = tl.cast(step % blocks if TAPPED else step, matrix.dtype) * DEPTH
        if WHOLE_DEPTH:
            in_left, in_right = tl.full(across.shape, True, tl.int1), tl.full(down.shape, True, tl.int1)
        else:
            in_left, in_right = start + across < k, start + down < k
        for field in tl.static_range(FIELDS):
            tap = (step // blocks).to(matrix.dtype) if TAPPED else tl.full([], field, matrix.dtype)
            # The weights are first, since they may load while the kernel before this one still runs.
            b = RIGHT(matrix, tap, start + down, column, in_right, present, parameters)
            if OTHER is not None:
                c = OTHER(matrix, tap, start + down, column + DISTANCE, in_right, present, parameters)
            a = LEFT(matrix, tap, row, start + across, row < m, in_left, parameters)
            total = _dot(a, b, total, PRECISION, PTX)
            if OTHER is not None:
                second = _dot(a, c, second, PRECISION, PTX)
    if SHARES > 1 and OTHER is not None:
        # Side by side, both cross between the warps at once.
        both = tl.join(total, second).permute(1, 3, 2, 0).reshape(2 * row.shape[0], column.shape[1], SHARES)
        total, second = _sum_of_shares(both).reshape(row.shape[0], 2, column.shape[1]).permute(0, 2, 1).split()
    elif SHARES > 1:
        total = _sum_of_shares(total.permute(1, 2, 0))
    return total, second


@triton.jit
def _by_descriptors(
    a: Ptr, b: Ptr, c: Ptr, top: Int, first: Int, low: Int, high: Int, SUM: tl.constexpr, PRECISION: tl.constexpr,
    TURN_A: tl.constexpr, TURN_B: tl.constexpr, DISTANCE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple[Tile, Tile]:  # fmt: skip
    total = tl.zeros((ROWS, COLUMNS), SUM)
    second = total
    for step in range(low, high):
        start = step * DEPTH
        x = a.load([start, top]).T if TURN_A else a.load([top, start])
        y = b.load([first, start]).T if TURN_B else b.load([start, first])
        if c is not None:
            z = c.load([first + DISTANCE, start]).T if TURN_B else c.load([start, first + DISTANCE])
        total = _dot(x, y, total, PRECISION)
        if c is not None:
            second = _dot(x, z, second, PRECISION)
    if tl.float32 == SUM:
        # Where a conversion is a sum's first use, ptxas may run the tensor cores' instructions one at a time.
        total, second = total + 0.0, second + 0.0
    return total, second


@triton.jit
def _tile(
    LEFT: tl.constexpr, RIGHT: tl.constexpr, OTHER: tl.constexpr, PRELOAD: tl.constexpr, FINISH: tl.constexpr,
    parameters: Tile, matrix: Int, tile: Int, skipped: Int, a: Ptr, b: Ptr, c: Ptr, out: Ptr, parts: Ptr,
    m: Int, n: Int, k: Int, low: Int, high: Int, SUM: tl.constexpr, PRECISION: tl.constexpr, TAPPED: tl.constexpr,
    WHOLE_DEPTH: tl.constexpr, WHOLE_WIDTH: tl.constexpr, TURN_A: tl.constexpr, TURN_B: tl.constexpr,
    DISTANCE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SHARES: tl.constexpr,
    HALVES: tl.constexpr, FIELDS: tl.constexpr, PTX: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """It sums the blocks of depth from `low` up to `high`."""
    top, first = corner_of(tile, m - skipped, n, ROWS, COLUMNS)
    top += skipped
    row, column = top + tl.arange(0, ROWS)[:, None], first + tl.arange(0, COLUMNS)[None, :]
    if EARLY and parts is None:
        loaded = PRELOAD(matrix, row, column, row < m, column < n, parameters)
    # A tile that holds both columns of its pairs is one of twice the width.
    WIDTH: tl.constexpr = 2 * COLUMNS if DISTANCE != 0 and OTHER is None else COLUMNS
    lowest, end = (first, n) if DISTANCE == 0 else (first + first // DISTANCE * DISTANCE, 2 * n)
    line = lowest + tl.arange(0, WIDTH)[None, :]
    # A mask would cost each unpacked weight two instructions.
    present = tl.full(line.shape, True, tl.int1) if WHOLE_WIDTH else line < end
    if ROWS == 1:
        total, second = by_lines(
            LEFT, RIGHT, OTHER, parameters, matrix, row, line, m, present, k,
            SUM, WHOLE_DEPTH, FIELDS, PTX, DISTANCE, DEPTH,
        )  # fmt: skip
    elif a is None:
        total, second = _by_loaders(
            LEFT, RIGHT, OTHER, parameters, matrix, row, line, m, present, k, low, high,
            SUM, PRECISION, TAPPED, WHOLE_DEPTH, FIELDS, PTX, DISTANCE, DEPTH, SHARES,
        )  # fmt: skip
    else:
        total, second = _by_descriptors(
            a, b, c, top, lowest, low, high, SUM, PRECISION, TURN_A, TURN_B, DISTANCE, ROWS, WIDTH, DEPTH
        )
    if WIDTH != COLUMNS:
        total, second = (
            total.reshape(ROWS, COLUMNS // DISTANCE, 2, DISTANCE).permute(0, 1, 3, 2).reshape(ROWS, COLUMNS, 2).split()
        )
    if parts is not None:
        tl.store(parts + (row * n + column), total, (row < m) & (column < n))
    else:
        halves = total.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split() if HALVES else (total,)
        for half in tl.static_range(len(halves)):
            edge = first + half * (COLUMNS // 2)
            column = edge + tl.arange(0, COLUMNS // len(halves))[None, :]
            if not EARLY:
                loaded = PRELOAD(matrix, row, column, row < m, column < n, parameters)
            result = FINISH(
                halves[half], second, loaded, edge, matrix, row, column, row < m, column < n, parameters, out is None
            )
            if out is not None:
                out.store([top, edge], tl.broadcast_to(result, halves[half].shape))


@triton.jit
def matmul(
    LEFT: tl.constexpr, RIGHT: tl.constexpr, OTHER: tl.constexpr, PRELOAD: tl.constexpr, FINISH: tl.constexpr,
    parameters: Tile, a: Ptr, b: Ptr, c: Ptr, out: Ptr, parts: Ptr, m: Int, n: Int, k: Int, taps: Int,
    INDEX: tl.constexpr, SUM: tl.constexpr, PRECISION: tl.constexpr, BATCHED: tl.constexpr, TAPPED: tl.constexpr,
    WHOLE_DEPTH: tl.constexpr, WHOLE_WIDTH: tl.constexpr, TURN_A: tl.constexpr, TURN_B: tl.constexpr,
    DISTANCE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SHARES: tl.constexpr,
    HALVES: tl.constexpr, FIELDS: tl.constexpr, PTX: tl.constexpr, PROGRAMS: tl.constexpr, SPLITS: tl.constexpr,
    EARLY: tl.constexpr, before: Int = 0, skipped: Int = 0,
) -> None:  # fmt: skip
    """Tensor descriptors `a`, `b` and `c`, if given, replace the loaders. TURN says that one has the transpose.

    A matmul has FIELDS in place of taps: equal parts of its depth whose weights lie in the same words. Each turn of the
    loop takes a block of every one, so Triton loads those words once.
    With PROGRAMS, so many take the tiles of one matrix in turn, and each loads for its next while it finishes the last.
    With SPLITS above 1, so many share each tile's depth, and leave their sums in `parts` for `after_splits`.
    EARLY loads for the epilogue ahead of the loop.
    The programs `before` these belong to another matmul, and the rows that are `skipped` to another launch.
    """
    program, tiles = (tl.program_id(0) - before).to(INDEX), tl.cdiv(m - skipped, ROWS) * tl.cdiv(n, COLUMNS)
    low, high = 0, taps * tl.cdiv(k, DEPTH)
    if SPLITS > 1:
        split, program, each = program % SPLITS, program // SPLITS, tl.cdiv(high, SPLITS)
        low, high = split * each, tl.minimum(split * each + each, high)
        parts += (program // tiles * SPLITS + split) * m * n
    matrix = program // tiles
    if PROGRAMS == 0:
        _tile(
            LEFT, RIGHT, OTHER, PRELOAD, FINISH, parameters, matrix, program % tiles if BATCHED else program,
            skipped, a, b, c, out, parts, m, n, k, low, high, SUM, PRECISION, TAPPED, WHOLE_DEPTH, WHOLE_WIDTH,
            TURN_A, TURN_B, DISTANCE, ROWS, COLUMNS, DEPTH, SHARES, HALVES, FIELDS, PTX, EARLY,
        )  # fmt: skip
    else:
        for tile in tl.range(program, tiles, PROGRAMS, flatten=True):
            _tile(
                LEFT, RIGHT, OTHER, PRELOAD, FINISH, parameters, matrix, tile, skipped, a, b, c, out, parts, m, n, k,
                low, high, SUM, PRECISION, TAPPED, WHOLE_DEPTH, WHOLE_WIDTH, TURN_A, TURN_B, DISTANCE, ROWS, COLUMNS,
                DEPTH, SHARES, HALVES, FIELDS, PTX, EARLY,
            )  # fmt: skip
