"""The grouped matmul of a mixture of experts: each run of rows has a matrix of its own."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ingot._compiler.kernels.registry import decomposes
from ingot._compiler.kernels.signature import Int, Ptr
from ingot._compiler.kernels.sizes import block_for, cdiv, dense, require
from ingot._compiler.triton.checks import ensure

aten = torch.ops.aten


@triton.jit(do_not_specialize=["m", "groups"])
def multiply_groups(
    a: Ptr, b: Ptr, ends: Ptr, out: Ptr, m: Int, n: Int, k: Int, groups: Int,
    am: Int, ak: Int, bg: Int, bk: Int, bn: Int, om: Int, PRECISION: tl.constexpr,
    BLOCK_G: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Each group starts a new block of rows, so a program finds its own by counting the blocks of the groups."""
    block = tl.program_id(0) // tl.cdiv(n, BLOCK_N)
    each = tl.arange(0, BLOCK_G)
    starts = tl.load(ends + each - 1, (each > 0) & (each < groups), 0)
    stops = tl.load(ends + each, each < groups, 0)
    sound = (starts >= 0) & (starts <= stops) & (stops <= m)
    ensure(sound, "_grouped_mm: offsets are out of order or range")
    blocks = tl.where(sound, tl.cdiv(stops - starts, BLOCK_M), 0)
    passed = tl.cumsum(blocks, 0)
    group = tl.sum((passed <= block).to(tl.int32), 0)
    if group < groups:
        first = tl.sum(tl.where(each == group, starts + (block - passed + blocks) * BLOCK_M, 0), 0)
        row = first.to(tl.int64) + tl.arange(0, BLOCK_M)[:, None]
        live = row < tl.load(ends + group)
        column = (tl.program_id(0) % tl.cdiv(n, BLOCK_N)).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for start in range(0, k, BLOCK_K):
            term = (start + tl.arange(0, BLOCK_K)).to(tl.int64)
            left = tl.load(a + row * am + term[None, :] * ak, live & (term < k)[None, :], 0.0)
            matrix = b + group.to(tl.int64) * bg
            right = tl.load(matrix + term[:, None] * bk + column * bn, (term < k)[:, None] & (column < n), 0.0)
            acc = tl.dot(left, right, acc, input_precision=PRECISION)
        tl.store(out + row * om + column, acc, live & (column < n))


@decomposes(aten._grouped_mm.default)
def grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Any:
    if bias is not None or b.dim() != 3 or a.dtype == torch.float64 or (a.dim() == 2) != (offs is not None):
        return NotImplemented
    groups, k, n = b.shape
    require(a.shape[-1] == k and a.dtype == b.dtype, "_grouped_mm: expected operands of one depth and dtype")
    # As in eager, rows start at multiples of 16 bytes.
    dtype = out_dtype or a.dtype
    out = a.new_empty([*a.shape[:-1], cdiv(n * dtype.itemsize, 16) * 16 // dtype.itemsize], dtype=dtype)[..., :n]
    if offs is None:
        return out.copy_(torch.bmm(a, b))
    require(offs.shape[0] == groups, "_grouped_mm: expected one offset for each matrix")
    m, wide = a.shape[0], a.dtype == torch.float32
    block_m, block_n = block_for(m, 16, 64), block_for(n, 16, 64 if wide else 128)
    multiply_groups[((m // block_m + groups) * cdiv(n, block_n),)](
        a, b, dense(offs), out, m, n, k, groups, *a.stride(), *b.stride(), out.stride(0),
        PRECISION="tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee",
        BLOCK_G=triton.next_power_of_2(int(groups)), BLOCK_M=block_m, BLOCK_N=block_n,
        BLOCK_K=block_for(k, 16, 32 if wide else 64), num_stages=3,
    )  # fmt: skip
    return out
