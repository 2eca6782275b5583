"""Cuts a graph into segments for the runtime, and an outer graph that calls them and runs the rest in PyTorch.

Only tensors that own their memory pass between the parts. Each part makes the views that it needs, so results alias
their inputs, and each other, just as they do in eager mode.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ingot._backend import nodes
from ingot._torch.tensors import reinterpret_tensor

Part = Node | list[Node]


def _is_constant(node: Node) -> bool:
    """A tensor that the module holds. It is passed as an input, so a plan stores no values."""
    return node.op == "get_attr" and isinstance(
        operator.attrgetter(str(node.target))(node.graph.owning_module), torch.Tensor
    )


class _Cutter:
    def __init__(self, module: GraphModule) -> None:
        self.module = module
        self.outer = Graph()
        self._copies: dict[Node, Node] = {}
        # Values whose strides are sure to be those of the graph's own records.
        self._exact: set[Node] = set()
        self._sources: dict[Node, list[Node]] = {}

    def sources(self, node: Node) -> list[Node]:
        """The inputs of a node, looking through those that are light."""
        if node not in self._sources:
            light = {given: nodes.is_light(given) and not _is_constant(given) for given in node.all_input_nodes}
            found = [source for given in light for source in (self.sources(given) if light[given] else [given])]
            self._sources[node] = list(dict.fromkeys(found))
        return self._sources[node]

    def parts(self, is_outside: Callable[[Node], bool]) -> list[Part]:
        """In the order in which they run: single nodes for PyTorch, and lists of nodes for the runtime."""
        found: list[Part] = []
        run: list[Node] = []
        touched: set[Node] = set()
        for node in self.module.graph.nodes:
            if node.op != "call_function" or node.target is operator.getitem or nodes.is_light(node):
                continue
            members = _with_items(node)
            if not is_outside(node):
                run += members
                touched.update(members, nodes.written_roots(node))
                continue
            # What needs nothing from the open segment goes ahead of it, which saves a cut.
            if run and (nodes.written_roots(node) or not touched.isdisjoint(self.sources(node))):
                found += _worthwhile(run)
                run, touched = [], set()
            found += members
        return found + _worthwhile(run)

    def outside(self, node: Node) -> Node:
        if node not in self._copies:
            root = nodes.root_of(node)
            if (layout := _fixed_view(node, root)) and root is not node and root in self._exact:
                self._copies[node] = self.outer.call_function(reinterpret, (self.outside(root), *layout))
            else:
                self._copies[node] = self.outer.node_copy(node, self.outside)
        return self._copies[node]

    def add_inputs(self) -> None:
        for node in self.module.graph.find_nodes(op="placeholder"):
            self._copies[node] = self.outer.placeholder(node.name)
            self._exact.add(node)

    def add_segment(self, members: list[Node], needed: set[Node], make: Callable[[GraphModule], Any]) -> None:
        graph, inside = Graph(), set(members)
        inputs = list(dict.fromkeys(s for member in members for s in self.sources(member) if s not in inside))
        copies = {node: graph.placeholder(node.name) for node in inputs}
        for node, copy in copies.items():
            copy.meta = {"val": node.meta["val"] if "val" in node.meta else getattr(self.module, str(node.target))}

        def copied(node: Node) -> Node:
            if node not in copies:
                copies[node] = graph.node_copy(node, copied)
            return copies[node]

        for member in members:
            copied(member)
        outputs = [member for member in members if member in needed]
        graph.output([copies[node] for node in outputs])
        call = self.outer.call_function(make(GraphModule(self.module, graph)), tuple(map(self.outside, inputs)))
        for index, node in enumerate(outputs):
            self._copies[node] = self.outer.call_function(operator.getitem, (call, index))
            self._exact.add(node)


def reinterpret(tensor: torch.Tensor, sizes: tuple[int, ...], strides: tuple[int, ...], shift: int) -> torch.Tensor:
    """A whole chain of views at once, for a fraction of the cost of one."""
    return reinterpret_tensor(tensor, sizes, strides, shift)


def _fixed_view(node: Node, root: Node) -> tuple[Any, ...] | None:
    view, base = nodes.value_of(node), nodes.value_of(root)
    if not isinstance(view, torch.Tensor) or not isinstance(base, torch.Tensor):
        return None
    if view.dtype != base.dtype or any(t.is_conj() or t.is_neg() for t in (view, base)):
        return None
    layout = [nodes.fixed(n) for n in (view.shape, view.stride(), (view.storage_offset(), base.storage_offset()))]
    sizes, strides, offsets = layout
    return None if sizes is None or strides is None or offsets is None else (sizes, strides, offsets[0] - offsets[1])


def _with_items(node: Node) -> list[Node]:
    return [node, *(item for user in node.users if user.target is operator.getitem for item in _with_items(user))]


def _worthwhile(run: list[Node]) -> list[Part]:
    """A run that only reads numbers or checks them is no work for a device."""
    return [run] if any(nodes.tensors_of(node) or nodes.written_roots(node) for node in run) else list(run)


def split(
    module: GraphModule, is_outside: Callable[[Node], bool], make: Callable[[GraphModule], Callable[..., Any]]
) -> GraphModule:
    """`make` turns a segment into a function from its inputs to the sequence of its outputs."""
    cutter = _Cutter(module)
    parts, output = cutter.parts(is_outside), module.graph.output_node()
    needed = set(cutter.sources(output))
    for part in parts:
        members = part if isinstance(part, list) else [part]
        needed |= {source for member in members for source in cutter.sources(member)} - set(members)
    cutter.add_inputs()
    for part in parts:
        if isinstance(part, list):
            cutter.add_segment(part, needed, make)
        else:
            cutter.outside(part)
    cutter.outer.output(torch.fx.map_arg(output.args[0], cutter.outside))
    return GraphModule(module, cutter.outer)
