"""Merges parameters' all-gathers, and gradients' reductions, into coalesced collectives, which copy nothing.

Every choice follows from the graph's structure and from padded sizes, never from a timing, so all ranks make the same.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable

from torch import fx

from ingot._torch.training import collectives
from ingot.joint import graphs, overlap
from ingot.joint.labels import carried

_SCATTER = collectives.reduce_scatter_tensor.default
_COALESCED = {
    graphs.GATHER: collectives.all_gather_into_tensor_coalesced.default,
    _SCATTER: collectives.reduce_scatter_tensor_coalesced.default,
    collectives.all_reduce.default: collectives.all_reduce_coalesced.default,
}
# Larger buckets gain no more bandwidth, and hold more memory.
_BUCKET_BYTES = 32 << 20
# A small model still gets several buckets, since nothing overlaps the first gather or the last reduction.
_LEAST_BUCKETS = 4

Split = Callable[[list[fx.Node]], list[list[fx.Node]]]


def _bytes(node: fx.Node) -> int:
    return max(graphs.size_of(node), graphs.size_of(node.all_input_nodes[0]))


def _filled(nodes: list[fx.Node], enough: int) -> list[list[fx.Node]]:
    buckets: list[list[fx.Node]] = []
    held = 0
    for node in nodes:
        if not buckets or held >= _BUCKET_BYTES or (held >= enough and len(buckets[-1]) > 1):
            buckets.append([])
            held = 0
        buckets[-1].append(node)
        held += _bytes(node)
    return buckets


def _parameter_of(node: fx.Node) -> str:
    """The name of what the collective gathers, or of what its result is the gradient of."""
    if (parameter := graphs.source_parameter(node.all_input_nodes[0])) is not None:
        return str(parameter.meta["name"])
    while "gradient_of" not in node.meta and node.users:
        node = next(iter(node.users))
    return str(node.meta.get("gradient_of", ""))


def _by_block(nodes: list[fx.Node]) -> list[list[fx.Node]]:
    buckets = collections.defaultdict(list)
    for node in nodes:
        name = _parameter_of(node)
        buckets[graphs.block_of(name) or name.rpartition(".")[0]].append(node)
    return list(buckets.values())


def _merge(graph: fx.Graph, bucket: list[fx.Node]) -> None:
    """A gather is due where the first one was, and a reduction where the last was. `overlap` restores the order."""
    first = bucket[0]
    with graph.inserting_before(first if first.target is graphs.GATHER else bucket[-1]):
        merged = graph.call_function(_COALESCED[first.target], ([node.args[0] for node in bucket], *first.args[1:]))
        merged.meta = carried(first) | {"val": [node.meta["val"] for node in bucket]}
        parts = [graph.call_function(operator.getitem, (merged, index)) for index in range(len(bucket))]
    for node, part in zip(bucket, parts):
        part.meta = dict(node.meta)
        node.replace_all_uses_with(part)
        graph.erase_node(node)


def _bucket(graph: fx.GraphModule, split: Split, only: object = None) -> None:
    stages = overlap.final_reductions(graph)
    alike: dict[tuple[object, ...], list[fx.Node]] = collections.defaultdict(list)
    for node in graphs.body_of(graph):
        movable = node in stages or graphs.gathers_parameter(node)
        if movable and node.target in _COALESCED and only in (None, node.target) and not node.kwargs:
            # Reductions of one stage cannot depend on each other.
            alike[node.target, node.args[1:], node.meta["val"].dtype, stages.get(node)].append(node)
    for bucket in [bucket for nodes in alike.values() for bucket in split(nodes) if len(bucket) > 1]:
        _merge(graph.graph, bucket)


def bucket_by_size(graph: fx.GraphModule) -> fx.GraphModule:
    _bucket(graph, lambda nodes: _filled(nodes, sum(map(_bytes, nodes)) // _LEAST_BUCKETS))
    return overlap.overlapped(graph)


def bucket_by_block(graph: fx.GraphModule) -> fx.GraphModule:
    _bucket(graph, _by_block)
    return overlap.overlapped(graph)


def coalesce_reduce_scatters(graph: fx.GraphModule) -> fx.GraphModule:
    _bucket(graph, lambda nodes: _filled(nodes, _BUCKET_BYTES), only=_SCATTER)
    return overlap.overlapped(graph, everything=False)
