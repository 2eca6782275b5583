"""Attention's gradient. Each kernel works out the weights again from the rows' log-sum-exp, a tile at a time.

One kernel owns a block of keys and the other a block of queries, so no atomics are needed and the two run side by side.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ingot.kernels.flash import MAX_HEAD
from ingot.kernels.signature import Float, Int, Ptr, Tile
from ingot.kernels.sizes import block_for, cdiv, known

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _rows(base: Ptr, at: Tile, step: Int, length: Int, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[Tile, Tile]:
    """Pointers to whole rows, and which of them exist."""
    channel = tl.arange(0, BLOCK)
    return base + at[:, None].to(tl.int64) * step + channel[None, :], (at < length)[:, None] & (channel < WIDTH)[
        None, :
    ]


@triton.jit
def _weights(
    product: Tile, lse: Tile, row: Tile, key: Tile, mask: Ptr, m2: Int, m3: Int, q_len: Int, k_len: Int,
    diagonal: Int, scale: Float, CAUSAL: tl.constexpr,
) -> Tile:  # fmt: skip
    """The softmax. `lse`, `row` and `key` broadcast to the tile, which may be transposed."""
    seen = key < k_len
    if mask is None:
        power = product * (scale * _LOG2_E) - lse * _LOG2_E
    else:
        given = tl.load(mask + row.to(tl.int64) * m2 + key.to(tl.int64) * m3, (row < q_len) & seen, 0)
        power = (product * scale + given.to(tl.float32) - lse) * _LOG2_E
    if CAUSAL:
        seen = seen & (key <= row + diagonal)
    return tl.where(seen, tl.exp2(power), 0.0)


@triton.jit(do_not_specialize=["diagonal"])
def attention_key_gradients(
    q: Ptr, k: Ptr, v: Ptr, mask: Ptr, grad: Ptr, lse: Ptr, delta: Ptr, seeds: Ptr, dk: Ptr, dv: Ptr,
    q0: Int, q1: Int, q2: Int, k0: Int, k1: Int, k2: Int, v0: Int, v1: Int, v2: Int, g0: Int, g1: Int, g2: Int,
    m0: Int, m1: Int, m2: Int, m3: Int, dk0: Int, dk1: Int, dk2: Int, dv0: Int, dv1: Int, dv2: Int,
    heads: Int, q_len: Int, k_len: Int, diagonal: Int, scale: Float, dropout: Float,
    GROUP: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr,
    CAUSAL: tl.constexpr, PRECISION: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Tensors are [batch, head, position, channel]. GROUP query heads share each head of keys."""
    pairs = tl.num_programs(0) // tl.cdiv(k_len, OWN)
    # Early keys are seen by the most rows under a causal mask, so they start first.
    first_key, pair = tl.program_id(0) // pairs * OWN, (tl.program_id(0) % pairs).to(tl.int64)
    item, k_head = pair // (heads // GROUP), pair % (heads // GROUP)
    key = first_key + tl.arange(0, OWN)
    at, live = _rows(k + item * k0 + k_head * k1, key, k2, k_len, D, BLOCK_D)
    keys = tl.load(at, live, 0.0)
    at, live = _rows(v + item * v0 + k_head * v1, key, v2, k_len, DV, BLOCK_DV)
    values = tl.load(at, live, 0.0)
    key_sums, value_sums = tl.zeros([OWN, BLOCK_D], tl.float32), tl.zeros([OWN, BLOCK_DV], tl.float32)
    begin = tl.maximum(first_key - diagonal, 0) // STEP * STEP if CAUSAL else 0
    for member in range(GROUP):
        head = k_head * GROUP + member
        first_row = (item * heads + head) * q_len
        own_mask = mask + item * m0 + head * m1 if mask is not None else None
        for start in range(begin, q_len, STEP):
            row = start + tl.arange(0, STEP)
            q_at, q_live = _rows(q + item * q0 + head * q1, row, q2, q_len, D, BLOCK_D)
            g_at, g_live = _rows(grad + item * g0 + head * g1, row, g2, q_len, DV, BLOCK_DV)
            queries, grads = tl.load(q_at, q_live, 0.0), tl.load(g_at, g_live, 0.0)
            weight = _weights(
                tl.dot(keys, tl.trans(queries), input_precision=PRECISION),
                tl.load(lse + first_row + row, row < q_len, float("inf"))[None, :],
                row[None, :], key[:, None], own_mask, m2, m3, q_len, k_len, diagonal, scale, CAUSAL,
            )  # fmt: skip
            slope, used = tl.dot(values, tl.trans(grads), input_precision=PRECISION), weight
            if seeds is not None:
                kept = tl.rand(tl.load(seeds), (first_row + row)[None, :] * k_len + key[:, None]) >= dropout
                slope, used = tl.where(kept, slope / (1 - dropout), 0.0), tl.where(kept, weight / (1 - dropout), 0.0)
            value_sums = tl.dot(used.to(grads.dtype), grads, value_sums, input_precision=PRECISION)
            change = weight * (slope - tl.load(delta + first_row + row, row < q_len, 0.0)[None, :])
            key_sums = tl.dot(change.to(queries.dtype), queries, key_sums, input_precision=PRECISION)
    dk_at, dk_live = _rows(dk + item * dk0 + k_head * dk1, key, dk2, k_len, D, BLOCK_D)
    tl.store(dk_at, key_sums * scale, dk_live)
    dv_at, dv_live = _rows(dv + item * dv0 + k_head * dv1, key, dv2, k_len, DV, BLOCK_DV)
    tl.store(dv_at, value_sums, dv_live)


