"""Puts a call of an op into autograd's graph, the same way in eager mode and under the dispatcher."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ingot._custom.values import children, tensors_in
from ingot._torch import pytree
from ingot.errors import InputError


@dataclasses.dataclass
class Formula:
    """`keywords` are the keyword-only parameters, which come last and take no gradient."""

    name: str
    keywords: tuple[str, ...]
    backward: Callable[..., Any] | None = None
    setup_context: Callable[..., Any] | None = None


@dataclasses.dataclass
class _Call:
    formula: Formula
    arguments: Sequence[Any]
    run: Callable[[], Any]
    around_backward: Callable[[], contextlib.AbstractContextManager[None]]
    result_tree: Any = None


def _outline(value: Any) -> Any:
    """Where the tensors are in a value, without the tensors: the graph must not keep alive what was not saved."""
    if isinstance(value, torch.Tensor):
        return True
    return [_outline(child) for child in children(value) or ()] or None


def _spread(name: str, outline: Any, gradient: Any) -> list[Any]:
    if outline is None or outline is True:
        return [gradient] if outline else []
    parts = [None] * len(outline) if gradient is None else children(gradient)
    if parts is None or len(parts) != len(outline):
        raise InputError(f"the backward function of op {name} must give each gradient the structure of its input")
    return [leaf for inner, part in zip(outline, parts) for leaf in _spread(name, inner, part)]


class IngotOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: torch.Tensor) -> Any:
        formula, result = call.formula, call.run()
        count = len(call.arguments) - len(formula.keywords)
        inputs = tuple(call.arguments[:count])
        needs = tuple(any(tensor.requires_grad for tensor in tensors_in(value)) for value in inputs)
        if formula.setup_context is not None:
            flat, ctx.needs_input_grad = ctx.needs_input_grad, needs
            if formula.keywords:
                keywords = dict(zip(formula.keywords, call.arguments[count:]))
                formula.setup_context(ctx=ctx, inputs=inputs, keyword_only_inputs=keywords, output=result)
            else:
                formula.setup_context(ctx, inputs, result)
            ctx.needs_input_grad = flat
        leaves, call.result_tree = pytree.tree_flatten(result)
        ctx._ingot = formula, call.around_backward, call.result_tree, list(map(_outline, inputs)), needs, len(tensors)
        return tuple(leaves)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        formula, around, result_tree, outlines, needs, count = ctx._ingot
        if formula.backward is None:
            raise RuntimeError(f"op {formula.name} has no gradient; give it one with register_autograd")
        shaped = pytree.tree_unflatten(gradients, result_tree)
        flat, ctx.needs_input_grad = ctx.needs_input_grad, needs
        try:
            with around():
                found = formula.backward(ctx, *(shaped if isinstance(shaped, tuple) else (shaped,)))
        finally:
            ctx.needs_input_grad = flat
        found = found if isinstance(found, tuple) else (found,)
        if len(found) < len(outlines) or any(extra is not None for extra in found[len(outlines) :]):
            raise InputError(
                f"the backward function of op {formula.name} must return {len(outlines)} gradient(s), one for each "
                f"positional parameter, but returned {len(found)}"
            )
        leaves = [leaf for outline, part in zip(outlines, found) for leaf in _spread(formula.name, outline, part)]
        return None, *leaves, *[None] * (count - len(leaves))


def record(
    formula: Formula,
    arguments: Sequence[Any],
    run: Callable[[], Any],
    others: Sequence[torch.Tensor] = (),
    around_backward: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
) -> Any:
    """Calls `run`. `others` are the tensors of the call that need a gradient, wherever they are held."""
    count = len(arguments) - len(formula.keywords)
    tensors = tensors_in(list(arguments[:count]))
    hidden = [other for other in others if all(other is not tensor for tensor in tensors)]
    if hidden and formula.backward is not None:
        raise InputError(
            f"op {formula.name} cannot give a gradient to a keyword-only tensor, or to one inside an object; "
            "pass it as a positional argument, or detach it"
        )
    call = _Call(formula, arguments, run, around_backward)
    leaves = IngotOp.apply(call, *tensors, *hidden)
    return pytree.tree_unflatten(leaves, call.result_tree)
