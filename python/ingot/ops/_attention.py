"""Attention of one query for each sequence over a paged cache, with long sequences split among programs.

The grid follows from shapes alone, and the kernels share out the work from the page table. So one launch, or one CUDA
graph, serves any table. There are `batch + spare` places. A sequence owns one of them, and a share of the spare ones
that is in proportion to its pages; its first place is `sequence + pages before it * spare // all pages`.

With no table, each sequence is one page, the one of its own number, and owns `1 + spare // batch` places.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ingot._compiler.kernels.signature import Float, Int, Ptr, Tile
from ingot._compiler.kernels.sizes import Size, cdiv, known
from ingot._compiler.triton.anywhere import launch
from ingot._compiler.triton.checks import ensure
from ingot.ops._arguments import ASSERTING, block_over, fixed

MAX_HEAD = 512
# A part with fewer keys would spend more time on starting, and on being joined, than on them.
LEAST_KEYS = 256
# About eight for each SM of a large GPU, so that the last few to finish are a small part of the work.
_PROGRAMS = 1024
# A block of keys, and one of values. Two of each are in flight, and three programs fit an SM of an H100.
_BLOCK_BYTES = 16384

_LEAST_KEYS = tl.constexpr(LEAST_KEYS)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _owner(indptr: Ptr, place: Int, batch: Int, spare: Int) -> Int:
    """The last sequence whose first place is not after `place`."""
    origin = tl.load(indptr)
    pages = tl.maximum(tl.load(indptr + batch) - origin, 1).to(tl.int64)
    count = 0
    # A sequence's first place is between its own number and that plus `spare`.
    first, end = tl.maximum(place - spare, 0).to(tl.int32), tl.minimum(place + 1, batch).to(tl.int32)
    for start in range(first, end, 128):
        sequence = start + tl.arange(0, 128)
        before = (tl.load(indptr + sequence, sequence < end, 0) - origin).to(tl.int64)
        count += tl.sum(((sequence < end) & (before * spare < (place + 1 - sequence) * pages)).to(tl.int32), 0)
    return tl.maximum(first + count - 1, 0)


@triton.jit
def _layout(
    indptr: Ptr, last: Ptr, sequence: Int, batch: Int, spare: Int, window: Int, PAGE: tl.constexpr
) -> tuple[Int, Int, Int, Int]:
    """A sequence's first place, how many places it uses, and the range of keys that its query sees."""
    origin, start = tl.load(indptr), tl.load(indptr + sequence)
    pages = tl.maximum(tl.load(indptr + batch) - origin, 1).to(tl.int64)
    own = tl.load(indptr + sequence + 1) - start
    end = tl.where(own > 0, (own - 1) * PAGE + tl.load(last + sequence), 0).to(tl.int32)
    begin = tl.where(window < 0, 0, tl.maximum(end - 1 - window, 0)).to(tl.int32)
    share = tl.cdiv(own.to(tl.int64) * spare, pages).to(tl.int32)
    parts = tl.maximum(tl.minimum(share, tl.cdiv(end - begin, _LEAST_KEYS)), 1)
    return sequence + ((start - origin).to(tl.int64) * spare // pages).to(tl.int32), parts, begin, end


@triton.jit
def _layout_of_page(last: Ptr, sequence: Int, batch: Int, spare: Int, window: Int) -> tuple[Int, Int, Int, Int]:
    """As `_layout`, with no table."""
    end, share = tl.load(last + sequence).to(tl.int32), (1 + spare // batch).to(tl.int32)
    begin = tl.where(window < 0, 0, tl.maximum(end - 1 - window, 0)).to(tl.int32)
    return sequence * share, tl.maximum(tl.minimum(share, tl.cdiv(end - begin, _LEAST_KEYS)), 1), begin, end


@triton.jit
def _is_sound(indptr: Ptr, last: Ptr, sequence: Int, entries: Int, PAGE: tl.constexpr) -> Int:
    start, stop, filled = tl.load(indptr + sequence), tl.load(indptr + sequence + 1), tl.load(last + sequence)
    return (start >= 0) & (start <= stop) & (stop <= entries) & (filled >= 0) & (filled <= PAGE)


@triton.jit
def _check_pages(table: Ptr, first: Int, end: Int, pages: Int) -> Int:
    """Checking here keeps the main loop free of it, and brings the entries into the cache."""
    inside = tl.full([128], 1, tl.int32)
    for start in range(first, end, 128):
        entry = start + tl.arange(0, 128)
        page = tl.load(table + entry, entry < end, 0)
        inside = tl.where((page >= 0) & (page < pages), inside, 0)
    sound = tl.min(inside, 0) != 0
    ensure(sound, "paged decode: a page index is outside the cache")
    return sound


@triton.jit
def _capped(score: Tile, cap: Float) -> Tile:
    """cap * tanh(score / cap). The quotient of exponentials loses its digits near zero, where the series has them."""
    x = score / cap
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return cap * tl.where(square < 1 / 32, series, 1 - 2 / (tl.exp2(x * (2 * _LOG2_E)) + 1))


@triton.jit(do_not_specialize=["batch", "spare", "window", "entries", "pages"])
def _decode_pages(
    q: Ptr, k: Ptr, v: Ptr, indptr: Ptr, indices: Ptr, last: Ptr, out: Ptr, lse: Ptr, part_out: Ptr, part_lse: Ptr,
    bias: Ptr, bias0: Int, bias1: Int, bias2: Int,
    q0: Int, q1: Int, q2: Int, k0: Int, k1: Int, k2: Int, k3: Int, v0: Int, v1: Int, v2: Int, v3: Int,
    batch: Int, spare: Int, window: Int, entries: Int, pages: Int, scale: Float, cap: Float, v_scale: Float,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE: tl.constexpr, D: tl.constexpr,
    BLOCK_G: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one place, and the query heads that share one head of keys. Sums of scores are in base 2."""
    # Heads vary fastest, so programs that run together read the same pages.
    TILES: tl.constexpr = (GROUP + BLOCK_G - 1) // BLOCK_G
    tile, kv_head = tl.program_id(0) % TILES, (tl.program_id(0) // TILES % KV_HEADS).to(tl.int64)
    place = tl.program_id(0) // (TILES * KV_HEADS)
    if indptr is None:
        sequence = place // (1 + spare // batch).to(tl.int32)
        first_place, parts, begin, length = _layout_of_page(last, sequence, batch, spare, window)
    else:
        sequence = _owner(indptr, place, batch, spare)
        first_place, parts, begin, length = _layout(indptr, last, sequence, batch, spare, window, PAGE)
        # In a table that does not rise, a sequence may own no place. So each is also checked by that of its number.
        sound = _is_sound(indptr, last, sequence, entries, PAGE) & (place >= first_place)
        sound &= _is_sound(indptr, last, tl.minimum(place, batch - 1), entries, PAGE)
        ensure(sound, "paged decode: indptr or last_page_len is out of range")
        if ~sound:
            return
    if place - first_place >= parts:
        return
    share = tl.cdiv(tl.cdiv(length - begin, parts), BLOCK_N) * BLOCK_N
    begin += (place - first_place) * share
    end = tl.minimum(begin + share, length)

    member, d = tile * BLOCK_G + tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_D)
    head, wide = kv_head * GROUP + member, d.to(tl.int64)[None, :]
    kept = (member < GROUP)[:, None] & (d < D)[None, :]
    query = tl.load(q + sequence.to(tl.int64) * q0 + head[:, None] * q1 + wide * q2, kept, 0.0)
    if indptr is not None:
        indices += tl.load(indptr + sequence)
        end = tl.where(_check_pages(indices, begin // PAGE, tl.cdiv(end, PAGE), pages), end, begin)

    acc = tl.zeros([BLOCK_G, BLOCK_D], tl.float32)
    top = tl.full([BLOCK_G], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_G], tl.float32)
    for block in range(begin, end, BLOCK_N):
        key = block + tl.arange(0, BLOCK_N)
        if indptr is None:
            page, slot = sequence.to(tl.int64), key.to(tl.int64)[:, None]
        else:
            at = key.to(tl.uint32)
            page = tl.load(indices + (at // PAGE).to(tl.int32), key < end, 0).to(tl.int64)[:, None]
            slot = (at % PAGE).to(tl.int64)[:, None]
        inside = (key < end)[:, None] & (d < D)[None, :]
        keys = tl.load(k + kv_head * k2 + page * k0 + slot * k1 + wide * k3, inside, 0.0)
        values = tl.load(v + kv_head * v2 + page * v0 + slot * v1 + wide * v3, inside, 0.0)
        score = tl.dot(query, tl.trans(keys.to(query.dtype)), input_precision="ieee")
        score = score * (scale * _LOG2_E) if cap is None else _capped(score * scale, cap) * _LOG2_E
        if bias is not None:
            added = bias + sequence.to(tl.int64) * bias0 + head[:, None] * bias1 + key[None, :] * bias2
            score += tl.load(added, (member < GROUP)[:, None] & (key < end)[None, :], 0.0).to(tl.float32) * _LOG2_E
        score = tl.where((key < end)[None, :], score, float("-inf"))
        new_top = tl.maximum(top, tl.max(score, 1))
        weight, fade = tl.exp2(score - new_top[:, None]), tl.exp2(top - new_top)
        total = total * fade + tl.sum(weight, 1)
        top = new_top
        acc = tl.dot(weight.to(query.dtype), values.to(query.dtype), acc * fade[:, None], input_precision="ieee")

    total = tl.where(total == 0, 1.0, total)
    acc *= (v_scale / total)[:, None]
    if parts == 1:
        row = sequence.to(tl.int64) * (KV_HEADS * GROUP) + head
        tl.store(out + row[:, None] * D + d[None, :], acc, kept)
        tl.store(lse + row, top + tl.log2(total), member < GROUP)
    else:
        row = place.to(tl.int64) * (KV_HEADS * GROUP) + head
        tl.store(part_out + row[:, None] * D + d[None, :], acc, kept)
        tl.store(part_lse + row, top + tl.log2(total), member < GROUP)


@triton.jit(do_not_specialize=["batch", "spare", "window"])
def _join_parts(
    part_out: Ptr, part_lse: Ptr, indptr: Ptr, last: Ptr, out: Ptr, lse: Ptr, batch: Int, spare: Int, window: Int,
    HEADS: tl.constexpr, PAGE: tl.constexpr, D: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    sequence, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    if indptr is None:
        first_place, parts, _, _ = _layout_of_page(last, sequence, batch, spare, window)
    else:
        first_place, parts, _, _ = _layout(indptr, last, sequence, batch, spare, window, PAGE)
    # A table that failed its check may give places that do not exist.
    if (parts == 1) | (first_place < 0) | (parts > batch + spare - first_place):
        return
    d = tl.arange(0, BLOCK_D)
    acc = tl.zeros([BLOCK_D], tl.float32)
    top, total = float("-inf"), 0.0
    # Only the last parts can be empty, so `top` is finite from the first block on.
    for start in range(0, parts, BLOCK_P):
        part = start + tl.arange(0, BLOCK_P)
        row = (first_place + part).to(tl.int64) * HEADS + head
        sums = tl.load(part_lse + row, part < parts, float("-inf"))
        means = tl.load(part_out + row[:, None] * D + d[None, :], (part < parts)[:, None] & (d < D)[None, :], 0.0)
        new_top = tl.maximum(top, tl.max(sums, 0))
        weight, fade = tl.exp2(sums - new_top), tl.exp2(top - new_top)
        acc = acc * fade + tl.sum(means * weight[:, None], 0)
        total = total * fade + tl.sum(weight, 0)
        top = new_top
    tl.store(out + tl.program_id(0).to(tl.int64) * D + d, acc / total, d < D)
    tl.store(lse + tl.program_id(0), top + tl.log2(total))


def spare_places(kv_heads: Size, keys: Size) -> Size:
    """Enough to fill a GPU, but no more than `keys` keys can use."""
    return torch.sym_min(cdiv(_PROGRAMS, fixed(kv_heads)), cdiv(keys, LEAST_KEYS))


def attend(
    q: Tensor, k: Tensor, v: Tensor, tables: tuple[Tensor | None, Tensor | None, Tensor], out: Tensor, lse: Tensor,
    *, spare: Size, window: Size, scale: Any, cap: Any, v_scale: Any, bias: Tensor | None = None,
) -> None:  # fmt: skip
    """Fills the dense `out` and `lse`. `k` and `v` are [page, slot, head, channel]. With no `spare`, nothing splits.

    Where `tables` has only the lengths, nothing checks them, and `spare` is a multiple of the batch. `bias` is added
    to the scores, and is [sequence, head, key].
    """
    indptr, indices, last = tables
    batch, heads, width = q.shape[0], fixed(q.shape[1]), fixed(q.shape[2])
    page_size, kv_heads = fixed(k.shape[1]), fixed(k.shape[2])
    group, block_d = heads // kv_heads, block_over(width, 16)
    # Up to 32 rows, Triton multiplies with mma.sync, which the calls of the assertions do not slow as they do wgmma.
    block_g = min(block_over(group, 16), 32 if block_d <= 128 else 16)
    block_n = min(max(_BLOCK_BYTES // (block_d * q.element_size()), 16), 256 // q.element_size())
    split = not known(spare == 0)
    places = batch + spare
    part_out = q.new_empty((places if split else 1, heads, width), dtype=torch.float32)
    part_lse = q.new_empty((places if split else 1, heads), dtype=torch.float32)
    launch(
        _decode_pages, (torch.sym_min(batch, 1) * places * kv_heads * cdiv(group, block_g),),
        q, k, v, indptr, indices, last, out, lse, part_out, part_lse,
        bias, *((0, 0, 0) if bias is None else bias.stride()), *q.stride(), *k.stride(), *v.stride(),
        batch, spare, window, 0 if indices is None else indices.shape[0], k.shape[0], scale, cap, v_scale,
        KV_HEADS=kv_heads, GROUP=group, PAGE=page_size, D=width, BLOCK_G=block_g, BLOCK_N=block_n, BLOCK_D=block_d,
        # The page numbers take two of the stages, and the keys and values the other two.
        num_stages=(3 if indices is None else 5) if block_n * block_d * q.element_size() <= _BLOCK_BYTES else 1,
        **({} if indices is None else ASSERTING),
    )  # fmt: skip
    if split:
        launch(
            _join_parts, (batch * heads,), part_out, part_lse, indptr, last, out, lse, batch, spare, window,
            HEADS=heads, PAGE=page_size, D=width, BLOCK_P=max(4096 // block_d, 8), BLOCK_D=block_d,
        )  # fmt: skip
