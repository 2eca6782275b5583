"""Reads and writes at places that the elements of other tensors choose."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import torch

from ingot._compiler import _ir
from ingot._compiler.lower.tensor import SIGNED, Map, Number, Tensor, where

# Each index, as an int64 tensor that broadcasts, with the extent outside which it selects nothing.
Indices = Sequence[tuple[Tensor, Number]]


def gather(source: Tensor, shape: Sequence[Number], indices: Indices, at: Map) -> Tensor:
    extents = [extent for _, extent in indices]
    operands = (index.expand(shape) for index, _ in indices)
    point = at(*_ir.variables([*shape, *extents]))
    return source.graph.add("gather", source.dtype, shape, source, *operands, at=point, limits=extents)


def ordered_bits(bits: Tensor) -> Tensor:
    """From a float's bits to an integer that orders as the float does, and back."""
    return where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)


@dataclasses.dataclass(frozen=True)
class Scatter:
    """`base`, with each element of `update` combined into its place: by "add", "min" or "max", or else by "copy".

    Of several that are copied to one place, any may stay. It is kept apart from its result so that a write through a
    view can go straight into the whole tensor.
    """

    base: Tensor
    update: Tensor
    at: Map
    indices: Indices = ()
    combine: str = "copy"

    @property
    def is_direct(self) -> bool:
        """Whether a GPU can do it in the base's own memory."""
        base = self.base
        return self.combine == "copy" or (base.dtype.itemsize >= 4 and (self.combine == "add" or not base.is_float))

    def _as(self, convert: Callable[[Tensor], Tensor]) -> Tensor:
        return dataclasses.replace(self, base=convert(self.base), update=convert(self.update)).result()

    def result(self) -> Tensor:
        base, update = self.base, self.update
        if not self.is_direct and base.dtype.itemsize < 4:
            return self._as(lambda x: x.to(torch.float32 if base.is_float else torch.int32)).to(base.dtype)
        if not self.is_direct:
            signed = SIGNED[base.dtype.itemsize]
            # Both ends of the integers stand for a NaN, which must win.
            end = getattr(torch.iinfo(signed), self.combine)
            return ordered_bits(self._as(lambda x: where(x.ne(x), end, ordered_bits(x.bitcast(signed))))).bitcast(
                base.dtype
            )
        extents = [extent for _, extent in self.indices]
        operands = [base, update, *(index.expand(update.shape) for index, _ in self.indices)]
        point = self.at(*_ir.variables([*update.shape, *extents]))
        fields = {"at": point, "limits": extents, "combine": self.combine}
        return base.graph.add("scatter", base.dtype, base.shape, *operands, **fields)
