"""Splits a Fourier transform of several axes into one for each, which the IR has a rule for.

Tracing gives the whole op's result strides that overlap, unless its axes come in rising order.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ingot._compiler.kernels.registry import decomposes
from ingot._compiler.kernels.sizes import Size, dense

aten = torch.ops.aten


def _each(z: Tensor, axes: Sequence[int], scaling: int, forward: bool) -> Tensor:
    for axis in axes:
        z = aten._fft_c2c(z, [axis], scaling, forward)
    return z


def _innermost(x: Tensor, axes: Sequence[int]) -> Tensor:
    """With those axes last in memory, as eager has them."""
    ours, last = sorted(axis % x.dim() for axis in axes), list(range(x.dim() - len(axes), x.dim()))
    return dense(x.movedim(ours, last)).movedim(last, ours)


@decomposes(aten._fft_c2c.default)
def of_complex(z: Tensor, axes: Sequence[int], scaling: int, forward: bool) -> Any:
    return _innermost(_each(z, axes, scaling, forward), axes) if len(axes) > 1 else NotImplemented


@decomposes(aten._fft_r2c.default)
def of_real(x: Tensor, axes: Sequence[int], scaling: int, onesided: bool) -> Any:
    if len(axes) < 2:
        return NotImplemented
    return _innermost(_each(aten._fft_r2c(x, axes[-1:], scaling, onesided), axes[:-1], scaling, True), axes)


@decomposes(aten._fft_c2r.default)
def to_real(z: Tensor, axes: Sequence[int], scaling: int, length: Size) -> Any:
    if len(axes) < 2:
        return NotImplemented
    return _innermost(aten._fft_c2r(_each(z, axes[:-1], scaling, False), axes[-1:], scaling, length), axes)
