"""How a segment's tensors pass into a plan and back with their strides unchanged.

A plan takes dense tensors and returns row-major ones. The graph, though, has counted on the strides that Dynamo saw,
and may have handed them to a kernel as plain numbers.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch.export import Dim
from torch.fx import GraphModule

from ingot._backend import nodes
from ingot._compiler.capture.weights import memory_of
from ingot._compiler.sizes.exprs import expr_of

aten = torch.ops.aten


def extent(sizes: Sequence[Any], strides: Sequence[Any], offset: Any) -> Any:
    if any(isinstance(size, int) and size == 0 for size in sizes):
        return offset
    return offset + 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def spread(values: torch.Tensor, strides: Sequence[Any], offset: Any) -> torch.Tensor:
    memory = values.new_empty(extent(values.shape, strides, offset))
    distinct = tuple(slice(0, 1) if isinstance(s, int) and s == 0 else slice(None) for s in strides)
    view = aten.as_strided.default(memory, values.shape, strides, offset)
    view[distinct].copy_(values[distinct])
    return view


@dataclasses.dataclass(frozen=True)
class _Span:
    """An input that is not dense. The plan gets the memory that it spans, and its layout as numbers.

    Where that memory holds another input too, and one is written, the input passes `by_value`.
    """

    index: int
    from_start: bool
    written: bool
    by_value: bool


class Edge(Protocol):
    """What building a plan needs to know of the way into it and out of it. `Boundary` says more."""

    def input_orders(self) -> dict[int, tuple[int, ...] | None]: ...
    def dynamic_shapes(self) -> list[Any] | None: ...
    def enter(self, inputs: Sequence[Any]) -> list[Any]: ...
    def unpack(self, passed: Sequence[Any]) -> list[Any]: ...
    def pack(self, passed: Sequence[Any], inputs: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]: ...


class Boundary:
    """The plan's inputs are the segment's, and then the sizes, strides and offset of each span."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any]) -> None:
        graph = module.graph
        self._given = graph.find_nodes(op="placeholder")
        self._recorded = [nodes.value_of(node) for node in self._given]
        self._written = {root for node in graph.nodes for root in nodes.written_roots(node)}
        self._absolute = any(map(nodes.uses_offsets, graph.nodes))
        self.spans = self.spans_for(inputs)
        returned: Any = graph.output_node().args[0]
        self._results = [nodes.value_of(node) for node in returned]
        # For each result that is not row-major: the order of its axes, or None if it has gaps.
        self._orders: dict[int, tuple[int, ...] | None] = {}
        for index, result in enumerate(self._results):
            if isinstance(result, torch.Tensor):
                order = None if nodes.is_shifted(result) else nodes.order_of(result)
                if order != tuple(range(result.ndim)):
                    self._orders[index] = order
        self.is_plain = not self.spans and not self._orders

    def spans_for(self, inputs: Sequence[Any]) -> list[_Span]:
        memory = {i: memory_of(value) for i, value in enumerate(inputs) if isinstance(value, torch.Tensor)}
        spans = []
        for index in memory:
            recorded = self._recorded[index]
            from_start = self._absolute and nodes.is_shifted(recorded)
            if from_start or nodes.order_of(recorded) is None:
                sharing = [self._given[other] for other in memory if memory[other] == memory[index]]
                by_value = len(sharing) > 1 and not self._written.isdisjoint(sharing)
                spans.append(_Span(index, from_start, self._given[index] in self._written, by_value))
        return spans

    def input_orders(self) -> dict[int, tuple[int, ...] | None]:
        spanned = {span.index for span in self.spans}
        tensors = {i: value for i, value in enumerate(self._recorded) if isinstance(value, torch.Tensor)}
        return {index: None if index in spanned else nodes.order_of(value) for index, value in tensors.items()}

    def dynamic_shapes(self) -> list[Any]:
        """For each of the plan's inputs, in the forms that `ingot.export` takes. Equal expressions share a `Dim`."""
        dims: dict[Any, Any] = {}

        def size(number: Any) -> Any:
            if isinstance(expr := expr_of(number), int):
                return expr
            if expr not in dims:
                low = number.node.shape_env.bound_sympy(expr).lower
                dims[expr] = Dim(f"n{len(dims)}", min=min(int(low), 2) if low.is_Integer and low > 0 else 0)
            return dims[expr]

        def scalar(number: Any) -> Any:
            expr = expr_of(number)
            return Dim.STATIC if isinstance(expr, int | float) else dims.get(expr)

        specs = [tuple(map(size, v.shape)) if isinstance(v, torch.Tensor) else None for v in self._recorded]
        specs = [scalar(v) if isinstance(v, nodes.NUMBERS) else spec for v, spec in zip(self._recorded, specs)]
        for span in self.spans:
            value = self._recorded[span.index]
            numbers = [*value.shape, *value.stride(), value.storage_offset() if span.from_start else 0]
            if not span.by_value:
                specs[span.index] = (None if nodes.fixed(numbers) else Dim(f"span{span.index}", min=0),)
            for number in numbers:
                specs.append(Dim.STATIC if isinstance(found := size(number), int) else found)
        return specs

    def enter(self, inputs: Sequence[Any]) -> list[Any]:
        """The plan's inputs, from the segment's."""
        passed = list(inputs)
        for span in self.spans:
            tensor = inputs[span.index]
            sizes, strides, offset = tensor.shape, tensor.stride(), tensor.storage_offset()
            inner = offset if span.from_start else 0
            if not span.by_value:
                passed[span.index] = tensor.as_strided((extent(sizes, strides, inner),), (1,), offset - inner)
            passed += (*sizes, *strides, inner)
        return passed

    def unpack(self, passed: Sequence[Any]) -> list[Any]:
        """While tracing: the segment's inputs, from the plan's."""
        inputs, numbers = list(passed[: len(self._given)]), iter(passed[len(self._given) :])
        for span in self.spans:
            rank = self._recorded[span.index].ndim
            sizes, strides = ([next(numbers) for _ in range(rank)] for _ in range(2))
            if span.by_value:
                inputs[span.index] = spread(inputs[span.index], strides, next(numbers))
            else:
                inputs[span.index] = aten.as_strided.default(inputs[span.index], sizes, strides, next(numbers))
        return inputs

    def pack(self, passed: Sequence[Any], inputs: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        """While tracing: the plan's results, from the segment's. The layouts of those with gaps come last."""
        for span in self.spans:
            if span.by_value and span.written:
                passed[span.index].copy_(inputs[span.index])
        returned = list(results)
        for index, order in self._orders.items():
            if order is None:
                returned.append((results[index].stride(), results[index].storage_offset()))
            else:
                returned[index] = results[index].permute(order)
        return tuple(returned)

    def leave(self, returned: Sequence[Any]) -> Sequence[Any]:
        """The segment's results, from the plan's."""
        results, layouts = list(returned[: len(self._results)]), iter(returned[len(self._results) :])
        for index, order in self._orders.items():
            if order is None:
                result = spread(results[index], *next(layouts))
            else:
                result = results[index].permute([order.index(axis) for axis in range(len(order))])
            # Autograd forbids writing to a view that a custom function returned.
            results[index] = result.detach()
        return results
