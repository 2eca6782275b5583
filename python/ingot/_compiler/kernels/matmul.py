"""The matrix product: any strides, a batch, and an epilogue of scaling, addition and activation."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ingot._compiler.kernels.signature import Int, Ptr, Tile

# Such a tile has the registers to load what it adds before its loop, and would otherwise end by waiting for that.
_SMALL_TILE = tl.constexpr(4096)


@triton.jit
def _quick_gelu(x: Tile) -> Tile:
    """Within 6e-6 of the exact one, relatively, wherever |x| < 5.5, in a third of the instructions that erf takes.

    The polynomial is a minimax fit to the logarithm of the normal distribution's tail. It falls for ever, as that does.
    """
    a = tl.abs(x)
    high = ((-1.7351435e-06 * a + 5.9744522e-05) * a - 0.00091687095) * a + 0.0084572789
    tail = tl.exp2((((high * a - 0.053861055) * a - 0.45856191) * a - 1.1512099) * a - 1.0)
    return x * tl.where(x > 0, 1.0 - tail, tail)


@triton.jit
def _activate(x: Tile, ACTIVATION: tl.constexpr, RESULT: tl.constexpr) -> Tile:
    if ACTIVATION == "relu":
        x = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif ACTIVATION == "gelu" and RESULT.primitive_bitwidth == 16:
        x = _quick_gelu(x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    elif ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "tanh":
        x = libdevice.tanh(x)
    return x.to(RESULT)


@triton.jit
def _corner(tile: Int, m: Int, n: Int, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tuple[Int, Int]:
    """Tiles sweep bands of 8 row blocks, so that those running together share operands in the L2 cache."""
    down, across = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    # A short kernel feels every division, and a single band needs only one.
    if BLOCK_M <= 64 and down <= 8:
        row, column = tile % down, tile // down
    else:
        band = tile // (8 * across) * 8
        height = tl.minimum(down - band, 8)
        row, column = band + tile % (8 * across) % height, tile % (8 * across) // height
    return row * BLOCK_M, column * BLOCK_N


@triton.jit
def matmul(
    a: Ptr, b: Ptr, out: Ptr, c: Ptr, m: Int, n: Int, k: Int,
    a_batch: Int, a_row: Int, a_column: Int, b_batch: Int, b_row: Int, b_column: Int,
    out_batch: Int, out_row: Int, out_column: Int, c_batch: Int, c_row: Int, c_column: Int,
    ALPHA: tl.constexpr, BETA: tl.constexpr, ACTIVATION: tl.constexpr, PRECISION: tl.constexpr,
    WHOLE_K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SHARES: tl.constexpr,
) -> None:  # fmt: skip
    """With SHARES above 1, each warp sums its own share of each block along k, which shortens a small tile's loop."""
    tiles = tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N)
    matrix = (tl.program_id(0) // tiles).to(tl.int64)
    top, first = _corner(tl.program_id(0) % tiles, m, n, BLOCK_M, BLOCK_N)
    rows, columns = top + tl.arange(0, BLOCK_M)[:, None], first + tl.arange(0, BLOCK_N)[None, :]
    in_rows, in_columns = rows < m, columns < n
    rows, columns = rows.to(tl.int64), columns.to(tl.int64)

    SUM: tl.constexpr = tl.float64 if a.dtype.element_ty == tl.float64 else tl.float32
    depth = tl.arange(0, BLOCK_K // SHARES)
    if SHARES == 1:
        along_a, along_b, total = depth[None, :], depth[:, None], tl.zeros((BLOCK_M, BLOCK_N), SUM)
    else:
        share = tl.arange(0, SHARES)[:, None, None] * (BLOCK_K // SHARES)
        along_a, along_b = share + depth[None, None, :], share + depth[None, :, None]
        total = tl.zeros((SHARES, BLOCK_M, BLOCK_N), SUM)
    left = a + matrix * a_batch + rows * a_row + along_a.to(tl.int64) * a_column
    right = b + matrix * b_batch + along_b.to(tl.int64) * b_row + columns * b_column
    EARLY: tl.constexpr = BLOCK_M * BLOCK_N <= _SMALL_TILE
    if c is not None:
        c += matrix * c_batch + rows * c_row + columns * c_column
        if EARLY:
            added = tl.load(c, in_rows & in_columns)
    for start in range(0, k, BLOCK_K):
        if WHOLE_K:
            x = tl.load(left, mask=in_rows, other=0.0)
            y = tl.load(right, mask=in_columns, other=0.0)
        else:
            x = tl.load(left, mask=in_rows & (along_a < k - start), other=0.0)
            y = tl.load(right, mask=in_columns & (along_b < k - start), other=0.0)
        total = tl.dot(x, y, total, input_precision=PRECISION, out_dtype=SUM)
        left += tl.full((), BLOCK_K, tl.int64) * a_column
        right += tl.full((), BLOCK_K, tl.int64) * b_row

    result = total if SHARES == 1 else tl.sum(total, 0)
    if ALPHA != 1.0:
        result *= tl.full((), ALPHA, SUM)
    if c is not None:
        result += tl.full((), BETA, SUM) * (added if EARLY else tl.load(c, in_rows & in_columns)).to(SUM)
    out += matrix * out_batch + rows * out_row + columns * out_column
    tl.store(out, _activate(result, ACTIVATION, out.dtype.element_ty), mask=in_rows & in_columns)


@triton.jit
def _added(c: Ptr, top: Int, first: Int, m: Int, n: Int, c_row: Int, c_column: Int, like: Tile) -> Tile:
    rows, columns = top + tl.arange(0, like.shape[0])[:, None], first + tl.arange(0, like.shape[1])[None, :]
    c += columns.to(tl.int64) * c_column
    return (
        tl.load(c, columns < n) if c_row is None else tl.load(c + rows.to(tl.int64) * c_row, (rows < m) & (columns < n))
    )


@triton.jit
def _tile(
    tile: Int, a: Ptr, b: Ptr, out: Ptr, c: Ptr, m: Int, n: Int, k: Int, c_row: Int, c_column: Int,
    ALPHA: tl.constexpr, BETA: tl.constexpr, ACTIVATION: tl.constexpr, TURN_A: tl.constexpr, TURN_B: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    top, first = _corner(tile, m, n, BLOCK_M, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    EARLY: tl.constexpr = BLOCK_M * BLOCK_N <= _SMALL_TILE
    if c is not None and EARLY:
        added = _added(c, top, first, m, n, c_row, c_column, total)
    for start in range(0, k, BLOCK_K):
        x = a.load([start, top]).T if TURN_A else a.load([top, start])
        y = b.load([first, start]).T if TURN_B else b.load([start, first])
        total = tl.dot(x, y, total)
    if ALPHA != 1.0:
        total *= ALPHA
    if c is not None:
        total += BETA * (added if EARLY else _added(c, top, first, m, n, c_row, c_column, total)).to(tl.float32)
    out.store([top, first], _activate(total, ACTIVATION, out.dtype))


@triton.jit
def matmul_tma(
    a: Ptr, b: Ptr, out: Ptr, c: Ptr, m: Int, n: Int, k: Int, c_row: Int, c_column: Int,
    ALPHA: tl.constexpr, BETA: tl.constexpr, ACTIVATION: tl.constexpr, TURN_A: tl.constexpr, TURN_B: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PROGRAMS: tl.constexpr,
) -> None:  # fmt: skip
    """One product of 16-bit floats, given as tensor descriptors. TURN says that one describes the transpose.

    With PROGRAMS, so many take the tiles in turn, and each loads for its next tile while it finishes the last.
    """
    if PROGRAMS == 0:
        _tile(
            tl.program_id(0), a, b, out, c, m, n, k, c_row, c_column,
            ALPHA, BETA, ACTIVATION, TURN_A, TURN_B, BLOCK_M, BLOCK_N, BLOCK_K,
        )  # fmt: skip
    else:
        for tile in tl.range(tl.program_id(0), tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N), PROGRAMS, flatten=True):
            _tile(
                tile, a, b, out, c, m, n, k, c_row, c_column,
                ALPHA, BETA, ACTIVATION, TURN_A, TURN_B, BLOCK_M, BLOCK_N, BLOCK_K,
            )  # fmt: skip


@triton.jit
def activate(
    out: Ptr,
    m: Int,
    n: Int,
    out_batch: Int,
    out_row: Int,
    out_column: Int,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Applies the activation in place, to a product that a library computed without it."""
    across = tl.cdiv(n, BLOCK)
    row = (tl.program_id(0) // across).to(tl.int64)
    columns = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    out += row // m * out_batch + row % m * out_row + columns.to(tl.int64) * out_column
    x = tl.load(out, mask=columns < n)
    wide = x.to(tl.float64 if x.dtype == tl.float64 else tl.float32)
    tl.store(out, _activate(wide, ACTIVATION, x.dtype), mask=columns < n)
