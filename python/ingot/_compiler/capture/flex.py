"""Flex attention goes through the attention template, which computes its mask and its score function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import noop_mask

from ingot._compiler.capture.recorder import Recorder, shares_memory
from ingot._compiler.capture.tape import Op, Step, Value, View
from ingot._compiler.kernels import attention as kernels
from ingot._torch import pytree
from ingot._torch.decompositions import TransformGetItemToIndex, math_attention

aten = torch.ops.aten
_ALSO_ELEMENTWISE = (aten._to_copy, aten.masked_fill, aten.full_like, aten.zeros_like, aten.ones_like)


def _at_each(function: Callable[..., Tensor], scores: list[Tensor], places: list[Tensor], rest: Any) -> Tensor:
    """A function of single elements, applied to all of them."""
    for axis in reversed(range(len(places))):
        mapped = (0 if other == axis else None for other in range(len(places)))
        function = torch.vmap(function, (*[0] * len(scores), *mapped, *[None] * len(rest)))
    with TransformGetItemToIndex():
        return function(*scores, *places, *rest)


def _is_elementwise(records: Sequence[Op | View | Step], score: Value) -> bool:
    """Whether all that follows from `score` can stay inside the template. An integer might need a check."""
    following = {score}
    for record in records:
        if not isinstance(record, Op):
            return False
        leaves = pytree.tree_leaves((record.args, record.kwargs))
        if not any(isinstance(leaf, Value) and leaf in following for leaf in leaves):
            continue
        op, made = record.op, [value for value in record.results if value is not None]
        plain = torch.Tag.pointwise in op.tags or op.is_view or op.overloadpacket in _ALSO_ELEMENTWISE
        if (
            not plain
            or not made
            or not all(v.layout.dtype.is_floating_point or v.layout.dtype == torch.bool for v in made)
        ):
            return False
        following.update(made)
    return True


def attention(recorder: Recorder, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """The rows' statistics come from the whole matrix of scores, which is never computed unless the model uses them."""
    plain, *statistics = math_attention(*args, **kwargs)
    q, k, v, score_mod, block_mask, scale, _, *buffers = args
    if kwargs or not kernels.fits_template(q, v):
        return plain, *statistics
    for_scores, for_mask = (*buffers, (), ())[:2]
    k, v = (x.expand(q.shape[0], *x.shape[1:]) for x in (k, v))
    places = [torch.arange(size, device=q.device) for size in (*q.shape[:3], k.shape[2])]
    scores, start = kernels.products(q, k) * scale, len(recorder.tape.records)
    changed = _at_each(score_mod, [scores], places, for_scores)
    if not _is_elementwise(recorder.tape.records[start:], recorder.value(scores)):
        return plain, *statistics
    mask = None if block_mask[-1] is noop_mask else _at_each(block_mask[-1], [], places, for_mask)
    rescored = None
    if not shares_memory(changed, scores):
        rescored, scale = _at_each(score_mod, [torch.ops.ingot.scores(q, k) * scale], places, for_scores).float(), 1.0
    fused, _ = kernels.attention(q, k, v, mask, 0.0, None, scale, rescored=rescored)
    return fused.contiguous(), *statistics
