"""Histograms."""

from typing import Any

import torch
from torch import Tensor

from ingot._compiler.kernels.registry import decomposes
from ingot._compiler.kernels.sizes import Size, flat, require
from ingot._torch.tensors import assert_async

aten = torch.ops.aten


def _with(x: Tensor, value: float) -> Tensor:
    """`x` and one more element, so that its extremes exist even when it is empty."""
    return torch.constant_pad_nd(x, [0, 1], value)


@decomposes(aten.bincount.default)
def bincount(x: Tensor, weights: Tensor | None = None, minlength: Size = 0) -> Tensor:
    x = x.long()
    bins: Size = torch.where((x < 0).any(), -1, (_with(x, -1).amax() + 1).clamp(min=minlength)).item()
    require(bins >= 0, "bincount: expected values that are not negative")
    if weights is not None:
        require(weights.shape[0] == x.shape[0], "bincount: expected one weight for each value")
        weights = weights if weights.dtype == torch.float32 else weights.double()
    terms = torch.ones_like(x) if weights is None else weights
    return terms.new_zeros(bins).index_add(0, x, terms)


@decomposes(aten.histc.default)
def histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    require(bins > 0 and min <= max, f"histc: expected some bins and min <= max, got {bins}, {min} and {max}")
    values = flat(x).to(torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else torch.float64)
    low, high = values.new_full((), min), values.new_full((), max)
    if min == max:
        low, high = _with(values, torch.inf).amin(), _with(values, -torch.inf).amax()
        finite = (values.abs() < torch.inf).all()
        assert_async(finite, "histc: expected finite values, since they set the range")
        low, high = low - (low == high).to(low.dtype), high + (low == high).to(low.dtype)
    place = ((values - low) * bins / (high - low)).long().clamp(0, bins - 1)
    # One more bin takes what is out of range.
    place = torch.where((values >= low) & (values <= high), place, bins)
    return place.new_zeros(bins + 1).index_add(0, place, torch.ones_like(place))[:bins].to(x.dtype)
