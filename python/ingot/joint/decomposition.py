"""Decomposes ops of a joint graph, so that partitioning can save a part of one and compute the rest again."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from ingot._compiler.lower import expansions
from ingot._torch import training
from ingot._torch.dispatch import expanded_by
from ingot.joint import graphs
from ingot.joint.labels import carried

aten = torch.ops.aten
_NONE, _MEAN = 0, 1


class _Retrace(fx.Interpreter):
    """Gives the nodes that replace one its labels."""

    def run(self, *inputs: Any, **options: Any) -> Any:
        self._labels: dict[str, Any] = {}
        training.on_new_node(lambda node: node.meta.update(self._labels))
        return super().run(*inputs, **options)

    def run_node(self, node: fx.Node) -> Any:
        self._labels = carried(node)
        return super().run_node(node)


def _loss(
    x: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None, reduction: int, ignored: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """`nll_loss_forward`. PyTorch's counts the labels in the dtype of the scores, where float16 overflows."""
    counted, wide = target != ignored, torch.promote_types(x.dtype, torch.float32)
    labels = torch.where(counted, target.long(), 0).view(*x.shape[:-1], 1)
    weights = counted.to(wide)
    if weight is not None:
        weights = torch.where(counted, weight.index_select(0, labels.view(-1)).view(target.shape).to(wide), 0)
    losses, total = torch.where(counted, -x.gather(-1, labels).view(target.shape).to(wide) * weights, 0), weights.sum()
    if reduction == _NONE and x.ndim > 1:
        return losses.to(x.dtype), x.new_zeros(())
    return (losses.sum() / total if reduction == _MEAN else losses.sum()).to(x.dtype), total.to(x.dtype)


def _loss_gradient(
    gradient: torch.Tensor, x: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None, reduction: int,
    ignored: int, total_weight: torch.Tensor,
) -> torch.Tensor:  # fmt: skip
    """`nll_loss_backward`, pointwise. PyTorch's scatters into zeros as large as the logits, which no op fuses."""
    counted = target != ignored
    scale = gradient / total_weight if reduction == _MEAN else gradient
    if weight is not None:
        scale = scale * weight.index_select(0, torch.where(counted, target.long(), 0).view(-1)).view(target.shape)
    chosen = torch.arange(x.shape[-1], device=x.device) == target.unsqueeze(-1)
    return torch.where(chosen, torch.where(counted, -scale, 0).unsqueeze(-1), 0)


OF_LOSSES = {aten.nll_loss_forward.default: _loss, aten.nll_loss_backward.default: _loss_gradient}


def applied(graph: fx.GraphModule, table: dict[Any, Any]) -> fx.GraphModule:
    """The graph with these ops decomposed, and with the same inputs and labels."""
    mode, inputs = training.fake_mode(), graphs.inputs_of(graph)
    with torch.no_grad(), expanded_by(expansions.for_autograd()):
        traced = training.trace(_Retrace(graph).run, graphs.examples_for(inputs, mode), mode, table)
    for new, old in zip(graphs.inputs_of(traced), inputs, strict=True):
        new.meta = old.meta | new.meta
    body, outputs = graphs.body_of(traced), graphs.outputs_of(traced)
    for new, old in zip(outputs, graphs.outputs_of(graph), strict=True):
        new.meta |= {key: old.meta[key] for key in ("gradient_of",) if key in old.meta}
    live = graphs.ancestors([*outputs, *filter(graphs.has_effect, body)])
    names = [node.name for node in inputs]
    return graphs.extract(traced, graphs.inputs_of(traced), [n for n in body if n in live], outputs, names)
