"""Matmuls of a linear layer that PyTorch has no single op for."""

import torch
import triton
import triton.language as tl
from torch import Tensor

import ingot
from ingot._compiler.kernels.signature import Int, Ptr
from ingot._compiler.kernels.sizes import block_for, cdiv, dense
from ingot._compiler.triton.anywhere import launch
from ingot.nn.kernels.curves import apply

_SHALLOW_BYTES = 2048


def is_shallow(weight: Tensor) -> bool:
    """Whether a pass over the result costs enough, beside the matmul, to be worth leaving the vendor's library."""
    return weight.shape[1] * weight.element_size() <= _SHALLOW_BYTES


@triton.jit(do_not_specialize=["m"])
def multiply(
    x: Ptr, weight: Ptr, bias: Ptr, residual: Ptr, out: Ptr, before: Ptr, m: Int, n: Int, k: Int,
    CURVE: tl.constexpr, GATED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """`n` is the width of the result. A gated activation has its second operand `n` rows further down the weight."""
    # Programs sweep bands of 8 row blocks, so that those running together share operands in the L2 cache.
    per_band = 8 * tl.cdiv(n, BLOCK_N)
    top = tl.program_id(0) // per_band * 8
    height = tl.minimum(tl.cdiv(m, BLOCK_M) - top, 8)
    row = (top + tl.program_id(0) % per_band % height).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = (tl.program_id(0) % per_band // height).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]

    a = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    b = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, k, BLOCK_K):
        term = start + tl.arange(0, BLOCK_K)
        left = tl.load(x + row * k + term[None, :], (row < m) & (term[None, :] < k), 0.0)
        in_weight = (column < n) & (term[:, None] < k)
        a = tl.dot(left, tl.load(weight + column * k + term[:, None], in_weight, 0.0), a, PRECISION)
        if GATED:
            b = tl.dot(left, tl.load(weight + (column + n) * k + term[:, None], in_weight, 0.0), b, PRECISION)

    inside = (row < m) & (column < n)
    if bias is not None:
        a += tl.load(bias + column, column < n, 0.0).to(tl.float32)
        if GATED:
            b += tl.load(bias + n + column, column < n, 0.0).to(tl.float32)
    if before is not None:
        before += row * (2 * n if GATED else n) + column
        tl.store(before, a, inside)
        if GATED:
            tl.store(before + n, b, inside)
    value, _, _ = apply(a, b, CURVE, GATED, ALPHA, LIMIT)
    if residual is not None:
        value += tl.load(residual + row * n + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * n + column, value, inside)


@ingot.op("ingot::fused_linear")
def fused_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, curve: str, gated: bool, alpha: float,
    limit: float, keep: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`activation(x @ weight.T + bias) + residual` in one launch, and the activation's operand, if kept."""
    (m, k), n = x.shape, weight.shape[0] // (2 if gated else 1)
    out, before = x.new_empty((m, n)), x.new_empty((m, weight.shape[0]) if keep else 0)
    wide = x.dtype == torch.float32
    block_m = block_for(m, 32, 64 if wide else 128)
    block_n = 128 if block_m == 128 and not gated else 64
    launch(
        multiply, (cdiv(m, block_m) * cdiv(n, block_n),),
        *(None if t is None else dense(t) for t in (x, weight, bias, residual)), out, before if keep else None, m, n, k,
        CURVE=curve, GATED=gated, ALPHA=alpha, LIMIT=limit,
        PRECISION="tf32" if wide and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee",
        BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_K=32 if wide else 64, num_warps=8 if block_m == 128 else 4,
        num_stages=3,
    )  # fmt: skip
    return out, before


@ingot.op("ingot::sum_of_matmuls")
def sum_of_matmuls(left: list[Tensor], right: list[Tensor]) -> Tensor:
    """Accumulates in place, inside the library's matmuls. A compiler would add the results in a pass of its own."""
    total = left[0] @ right[0]
    for a, b in zip(left[1:], right[1:]):
        total.addmm_(a, b)
    return total
