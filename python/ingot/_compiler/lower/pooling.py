"""Pooling and its gradients. A gradient gathers from the windows that span an element, so it needs no atomics."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ingot._compiler import _ir
from ingot._compiler._ir import Index
from ingot._compiler.lower import windows
from ingot._compiler.lower.indexing import put_elements
from ingot._compiler.lower.scatter import Scatter, gather
from ingot._compiler.lower.table import Call, Rule, rule
from ingot._compiler.lower.tensor import Number, Shape, Tensor, count_of, flatten, shape_of, where
from ingot._compiler.lower.windows import Windows

aten = torch.ops.aten
Axes = dict[int, Windows]
# Windows that overlap and have more elements than this are summed one axis at a time.
_MOST_AT_ONCE = 25


def _fixed(rank: int, x: Tensor, window: Sequence[int], stride: Sequence[int], *others: Sequence[int]) -> Axes:
    settings = (list(values) * (rank // len(values)) for values in (window, stride or window, *others))
    return windows.last_axes(x, list(map(windows.fixed, *settings)))


def _adaptive(rank: int, x: Tensor, pooled: Shape) -> Axes:
    for size in x.shape[-rank:]:
        x.graph.require(size - 1, "expected no empty axis to pool")
    return windows.last_axes(x, list(map(windows.adaptive, x.shape[-rank:], pooled[-rank:])))


def _numbered(x: Tensor, rank: int) -> Tensor:
    return x.graph.index(x.shape, lambda *point: flatten(point[-rank:], x.shape[-rank:]))


def _largest(values: Tensor, places: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Over the last axes, where padding has the place -1. The first of equal numbers wins, but the last NaN."""
    axes = range(values.ndim - rank, values.ndim)
    best = values.reduce("max", axes, keep=True)
    first = where(values.eq(best) & (places >= 0), places, 2**62).reduce("min", axes)
    last_nan = where(values.ne(values), places, -1).reduce("max", axes)
    return best.reshape(first.shape), where(last_nan >= 0, last_nan, first)


def _summable(x: Tensor) -> Tensor:
    return x.widened() if x.is_float else x.to(torch.int64)


