"""What the `ingot` pass changes in the joint graph, to move fewer bytes and to save fewer."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ingot._torch import training
from ingot.joint import graphs, inductor

aten = torch.ops.aten
# Below this, a launch costs more than the memory is worth.
REPEATED_BYTES = 8 << 20


def _calls(graph: fx.GraphModule, name: str) -> list[fx.Node]:
    """By name, since an op of `ingot.nn` exists only once that has been imported."""
    return [node for node in graphs.body_of(graph) if str(node.target) == name]


def _first_result(node: fx.Node) -> fx.Node | None:
    found = [user for user in node.users if user.target is operator.getitem and user.args[1] == 0]
    return found[0] if len(found) == 1 else None


def _embedding_gradient(
    gradient: torch.Tensor, indices: torch.Tensor, count: int, padding: int, by_frequency: bool
) -> Any:
    """Sums only the rows that were looked up. The usual form clears and converts a whole table in float32."""
    if by_frequency or gradient.itemsize >= 4 or not 0 < 2 * indices.numel() <= count:
        usual = training.inductor_decompositions()[aten.embedding_dense_backward.default]
        return usual(gradient, indices, count, padding, by_frequency)
    rows, width = indices.reshape(-1).long(), gradient.shape[-1]
    terms = torch.where((rows != padding)[:, None], gradient.reshape(len(rows), width).float(), 0)
    # Of the lookups of one row, any one may win here. All then add to its sum, and all store the same total.
    leaders = rows.new_zeros(count).index_put([rows], torch.arange(len(rows), device=rows.device))[rows]
    sums = terms.new_zeros(terms.shape).index_put([leaders], terms, accumulate=True)
    return gradient.new_zeros(count, width).index_put([rows], sums[leaders].to(gradient.dtype))


def _add_within_norm_gradients(graph: fx.GraphModule) -> None:
    """The kernel of a norm's gradient can add that of the residual path."""
    for node in _calls(graph, "ingot.norm_backward.default"):
        result, arguments = _first_result(node), training.named_arguments(node)
        if result is None or len(result.users) != 1 or arguments["extra"] is not None:
            continue
        (total,) = result.users
        others = [other for other in total.all_input_nodes if other is not result]
        if total.target is not aten.add.Tensor or total.kwargs or len(others) != 1 or others[0] > node:
            continue
        values = [each.meta["val"] for each in (result, others[0], total)]
        if len({(value.shape, value.stride(), value.dtype) for value in values}) == 1:
            node.args, node.kwargs = tuple((arguments | {"extra": others[0]}).values()), {}
            result.meta |= {key: total.meta[key] for key in ("gradient_of",) if key in total.meta}
            total.replace_all_uses_with(result)
            graph.graph.erase_node(total)


def _repeat_large_norms(graph: fx.GraphModule) -> None:
    """Backward has a norm's input anyway, and gets its result again in one pass over that."""
    for node in _calls(graph, "ingot.norm.default"):
        result = _first_result(node)
        untagged = all("recompute" not in each.meta for each in (node, *node.users))
        if result is not None and untagged and graphs.size_of(result) >= REPEATED_BYTES:
            node.meta["recompute"] = result.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE


def apply(joint: fx.GraphModule) -> fx.GraphModule:
    joint = inductor.decompose(joint, {aten.embedding_dense_backward.default: _embedding_gradient})
    _add_within_norm_gradients(joint)
    _repeat_large_norms(joint)
    joint.recompile()
    return joint
