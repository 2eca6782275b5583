"""Attention's gradient. Each kernel works out the weights again from the rows' log-sum-exp, a tile at a time.

One kernel owns a block of keys and the other a block of queries, so no atomics are needed and the two run side by side.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ingot._compiler.kernels.attention import MAX_HEAD
from ingot._compiler.kernels.signature import Float, Int, Ptr, Tile
from ingot._compiler.kernels.sizes import block_for, cdiv, known

_LOG2_E = tl.constexpr(math.log2(math.e))
_TERMS = 4096
# For 16-bit heads of up to 64 channels: the rows that a program owns, those of a step, warps, and stages.
_NARROW, _LONG_KEYS, _LONG_QUERIES = (64, 64, 4, 3), (128, 32, 4, 3), (128, 64, 8, 3)
_LONG = 1024


@triton.jit
def _rows(base: Ptr, at: Tile, step: Int, BLOCK: tl.constexpr) -> Tile:
    return base + (at[:, None].to(tl.int64) * step + tl.arange(0, BLOCK)[None, :])


@triton.jit
def _inside(at: Tile, length: Int, WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHECKED: tl.constexpr = True) -> Tile:
    """Which elements of whole rows exist. Unless CHECKED, all the rows do."""
    channels = (tl.arange(0, BLOCK) < WIDTH)[None, :]
    return (at < length)[:, None] & channels if CHECKED else channels


@triton.jit
def attention_row_terms(
    out: Ptr, grad: Ptr, lse: Ptr, powers: Ptr, delta: Ptr, o0: Int, o1: Int, o2: Int, g0: Int, g1: Int, g2: Int,
    l0: Int, l1: Int, l2: Int, heads: Int, q_len: Int,
    DV: tl.constexpr, BLOCK_DV: tl.constexpr, NATURAL: tl.constexpr, OWN: tl.constexpr,
) -> None:  # fmt: skip
    """Each row's log-sum-exp, to base 2 unless NATURAL, and the product of its result and that result's gradient."""
    blocks = tl.cdiv(q_len, OWN)
    pair, row = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * OWN + tl.arange(0, OWN)
    item, head, live = pair // heads, pair % heads, _inside(row, q_len, DV, BLOCK_DV)
    results = tl.load(_rows(out + item * o0 + head * o1, row, o2, BLOCK_DV), live, 0.0)
    grads = tl.load(_rows(grad + item * g0 + head * g1, row, g2, BLOCK_DV), live, 0.0)
    power = tl.load(lse + item * l0 + head * l1 + row.to(tl.int64) * l2, row < q_len).to(tl.float32)
    tl.store(powers + pair * q_len + row, power if NATURAL else power * _LOG2_E, row < q_len)
    tl.store(delta + pair * q_len + row, tl.sum(results.to(tl.float32) * grads.to(tl.float32), 1), row < q_len)


@triton.jit
def _weights(
    product: Tile, power: Tile, row: Tile, key: Tile, mask: Ptr, m2: Int, m3: Int, q_len: Int, k_len: Int, scale: Float
) -> Tile:
    """The softmax. `power`, `row` and `key` broadcast to the tile, which may be transposed."""
    if mask is None:
        exponent = product * (scale * _LOG2_E) - power
    else:
        given = tl.load(mask + row.to(tl.int64) * m2 + key.to(tl.int64) * m3, (row < q_len) & (key < k_len), 0)
        exponent = (product * scale + given.to(tl.float32) - power) * _LOG2_E
    return tl.exp2(exponent)


@triton.jit(do_not_specialize=["diagonal"])
def attention_key_gradients(
    q: Ptr, k: Ptr, v: Ptr, mask: Ptr, grad: Ptr, powers: Ptr, delta: Ptr, seeds: Ptr, dk: Ptr, dv: Ptr,
    q0: Int, q1: Int, q2: Int, k0: Int, k1: Int, k2: Int, v0: Int, v1: Int, v2: Int, g0: Int, g1: Int, g2: Int,
    m0: Int, m1: Int, m2: Int, m3: Int, dk0: Int, dk1: Int, dk2: Int, dv0: Int, dv1: Int, dv2: Int,
    heads: Int, q_len: Int, k_len: Int, diagonal: Int, scale: Float, dropout: Float,
    GROUP: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr,
    CAUSAL: tl.constexpr, PRECISION: tl.constexpr, ONE_LOOP: tl.constexpr, RAGGED: tl.constexpr, OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Tensors are [batch, head, position, channel]. GROUP query heads share each head of keys.

    Unless RAGGED, STEP divides the queries. What is worked out for keys past the end stays in their own sums.
    """
    pairs = tl.num_programs(0) // tl.cdiv(k_len, OWN)
    # Early keys are seen by the most rows under a causal mask, so they start first.
    first_key, pair = tl.program_id(0) // pairs * OWN, (tl.program_id(0) % pairs).to(tl.int64)
    item, k_head = pair // (heads // GROUP), pair % (heads // GROUP)
    key, lane = first_key + tl.arange(0, OWN), tl.arange(0, STEP)
    keys = tl.load(_rows(k + item * k0 + k_head * k1, key, k2, BLOCK_D), _inside(key, k_len, D, BLOCK_D), 0.0)
    values = tl.load(_rows(v + item * v0 + k_head * v1, key, v2, BLOCK_DV), _inside(key, k_len, DV, BLOCK_DV), 0.0)
    key_sums, value_sums = tl.zeros([OWN, BLOCK_D], tl.float32), tl.zeros([OWN, BLOCK_DV], tl.float32)
    # The rows from `begin` see some of these keys, and those from `clear` see all.
    begin = tl.maximum(first_key - diagonal, 0) // STEP * STEP if CAUSAL else 0
    clear = tl.cdiv(tl.maximum(first_key + OWN - 1 - diagonal, 0), STEP) * STEP if CAUSAL else 0
    edge_end = q_len if ONE_LOOP else tl.minimum(clear, q_len)
    for member in range(GROUP):
        head = k_head * GROUP + member
        first_row = (item * heads + head) * q_len
        own_mask = mask + item * m0 + head * m1 if mask is not None else None
        q_at = _rows(q + item * q0 + head * q1, lane, q2, BLOCK_D)
        g_at = _rows(grad + item * g0 + head * g1, lane, g2, BLOCK_DV)
        for past in tl.static_range(0 if CAUSAL else 1, 1 if CAUSAL and ONE_LOOP else 2):
            for start in range(clear if past else begin, q_len if past else edge_end, STEP):
                row, shift = tl.multiple_of(start, STEP) + lane, tl.cast(start, tl.int64)
                live = row < q_len if RAGGED else tl.full([STEP], True, tl.int1)
                queries = tl.load(q_at + shift * q2, _inside(row, q_len, D, BLOCK_D, RAGGED), 0.0)
                grads = tl.load(g_at + shift * g2, _inside(row, q_len, DV, BLOCK_DV, RAGGED), 0.0)
                weight = _weights(
                    tl.dot(keys, tl.trans(queries), input_precision=PRECISION),
                    tl.load(powers + first_row + row, live, float("inf"))[None, :],
                    row[None, :], key[:, None], own_mask, m2, m3, q_len, k_len, scale,
                )  # fmt: skip
                if not past:
                    weight = tl.where(key[:, None] <= row[None, :] + diagonal, weight, 0.0)
                slope, used = tl.dot(values, tl.trans(grads), input_precision=PRECISION), weight
                if seeds is not None:
                    kept = tl.rand(tl.load(seeds), (first_row + row)[None, :] * k_len + key[:, None]) >= dropout
                    slope = tl.where(kept, slope / (1 - dropout), 0.0)
                    used = tl.where(kept, weight / (1 - dropout), 0.0)
                value_sums = tl.dot(used.to(grads.dtype), grads, value_sums, input_precision=PRECISION)
                change = weight * (slope - tl.load(delta + first_row + row, live, 0.0)[None, :])
                key_sums = tl.dot(change.to(queries.dtype), queries, key_sums, input_precision=PRECISION)
    dk_at = _rows(dk + item * dk0 + k_head * dk1, key, dk2, BLOCK_D)
    tl.store(dk_at, key_sums * scale, _inside(key, k_len, D, BLOCK_D))
    tl.store(_rows(dv + item * dv0 + k_head * dv1, key, dv2, BLOCK_DV), value_sums, _inside(key, k_len, DV, BLOCK_DV))


