"""Random ops, built on the uniform draws that the compiler generates."""

from typing import Any

import torch
from torch import Tensor

from ingot._compiler.kernels.ordering import sorted_order
from ingot._compiler.kernels.registry import decomposes
from ingot._compiler.kernels.sizes import Size, known, require
from ingot._torch.tensors import assert_async

aten = torch.ops.aten


def _unit(like: Tensor, shape: Any) -> Tensor:
    return torch.rand(shape, device=like.device, dtype=torch.promote_types(like.dtype, torch.float32))


@decomposes(aten.uniform.default, in_place=aten.uniform_.default)
def uniform(x: Tensor, low: float = 0.0, high: float = 1.0, *, generator: torch.Generator | None = None) -> Any:
    if generator is not None or not x.is_floating_point():
        return NotImplemented
    values = (low + (high - low) * _unit(x, x.shape)).to(x.dtype)
    # Rounding can reach the upper bound, which is excluded.
    return torch.empty_like(x).copy_(values.masked_fill(values >= high, low))


@decomposes(aten.normal_functional.default, in_place=aten.normal_.default)
def normal_like(x: Tensor, mean: Any = 0.0, std: Any = 1.0, *, generator: torch.Generator | None = None) -> Any:
    if generator is not None or not x.is_floating_point():
        return NotImplemented
    if isinstance(std, Tensor):
        assert_async((std >= 0).all(), "normal: expected deviations that are not negative")
    else:
        require(std >= 0, "normal: expected a deviation that is not negative")
    draws = torch.randn(x.shape, device=x.device, dtype=torch.promote_types(x.dtype, torch.float32))
    return torch.empty_like(x).copy_(draws * std + mean)


@decomposes(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
def normal(mean: Any, std: Any = 1.0, *, generator: torch.Generator | None = None) -> Any:
    tensors = [value for value in (mean, std) if isinstance(value, Tensor)]
    out = tensors[0].new_empty(torch.broadcast_shapes(*(tensor.shape for tensor in tensors)))
    return normal_like(out, mean, std, generator=generator)


@decomposes(aten.normal.float_float)
def normal_of_size(mean: float, std: float, size: Any, *, generator: torch.Generator | None = None, **kind: Any) -> Any:
    return normal_like(torch.empty(size, **kind), mean, std, generator=generator)


@decomposes(aten.rrelu_with_noise.default, in_place=aten.rrelu_with_noise_.default)
def rrelu(
    x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False,
    generator: torch.Generator | None = None,
) -> Any:  # fmt: skip
    if generator is not None:
        return NotImplemented
    if not training:
        return torch.nn.functional.leaky_relu(x, (lower + upper) / 2)
    return x * noise.copy_(uniform(x, lower, upper).masked_fill(x > 0, 1))


@decomposes(aten.randperm.default)
def randperm(
    n: Size, *, dtype: torch.dtype | None = None, device: torch.device | None = None, **_layout: Any
) -> Tensor:
    return sorted_order(torch.randint(2**62, (n,), device=device)).to(dtype or torch.int64)


@decomposes(aten.multinomial.default)
def multinomial(
    x: Tensor, num_samples: Size, replacement: bool = False, *, generator: torch.Generator | None = None
) -> Any:
    if generator is not None:
        return NotImplemented
    require(num_samples > 0, "multinomial: expected at least one sample")
    require(x.shape[-1] > 0, "multinomial: expected at least one category")
    weights = x.to(torch.promote_types(x.dtype, torch.float32))
    valid = ((weights >= 0) & (weights < torch.inf)).all() & (weights > 0).any(-1).all()
    assert_async(valid, "multinomial: expected finite weights that are not negative, and not all zero")
    if replacement and not known(num_samples == 1):
        # A parallel sum of floats need not be monotonic, and could then choose a category of weight zero.
        shares = weights.double() / weights.sum(-1, keepdim=True, dtype=torch.float64)
        ends = (shares * 2**48).ceil().long().cumsum(-1)
        draws = torch.randint(2**62, (*x.shape[:-1], num_samples), device=x.device) % ends[..., -1:]
        return torch.searchsorted(ends, draws, right=True)
    require(num_samples <= x.shape[-1], "multinomial: expected no more samples than categories")
    # Each category waits for an exponential time at its own rate, and the earliest are drawn.
    waits = (-torch.log1p(-_unit(x, x.shape))).clamp(min=1e-30)
    scores = weights.log() - waits.log()
    return scores.argmax(-1, keepdim=True) if known(num_samples == 1) else sorted_order(scores, True, num_samples)