def _max_over(call: Call, x: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    values = windows.unfolded(_summable(x), axes, call.shape, -math.inf if x.is_float else -(2**63))
    return _largest(values, windows.unfolded(_numbered(x, len(axes)), axes, call.shape, -1), len(axes))


def _max_gradient(gradient: Tensor, x: Tensor, axes: Axes, winners: Tensor) -> Tensor:
    rank = len(axes)
    won = windows.covering(winners, axes, x.shape, -1).eq(_numbered(x, rank).along(0, x.ndim + rank))
    shares = where(won, windows.covering(gradient.widened(), axes, x.shape, 0), 0)
    return shares.reduce("add", range(x.ndim, x.ndim + rank))


def _max_pool(
    rank: int, call: Call, x: Tensor, window: Sequence[int], stride: Sequence[int] = (), padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,), ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return _max_over(call, x, _fixed(rank, x, window, stride, padding, dilation))


def _max_pool_backward(rank: int, call: Call, gradient: Tensor, x: Tensor, *rest: Any) -> Tensor:
    *settings, _, winners = rest
    return _max_gradient(gradient, x, _fixed(rank, x, *settings), winners)


def _adaptive_max_pool(rank: int, call: Call, x: Tensor, sizes: Sequence[Number]) -> tuple[Tensor, Tensor]:
    return _max_over(call, x, _adaptive(rank, x, call.shape))


def _adaptive_max_pool_backward(rank: int, call: Call, gradient: Tensor, x: Tensor, winners: Tensor) -> Tensor:
    return _max_gradient(gradient, x, _adaptive(rank, x, gradient.shape), winners)


def _sum_over(spread: Any, x: Tensor, axes: Axes, shape: Shape) -> Tensor:
    """`spread` is `unfolded` or `covering`."""
    wide = count_of([each.taps for each in axes.values()]).hint > _MOST_AT_ONCE
    apart = wide and any(each.overlap != 1 for each in axes.values()) and count_of(shape[-len(axes) :]) != 1
    for part in [{axis: axes[axis]} for axis in reversed(axes)] if apart else [axes]:
        sizes = tuple(shape[axis] if axis in part else size for axis, size in enumerate(x.shape))
        x = spread(x, part, sizes, 0).reduce("add", range(x.ndim, x.ndim + len(part)))
    return x


def _counts(x: Tensor, pooled: Tensor, axes: Axes, *, with_padding: bool = False) -> Tensor:
    """How many elements each window has."""

    def length(axis: int, w: Index) -> Index:
        padding = -axes[axis].start(Index(0)) if with_padding else Index(0)
        return _ir.minimum(axes[axis].end(w), x.shape[axis] + padding) - _ir.maximum(axes[axis].start(w), -padding)

    lengths = (x.graph.index([pooled.shape[a]], functools.partial(length, a)).along(a, x.ndim) for a in axes)
    return functools.reduce(Tensor.__mul__, (each.to(pooled.dtype) for each in lengths))


def _avg_pool(
    rank: int, call: Call, x: Tensor, window: Sequence[int], stride: Sequence[int] = (), padding: Sequence[int] = (0,),
    ceil_mode: bool = False, with_padding: bool = True, divisor: int | None = None,
) -> Tensor:  # fmt: skip
    axes = _fixed(rank, x, window, stride, padding)
    sums = _sum_over(windows.unfolded, _summable(x), axes, call.shape)
    return sums / (divisor or _counts(x, sums, axes, with_padding=with_padding))


def _avg_pool_backward(
    rank: int, call: Call, gradient: Tensor, x: Tensor, window: Sequence[int], stride: Sequence[int],
    padding: Sequence[int], ceil_mode: bool, with_padding: bool, divisor: int | None,
) -> Tensor:  # fmt: skip
    axes, gradient = _fixed(rank, x, window, stride, padding), gradient.widened()
    shares = gradient / (divisor or _counts(x, gradient, axes, with_padding=with_padding))
    return _sum_over(windows.covering, shares, axes, x.shape)


def _adaptive_avg_pool(rank: int, call: Call, x: Tensor, sizes: Sequence[Number]) -> Tensor:
    axes = _adaptive(rank, x, call.shape)
    sums = _sum_over(windows.unfolded, _summable(x), axes, call.shape)
    return sums / _counts(x, sums, axes)


def _adaptive_avg_pool_backward(rank: int, call: Call, gradient: Tensor, x: Tensor) -> Tensor:
    axes, gradient = _adaptive(rank, x, gradient.shape), gradient.widened()
    return _sum_over(windows.covering, gradient / _counts(x, gradient, axes), axes, x.shape)


def _fractional_starts(sample: Tensor, room: Index, count: Index) -> Tensor:
    """For each sample in [0, 1), `count` starts of windows from 0 to `room`, along its last axis."""
    graph, wide = sample.graph, sample.widened()

    def rounded(x: Tensor) -> Tensor:
        return x.to(sample.dtype).widened() if graph.like_cpu else x

    step = rounded(graph.full((), room, wide.dtype) / _ir.maximum(count - 1, 1))
    number = graph.index([count], lambda w: w)
    start = rounded(rounded(number.to(wide.dtype) + wide) * step).to(torch.int64) - rounded(wide * step).to(torch.int64)
    return where(number < count - 1, start, room)


def _fractional_max_pool(
    rank: int, call: Call, x: Tensor, window: Sequence[int], sizes: Sequence[int], samples: Tensor
) -> tuple[Tensor, Tensor]:
    lead, shape = x.ndim - rank, (*call.shape, *shape_of(window))
    indices = []
    for k, (axis, taps) in enumerate(zip(range(lead, x.ndim), window)):
        # A plane's samples are for its width and height, and a volume's for its depth, height and width.
        column = 1 - k if rank == 2 else k
        sample = samples.view([*x.shape[:lead], 1], lambda *p, column=column: [*[0] * (2 - lead), *p[:lead], column])
        starts = _fractional_starts(sample, x.shape[axis] - taps, call.shape[axis])
        starts = starts.view(shape, lambda *p, axis=axis: [*p[:lead], p[axis]])
        indices.append((starts + call.graph.index(shape, lambda *p, axis=axis: p[axis + rank]), x.shape[axis]))
    places = functools.reduce(lambda place, index: place * index[1] + index[0], indices[1:], indices[0][0])
    return _largest(gather(x.widened(), shape, indices, lambda *v: [*v[:lead], *v[-rank:]]), places, rank)


def _at_places(rank: int, call: Call, x: Tensor, places: Tensor, combine: str) -> Tensor:
    """Zeros, but for each element of `x` at its place in its plane."""
    rows = call.shape[:-rank]
    base = call.graph.full([*rows, count_of(call.shape[-rank:])], 0, x.dtype)
    flat = [*rows, count_of(x.shape[-rank:])]
    result = put_elements(base, -1, places.reshape(flat), x.reshape(flat), combine)
    return (result.result() if isinstance(result, Scatter) else result).reshape(call.shape)


def _fractional_max_pool_backward(rank: int, call: Call, gradient: Tensor, *rest: Any) -> Tensor:
    return _at_places(rank, call, gradient, rest[-1], "add")


def _max_unpool(rank: int, call: Call, x: Tensor, places: Tensor, *settings: Any) -> Tensor:
    return _at_places(rank, call, x, places, "copy")


_RULES: dict[str, Rule] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "adaptive_max_pool{}d_backward": _adaptive_max_pool_backward,
    "fractional_max_pool{}d": _fractional_max_pool,
    "fractional_max_pool{}d_backward": _fractional_max_pool_backward,
    "max_unpool{}d": _max_unpool,
    "avg_pool{}d": _avg_pool,
    "avg_pool{}d_backward": _avg_pool_backward,
    "_adaptive_avg_pool{}d": _adaptive_avg_pool,
    "_adaptive_avg_pool{}d_backward": _adaptive_avg_pool_backward,
}
for _name, _rule in _RULES.items():
    for _rank in (2, 3):
        rule(getattr(aten, _name.format(_rank)))(functools.partial(_rule, _rank))
