"""`grid_sample`, of planes and of volumes. A tap outside the input reads nothing, so it spreads no NaN."""

from __future__ import annotations

import functools
import itertools
import math

import torch

from ingot._compiler._ir import Index
from ingot._compiler.lower.resizing import Taps, cubic_weights
from ingot._compiler.lower.scatter import gather
from ingot._compiler.lower.table import Call, rule
from ingot._compiler.lower.tensor import Tensor, apply, where

aten = torch.ops.aten
_NEAREST, _BICUBIC = 1, 2
_ZEROS, _REFLECTION = 0, 2
# Where PyTorch's GPU kernels put a position that no int32 holds.
_FAR, _OUTSIDE = 2**31 - 2, -100


def _reflected(position: Tensor, size: Index, *, corners: bool) -> Tensor:
    low, span = (0.0, size - 1) if corners else (-0.5, size)
    distance = apply("abs", position - low)
    rest, turns = apply("rem", distance, span), apply("floor", distance / span)
    return where(apply("rem", turns, 2).eq(0), rest, position.graph.full((), span, rest.dtype) - rest) + low


def _bounded(position: Tensor, size: Index, padding: int, *, corners: bool) -> Tensor:
    if padding == _ZEROS:
        return where(apply("abs", position) <= _FAR, position, _OUTSIDE)
    position = _reflected(position, size, corners=corners) if padding == _REFLECTION else position
    # NaN goes to 0, as does the reflection in an axis of one element.
    return where(position > 0, position, 0).minimum(size - 1)


def _taps(coordinate: Tensor, size: Index, mode: int, padding: int, *, corners: bool) -> Taps:
    position = (coordinate + 1) / 2 * (size - 1) if corners else ((coordinate + 1) * size - 1) / 2
    bounded = functools.partial(_bounded, size=size, padding=padding, corners=corners)
    if mode == _BICUBIC:
        below = apply("floor", position)
        places, weights = [bounded(below + offset) for offset in range(-1, 3)], cubic_weights(position - below)
    elif mode == _NEAREST:
        places, weights = [apply("rint", bounded(position))], [position.graph.full((), 1, position.dtype)]
    else:
        below = apply("floor", position := bounded(position))
        places, weights = [below, below + 1], [below + 1 - position, position - below]
    return [(place.to(torch.int64), weight) for place, weight in zip(places, weights)]


@rule(aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(call: Call, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    sizes, shape = x.shape[2:], (grid.shape[0], Index(1), *grid.shape[1:-1])
    call.graph.require_equal(x.shape[0], grid.shape[0], "expected a grid for each input of the batch")
    for size in sizes:
        call.graph.require(size - 1, "expected no empty axis to sample")
    # The grid has the last axis first.
    coordinates = [grid.view(shape, lambda n, _, *p, k=k: [n, *p, k]).widened() for k in reversed(range(len(sizes)))]
    axes = [_taps(coordinate, size, mode, padding, corners=corners) for coordinate, size in zip(coordinates, sizes)]
    terms = []
    for taps in itertools.product(*axes):
        places, weights = zip(*taps)
        value = gather(x, call.shape, list(zip(places, sizes)), lambda *v: [*v[:2], *v[x.ndim :]])
        terms.append(value.widened() * math.prod(weights[1:], start=weights[0]))
    return functools.reduce(Tensor.__add__, terms)
