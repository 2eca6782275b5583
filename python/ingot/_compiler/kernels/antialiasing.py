"""Antialiased resizing of images."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ingot._compiler.kernels import cpu_order
from ingot._compiler.kernels.registry import decomposes
from ingot._compiler.kernels.sizes import Size, empty_image, is_channels_last, known

aten = torch.ops.aten


def _triangle(x: Tensor) -> Tensor:
    return (1 - x).clamp(min=0)


def _cubic(x: Tensor) -> Tensor:
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((2.5 - 0.5 * x) * x - 4) * x + 2) * (x < 2))


def _windows(
    x: Tensor, size: Size, count: Size, corners: bool, factor: float | None, reach: int
) -> tuple[Tensor, Tensor]:
    """For each of `count` outputs and `size` inputs: their distance, and whether the output reads that input."""
    if corners:
        scale = x.new_full((), size - 1) / x.new_full((), count - 1).clamp(min=1) * (x.new_full((), count) > 1)
    else:
        scale = x.new_full((), 1 / factor) if factor else x.new_full((), size) / x.new_full((), count)
    centre = ((torch.arange(count, device=x.device, dtype=x.dtype) + 0.5) * scale)[:, None]
    places, width = torch.arange(size, device=x.device, dtype=x.dtype), scale.clamp(min=1)
    read = (places >= (centre - reach * width + 0.5).trunc()) & (places < (centre + reach * width + 0.5).trunc())
    return ((places + 0.5 - centre) / width).abs(), read


def _antialiased(shape: Callable[[Tensor], Tensor], reach: int) -> Callable[..., Any]:
    def resize(
        x: Tensor, output_size: Sequence[Size], align_corners: bool,
        scales_h: float | None = None, scales_w: float | None = None,
    ) -> Any:  # fmt: skip
        if not x.is_floating_point():
            return NotImplemented
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        for dim, count, factor in ((3, output_size[1], scales_w), (2, output_size[0], scales_h)):
            distance, read = _windows(wide, x.shape[dim], count, align_corners, factor, reach)
            weights = torch.where(read, shape(distance), 0)
            if not known(count != x.shape[dim]) and cpu_order.as_on_cpu():
                # The CPU leaves an axis alone whose size stays, whatever the factor.
                stays = read.new_full((), count - x.shape[dim], dtype=torch.int64) == 0
                read = torch.where(stays, torch.ones_like(read).triu().tril(), read)
                weights = torch.where(stays, read, weights)
            total = weights.sum(1, keepdim=True)
            weights, read = (t[(..., *[None] * (3 - dim))] for t in (weights / total.masked_fill(total == 0, 1), read))
            # A matmul with the weights would spread one infinity or NaN over the whole line.
            wide = torch.where(read, wide.unsqueeze(dim) * weights, 0).sum(dim + 1)
        return empty_image(x, wide.shape, is_channels_last(x)).copy_(wide)

    return resize


decomposes(aten._upsample_bilinear2d_aa.default)(_antialiased(_triangle, 1))
decomposes(aten._upsample_bicubic2d_aa.default)(_antialiased(_cubic, 2))
