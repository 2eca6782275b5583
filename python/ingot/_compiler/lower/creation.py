"""Ops that make a tensor from numbers, or that copy one."""

from __future__ import annotations

from typing import Any

import torch

from ingot._compiler import _ir
from ingot._compiler._ir import Index
from ingot._compiler.lower.table import Call, rule
from ingot._compiler.lower.tensor import Tensor, apply, count_of, flatten, where, working
from ingot._torch.dispatch import DisableTorchDispatch, DisableTorchFunction

aten, prims = torch.ops.aten, torch.ops.prims


@rule(aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty, aten.new_empty_strided)
@rule(prims.empty_strided, prims.empty_permuted)
def empty(call: Call, *args: Any, **options: Any) -> Tensor:
    return call.graph.empty(call.shape, call.dtype)


rule(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)(
    lambda call, *args, **options: call.full(0)
)
rule(aten.ones, aten.ones_like, aten.new_ones)(lambda call, *args, **options: call.full(1))
rule(aten.scalar_tensor, prims.scalar_tensor)(lambda call, value, **options: call.full(value))
rule(aten.full, aten.full_like, aten.fill, prims.fill)(lambda call, _, value, **options: call.full(value))
rule(aten.new_full)(lambda call, x, sizes, value, **options: call.full(value))


def _ramp(call: Call, start: Any, step: Any) -> Tensor:
    counts = call.graph.index(call.shape, lambda i: i)
    if all(isinstance(number, int | Index) for number in (start, step)):
        return counts * step + start
    wide = torch.float64 if call.graph.like_cpu or call.dtype == torch.float64 else torch.float32
    wide = wide if call.dtype.is_floating_point else torch.int64
    return counts.to(wide) * call.full(step, wide) + call.full(start, wide)


rule(aten.arange.default)(lambda call, end, **options: _ramp(call, 0, 1))
rule(aten.arange)(lambda call, start, end, step=1, **options: _ramp(call, start, step))
rule(prims.iota)(lambda call, length, *, start, step, **options: _ramp(call, start, step))


@rule(aten.resize, aten.resize_as)
def resize(call: Call, x: Tensor, sizes: Any, *, memory_format: torch.memory_format | None = None) -> Any:
    if memory_format not in (None, torch.contiguous_format):
        return NotImplemented
    return x.reshape([count_of(x.shape)]).padded(call.shape, lambda *point: [flatten(point, call.shape)], 0)


@rule(aten.linspace, "ingot::linspace")
def linspace(call: Call, start: Any, end: Any, steps: Any, **options: Any) -> Tensor:
    """Each half is counted from its own end, so both ends are exact."""
    inexact = torch.float64 if call.graph.like_cpu else torch.float32
    wide = working(call.dtype) if call.dtype.is_floating_point else inexact
    first, last = (call.graph.full((), each, call.dtype).to(wide) for each in (start, end))
    (count,), place = call.shape, call.graph.index(call.shape, lambda i: i)
    step = (last - first) / _ir.maximum(count - 1, 1)
    early = place < _ir.maximum(count // 2, 1)
    return where(early, first + step * place.to(wide), last - step * (-place + (count - 1)).to(wide))


def _overflow(dtype: torch.dtype) -> tuple[float, int]:
    """From what size PyTorch does not give the greatest value of an 8-bit float, and the bits that it gives instead."""
    with DisableTorchFunction(), DisableTorchDispatch():
        bits = int(torch.tensor(1e9, device="cpu").to(dtype).view(torch.uint8))
    # Half a unit above the greatest value, where a tie goes to the even code.
    return (464.00003 if dtype == torch.float8_e4m3fn else 61440.0), bits


def converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    if not (dtype.is_floating_point and dtype.itemsize == 1) or x.dtype == dtype:
        return x.to(dtype)
    # The IR's cast saturates, as a GPU's instruction does.
    (limit, bits), x = _overflow(dtype), x.to(torch.float32)
    rounded = x.to(dtype).bitcast(torch.uint8)
    return where(apply("abs", x) >= limit, rounded & 0x80 | bits, rounded).bitcast(dtype)


@rule(aten.clone, aten._to_copy, aten.lift_fresh_copy, prims.clone, prims.convert_element_type, prims.device_put)
def copy(call: Call, x: Tensor, *args: Any, **options: Any) -> Tensor:
    return converted(x, call.dtype)


rule(aten.lift)(copy)
rule(prims.copy_strided)(lambda call, x, strides: x)
rule(aten.copy, prims.copy_to)(lambda call, x, source, non_blocking=False: converted(source, call.dtype))
