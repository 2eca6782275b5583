"""Draws one token from each row, with the filters applied as the row is read."""

import triton
import triton.language as tl

from ingot._compiler.kernels.signature import Float, Int, Ptr, Tile
from ingot._compiler.triton.checks import ensure
from ingot.ops._cutoffs import LOWEST, STAGES, check_probs, cutoff, largest, of_row, read, read_probs


@triton.jit
def _weight(value: Tile, top: Float, LOGITS: tl.constexpr) -> Tile:
    if LOGITS:
        # Where the largest logit is infinite, the difference is NaN for the very values that should be drawn.
        weight = tl.where(value == LOWEST, 0.0, tl.where(value == top, 1.0, tl.exp(value - top)))
    else:
        weight = tl.maximum(value, 0.0)
    return weight


@triton.jit
def _pick(weights: Tile, bits: Int) -> Int:
    """An index, in proportion to the weights. However the scan rounds, it is one whose weight is positive."""
    index = tl.arange(0, weights.shape[0])
    ends = tl.cumsum(weights, 0)
    point = (bits.to(tl.uint32) >> 8).to(tl.float32) * (1 / 2**24) * tl.sum(weights, 0)
    # The first that ends past the point ranks highest; failing that, the last.
    rank = tl.max(tl.where(weights > 0, tl.where(ends > point, 2 * weights.shape[0] - 1 - index, index), 0), 0)
    return tl.where(rank < weights.shape[0], rank, 2 * weights.shape[0] - 1 - rank)


@triton.jit
def _key(value: Ptr, step: Int, sample: Int) -> Int:
    return of_row(value, sample * step).to(tl.int64)


@triton.jit
def draw(
    x: Ptr, width: Int, top_k: Ptr, top_p: Ptr, min_p: Ptr, key: Int, counter: Int, sample: Int,
    LOGITS: tl.constexpr, JOINT: tl.constexpr, BLOCK: tl.constexpr, KEPT: tl.constexpr, DEPTH: tl.constexpr,
) -> tuple[Int, Int]:  # fmt: skip
    """A token from the row at `x`, and whether that row had a finite, positive mass.

    A draw picks a lane by the lanes' sums, and then one of that lane's DEPTH values.

    Top-p needs no cutoff. A candidate is in the set if the larger values hold less than p of the mass. If they hold
    more, then the whole set is among them, and the pass that found that out has the sums for the next draw.
    """
    lane = tl.arange(0, BLOCK)

    floor, top = tl.full([], LOWEST, tl.float32), tl.full([], -LOWEST, tl.float32)
    if top_k is not None:
        floor, top = cutoff(x, width, of_row(top_k, sample), False, BLOCK, KEPT)
    elif LOGITS or min_p is not None:
        top = largest(x, width, BLOCK)
    if min_p is not None:
        floor = top * tl.minimum(of_row(min_p, sample).to(tl.float32), 1.0)

    sums, whole = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    least = tl.zeros([BLOCK], tl.float32)
    for start in tl.range(0, width, BLOCK, num_stages=STAGES):
        if LOGITS:
            value = read(x, start + lane, width)
        else:
            value, least = read_probs(x, start + lane, width, least)
        weight = _weight(value, top, LOGITS)
        whole += weight
        sums += tl.where(value >= floor, weight, 0.0)
    if not LOGITS:
        check_probs(least)
    total = tl.sum(sums, 0)
    sound = (total > 0) & (total < -LOWEST)
    if top_p is not None:
        share = of_row(top_p, sample).to(tl.float32)
        goal = share * (tl.sum(whole, 0) if JOINT else total)

    token, attempt, searching = 0, tl.zeros([], tl.uint32), sound
    beaten = tl.full([], LOWEST, tl.float32)
    while searching:
        bits, more_bits, _, _ = tl.philox(
            key, counter.to(tl.uint32), (counter >> 32).to(tl.uint32), sample.to(tl.uint32), attempt
        )
        chosen = _pick(sums, bits)
        column = read(x, chosen + tl.arange(0, DEPTH) * BLOCK, width)
        allowed = (column >= floor) & (column > beaten)
        token = chosen + _pick(tl.where(allowed, _weight(column, top, LOGITS), 0.0), more_bits) * BLOCK
        searching = False
        if top_p is not None:
            beaten = read(x, token, width)
            if (share < 1) & (beaten < top):
                sums = tl.zeros([BLOCK], tl.float32)
                for start in tl.range(0, width, BLOCK, num_stages=STAGES):
                    larger = read(x, start + lane, width)
                    sums += tl.where(larger > beaten, _weight(larger, top, LOGITS), 0.0)
                ahead = tl.sum(sums, 0)
                searching = (ahead > 0) & (ahead >= goal)
        attempt += 1
    return token, sound


@triton.jit(do_not_specialize=["top_k", "top_p", "min_p", "seed", "offset", "seed_step", "offset_step", "rows"])
def draw_tokens(
    x: Ptr, indices: Ptr, out: Ptr, valid: Ptr, top_k: Ptr, top_p: Ptr, min_p: Ptr, seed: Ptr, offset: Ptr,
    seed_step: Int, offset_step: Int, rows: Int, stride: Int, width: Int,
    LOGITS: tl.constexpr, JOINT: tl.constexpr, RETURN_VALID: tl.constexpr, BLOCK: tl.constexpr, KEPT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    sample = tl.program_id(0).to(tl.int64)
    row = sample
    if indices is not None:
        row = tl.load(indices + sample).to(tl.int64)
        exists = (row >= 0) & (row < rows)
        ensure(exists, "sampling: an index is not that of a row")
        if not exists:
            tl.store(out + sample, 0)
            return
    key, counter = _key(seed, seed_step, sample), _key(offset, offset_step, sample)
    token, sound = draw(
        x + row * stride, width, top_k, top_p, min_p, key, counter, sample, LOGITS, JOINT, BLOCK, KEPT, DEPTH
    )
    tl.store(out + sample, token)
    tl.store(valid + sample, sound)
    if not RETURN_VALID:
        ensure(sound, "sampling: expected rows with a finite, positive mass, or else return_valid=True")
