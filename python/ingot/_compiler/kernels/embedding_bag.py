"""Sums, means and maxima over bags of a table's rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ingot._compiler.kernels.registry import decomposes
from ingot._compiler.kernels.signature import Int, Ptr
from ingot._compiler.kernels.sizes import block_for, cdiv, dense, require
from ingot._compiler.triton.checks import ensure

aten = torch.ops.aten
_MEAN = tl.constexpr(1)
_MAX = tl.constexpr(2)


@triton.jit(do_not_specialize=["rows", "count", "offset_count", "padding"])
def reduce_bags(
    table: Ptr, indices: Ptr, offsets: Ptr, weights: Ptr, out: Ptr, sizes: Ptr, winners: Ptr,
    row_step: Int, column_step: Int, rows: Int, width: Int, count: Int, offset_count: Int, padding: Int,
    MODE: tl.constexpr, BLOCK_I: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    SUM: tl.constexpr = tl.float64 if table.dtype.element_ty == tl.float64 else tl.float32
    bag = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1).to(tl.int64) * BLOCK_D + tl.arange(0, BLOCK_D)
    begin = tl.load(offsets + bag).to(tl.int64)
    end = tl.load(offsets + bag + 1, bag + 1 < offset_count, count).to(tl.int64)
    sound = (begin >= 0) & (begin <= end) & (end <= count)
    ensure(sound, "embedding_bag: offsets are out of order or range")
    begin, end = tl.where(sound, begin, 0), tl.where(sound, end, 0)

    acc = tl.zeros([BLOCK_I, BLOCK_D], SUM)
    winner = tl.full([BLOCK_I, BLOCK_D], -1, tl.int64)
    size = tl.zeros([BLOCK_I], tl.int64)
    for start in range(begin, end, BLOCK_I):
        at = start + tl.arange(0, BLOCK_I)
        row = tl.load(indices + at, at < end, 0).to(tl.int64)
        exists = (row >= 0) & (row < rows)
        ensure(exists | (at >= end), "embedding_bag: an index is out of range")
        used = (at < end) & exists & (row != padding)
        source = table + row[:, None] * row_step + column[None, :] * column_step
        values = tl.load(source, used[:, None] & (column < width)[None, :], 0.0).to(SUM)
        if MODE == _MAX:
            better = used[:, None] & ((winner < 0) | (values > acc))
            acc, winner = tl.where(better, values, acc), tl.where(better, row[:, None], winner)
        elif weights is not None:
            acc += values * tl.load(weights + at, used, 0.0).to(SUM)[:, None]
        else:
            acc += values
        size += used.to(tl.int64)

    total = tl.sum(size, 0)
    result = tl.sum(acc, 0)
    if MODE == _MEAN:
        result /= tl.maximum(total, 1).to(SUM)
    if MODE == _MAX:
        tl.store(winners + bag * width + column, tl.maximum(tl.sum(winner, 0), 0), column < width)
    tl.store(out + bag * width + column, result, column < width)
    tl.store(sizes + bag, total, tl.program_id(1) == 0)


@decomposes(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    weight: Tensor, indices: Tensor, offsets: Tensor, scale_grad_by_freq: bool = False, mode: int = 0,
    sparse: bool = False, per_sample_weights: Tensor | None = None, include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    rows, width = weight.shape
    count, bags = indices.shape[0], offsets.shape[0] - int(include_last_offset)
    require(bags >= 0, "embedding_bag: expected at least one offset with include_last_offset")
    if per_sample_weights is not None:
        require(per_sample_weights.numel() == count, "embedding_bag: expected one weight for each index")
        per_sample_weights = dense(per_sample_weights)
    indices, offsets = dense(indices), dense(offsets)
    is_max = mode == _MAX.value
    out, sizes = weight.new_empty(bags, width), indices.new_empty(bags)
    winners = indices.new_empty((bags, width) if is_max else (0,))
    block = block_for(width, 16, 256)
    # A maximum takes its rows one at a time, since their order decides ties and NaNs.
    reduce_bags[bags, cdiv(width, block)](
        weight, indices, offsets, per_sample_weights, out, sizes, winners if is_max else None, *weight.stride(),
        rows, width, count, offsets.shape[0], padding_idx,
        MODE=mode, BLOCK_I=1 if is_max else min(16, 1024 // block), BLOCK_D=block, num_warps=2,
    )  # fmt: skip
    positions = torch.arange(count, device=indices.device, dtype=offsets.dtype)
    return out, (torch.searchsorted(offsets, positions, right=True) - 1).to(indices.dtype), sizes, winners


@decomposes(aten.embedding_renorm.default, in_place=aten.embedding_renorm_.default)
def embedding_renorm(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """The `max_norm` of embeddings and their bags. An index that repeats writes the same row again."""
    rows = weight[indices]
    norms = torch.linalg.vector_norm(rows, norm_type, -1, keepdim=True)
    return weight.index_put((indices,), torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows))
