"""Reductions over ranges of one axis: `segment_reduce`, and products through indices."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ingot._compiler.kernels.registry import decomposes
from ingot._compiler.kernels.signature import Int, Ptr
from ingot._compiler.kernels.sizes import accumulator, cdiv, dense
from ingot._compiler.triton.checks import ensure
from ingot._torch.tensors import assert_async

aten = torch.ops.aten
_BLOCK = 128


@triton.jit(do_not_specialize=["count", "length", "segments", "inner", "bounds_step"])
def reduce_ranges(
    x: Ptr, begins: Ptr, ends: Ptr, out: Ptr,
    count: Int, length: Int, segments: Int, inner: Int, bounds_step: Int, HOW: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`x` is [outer, length, inner] and `out` is [outer, segments, inner], with a lane for each of its elements."""
    lane = tl.program_id(0).to(count.dtype) * BLOCK + tl.arange(0, BLOCK)
    live = lane < count
    outer, segment = (lane // inner // segments).to(tl.int64), lane // inner % segments
    begin = tl.load(begins + outer * bounds_step + segment, live, 0).to(tl.int64)
    end = tl.load(ends + outer * bounds_step + segment, live, 0).to(tl.int64)
    sound = (begin >= 0) & (begin <= end) & (end <= length)
    ensure(sound, "a segment's bounds are out of order or range")
    begin, end = tl.where(sound, begin, 0), tl.where(sound, end, 0)
    x += outer * length * inner + lane % inner

    start: tl.constexpr = 0 if HOW == "sum" else 1 if HOW == "prod" else float("-inf" if HOW == "max" else "inf")
    acc = tl.full([BLOCK], start, out.dtype.element_ty)
    for step in range(tl.max(end - begin, 0)):
        at = begin + step
        value = tl.load(x + at * inner, at < end, 0).to(acc.dtype)
        if HOW == "sum":
            acc += value
        elif HOW == "prod":
            acc = tl.where(at < end, acc * value, acc)
        else:
            better = (at < end) & ((value > acc if HOW == "max" else value < acc) | (value != value))
            acc = tl.where(better, value, acc)
    tl.store(out + lane, acc, live)


def reduce_segments(x: Tensor, dim: int, begins: Tensor, ends: Tensor, how: str) -> Tensor:
    """Reduces each range of axis `dim`, which is not negative, by "sum", "prod", "max" or "min", in a wide type.

    The bounds are vectors, or also have the axes before `dim`.
    """
    segments = begins.shape[-1]
    out = x.new_empty([*x.shape[:dim], segments, *x.shape[dim + 1 :]], dtype=accumulator(x.dtype))
    reduce_ranges[(cdiv(out.numel(), _BLOCK),)](
        dense(x), dense(begins), dense(ends), out, out.numel(), x.shape[dim], segments,
        math.prod(x.shape[dim + 1 :]), segments if begins.dim() > 1 else 0, HOW=how, BLOCK=_BLOCK,
    )  # fmt: skip
    return out


@decomposes(aten.segment_reduce.default)
def segment_reduce(
    data: Tensor, reduce: str, *, lengths: Tensor | None = None, indices: Tensor | None = None,
    offsets: Tensor | None = None, axis: int = 0, unsafe: bool = False, initial: float | None = None,
) -> Any:  # fmt: skip
    axis %= data.dim()
    if offsets is not None:
        begins, ends = offsets[..., :-1], offsets[..., 1:]
    elif lengths is not None:
        ends = lengths.cumsum(-1)
        begins = ends - lengths
        if not unsafe:
            whole = (lengths.sum(-1) == data.shape[axis]).all()
            assert_async(whole, "segment_reduce: expected lengths that add up to the size of the axis")
    else:
        return NotImplemented
    how = {"mean": "sum", "amax": "max", "amin": "min"}.get(reduce, reduce)
    out = reduce_segments(data, axis, begins, ends, how)
    if initial is not None:
        combine = {"sum": torch.add, "prod": torch.mul, "max": torch.maximum, "min": torch.minimum}[how]
        out = combine(out, out.new_full((), initial))  # type: ignore[operator]
    if reduce == "mean":
        sizes = (ends - begins)[(..., *[None] * (data.dim() - 1 - axis))]
        out = out / (sizes if initial is None else sizes.clamp(min=1))
    return out.to(data.dtype)
