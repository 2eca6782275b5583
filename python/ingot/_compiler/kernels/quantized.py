"""Products of 8-bit matrices."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ingot._compiler.kernels.registry import decomposes
from ingot._compiler.kernels.signature import Int, Ptr
from ingot._compiler.kernels.sizes import block_for, cdiv, dense, known, require

aten = torch.ops.aten
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_GROUP = tl.constexpr(8)


@triton.jit(do_not_specialize=["m"])
def multiply_bytes(
    a: Ptr, b: Ptr, row_scales: Ptr, column_scales: Ptr, bias: Ptr, out: Ptr,
    m: Int, n: Int, k: Int, am: Int, ak: Int, bk: Int, bn: Int, row_step: Int, column_step: Int,
    FAST_SUM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    # Neighbouring programs cover a few rows of blocks, so that they share operands in the cache.
    per_group = _GROUP * tl.cdiv(n, BLOCK_N)
    first = tl.program_id(0) // per_group * _GROUP
    height = tl.minimum(tl.cdiv(m, BLOCK_M) - first, _GROUP)
    row = (first + tl.program_id(0) % per_group % height).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = (tl.program_id(0) % per_group // height).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)

    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.int32 if row_scales is None else tl.float32)
    for start in range(0, k, BLOCK_K):
        term = (start + tl.arange(0, BLOCK_K)).to(tl.int64)
        left = tl.load(a + row[:, None] * am + term[None, :] * ak, (row < m)[:, None] & (term < k)[None, :], 0.0)
        right = tl.load(b + term[:, None] * bk + column[None, :] * bn, (term < k)[:, None] & (column < n)[None, :], 0.0)
        acc = tl.dot(left, right, acc, max_num_imprecise_acc=None if FAST_SUM else BLOCK_K, out_dtype=acc.dtype)
    if row_scales is not None:
        acc *= tl.load(row_scales + row * row_step, row < m, 0.0)[:, None]
        acc *= tl.load(column_scales + column * column_step, column < n, 0.0)[None, :]
    if bias is not None:
        acc += tl.load(bias + column, column < n, 0.0).to(tl.float32)[None, :]
    tl.store(out + row[:, None] * n + column[None, :], acc, (row < m)[:, None] & (column < n)[None, :])


def _multiply(
    a: Tensor, b: Tensor, dtype: torch.dtype, scales: tuple[Tensor, Tensor] | None, bias: Tensor | None, fast: bool
) -> Tensor:
    (m, k), n = a.shape, b.shape[1]
    require(b.shape[0] == k, "matrix product: expected as many rows on the right as columns on the left")
    out = a.new_empty((m, n), dtype=dtype)
    block_m, block_n = block_for(m, 16, 128), block_for(n, 32, 128)
    steps = [int(not known(scale.numel() == 1)) for scale in scales] if scales else [0, 0]
    multiply_bytes[(cdiv(m, block_m) * cdiv(n, block_n),)](
        a, b, *(map(dense, scales) if scales else (None, None)), None if bias is None else dense(bias), out,
        m, n, k, *a.stride(), *b.stride(), *steps, FAST_SUM=fast, BLOCK_M=block_m, BLOCK_N=block_n,
        BLOCK_K=block_for(k, 32, 128), num_warps=8 if block_m == block_n == 128 else 4, num_stages=3,
    )  # fmt: skip
    return out


@decomposes(aten._int_mm.default)
def int_mm(a: Tensor, b: Tensor) -> Tensor:
    require(a.dtype == b.dtype == torch.int8, f"_int_mm: expected int8 matrices, got {a.dtype} and {b.dtype}")
    return _multiply(a, b, torch.int32, None, None, fast=True)


@decomposes(aten._scaled_mm.default)
def scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None = None,
    scale_result: Tensor | None = None, out_dtype: torch.dtype | None = None, use_fast_accum: bool = False,
) -> Any:  # fmt: skip
    """Scales are for whole tensors, or for rows and columns. As in eager, `scale_result` has no effect."""
    whole = known(scale_a.numel() == 1), known(scale_b.numel() == 1)
    by_line = scale_a.dim() == 2 and known(scale_a.shape[1] == 1), scale_b.dim() == 2 and known(scale_b.shape[0] == 1)
    if not (a.dtype in _FLOAT8 and b.dtype in _FLOAT8 and scale_a.dtype == scale_b.dtype == torch.float32):
        return NotImplemented
    if not ((whole[0] or by_line[0]) and (whole[1] or by_line[1])):
        return NotImplemented
    require(whole[0] or scale_a.shape[0] == a.shape[0], "_scaled_mm: expected one scale for each row")
    require(whole[1] or scale_b.shape[1] == b.shape[1], "_scaled_mm: expected one scale for each column")
    require(bias is None or bias.numel() == b.shape[1], "_scaled_mm: expected one bias for each column")
    return _multiply(a, b, out_dtype or a.dtype, (scale_a, scale_b), bias, use_fast_accum)


@decomposes(aten._weight_int8pack_mm.default)
def weight_int8pack_mm(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    require(weight.dtype == torch.int8, f"_weight_int8pack_mm: expected an int8 weight, got {weight.dtype}")
    return x @ (weight.float() * scales.float()[:, None]).to(x.dtype).T
