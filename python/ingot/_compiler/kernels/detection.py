"""torchvision's `nms`, `roi_align` and `deform_conv2d`."""

import itertools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ingot._compiler.kernels import cpu_order
from ingot._compiler.kernels.registry import decomposes_by_name
from ingot._compiler.kernels.signature import Int, Ptr, Tile
from ingot._compiler.kernels.sizes import Size, accumulator, cdiv, dense, require
from ingot._compiler.triton.checks import ensure

_BOXES, _CELLS = 512, 256


@triton.jit
def _divided(a: Tile, b: Tile) -> Tile:
    """Triton's own division of float32 is approximate."""
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def _box(boxes: Ptr, at: Tile, live: Tile) -> tuple[Tile, Tile, Tile, Tile]:
    first = boxes + 4 * at
    return (
        tl.load(first, live, 0),
        tl.load(first + 1, live, 0),
        tl.load(first + 2, live, 0),
        tl.load(first + 3, live, 0),
    )


@triton.jit(do_not_specialize=["count"])
def suppress_overlaps(boxes: Ptr, threshold: Ptr, kept: Ptr, count: Int, BLOCK: tl.constexpr) -> None:
    """One program. Each box that is still kept, from the best down, drops the later ones that overlap it."""
    limit = tl.load(threshold)
    for best in range(count):
        if tl.load(kept + best) != 0:
            left, top, right, bottom = _box(boxes, best, best < count)
            for begin in range(best + 1, count, BLOCK):
                at = begin + tl.arange(0, BLOCK)
                x1, y1, x2, y2 = _box(boxes, at, at < count)
                width = tl.maximum(tl.minimum(right, x2) - tl.maximum(left, x1), 0)
                height = tl.maximum(tl.minimum(bottom, y2) - tl.maximum(top, y1), 0)
                both = width * height
                share = _divided(both, (right - left) * (bottom - top) + (x2 - x1) * (y2 - y1) - both)
                tl.store(kept + at, 0, (at < count) & (share.to(limit.dtype) > limit))
        tl.debug_barrier()


@decomposes_by_name("torchvision::nms")
def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    require(boxes.dim() == 2 and scores.dim() == 1, "nms: expected a matrix of boxes and a vector of scores")
    require(boxes.shape[1] == 4, "nms: expected four numbers for each box")
    require(boxes.shape[0] == scores.shape[0], "nms: expected one score for each box")
    order = scores.argsort(descending=True, stable=True)
    kept = torch.ones_like(order, dtype=torch.int32)
    # The GPU's kernel rounds the threshold to a float, and the CPU's does not.
    limit = boxes.new_full((1,), threshold, dtype=torch.float64 if cpu_order.as_on_cpu() else torch.float32)
    ranked = dense(boxes.index_select(0, order).to(accumulator(boxes.dtype)))
    suppress_overlaps[(1,)](ranked, limit.double(), kept, order.shape[0], BLOCK=_BOXES, enable_fp_fusion=False)
    return order.masked_select(kept != 0)


@triton.jit
def _neighbours(place: Tile, size: Int) -> tuple[Tile, Tile, Tile, Tile]:
    """The pixels on both sides of a place, the second one's weight, and whether the place counts at all."""
    inside = (place >= -1) & (place <= size)
    place = tl.where(inside, tl.minimum(tl.maximum(place, 0), size - 1), 0)
    low = place.to(tl.int32)
    return low, tl.minimum(low + 1, size - 1), place - low, inside & (size > 0)


