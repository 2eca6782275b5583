"""Fourier transforms, as matmuls that never use TF32: one for a short axis, and shorter transforms for a long one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from ingot._compiler import _ir
from ingot._compiler._ir import Index
from ingot._compiler.lower.complex_numbers import RULES, Complex
from ingot._compiler.lower.matmul import multiplied
from ingot._compiler.lower.table import Call
from ingot._compiler.lower.tensor import Graph, Number, Tensor, apply, count_of, where

aten = torch.ops.aten
# The longest transform that is one matmul, and the least factor that is worth splitting off a longer one.
_SHORT, _LEAST_FACTOR = 512, 8
Signal = Complex | Tensor


def _each(z: Signal, function: Callable[[Tensor], Tensor]) -> Signal:
    return Complex(function(z.real), function(z.imag)) if isinstance(z, Complex) else function(z)


def _moved(z: Complex, function: Callable[[Tensor], Tensor]) -> Complex:
    return Complex(function(z.real), function(z.imag))


def _like(z: Signal) -> Tensor:
    return z.real if isinstance(z, Complex) else z


def _roots(like: Tensor, shape: Sequence[Number], power: Callable[..., Index], order: Index, sign: int) -> Complex:
    """Powers of a root of unity. Each is reduced as an integer first, so a large one loses no digits."""
    graph, order = like.graph, _ir.maximum(order, 1)
    share = graph.index(shape, lambda *point: power(*point) % order).to(torch.float64) / order
    angle = share * (sign * 2 * math.pi)
    return Complex(apply("cos", angle).to(like.dtype), apply("sin", angle).to(like.dtype))


def _direct(z: Signal, sign: int, count: Index) -> Complex:
    n = _like(z).shape[1]
    w = _roots(_like(z), [n, count], lambda j, k: j * k, n, sign)

    def times(x: Tensor) -> Complex:
        return _moved(w, lambda part: multiplied(x, part, (x.shape[0], count), exact=True))

    if not isinstance(z, Complex):
        return times(z)
    real, imag = times(z.real), times(z.imag)
    return Complex(real.real - imag.imag, real.imag + imag.real)


def _split(z: Signal, sign: int, a: Index, b: Index) -> Complex:
    """Cooley and Tukey's, for rows of `a * b` elements."""
    rows = _like(z).shape[0]

    def by_columns(x: Tensor, height: Index, width: Index) -> Tensor:
        return x.reshape([rows, height, width]).permute([0, 2, 1]).reshape([rows * width, height])

    def part(y: Signal, n: Index) -> Complex:
        return _direct(y, sign, n) if n.constant is None else _transform(y, sign, n)

    first = _moved(part(_each(z, lambda x: by_columns(x, a, b)), a), lambda x: x.reshape([rows, b, a]))
    turned = first * _roots(first.real, [b, a], lambda j, k: j * k, a * b, sign)
    second = part(_moved(turned, lambda x: by_columns(x, b, a)), b)
    return _moved(second, lambda x: by_columns(x, a, b).reshape([rows, a * b]))


def _greatest(graph: Graph, n: Index) -> int | None:
    return graph.sizes.env.bounds(graph.sizes.expr(n))[1] if n.constant is None else n.constant


def _by_convolution(z: Signal, sign: int) -> Complex:
    """Bluestein's, for any length: a convolution with a chirp, over a padded length that has factors."""
    like = _like(z)
    (rows, n), most = like.shape, _greatest(like.graph, like.shape[1]) or 2**16
    a = Index(min(1 << (2 * most).bit_length() // 2, _SHORT))
    b = _ir.maximum((2 * n + a - 2) // a, 1)
    b = b if b.constant is None else Index(1 << (b.constant - 1).bit_length())
    chirp = _roots(like, [n], lambda j: j * j, 2 * n, sign)
    weighted = z * chirp if isinstance(z, Complex) else _moved(chirp, lambda part: like * part)
    padded = _moved(weighted, lambda x: x.padded([rows, a * b], lambda row, j: [row, j], 0))

    def square(row: Index, j: Index) -> Index:
        return _ir.minimum(j, a * b - j) * _ir.minimum(j, a * b - j)

    spectrum = _split(padded, sign, a, b) * _split(_roots(like, [1, a * b], square, 2 * n, -sign), sign, a, b)
    return _moved(_split(spectrum, -sign, a, b), lambda x: x.view([rows, n], lambda *point: point) / (a * b)) * chirp


def _transform(z: Signal, sign: int, count: Index) -> Complex:
    """The first `count` terms for each row of a matrix."""
    like = _like(z)
    rows, n = like.shape
    if (most := _greatest(like.graph, n)) is not None and most <= _SHORT:
        return _direct(z, sign, count)
    length = n.constant or 1
    factor = max(a for a in range(1, math.isqrt(length) + 1) if length % a == 0)
    whole = _split(z, sign, Index(factor), n // factor) if factor >= _LEAST_FACTOR else _by_convolution(z, sign)
    return _moved(whole, lambda x: x.view([rows, count], lambda *point: point))


def _along(z: Signal, axis: int, sign: int, count: Index, scaling: int) -> Complex:
    """`scaling` is PyTorch's: 1 divides by the root of the length, and 2 by the length."""
    like = _like(z)
    order = [*(other for other in range(like.ndim) if other != axis), axis]
    *outer, n = (like.shape[other] for other in order)
    found = _transform(_each(z, lambda x: x.permute(order).reshape([count_of(outer), n])), sign, count)
    if scaling:
        length = like.graph.full((), n, like.dtype)
        found = _moved(found, lambda x: x / (length if scaling == 2 else apply("sqrt", length)))
    return _moved(found, lambda x: x.reshape([*outer, count]).permute([order.index(a) for a in range(like.ndim)]))


def _forward(call: Call, z: Signal, axes: Sequence[int], scaling: int, sign: int = -1) -> Signal:
    """Tracing has left at most one axis."""
    return _along(z, _like(z).axis(*axes), sign, call.shape[axes[0]], scaling) if axes else z


def _to_real(call: Call, z: Complex, axes: Sequence[int], scaling: int, n: Number) -> Tensor:
    axis = z.real.axis(*axes)

    def mirrored(*point: Index) -> list[Index]:
        return [_ir.minimum(k, n - k) if a == axis else k for a, k in enumerate(point)]

    whole = _moved(z, lambda x: x.view(call.shape, mirrored))
    side = call.graph.index(call.shape, lambda *point: point[axis] * (n - 2 * point[axis]))
    # The terms that are their own mirror images count as real.
    imag = where(side.eq(0), 0, where(side > 0, whole.imag, -whole.imag))
    return _along(Complex(whole.real, imag), axis, 1, call.shape[axis], scaling).real


RULES[aten._fft_r2c] = lambda call, x, axes, scaling, onesided: _forward(call, x.widened(), axes, scaling)
RULES[aten._fft_c2c] = lambda call, z, axes, scaling, forward: _forward(call, z, axes, scaling, -1 if forward else 1)
RULES[aten._fft_c2r] = _to_real
