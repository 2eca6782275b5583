"""Attention in one pass over the keys, with a running softmax."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ingot._compiler.kernels.signature import Float, Int, Ptr, Tile
from ingot._compiler.kernels.sizes import block_for, cdiv, known

MAX_HEAD = 256
_FEW_ROWS = 16
_KEYS_PER_SPLIT = 256
_MAX_SPLITS = 32
# Still positive as a float32.
_LEAST_SCALE = 1e-30
_CACHED_ELEMENTS = tl.constexpr(1 << 24)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _power(x: Tile, NATURAL: tl.constexpr) -> Tile:
    return tl.exp2(x * _LOG2_E) if NATURAL else tl.exp2(x)


@triton.jit
def _attend(
    acc: Tile, top: Tile, total: Tile, query: Tile, k: Ptr, v: Ptr, mask: Ptr, k_step: Int, v_step: Int, mask_step: Int,
    begin: Int, end: Int, last_key: Tile, scale: Float, seed: Int, draws: Tile, dropout: Float,
    D: tl.constexpr, DV: tl.constexpr, BLOCK_N: tl.constexpr, EDGE: tl.constexpr, CAUSAL: tl.constexpr,
    NATURAL: tl.constexpr, SCALE_LATE: tl.constexpr, PRECISION: tl.constexpr,
) -> tuple[Tile, Tile, Tile]:  # fmt: skip
    """Adds keys [begin, end). Only at an EDGE may a block cross the end or the causal diagonal."""
    lane = tl.arange(0, BLOCK_N)
    k += lane[None, :].to(tl.int64) * k_step
    v += lane[:, None].to(tl.int64) * v_step
    for start in range(begin, end, BLOCK_N):
        key = start + lane
        inside = key < end if EDGE else tl.full([BLOCK_N], True, tl.int1)
        shift = tl.cast(start, tl.int64)
        keys = tl.load(k + shift * k_step, (tl.arange(0, k.shape[0]) < D)[:, None] & inside[None, :], 0.0)
        score = tl.dot(query, keys, input_precision=PRECISION)
        score = score if SCALE_LATE else score * scale
        if mask is not None:
            given = tl.load(mask + key[None, :].to(tl.int64) * mask_step, inside[None, :], 0)
            score = score + given.to(tl.float32) if NATURAL else tl.where(given != 0, score, float("-inf"))
        if EDGE:
            seen = lane[None, :] <= (tl.minimum(last_key, end - 1) - start)[:, None] if CAUSAL else inside[None, :]
            score = tl.where(seen, score, float("-inf"))
        new_top = tl.maximum(top, tl.max(score, 1) * scale if SCALE_LATE else tl.max(score, 1))
        base = tl.where(new_top == float("-inf"), 0.0, new_top)
        weight = _power((score * scale if SCALE_LATE else score) - base[:, None], NATURAL)
        fade = _power(top - base, NATURAL)
        total = total * fade + tl.sum(weight, 1)
        top = new_top
        if seed is not None:
            weight = tl.where(tl.rand(seed, draws[:, None] + key[None, :]) >= dropout, weight / (1 - dropout), 0.0)
        values = tl.load(v + shift * v_step, inside[:, None] & (tl.arange(0, v.shape[1]) < DV)[None, :], 0.0)
        acc = tl.dot(weight.to(values.dtype), values, acc * fade[:, None], input_precision=PRECISION)
    return acc, top, total


@triton.jit(do_not_specialize=["batch", "q_len", "diagonal", "splits"])
def flash_attention(
    q: Ptr, k: Ptr, v: Ptr, mask: Ptr, out: Ptr, lse: Ptr, parts: Ptr, seeds: Ptr,
    q0: Int, q1: Int, q2: Int, q3: Int, q4: Int, k0: Int, k1: Int, k2: Int, k3: Int, k4: Int,
    v0: Int, v1: Int, v2: Int, v3: Int, v4: Int, m0: Int, m1: Int, m2: Int, m3: Int, m4: Int,
    o0: Int, o1: Int, o2: Int, o3: Int,
    batch: Int, heads: Int, k_group: Int, v_group: Int, q_len: Int, k_len: Int, diagonal: Int, splits: Int,
    scale: Float, dropout: Float,
    D: tl.constexpr, DV: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr, PACK: tl.constexpr,
    CAUSAL: tl.constexpr, NATURAL: tl.constexpr, SCALE_LATE: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Tensors are [outer, batch, head, position, channel]. A block's rows take turns among PACK heads that share keys.

    Scores are powers of 2, or of e when NATURAL: the most negative float, a common additive mask, would overflow if it
    were rescaled. With `parts`, each program takes a share of the keys and leaves its sums there for `join_attention`.
    A positive scale keeps the order of the scores, so SCALE_LATE applies it in one instruction with the subtraction.
    """
    blocks = tl.cdiv(q_len * PACK, BLOCK_M)
    block, group = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    if CAUSAL:
        # Late blocks see the most keys, so they start first, in as many heads together as the L2 cache has room for.
        together = tl.maximum(_CACHED_ELEMENTS // (D + DV) // tl.maximum(k_len, 1), 1)
        lead = group // together * together
        place, count = tl.program_id(0) - lead * blocks, tl.minimum(together, tl.num_programs(0) // blocks - lead)
        block, group = blocks - 1 - place // count, lead + place % count
    first_row = block * BLOCK_M
    # Division is much quicker in 32 bits.
    sequence = group // (heads // PACK)
    outer, item = (sequence // batch).to(tl.int64), (sequence % batch).to(tl.int64)
    head, first_head = group % (heads // PACK) * PACK, group.to(tl.int64) * PACK
    row = first_row + tl.arange(0, BLOCK_M)
    live = row < q_len * PACK
    position = tl.minimum(row // PACK, q_len - 1)
    wide, row_head = position.to(tl.int64), (head + row % PACK).to(tl.int64)
    row_id = (first_head + row % PACK) * q_len + position
    d, dv = tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_DV)

    q += outer * q0 + item * q1 + (row_head * q2 + wide * q3)[:, None] + d[None, :].to(tl.int64) * q4
    k += outer * k0 + item * k1 + (head // k_group).to(tl.int64) * k2 + d[:, None].to(tl.int64) * k4
    v += outer * v0 + item * v1 + (head // v_group).to(tl.int64) * v2 + dv[None, :].to(tl.int64) * v4
    k, v = tl.broadcast_to(k, BLOCK_D, BLOCK_N), tl.broadcast_to(v, BLOCK_N, BLOCK_DV)
    if mask is not None:
        mask += outer * m0 + item * m1 + (row_head * m2 + wide * m3)[:, None]
    query = tl.load(q, (d < D)[None, :], 0.0)
    seed = tl.load(seeds) if seeds is not None else None

    begin, end = 0, k_len
    if parts is not None:
        share = tl.cdiv(tl.cdiv(k_len, splits), BLOCK_N) * BLOCK_N
        begin = tl.program_id(1) * share
        end = tl.minimum(begin + share, k_len)
    clear = end
    if CAUSAL:
        clear = tl.minimum(end, first_row // PACK + diagonal + 1)
        end = tl.minimum(end, (first_row + BLOCK_M - 1) // PACK + diagonal + 1)
    # Full float32 products compile to long code, so they get the one loop that can do everything.
    ONE_LOOP: tl.constexpr = query.dtype == tl.float32 and PRECISION == "ieee"
    clear = begin if ONE_LOOP else tl.maximum(clear // BLOCK_N * BLOCK_N, begin)

    acc = tl.zeros([BLOCK_M, BLOCK_DV], tl.float32)
    top = tl.full([BLOCK_M], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    scale = scale if NATURAL else scale * _LOG2_E
    for edge in tl.static_range(1 if ONE_LOOP else 0, 2):
        acc, top, total = _attend(
            acc, top, total, query, k, v, mask, k3, v3, m4, clear if edge else begin, end if edge else clear,
            position + diagonal, scale, seed, row_id * k_len, dropout,
            D, DV, BLOCK_N, edge, CAUSAL, NATURAL, SCALE_LATE, PRECISION,
        )  # fmt: skip
    top = top if NATURAL else top / _LOG2_E

    kept = live[:, None] & (dv < DV)[None, :]
    if parts is not None:
        parts += (row_id * splits + tl.program_id(1)) * (DV + 2)
        tl.store(parts[:, None] + dv[None, :], acc, kept)
        tl.store(parts + DV, top, live)
        tl.store(parts + DV + 1, total, live)
    else:
        out += outer * o0 + item * o1 + (row_head * o2 + wide * o3)[:, None] + dv[None, :]
        tl.store(out, acc * (1 / tl.where(total == 0, 1.0, total))[:, None], kept)
        if lse is not None:
            tl.store(lse + row_id, tl.where(total == 0, 0.0, top + tl.log(total)), live)


@triton.jit(do_not_specialize=["batch", "splits"])
def join_attention(
    parts: Ptr, out: Ptr, o0: Int, o1: Int, o2: Int, o3: Int, batch: Int, heads: Int, q_len: Int, splits: Int,
    DV: tl.constexpr, BLOCK_DV: tl.constexpr, BLOCK_S: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    split, dv = tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_DV)
    parts += (row * splits + split) * (DV + 2)
    top = tl.load(parts + DV, split < splits, float("-inf"))
    fade = tl.where(top == float("-inf"), 0.0, tl.exp(top - tl.max(top, 0)))
    total = tl.sum(tl.load(parts + DV + 1, split < splits, 0.0) * fade, 0)
    acc = tl.load(parts[:, None] + dv[None, :], (split < splits)[:, None] & (dv < DV)[None, :], 0.0)
    head = row // q_len
    out += head // heads // batch * o0 + head // heads % batch * o1 + head % heads * o2 + row % q_len * o3
    tl.store(out + dv, tl.sum(acc * fade[:, None], 0) / tl.where(total == 0, 1.0, total), dv < DV)


def _tiling(q: Tensor, width: int, rows: Any, masked: bool) -> dict[str, int]:
    """Block sizes that keep the kernel within 100 KB of shared memory."""
    if q.dtype == torch.float32:
        block_m, block_n, stages = 32, 32 if width <= 64 else 16, 2
    elif width <= 64:
        block_m, block_n, stages = 64, 64, 3
    else:
        block_m, block_n, stages = (64, 32, 3) if width <= 128 else (32, 32, 2)
        if width <= 128 and not masked:
            block_m, block_n, stages = 128, 64, 2
    block_m = block_for(rows, 16, block_m)
    return {"BLOCK_M": block_m, "BLOCK_N": block_n, "num_stages": stages, "num_warps": 8 if block_m == 128 else 4}


def draw_seed(like: Tensor, dropout: float) -> Tensor | None:
    return torch.randint(2**62, (1,), device=like.device) if dropout > 0 else None


def run_flash(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor, lse: Tensor | None,
    *, scale: float, dropout: float, diagonal: Any, seeds: Tensor | None = None,
) -> None:  # fmt: skip
    """Fills `out`, whose last axis is dense, and the dense `lse`. All are of rank 5, and broadcast but for the heads.

    Query i sees the keys up to i + diagonal, or all of them when `diagonal` is None.
    """
    outer, batch, heads, q_len, d = q.shape
    k_len, dv = v.shape[3:]
    k_group, v_group = heads // k.shape[2], heads // v.shape[2]
    decoding = known(q_len <= _FEW_ROWS)
    pack = k_group if decoding and isinstance(k_group, int) and known(k_group == v_group) else 1
    splits, parts = 1, None
    if decoding and lse is None and not known(k_len <= 2 * _KEYS_PER_SPLIT):
        splits = torch.sym_min(k_len // _KEYS_PER_SPLIT + 1, _MAX_SPLITS)
        parts = q.new_empty(outer * batch * heads * q_len * splits * (dv + 2), dtype=torch.float32)
    seeds = draw_seed(q, dropout) if seeds is None else seeds
    block_d, block_dv = block_for(d, 16, MAX_HEAD), block_for(dv, 16, MAX_HEAD)
    natural = mask is not None and mask.dtype != torch.bool
    tiling = _tiling(q, max(block_d, block_dv), q_len * pack, mask is not None)
    flash_attention[cdiv(q_len * pack, tiling["BLOCK_M"]) * outer * batch * (heads // pack), splits](
        q, k, v, mask, out if parts is None else None, lse, parts, seeds,
        *q.stride(), *k.stride(), *v.stride(), *([0] * 5 if mask is None else mask.stride()), *out.stride()[:4],
        batch, heads, k_group, v_group, q_len, k_len, 0 if diagonal is None else diagonal, splits, scale, dropout,
        D=d, DV=dv, BLOCK_D=block_d, BLOCK_DV=block_dv, PACK=pack, CAUSAL=diagonal is not None,
        NATURAL=natural, SCALE_LATE=not natural and isinstance(scale, float) and scale > _LEAST_SCALE,
        PRECISION="tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee", **tiling,
    )  # fmt: skip
    if parts is not None:
        join_attention[(outer * batch * heads * q_len,)](
            parts, out, *out.stride()[:4], batch, heads, q_len, splits, DV=dv, BLOCK_DV=block_dv, BLOCK_S=_MAX_SPLITS
        )
