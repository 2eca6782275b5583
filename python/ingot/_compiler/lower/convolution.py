"""Convolution of every rank, plain or transposed, and its gradients.

Here the channels are always the last axes: an image is [batch, positions..., groups, channels], and filters are
[groups, outs, taps..., ins]. That says nothing of how they lie in memory.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from ingot._compiler import _ir
from ingot._compiler._ir import Index
from ingot._compiler.lower.table import Call, rule
from ingot._compiler.lower.tensor import Number, Tensor, count_of, where, working

aten = torch.ops.aten
# A group with fewer pairs of channels would leave a matmul's tile nearly empty.
_LEAST_PAIRS = 16


@dataclasses.dataclass(frozen=True)
class _Windows:
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool

    def __iter__(self) -> Any:
        return zip(self.stride, self.padding, self.dilation, strict=True)


def _directly(x: Tensor, w: Tensor, sizes: Sequence[Index], windows: _Windows) -> Tensor:
    """As a sum of elementwise products, which fuses."""
    rank, shape = len(sizes), (x.shape[0], *sizes, *w.shape)

    def spread(*point: Index) -> list[Index]:
        axes = zip(point[1 : rank + 1], point[rank + 3 : -1], windows, strict=True)
        if windows.transposed:
            return [i + pad - tap * gap for i, tap, (_, pad, gap) in axes]
        return [i * step - pad + tap * gap for i, tap, (step, pad, gap) in axes]

    steps = windows.stride if windows.transposed else [1] * rank
    x, w = (t.widened() if t.is_float else t.to(torch.int64) for t in (x, w))
    patches = x.padded(shape, lambda *p: [p[0], *(i // s for i, s in zip(spread(*p), steps)), p[rank + 1], p[-1]], 0)
    if set(steps) != {1}:
        between = x.graph.index(shape, lambda *p: sum((i % s for i, s in zip(spread(*p), steps)), Index(0)))
        patches = where(between.eq(0), patches, 0)
    return (patches * w).reduce("add", range(rank + 3, len(shape)))


def _rounded_to_tf32(x: Tensor) -> Tensor:
    """Tensor cores cut off the low bits. That shrinks every product, and the loss adds up from layer to layer."""
    return where(x.ne(x), x, ((x.bitcast(torch.int32) + 0x1000) & -0x2000).bitcast(torch.float32))


def _convolved(x: Tensor, w: Tensor, sizes: Sequence[Index], windows: _Windows, *, narrow: bool, tf32: bool) -> Tensor:
    (groups, outs, *taps, ins), graph, dtype = w.shape, x.graph, working(x.dtype)
    shape = (x.shape[0], *sizes, groups, outs)
    if narrow or not x.is_float or x.dtype.itemsize < 2:
        return _directly(x, w, sizes, windows)
    if tf32:
        x, w = _rounded_to_tf32(x), _rounded_to_tf32(w)
    # Sizes that only a guard makes equal become the same.
    x = x.view([*x.shape[:-2], groups, ins], lambda *point: point)
    plain = groups == 1 and count_of(taps) == 1 and all(window[:2] == (1, 0) for window in windows)
    if plain and tuple(sizes) == x.shape[1:-2]:
        rows = count_of(x.shape[:-2])
        left, right = x.reshape([1, rows, ins]), w.reshape([1, outs, ins]).permute([0, 2, 1])
        return graph.add("matmul", dtype, [1, rows, outs], left, right, exact=not tf32).reshape(shape)
    numbers = [number for window in windows for number in window]
    return graph.add("convolution", dtype, shape, x, w, axes=numbers, number=int(windows.transposed), exact=not tf32)


def _image(x: Tensor, groups: Number) -> Tensor:
    split = x.reshape([x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    return split.permute([0, *range(3, split.ndim), 1, 2])


def _from_image(x: Tensor) -> Tensor:
    return x.permute([0, x.ndim - 2, x.ndim - 1, *range(1, x.ndim - 2)]).reshape(
        [x.shape[0], x.shape[-2] * x.shape[-1], *x.shape[1:-2]]
    )


def _filters(w: Tensor, groups: Number) -> Tensor:
    split = w.reshape([groups, w.shape[0] // groups, *w.shape[1:]])
    return split.permute([0, 1, *range(3, split.ndim), 2])


def _is_narrow(filters: Tensor) -> bool:
    return _ir.is_non_negative(_LEAST_PAIRS - 1 - filters.shape[1] * filters.shape[-1])


@rule(torch.ops.ingot.convolve)
def convolve(
    call: Call, x: Tensor, w: Tensor, bias: Tensor | None, sizes: Any, stride: list[int], padding: list[int],
    dilation: list[int], transposed: bool, groups: int, tf32: bool,
) -> Tensor:  # fmt: skip
    filters, windows = _filters(w, groups), _Windows(stride, padding, dilation, transposed)
    found = _convolved(_image(x, groups), filters, call.shape[2:], windows, narrow=_is_narrow(filters), tf32=tf32)
    return _from_image(found if bias is None else found + bias.reshape(found.shape[-2:]).to(found.dtype))


@rule(aten.convolution_backward)
def gradients(
    call: Call, grad: Tensor, x: Tensor, w: Tensor, bias_sizes: Any, stride: list[int], padding: list[int],
    dilation: list[int], transposed: bool, output_padding: Any, groups: int, wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Each is a convolution too. What no one wants is pruned."""
    rank, filters = w.ndim - 2, _filters(w, groups)
    stride, padding, dilation = (
        numbers * rank if len(numbers) == 1 else numbers for numbers in (stride, padding, dilation)
    )
    tf32 = x.dtype == torch.float32 and not call.graph.like_cpu and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    options, taps = {"narrow": _is_narrow(filters), "tf32": tf32}, range(2, rank + 2)
    # A transposed convolution's filters have their inputs first already.
    back = filters if transposed else filters.permute([0, rank + 2, *taps, 1])
    windows = _Windows(stride, padding, dilation, not transposed)
    of_input = _convolved(_image(grad, groups), back, x.shape[2:], windows, **options)
    # The batch and the channels change places, and so do the stride and the dilation.
    large, small = (_image(t, groups) for t in ((grad, x) if transposed else (x, grad)))
    positions = range(1, rank + 1)
    image = large.permute([rank + 2, *positions, rank + 1, 0])
    weights = small.permute([rank + 1, rank + 2, *positions, 0])
    image = image.view([*image.shape[:-1], weights.shape[-1]], lambda *point: point)
    of_filters = _convolved(image, weights, w.shape[2:], _Windows(dilation, padding, stride, False), **options)
    of_weight = of_filters.permute([rank + 1, rank + 2, 0, *positions]).reshape(w.shape)
    return _from_image(of_input), of_weight, grad.widened().reduce("add", [0, *taps])
