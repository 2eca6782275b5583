"""The elements of a tensor that some tensors of indices select."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from ingot._compiler._ir import Index
from ingot._compiler.kernels import cpu_order
from ingot._compiler.lower.movement import replaced
from ingot._compiler.lower.scatter import Indices, Scatter, gather
from ingot._compiler.lower.tensor import Map, Number, Shape, Tensor, broadcast, flatten, where


def checked(index: Tensor, size: Index, *, wraps: bool = False, trusted: bool = False) -> Tensor:
    """With `wraps`, a negative index counts from the end."""
    index = index.to(torch.int64)
    if not trusted:
        where_in = f"an axis of size {size}" if size.constant is not None else "its axis"
        index.check(-size if wraps else 0, size, f"an index is out of range for {where_in}")
    return where(index < 0, index + size, index) if wraps else index


@dataclasses.dataclass(frozen=True)
class Selection:
    """They form a tensor of this shape. Two of them can be one element only if they differ along `repeating`."""

    shape: Shape
    indices: Indices
    at: Map
    repeating: range

    def read(self, x: Tensor) -> Tensor:
        return gather(x, self.shape, self.indices, self.at)

    def write(self, x: Tensor, values: Any, combine: str = "copy", *, exact: bool = False) -> Scatter:
        """With `exact`, a tensor of values may not broadcast."""
        indices = self.indices
        if isinstance(values, Tensor):
            values = self._fitted(values, exact=exact)
            varies = any(values.shape[axis] != 1 for axis in self.repeating)
            indices = self._only_last() if combine == "copy" and varies and cpu_order.as_on_cpu() else indices
        return Scatter(x, x.graph.full(self.shape, values, x.dtype), self.at, indices, combine)

    def _fitted(self, values: Tensor, *, exact: bool) -> Tensor:
        shape = (*[Index(1)] * (len(self.shape) - values.ndim), *values.shape)
        for own, wanted in zip(reversed(shape), (*reversed(self.shape), *[Index(1)] * values.ndim)):
            if exact or own != 1:
                values.graph.require_equal(own, wanted, "expected as many values as there are selected elements")
        return values.reshape(shape[len(shape) - len(self.shape) :])

    def _only_last(self) -> Indices:
        """The indices, of which all but the last for each element select nothing. The CPU writes in order."""
        (first, extent), *others = self.indices
        graph, shape = first.graph, broadcast(*(index.shape for index, _ in self.indices))
        apart = [axis for axis, size in enumerate(shape) if size != 1 and axis not in self.repeating]
        turn = graph.index(shape, lambda *point: flatten(point, shape))

        def at(*variables: Index) -> list[Index]:
            return [*(variables[axis] for axis in apart), *variables[len(shape) :]]

        nobody = graph.full([*(shape[axis] for axis in apart), *(n for _, n in self.indices)], -1, torch.int64)
        last = gather(Scatter(nobody, turn, at, self.indices, "max").result(), shape, self.indices, at)
        return [(where(last.eq(turn), first, -1), extent), *others]


def by_axes(x: Tensor, given: dict[int, Tensor]) -> Selection:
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

    return Selection(shape, indices, at, range(first, first + len(middle)))


def slices_at(x: Tensor, axis: int, index: Tensor) -> Selection:
    return by_axes(x, {axis: index})


def by_elements(x: Tensor, dim: int, index: Tensor, *, trusted: bool = False) -> Selection:
    """Each element of the index gives one coordinate, and has the others."""
    axis = x.axis(dim)
    for other, (own, needed) in enumerate(zip(x.shape, index.shape, strict=True)):
        x.graph.require(0 if other == axis else own - needed, "expected an index no larger than the tensor")
    indices = [(checked(index, x.shape[axis], trusted=trusted), x.shape[axis])]
    return Selection(index.shape, indices, lambda *v: replaced(v[:-1], axis, v[-1]), range(axis, axis + 1))
