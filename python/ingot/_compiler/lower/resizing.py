"""`interpolate` and its gradients, one axis at a time. Each source is found by eager's own float arithmetic."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ingot._compiler import _ir
from ingot._compiler._ir import Index
from ingot._compiler.kernels.registry import DECOMPOSITIONS
from ingot._compiler.kernels.sizes import empty_image, is_channels_last
from ingot._compiler.lower.movement import replaced
from ingot._compiler.lower.selection import slices_at
from ingot._compiler.lower.table import Call, rule
from ingot._compiler.lower.tensor import Graph, Number, Shape, Tensor, apply, where, working
from ingot._torch.dispatch import add_meta

aten = torch.ops.aten
# For each element of the result along an axis: a source's coordinate, and its weight.
Taps = list[tuple[Tensor, Tensor]]
_CUBIC = -0.75
# The CPU has a kernel of its own for results whose height and width add up to no more than this.
_SMALL_IMAGE = 128


@dataclasses.dataclass(frozen=True)
class _Axis:
    """It has `size` elements, and the result `count`. `factor` is the caller's `scale_factor`, if it counts."""

    graph: Graph
    number: int
    size: Index
    count: Index
    factor: float | None

    def step(self, dtype: torch.dtype) -> Tensor:
        """From one element of the result to the next, in elements of the source."""
        if self.factor:
            return self.graph.full((), 1 / self.factor, dtype)
        return self.graph.full((), self.size, dtype) / self.count

    def places(self, dtype: torch.dtype = torch.int64) -> Tensor:
        return self.graph.index([self.count], lambda i: i).to(dtype)

    def grows(self, times: int) -> Tensor:
        return self.graph.full((), self.count - times * self.size, torch.int64).eq(0)

    def doublings(self) -> int | None:
        """The factor, if it is a power of two, which floats do not round."""
        return next((k for k in (1, 2, 4, 8, 16, 32) if self.count == self.size * k and self.factor in (None, k)), None)


def _axes(graph: Graph, rank: int, source: Shape, result: Shape, factors: Sequence[Any]) -> list[_Axis]:
    """From the last, as eager goes."""
    given = [factor if factor is not None and factor > 0 else None for factor in (*factors, *[None] * rank)]
    return [_Axis(graph, 2 + k, source[2 + k], result[2 + k], given[k]) for k in reversed(range(rank))]


def _unchanged(axes: list[_Axis]) -> Tensor:
    return functools.reduce(Tensor.__and__, (axis.grows(1) for axis in axes))


def _scaled(axis: _Axis, dtype: torch.dtype, *, exact: bool) -> Tensor:
    place = (axis.places(dtype) + 0.5 if exact else axis.places(dtype)) * axis.step(dtype)
    return place.to(torch.float32).to(torch.int64).minimum(axis.size - 1)


def _with_shortcuts(axis: _Axis, *, exact: bool) -> Tensor:
    """One of the CPU's kernels ignores the factor where the size stays or doubles."""
    found = _scaled(axis, torch.float32, exact=exact)
    return found if exact else where(axis.grows(1), axis.places(), where(axis.grows(2), axis.places() >> 1, found))


def _nearest_source(call: Call, axis: _Axis, axes: list[_Axis], *, exact: bool) -> Tensor:
    if not call.graph.like_cpu:
        # A GPU ignores the factor where the size stays, but only in an image.
        return where(axis.grows(1) & (len(axes) == 2), axis.places(), _scaled(axis, torch.float32, exact=exact))
    is_small = call.graph.full((), sum(each.count for each in axes), torch.int64) <= _SMALL_IMAGE
    channels_last = len(axes) > 1 and call.strides[1] == 1
    special = (is_small & (len(axes) == 2)) | ((call.graph.full((), call.shape[1], torch.int64) > 3) & channels_last)
    general = _scaled(axis, torch.float64 if call.dtype == torch.float64 else torch.float32, exact=exact)
    return where(special, _with_shortcuts(axis, exact=exact), general)


