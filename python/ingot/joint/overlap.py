"""Orders a graph to compute while its collectives run. It needs no device, and keeps random ops in order."""

from __future__ import annotations

import itertools
import operator

import torch
from torch import fx

from ingot.joint import graphs

aten = torch.ops.aten
_SCALES = {aten.mul, aten.div, aten.add}


def _sorted(graph: fx.GraphModule) -> list[fx.Node]:
    return graphs.on_demand(graphs.body_of(graph), graphs.inputs_of(graph))


def final_reductions(graph: fx.GraphModule) -> dict[fx.Node, int]:
    """The reductions that only finish a gradient, and how many of them come before each.

    The model's own stay in their order, since what reads them may differ from rank to rank.
    """
    body, final = _sorted(graph), {output := graph.graph.output_node()}
    for node in reversed(body):
        light = graphs.only_moves(node) or graphs.packet(node) in _SCALES
        passes_on = light or node.target in (graphs.WAIT, operator.getitem) or _reduces(node)
        if passes_on and final.issuperset(node.users) and (output not in node.users or "gradient_of" in node.meta):
            final.add(node)
    before: dict[fx.Node, int] = {}
    for node in body:
        if node in final:
            before[node] = max((before[n] + _reduces(n) for n in node.all_input_nodes if n in before), default=0)
    return {node: count for node, count in before.items() if _reduces(node)}


def _reduces(node: fx.Node) -> bool:
    return graphs.is_collective(node) and "reduce" in str(node.target)


class _Order:
    def __init__(self, graph: fx.GraphModule) -> None:
        self.nodes: list[fx.Node] = []
        self._placed = set(graphs.inputs_of(graph))

    def place(self, *nodes: fx.Node) -> None:
        added = graphs.on_demand(nodes, self._placed)
        self.nodes += added
        self._placed.update(added)

    def place_ready(self, nodes: list[fx.Node]) -> None:
        """Places those whose inputs are there, but waits for no collective that this starts."""
        started: set[fx.Node] = set()
        for node in nodes:
            if self._placed.issuperset(node.all_input_nodes) and started.isdisjoint(node.all_input_nodes):
                if node not in self._placed and graphs.is_collective(node):
                    started.add(node)
                self.place(node)


def _hide_behind_matmul(order: list[fx.Node], start: fx.Node) -> None:
    """Starts a collective before the last matmul that it does not need, such as that for a weight's gradient."""
    end = order.index(start)
    needed = graphs.ancestors([start])
    for begin in reversed(range(end)):
        node = order[begin]
        # Another rank may have no such matmul, and all must start their collectives in one order.
        if graphs.is_random(node) or graphs.is_collective(node):
            return
        if graphs.is_matmul(node) and node not in needed:
            span = order[begin : end + 1]
            order[begin : end + 1] = [n for n in span if n in needed] + [n for n in span if n not in needed]
            return


def overlapped(graph: fx.GraphModule, *, everything: bool = True) -> fx.GraphModule:
    """Each gather starts one gather ahead of its use, and each final reduction is awaited when the next starts.

    So at most two of each hold memory at a time. Without `everything`, only those reductions move.
    """
    body, stages = graphs.body_of(graph), final_reductions(graph)
    gathering = graphs.gathering(graph) if everything else set()
    gathers = [node for node in body if node in gathering and graphs.is_collective(node)]
    following = dict(itertools.pairwise(gathers))
    after: dict[fx.Node, None] = {}
    for node in _sorted(graph):
        if any(argument in stages or argument in after for argument in node.all_input_nodes):
            after[node] = None
    order = _Order(graph)
    for node in body:
        if node in gathering:
            if graphs.is_collective(node):
                order.place(node, following.get(node, node))
        elif node not in after:
            if node in stages:
                order.place_ready(list(after))
            order.place(node)
    order.place(*body)
    for node in body:
        if everything and graphs.is_collective(node) and node not in gathering and node not in stages:
            _hide_behind_matmul(order.nodes, node)
    return graphs.extract(graph, graphs.inputs_of(graph), order.nodes, graphs.outputs_of(graph))
