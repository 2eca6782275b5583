"""Ops that move elements by their coordinates alone, into a new tensor. Views need no rule."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ingot._compiler import _ir
from ingot._compiler._ir import Index
from ingot._compiler.kernels.registry import DECOMPOSITIONS
from ingot._compiler.lower.scatter import Scatter
from ingot._compiler.lower.table import Call, rule
from ingot._compiler.lower.tensor import Number, Tensor, count_of, shape_of, where

aten, prims = torch.ops.aten, torch.ops.prims
# Python's slices stand for no end with numbers above this.
_BEYOND = 2**62


def replaced(point: Sequence[Number], axis: int, *coordinates: Number) -> list[Number]:
    return [*point[:axis], *coordinates, *point[axis + 1 :]]


def _placed(base: Tensor, part: Tensor, axis: int, start: Number, step: Number = 1) -> Tensor:
    part = part.to(base.dtype).expand(replaced(base.shape, axis, part.shape[axis]))
    return Scatter(base, part, lambda *point: replaced(point, axis, point[axis] * step + start)).result()


@rule(aten.cat, prims.cat)
def cat(call: Call, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    whole, start = call.graph.empty(call.shape, call.dtype), Index(0)
    # An empty vector may stand among tensors of any rank.
    for part in (part for part in tensors if part.ndim == whole.ndim):
        whole = _placed(whole, part, whole.axis(dim), start)
        start = start + part.shape[whole.axis(dim)]
    return whole


rule(aten.stack)(lambda call, tensors, dim=0: _stack(call, tensors, dim % len(call.shape)))


def _stack(call: Call, tensors: Sequence[Tensor], axis: int) -> Tensor:
    return cat(call, [x.reshape([*x.shape[:axis], 1, *x.shape[axis:]]) for x in tensors], axis)


def _require_shape(part: Tensor, shape: Sequence[Number]) -> None:
    for own, wanted in zip(part.shape, shape, strict=True):
        part.graph.require_equal(own, wanted, "expected a source of the slice's shape")


def _from_start(index: Number, size: Index) -> Index:
    """A negative index counts from the end."""
    return size * _ir.minimum(_ir.maximum(-index, 0), 1) + index


@rule(aten.slice_scatter)
def slice_scatter(
    call: Call, x: Tensor, part: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Number = 1
) -> Tensor:
    axis = x.axis(dim)
    size = x.shape[axis]
    first = _ir.minimum(_ir.maximum(_from_start(0 if start is None else start, size), 0), size)
    is_open = end is None or (isinstance(end, int) and end >= _BEYOND)
    last = size if is_open else _ir.minimum(_ir.maximum(_from_start(end, size), first), size)
    _require_shape(part, replaced(x.shape, axis, (last - first + step - 1) // step))
    return _placed(x, part, axis, first, step)


@rule(aten.select_scatter)
def select_scatter(call: Call, x: Tensor, part: Tensor, dim: int, index: Number) -> Tensor:
    axis = x.axis(dim)
    for margin in (x.shape[axis] + index, x.shape[axis] - 1 - index):
        call.graph.require(margin, "an index is out of range")
    _require_shape(part, replaced(x.shape, axis))
    return _placed(x, part.reshape(replaced(x.shape, axis, 1)), axis, _from_start(index, x.shape[axis]))


rule(aten.slice_backward)(lambda call, part, sizes, *place: slice_scatter(call, call.full(0), part, *place))
rule(aten.select_backward)(lambda call, part, sizes, *place: select_scatter(call, call.full(0), part, *place))


@rule(aten.constant_pad_nd)
def constant_pad(call: Call, x: Tensor, pads: Sequence[Number], value: Any = 0) -> Tensor:
    before = [*[0] * (x.ndim - len(pads) // 2), *pads[-2::-2]]
    return x.padded(call.shape, lambda *point: [i - pad for i, pad in zip(point, before)], value)


def _edge_pad(inside: Callable[[Index, Index], Index]) -> Callable[..., Tensor]:
    def pad(call: Call, x: Tensor, pads: Sequence[Number]) -> Tensor:
        lead = x.ndim - len(pads) // 2

        def at(*point: Index) -> list[Index]:
            moved = zip(point[lead:], pads[-2::-2], x.shape[lead:], strict=True)
            return [*point[:lead], *(inside(i - pad, size - 1) for i, pad, size in moved)]

        return x.view(call.shape, at)

    return pad


def _replicated(i: Index, last: Index) -> Index:
    return _ir.minimum(_ir.maximum(i, 0), last)


def _reflected(i: Index, last: Index) -> Index:
    return _ir.minimum(_ir.maximum(i, -i), 2 * last - i)


rule(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)(_edge_pad(_reflected))
rule(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)(_edge_pad(_replicated))


@rule(aten.replication_pad1d_backward, aten.replication_pad2d_backward, aten.replication_pad3d_backward)
def replication_pad_backward(call: Call, gradient: Tensor, x: Tensor, pads: Sequence[Number]) -> Scatter:
    lead = x.ndim - len(pads) // 2

    def source(axis: int, pad: Number) -> tuple[Tensor, Index]:
        size = x.shape[axis]
        return call.graph.index(gradient.shape, lambda *point: _replicated(point[axis] - pad, size - 1)), size

    indices = list(itertools.starmap(source, enumerate(pads[-2::-2], lead)))
    return Scatter(call.full(0), gradient, lambda *v: [*v[:lead], *v[x.ndim :]], indices, "add")


@rule(aten.flip, prims.rev)
def flip(call: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    axes = set(map(x.axis, dims))
    return x.view(x.shape, lambda *point: [x.shape[a] - 1 - i if a in axes else i for a, i in enumerate(point)])


@rule(aten.roll)
def roll(call: Call, x: Tensor, shifts: Sequence[Number], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return roll(call, x.reshape([count_of(x.shape)]), shifts, [0]).reshape(x.shape)
    total = shape_of([sum(s for s, dim in zip(shifts, dims) if x.axis(dim) == a) for a in range(x.ndim)])
    return x.view(x.shape, lambda *point: [(i + -s % size) % size for i, s, size in zip(point, total, x.shape)])


@rule(aten.repeat)
def repeat(call: Call, x: Tensor, repeats: Sequence[Number]) -> Tensor:
    lead = len(call.shape) - x.ndim
    return x.view(call.shape, lambda *point: [i % size for i, size in zip(point[lead:], x.shape)])


# Tracing refuses this one where the strides allow no view, and eager does not.
DECOMPOSITIONS[aten.view_copy.default] = lambda x, sizes: x.reshape(sizes).clone(memory_format=torch.contiguous_format)


def _above_diagonal(x: Tensor) -> Tensor:
    return x.graph.index(x.shape[-2:], lambda row, column: column - row)


rule(aten.tril)(lambda call, x, diagonal=0: where(_above_diagonal(x) <= diagonal, x, 0))
rule(aten.triu)(lambda call, x, diagonal=0: where(_above_diagonal(x) >= diagonal, x, 0))
