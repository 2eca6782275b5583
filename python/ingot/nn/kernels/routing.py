"""Moves tokens' rows to their experts and back.

A map lists each token's rows, with -1 for none. From a mask it is [tokens, 2 * experts + 1]: the rows, their experts,
and how many there are. From indices it is a vector: every token's first row, then every token's second, and so on.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import ingot
from ingot._compiler.kernels.signature import Int, Ptr
from ingot._compiler.kernels.sizes import Size, block_for, cdiv, dense, power_over
from ingot._compiler.triton.anywhere import launch
from ingot._compiler.triton.checks import ensure


@triton.jit(do_not_specialize=["tokens", "rows"])
def pack_map(
    mask: Ptr, ranks: Ptr, out: Ptr, tokens: Int, rows: Int, experts: Int, TOKENS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    expert = tl.arange(0, BLOCK)[None, :]
    at, inside = expert.to(tl.int64) * tokens + token, (token < tokens) & (expert < experts)
    row = tl.load(ranks + at, inside, 0) - 1
    flag = tl.load(mask + token * experts + expert, inside, 0)
    if mask.dtype.element_ty != tl.int1:
        ensure((flag == 0) | (flag == 1), "moe_permute: expected a mask of 0 and 1, or else map_type index")
    kept = (flag != 0) & (row < rows)
    before = tl.cumsum(kept.to(tl.int32), 1)
    count = tl.sum(kept.to(tl.int32), 1, keep_dims=True)
    place = tl.where(kept, before - 1, count + expert - before)
    out += token * (2 * experts + 1)
    tl.store(out + place, tl.where(kept, row, -1), inside)
    tl.store(out + experts + place, tl.where(kept, expert, -1), inside)
    tl.store(out + 2 * experts, count, token < tokens)


@triton.jit
def _count(row_map: Ptr, token: Int, slots: Int, FROM_MASK: tl.constexpr) -> Int:
    return tl.minimum(tl.load(row_map + token * (2 * slots + 1) + 2 * slots), slots) if FROM_MASK else slots


@triton.jit
def _route(row_map: Ptr, token: Int, slot: Int, tokens: Int, slots: Int, FROM_MASK: tl.constexpr) -> tuple[Int, Int]:
    """The row of one of a token's slots, and the column of its probability."""
    if FROM_MASK:
        entry = row_map + token * (2 * slots + 1) + slot
        row, column = tl.load(entry), tl.load(entry + slots)
    else:
        row, column = tl.load(row_map + tl.cast(slot, tl.int64) * tokens + token), slot
    return row.to(tl.int64), column


