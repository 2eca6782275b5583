"""The rotary position embedding. Its gradient is the same kernel, transposed."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

import ingot
from ingot._compiler.kernels.signature import Int, Ptr, Tile
from ingot._compiler.kernels.sizes import block_for, cdiv, dense, known, power_over
from ingot._compiler.triton.anywhere import launch
from ingot._compiler.triton.checks import ensure

_INVERSE_PI = tl.constexpr(1 / math.pi)
# The float32 nearest to pi, and what it lacks.
_PI_HIGH = tl.constexpr(3.1415927410125732)
_PI_LOW = tl.constexpr(math.pi - 3.1415927410125732)
_TILE = 4096
OTHER_PAIRING = tl.constexpr("apply_rotary_pos_emb: expected freqs made with the same setting of interleaved")


@triton.jit
def _sin_cos(angle: Tile) -> tuple[Tile, Tile]:
    """Polynomials, since with the library's functions arithmetic would bound the kernel.

    They are within 1e-6 for angles below 2^22, and fail from 2^24, where float32 skips whole positions.
    """
    turns = tl.floor(angle * _INVERSE_PI + 0.5)
    r = tl.fma(turns, -_PI_LOW, tl.fma(turns, -_PI_HIGH, angle))
    sign = tl.where((turns.to(tl.int32) & 1) == 0, 1.0, -1.0)
    s = r * r
    sin = -1 / 5040 + s * (1 / 362880 + s * (-1 / 39916800 + s * (1 / 6227020800)))
    sin = r + r * s * (-1 / 6 + s * (1 / 120 + s * sin))
    cos = -1 / 720 + s * (1 / 40320 + s * (-1 / 3628800 + s * (1 / 479001600)))
    cos = 1 + s * (-1 / 2 + s * (1 / 24 + s * cos))
    return sign * sin, sign * cos


@triton.jit
def _load_pairs(
    row: Ptr, step: Int, valid: Tile, missing: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[Tile, Tile]:  # fmt: skip
    if INTERLEAVED:
        channel = tl.arange(0, 2 * BLOCK)[None, :]
        both = tl.load(row + channel.to(tl.int64) * step, valid & (channel < 2 * HALF), missing)
        first, second = tl.split(tl.reshape(both, [both.shape[0], BLOCK, 2]))
    else:
        channel = tl.arange(0, BLOCK)[None, :]
        first = tl.load(row + channel.to(tl.int64) * step, valid & (channel < HALF), missing)
        second = tl.load(row + (channel + HALF).to(tl.int64) * step, valid & (channel < HALF), missing)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _check_pairing(row: Ptr, exists: Int, HALF: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr) -> None:
    pair = tl.arange(0, BLOCK)
    inside = exists & (pair < HALF)
    neighbours = tl.load(row + 2 * pair, inside, 0.0) != tl.load(row + 2 * pair + 1, inside, 0.0)
    halves = tl.load(row + pair, inside, 0.0) != tl.load(row + HALF + pair, inside, 0.0)
    differ, differ_otherwise = (neighbours, halves) if INTERLEAVED else (halves, neighbours)
    ensure(tl.max(tl.where(differ_otherwise, 2, differ.to(tl.int32))) != 1, OTHER_PAIRING)


@triton.jit
def _sequence_of(token: Int, offsets: Ptr, sequences: Int, cp_size: Int) -> Int:
    ended = 0
    for first in range(1, sequences, 256):
        index = first + tl.arange(0, 256)
        starts = tl.load(offsets + index, index < sequences, 0) // cp_size
        ended += tl.sum(((index < sequences) & (starts <= token)).to(tl.int32))
    return ended


@triton.jit(do_not_specialize=["length", "inner", "positions", "cp_rank"])
def rotate(
    x: Ptr, angles: Ptr, starts: Ptr, offsets: Ptr, out: Ptr, length: Int, inner: Int, positions: Int,
    outer_step: Int, inner_step: Int, head_step: Int, channel_step: Int, cp_size: Int, cp_rank: Int,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr, BATCH_FIRST: tl.constexpr,
    INTERLEAVED: tl.constexpr, TRANSPOSED: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK: tl.constexpr,
    BLOCK_REST: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes some heads of one token, which share their angles. With `offsets`, `length` counts sequences."""
    token = tl.program_id(0)
    # One more program checks the table, so that no token waits for that. The gradient's arguments have already passed.
    if not TRANSPOSED and token == tl.num_programs(0) - 1:
        _check_pairing(angles + (positions - 1).to(tl.int64) * (2 * HALF), positions > 0, HALF, INTERLEAVED, BLOCK)
        return
    major, minor = token // inner, token % inner
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]).to(tl.int64)
    valid = head < HEADS
    x += major.to(tl.int64) * outer_step + minor.to(tl.int64) * inner_step + head * head_step
    out += (token.to(tl.int64) * HEADS + head) * WIDTH
    first, second = _load_pairs(x, channel_step, valid, 0.0, HALF, INTERLEAVED, BLOCK)

    if offsets is not None:
        sequence = _sequence_of(token, offsets, length, cp_size)
        begin = tl.load(offsets + sequence) // cp_size
        position, length = token - begin, tl.load(offsets + sequence + 1) // cp_size - begin
    elif BATCH_FIRST:
        sequence, position = major, minor
    else:
        sequence, position = minor, major
    is_padding = position >= length
    if cp_size > 1:
        position += tl.where(position < length // 2, cp_rank, 2 * cp_size - 2 - cp_rank) * (length // 2)
    if starts is not None:
        position += tl.load(starts + sequence)

    known = (position >= 0) & (position < positions)
    a, b = _load_pairs(
        angles + position.to(tl.int64) * (2 * HALF), 1, known & ~is_padding, 0.0, HALF, INTERLEAVED, BLOCK
    )
    sin_a, cos_a = _sin_cos(a)
    sin_b, cos_b = _sin_cos(b)
    if TRANSPOSED:
        sin_a, sin_b = -sin_b, -sin_a
    low = (first * cos_a - second * sin_a).to(out.dtype.element_ty)
    high = (second * cos_b + first * sin_b).to(out.dtype.element_ty)

    if INTERLEAVED:
        channel = tl.arange(0, 2 * BLOCK)[None, :]
        tl.store(out + channel, tl.interleave(low, high), valid & (channel < 2 * HALF))
    else:
        channel = tl.arange(0, BLOCK)[None, :]
        tl.store(out + channel, low, valid & (channel < HALF))
        tl.store(out + HALF + channel, high, valid & (channel < HALF))
    if WIDTH > 2 * HALF:
        rest = 2 * HALF + tl.arange(0, BLOCK_REST)[None, :]
        kept = valid & (rest < WIDTH)
        tl.store(out + rest, tl.load(x + rest.to(tl.int64) * channel_step, kept), kept)

    # These come last, so that no load waits for them.
    if not TRANSPOSED:
        ensure(known | is_padding, "apply_rotary_pos_emb: expected positions inside freqs")
        huge = tl.maximum(tl.abs(a), tl.abs(b)) >= 16777216.0
        ensure(~huge, "apply_rotary_pos_emb: expected angles below 2^24, or else fused=False")


@ingot.op("ingot::rope")
def rope(
    t: Tensor, freqs: Tensor, start_positions: Tensor | None, cu_seqlens: Tensor | None, tensor_format: str,
    interleaved: bool, cp_size: int, cp_rank: int, transposed: bool,
) -> Tensor:  # fmt: skip
    out = t.new_empty(t.shape)
    x = t[:, None] if tensor_format == "thd" else t
    # An axis of size 1 may have any stride, and an odd one would cost the loads their alignment.
    strides = [0 if known(size == 1) else stride for size, stride in zip(x.shape, x.stride())]
    heads, width, half = int(x.shape[2]), int(x.shape[3]), int(freqs.shape[-1]) // 2
    batch_first = tensor_format == "bshd"
    length = x.shape[int(batch_first)] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    block_width = power_over(width)
    block_heads = block_for(heads, 1, max(1, _TILE // block_width))
    launch(
        rotate, (x.shape[0] * x.shape[1] + (0 if transposed else 1), cdiv(heads, block_heads)),
        x, dense(freqs), *(None if v is None else dense(v) for v in (start_positions, cu_seqlens)), out,
        length, x.shape[1], freqs.shape[0], *strides, cp_size, cp_rank,
        HEADS=heads, WIDTH=width, HALF=half, BATCH_FIRST=batch_first, INTERLEAVED=interleaved, TRANSPOSED=transposed,
        BLOCK_HEADS=block_heads, BLOCK=power_over(half), BLOCK_REST=block_for(width - 2 * half, 1, 1 << 20),
        # Each thread computes the sines of its own channels, so it should use them for several heads.
        num_warps=min(4, max(1, block_heads * block_width // 2048)), debug=True, sanitize_overflow=False,
    )  # fmt: skip
    return out


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.options, ctx.transposed = inputs[4:8], inputs[8]


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    arguments: list[Any] = [*ctx.saved_tensors, *ctx.options, not ctx.transposed]
    return rope(grad, *arguments), *[None] * 8


rope.register_autograd(_gradient, setup_context=_remember)
