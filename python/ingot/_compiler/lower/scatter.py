"""Reads and writes at places that the elements of other tensors choose."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import torch

from ingot._compiler import _ir
from ingot._compiler.lower.tensor import Number, Tensor

# Each index, as an int64 tensor that broadcasts, with the extent outside which it selects nothing.
Indices = Sequence[tuple[Tensor, Number]]
# From the coordinates of a point, and then the value of each index there, to a point.
Map = Callable[..., Sequence[Number]]


def gather(source: Tensor, shape: Sequence[Number], indices: Indices, at: Map) -> Tensor:
    extents = [extent for _, extent in indices]
    operands = (index.expand(shape) for index, _ in indices)
    point = at(*_ir.variables([*shape, *extents]))
    return source.graph.add("gather", source.dtype, shape, source, *operands, at=point, limits=extents)


@dataclasses.dataclass(frozen=True)
class Scatter:
    """`base`, with each element of `update` put or added at its place. Of several that are put at one, any may stay.

    It is kept apart from its result so that a write through a view can go straight into the whole tensor.
    """

    base: Tensor
    update: Tensor
    at: Map
    indices: Indices = ()
    accumulate: bool = False

    def result(self) -> Tensor:
        base, update = self.base, self.update
        if self.accumulate and base.dtype.itemsize < 4:
            wide = torch.float32 if base.is_float else torch.int32
            return dataclasses.replace(self, base=base.to(wide), update=update.to(wide)).result().to(base.dtype)
        extents = [extent for _, extent in self.indices]
        operands = [base, update, *(index.expand(update.shape) for index, _ in self.indices)]
        point = self.at(*_ir.variables([*update.shape, *extents]))
        combine = "add" if self.accumulate else "copy"
        return base.graph.add("scatter", base.dtype, base.shape, *operands, at=point, limits=extents, combine=combine)
