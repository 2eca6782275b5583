"""Flex attention goes through the attention template where it only masks the scores, or only adds to them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import noop_mask

from ingot._compiler.capture.recorder import Recorder
from ingot._compiler.capture.tape import Op, Step, Value, View
from ingot._torch import pytree
from ingot._torch.decompositions import TransformGetItemToIndex, math_attention

aten = torch.ops.aten


def _at_each(function: Callable[..., Tensor], scores: list[Tensor], places: list[Tensor], rest: Any) -> Tensor:
    """A function of single elements, applied to all of them."""
    for axis in reversed(range(len(places))):
        mapped = (0 if other == axis else None for other in range(len(places)))
        function = torch.vmap(function, (*[0] * len(scores), *mapped, *[None] * len(rest)))
    with TransformGetItemToIndex():
        return function(*scores, *places, *rest)


def _additions(records: Sequence[Op | View | Step], score: Value, result: Value) -> int | None:
    """How many terms were added to `score` to give `result`. None if anything else was done with it."""
    counts = {score: 0}
    for record in records:
        if not isinstance(record, Op):
            return None
        leaves = pytree.tree_leaves((record.args, record.kwargs))
        if not (given := [leaf for leaf in leaves if isinstance(leaf, Value) and leaf in counts]):
            continue
        is_first, packet = given[0] is record.args[0], record.op.overloadpacket
        adds = packet in (aten.add, aten.sub) if is_first else packet is aten.add and "alpha" not in record.kwargs
        (made, *more) = record.results
        if len(given) > 1 or more or made is None or made.layout.dtype != score.layout.dtype:
            return None
        if not (adds or record.op.is_view):
            return None
        counts[made] = counts[given[0]] + adds
    return counts.get(result)


def attention(recorder: Recorder, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """The rows' statistics come from the whole matrix of scores, which is never computed unless the model uses them."""
    plain, *statistics = math_attention(*args, **kwargs)
    q, k, v, score_mod, block_mask, scale, _, *buffers = args
    if kwargs or q.dtype == torch.float64:
        return plain, *statistics
    for_scores, for_mask = (*buffers, (), ())[:2]
    sizes = *q.shape[:3], k.shape[2]
    places = [torch.arange(size, device=q.device) for size in sizes]
    zeros, start = q.new_zeros(sizes, dtype=torch.float32), len(recorder.tape.records)
    added = _at_each(score_mod, [zeros], places, for_scores)
    count = _additions(recorder.tape.records[start:], recorder.value(zeros), recorder.value(added))
    # The template takes one mask, and to add -inf would not hide a score that is NaN.
    if count is None or (count and block_mask[-1] is not noop_mask):
        return plain, *statistics
    mask = added if count else _at_each(block_mask[-1], [], places, for_mask)
    fused = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return fused.contiguous(), *statistics
