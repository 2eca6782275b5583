"""An addition, a norm, matmuls with their activations, and a residual, each optional, as one step of autograd.

Every layer with more than one operation runs through here. Seeing the neighbours lets a kernel do their work too: a
norm adds its operand and the gradient of the stream that bypasses it, and an activation sums a bias's gradient and
casts to FP8 for the next matmul, in either direction.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ingot.nn import fp8
from ingot.nn.arguments import check_device, check_float, working_dtype
from ingot.nn.chain import plain, scaled
from ingot.nn.chain.plan import Matmul, Norm, Plan, Stage
from ingot.nn.kernels.norm import add_norm, norm, norm_backward, norm_fp8
from ingot.nn.kernels.scaling import MULTIPLE

__all__ = ["Matmul", "Norm", "Results", "run"]


class Results(NamedTuple):
    """`stream` is what entered the norm, and `normed` what left it. Each is there if it was asked for."""

    outputs: list[Tensor]
    stream: Any
    normed: Any


def _forward(
    plan: Plan, x: Tensor, addend: Tensor | None, residual: Tensor | None, gain: Tensor | None, shift: Tensor | None,
    parameters: tuple[Tensor, ...],
) -> tuple[tuple[Tensor, ...], list[Any]]:  # fmt: skip
    stream, stats, cast = x, None, None
    if gain is not None:
        options = gain, shift, plan.eps, plan.zero_centered_gamma
        if plan.region is not None:
            state, transposed = plan.stages[0].forward_state, plan.stages[0].to_weights
            x, stats, total, *cast = norm_fp8(x, addend, *options, state, plan.give_normed, transposed)
            stream = stream if addend is None else total
        elif addend is None:
            x, stats = norm(x, *options)
        else:
            x, stats, stream = add_norm(x, addend, *options)
    if plan.region is None:
        outputs, saved = plain.forward(plan, x, parameters, residual)
    else:
        outputs, saved = scaled.forward(plan, x, cast, parameters, residual)
    asked = [stream] * plan.give_stream + [x] * plan.give_normed
    return (*outputs, *asked), [None if gain is None else stream, gain, stats, *saved]


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: Plan, x: Tensor, addend: Tensor | None, residual: Tensor | None, gain: Tensor | None,
        shift: Tensor | None, *parameters: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        results, saved = _forward(plan, x, addend, residual, gain, shift, parameters)
        ctx.save_for_backward(*[tensor for tensor in saved if tensor is not None])
        ctx.present = [tensor is not None for tensor in saved]
        # The plan carries the FP8 state past autograd's check for changes, since other backward passes update it.
        ctx.plan, ctx.given = plan, (addend is not None, residual is not None, shift is not None)
        return results

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("ingot.nn's fused layers have no second derivative: use create_graph=False")
        plan, (has_addend, has_residual, centered), grads = ctx.plan, ctx.given, list(given)
        tensors = list(ctx.saved_tensors)
        restored: list[Any] = [tensors.pop(0) if present else None for present in ctx.present]
        stream, gain, stats, *saved = restored
        dnormed = grads.pop() if plan.give_normed else None
        dstream = grads.pop() if plan.give_stream else None
        dresidual, dgain, dshift = grads[0] if has_residual else None, None, None
        if plan.region is None:
            dx, dparameters = plain.backward(plan, grads, saved)
        else:
            dx, dparameters = scaled.backward(plan, grads, saved)
        if gain is not None and dx is not None:
            dx = dx if dnormed is None else dx + dnormed
            dx, dgain, dshift = norm_backward(dx, stream, gain, stats, dstream, centered, plan.zero_centered_gamma)
        return None, dx, dx if has_addend else None, dresidual, dgain, dshift if centered else None, *dparameters


def _wanted(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _stage(owner: str, x: Tensor, width: int, matmul: Matmul, to_input: bool) -> Stage:
    weights, biases, activation, scaling = matmul
    for weight in weights:
        check_device(owner, "the weight", weight, x)
        if weight.shape[1] != width:
            raise ValueError(f"{owner}: expected an input of width {weight.shape[1]}, got {width}")
    widths = tuple([weight.shape[0] for weight in weights])
    if [tuple(bias.shape) for bias in biases] not in ([], [(size,) for size in widths]):
        raise ValueError(f"{owner}: expected a bias of width {sum(widths)}, got shape {list(biases[0].shape)}")
    if activation is not None and activation.gated and widths[0] % 2 != 0:
        raise ValueError(f"{owner}: a gated activation needs an even width, got {widths[0]}")
    if scaling is not None and (width % MULTIPLE != 0 or sum(widths) % MULTIPLE != 0):
        raise ValueError(f"{owner}: FP8 needs a weight in multiples of {MULTIPLE}, got shape {[sum(widths), width]}")
    states: tuple[Any, Any] = (None, None) if scaling is None else (scaling.forward, scaling.backward)
    return Stage(widths, len(biases) > 0, activation, *states, to_input, _wanted(*weights), _wanted(*biases))


def _matrix(owner: str, name: str, x: Tensor | None, like: Tensor, width: int) -> Any:
    if x is None:
        return None
    check_device(owner, name, x, like)
    if tuple(x.shape) != (*like.shape[:-1], width):
        raise ValueError(f"{owner}: expected {name} of shape {[*like.shape[:-1], width]}, got {list(x.shape)}")
    return x.to(like.dtype).reshape(math.prod(x.shape[:-1]), width)


def run(
    owner: str, x: Tensor, first: Norm | None, matmuls: Sequence[Matmul], *, addend: Tensor | None = None,
    residual: Tensor | None = None, give_stream: bool = False, give_normed: bool = False,
) -> Results:  # fmt: skip
    """`matmuls(first(x + addend)) + residual`. An addend needs a norm, and a residual needs a matmul."""
    working = working_dtype(x)
    x = x if working is None else x.to(working)
    check_float(owner, "an input", x)
    if x.dim() == 0:
        raise ValueError(f"{owner}: expected an input with at least one axis")
    gain, shift, eps, zero_centered_gamma = (None, None, 0.0, False) if first is None else first
    check_device(owner, "the norm's weight", gain, x)
    if gain is not None and gain.shape[0] != x.shape[-1]:
        raise ValueError(f"{owner}: expected an input of width {gain.shape[0]}, got {x.shape[-1]}")

    width, wanted = x.shape[-1], _wanted(x, addend, gain, shift)
    stages: list[Stage] = []
    parameters: list[Tensor] = []
    for matmul in matmuls:
        stage = _stage(owner, x, width, matmul, wanted)
        stages.append(stage)
        for parameter in (*matmul.weights, *matmul.biases):
            if working is None and parameter.dtype != x.dtype:
                raise TypeError(f"{owner}: expected an input of {parameter.dtype}, as the weights are, got {x.dtype}")
            parameters.append(parameter.to(x.dtype))
        width = stage.widths[0] // (2 if stage.activation is not None and stage.activation.gated else 1)
        wanted = wanted or stage.to_weights or stage.to_biases

    region = fp8.current.region if matmuls else None
    plan = Plan(eps, zero_centered_gamma, tuple(stages), region, give_stream, give_normed)
    matrices = (
        _matrix(owner, "an input", x, x, x.shape[-1]),
        _matrix(owner, "an extra input", addend, x, x.shape[-1]),
        _matrix(owner, "an extra input", residual, x, width),
    )
    if wanted or _wanted(residual):
        flat = _Chain.apply(plan, *matrices, gain, shift, *parameters)
    else:
        flat = _forward(plan, *matrices, gain, shift, tuple(parameters))[0]
    outputs = [result.view(*x.shape[:-1], result.shape[1]) for result in flat]
    normed = outputs.pop() if give_normed else None
    stream = outputs.pop() if give_stream else None
    return Results(outputs, stream, normed)