def _nearest(rank: int, exact: bool, call: Call, x: Tensor, sizes: Sequence[Number], *factors: Any) -> Tensor:
    axes = _axes(call.graph, rank, x.shape, call.shape, factors)
    for axis in axes:
        a, times = axis.number, axis.doublings()
        if times:
            x = x.view(replaced(x.shape, a, axis.count), lambda *p, a=a, times=times: replaced(p, a, p[a] // times))
        else:
            x = slices_at(x, a, _nearest_source(call, axis, axes, exact=exact)).read(x)
    return x


def _sum_of_run(gradient: Tensor, axis: _Axis, axes: list[_Axis], *, exact: bool) -> Tensor:
    """A GPU adds up a run of neighbours for each source, whose ends it finds with the inverse factor."""
    graph, a, taps = axis.graph, axis.number, axis.count // _ir.maximum(axis.size, 1) + 2
    step = graph.full((), axis.factor or graph.full((), axis.count, torch.float32) / axis.size, torch.float32)
    step = where(_unchanged(axes) & (len(axes) == 2), 1, step)

    def bound(offset: int) -> Tensor:
        place = graph.index([axis.size, 1], lambda i, _: i + offset).to(torch.float32) * step
        return apply("ceil", place - 0.5 if exact else place).to(torch.int64)

    run = bound(0) + graph.index([taps], lambda tap: tap)
    # An index outside the axis reads 0.
    return slices_at(gradient, a, where(run < bound(1), run, -1)).read(gradient).reduce("add", [a + 1])


def _added_back(gradient: Tensor, axis: _Axis, taps: Taps) -> Tensor:
    total = axis.graph.full(replaced(gradient.shape, axis.number, axis.size), 0, gradient.dtype)
    for source, weight in taps:
        share = gradient * weight.along(axis.number, gradient.ndim)
        total = slices_at(total, axis.number, source).write(total, share, "add").result()
    return total


def _nearest_backward(rank: int, exact: bool, call: Call, gradient: Tensor, *settings: Any) -> Tensor:
    axes, x = _axes(call.graph, rank, call.shape, gradient.shape, settings[2:]), gradient.widened()
    for axis in axes:
        if times := axis.doublings():
            x = x.reshape(replaced(x.shape, axis.number, axis.size, times)).reduce("add", [axis.number + 1])
        elif call.graph.like_cpu:
            x = _added_back(x, axis, [(_with_shortcuts(axis, exact=exact), call.graph.full([1], 1, x.dtype))])
        else:
            x = _sum_of_run(x, axis, axes, exact=exact)
    return x


def _position(axis: _Axis, kept: Tensor, dtype: torch.dtype, *, corners: bool) -> Tensor:
    places = axis.places(dtype)
    if corners:
        return places * (axis.graph.full((), axis.size - 1, dtype) / _ir.maximum(axis.count - 1, 1))
    return where(kept, places, axis.step(dtype) * (places + 0.5) - 0.5)


def _linear_taps(axis: _Axis, axes: list[_Axis], dtype: torch.dtype, corners: bool) -> Taps:
    kept = axis.grows(1) if axis.graph.like_cpu else _unchanged(axes)
    position = _position(axis, kept, dtype, corners=corners).maximum(0)
    below = position.to(torch.int64).minimum(axis.size - 1)
    share = (position - below.to(dtype)).minimum(1)
    return [(below, 1 - share), (where(kept, below, below + 1).minimum(axis.size - 1), share)]


def cubic_weights(share: Tensor) -> list[Tensor]:
    """Of the two elements before a position and the two after it. `share` is its distance from the second."""

    def near(x: Tensor) -> Tensor:
        return ((_CUBIC + 2) * x - (_CUBIC + 3)) * x * x + 1

    def far(x: Tensor) -> Tensor:
        return ((_CUBIC * x - 5 * _CUBIC) * x + 8 * _CUBIC) * x - 4 * _CUBIC

    return [far(share + 1), near(share), near(1 - share), far(2 - share)]


def _cubic_taps(axis: _Axis, axes: list[_Axis], dtype: torch.dtype, corners: bool) -> Taps:
    position = _position(axis, _unchanged(axes) & (not axis.graph.like_cpu), dtype, corners=corners)
    below = apply("floor", position)
    sources = ((below.to(torch.int64) + offset).maximum(0).minimum(axis.size - 1) for offset in range(-1, 3))
    return list(zip(sources, cubic_weights(position - below)))


def _blend(
    rank: int, taps: Callable[..., Taps], call: Call, x: Tensor, sizes: Sequence[Number], corners: bool, *factors: Any
) -> Any:
    if not x.is_float:
        return NotImplemented
    if x.shape == call.shape and not call.graph.like_cpu:
        return x
    axes, x = _axes(call.graph, rank, x.shape, call.shape, factors), x.widened()
    for axis in axes:
        a, found = axis.number, taps(axis, axes, x.dtype, corners)
        x = functools.reduce(Tensor.__add__, [slices_at(x, a, i).read(x) * w.along(a, x.ndim) for i, w in found])
    return x


def _blend_backward(rank: int, taps: Callable[..., Taps], call: Call, gradient: Tensor, *settings: Any) -> Tensor:
    _, _, corners, *factors = settings
    axes, x = _axes(call.graph, rank, call.shape, gradient.shape, factors), gradient.widened()
    for axis in axes:
        x = _added_back(x, axis, taps(axis, axes, working(call.dtype), corners))
    return x


def _by_sizes(op: Any, x: torch.Tensor, sizes: Sequence[int] | None, *settings: Any) -> Any:
    """The overload that takes either sizes or factors, by the one that takes both."""
    *corners, factors = settings
    if (sizes is None) == (factors is None) or len(sizes or factors) != x.ndim - 2:
        return NotImplemented
    sizes = sizes or [n * int(f) if int(f) == f else torch.sym_int(n * f) for n, f in zip(x.shape[2:], factors)]
    return op(x, sizes, *corners, *(factors or ()))


def _shape_of_gradient(gradient: torch.Tensor, result: Any, source: Any, *settings: Any) -> torch.Tensor:
    return empty_image(gradient, source, is_channels_last(gradient))


def _register(name: str, forward: Callable[..., Any], backward: Callable[..., Any], *settings: Any) -> None:
    packet = getattr(aten, name)
    rule(packet.default)(functools.partial(forward, *settings))
    rule(getattr(aten, f"{name}_backward"))(functools.partial(backward, *settings))
    add_meta(getattr(aten, f"{name}_backward").default, _shape_of_gradient)
    DECOMPOSITIONS[packet.vec] = functools.partial(_by_sizes, packet.default)


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _register(f"upsample_nearest{_rank}d", _nearest, _nearest_backward, _rank, False)
    _register(f"_upsample_nearest_exact{_rank}d", _nearest, _nearest_backward, _rank, True)
    _register(f"upsample_{_linear}{_rank}d", _blend, _blend_backward, _rank, _linear_taps)
_register("upsample_bicubic2d", _blend, _blend_backward, 2, _cubic_taps)
