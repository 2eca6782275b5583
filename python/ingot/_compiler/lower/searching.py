"""Searches: for values, and for the sequence of a jagged tensor that has an element."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from ingot._compiler._ir import Index
from ingot._compiler.lower.scatter import gather
from ingot._compiler.lower.selection import by_axes, slices_at
from ingot._compiler.lower.table import Call, promoted, rule
from ingot._compiler.lower.tensor import Tensor, where

aten = torch.ops.aten


def _search(call: Call, edges: Tensor, values: Any, *, right: bool, sorter: Tensor | None = None) -> Tensor:
    """The same bisection as eager's, which settles where NaN goes."""
    graph, count, rank = call.graph, edges.shape[-1], edges.ndim
    common = promoted(edges, values)
    edges, values = edges.to(common).widened(), call.full(values, common).widened()
    if sorter is not None:
        sorter.check(0, count, "an index of the sorter is out of range")

    def at(source: Tensor, place: Tensor) -> Tensor:
        return gather(source, values.shape, [(place, count)], lambda *v: [*v[: rank - 1], v[-1]])

    low, high = graph.full(values.shape, 0, torch.int64), graph.full(values.shape, count, torch.int64)
    most = count.constant if count.constant is not None else graph.sizes.env.bounds(graph.sizes.expr(count))[1]
    for _ in range(min(2**40 if most is None else most, 2**40).bit_length()):
        middle = low + ((high - low) >> 1)
        edge = at(edges, middle if sorter is None else at(sorter, middle))
        onward = ~(edge > values if right else edge >= values) & (low < high)
        low, high = where(onward, middle + 1, low), where(onward, high, middle)
    return low


@rule(aten.bucketize)
def bucketize(call: Call, values: Any, edges: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    return _search(call, edges, values, right=right)


@rule(aten.searchsorted)
def searchsorted(
    call: Call, edges: Tensor, values: Any, *, out_int32: bool = False, right: bool = False, side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return _search(call, edges, values, right=right or side == "right", sorter=sorter)


def _bounds(offsets: Tensor, count: Index) -> tuple[Tensor, Tensor]:
    """Where each sequence starts and ends among `count` elements, as columns."""
    offsets.check(0, count + 1, "an offset is out of range")
    shape, wide = [offsets.shape[0] - 1, Index(1)], offsets.to(torch.int64)
    return wide.view(shape, lambda i, _: [i]), wide.view(shape, lambda i, _: [i + 1])


@rule(aten._jagged_to_padded_dense_forward)
def padded(call: Call, values: Tensor, offsets: list[Tensor], lengths: Any, padding: float = 0.0) -> Tensor:
    starts, ends = _bounds(offsets[0], values.shape[0])
    place = starts + call.graph.index(call.shape[1:2], lambda i: i)
    return where((place < ends).along(0, len(call.shape)), slices_at(values, 0, place).read(values), padding)


@rule(aten._padded_dense_to_jagged_forward)
def jagged(call: Call, dense: Tensor, offsets: list[Tensor], total: Any = None) -> Tensor:
    """What lies beyond the padded length is 0."""
    starts, ends = (bound.reshape(bound.shape[:1]) for bound in _bounds(offsets[0], call.shape[0]))
    place = call.graph.index(call.shape[:1], lambda i: i)
    row = _search(dataclasses.replace(call, shape=place.shape), ends, place, right=True)
    return by_axes(dense, {0: row, 1: place - slices_at(starts, 0, row).read(starts)}).read(dense)


@rule(aten.isin.Tensor_Scalar, aten.isin.Scalar_Tensor)
def isin(call: Call, elements: Any, tests: Any, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    common = promoted(elements, tests)
    a, b = (call.graph.full(getattr(x, "shape", ()), x, common).widened() for x in (elements, tests))
    found = a.eq(b).to(torch.int32).reduce("max", range(a.ndim, max(a.ndim, b.ndim))) > 0
    return found ^ invert
