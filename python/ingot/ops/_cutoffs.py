"""Finds where top-k or top-p cuts a row, with no sort, and writes the row as cut.

One program reads a row in blocks. Element i belongs to lane i % BLOCK, so that a pass over the row needs no exchange
between threads until its end. NaN counts as minus infinity.
"""

import triton
import triton.language as tl

from ingot._compiler.kernels.signature import Float, Int, Ptr, Tile
from ingot._compiler.triton.checks import ensure

LOWEST = tl.constexpr(float("-inf"))
STAGES = tl.constexpr(4)


@triton.jit
def of_row(value: Ptr, row: Int) -> Tile:
    """A setting that is either one number, or a tensor with one for each row."""
    if value.dtype.is_ptr():
        value = tl.load(value + row)
    return value


@triton.jit
def read(x: Ptr, at: Tile, width: Int) -> Tile:
    value = tl.load(x + at, at < width, LOWEST).to(tl.float32)
    return tl.where(value == value, value, LOWEST)


@triton.jit
def read_probs(x: Ptr, at: Tile, width: Int, least: Tile) -> tuple[Tile, Tile]:
    """Like `read`, with 0 for what is missing, and each lane's least value so far."""
    value = tl.load(x + at, at < width, 0.0).to(tl.float32)
    value = tl.where(value == value, value, 0.0)
    return value, tl.minimum(least, value)


@triton.jit
def check_probs(least: Tile) -> None:
    ensure(least >= 0, "sampling: expected probs that are not negative. For logits, use a _logits function")


@triton.jit
def _rank(value: Float) -> Int:
    """An integer that orders floats, and in which neighbouring floats are neighbours."""
    bits = value.to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64)


@triton.jit
def _unrank(rank: Int) -> Float:
    bits = rank.to(tl.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _measure(value: Tile, pivot: Float, BY_MASS: tl.constexpr) -> Tile:
    return tl.where(value >= pivot, tl.maximum(value, 0.0), 0.0) if BY_MASS else (value >= pivot).to(tl.int32)


@triton.jit
def largest(x: Ptr, width: Int, BLOCK: tl.constexpr) -> Float:
    top = tl.full([BLOCK], LOWEST, tl.float32)
    for start in tl.range(0, width, BLOCK, num_stages=STAGES):
        top = tl.maximum(top, read(x, start + tl.arange(0, BLOCK), width))
    return tl.max(top, 0)


@triton.jit
def _bisect_row(x: Ptr, width: Int, low: Int, high: Int, goal: Tile, BY_MASS: tl.constexpr, BLOCK: tl.constexpr) -> Int:
    """Each pass halves the range of ranks, and then draws its new end in to a value that the row holds."""
    while low < high:
        middle = (low + high + 1) >> 1
        pivot = _unrank(middle)
        sums = tl.zeros([BLOCK], goal.dtype)
        above, below = tl.full([BLOCK], -LOWEST, tl.float32), tl.full([BLOCK], LOWEST, tl.float32)
        for start in tl.range(0, width, BLOCK, num_stages=STAGES):
            value = read(x, start + tl.arange(0, BLOCK), width)
            sums += _measure(value, pivot, BY_MASS)
            above = tl.where(value >= pivot, tl.minimum(above, value), above)
            below = tl.where(value < pivot, tl.maximum(below, value), below)
        reached = tl.sum(sums, 0)
        if reached >= goal:
            low = tl.maximum(middle, _rank(tl.min(above, 0)))
            high = tl.where(reached == goal, low, high)
        else:
            high = tl.minimum(middle - 1, _rank(tl.max(below, 0)))
    return low


@triton.jit
def _inserted(best: Tile, value: Tile) -> Tile:
    """`best` is a tuple of each lane's largest values, in falling order."""
    merged: Tile = (tl.maximum(best[0], value),)
    for place in tl.static_range(1, len(best)):
        merged += (tl.maximum(best[place], tl.minimum(best[place - 1], value)),)
    return merged


@triton.jit
def cutoff(
    x: Ptr, width: Int, limit: Tile, BY_MASS: tl.constexpr, BLOCK: tl.constexpr, KEPT: tl.constexpr
) -> tuple[Float, Float]:
    """The floor of the fewest largest values that reach `limit`, a count or a share of the mass; and the largest.

    One pass keeps the KEPT largest values of each lane, and a search among those gives a floor. That is the answer
    unless some lane's next value reaches it, which is rare while few values are kept.
    """
    best: Tile = ()
    for _ in tl.static_range(KEPT + 1):
        best += (tl.full([BLOCK], LOWEST, tl.float32),)
    mass = tl.zeros([BLOCK], tl.float32)
    for start in tl.range(0, width, BLOCK, num_stages=STAGES):
        value = read(x, start + tl.arange(0, BLOCK), width)
        mass += tl.maximum(value, 0.0)
        best = _inserted(best, value)
    top = tl.max(best[0], 0)
    if BY_MASS:
        goal, cuts = limit.to(tl.float32) * tl.sum(mass, 0), limit < 1
    else:
        goal, cuts = limit.to(tl.int32), (limit > 0) & (limit < width)
    low = _rank(tl.full([], LOWEST, tl.float32))
    if cuts:
        high = _rank(top)
        while low < high:
            middle = (low + high + 1) >> 1
            pivot = _unrank(middle)
            sums = _measure(best[0], pivot, BY_MASS)
            for place in tl.static_range(1, KEPT):
                sums += _measure(best[place], pivot, BY_MASS)
            reached = tl.sum(sums, 0)
            low = tl.where(reached >= goal, middle, low)
            high = tl.where(reached > goal, high, tl.where(reached == goal, middle, middle - 1))
        missed = tl.max(best[KEPT], 0)
        if missed >= _unrank(low):
            # Above `missed` the lanes had every value. Two ranks get past it even where it is -0.
            low = _bisect_row(x, width, low, tl.minimum(_rank(missed) + 2, _rank(top)), goal, BY_MASS, BLOCK)
    return _unrank(low), top


@triton.jit(do_not_specialize=["limit"])
def cut_rows(
    x: Ptr, out: Ptr, limit: Ptr, stride: Int, width: Int,
    BY_MASS: tl.constexpr, LOGITS: tl.constexpr, BLOCK: tl.constexpr, KEPT: tl.constexpr,
) -> None:  # fmt: skip
    """Logits below the cut become minus infinity. Probabilities below it become 0, and the others sum to 1."""
    row = tl.program_id(0).to(tl.int64)
    x += row * stride
    floor, _ = cutoff(x, width, of_row(limit, row), BY_MASS, BLOCK, KEPT)
    if not LOGITS:
        sums, least = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        for start in tl.range(0, width, BLOCK, num_stages=STAGES):
            prob, least = read_probs(x, start + tl.arange(0, BLOCK), width, least)
            sums += tl.where(prob >= floor, prob, 0.0)
        check_probs(least)
        total = tl.sum(sums, 0)
        total = tl.where(total > 0, total, 1.0)
    for start in tl.range(0, width, BLOCK, num_stages=STAGES):
        at = start + tl.arange(0, BLOCK)
        # NaN stays, so that a later check_nan still finds it.
        value = tl.load(x + at, at < width, 0.0).to(tl.float32)
        value = tl.where(value < floor, LOWEST, value) if LOGITS else tl.where(value < floor, 0.0, value / total)
        tl.store(out + row * width + at, value, at < width)
