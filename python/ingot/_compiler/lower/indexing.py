"""Ops that take indices from tensors. Each index is checked as eager checks it, and one that fails selects nothing."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from ingot._compiler._ir import Index
from ingot._compiler.lower.movement import replaced
from ingot._compiler.lower.scatter import Indices, Map, Scatter, gather
from ingot._compiler.lower.table import Call, rule
from ingot._compiler.lower.tensor import Number, Shape, Tensor, broadcast, where

aten = torch.ops.aten


def checked(index: Tensor, size: Index, *, wraps: bool = False, trusted: bool = False) -> Tensor:
    """With `wraps`, a negative index counts from the end."""
    index = index.to(torch.int64)
    if not trusted:
        where_in = f"an axis of size {size}" if size.constant is not None else "its axis"
        index.check(-size if wraps else 0, size, f"an index is out of range for {where_in}")
    return where(index < 0, index + size, index) if wraps else index


def _vector(x: Tensor) -> Tensor:
    return x if x.ndim else x.reshape([1])


@dataclasses.dataclass
class _Selection:
    """The elements of a tensor that some indices select, as a tensor of this shape."""

    shape: Shape
    indices: Indices
    at: Map

    def read(self, x: Tensor) -> Tensor:
        return gather(x, self.shape, self.indices, self.at)

    def write(self, x: Tensor, values: Any, *, accumulate: bool = False) -> Scatter:
        if isinstance(values, Tensor) and values.ndim > len(self.shape):
            values = values.reshape(values.shape[values.ndim - len(self.shape) :])
        return Scatter(x, x.graph.full(self.shape, values, x.dtype), self.at, self.indices, accumulate)


def _by_axes(x: Tensor, given: dict[int, Tensor]) -> _Selection:
    """As in NumPy, the indices' axes stand where the indexed ones did, or first if those are apart."""
    axes, middle = sorted(given), broadcast(*(index.shape for index in given.values()))
    kept = [axis for axis in range(x.ndim) if axis not in given]
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    sizes = [x.shape[axis] for axis in kept]
    shape = (*sizes[:first], *middle, *sizes[first:])
    indices = [(given[a].along(first + len(middle) - given[a].ndim, len(shape)), x.shape[a]) for a in axes]

    def at(*variables: Index) -> list[Number]:
        found = dict(zip((*kept, *axes), (*variables[:first], *variables[first + len(middle) :]), strict=True))
        return [found[axis] for axis in range(x.ndim)]

    return _Selection(shape, indices, at)


def _advanced(x: Tensor, indices: Sequence[Tensor | None], *, trusted: bool) -> _Selection | None:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        return None
    return _by_axes(x, {a: checked(index, x.shape[a], wraps=True, trusted=trusted) for a, index in given.items()})


def _slices(x: Tensor, dim: int, index: Tensor, *, wraps: bool = False) -> _Selection:
    return _by_axes(x, {x.axis(dim): checked(_vector(index), x.shape[dim], wraps=wraps)})


def _elements(x: Tensor, dim: int, index: Tensor) -> _Selection:
    axis, index = x.axis(dim), _vector(index)
    indices = [(checked(index, x.shape[axis]), x.shape[axis])]
    return _Selection(index.shape, indices, lambda *v: replaced(v[:-1], axis, v[-1]))


def _get(x: Tensor, indices: Sequence[Tensor | None], *, trusted: bool) -> Any:
    return NotImplemented if (found := _advanced(x, indices, trusted=trusted)) is None else found.read(x)


def _put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool, *, trusted: bool) -> Any:
    found = _advanced(x, indices, trusted=trusted)
    return NotImplemented if found is None else found.write(x, values, accumulate=accumulate)


rule(aten.index)(lambda call, x, indices: _get(x, indices, trusted=False))
rule(aten._unsafe_index)(lambda call, x, indices: _get(x, indices, trusted=True))
rule(aten.index_put, aten._index_put_impl)(
    lambda call, x, indices, values, accumulate=False, unsafe=False: _put(x, indices, values, accumulate, trusted=False)
)
rule(aten._unsafe_index_put)(
    lambda call, x, indices, values, accumulate=False: _put(x, indices, values, accumulate, trusted=True)
)
rule(aten.embedding)(lambda call, table, ids, *options: _by_axes(table, {0: checked(ids, table.shape[0])}).read(table))


@rule(aten.index_select)
def index_select(call: Call, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _slices(_vector(x), dim, index).read(_vector(x)).reshape(call.shape)


@rule(aten.gather)
def gather_elements(call: Call, x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if 0 in index.shape:
        return call.graph.empty(call.shape, call.dtype)
    return _elements(_vector(x), dim, index).read(_vector(x)).reshape(call.shape)


def _finished(x: Tensor, scatter: Scatter) -> Tensor | Scatter:
    return scatter if x.ndim else scatter.result().reshape(())


def _put_elements(x: Tensor, dim: int, index: Tensor, source: Any, *, accumulate: bool) -> Tensor | Scatter:
    if 0 in index.shape:
        return x
    found = _elements(_vector(x), dim, index)
    if isinstance(source, Tensor) and source.ndim:
        source = source.view(found.shape, lambda *point: point)
    return _finished(x, found.write(_vector(x), source, accumulate=accumulate))


rule(aten.scatter.src, aten.scatter.value)(lambda call, *args: _put_elements(*args, accumulate=False))
rule(aten.scatter_add)(lambda call, *args: _put_elements(*args, accumulate=True))


@rule(aten.scatter_reduce)
def scatter_sum(
    call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    if reduce != "sum":
        return NotImplemented
    if not include_self:
        cleared = _put_elements(x, dim, index, 0, accumulate=False)
        x = cleared.result() if isinstance(cleared, Scatter) else cleared
    return _put_elements(x, dim, index, source, accumulate=True)


@rule(aten.index_copy)
def index_copy(call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor | Scatter:
    return _finished(x, _slices(_vector(x), dim, index).write(_vector(x), source))


@rule(aten.index_fill)
def index_fill(call: Call, x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor | Scatter:
    return _finished(x, _slices(_vector(x), dim, index, wraps=True).write(_vector(x), value))


@rule(aten.index_add)
def index_add(call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor | Scatter:
    scaled = source.widened() * call.graph.full((), alpha, source.widened().dtype)
    return _finished(x, _slices(_vector(x), dim, index).write(_vector(x), scaled, accumulate=True))


def _search(edges: Tensor, values: Tensor, *, right: bool, sorter: Tensor | None = None) -> Tensor:
    """The same bisection as eager's, which settles where NaN goes."""
    graph, count, rank = values.graph, edges.shape[-1], edges.ndim
    common = torch.promote_types(edges.dtype, values.dtype)
    edges, values = edges.to(common).widened(), values.to(common).widened()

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


def _as_tensor(call: Call, values: Any) -> Tensor:
    dtype = torch.float64 if isinstance(values, float) else torch.int64
    return values if isinstance(values, Tensor) else call.full(values, dtype)


@rule(aten.bucketize)
def bucketize(call: Call, values: Any, edges: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    return _search(edges, _as_tensor(call, values), right=right)


@rule(aten.searchsorted)
def searchsorted(
    call: Call, edges: Tensor, values: Any, *, out_int32: bool = False, right: bool = False, side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return _search(edges, _as_tensor(call, values), right=right or side == "right", sorter=sorter)