@triton.jit(do_not_specialize=["tokens", "rows", "slots"])
def scatter(
    x: Ptr, row_map: Ptr, used: Ptr, probs: Ptr, merged: Ptr, out: Ptr, dots: Ptr, tokens: Int, rows: Int, slots: Int,
    width: Int, FROM_MASK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Copies a token to its rows. `probs` weights it, and `dots` then gets its products with rows of `merged`."""
    token = tl.program_id(0).to(tl.int64)
    for slot in range(_count(row_map, token, slots, FROM_MASK)):
        row, column = _route(row_map, token, slot, tokens, slots, FROM_MASK)
        if (row >= 0) & (row < rows) & (column >= 0) & (column < slots):
            dot = tl.zeros([BLOCK], tl.float32)
            for first in range(0, width, BLOCK):
                channel = first + tl.arange(0, BLOCK)
                value = tl.load(x + token * width + channel, channel < width, 0.0)
                if probs is not None:
                    other = tl.load(merged + row * width + channel, channel < width, 0.0)
                    dot += value.to(tl.float32) * other.to(tl.float32)
                    value = value.to(tl.float32) * tl.load(probs + token * slots + column).to(tl.float32)
                tl.store(out + row * width + channel, value, channel < width)
            if probs is not None:
                tl.store(dots + token * slots + column, tl.sum(dot))
    # The rows in use come first. Clearing only the others saves a pass over the whole result.
    for spare in range(tl.load(used) + token, rows, tokens):
        for first in range(0, width, BLOCK):
            channel = first + tl.arange(0, BLOCK)
            tl.store(out + spare * width + channel, 0.0, channel < width)


@triton.jit(do_not_specialize=["tokens", "rows", "slots"])
def gather(
    x: Ptr, row_map: Ptr, probs: Ptr, out: Ptr, tokens: Int, rows: Int, slots: Int, width: Int,
    FROM_MASK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total, furthest = tl.zeros([BLOCK], tl.float32), tl.full([], -1, tl.int64)
    for slot in range(_count(row_map, token, slots, FROM_MASK)):
        row, column = _route(row_map, token, slot, tokens, slots, FROM_MASK)
        routed = (row >= 0) & (column >= 0) & (column < slots)
        furthest = tl.maximum(furthest, row)
        value = tl.load(x + row * width + channel, routed & (row < rows) & (channel < width), 0.0).to(tl.float32)
        if probs is not None:
            value *= tl.load(probs + token * slots + column, routed, 0.0).to(tl.float32)
        total += tl.where(routed, value, 0.0)
    tl.store(out + token * width + channel, total, channel < width)
    ensure(furthest < rows, "moe_unpermute: expected inp with every row that row_id_map names")


@ingot.op("ingot::moe_map")
def moe_map(routing: Tensor, rows: int, from_mask: bool) -> Tensor:
    """Rows are ordered by expert and then by token. Those from `rows` on are dropped."""
    tokens, slots = routing.shape
    if not from_mask:
        order = routing.flatten().argsort(stable=True)
        ranks = torch.arange(tokens * slots, dtype=torch.int32, device=routing.device)
        places = torch.empty_like(ranks).scatter_(0, order, ranks.where(ranks < rows, -1))
        return dense(places.view(tokens, slots).t()).view(tokens * slots)
    chosen = dense(routing.t() != 0).view(slots * tokens)
    out = routing.new_empty((tokens, 2 * slots + 1), dtype=torch.int32)
    block = power_over(int(slots))
    together = max(1, 1024 // block)
    launch(
        pack_map, (cdiv(tokens, together),), dense(routing), chosen.cumsum(0, dtype=torch.int32), out, tokens, rows,
        slots, TOKENS=together, BLOCK=block, debug=True, sanitize_overflow=False,
    )  # fmt: skip
    return out


def _slots(row_map: Tensor, tokens: Size) -> Size:
    return row_map.shape[1] // 2 if row_map.dim() == 2 else row_map.shape[0] // torch.sym_max(tokens, 1)


def _scatter(
    x: Tensor, row_map: Tensor, rows: Size, probs: Tensor | None, merged: Tensor | None, dots: Tensor | None
) -> Tensor:
    (tokens, width), from_mask = x.shape, row_map.dim() == 2
    if isinstance(tokens, int) and tokens == 0:
        return x.new_zeros((rows, width))
    out = x.new_empty((rows, width))
    used = (row_map[:, -1] if from_mask else row_map >= 0).sum()
    launch(
        scatter, (tokens,), dense(x), dense(row_map), used, probs, merged, out, dots, tokens, rows,
        _slots(row_map, tokens), width, FROM_MASK=from_mask, BLOCK=block_for(width, 128, 2048),
    )  # fmt: skip
    return out


@ingot.op("ingot::moe_spread")
def moe_spread(x: Tensor, row_map: Tensor, rows: int) -> Tensor:
    return _scatter(x, row_map, rows, None, None, None)


@ingot.op("ingot::moe_merge")
def moe_merge(x: Tensor, row_map: Tensor, probs: Tensor | None, tokens: int) -> Tensor:
    rows, width = x.shape
    out, block = x.new_empty((tokens, width)), block_for(width, 128, 2048)
    launch(
        gather, (tokens, cdiv(width, block)), dense(x), dense(row_map), None if probs is None else dense(probs), out,
        tokens, rows, _slots(row_map, tokens), width, FROM_MASK=row_map.dim() == 2, BLOCK=block,
        debug=True, sanitize_overflow=False,
    )  # fmt: skip
    return out


@ingot.op("ingot::moe_merge_backward")
def moe_merge_backward(grad: Tensor, x: Tensor, row_map: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
    dots = probs.new_zeros(probs.shape)
    return _scatter(grad, row_map, x.shape[0], dense(probs), dense(x), dots), dots


def _remember_spread(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.tokens = inputs[0].shape[0]


def _spread_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return moe_merge(grad, ctx.saved_tensors[0], None, ctx.tokens), None, None


def _remember_merge(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, row_map, probs, _ = inputs
    ctx.save_for_backward(None if probs is None else x, row_map, probs)
    ctx.rows = x.shape[0]


def _merge_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, row_map, probs = ctx.saved_tensors
    if probs is None:
        return moe_spread(grad, row_map, ctx.rows), None, None, None
    dx, dprobs = moe_merge_backward(grad, x, row_map, probs)
    return dx, None, dprobs, None


moe_spread.register_autograd(_spread_gradient, setup_context=_remember_spread)
moe_merge.register_autograd(_merge_gradients, setup_context=_remember_merge)
