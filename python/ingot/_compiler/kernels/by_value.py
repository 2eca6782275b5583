"""Ops that pick elements by their values: nonzero, masks as indices, repeats, membership and unique values."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ingot._compiler.kernels.ordering import sort_keys, sorted_order
from ingot._compiler.kernels.registry import decomposes
from ingot._compiler.kernels.sizes import Size, dense, flat, known, require
from ingot._torch.tensors import assert_async

aten = torch.ops.aten
Indices = Sequence[Tensor | None]
_FEW_TESTS = 64


def _read_count(value: Tensor, most: Size) -> Size:
    """Brings a count to the host."""
    if known(most == 0):
        return 0
    size = value.item()
    require(size >= 0, "expected a count that is not negative")
    require(size <= most, "expected a count of at most the number of elements")
    return size


def _owners(counts: Tensor, total: Size) -> Tensor:
    """The first `total` elements of the list in which each i comes counts[i] times; past its end, len(counts)."""
    if known(total == 0) or known(counts.shape[0] == 0):
        return counts.new_zeros(total, dtype=torch.int64)
    return torch.searchsorted(counts.cumsum(0), torch.arange(total, device=counts.device), right=True)


def _true_places(mask: Tensor) -> Tensor:
    """The row-major positions at which `mask` is true."""
    return _owners(flat(mask), _read_count(mask.sum(), mask.numel()))


def _coordinates(places: Tensor, shape: Sequence[Size]) -> list[Tensor]:
    result = []
    for size in reversed(shape[1:]):
        size = torch.sym_max(size, 1)
        result.append(places % size)
        places = places // size
    return [places, *reversed(result)]


@decomposes(aten.nonzero.default)
def nonzero(x: Tensor) -> Tensor:
    places = _true_places(x != 0)
    return torch.stack(_coordinates(places, x.shape)).t() if x.dim() else places.new_empty(places.shape[0], 0)


@decomposes(aten.nonzero_static.default)
def nonzero_static(x: Tensor, *, size: Size, fill_value: int = -1) -> Tensor:
    if x.dim() == 0:
        return x.new_empty(size, 0, dtype=torch.int64)
    places = _owners(flat(x != 0), size)
    return torch.stack(_coordinates(places, x.shape), 1).masked_fill((places >= x.numel())[:, None], fill_value)


@decomposes(aten.masked_select.default)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return flat(x)[_true_places(mask)]


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def without_masks(x: Tensor, indices: Indices) -> list[Tensor | None]:
    """The same indices, with each mask replaced by the coordinates that it selects."""
    result: list[Tensor | None] = []
    for index in indices:
        if index is None or not is_mask(index):
            result.append(index)
            continue
        for axis, size in enumerate(index.shape, len(result)):
            require(size == x.shape[axis], f"index: expected a mask as long as axis {axis} of the tensor")
        result += _coordinates(_true_places(index.to(x.device) != 0), index.shape)
    return result


@decomposes(aten.index.Tensor)
def index(x: Tensor, indices: Indices) -> Any:
    return aten.index.Tensor(x, without_masks(x, indices)) if any(map(is_mask, indices)) else NotImplemented


@decomposes(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Tensor, *, output_size: Size = None) -> Tensor:
    if known(repeats.shape[0] == 0) and output_size is None:
        return repeats.new_empty(0)
    # A negative repeat spoils the total, so that one check covers both faults.
    total = torch.where((repeats < 0).any(), -1, repeats.sum())
    if output_size is None:
        output_size = total.item()
        require(output_size >= 0, "repeat_interleave: expected repeats that are not negative")
    else:
        assert_async(total == output_size, "repeat_interleave: expected repeats that add up to output_size")
    return _owners(repeats, output_size).to(repeats.dtype)


@decomposes(aten.isin.Tensor_Tensor)
def isin(elements: Tensor, test_elements: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    dtype = torch.result_type(elements, test_elements)
    elements, tests = elements.to(dtype), flat(test_elements).to(dtype)
    if known(tests.shape[0] <= _FEW_TESTS):
        found = (elements[..., None] == tests).any(-1)
    else:
        keys = sort_keys(tests)
        keys, sought = keys[sorted_order(keys)], flat(sort_keys(elements))
        found = torch.searchsorted(keys, sought) != torch.searchsorted(keys, sought, right=True)
        found = found.view(elements.shape) & ~elements.isnan()
    return dense(~found if invert else found)


def _runs(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For runs of equal slices along the first axis: where each starts, the run of each slice, and their lengths."""
    length = rows.shape[0]
    place = torch.arange(length, device=rows.device)
    differs = rows != rows[(place - 1).clamp(min=0)]
    starts_run = (differs.any(tuple(range(1, rows.dim()))) if rows.dim() > 1 else differs) | (place == 0)
    count = _read_count(starts_run.sum(), length)
    bounds, run = _owners(starts_run, count + 1), torch.arange(count, device=rows.device)
    starts = bounds[run]
    return starts, starts_run.cumsum(0) - 1, bounds[run + 1] - starts


def _unique(x: Tensor, dim: int | None, sort: bool, inverse: bool, counts: bool) -> Any:
    rows = flat(x) if dim is None else x.movedim(dim, 0)
    order = None
    if sort:
        width = math.prod(rows.shape[1:])
        if not isinstance(width, int):
            return NotImplemented
        # Stable sorts from the last column to the first give the lexicographic order.
        for column in reversed(dense(rows).view(rows.shape[0], width).unbind(1)):
            order = sorted_order(column) if order is None else order[sorted_order(column[order])]
    if order is not None:
        rows = rows[order]
    starts, run, lengths = _runs(rows)
    if order is not None:
        run = torch.empty_like(run).index_put((order,), run)
    nothing = run.new_empty(0)
    if dim is None:
        return rows[starts], run.view(x.shape) if inverse else nothing, lengths if counts else nothing
    return dense(rows[starts].movedim(0, dim)), run if inverse else nothing, lengths if counts else nothing


@decomposes(aten._unique2.default)
def unique(x: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> Any:
    return _unique(x, None, True, return_inverse, return_counts)


@decomposes(aten._unique.default)
def unique_without_counts(x: Tensor, sorted: bool = True, return_inverse: bool = False) -> Any:
    return _unique(x, None, True, return_inverse, False)[:2]


@decomposes(aten.unique_dim.default)
def unique_dim(
    x: Tensor, dim: int, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    return _unique(x, dim, True, return_inverse, return_counts)


@decomposes(aten.unique_consecutive.default)
def unique_consecutive(
    x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    return _unique(x, dim if x.dim() else None, False, return_inverse, return_counts)


@decomposes(aten.unique_dim_consecutive.default)
def unique_dim_consecutive(x: Tensor, dim: int, return_inverse: bool = False, return_counts: bool = False) -> Any:
    return _unique(x, dim, False, return_inverse, return_counts)
