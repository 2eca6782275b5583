"""Writes through indices that Inductor has no kernel for: masks, most reductions, and sums of some types."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ingot._compiler.kernels.ordering import from_sort_keys, sort_keys, sorted_order
from ingot._compiler.kernels.segments import reduce_segments
from ingot._compiler.kernels.selection import Indices, is_mask, without_masks
from ingot._compiler.kernels.signature import Int, Ptr
from ingot._compiler.kernels.sizes import Size, accumulator, along, cdiv, flat, known, laid_out_like, require
from ingot._compiler.kernels.table import form

aten = torch.ops.aten
_BLOCK = 512
_NO_ATOMIC_SUM = (torch.int64, torch.bool, torch.bfloat16)


@triton.jit(do_not_specialize=["count", "size"])
def scatter_atomically(
    out: Ptr, places: Ptr, values: Ptr, count: Int, size: Int, MAX: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    place = tl.load(places + at, at < count, 0)
    exists = (place >= 0) & (place < size)
    tl.device_assert(exists | (at >= count), "scatter: an index is out of range")
    value = 1 if values is None else tl.load(values + at, at < count, 0)
    if MAX:
        tl.atomic_max(out + place, value, exists & (at < count), sem="relaxed")
    else:
        tl.atomic_add(out + place, value, exists & (at < count), sem="relaxed")


def _atomically(out: Tensor, places: Tensor, values: Tensor | None, maximum: bool = False) -> Tensor:
    count = places.numel()
    scatter_atomically[(cdiv(count, _BLOCK),)](
        out, flat(places), None if values is None else flat(values), count, out.numel(), MAX=maximum, BLOCK=_BLOCK
    )
    return out


def sum_at(shape: list[Size], places: Tensor, values: Tensor | None) -> Tensor:
    """Adds up `values` by their row-major place in a tensor of that shape, in a wide type. None counts the places."""
    dtype = torch.int64 if values is None else accumulator(values.dtype)
    return _atomically(places.new_zeros(shape, dtype=dtype), places, None if values is None else values.to(dtype))


def _extreme_at(shape: list[Size], places: Tensor, values: Tensor, smallest: bool) -> Tensor:
    """As integer keys, floats need only the integer atomic, and NaN wins."""
    negate = smallest and values.is_floating_point()
    keys = sort_keys(-values) if negate else sort_keys(values, smallest)
    keys = _atomically(keys.new_full(shape, torch.iinfo(keys.dtype).min), places, keys, maximum=True)
    return -from_sort_keys(keys, values.dtype) if negate else from_sort_keys(~keys if smallest else keys, values.dtype)


def _product_at(counts: Tensor, places: Tensor, values: Tensor) -> Tensor:
    ends = flat(counts).cumsum(0)
    grouped = flat(values)[sorted_order(flat(places))]
    return reduce_segments(grouped, 0, ends - flat(counts), ends, "prod").view(counts.shape)


def _reduce_at(x: Tensor, places: Tensor, values: Tensor, reduce: str, include_self: bool) -> Tensor:
    """`x` with `values` reduced into their row-major `places`; a negative place is a fault."""
    shape = list(x.shape)
    if reduce == "sum" and include_self:
        return laid_out_like(x, (x + sum_at(shape, places, values)).to(x.dtype))
    counts = sum_at(shape, places, None)
    if reduce in ("sum", "mean"):
        out = sum_at(shape, places, values)
        out = out + x if include_self else out
        if reduce == "mean":
            divisor = (counts + int(include_self)).clamp(min=1)
            out = out / divisor if x.is_floating_point() else out.to(x.dtype) // divisor
    elif reduce == "prod":
        out = _product_at(counts, places, values)
        out = out * x if include_self else out
    else:
        out = _extreme_at(shape, places, values, smallest=reduce == "amin")
        if include_self:
            out = out.minimum(x) if reduce == "amin" else out.maximum(x)
    return laid_out_like(x, torch.where(counts > 0, out.to(x.dtype), x))


@form(aten.scatter_reduce.two, in_place=aten.scatter_reduce_.two)
def scatter_reduce(x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True) -> Any:
    if x.is_complex() or (reduce == "sum" and x.dtype not in _NO_ATOMIC_SUM):
        return NotImplemented
    if known(index.numel() == 0):
        return x.clone()
    shape = x.shape or (1,)
    index, src = torch.atleast_1d(index.long(), src)
    dim %= len(shape)
    require(index.dim() == src.dim() == len(shape), "scatter: expected an index and a source of the tensor's rank")
    places = index * math.prod(shape[dim + 1 :])
    for axis, size in enumerate(index.shape):
        require(size <= src.shape[axis], f"scatter: expected an index no longer than the source on axis {axis}")
        src = src.narrow(axis, 0, size)
        if axis != dim:
            require(size <= shape[axis], f"scatter: expected an index no longer than the tensor on axis {axis}")
            places = places + along(torch.arange(size, device=x.device), axis, len(shape)) * math.prod(
                shape[axis + 1 :]
            )
    return _reduce_at(x, places.masked_fill((index < 0) | (index >= shape[dim]), -1), src, reduce, include_self)


@form(aten.scatter_add.default, in_place=aten.scatter_add_.default)
def scatter_add(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Any:
    return scatter_reduce(x, dim, index, src, "sum")


@form(aten.scatter.reduce, in_place=aten.scatter_.reduce)
def scatter_and_reduce(x: Tensor, dim: int, index: Tensor, src: Tensor, *, reduce: str) -> Any:
    return scatter_reduce(x, dim, index, src, "sum" if reduce == "add" else "prod")


@form(aten.scatter.value_reduce, in_place=aten.scatter_.value_reduce)
def scatter_value_and_reduce(x: Tensor, dim: int, index: Tensor, value: float, *, reduce: str) -> Any:
    return scatter_and_reduce(x, dim, index, x.new_full(index.shape, value), reduce=reduce)


@form(aten.index_reduce.default, in_place=aten.index_reduce_.default)
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True) -> Any:
    source = torch.atleast_1d(source)
    spread = along(flat(index), dim % source.dim(), source.dim()).expand(source.shape)
    return scatter_reduce(x, dim, spread, source, reduce, include_self=include_self)


@form(aten.index_add.default, in_place=aten.index_add_.default)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Any:
    if x.dtype not in _NO_ATOMIC_SUM:
        return NotImplemented
    return index_reduce(x, dim, index, source if alpha == 1 else source * alpha, "sum")


@form(aten.index_put.default, in_place=aten.index_put_.default)
def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Any:
    masks = [index for index in indices if index is not None and is_mask(index)]
    own_sum = accumulate and x.dtype in _NO_ATOMIC_SUM
    if not masks and not own_sum:
        return NotImplemented
    values = values.to(x.device, x.dtype)
    if masks and all(index is None for index in indices[:-1]):
        mask, before = masks[0], len(indices) - 1
        after = x.dim() - before - mask.dim()
        if all(known(size == 1) for size in values.shape[: max(values.dim() - after, 0)]):
            # Every selected place gets the same values, so there is no need to count them.
            for axis, size in enumerate(mask.shape, before):
                require(size == x.shape[axis], f"index_put: expected a mask as long as axis {axis} of the tensor")
            values = values[(0,) * max(values.dim() - after, 0)].expand(x.shape)
            chosen = mask.to(x.device)[(..., *[None] * after)] != 0
            return laid_out_like(x, torch.where(chosen, x + values if accumulate else values, x))

    indices = without_masks(x, indices)
    places = aten.index.Tensor(torch.arange(x.numel(), device=x.device).view(x.shape), indices)
    values = values[(0,) * max(values.dim() - places.dim(), 0)]
    for given, wanted in zip(reversed(values.shape), reversed(places.shape)):
        if not known(given == 1):
            require(given == wanted, "index_put: expected as many values as there are selected places")
    if own_sum:
        return _reduce_at(x, places, values.expand(places.shape), "sum", include_self=True)
    return aten.index_put.default(x, indices, values, accumulate)
