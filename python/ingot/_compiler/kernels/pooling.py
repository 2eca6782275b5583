"""The pooling that Inductor does not unroll: wide windows, volumes and dynamic sizes. Axes are pooled one at a time."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ingot._compiler.kernels.segments import reduce_segments
from ingot._compiler.kernels.sizes import Size, along, cdiv, empty_image, is_channels_last, require
from ingot._compiler.kernels.table import form

aten = torch.ops.aten
# Inductor's limit on the elements of a window.
_UNROLLED = 25


def _result(x: Tensor, rank: int, values: Tensor) -> Tensor:
    return empty_image(values, values.shape, x.dim() == rank + 2 and is_channels_last(x)).copy_(values)


def _adaptive_windows(x: Tensor, dim: int, count: Size) -> tuple[Tensor, Tensor]:
    require(x.shape[dim] > 0, f"adaptive pooling: expected axis {dim} not to be empty")
    place, parts = torch.arange(count, device=x.device), torch.sym_max(count, 1)
    return place * x.shape[dim] // parts, cdiv((place + 1) * x.shape[dim], parts)


def _inductor_unrolls(x: Tensor, output_size: Sequence[Size]) -> bool:
    sizes = x.shape[-2:]
    if len(output_size) != 2 or not all(isinstance(n, int) and n > 0 for n in (*sizes, *output_size)):
        return False
    return bool(math.prod(cdiv(n + m - 1, m) for n, m in zip(sizes, output_size)) <= _UNROLLED)


@form(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_avg_pool(x: Tensor, output_size: Sequence[Size]) -> Any:
    if _inductor_unrolls(x, output_size):
        return NotImplemented
    out = x
    for dim, count in enumerate(output_size, x.dim() - len(output_size)):
        begins, ends = _adaptive_windows(x, dim, count)
        out = reduce_segments(out, dim, begins, ends, "sum") / along(ends - begins, dim, x.dim())
    return _result(x, len(output_size), out.to(x.dtype))


@form(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(x: Tensor, output_size: Sequence[Size]) -> Any:
    if _inductor_unrolls(x, output_size):
        return NotImplemented
    rank = len(output_size)
    out, index = x, x.new_empty(0)
    # From the last axis to the first, so that ties go to the first element in row-major order.
    for dim in reversed(range(x.dim() - rank, x.dim())):
        out, winner = reduce_segments(out, dim, *_adaptive_windows(x, dim, output_size[dim - x.dim()]), "max", True)
        index = winner if dim == x.dim() - 1 else index.gather(dim, winner) + winner * math.prod(x.shape[dim + 1 :])
    return _result(x, rank, out.to(x.dtype)), _result(x, rank, index)


def _avg_pool(
    rank: int, x: Tensor, kernel_size: Sequence[int], stride: Sequence[int] = (), padding: Sequence[int] = (0,),
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
) -> Any:  # fmt: skip
    window, step, pad = (list(v) * (rank // len(v)) for v in (kernel_size, stride or kernel_size, padding or (0,)))
    if math.prod(window) <= _UNROLLED or window == step or not x.is_floating_point():
        return NotImplemented
    out = x
    for axis, dim in enumerate(range(x.dim() - rank, x.dim())):
        size = x.shape[dim]
        slack = size + 2 * pad[axis] - window[axis]
        count = slack // step[axis] + 1
        if ceil_mode:
            count = torch.sym_min(cdiv(slack, step[axis]) + 1, cdiv(size + pad[axis], step[axis]))
        require(count > 0, f"avg_pool: expected a padded axis of at least {window[axis]}")
        first = torch.arange(count, device=x.device) * step[axis] - pad[axis]
        stop = (first + window[axis]).clamp(max=size + pad[axis])
        begins, ends = first.clamp(min=0), stop.clamp(max=size)
        out = reduce_segments(out, dim, begins, ends, "sum")
        if divisor_override is None:
            out = out / along(stop - first if count_include_pad else ends - begins, dim, x.dim())
    return _result(x, rank, (out / (divisor_override or 1)).to(x.dtype))


@form(aten.avg_pool2d.default)
def avg_pool2d(*args: Any, **kwargs: Any) -> Any:
    return _avg_pool(2, *args, **kwargs)


@form(aten.avg_pool3d.default)
def avg_pool3d(*args: Any, **kwargs: Any) -> Any:
    return _avg_pool(3, *args, **kwargs)
