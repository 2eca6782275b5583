"""Splits a joint graph in two, and decides what forward saves and what backward computes again."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ingot._torch import training
from ingot.joint import graphs
from ingot.joint.calling import Calling
from ingot.joint.labels import RECOMPUTED


@dataclasses.dataclass
class Partitioned:
    """Functional ATen graphs of fixed shapes, from tensors to a tuple of tensors, as `calling` describes them."""

    forward: fx.GraphModule
    backward: fx.GraphModule | None
    calling: Calling

    def sides(self) -> dict[str, fx.GraphModule]:
        return {"forward": self.forward} | ({"backward": self.backward} if self.backward else {})


def _backward_nodes(joint: fx.GraphModule, calling: Calling) -> set[fx.Node]:
    """The tangents, what was traced during backward, and all that follows from either."""
    needed = graphs.ancestors(graphs.outputs_of(joint)[: calling.forward_outputs])
    found = set(graphs.inputs_of(joint)[len(calling.names) :])
    for node in graphs.body_of(joint):
        if node not in needed and (graphs.is_backward(node) or not found.isdisjoint(node.all_input_nodes)):
            found.add(node)
    return found


def _settle_tags(forward: list[fx.Node]) -> None:
    for node in forward:
        made_by = graphs.producer(node)
        # A random op would draw other numbers the second time.
        if graphs.draws(made_by):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    for node in reversed(forward):
        # A collective's result is there only after its wait, so the two are saved or repeated together.
        if node.target is graphs.WAIT:
            start = graphs.producer(node.all_input_nodes[0])
            again = _tagged(node) and _tagged(start)
            for part in (node, node.all_input_nodes[0], start):
                part.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE if again else CheckpointPolicy.MUST_SAVE


def _tagged(node: fx.Node) -> bool:
    return node.meta.get("recompute") in RECOMPUTED


def _cheapest_cut(joint: fx.GraphModule, calling: Calling) -> Callable[[fx.Node], bool]:
    """Where a compiler fuses, repeating pointwise work costs less than storing its result."""
    inputs, count = graphs.inputs_of(joint), len(calling.names)
    names = [f"primals_{index}" if index < count else f"tangents_{index}" for index in range(len(inputs))]
    copy = graphs.extract(joint, inputs, graphs.body_of(joint), graphs.outputs_of(joint), names)
    original = {new.name: old for new, old in zip(copy.graph.nodes, joint.graph.nodes)}
    saved = training.min_cut(copy, calling.forward_outputs, list(range(calling.state)))
    cut = {original[name] for name in saved if name in original}
    repeated = graphs.ancestors(graphs.outputs_of(joint)[calling.forward_outputs :], cut.__contains__)
    return lambda node: node in repeated and node.meta.get("recompute") != CheckpointPolicy.MUST_SAVE


def _saved(needs: list[fx.Node], backward: set[fx.Node], repeat: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """Where the walk back from backward's nodes stops. A view is never saved: backward takes it again from its base."""
    saved, seen, pending = set(), set(), list(needs)
    while pending:
        node = pending.pop()
        if node in seen or node.op == "get_attr":
            continue
        seen.add(node)
        base = graphs.base_of(node)
        if node in backward or (node.op != "placeholder" and (repeat(node) or not graphs.is_tensor(node))):
            pending += node.all_input_nodes
        elif base is not node and node.meta.get("recompute") != CheckpointPolicy.MUST_SAVE:
            pending.append(base)
        elif base.op != "get_attr":
            saved.add(base)
    return saved


def partition(joint: fx.GraphModule, calling: Calling, *, fused: bool) -> Partitioned:
    """Saves what eager would, less what is tagged for recomputation; with `fused`, the least that is worth it."""
    inputs, outputs, body = graphs.inputs_of(joint), graphs.outputs_of(joint), graphs.body_of(joint)
    primals, tangents = inputs[: len(calling.names)], inputs[len(calling.names) :]
    results, gradients = outputs[: calling.forward_outputs], outputs[calling.forward_outputs :]
    later = _backward_nodes(joint, calling)
    earlier = [node for node in body if node not in later]
    backward, extra = None, []
    if calling.gradients:
        _settle_tags(earlier)
        roots = [*(node for node in body if node in later and graphs.has_effect(node)), *gradients]
        saved = _saved(roots, later, _cheapest_cut(joint, calling) if fused else _tagged)
        needed = graphs.ancestors(roots, saved.__contains__)
        used = saved & {*roots, *(argument for node in needed for argument in node.all_input_nodes)}
        calling.kept = [index for index, node in enumerate(primals) if node in used]
        extra = [node for node in earlier if node in used]
        calling.watched = [i for i in range(len(calling.results)) if graphs.base_of(results[i]) in extra]
        given = [*(primals[index] for index in calling.kept), *extra, *tangents]
        # What is computed again comes just before its first use, to be held no longer than it must.
        order = [*(node for node in body if node in later and node in needed), *gradients]
        backward = graphs.extract(joint, given, graphs.on_demand(order, given), gradients)
    live = graphs.ancestors([*results, *extra, *filter(graphs.has_effect, earlier)])
    forward = graphs.extract(joint, primals, [node for node in earlier if node in live], [*results, *extra])
    return Partitioned(forward, backward, calling)
