"""Turns views and writes in place into values that never change.

Each storage holds one value, whose row-major order is that of the memory. A view is an index map that follows from its
strides alone, so no view op needs a rule of its own.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from ingot._compiler import _ir
from ingot._compiler._ir import Index
from ingot._compiler.capture.tape import Layout, Storage, Tape, Value
from ingot._compiler.lower.scatter import Scatter
from ingot._compiler.lower.tensor import Graph, Number, Shape, Tensor, count_of, where
from ingot._compiler.sizes.exprs import Expr, expr_of

aten = torch.ops.aten
_LAZY = frozenset((aten._conj.default, aten._neg_view.default))
_UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}


def as_real(layout: Layout) -> Layout:
    """A complex tensor is floats, with a last axis of 2."""
    if not layout.dtype.is_complex:
        return layout
    strides = (*(2 * stride for stride in layout.strides), 1)
    return Layout(layout.dtype.to_real(), (*layout.sizes, 2), strides, 2 * layout.offset)


@dataclasses.dataclass(frozen=True)
class Strided:
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: Index

    def address(self, point: Sequence[Number]) -> Index:
        return sum(map(operator.mul, self.strides, point), self.offset)

    @functools.cached_property
    def order(self) -> list[int] | None:
        """Its axes from the outermost, if they fill a stretch of memory from its start."""
        left = [axis for axis, size in enumerate(self.shape) if size != 1]
        order = [axis for axis in range(len(self.shape)) if axis not in left]
        inner: list[int] = []
        stride = Index(1)
        while (axis := next((axis for axis in reversed(left) if self.strides[axis] == stride), None)) is not None:
            left.remove(axis)
            inner.insert(0, axis)
            stride = stride * self.shape[axis]
        if 0 in self.shape or (not left and self.offset == 0 and inner == sorted(inner)):
            return list(range(len(self.shape)))
        return None if left or self.offset != 0 else order + inner


@functools.lru_cache(maxsize=4096)
def _with_elements(stride: Expr, sizes: tuple[Expr, ...]) -> Expr:
    """PyTorch's strides count a size of 0 as 1, which makes no difference where none of these sizes is 0."""
    if isinstance(stride, int) or stride.is_Symbol:
        return stride
    positive = {factor for size in sizes for factor in sympy.Mul.make_args(sympy.sympify(size))}

    def is_idle(part: sympy.Basic) -> bool:
        if type(part).__name__ != "Max" or len(part.args) != 2 or part.args[0] != 1:
            return False
        return all(f in positive or (f.is_Integer and f > 0) for f in sympy.Mul.make_args(part.args[1]))

    return stride.replace(is_idle, lambda part: part.args[1])


