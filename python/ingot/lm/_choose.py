"""The end of a decode step: chooses each row's token, and advances the row, all on the device.

src/lm/steps.hpp has the other side of the rows, the settings and the flags.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ingot._compiler.kernels.signature import Int, Ptr, Tile
from ingot._compiler.kernels.sizes import cdiv
from ingot._compiler.triton.anywhere import launch
from ingot.ops._arguments import block_over, fixed
from ingot.ops._cutoffs import LOWEST
from ingot.ops._draws import draw

TOKEN, POSITION, FIRST, END, STREAM, SOURCE_LENGTH = range(FIELDS := 6)
TEMPERATURE, TOP_P, PENALTY = range(3)
_STOPS, _SUPPRESSED, _SUPPRESSED_FIRST = 1, 2, 4
# The whole device finds the largest score of each part, so that one program need not read a row to take the likeliest.
_PART = 128
_GROUPS = tl.constexpr(128)
_MAX_BLOCK = 4096
# A draw among so few scores for each of a warp's threads has no barrier.
_WARP, _FEW = tl.constexpr(32), tl.constexpr(8)

_TOKEN, _POSITION, _END, _STREAM, _FIELDS = map(tl.constexpr, (TOKEN, POSITION, END, STREAM, FIELDS))
_TEMPERATURE, _TOP_P, _TOP_K, _SEED = map(tl.constexpr, (TEMPERATURE, TOP_P, 0, 1))
_FINISHED, _NOT_A_NUMBER, _STOP_FLAG = map(tl.constexpr, (-1, -2, _STOPS))


@triton.jit
def _narrow(
    scores: Ptr, peak: Tile, top_k: Int, kept: Ptr, tokens: Ptr, places: Ptr,
    WIDTH: tl.constexpr, PART: tl.constexpr, BLOCK: tl.constexpr,
) -> Int:  # fmt: skip
    """Copies every score that may be one of the `top_k` largest, and its token. Gives their number.

    The k-th largest peak of any groups of parts is no larger than the k-th largest score.
    """
    groups = tl.max(peak.reshape(peak.shape[0] // _GROUPS, _GROUPS), 0)
    above = tl.sum((groups[None, :] > groups[:, None]).to(tl.int32), 1)
    floor = tl.min(tl.where(above < top_k, groups, -LOWEST), 0)
    wanted = (peak >= floor) & (peak > LOWEST)
    ends = tl.cumsum(wanted.to(tl.int32), 0)
    tl.store(places + ends - 1, tl.arange(0, peak.shape[0]) * PART, wanted)
    parts, count = tl.max(ends, 0), 0
    tl.debug_barrier()
    for start in range(0, parts, BLOCK // PART):
        part = start + tl.arange(0, BLOCK // PART)[:, None]
        at = tl.multiple_of(tl.load(places + part, part < parts, 0), [PART, PART]) + tl.arange(0, PART)[None, :]
        score = tl.load(scores + at, (at < WIDTH) & (part < parts), LOWEST).reshape(BLOCK)
        stays = (score >= floor) & (score > LOWEST)
        place = count + tl.cumsum(stays.to(tl.int32), 0)
        tl.store(kept + place - 1, score, stays)
        tl.store(tokens + place - 1, at.reshape(BLOCK), stays)
        count = tl.max(place, 0)
    tl.debug_barrier()
    return count


@triton.jit
def _drawn(
    scores: Ptr, width: Int, row: Ptr, reals: Ptr, integers: Ptr, BLOCK: tl.constexpr, KEPT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> Int:  # fmt: skip
    return draw(
        scores, width, tl.load(integers + _TOP_K), tl.load(reals + _TOP_P), None, tl.load(integers + _SEED),
        tl.load(row + _POSITION), tl.load(row + _STREAM), True, False, BLOCK, KEPT, DEPTH,
    )[0]  # fmt: skip


@triton.jit
def choose_tokens(
    scores: Ptr, peaks: Ptr, rows: Ptr, reals: Ptr, integers: Ptr, flags: Ptr, seen: Ptr, out: Ptr, kept: Ptr,
    tokens: Ptr, places: Ptr,
    WIDTH: tl.constexpr, PART: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    row, scores = rows + index * _FIELDS, scores + index * WIDTH
    position, end = tl.load(row + _POSITION), tl.load(row + _END)
    token = tl.full([], _FINISHED, tl.int32)
    if position < end:
        COUNT: tl.constexpr = (WIDTH + PART - 1) // PART
        part = tl.arange(0, PARTS)
        peak = tl.load(peaks + index * COUNT + part, part < COUNT, LOWEST)
        if (tl.max((peak != peak).to(tl.int32), 0) != 0) | (tl.max(peak, 0) == LOWEST):
            token = tl.full([], _NOT_A_NUMBER, tl.int32)
        elif tl.load(reals + _TEMPERATURE) > 0:
            top_k, source, width = tl.load(integers + _TOP_K), scores, tl.full([], WIDTH, tl.int32)
            kept, tokens = kept + index * WIDTH, tokens + index * WIDTH
            narrow = (top_k > 0) & (top_k <= _GROUPS) & (PARTS > _GROUPS)
            if PARTS > _GROUPS:  # noqa: SIM102 - Only this condition is known when it compiles.
                if narrow:
                    source = kept
                    width = _narrow(scores, peak, top_k, kept, tokens, places + index * COUNT, WIDTH, PART, BLOCK)
            if PARTS > _GROUPS and width <= _WARP * _FEW:
                token = _drawn(source, width, row, reals, integers, _WARP, _FEW, _FEW)
            else:
                token = _drawn(source, width, row, reals, integers, BLOCK, 2, DEPTH)
            if narrow:
                token = tl.load(tokens + token)
        else:
            start = tl.argmax(peak, 0) * PART
            at = start + tl.arange(0, PART)
            token = start + tl.argmax(tl.load(scores + at, at < WIDTH, LOWEST), 0)
        # Every warp has read the row before one writes it.
        tl.debug_barrier()
        if token >= 0:
            tl.store(row + _TOKEN, token)
            tl.store(row + _POSITION, position + 1)
            tl.store(row + _END, tl.where((tl.load(flags + token) & _STOP_FLAG) != 0, position + 1, end))
            tl.store(seen + index * WIDTH + token, 1)
    tl.store(out + index, token)


def choose(logits: Tensor, rows: Tensor, reals: Tensor, integers: Tensor, flags: Tensor, seen: Tensor) -> Tensor:
    """The tokens, from float32 logits. The settings apply in the order that `transformers` gives them."""
    width = fixed(logits.shape[1])
    penalty, temperature = reals[PENALTY], reals[TEMPERATURE]
    scores = torch.where(seen != 0, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
    banned = torch.where(rows[:, POSITION] == rows[:, FIRST], _SUPPRESSED | _SUPPRESSED_FIRST, _SUPPRESSED)
    scores = scores.masked_fill((flags & banned[:, None]) != 0, -math.inf)
    scores = (scores / torch.where(temperature > 0, temperature, 1.0)).contiguous()
    parts = cdiv(width, _PART)
    peaks = torch.nn.functional.pad(scores, (0, parts * _PART - width), value=-math.inf)
    peaks = peaks.unflatten(1, (parts, _PART)).amax(2)
    tokens = rows.new_empty(rows.shape[0], dtype=torch.int32)
    block = min(block_over(width, 32), _MAX_BLOCK)
    launch(
        choose_tokens, (rows.shape[0],), scores, peaks, rows, reals, integers, flags, seen, tokens,
        torch.empty_like(scores), *(torch.empty_like(each, dtype=torch.int32) for each in (scores, peaks)),
        WIDTH=width, PART=_PART, PARTS=block_over(parts, 2), BLOCK=block, DEPTH=block_over(cdiv(width, block), 2),
        num_warps=max(block // 256, 1),
    )  # fmt: skip
    return tokens
