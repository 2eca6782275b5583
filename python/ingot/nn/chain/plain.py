"""A chain's matmuls in the input's own precision."""

from typing import Any

import torch
from torch import Tensor

from ingot.nn.chain.plan import Plan, parameters_by_stage
from ingot.nn.kernels.curves import IDENTITY
from ingot.nn.kernels.matmul import fused_linear, is_shallow, sum_of_matmuls
from ingot.nn.kernels.pointwise import activation, activation_backward


def forward(
    plan: Plan, x: Tensor, parameters: tuple[Tensor, ...], residual: Tensor | None
) -> tuple[list[Tensor], list[Any]]:
    """The results, and for each stage its input, its activation's operand and its weights."""
    results: list[Tensor] = [x]
    saved: list[Any] = []
    for index, (stage, (weights, biases)) in enumerate(zip(plan.stages, parameters_by_stage(plan.stages, parameters))):
        x, before, kind = results[0], None, stage.activation
        added = residual if index == len(plan.stages) - 1 else None
        keep = kind is not None and (stage.to_input or stage.to_weights or stage.to_biases)
        if (kind is not None or added is not None) and is_shallow(weights[0]):
            bias = biases[0] if biases else None
            out, before = fused_linear(x, weights[0], bias, added, *(IDENTITY if kind is None else kind), keep)
            results = [out]
        else:
            results = [torch.nn.functional.linear(x, w, biases[i] if biases else None) for i, w in enumerate(weights)]
            if kind is not None:
                before, results = results[0], [activation(results[0], *kind)]
            if added is not None:
                results = [results[0] + added]
        saved += [x if stage.to_weights else None, before if keep else None, *weights]
    return results, saved


def backward(plan: Plan, grads: list[Tensor], saved: list[Any]) -> tuple[Tensor | None, list[Tensor | None]]:
    """The gradients of the input and of the parameters."""
    found: list[Tensor | None] = []
    for stage in plan.stages[::-1]:
        count = len(stage.widths)
        (x, before, *weights), saved = saved[-2 - count :], saved[: -2 - count]
        nothing: list[Any] = [None] * count
        dbiases = nothing
        if before is not None:
            assert stage.activation is not None
            grad, dbias = activation_backward(grads[0], before, *stage.activation, stage.to_biases)
            grads, dbiases = [grad], [dbias if stage.to_biases else None]
        elif stage.to_biases:
            dbiases = [grad.sum(0) for grad in grads]
        dweights = [grad.t() @ x for grad in grads] if stage.to_weights else nothing
        found = [*dweights, *(dbiases if stage.biased else ()), *found]
        if stage.to_input:
            grads = [grads[0] @ weights[0] if count == 1 else sum_of_matmuls(grads, weights)]
    return grads[0] if not plan.stages or plan.stages[0].to_input else None, found
