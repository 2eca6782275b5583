"""FP8 with delayed scaling. A tensor's slot is a row of fp32: its scale, then its history, the newest amax first."""

import torch
import triton
import triton.language as tl
from torch import Tensor

import ingot
from ingot._compiler.kernels.signature import Float, Int, Ptr, Tile
from ingot._compiler.kernels.sizes import Size, cdiv, power_over
from ingot._compiler.triton.anywhere import launch

# FP8 matmuls need both sizes of the right operand in such multiples.
MULTIPLE = 16
_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


def padded(rows: Size) -> Size:
    return cdiv(rows, MULTIPLE) * MULTIPLE


@triton.jit
def _magnitude_bits(value: Tile) -> Tile:
    """Ordered as the magnitudes are, with NaN on top, where a float maximum would drop it."""
    return value.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def in_range(value: Tile, slot: Ptr, inverse: Ptr, dtype: tl.constexpr) -> Tile:
    """Scales a tile of fp32 that is 0 wherever it is masked into the range of `dtype`, and records its amax."""
    scale = tl.load(slot)
    tl.atomic_max((slot + 1).to(tl.pointer_type(tl.int32)), tl.max(_magnitude_bits(value)), sem="relaxed")
    if tl.program_id(0) == 0:
        tl.store(inverse, tl.div_rn(1.0, scale))
    limit: tl.constexpr = 448.0 if dtype == tl.float8e4nv else 57344.0
    return tl.clamp(value * scale, -limit, limit, propagate_nan=tl.PropagateNan.ALL)


@triton.jit(do_not_specialize=["length"])
def advance(
    state: Ptr, chosen: Ptr, capacity: Int, length: Int, limit: Float, shrink: Float, MOST_RECENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    slot = state + tl.program_id(0) * (capacity + 1)
    age = tl.arange(0, BLOCK)
    if chosen is not None:
        amax = tl.load(chosen + tl.program_id(0))
    elif MOST_RECENT:
        amax = tl.load(slot + 1)
    else:
        amax = tl.max(_magnitude_bits(tl.load(slot + 1 + age, age < length, 0.0))).to(tl.float32, bitcast=True)
    rolled = tl.load(slot + 1 + (age + 1) % length, (age > 0) & (age < length), 0.0)
    tl.debug_barrier()
    tl.store(slot + 1 + age, rolled, age < capacity)
    tl.store(slot, tl.minimum(tl.div_rn(limit, amax) * shrink, _LARGEST), (amax > 0) & (amax <= _LARGEST))


@ingot.op("ingot::update_scales", mutates=("state",))
def update_scales(
    state: Tensor, amax: Tensor | None, length: int, limit: float, margin: float, most_recent: bool
) -> None:
    """Sets each scale from `amax`, or else from its history, and rolls the first `length` entries of that."""
    capacity = int(state.shape[1]) - 1
    launch(
        advance, (state.shape[0],), state, amax, capacity, length, limit, 2.0**-margin,
        MOST_RECENT=most_recent, BLOCK=power_over(capacity),
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def transpose(x: Ptr, out: Ptr, rows: Int, padded_rows: Int, width: Int, BLOCK: tl.constexpr) -> None:
    across = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // across).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = (tl.program_id(0) % across).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    tile = tl.load(x + row * width + column, (row < rows) & (column < width), 0.0)
    tl.store(out + column * padded_rows + row, tile, (row < padded_rows) & (column < width))


def padded_transpose(x: Tensor) -> Tensor:
    rows, width = x.shape
    out = x.new_empty((width, padded(rows)))
    launch(transpose, (cdiv(rows, 128) * cdiv(width, 128),), x, out, rows, out.shape[1], width, BLOCK=128, num_warps=8)
    return out
