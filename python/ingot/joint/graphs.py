"""Questions about the nodes of an ATen graph, and copying some of them into a new one."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from ingot._torch import training
from ingot._torch.training import collectives, pytree

aten = torch.ops.aten
WAIT = collectives.wait_tensor.default
GATHER = collectives.all_gather_into_tensor.default
_MATMULS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._scaled_mm, aten._grouped_mm}
_COPIES = {aten._to_copy, aten.clone, aten.constant_pad_nd, aten.cat, aten.copy, torch.ops.prims.convert_element_type}


def packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def producer(node: fx.Node) -> fx.Node:
    """The op that made the node: itself, unless it picks one of several results."""
    while node.target is operator.getitem:
        node = node.all_input_nodes[0]
    return node


def is_view(node: fx.Node) -> bool:
    target = producer(node).target
    return isinstance(target, training.Operator) and (target.is_view or target is aten._unsafe_view.default)


def base_of(node: fx.Node) -> fx.Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def only_moves(node: fx.Node) -> bool:
    """Views, casts, padding and concatenation."""
    return is_view(node) or packet(node) in _COPIES


def is_matmul(node: fx.Node) -> bool:
    return packet(node) in _MATMULS


def is_attention(node: fx.Node) -> bool:
    return node.op == "call_function" and "attention" in str(node.target)


def is_heavy(node: fx.Node) -> bool:
    return is_matmul(node) or is_attention(node) or packet(node) in (aten.convolution, aten.convolution_backward)


def is_collective(node: fx.Node) -> bool:
    name = str(node.target) if isinstance(node.target, training.Operator) else ""
    return node.target is not WAIT and name.startswith(("_c10d_functional.", "_dtensor.", "ingot.reduce."))


def operators_of(node: fx.Node) -> list[Any]:
    """The node's op, or the mutating one that it wraps."""
    return [op for op in (node.target, *node.args[:1]) if isinstance(op, training.Operator)]


def is_random(node: fx.Node) -> bool:
    return uses_generator(node) or any(torch.Tag.nondeterministic_seeded in op.tags for op in operators_of(node))


def draws(node: fx.Node) -> bool:
    """Attention is listed as random, but is so only with dropout."""
    if is_random(node) and is_attention(node):
        return bool(training.named_arguments(node).get("dropout_p", 1.0))
    return is_random(node)


def uses_generator(node: fx.Node) -> bool:
    return any(n.op == "get_attr" and str(n.target).startswith("generator") for n in (node, *node.all_input_nodes))


def is_backward(node: fx.Node) -> bool:
    return bool(node.meta.get("partitioner_tag") == "is_backward")


def size_of(node: fx.Node) -> int:
    return sum(v.numel() * v.itemsize for v in pytree.tree_leaves(node.meta.get("val")) if isinstance(v, torch.Tensor))


def inputs_of(graph: fx.GraphModule) -> list[fx.Node]:
    return [node for node in graph.graph.nodes if node.op == "placeholder"]


def outputs_of(graph: fx.GraphModule) -> list[fx.Node]:
    return list(pytree.tree_leaves(graph.graph.output_node().args))


def body_of(graph: fx.GraphModule) -> list[fx.Node]:
    return [node for node in graph.graph.nodes if node.op not in ("placeholder", "output")]


def source_parameter(node: fx.Node) -> fx.Node | None:
    """The parameter of which the node is only a view, a cast or a padded copy."""
    while only_moves(node) and len(node.all_input_nodes) == 1:
        node = node.all_input_nodes[0]
    return node if node.meta.get("role") == "parameter" else None


def gathers_parameter(node: fx.Node) -> bool:
    gathers = node.target in (GATHER, collectives.all_gather_into_tensor_coalesced.default)
    return gathers and all(source_parameter(argument) is not None for argument in node.all_input_nodes)


def gathering(graph: fx.GraphModule) -> set[fx.Node]:
    """The gathers of parameters, what prepares their inputs, and the waits, views and casts of their results."""
    body = on_demand(body_of(graph), inputs_of(graph))
    gathers = list(filter(gathers_parameter, body))
    found = set(gathers)
    for node in body:
        follows = only_moves(node) or node.target in (WAIT, operator.getitem)
        if follows and node.all_input_nodes and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found | ancestors(gathers, lambda node: node.op == "placeholder")


