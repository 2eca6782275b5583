"""Ordinary ops that PyTorch cannot trace as they are."""

import math
from typing import Any

import torch
from torch import Tensor

from ingot._compiler.kernels.registry import decomposes

aten = torch.ops.aten


@decomposes(aten.tensor_split.tensor_indices_or_sections)
def tensor_split(x: Tensor, where: Tensor, dim: int = 0) -> Any:
    """PyTorch wants `where` on the CPU, and every traced tensor is on the device."""
    if where.dim() == 0:
        return aten.tensor_split.sections(x, int(where.item()), dim)
    return aten.tensor_split.indices(x, [index.item() for index in where.unbind()], dim)


@decomposes(aten.max_pool1d.default)
def max_pool1d(
    x: Tensor, size: list[int], stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil_mode: bool = False
) -> Tensor:
    """This and the next two would fix their operands' sizes."""
    window = [1, *size], [1, *(stride or size)], [0, *padding], [1, *dilation]
    return aten.max_pool2d(x.unsqueeze(-2), *window, ceil_mode).squeeze(-2)


@decomposes(aten.take_along_dim.default)
def take_along_dim(x: Tensor, index: Tensor, dim: int | None = None) -> Any:
    if dim is None:
        return x.flatten().gather(0, index.flatten())
    if x.ndim != index.ndim or x.ndim == 0:
        return NotImplemented
    x, index = x.movedim(dim, -1), index.movedim(dim, -1)
    lines = torch.broadcast_shapes(x.shape[:-1], index.shape[:-1])
    found = x.expand(*lines, -1).gather(-1, index.expand(*lines, -1).remainder(x.shape[-1]))
    return found.movedim(-1, dim).contiguous()


@decomposes(aten.kron.default)
def kron(a: Tensor, b: Tensor) -> Tensor:
    rank = max(a.ndim, b.ndim)
    outer, inner = ((1,) * (rank - x.ndim) + tuple(x.shape) for x in (a, b))
    a, b = a.reshape([n for size in outer for n in (size, 1)]), b.reshape([n for size in inner for n in (1, size)])
    return (a * b).reshape([m * n for m, n in zip(outer, inner, strict=True)])


def _window(length: int, periodic: bool, alpha: float, beta: float, options: dict[str, Any]) -> Tensor:
    at = torch.arange(length, dtype=torch.float64, device=options.get("device"))
    steps = at.new_full((), length if periodic else length - 1)
    window = torch.where(at.new_full((), length) == 1, 1, alpha - beta * (2 * math.pi * at / steps).cos())
    return window.to(options.get("dtype") or torch.get_default_dtype())


@decomposes(aten.hann_window.default, aten.hann_window.periodic)
def hann_window(length: int, periodic: bool = True, **options: Any) -> Tensor:
    return _window(length, periodic, 0.5, 0.5, options)


@decomposes(aten.hamming_window.default, aten.hamming_window.periodic)
def hamming_window(length: int, periodic: bool = True, **options: Any) -> Tensor:
    return _window(length, periodic, 0.54, 0.46, options)


@decomposes(aten.cudnn_grid_sampler.default)
def cudnn_grid_sampler(x: Tensor, grid: Tensor) -> Tensor:
    """What `grid_sample` calls on a GPU when it is bilinear, pads with zeros and aligns the corners."""
    return aten.grid_sampler_2d(x, grid, 0, 0, True)
