"""Turns a launch's stores into the values that its storages hold afterwards."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from ingot._compiler import _ir
from ingot._compiler._ir import Index
from ingot._compiler.lift import arithmetic
from ingot._compiler.lift.accesses import Access, Box
from ingot._compiler.lift.evaluate import Evaluator
from ingot._compiler.lift.kernel import Bound
from ingot._compiler.lift.terms import (
    Computed,
    Float,
    Holds,
    Integer,
    Loaded,
    Reduced,
    Space,
    Term,
    Undefined,
    Unliftable,
    within,
)
from ingot._compiler.lower.scatter import Scatter
from ingot._compiler.lower.tensor import Graph, Number, Shape, Tensor, count_of, flatten, where


class _Emitter:
    """A term's tensor has only the axes along which it varies, so a row's statistic is computed once for the row."""

    def __init__(self, graph: Graph, bound: Bound, space: Space) -> None:
        self._graph, self._bound, self._space = graph, bound, space
        self._made: dict[Term, Tensor] = {}

    def over(self, term: Term, axes: Sequence[int]) -> Tensor:
        own = sorted(term.axes)
        if term not in self._made:
            self._made[term] = self._make(term, own)
        return self._made[term].view(self._shape(axes), lambda *point: [point[axes.index(axis)] for axis in own])

    def _shape(self, axes: Sequence[int]) -> list[Index]:
        return [self._space.extents[axis] for axis in axes]

    def _at(self, index: Index, axes: Sequence[int], point: Sequence[Index]) -> Index:
        return index.substitute([point[axes.index(a)] if a in axes else 0 for a in range(len(self._space.extents))])

    def _make(self, term: Term, axes: list[int]) -> Tensor:
        graph, shape = self._graph, self._shape(axes)

        def indexed(index: Index) -> Tensor:
            return graph.index(shape, lambda *point: self._at(index, axes, point))

        match term:
            case Computed():
                return term.function(*(self.over(operand, axes) for operand in term.operands))
            case Integer():
                return indexed(term.index).to(term.dtype)
            case Holds():
                holds = graph.full(shape, True, torch.bool)
                for number, margin in enumerate(term.margins):
                    holds = holds & (indexed(margin) >= 0) if number else indexed(margin) >= 0
                return holds
            case Float() if isinstance(term.value, int | float):
                return graph.full((), float(term.value), term.dtype)
            case Float():
                return graph.add("real", torch.float64, (), number=graph.sizes.real(term.value)).to(term.dtype)
            case Loaded():
                return self._loaded(term, axes)
            case Reduced():
                return self._reduced(term, axes)
            case Undefined():
                raise Unliftable("it may use a lane that a load with no `other` has masked", term.line)
        raise Unliftable("it computes with a pointer")

    def _loaded(self, term: Loaded, axes: list[int]) -> Tensor:
        index, held = term.address.index, self._bound.held[term.address.storage]
        shape, count = self._shape(axes), count_of(held.shape)
        if within(index, count):
            found = held.view(shape, lambda *point: _ir.unflatten(self._at(index, axes, point), held.shape))
        else:
            found = held.reshape([count]).padded(shape, lambda *point: [self._at(index, axes, point)], 0)
        return found.bitcast(term.dtype)

    def _reduced(self, term: Reduced, axes: list[int]) -> Tensor:
        total = arithmetic.reduced(term.combiner, self.over(term.body, [*axes, term.axis]), len(axes))
        if term.padding is None:
            return total
        padding, graph = self.over(term.padding, axes), self._graph
        # Constants are folded, and equal values are one node.
        if term.combiner == "add" and padding.id == graph.full(total.shape, 0, total.dtype).id:
            return total
        more = arithmetic.combined(term.combiner, total, padding * term.count if term.combiner == "add" else padding)
        return where(graph.full(total.shape, term.count, torch.int64) > 0, more, total)


def _stored(graph: Graph, bound: Bound, store: Access, box: Box) -> Tensor:
    space = Space(box.shape)
    term = Evaluator(bound, space, box.programs).at(store.op.operands[1], box.lanes)
    return _Emitter(graph, bound, space).over(term, range(len(box.shape)))


def _frame(store: Access, count: Index) -> Shape | None:
    """A shape for the storage in which the store's axes are axes too, so that it writes a box."""
    steps = [count, *(store.strides or ())]
    if not all(_ir.is_non_negative(step - 1) for step in steps[1:]):
        return None
    shape = [outer // inner for outer, inner in itertools.pairwise(steps)] + [steps[-1]] * (steps[-1] != 1)
    return tuple(shape) if count_of(shape) == count else None


def _filled(graph: Graph, bound: Bound, store: Access, natural: Shape) -> Tensor:
    """For a store that writes all of a storage in order. Without a reduction, blocks and rows mean nothing to it."""
    divides = all(_ir.is_non_negative(size - 1) for size in store.box.shape[1:])
    return _stored(
        graph, bound, store, store.box.reshaped(natural) if divides and not bound.kernel.reduces else store.box
    )


def written(graph: Graph, bound: Bound, stores: Sequence[Access]) -> Tensor:
    """For all the stores into one storage, which are proved not to overlap."""
    first, held = stores[0], bound.held[stores[0].address.storage]
    count = count_of(held.shape)
    # A kernel takes bools as bytes, and may store any byte.
    dtype = torch.int8 if held.dtype == torch.bool else held.dtype
    covers = graph.sizes.equal(sum((count_of(store.box.shape) for store in stores), Index(0)), count)
    if covers and len(stores) == 1 and first.address.index == flatten(_ir.variables(first.box.shape), first.box.shape):
        return _filled(graph, bound, first, held.shape).bitcast(dtype)
    frame = _frame(first, count) or held.shape
    whole = graph.empty(frame, dtype) if covers else held.bitcast(dtype).reshape(frame)
    for store in stores:

        def at(*point: Index, index: Index = store.address.index) -> Sequence[Number]:
            return _ir.unflatten(index.substitute(point), frame)

        whole = Scatter(whole, _stored(graph, bound, store, store.box).bitcast(dtype), at).result()
    return whole
