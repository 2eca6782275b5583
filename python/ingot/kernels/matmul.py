"""The matrix product: any strides, a batch, and an epilogue of scaling, addition and activation."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ingot.kernels.signature import Int, Ptr, Tile


@triton.jit
def _activate(x: Tile, ACTIVATION: tl.constexpr) -> Tile:
    if ACTIVATION == "relu":
        x = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    elif ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "tanh":
        x = libdevice.tanh(x)
    return x


@triton.jit
def matmul(
    a: Ptr, b: Ptr, out: Ptr, c: Ptr, m: Int, n: Int, k: Int,
    a_batch: Int, a_row: Int, a_column: Int, b_batch: Int, b_row: Int, b_column: Int,
    out_batch: Int, out_row: Int, out_column: Int, c_batch: Int, c_row: Int, c_column: Int,
    ALPHA: tl.constexpr, BETA: tl.constexpr, ACTIVATION: tl.constexpr, PRECISION: tl.constexpr,
    WHOLE_K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    # Programs sweep bands of 8 row blocks, so that those running together share operands in the L2 cache.
    down, across = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    matrix = (tl.program_id(0) // (down * across)).to(tl.int64)
    tile = tl.program_id(0) % (down * across)
    band = tile // (8 * across) * 8
    height = tl.minimum(down - band, 8)
    rows = (band + tile % (8 * across) % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tile % (8 * across) // height * BLOCK_N + tl.arange(0, BLOCK_N)
    in_rows, in_columns = rows[:, None] < m, columns[None, :] < n
    rows, columns = rows[:, None].to(tl.int64), columns[None, :].to(tl.int64)
    depth = tl.arange(0, BLOCK_K)

    left = a + matrix * a_batch + rows * a_row + depth[None, :].to(tl.int64) * a_column
    right = b + matrix * b_batch + depth[:, None].to(tl.int64) * b_row + columns * b_column
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float64 if a.dtype.element_ty == tl.float64 else tl.float32)
    for start in range(0, k, BLOCK_K):
        if WHOLE_K:
            x = tl.load(left, mask=in_rows, other=0.0)
            y = tl.load(right, mask=in_columns, other=0.0)
        else:
            x = tl.load(left, mask=in_rows & (depth[None, :] < k - start), other=0.0)
            y = tl.load(right, mask=in_columns & (depth[:, None] < k - start), other=0.0)
        total = tl.dot(x, y, total, input_precision=PRECISION, out_dtype=total.dtype)
        left += tl.full((), BLOCK_K, tl.int64) * a_column
        right += tl.full((), BLOCK_K, tl.int64) * b_row

    if ALPHA != 1.0:
        total *= tl.full((), ALPHA, total.dtype)
    if c is not None:
        added = tl.load(c + matrix * c_batch + rows * c_row + columns * c_column, mask=in_rows & in_columns)
        total += tl.full((), BETA, total.dtype) * added.to(total.dtype)
    result = _activate(total, ACTIVATION).to(out.dtype.element_ty)
    tl.store(out + matrix * out_batch + rows * out_row + columns * out_column, result, mask=in_rows & in_columns)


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
    tl.store(out, _activate(x.to(tl.float64 if x.dtype == tl.float64 else tl.float32), ACTIVATION), mask=columns < n)
