"""Writes through indices that the IR does not hold: masks, and products."""

import math
from typing import Any

import torch
from torch import Tensor

from ingot._compiler.kernels.by_value import Indices, is_mask, without_masks
from ingot._compiler.kernels.ordering import sorted_order
from ingot._compiler.kernels.registry import decomposes
from ingot._compiler.kernels.segments import reduce_segments
from ingot._compiler.kernels.sizes import along, flat, known, laid_out_like, require

aten = torch.ops.aten


@decomposes(aten.scatter_reduce.two, in_place=aten.scatter_reduce_.two)
def scatter_reduce(x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True) -> Any:
    """No atomic multiplies, so the factors are sorted by their places."""
    if x.is_complex() or reduce != "prod":
        return NotImplemented
    if known(index.numel() == 0):
        return x.clone()
    shape = x.shape or (1,)
    index, src = torch.atleast_1d(index.long(), src)
    dim %= len(shape)
    require(index.dim() == src.dim() == len(shape), "scatter: expected an index and a source of the tensor's rank")
    # This also checks the index, and its sizes against the tensor's.
    counts = flat(index.new_zeros(shape).scatter_add(dim, index, torch.ones_like(index)))
    places = index * math.prod(shape[dim + 1 :])
    for axis, size in enumerate(index.shape):
        require(size <= src.shape[axis], f"scatter: expected an index no longer than the source on axis {axis}")
        src = src.narrow(axis, 0, size)
        if axis != dim:
            step = math.prod(shape[axis + 1 :])
            places = places + along(torch.arange(size, device=x.device), axis, len(shape)) * step
    ends = counts.cumsum(0)
    out = reduce_segments(flat(src)[sorted_order(flat(places))], 0, ends - counts, ends, "prod").view(x.shape)
    out = out * x if include_self else out
    return laid_out_like(x, torch.where(counts.view(x.shape) > 0, out.to(x.dtype), x))


@decomposes(aten.scatter.reduce, in_place=aten.scatter_.reduce)
def scatter_and_reduce(x: Tensor, dim: int, index: Tensor, src: Tensor, *, reduce: str) -> Any:
    return scatter_reduce(x, dim, index, src, "prod") if reduce == "multiply" else NotImplemented


@decomposes(aten.scatter.value_reduce, in_place=aten.scatter_.value_reduce)
def scatter_value_and_reduce(x: Tensor, dim: int, index: Tensor, value: float, *, reduce: str) -> Any:
    if reduce != "multiply":
        return NotImplemented
    return scatter_and_reduce(x, dim, index, x.new_full(index.shape, value), reduce=reduce)


@decomposes(aten.index_reduce.default, in_place=aten.index_reduce_.default)
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True) -> Any:
    if reduce != "prod":
        return NotImplemented
    source = torch.atleast_1d(source)
    spread = along(flat(index), dim % source.dim(), source.dim()).expand(source.shape)
    return scatter_reduce(x, dim, spread, source, reduce, include_self=include_self)


@decomposes(aten.index_put.default, in_place=aten.index_put_.default)
def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Any:
    masks = [index for index in indices if index is not None and is_mask(index)]
    if not masks:
        return NotImplemented
    values = values.to(x.device, x.dtype)
    if all(index is None for index in indices[:-1]):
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
    return aten.index_put.default(x, indices, values, accumulate)
