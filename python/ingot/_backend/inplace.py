"""Lets custom ops write their tensors where they lie. In a functional graph each works on a copy, even of a cache."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from ingot._backend import nodes
from ingot._torch.backend import auto_functionalized_v2
from ingot._torch.dispatch import OpOverload, schema_of
from ingot._torch.tensors import clone_preserve_strides

aten = torch.ops.aten


def copy_exactly(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides and offset."""
    plain = nodes.order_of(tensor) is not None and not nodes.is_shifted(tensor)
    return tensor.clone() if plain else clone_preserve_strides(tensor)


def _uses(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each node that reads this memory, with the view through which it does."""
    for user in node.users:
        if nodes.is_view(user):
            yield from _uses(user)
        elif user.target not in nodes.QUERIES:
            yield user, node


def _may_overwrite(base: Node, writer: Node, position: dict[Node, int]) -> bool:
    """Nothing may need the old values afterwards, and an input must be one that the graph writes in the end."""
    if nodes.is_view(base) or base.op == "get_attr":
        return False
    given: list[Node] = []
    torch.fx.map_arg(writer.kwargs, given.append)
    if [nodes.root_of(item) for item in given].count(base) > 1:
        return False
    later = [(user, view) for user, view in _uses(base) if position[user] > position[writer]]
    stores = [user for user, view in later if user.target is aten.copy_.default and user.args[0] is view is base]
    if any(nodes.root_of(store.args[1]) is base for store in stores):
        return False
    return len(stores) == len(later) and (base.op != "placeholder" or bool(stores))


def apply(graph: torch.fx.Graph) -> None:
    """Afterwards the order of the nodes matters, so no pass may follow that moves or drops them."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    for node in graph.find_nodes(op="call_function", target=auto_functionalized_v2):
        if not isinstance(node.args[0], OpOverload):
            continue
        bases: list[Any] = list(node.kwargs["_all_bases"])
        for index, base in enumerate(bases):
            if base is not None and not _may_overwrite(base, node, position):
                with graph.inserting_before(node):
                    bases[index] = copy = graph.call_function(copy_exactly, (base,))
                copy.meta = {"val": nodes.value_of(base), "stack_trace": node.meta.get("stack_trace")}
                position[copy] = position[node]
        node.target = nodes.write
        node.update_kwarg("_all_bases", bases)
        first = max(len(schema_of(node.args[0]).returns), 1)
        for user in list(node.users):
            if user.target is operator.getitem and user.args[1] >= first:
                user.replace_all_uses_with(bases[user.args[1] - first])
                graph.erase_node(user)
    for store in graph.find_nodes(op="call_function", target=aten.copy_.default):
        store.replace_all_uses_with(store.args[0])
        if store.args[0] is store.args[1]:
            graph.erase_node(store)
