"""Softmax and the norms, which nearly every model has. Their decompositions are several times slower to lower."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ingot._compiler.kernels.registry import DECOMPOSITIONS
from ingot._compiler.lower.reductions import axes_of, mean_of
from ingot._compiler.lower.table import Call, rule
from ingot._compiler.lower.tensor import Number, Tensor, apply, count_of, where

aten = torch.ops.aten


def _from_largest(x: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """The largest, each element less that, and the sum of the exponentials of those."""
    axes = axes_of(x, dim)
    largest = x.widened().reduce("max", axes, keep=True)
    shifted = x.widened() - largest
    return largest, shifted, apply("exp", shifted).reduce("add", axes, keep=True)


@rule(aten._softmax)
def softmax(call: Call, x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    _, shifted, total = _from_largest(x, dim)
    return apply("quick_div", apply("exp", shifted), total)


@rule(aten._safe_softmax)
def safe_softmax(call: Call, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(call.dtype)
    return where(_from_largest(x, dim)[0].eq(-math.inf), 0, softmax(call, x, dim))


@rule(aten._log_softmax)
def log_softmax(call: Call, x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    _, shifted, total = _from_largest(x, dim)
    return shifted - apply("log", total)


@rule(aten._softmax_backward_data)
def softmax_backward(call: Call, gradient: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    gradient, result = gradient.widened(), result.widened()
    return result * (gradient - (gradient * result).reduce("add", axes_of(result, dim), keep=True))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)


@rule(aten.native_layer_norm)
def layer_norm(
    call: Call, x: Tensor, sizes: Sequence[Number], weight: Tensor | None, bias: Tensor | None, eps: Any
) -> tuple[Tensor, Tensor, Tensor]:
    x, axes = x.widened(), range(x.ndim - len(sizes), x.ndim)
    middle = mean_of(x, axes)
    scale = apply("rsqrt", mean_of((x - middle) * (x - middle), axes) + call.graph.full((), eps, x.dtype))
    return _affine((x - middle) * scale, weight, bias), middle, scale


@rule(aten._fused_rms_norm)
def rms_norm(call: Call, x: Tensor, sizes: Sequence[Number], weight: Tensor | None, eps: Any) -> tuple[Tensor, Tensor]:
    x, axes = x.widened(), range(x.ndim - len(sizes), x.ndim)
    least = call.graph.full((), torch.finfo(x.dtype).eps if eps is None else eps, x.dtype)
    scale = apply("rsqrt", mean_of(x * x, axes) + least)
    return _affine(x * scale, weight, None), scale


@rule(aten._native_batch_norm_legit_no_training)
def batch_norm(
    call: Call, x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, momentum: Any,
    eps: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Two vectors, which fold at load, leave a convolution's epilogue more registers than four would."""
    x = x.widened()
    for vector in (vector for vector in (weight, bias, mean, variance) if vector is not None):
        call.graph.require_equal(count_of(vector.shape), x.shape[1], "expected one element for each channel")
    inverse = 1 / apply("sqrt", variance.to(x.dtype) + call.graph.full((), eps, x.dtype))
    scale = _affine(inverse, weight, None)
    shift = _affine(-mean.to(x.dtype) * scale, None, bias)
    return apply("fma", x, scale.along(1, x.ndim), shift.along(1, x.ndim)), mean, inverse


def _reserving_nothing(training: bool, x: torch.Tensor, *args: Any) -> tuple[torch.Tensor, ...]:
    """Tracing would ask cuDNN how much memory to reserve for the gradient, which needs a GPU."""
    *vectors, momentum, eps = args
    return *aten.native_batch_norm(x, *vectors, training, momentum, eps), x.new_empty(0, dtype=torch.uint8)


DECOMPOSITIONS[aten._batch_norm_with_update.default] = functools.partial(_reserving_nothing, True)
DECOMPOSITIONS[aten._batch_norm_no_update.default] = functools.partial(_reserving_nothing, False)


@rule(aten.miopen_batch_norm)
def batch_norm_on_amd(call: Call, *args: Any) -> Any:
    x, weight, bias, mean, variance, training, momentum, eps = args
    return NotImplemented if training else batch_norm(call, x, weight, bias, mean, variance, momentum, eps)[0]


@rule(aten._weight_norm_interface)
def weight_norm(call: Call, direction: Tensor, length: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    x = direction.widened()
    norm = apply("sqrt", (x * x).reduce("add", [axis for axis in range(x.ndim) if axis != x.axis(dim)], keep=True))
    return x * (length.to(x.dtype).reshape(norm.shape) / norm), norm
