"""The ops with which PyTorch's quantisation flow marks where values are rounded to integers."""

from __future__ import annotations

from typing import Any

import torch

from ingot._compiler.lower.table import Call, rule
from ingot._compiler.lower.tensor import Tensor, apply, working

_PER_TENSOR = ("", ".tensor", ".tensor2")


def _number(call: Call, x: Any, dtype: torch.dtype) -> Tensor:
    return call.graph.full((), x.reshape(()) if isinstance(x, Tensor) else x, dtype)


def _quantized(call: Call, x: Tensor, scale: Tensor, zero: Tensor, least: Any, most: Any) -> Tensor:
    codes = apply("rint", x.widened() * (1 / scale).to(x.widened().dtype)) + zero.to(x.widened().dtype)
    return codes.maximum(_number(call, least, codes.dtype)).minimum(_number(call, most, codes.dtype))


@rule(*(f"quantized_decomposed::quantize_per_tensor{overload}" for overload in _PER_TENSOR))
def quantize(call: Call, x: Tensor, scale: Any, zero: Any, least: Any, most: Any, dtype: torch.dtype) -> Tensor:
    return _quantized(call, x, _number(call, scale, torch.float64), _number(call, zero, torch.int64), least, most)


@rule("quantized_decomposed::quantize_per_channel")
def quantize_per_channel(call: Call, x: Tensor, scales: Tensor, zeros: Tensor, axis: int, *limits: Any) -> Tensor:
    return _quantized(call, x, *(each.along(x.axis(axis), x.ndim) for each in (scales, zeros)), *limits[:2])


@rule(*(f"quantized_decomposed::dequantize_per_tensor{overload}" for overload in _PER_TENSOR))
def dequantize(call: Call, codes: Tensor, scale: Any, zero: Any, *limits: Any, **options: Any) -> Tensor:
    dtype = working(call.dtype)
    return (codes.to(dtype) - _number(call, zero, dtype)) * _number(call, scale, dtype)


@rule("quantized_decomposed::dequantize_per_channel")
def dequantize_per_channel(
    call: Call, codes: Tensor, scales: Tensor, zeros: Tensor | None, axis: int, *limits: Any, **options: Any
) -> Tensor:
    def spread(x: Tensor) -> Tensor:
        return x.to(working(call.dtype)).along(codes.axis(axis), codes.ndim)

    x = codes.to(spread(scales).dtype)
    return (x if zeros is None else x - spread(zeros)) * spread(scales)
