"""Notes on each node, as it is traced, whether it is backward's, and its module, line, annotations and checkpoint."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy, SelectiveCheckpointContext

from ingot._base.source import user_line
from ingot._torch import training
from ingot.joint import graphs
from ingot.joint.call import refuse_fp8

# What a rewrite must carry over to the nodes that replace one.
LABELS = ("partitioner_tag", "module", "line", "custom", "recompute")
RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def carried(node: fx.Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in LABELS if key in node.meta}


class Labels:
    def __init__(self, paths: dict[torch.nn.Module, str]) -> None:
        self.backward = False
        self.newest: fx.Node | None = None
        self._paths = paths
        self._modules = [""]
        # Each checkpoint that is open, as its selective policy and the nodes traced in it so far.
        self._regions: list[tuple[Any, list[fx.Node]]] = []
        self._closed: list[list[fx.Node]] = []
        self._by_autograd_node: dict[int | None, dict[str, Any]] = {}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        training.on_new_node(self._label)
        with training.around_modules(self._inside), training.checkpoints_as(self._checkpoint):
            yield

    @contextlib.contextmanager
    def _inside(self, module: torch.nn.Module) -> Iterator[None]:
        refuse_fp8()
        self._modules.append(self._paths.get(module, self._modules[-1]))
        try:
            yield
        finally:
            self._modules.pop()

    def _label(self, node: fx.Node) -> None:
        self.newest = node
        place = {"module": self._modules[-1], "line": user_line(), "custom": training.annotated()}
        if self.backward:
            node.meta |= self._by_autograd_node.get(training.running_autograd_node(), place)
            node.meta["partitioner_tag"] = "is_backward"
            return
        self._by_autograd_node.setdefault(training.newest_autograd_node(), place)
        node.meta |= place
        if self._regions:
            self._regions[0][1].append(node)

    @contextlib.contextmanager
    def _checkpoint(self, policy: Any) -> Iterator[None]:
        self._regions.append((policy, []))
        try:
            yield
        finally:
            _, nodes = self._regions.pop()
        with training.untraced():
            for node in nodes:
                node.meta["recompute"] = _decision(policy, node)
        self._closed.append(nodes)

    def finish(self) -> None:
        """Saves what one checkpoint hands to the next, or recomputing the last would recompute them all."""
        region = {node: index for index, nodes in enumerate(self._closed) for node in nodes}
        for node, index in region.items():
            if any(not graphs.is_backward(user) and region.get(user) != index for user in node.users):
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _decision(policy: Any, node: fx.Node) -> CheckpointPolicy:
    if (made_by := graphs.producer(node)) is not node:
        return made_by.meta.get("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
    if policy is None or not isinstance(node.target, training.Operator):
        return CheckpointPolicy.PREFER_RECOMPUTE
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda argument: argument.meta.get("val"))
    decision = policy(SelectiveCheckpointContext(is_recompute=False), node.target, *args, **kwargs)
    return (
        CheckpointPolicy.PREFER_RECOMPUTE if decision is False or decision in RECOMPUTED else CheckpointPolicy.MUST_SAVE
    )
