"""A stable merge sort of rows of any length, in a bounded number of launches."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ingot._compiler.kernels.signature import Int, Ptr
from ingot._compiler.kernels.sizes import Size, cdiv, dense, known

# How many sorted runs each pass merges into one, starting from single elements. The last takes all that are left.
_FANS = (32, 8, 4, 4, 4, 4, 4, 4, 8, 8, 2**30)
_BLOCK = 128


def sort_keys(x: Tensor, descending: bool = False) -> Tensor:
    """Integers that are ordered as PyTorch sorts `x`: zeros of both signs are equal, and NaN is above all."""
    if x.is_floating_point():
        wide = x.dtype == torch.float64
        x = x if wide else x.float()
        bits = x.view(torch.int64 if wide else torch.int32)
        top = torch.iinfo(bits.dtype).max
        keys = torch.where(bits < 0, -(bits & top), bits).masked_fill(x.isnan(), top)
    elif x.dtype == torch.uint64:
        keys = x.view(torch.int64) ^ torch.iinfo(torch.int64).min
    else:
        keys = x.to(torch.int64 if x.dtype in (torch.int64, torch.uint32) else torch.int32)
    return ~keys if descending else keys


@triton.jit(do_not_specialize=["lanes", "length", "limit", "span", "fan", "steps"])
def merge_runs(
    keys: Ptr, origins: Ptr, next_keys: Ptr, next_origins: Ptr, order: Ptr,
    lanes: Int, length: Int, limit: Int, span: Int, fan: Int, steps: Int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each `span` elements of a row are a sorted run, of which only the first `limit` are kept.

    An element finds its place among `fan` runs by a binary search in each. The pass that leaves one run writes `order`.
    """
    span = span.to(tl.int64)
    runs, width = tl.cdiv(length, span), tl.minimum(limit, span)
    # Division is far cheaper in 32 bits, so the lanes are numbered in the type that their count came in.
    lane = tl.program_id(0).to(lanes.dtype) * BLOCK + tl.arange(0, BLOCK)
    runs, width = runs.to(lanes.dtype), width.to(lanes.dtype)
    row, run, place = (lane // width // runs).to(tl.int64), lane // width % runs, lane % width
    at = run * span + place
    live = (lane < lanes) & (at < length)
    key = tl.load(keys + row * length + at, live, 0)
    first = run // fan * fan

    ahead = tl.zeros([BLOCK, 4], tl.int32)
    for chunk in range(0, tl.minimum(runs, fan), 4):
        other = first[:, None] + chunk + tl.arange(0, 4)[None, :]
        size = tl.minimum(width, length - other * span).to(tl.int32)
        size = tl.where(live[:, None] & (other != run[:, None]), size, 0)
        before_run = keys + row[:, None] * length + other * span - 1
        wins_ties = other < run[:, None]
        count = tl.zeros([BLOCK, 4], tl.int32)
        for step in range(steps):
            probe = count + (1 << (steps - 1 - step))
            probed = tl.load(before_run + probe, probe <= size, 0)
            precedes = (probed < key[:, None]) | (wins_ties & (probed == key[:, None]))
            count = tl.where((probe <= size) & precedes, probe, count)
        ahead += count
    rank = place + tl.sum(ahead.to(tl.int64), 1)

    origin = at if origins is None else tl.load(origins + row * length + at, live, 0)
    kept = live & (rank < limit)
    tl.store(order + row * limit + rank, origin, kept & (runs <= fan))
    if next_keys is not None:
        target = row * length + first * span + rank
        tl.store(next_keys + target, key, kept & (runs > fan))
        tl.store(next_origins + target, origin, kept & (runs > fan))


def sorted_order(x: Tensor, descending: bool = False, limit: Size = None) -> Tensor:
    """The indices that sort the last axis of `x` stably, or only the first `limit` of them."""
    *lead, length = x.shape
    limit = length if limit is None else limit
    rows = math.prod(lead)
    order = x.new_empty([*lead, limit], dtype=torch.int64)
    keys, origins = dense(sort_keys(x, descending)), None
    span = 1
    for fan in _FANS:
        last = fan == _FANS[-1] or known(length <= span * fan)
        next_keys = keys if last else keys.new_empty(rows * length)
        next_origins = None if last else order.new_empty(rows * length)
        width = torch.sym_min(limit, span)
        # A pass over rows that are already one run gets an empty grid.
        needed = 1 if span == 1 else torch.sym_min(length // (span + 1), 1)
        lanes = rows * cdiv(length, span) * width
        merge_runs[(cdiv(lanes, _BLOCK) * needed,)](
            keys, origins, None if last else next_keys, next_origins, order,
            lanes, length, limit, span, fan, (width if isinstance(width, int) else span).bit_length(), BLOCK=_BLOCK,
        )  # fmt: skip
        if last:
            break
        keys, origins, span = next_keys, next_origins, span * fan
    return order
