"""Pooling over windows of a fixed size."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ingot._compiler._ir import Index
from ingot._compiler.lower.table import Call, rule
from ingot._compiler.lower.tensor import Tensor, flatten, where

aten = torch.ops.aten


def _each(values: Sequence[Any], rank: int) -> list[Any]:
    return list(values) * rank if len(values) == 1 else list(values)


def _max_pool(
    rank: int, call: Call, x: Tensor, window: Sequence[int], stride: Sequence[int] = (), padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,), ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    window, stride, padding, dilation = (_each(v, rank) for v in (window, stride or window, padding, dilation))
    lead, shape = x.ndim - rank, (*call.shape, *window)
    axes = range(x.ndim, x.ndim + rank)

    def at(*point: Index) -> list[Index]:
        steps = zip(point[lead : x.ndim], point[x.ndim :], stride, padding, dilation, strict=True)
        return [*point[:lead], *(i * step - pad + tap * gap for i, tap, step, pad, gap in steps)]

    x = x.widened() if x.is_float else x.to(torch.int64)
    values = x.padded(shape, at, -math.inf if x.is_float else -(2**63))
    best = values.reduce("max", axes, keep=True)
    numbered = call.graph.index(x.shape, lambda *point: flatten(point[lead:], x.shape[lead:]))
    places, beyond = numbered.padded(shape, at, -1), 2**62
    first = where(values.eq(best) & (places >= 0), places, beyond).reduce("min", axes)
    # Each NaN takes the place of the one before.
    last_nan = where(values.ne(values), places, -1).reduce("max", axes)
    return best.reshape(call.shape), where(last_nan >= 0, last_nan, first)


rule(aten.max_pool2d_with_indices)(functools.partial(_max_pool, 2))
rule(aten.max_pool3d_with_indices)(functools.partial(_max_pool, 3))
