"""Moves work that depends only on weights out of the graph, to be done at load and in `update_weights`."""

from __future__ import annotations

import dataclasses
import hashlib
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from ingot._compiler.capture.weights import Weight, derived_weight
from ingot._compiler.inductor import ops
from ingot._compiler.inductor.passes.matmuls import PRODUCTS
from ingot._torch.tensors import is_dense

# A folded tensor is held for good, beside its sources. A large one is folded only where each call would write it out.
_SMALL_BYTES = 1 << 20
_GROWTH = 2


@dataclasses.dataclass
class Folded:
    """`graph` takes `sources` and hands `results`, in memory order, to an `observe` step."""

    graph: Graph
    sources: list[Weight]
    results: list[Weight]


@dataclasses.dataclass(frozen=True)
class _Constant:
    """`key` is equal for equal computations, in whichever trace they are met."""

    key: str
    sources: frozenset[Node]


def _is_pure(node: Node) -> bool:
    op = node.target
    if not isinstance(op, torch._ops.OpOverload):
        return op is operator.getitem
    tensors = torch.utils._pytree.tree_leaves(node.meta.get("val"))
    static = all(isinstance(t, torch.Tensor) and not t._has_symbolic_sizes_strides for t in tensors)
    repeatable = torch.Tag.nondeterministic_seeded not in op.tags and "empty" not in op.name()
    return op.namespace in ("aten", "prims") and not op._schema.is_mutable and repeatable and static and bool(tensors)


def _constants(graph: Graph, weights: dict[Node, Weight]) -> dict[Node, _Constant]:
    found = {node: _Constant(weight.name, frozenset({node})) for node, weight in weights.items()}
    for node in graph.nodes:
        if node.op == "call_function" and _is_pure(node) and all(arg in found for arg in node.all_input_nodes):
            arguments = torch.fx.node.map_arg((node.args, node.kwargs), lambda arg: found[arg].key)
            key = hashlib.sha256(repr((str(node.target), arguments)).encode()).hexdigest()
            found[node] = _Constant(key, frozenset().union(*(found[arg].sources for arg in node.all_input_nodes)))
    return found


def _worth_keeping(node: Node, constant: _Constant, *, written_out: bool) -> bool:
    value = node.meta["val"]
    if not isinstance(value, torch.Tensor) or not value.numel() or not is_dense(value):
        return False
    held = sum(source.meta["val"].nbytes for source in constant.sources)
    return bool(value.nbytes <= _SMALL_BYTES or (written_out and value.nbytes <= _GROWTH * held))


def _is_view(node: Node) -> bool:
    base = node.args[0] if node.target is operator.getitem else node
    return bool(getattr(getattr(base, "target", None), "is_view", False))


def _boundary(graph: Graph, constants: dict[Node, _Constant]) -> list[Node]:
    """The last real computations on weights before something that varies uses them."""
    kept: set[Node] = set()
    seen: set[tuple[Node, bool]] = set()
    pending = [
        (arg, node.target in PRODUCTS or getattr(node.target, "namespace", "") not in ("aten", "prims"))
        for node in graph.nodes
        if node not in constants
        for arg in node.all_input_nodes
    ]
    while pending:
        node, written_out = item = pending.pop()
        if item in seen or node not in constants or not constants[node].sources or node.op == "placeholder":
            continue
        seen.add(item)
        if not _is_view(node) and _worth_keeping(node, constants[node], written_out=written_out):
            kept.add(node)
        else:
            pending += [(arg, written_out and _is_view(node)) for arg in node.all_input_nodes]
    return [node for node in graph.nodes if node in kept]


def _subgraph(graph: Graph, kept: list[Node], sources: list[Node], meaning: Any) -> Graph:
    needed, pending = set(kept), list(kept)
    while pending:
        fresh = set(pending.pop().all_input_nodes) - needed
        needed |= fresh
        pending += fresh
    folded = Graph()
    copies: dict[Node, Node] = {}
    for node in (*sources, *(node for node in graph.nodes if node in needed and node.op != "placeholder")):
        copies[node] = folded.node_copy(node, copies.__getitem__)
    results = []
    for node in kept:
        value = node.meta["val"]
        order = sorted(range(value.ndim), key=value.stride, reverse=True)
        results.append(folded.call_function(torch.ops.aten.permute.default, (copies[node], order)))
        results[-1].meta["val"] = value.permute(order)
    folded.call_function(ops.observe, (ops.enter(meaning), results)).meta["val"] = None
    folded.output(())
    return folded


def split(graph: Graph, weights: dict[Node, Weight], derived: dict[str, Weight], meaning: Any) -> Folded | None:
    """Each result becomes a new last input of `graph`. `derived` has those made so far, and gains the new ones."""
    constants = _constants(graph, weights)
    kept = _boundary(graph, constants)
    if not kept:
        return None
    used = frozenset().union(*(constants[node].sources for node in kept))
    sources = [node for node in weights if node in used]
    unique = list({constants[node].key: node for node in reversed(kept)}.values())[::-1]
    folded = Folded(_subgraph(graph, unique, sources, meaning), [weights[node] for node in sources], [])
    inputs: dict[str, Node] = {}
    for node in unique:
        key, value = constants[node].key, node.meta["val"]
        folded.results.append(derived_weight(derived, key, value.shape, value.stride(), value.dtype))
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            inputs[key] = graph.placeholder(f"derived_{len(inputs)}")
        inputs[key].meta["val"] = value.new_empty_strided(value.shape, value.stride())
    for node in kept:
        node.replace_all_uses_with(inputs[constants[node].key])
    graph.eliminate_dead_code()
    return folded
