"""A chain's matmuls in FP8. Each operand is cast by the kernel that computes it, where that kernel is ours."""

from typing import Any

import torch
from torch import Tensor

from ingot._torch.tensors import scaled_mm
from ingot.nn import fp8
from ingot.nn.chain.plan import Plan, parameters_by_stage
from ingot.nn.kernels.curves import IDENTITY, Activation
from ingot.nn.kernels.pointwise import activation, cast_fp8

_E4M3 = torch.float8_e4m3fn


def _multiply(
    a: Tensor, b: Tensor, a_inverse: Tensor, b_inverse: Tensor, dtype: torch.dtype, bias: Tensor | None = None,
    fast: bool = False,
) -> Tensor:  # fmt: skip
    """`a @ b.T + bias`. As in Transformer Engine, only the forward pass sums with the tensor cores' short mantissa."""
    # The library has no bias for a result in float32.
    inner = None if dtype == torch.float32 else bias
    out = scaled_mm(a, b.t(), a_inverse, b_inverse, inner, None, dtype, fast)
    return out if bias is None or inner is not None else out + bias


def forward(
    plan: Plan, x: Tensor, normed: list[Tensor] | None, parameters: tuple[Tensor, ...], residual: Tensor | None
) -> tuple[list[Tensor], list[Any]]:
    """The results, and what backward needs. `normed` is the input's cast, transpose and inverse scale, from a norm."""
    saved: list[Any] = []
    kind: Activation | None = None
    for index, (stage, (weights, biases)) in enumerate(zip(plan.stages, parameters_by_stage(plan.stages, parameters))):
        if index == 0 and normed is not None:
            cast, turned, inverse = normed
        else:
            curve, state = IDENTITY if kind is None else kind, stage.forward_state
            cast, turned, inverse, _ = cast_fp8([x], 1, None, *curve, state, fp8.INPUT, _E4M3, stage.to_weights, False)
        weight, weight_turned, weight_inverse, _ = cast_fp8(
            weights, 0, None, *IDENTITY, stage.forward_state, fp8.WEIGHT, _E4M3, stage.to_input, False
        )
        bias = None if not biases else biases[0] if len(biases) == 1 else torch.cat(biases)
        x, kind = _multiply(cast, weight, inverse, weight_inverse, weights[0].dtype, bias, True), stage.activation
        saved += [turned, inverse, weight_turned, weight_inverse, None if kind is None else x]
    if kind is not None:
        x = activation(x, *kind)
    if residual is not None:
        x = x + residual
    widths = plan.stages[-1].widths
    return [x] if len(widths) == 1 else list(x.split(list(widths), 1)), saved


def backward(plan: Plan, grads: list[Tensor], saved: list[Any]) -> tuple[Tensor | None, list[Tensor | None]]:
    """The gradients of the input and of the parameters. It ends by updating the gradients' scales."""
    assert plan.region is not None
    found: list[Tensor | None] = []
    states: list[Any] = []
    dtype = grads[0].dtype
    for stage in plan.stages[::-1]:
        (turned, inverse, weight_turned, weight_inverse, before), saved = saved[-5:], saved[:-5]
        nothing: list[Any] = [None] * len(stage.widths)
        dweights = dbiases = nothing
        if stage.to_input or stage.to_weights or stage.to_biases:
            kind = stage.activation
            parts, outer, curve = (grads, None, IDENTITY) if kind is None else ([before], grads[0], kind)
            grad, grad_turned, grad_inverse, sums = cast_fp8(
                parts, 1, outer, *curve, stage.backward_state, fp8.GRADIENT, plan.region.gradient_dtype,
                stage.to_weights, stage.to_biases,
            )  # fmt: skip
            states.append(stage.backward_state)
            if stage.to_biases:
                dbiases = list(sums.split(list(stage.widths)))
            if stage.to_weights:
                dweights = list(_multiply(grad_turned, turned, grad_inverse, inverse, dtype).split(list(stage.widths)))
            grads = [_multiply(grad, weight_turned, grad_inverse, weight_inverse, dtype)] if stage.to_input else []
        found = [*dweights, *(dbiases if stage.biased else ()), *found]
    if states:
        fp8.update(states, plan.region, plan.region.gradient_dtype)
    return grads[0] if plan.stages[0].to_input else None, found