def _reinterpreted(content: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes as elements of another dtype."""
    old, new = content.dtype.itemsize, dtype.itemsize
    if old == new:
        return content.bitcast(dtype)
    flat, count = content.bitcast(_UNSIGNED[old]).reshape([count_of(content.shape)]), count_of(content.shape)
    if new < old:
        parts = flat.view([count, old // new], lambda i, part: [i])
        shifts = content.graph.index([old // new], lambda part: part * (8 * new)).to(flat.dtype)
        return (parts >> shifts).to(_UNSIGNED[new]).bitcast(dtype)
    ratio = new // old
    pieces = (flat.view([count // ratio], lambda i, k=k: [i * ratio + k]) for k in range(ratio))
    shifted = (piece.to(_UNSIGNED[new]) << 8 * old * k for k, piece in enumerate(pieces))
    return functools.reduce(operator.or_, shifted).bitcast(dtype)


def _flipped(x: Tensor, flips: frozenset[Any]) -> Tensor:
    def negated() -> Tensor:
        return (-x.widened()).to(x.dtype)

    x = negated() if aten._neg_view.default in flips else x
    return where(x.graph.index([2], lambda part: part) < 1, x, negated()) if aten._conj.default in flips else x


class Memory:
    def __init__(self, graph: Graph, tape: Tape) -> None:
        self.contents: dict[Storage, Tensor] = {}
        self._graph, self._tape = graph, tape
        self._strided: dict[Value, Strided] = {}
        # Which of `_conj` and `_neg_view` apply to each lazy view's memory.
        self._flips: dict[Value, frozenset[Any]] = {}

    def strided(self, value: Value) -> Strided:
        """A complex tensor has real parts, along one more axis."""
        if value not in self._strided:
            layout, index = as_real(value.layout), self._graph.sizes.index
            sizes = tuple(map(expr_of, (*layout.sizes, *self._tape.storages[value].owner.layout.sizes)))
            *steps, offset = (index(_with_elements(expr_of(n), sizes)) for n in (*layout.strides, layout.offset))
            self._strided[value] = Strided(layout.dtype, tuple(map(index, layout.sizes)), tuple(steps), offset)
        return self._strided[value]

    def whole_shape(self, storage: Storage) -> Shape:
        """For a value that holds all of a storage, in the dtype of its owner."""
        owner = self.strided(storage.owner)
        if owner.order is not None:
            return tuple(owner.shape[axis] for axis in owner.order)
        return (
            self._graph.sizes.index(storage.elements * (storage.owner.layout.dtype.itemsize // owner.dtype.itemsize)),
        )

    def whole(self, storage: Storage) -> Tensor:
        if storage not in self.contents:
            self.contents[storage] = self._graph.empty(self.whole_shape(storage), self.strided(storage.owner).dtype)
        return self.contents[storage]

    def owns(self, value: Value) -> bool:
        return self._tape.storages[value].owner is value

    def note_view(self, op: Any, base: Any, views: Sequence[Value]) -> None:
        if isinstance(base, Value) and (flips := self._flips.get(base, frozenset()) ^ ({op} & _LAZY)):
            self._flips |= dict.fromkeys(views, flips)

    def copy_storage(self, source: Value, target: Value) -> None:
        self.contents[self._tape.storages[target]] = self.whole(self._tape.storages[source])

    def alias(self, value: Value, layout: Layout) -> Value:
        """Another view of the value's storage."""
        self._tape.storages[view := Value(layout)] = self._tape.storages[value]
        return view

    def read(self, value: Value) -> Tensor:
        return _flipped(self._stored(value), self._flips.get(value, frozenset()))

    def _stored(self, value: Value) -> Tensor:
        view = self.strided(value)
        content = _reinterpreted(self.whole(self._tape.storages[value]), view.dtype)
        if view.order is not None and content.shape == tuple(view.shape[axis] for axis in view.order):
            return content.permute([view.order.index(axis) for axis in range(len(view.shape))])
        return content.view(view.shape, lambda *point: _ir.unflatten(view.address(point), content.shape))

    def grow(self, value: Value) -> None:
        """After `resize_`, which keeps the elements that there were."""
        view, storage = self.strided(value), self._tape.storages[value]
        content = _reinterpreted(self.whole(storage), view.dtype)
        held, needed = count_of(content.shape), view.offset + count_of(view.shape)
        if not _ir.is_non_negative(held - needed):
            self.contents[storage] = content.reshape([held]).padded([_ir.maximum(held, needed)], lambda i: [i], 0)

    def write(self, value: Value, new: Tensor | Scatter) -> None:
        view, storage = self.strided(value), self._tape.storages[value]
        held = self.contents.get(storage)
        held_bytes = (
            count_of(self.whole_shape(storage) if held is None else held.shape)
            * (self.strided(storage.owner) if held is None else held).dtype.itemsize
        )
        covers = view.order is not None and self._graph.sizes.equal(
            count_of(view.shape) * view.dtype.itemsize, held_bytes
        )
        flips = self._flips.get(value)
        if isinstance(new, Scatter) and (covers or flips or new.base.id != self.read(value).id or not new.is_direct):
            new = new.result()
        if isinstance(new, Tensor) and flips:
            new = _flipped(new, flips)
        if isinstance(new, Tensor) and covers:
            self.contents[storage] = new.permute(view.order or ())
            return
        inner = Scatter(new, new, lambda *point: point) if isinstance(new, Tensor) else new
        base = _reinterpreted(self.whole(storage), view.dtype)
        outer = dataclasses.replace(
            inner, base=base, at=lambda *p: _ir.unflatten(view.address(inner.at(*p)), base.shape)
        )
        self.contents[storage] = self._restored(outer.result(), self.whole(storage))

    @staticmethod
    def _restored(content: Tensor, old: Tensor) -> Tensor:
        """Wider elements may have left some bytes at the end out."""
        count = count_of(old.shape)
        if content.dtype.itemsize <= old.dtype.itemsize:
            return content
        narrow = _reinterpreted(content, old.dtype)
        return narrow.reshape([count_of(narrow.shape)]).padded([count], lambda i: [i], old.reshape([count]))
