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


@rule("quantized_decomposed::choose_qparams.tensor")
def choose_parameters(call: Call, x: Tensor, least: int, most: int, eps: float, dtype: torch.dtype) -> Any:
    low, high = (x.widened().reduce(op, range(x.ndim)) for op in ("min", "max"))
    (low <= high).check(1, 2, "expected some values, and no NaN")
    low, high = low.minimum(0), high.maximum(0)
    scale = ((high - low).to(x.dtype).widened() / float(most - least)).to(x.dtype).widened().maximum(eps)
    return scale, (least - apply("rint", low / scale).to(torch.int32)).maximum(least).minimum(most)


@rule("quantized::embedding_bag_byte_unpack")
def unpack_rows(call: Call, packed: Tensor) -> Tensor:
    """Each row ends with its scale and its offset, as the bytes of two floats."""

    def number(start: int) -> Tensor:
        parts = packed.view([*call.shape[:-1], 4], lambda *point: [*point[:-1], call.shape[-1] + start + point[-1]])
        shifts = call.graph.index([4], lambda k: 8 * k).to(torch.int32)
        return (parts.to(torch.int32) << shifts).reduce("add", [packed.ndim - 1], keep=True).bitcast(torch.float32)

    return apply("fma", packed.view(call.shape, lambda *point: point).to(torch.float32), number(0), number(4))