def block_of(path: str) -> str:
    """The first numbered module on a path, such as "layers.3", or nothing."""
    found = re.match(r"(?:[^.]+\.)*?\d+(?=\.|$)", path)
    return found[0] if found else ""


def has_effect(node: fx.Node) -> bool:
    """Must run even if unused: other ranks wait in a collective, and a random op moves its generator."""
    if node.target is WAIT:
        return has_effect(producer(node.all_input_nodes[0]))
    if is_collective(node):
        return not gathers_parameter(node)
    return node.op == "call_function" and (is_random(node) or "assert" in str(node.target))


def ancestors(roots: Iterable[fx.Node], stop: Callable[[fx.Node], bool] = lambda node: False) -> set[fx.Node]:
    """The roots and all that they need, short of the nodes to stop at."""
    found, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if node not in found and not stop(node):
            found.add(node)
            pending += node.all_input_nodes
    return found


def on_demand(order: Iterable[fx.Node], given: Collection[fx.Node]) -> list[fx.Node]:
    """The nodes in that order, each preceded by whatever it needs that has not come yet."""
    given = given if isinstance(given, set) else set(given)
    placed: dict[fx.Node, None] = {}
    pending = list(order)[::-1]
    while pending:
        missing = [node for node in pending[-1].all_input_nodes if node not in given and node not in placed]
        if missing:
            pending += missing[::-1]
        elif (node := pending.pop()) not in given:
            placed[node] = None
    return list(placed)


def extract(
    root: fx.GraphModule,
    inputs: Sequence[fx.Node],
    body: Iterable[fx.Node],
    outputs: Sequence[fx.Node],
    names: Sequence[str] = (),
) -> fx.GraphModule:
    """A new graph of the body, in the order given, from those inputs to those outputs."""
    graph, copies = fx.Graph(), {}
    for node, name in zip(inputs, names or [node.name for node in inputs], strict=True):
        copies[node] = copy = graph.placeholder(re.sub(r"\W+", "_", name).strip("_"))
        copy.target, copy.meta = copy.name, dict(node.meta)
    for node in body:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return fx.GraphModule(root, graph)


def examples_for(nodes: Iterable[fx.Node], mode: Any = None) -> list[torch.Tensor]:
    """New fake tensors like the nodes' values."""
    mode = mode or training.fake_mode()
    return [_like(node.meta["val"], mode) for node in nodes]


def _like(value: torch.Tensor, mode: Any) -> torch.Tensor:
    with mode:
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)


class _Values(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        value = node.meta["val"] if node.meta.get("compiled") else super().run_node(node)
        if node.op not in ("output", "get_attr"):
            node.meta["val"] = value
        return value


def renew_values(graph: fx.GraphModule) -> None:
    """Gives a fake value to each node that a pass has added or changed, which also finds ops that do not fit."""
    inputs = examples_for(inputs_of(graph), mode := training.fake_mode())
    for node in body_of(graph):
        if node.meta.get("compiled"):
            node.meta["val"] = [_like(value, mode) for value in node.meta["val"]]
    with mode, torch.no_grad():
        _Values(graph).run(*inputs)


def boxed(graph: fx.GraphModule) -> Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]:
    """The graph as a function of one list. The list lets go of each input at its first use."""
    code, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    box, index = code.placeholder("inputs"), {node: index for index, node in enumerate(inputs_of(graph))}

    def read(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = code.call_function(operator.getitem, (box, index[node]))
            code.call_function(operator.setitem, (box, index[node], None))
        return copies[node]

    for node in graph.graph.nodes:
        if node.op != "placeholder":
            copies[node] = code.node_copy(node, read)
    return fx.GraphModule(graph, code).forward


def is_tensor(node: fx.Node) -> bool:
    """A node that a user's pass made may have no value on record; then its uses tell."""
    if "val" in node.meta:
        return isinstance(node.meta["val"], torch.Tensor)
    return not any(user.target is operator.getitem for user in node.users)