@triton.jit(do_not_specialize=["images", "channels", "height", "width", "blocks"])
def pool_regions(
    x: Ptr, owners: Ptr, regions: Ptr, out: Ptr, images: Int, channels: Int, height: Int, width: Int, blocks: Int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, SAMPLES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A region is its corner and the size of one cell. A program takes a block of one region's cells."""
    region = (tl.program_id(0) // blocks).to(tl.int64)
    cell = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    owner = tl.load(owners + region)
    ensure((owner >= 0) & (owner < images), "roi_align: a region's image is out of range")
    live = cell < channels * ROWS * COLUMNS
    readable = live & (owner >= 0) & (owner < images)
    x += (owner * channels + cell // (ROWS * COLUMNS)) * height * width
    left, top, across, down = _box(regions, region, region >= 0)
    high = SAMPLES if SAMPLES > 0 else tl.ceil(down).to(tl.int32)
    wide = SAMPLES if SAMPLES > 0 else tl.ceil(across).to(tl.int32)
    total = tl.zeros([BLOCK], left.dtype)
    for i in range(high):
        y = top + cell // COLUMNS % ROWS * down + _divided((i + 0.5) * down, tl.cast(high, left.dtype))
        y0, y1, lower, in_rows = _neighbours(y, height)
        for j in range(wide):
            place = left + cell % COLUMNS * across + _divided((j + 0.5) * across, tl.cast(wide, left.dtype))
            x0, x1, later, in_columns = _neighbours(place, width)
            read = readable & in_rows & in_columns
            above, below = x + y0.to(tl.int64) * width, x + y1.to(tl.int64) * width
            total += (1 - lower) * ((1 - later) * tl.load(above + x0, read, 0) + later * tl.load(above + x1, read, 0))
            total += lower * ((1 - later) * tl.load(below + x0, read, 0) + later * tl.load(below + x1, read, 0))
    tl.store(out + region * channels * ROWS * COLUMNS + cell, total / tl.maximum(high * wide, 1), live)


@decomposes_by_name("torchvision::roi_align")
def roi_align(x: Tensor, rois: Tensor, scale: float, rows: Size, columns: Size, samples: int, aligned: bool) -> Tensor:
    require(rois.dim() == 2 and rois.dtype == x.dtype, f"roi_align: expected a matrix of regions, of {x.dtype}")
    require(rois.shape[1] == 5, "roi_align: expected five numbers for each region")
    rows, columns = int(rows), int(columns)
    corners = rois[:, 1:].to(accumulator(x.dtype)) * scale - 0.5 * aligned
    sizes = corners[:, 2:] - corners[:, :2]
    sizes = sizes if aligned else sizes.clamp(min=1)
    regions = torch.cat([corners[:, :2], sizes / sizes.new_tensor([columns, rows])], 1)
    out, blocks = x.new_empty(rois.shape[0], x.shape[1], rows, columns), cdiv(x.shape[1] * rows * columns, _CELLS)
    pool_regions[(rois.shape[0] * blocks,)](
        dense(x), dense(rois[:, 0].long()), dense(regions), out, *x.shape, blocks,
        ROWS=rows, COLUMNS=columns, SAMPLES=samples, BLOCK=_CELLS, enable_fp_fusion=False,
    )  # fmt: skip
    return out


@decomposes_by_name("torchvision::deform_conv2d")
def deform_conv2d(x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *numbers: int) -> Tensor:
    strides, paddings, dilations, (groups, shifts, masked) = numbers[:2], numbers[2:4], numbers[4:6], numbers[6:]
    (batch, channels, *image), (filters, _, *taps) = x.shape, weight.shape
    windows = list(zip(image, taps, strides, paddings, dilations, strict=True))
    sizes, count = (
        [(n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in windows],
        taps[0] * taps[1],
    )
    require(channels == weight.shape[1] * groups, "deform_conv2d: expected the channels that the weight has")
    for name, tensor, each in [("offset", offset, 2), ("mask", mask, 1)][: 1 + masked]:
        for size, wanted in zip(tensor.shape, (batch, shifts * count * each, *sizes), strict=True):
            require(size == wanted, f"deform_conv2d: expected an {name} for each image, group, tap and output")
    offset = offset.to(accumulator(x.dtype)).reshape(batch, shifts, 1, *taps, 2, *sizes)
    sides = []
    for axis, (n, k, step, pad, gap) in enumerate(windows):
        tap = torch.arange(k, device=x.device)[(..., *[None] * (3 - axis))] * gap
        start = torch.arange(sizes[axis], device=x.device)[(..., *[None] * (1 - axis))] * step - pad
        place = (offset.select(5, axis) + (tap + start)).flatten(3)
        low = place.floor()
        pairs = ((low, 1 - (place - low)), (low + 1, place - low))
        sides.append([(torch.where((at >= 0) & (at < n), at, -1).long(), share) for at, share in pairs])
    pixels, samples = x.reshape(batch, shifts, channels // shifts, image[0] * image[1]), []
    for (row, down), (column, across) in itertools.product(*sides):
        inside = (row >= 0) & (column >= 0)
        index = torch.where(inside, row * image[1] + column, 0).expand(-1, -1, pixels.shape[2], -1)
        samples.append(torch.where(inside, pixels.gather(3, index), 0) * (down * across))
    patches = sum(samples[1:], samples[0]) * (mask.reshape(batch, shifts, 1, -1) if masked else 1)
    patches = patches.to(x.dtype).reshape(batch, groups, channels // groups * count, sizes[0] * sizes[1])
    out = weight.reshape(groups, filters // groups, -1) @ patches
    return out.reshape(batch, filters, *sizes) + bias[:, None, None]