@triton.jit(do_not_specialize=["diagonal"])
def attention_query_gradients(
    q: Ptr, k: Ptr, v: Ptr, mask: Ptr, grad: Ptr, powers: Ptr, delta: Ptr, seeds: Ptr, dq: Ptr, dmask: Ptr,
    q0: Int, q1: Int, q2: Int, k0: Int, k1: Int, k2: Int, v0: Int, v1: Int, v2: Int, g0: Int, g1: Int, g2: Int,
    m0: Int, m1: Int, m2: Int, m3: Int, dq0: Int, dq1: Int, dq2: Int,
    heads: Int, q_len: Int, k_len: Int, diagonal: Int, scale: Float, dropout: Float,
    GROUP: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr,
    CAUSAL: tl.constexpr, PRECISION: tl.constexpr, ONE_LOOP: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """`dmask` is dense, and is left as it was past the causal diagonal."""
    blocks = tl.cdiv(q_len, OWN)
    pairs = tl.num_programs(0) // blocks
    first, pair = (blocks - 1 - tl.program_id(0) // pairs) * OWN, (tl.program_id(0) % pairs).to(tl.int64)
    item, head = pair // heads, pair % heads
    row, lane = first + tl.arange(0, OWN), tl.arange(0, STEP)
    row_id = pair * q_len + row
    queries = tl.load(_rows(q + item * q0 + head * q1, row, q2, BLOCK_D), _inside(row, q_len, D, BLOCK_D), 0.0)
    grads = tl.load(_rows(grad + item * g0 + head * g1, row, g2, BLOCK_DV), _inside(row, q_len, DV, BLOCK_DV), 0.0)
    power = tl.load(powers + row_id, row < q_len, float("inf"))[:, None]
    row_delta = tl.load(delta + row_id, row < q_len, 0.0)[:, None]
    own_mask = mask + item * m0 + head * m1 if mask is not None else None
    k_at = _rows(k + item * k0 + head // GROUP * k1, lane, k2, BLOCK_D)
    v_at = _rows(v + item * v0 + head // GROUP * v1, lane, v2, BLOCK_DV)
    # These rows see all the keys before `clear`, and none from `end`.
    end = tl.minimum(k_len, first + OWN + diagonal) if CAUSAL else k_len
    clear = tl.maximum(tl.minimum(k_len, first + 1 + diagonal), 0) if CAUSAL else k_len
    clear = 0 if ONE_LOOP else clear // STEP * STEP
    sums = tl.zeros([OWN, BLOCK_D], tl.float32)
    for edge in tl.static_range(1 if ONE_LOOP else 0, 2):
        for start in range(clear if edge else 0, end if edge else clear, STEP):
            key, shift = start + lane, tl.cast(start, tl.int64)
            keys = tl.load(k_at + shift * k2, _inside(key, k_len, D, BLOCK_D, edge), 0.0)
            values = tl.load(v_at + shift * v2, _inside(key, k_len, DV, BLOCK_DV, edge), 0.0)
            weight = _weights(
                tl.dot(queries, tl.trans(keys), input_precision=PRECISION), power,
                row[:, None], key[None, :], own_mask, m2, m3, q_len, k_len, scale,
            )  # fmt: skip
            if edge:
                last = tl.minimum(row + diagonal, k_len - 1)[:, None] if CAUSAL else k_len - 1
                weight = tl.where(key[None, :] <= last, weight, 0.0)
            slope = tl.dot(grads, tl.trans(values), input_precision=PRECISION)
            place = row_id[:, None] * k_len + key[None, :]
            if seeds is not None:
                slope = tl.where(tl.rand(tl.load(seeds), place) >= dropout, slope / (1 - dropout), 0.0)
            change = weight * (slope - row_delta)
            if dmask is not None:
                tl.store(dmask + place, change, (row < q_len)[:, None] & (key < k_len)[None, :])
            sums = tl.dot(change.to(keys.dtype), keys, sums, input_precision=PRECISION)
    tl.store(_rows(dq + item * dq0 + head * dq1, row, dq2, BLOCK_D), sums * scale, _inside(row, q_len, D, BLOCK_D))


def _tiling(dtype: torch.dtype, width: int, length: Any, *, of_keys: bool) -> dict[str, int]:
    """Block sizes that keep a kernel's sums in registers, and the kernel within 100 KB of shared memory."""
    if dtype == torch.float32 or width > 128:
        own, step, warps, stages = 32 if width <= 128 else 16, 32 if width <= 64 else 16, 4, 1
    elif width <= 64:
        own, step, warps, stages = (_LONG_KEYS if of_keys else _LONG_QUERIES) if known(length >= _LONG) else _NARROW
    else:
        own, step, warps, stages = 64, 32, 4, 2
    return {"OWN": block_for(length, 16, own), "STEP": step, "num_stages": stages, "num_warps": warps}


def _with_dense_rows(x: Tensor) -> Tensor:
    return x if known(x.stride(3) == 1) else x.clone(memory_format=torch.contiguous_format)


def _gradient_for(x: Tensor) -> Tensor:
    """With the heads inside the positions, if that is how `x` lies."""
    if known(x.stride(2) > x.stride(1)):
        return x.new_empty(x.shape[0], x.shape[2], x.shape[1], x.shape[3]).transpose(1, 2)
    return x.new_empty(x.shape)


def run_flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor, lse: Tensor,
    *, scale: float, dropout: float, seeds: Tensor | None, diagonal: Any, of_mask: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:  # fmt: skip
    """A mask is added to the scores."""
    grad, q, k, v, out = map(_with_dense_rows, (grad, q, k, v, out))
    batch, heads, q_len, d = q.shape
    k_heads, k_len, width = v.shape[1:]
    block_d, block_dv = block_for(d, 16, MAX_HEAD), block_for(width, 16, MAX_HEAD)
    powers, delta = (q.new_empty(batch, heads, q_len, dtype=torch.float32) for _ in range(2))
    attention_row_terms[(cdiv(q_len, _TERMS // block_dv) * batch * heads,)](
        out, grad, lse, powers, delta, *out.stride()[:3], *grad.stride()[:3], *lse.stride(), heads, q_len,
        DV=width, BLOCK_DV=block_dv, NATURAL=mask is not None, OWN=_TERMS // block_dv,
    )  # fmt: skip
    dq, dk, dv = map(_gradient_for, (q, k, v))
    dmask = q.new_zeros(batch, heads, q_len, k_len) if of_mask else None
    tensors = q, k, v, mask, grad, powers, delta, seeds
    strides = [*(s for x in (q, k, v, grad) for s in x.stride()[:3]), *([0] * 4 if mask is None else mask.stride())]
    sizes = heads, q_len, k_len, 0 if diagonal is None else diagonal, scale, dropout
    fixed = {
        "GROUP": heads // k_heads, "D": d, "DV": width, "BLOCK_D": block_d, "BLOCK_DV": block_dv,
        "CAUSAL": diagonal is not None,
        "PRECISION": "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee",
        # These compile to long code, beside which the causal mask costs little.
        "ONE_LOOP": q.dtype == torch.float32 or seeds is not None,
    }  # fmt: skip
    tiling = _tiling(q.dtype, max(block_d, block_dv), k_len, of_keys=True)
    attention_key_gradients[(cdiv(k_len, tiling["OWN"]) * batch * k_heads,)](
        *tensors, dk, dv, *strides, *dk.stride()[:3], *dv.stride()[:3], *sizes, **fixed, **tiling,
        RAGGED=not known(q_len % tiling["STEP"] == 0),
    )  # fmt: skip
    tiling = _tiling(q.dtype, max(block_d, block_dv), q_len, of_keys=False)
    attention_query_gradients[(cdiv(q_len, tiling["OWN"]) * batch * heads,)](
        *tensors, dq, dmask, *strides, *dq.stride()[:3], *sizes, **fixed, **tiling
    )
    return dq, dk, dv, dmask
