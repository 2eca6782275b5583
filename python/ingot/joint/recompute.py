"""Joint passes that trade time for memory. They only tag nodes; partitioning acts on the tags."""

from __future__ import annotations

import collections

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from ingot.joint import graphs


def reshard_after_forward(joint: fx.GraphModule) -> None:
    """Drops each gathered parameter after forward has used it. Backward gathers it again, if it needs it."""
    for node in graphs.gathering(joint):
        if not graphs.is_backward(node):
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE


def checkpoint_selectively(joint: fx.GraphModule) -> None:
    """Of each block, saves its result, attention, collectives and every other matmul; repeats the rest."""
    gathering = graphs.gathering(joint)
    forward = [node for node in graphs.body_of(joint) if not graphs.is_backward(node)]
    paths = {node: node.meta.get("module", "") for node in forward}
    # A numbered layer with no layers inside, as in a Sequential, is too small to be a block.
    blocks = {graphs.block_of(path) for path in paths.values() if graphs.block_of(path) not in ("", path)}
    block = {node: name if (name := graphs.block_of(path)) in blocks else "" for node, path in paths.items()}
    matmuls: collections.Counter[str] = collections.Counter()
    saved: set[fx.Node] = set()
    for node in forward:
        if node in gathering or "recompute" in node.meta or (blocks and not block[node]):
            continue
        if graphs.is_matmul(node):
            matmuls[block[node]] += 1
            dear = matmuls[block[node]] % 2 == 1
        else:
            dear = graphs.is_heavy(node) or graphs.is_collective(node) or node.target is graphs.WAIT
        # Without its neighbour's result, repeating a block would mean repeating all before it.
        handed_on = any(block.get(user, block[node]) != block[node] for user in node.users)
        if dear or handed_on or graphs.producer(node) in saved:
            saved.add(node)
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE if node in saved else CheckpointPolicy.PREFER_RECOMPUTE
