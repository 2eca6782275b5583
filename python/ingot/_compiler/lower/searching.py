"""Searches for values."""

from __future__ import annotations

from typing import Any

import torch

from ingot._compiler.lower.scatter import gather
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


@rule(aten.isin.Tensor_Scalar, aten.isin.Scalar_Tensor)
def isin(call: Call, elements: Any, tests: Any, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    common = promoted(elements, tests)
    a, b = (call.graph.full(getattr(x, "shape", ()), x, common).widened() for x in (elements, tests))
    found = a.eq(b).to(torch.int32).reduce("max", range(a.ndim, max(a.ndim, b.ndim))) > 0
    return found ^ invert