@triton.jit(do_not_specialize=["diagonal"])
def attention_query_gradients(
    q: Ptr, k: Ptr, v: Ptr, mask: Ptr, grad: Ptr, lse: Ptr, delta: Ptr, seeds: Ptr, dq: Ptr, dmask: Ptr,
    q0: Int, q1: Int, q2: Int, k0: Int, k1: Int, k2: Int, v0: Int, v1: Int, v2: Int, g0: Int, g1: Int, g2: Int,
    m0: Int, m1: Int, m2: Int, m3: Int, dq0: Int, dq1: Int, dq2: Int,
    heads: Int, q_len: Int, k_len: Int, diagonal: Int, scale: Float, dropout: Float,
    GROUP: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr,
    CAUSAL: tl.constexpr, PRECISION: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """`dmask` is dense, and is left as it was past the causal diagonal."""
    blocks = tl.cdiv(q_len, OWN)
    pairs = tl.num_programs(0) // blocks
    first, pair = (blocks - 1 - tl.program_id(0) // pairs) * OWN, (tl.program_id(0) % pairs).to(tl.int64)
    item, head = pair // heads, pair % heads
    row = first + tl.arange(0, OWN)
    row_id = pair * q_len + row
    at, live = _rows(q + item * q0 + head * q1, row, q2, q_len, D, BLOCK_D)
    queries = tl.load(at, live, 0.0)
    at, live = _rows(grad + item * g0 + head * g1, row, g2, q_len, DV, BLOCK_DV)
    grads = tl.load(at, live, 0.0)
    row_lse = tl.load(lse + row_id, row < q_len, float("inf"))[:, None]
    row_delta = tl.load(delta + row_id, row < q_len, 0.0)[:, None]
    own_mask = mask + item * m0 + head * m1 if mask is not None else None
    sums = tl.zeros([OWN, BLOCK_D], tl.float32)
    for start in range(0, tl.minimum(k_len, first + OWN + diagonal) if CAUSAL else k_len, STEP):
        key = start + tl.arange(0, STEP)
        k_at, k_live = _rows(k + item * k0 + head // GROUP * k1, key, k2, k_len, D, BLOCK_D)
        v_at, v_live = _rows(v + item * v0 + head // GROUP * v1, key, v2, k_len, DV, BLOCK_DV)
        keys, values = tl.load(k_at, k_live, 0.0), tl.load(v_at, v_live, 0.0)
        weight = _weights(
            tl.dot(queries, tl.trans(keys), input_precision=PRECISION), row_lse,
            row[:, None], key[None, :], own_mask, m2, m3, q_len, k_len, diagonal, scale, CAUSAL,
        )  # fmt: skip
        slope = tl.dot(grads, tl.trans(values), input_precision=PRECISION)
        place = row_id[:, None] * k_len + key[None, :]
        if seeds is not None:
            slope = tl.where(tl.rand(tl.load(seeds), place) >= dropout, slope / (1 - dropout), 0.0)
        change = weight * (slope - row_delta)
        if dmask is not None:
            tl.store(dmask + place, change, (row < q_len)[:, None] & (key < k_len)[None, :])
        sums = tl.dot(change.to(keys.dtype), keys, sums, input_precision=PRECISION)
    dq_at, dq_live = _rows(dq + item * dq0 + head * dq1, row, dq2, q_len, D, BLOCK_D)
    tl.store(dq_at, sums * scale, dq_live)


def _tiling(dtype: torch.dtype, width: int, length: Any) -> dict[str, int]:
    """Block sizes that keep a kernel's sums in registers, and the kernel within 100 KB of shared memory."""
    if dtype == torch.float32 or width > 128:
        own, step, stages = 32 if width <= 128 else 16, 32 if width <= 64 else 16, 1
    elif width <= 64:
        own, step, stages = 64, 64, 3
    else:
        own, step, stages = 64, 32, 2
    return {"OWN": block_for(length, 16, own), "STEP": step, "num_stages": stages, "num_warps": 4}


def _with_dense_rows(x: Tensor) -> Tensor:
    return x if known(x.stride(3) == 1) else x.clone(memory_format=torch.contiguous_format)


def _gradient_for(x: Tensor) -> Tensor:
    """With the heads inside the positions, if that is how `x` lies."""
    if known(x.stride(2) > x.stride(1)):
        return x.new_empty(x.shape[0], x.shape[2], x.shape[1], x.shape[3]).transpose(1, 2)
    return x.new_empty(x.shape)


def run_flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, lse: Tensor, delta: Tensor,
    *, scale: float, dropout: float, seeds: Tensor | None, diagonal: Any, of_mask: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:  # fmt: skip
    """`lse` and `delta`, each row's product of the result and its gradient, are dense float32. A mask is added."""
    grad, q, k, v = map(_with_dense_rows, (grad, q, k, v))
    batch, heads, q_len, d = q.shape
    k_heads, k_len, width = v.shape[1:]
    dq, dk, dv = map(_gradient_for, (q, k, v))
    dmask = q.new_zeros(batch, heads, q_len, k_len) if of_mask else None
    tensors = q, k, v, mask, grad, lse, delta, seeds
    strides = [*(s for x in (q, k, v, grad) for s in x.stride()[:3]), *([0] * 4 if mask is None else mask.stride())]
    sizes = heads, q_len, k_len, 0 if diagonal is None else diagonal, scale, dropout
    block_d, block_dv = block_for(d, 16, MAX_HEAD), block_for(width, 16, MAX_HEAD)
    fixed = {
        "GROUP": heads // k_heads, "D": d, "DV": width, "BLOCK_D": block_d, "BLOCK_DV": block_dv,
        "CAUSAL": diagonal is not None,
        "PRECISION": "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee",
    }  # fmt: skip
    tiling = _tiling(q.dtype, max(block_d, block_dv), k_len)
    attention_key_gradients[(cdiv(k_len, tiling["OWN"]) * batch * k_heads,)](
        *tensors, dk, dv, *strides, *dk.stride()[:3], *dv.stride()[:3], *sizes, **fixed, **tiling
    )
    tiling = _tiling(q.dtype, max(block_d, block_dv), q_len)
    attention_query_gradients[(cdiv(q_len, tiling["OWN"]) * batch * heads,)](
        *tensors, dq, dmask, *strides, *dq.stride()[:3], *sizes, **fixed, **tiling
    )
    return dq, dk, dv, dmask
