"""Antialiased resizing of images."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ingot._compiler.kernels.registry import decomposes
from ingot._compiler.kernels.sizes import Size, empty_image, is_channels_last

aten = torch.ops.aten


def _triangle(x: Tensor) -> Tensor:
    return (1 - x).clamp(min=0)


def _cubic(x: Tensor) -> Tensor:
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((2.5 - 0.5 * x) * x - 4) * x + 2) * (x < 2))


def _resize_weights(
    x: Tensor, size: Size, count: Size, align_corners: bool, factor: float | None, shape: Callable[[Tensor], Tensor]
) -> Tensor:
    """The share of each of `size` inputs in each of `count` outputs."""
    if align_corners:
        scale = x.new_full((), size - 1) / x.new_full((), count - 1).clamp(min=1) * (x.new_full((), count) > 1)
    else:
        scale = x.new_full((), 1 / factor) if factor else x.new_full((), size) / x.new_full((), count)
    centre = (torch.arange(count, device=x.device, dtype=x.dtype) + 0.5) * scale
    distance = torch.arange(size, device=x.device, dtype=x.dtype) + 0.5 - centre[:, None]
    weights = shape((distance / scale.clamp(min=1)).abs())
    total = weights.sum(1, keepdim=True)
    return weights / total.masked_fill(total == 0, 1)


def _antialiased(shape: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    def resize(
        x: Tensor, output_size: Sequence[Size], align_corners: bool,
        scales_h: float | None = None, scales_w: float | None = None,
    ) -> Any:  # fmt: skip
        if not x.is_floating_point():
            return NotImplemented
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        for dim, count, factor in ((3, output_size[1], scales_w), (2, output_size[0], scales_h)):
            weights = _resize_weights(wide, x.shape[dim], count, align_corners, factor, shape)
            # A matmul with the weights would spread one infinity or NaN over the whole line.
            weights = weights[(..., *[None] * (3 - dim))]
            wide = torch.where(weights != 0, wide.unsqueeze(dim) * weights, 0).sum(dim + 1)
        return empty_image(x, wide.shape, is_channels_last(x)).copy_(wide)

    return resize


decomposes(aten._upsample_bilinear2d_aa.default)(_antialiased(_triangle))
decomposes(aten._upsample_bicubic2d_aa.default)(_antialiased(_cubic))
