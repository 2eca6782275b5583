"""What the `ingot` pass changes in the joint graph, to move fewer bytes and to save fewer."""

from __future__ import annotations

import operator

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ingot._torch import training
from ingot._torch.decompositions import get_decompositions
from ingot.joint import decomposition, embeddings, graphs

aten = torch.ops.aten
# Below this, a launch costs more than the memory is worth.
REPEATED_BYTES = 8 << 20
# Partitioning would take these for costly ops, and save what they read and give. All others reach the compiler whole,
# since some of PyTorch's decompositions differ from eager.
_OPENED = """
    _softmax _softmax_backward_data _log_softmax _log_softmax_backward_data native_layer_norm native_layer_norm_backward
    _fused_rms_norm _fused_rms_norm_backward native_group_norm native_group_norm_backward native_batch_norm_backward
    _native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    mse_loss mse_loss_backward detach transpose
"""


def _calls(graph: fx.GraphModule, name: str) -> list[fx.Node]:
    """By name, since an op of `ingot.nn` exists only once that has been imported."""
    return [node for node in graphs.body_of(graph) if str(node.target) == name]


def _first_result(node: fx.Node) -> fx.Node | None:
    found = [user for user in node.users if user.target is operator.getitem and user.args[1] == 0]
    return found[0] if len(found) == 1 else None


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
    table = get_decompositions([getattr(aten, name) for name in _OPENED.split()]) | decomposition.OF_LOSSES
    joint = decomposition.applied(joint, table | embeddings.GRADIENTS)
    _add_within_norm_gradients(joint)
    _repeat_large_norms(joint)
    joint.recompile()
    return joint
