"""Sorting, and the statistics that come from it."""

import torch
from torch import Tensor

from ingot._compiler.kernels import cpu_order
from ingot._compiler.kernels.ordering import sorted_order
from ingot._compiler.kernels.registry import decomposes
from ingot._compiler.kernels.sizes import Size, along, dense, flat, known, laid_out_like, require

aten = torch.ops.aten
Pair = tuple[Tensor, Tensor]
_RADIX_LENGTH = 32768


def _scalar(x: Tensor) -> Pair:
    return x.clone(), torch.zeros_like(x, dtype=torch.int64)


def _gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """With no check of the index, which is our own. A check would also keep a sort alive that nothing uses."""
    places = [along(torch.arange(size, device=x.device), axis, x.dim()) for axis, size in enumerate(index.shape)]
    places[dim] = index
    return aten._unsafe_index(x, places)


def _take(rows: Tensor, index: Tensor, dim: int, keepdim: bool = True) -> Pair:
    """The values at `index` along the last axis, and `index`, with that axis moved to `dim` or dropped."""
    values, index = (t.movedim(-1, dim) if keepdim else t.squeeze(-1) for t in (_gather(rows, -1, index), index))
    return dense(values), dense(index)


def _order_on_cpu(rows: Tensor, descending: bool) -> Tensor:
    """PyTorch gives a long vector of integers a radix sort, which is stable."""
    radix = rows.dim() == 1 and not (descending or rows.is_floating_point() or rows.dtype == torch.bool)
    if radix and known(rows.shape[0] >= _RADIX_LENGTH):
        return sorted_order(rows)
    order = cpu_order.rearranged(cpu_order.sort_unstably, rows, descending=descending)
    if not radix or known(rows.shape[0] < _RADIX_LENGTH):
        return order
    return order.where(order.new_full((), rows.shape[0]) < _RADIX_LENGTH, sorted_order(rows))


@decomposes(aten.sort.stable)
def sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Pair:
    if x.dim() == 0:
        return _scalar(x)
    order = sorted_order if stable or not cpu_order.as_on_cpu() else _order_on_cpu
    index = order(x.movedim(dim, -1), descending).movedim(-1, dim)
    return laid_out_like(x, _gather(x, dim, index)), laid_out_like(x, index)


@decomposes(aten.sort.default)
def unstable_sort(x: Tensor, dim: int = -1, descending: bool = False) -> Pair:
    return sort(x, stable=False, dim=dim, descending=descending)


@decomposes(aten.topk.default)
def topk(x: Tensor, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> Pair:
    if x.dim() == 0:
        return _scalar(x)
    require(k >= 0, "topk: expected k of at least 0")
    require(k <= x.shape[dim], "topk: expected k of at most the length of the axis")
    rows = x.movedim(dim, -1)
    if cpu_order.as_on_cpu():
        return _take(
            rows, cpu_order.rearranged(cpu_order.select_top, rows, k, sorted, descending=largest).narrow(-1, 0, k), dim
        )
    return _take(rows, sorted_order(rows, largest, k), dim)


@decomposes(aten.kthvalue.default)
def kthvalue(x: Tensor, k: Size, dim: int = -1, keepdim: bool = False) -> Pair:
    if x.dim() == 0:
        return _scalar(x)
    require(k >= 1, "kthvalue: expected k of at least 1")
    require(k <= x.shape[dim], "kthvalue: expected k of at most the length of the axis")
    rows = x.movedim(dim, -1)
    order = (
        cpu_order.rearranged(cpu_order.select_kth, rows, k) if cpu_order.as_on_cpu() else sorted_order(rows, limit=k)
    )
    return _take(rows, order.narrow(-1, k - 1, 1), dim, keepdim)


def _median(x: Tensor, dim: int, keepdim: bool, skip_nan: bool) -> Pair:
    if x.dim() == 0:
        return _scalar(x)
    require(x.shape[dim] > 0, "median: expected an axis that is not empty")
    rows = x.movedim(dim, -1)
    # NaNs sort last, so the first of them follows the numbers.
    numbers = (~rows.isnan()).sum(-1, keepdim=True)
    rank = (numbers - 1).clamp(min=0) // 2
    if not skip_nan:
        rank = torch.where(numbers < rows.shape[-1], numbers, rank)
    return _take(rows, sorted_order(rows).gather(-1, rank), dim, keepdim)


def _median_of_all(x: Tensor, skip_nan: bool) -> Tensor:
    # The median of nothing is NaN, which for integers eager casts. One more element at the end serves as that answer.
    values = flat(x)
    if x.is_floating_point():
        nothing = values.new_full((1,), torch.nan)
    else:
        nothing = values.new_full((1,), torch.iinfo(x.dtype).min if x.element_size() >= 4 else 0)
    if known(x.numel() == 0):
        return nothing[0]
    numbers = (~values.isnan()).sum(0, keepdim=True)
    rank = (numbers - 1).clamp(min=0) // 2
    if not skip_nan:
        rank = torch.where(numbers < x.numel(), numbers, rank)
    order = torch.cat([sorted_order(values), rank.new_zeros(1)])
    return torch.cat([values, nothing])[order[rank]][0]


@decomposes(aten.median.dim)
def median(x: Tensor, dim: int, keepdim: bool = False) -> Pair:
    return _median(x, dim, keepdim, skip_nan=False)


@decomposes(aten.nanmedian.dim)
def nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> Pair:
    return _median(x, dim, keepdim, skip_nan=True)


@decomposes(aten.median.default)
def median_of_all(x: Tensor) -> Tensor:
    return _median_of_all(x, skip_nan=False)


@decomposes(aten.nanmedian.default)
def nanmedian_of_all(x: Tensor) -> Tensor:
    return _median_of_all(x, skip_nan=True)


@decomposes(aten.mode.default)
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Pair:
    """The smallest of the most frequent values, at its last place in the sorted row."""
    if x.dim() == 0:
        return _scalar(x)
    require(x.shape[dim] > 0, "mode: expected an axis that is not empty")
    rows = x.movedim(dim, -1)
    order = cpu_order.rearranged(cpu_order.sort_unstably, rows) if cpu_order.as_on_cpu() else sorted_order(rows)
    values = rows.gather(-1, order)
    place = torch.arange(rows.shape[-1], device=x.device)
    starts_run = (values != values[..., (place - 1).clamp(min=0)]) | (place == 0)
    run_start = torch.where(starts_run, place, 0).cummax(-1).values
    return _take(rows, order.gather(-1, (place - run_start).argmax(-1, keepdim=True)), dim, keepdim)
