"""The passes that use Inductor: its decompositions, and compiling all of a graph or marked parts of it."""

from __future__ import annotations

import itertools
import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ingot._torch import training
from ingot.joint import decomposition, graphs
from ingot.joint.partition import Partitioned
from ingot.joint.passes import Backend
from ingot.joint.step import BoxedFunction

_MARK = "compile_with_inductor"


def decompose(graph: fx.GraphModule) -> fx.GraphModule:
    """The graph in the ops that Inductor works with."""
    return decomposition.applied(graph, training.inductor_decompositions() | decomposition.OF_LOSSES)


def _compiled(graph: fx.GraphModule, options: dict[str, Any]) -> BoxedFunction:
    if not graphs.body_of(graph):
        return graphs.boxed(graph)
    mode = training.fake_mode(for_inductor=True)
    return training.inductor_compile(graph, graphs.examples_for(graphs.inputs_of(graph), mode), mode, options)


def _replace(graph: fx.GraphModule, region: list[fx.Node], options: dict[str, Any]) -> None:
    inside = set(region)
    needs = list(dict.fromkeys(n for node in region for n in node.all_input_nodes if n not in inside))
    inputs, constants = [n for n in needs if n.op != "get_attr"], [n for n in needs if n.op == "get_attr"]
    outputs = [node for node in region if not inside.issuperset(node.users)]
    compiled = _compiled(graphs.extract(graph, inputs, [*constants, *region], outputs), options)

    def inductor_region(*tensors: torch.Tensor) -> Any:
        return compiled(list(tensors))

    with graph.graph.inserting_before(region[0]):
        call = graph.graph.call_function(inductor_region, tuple(inputs))
        call.meta = {"compiled": True, "val": [node.meta["val"] for node in outputs]}
        for index, node in enumerate(outputs):
            node.replace_all_uses_with(graph.graph.call_function(operator.getitem, (call, index)), propagate_meta=True)
    for node in reversed(region):
        graph.graph.erase_node(node)


def _with_regions(graph: fx.GraphModule, options_for: Callable[[fx.Node], dict[str, Any] | None]) -> fx.GraphModule:
    """Compiles each run of nodes that have equal options. None leaves a node as it is."""
    for node in graphs.body_of(graph):
        # Only tensors may cross a region's border.
        if node.target is operator.getitem:
            node.all_input_nodes[0].append(node)

    def options(node: fx.Node) -> dict[str, Any] | None:
        made_by = graphs.producer(node)
        # Inductor cannot be given a generator, nor a collective without its wait.
        stays = graphs.uses_generator(made_by) or graphs.is_collective(made_by) or made_by.target is graphs.WAIT
        return None if stays else options_for(made_by)

    nodes = [node for node in graphs.body_of(graph) if node.op != "get_attr"]
    for chosen, region in [(chosen, list(run)) for chosen, run in itertools.groupby(nodes, options)]:
        if chosen is not None:
            _replace(graph, region, chosen)
    graph.recompile()
    return graph


def _marked(node: fx.Node) -> dict[str, Any] | None:
    custom = node.meta.get("custom", {})
    if _MARK not in custom:
        # Uncompiled, FlexAttention writes out every score.
        return {} if graphs.is_attention(node) and isinstance(node.target, training.HigherOrder) else None
    return dict(custom[_MARK].get("inductor_configs", {})) if isinstance(custom[_MARK], dict) else {}


def compile_regions(graph: fx.GraphModule) -> fx.GraphModule:
    """Compiles what ran under `torch.fx.traceback.annotate({"compile_with_inductor": ...})`, and its gradient."""
    return _with_regions(graph, _marked)


def _whole(graph: fx.GraphModule) -> BoxedFunction:
    copy = graphs.extract(graph, graphs.inputs_of(graph), graphs.body_of(graph), graphs.outputs_of(graph))
    if not any(map(graphs.uses_generator, graphs.body_of(copy))):
        return _compiled(copy, {})
    return graphs.boxed(_with_regions(copy, lambda node: {}))


class FullInductor(Backend):
    def compile(self, partitioned: Partitioned) -> tuple[BoxedFunction, BoxedFunction | None]:
        message = "full_inductor_compilation changes numerics: results will be close to eager's, but not bit-equal"
        warnings.warn(message, stacklevel=1)
        return _whole(partitioned.forward), None if partitioned.backward is None else _whole(partitioned.backward)
