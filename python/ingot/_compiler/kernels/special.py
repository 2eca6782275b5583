"""Elementwise functions that Triton's math library lacks. The transcendental ones are computed in float64."""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ingot._compiler.kernels.registry import decomposes
from ingot._compiler.kernels.signature import Int, Ptr
from ingot._compiler.kernels.sizes import cdiv, dense, laid_out_like

aten = torch.ops.aten
_BLOCK = 256
# The Bernoulli numbers B2, B4, ... of the Euler-Maclaurin formula, and the terms summed before it takes over.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
_HEAD = 10
_NODES = 128


def _real_type(x: Tensor) -> torch.dtype:
    return x.dtype if x.is_floating_point() else torch.get_default_dtype()


def _elementwise(*ops: Any, in_place: Any = None) -> Callable[[Callable[[Tensor], Tensor]], Any]:
    def register(function: Callable[[Tensor], Tensor]) -> Any:
        def widened(x: Tensor) -> Any:
            return NotImplemented if x.is_complex() else laid_out_like(x, function(x.double()).to(_real_type(x)))

        decomposes(*ops, in_place=in_place)(widened)
        return function

    return register


@_elementwise(aten.angle.default)
def _angle(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@_elementwise(aten.special_spherical_bessel_j0.default)
def _spherical_bessel_j0(x: Tensor) -> Tensor:
    return (x.sin() / x).masked_fill(x == 0, 1).masked_fill(x.isinf(), 0)


@_elementwise(aten.special_ndtri.default)
def _ndtri(p: Tensor) -> Tensor:
    """Newton's method on the log of the tail, from the start that Abramowitz and Stegun give as 26.2.22."""
    tail = torch.minimum(p, 1 - p).log()
    t = (-2 * tail).sqrt()
    z = t - (2.30753 + 0.27061 * t) / (1 + t * (0.99229 + 0.04481 * t))
    for _ in range(3):
        scaled = torch.special.erfcx(z / math.sqrt(2))
        z = z + ((scaled / 2).log() - z * z / 2 - tail) * scaled * math.sqrt(math.pi / 2)
    return z.abs().masked_fill(tail == -math.inf, math.inf) * (p - 0.5).sign()


def _scaled_bessel(x: Tensor, order: int, bessel: Callable[[Tensor], Tensor]) -> Tensor:
    """exp(-|x|) I(|x|), by its asymptotic series where I would overflow."""
    size = x.abs()
    series = torch.ones_like(x)
    for k in range(6, 0, -1):
        series = 1 - series * (4 * order**2 - (2 * k - 1) ** 2) / (8 * k * size)
    return torch.where(size < 500, bessel(size) * (-size).exp(), series * (2 * math.pi * size).rsqrt())


@_elementwise(aten.special_i0e.default)
def _i0e(x: Tensor) -> Tensor:
    return _scaled_bessel(x, 0, torch.i0)


@_elementwise(aten.special_i1e.default)
def _i1e(x: Tensor) -> Tensor:
    return _scaled_bessel(x, 1, torch.special.i1) * x.sign()


def _scaled_bessel_k(x: Tensor, order: int) -> Tensor:
    """exp(x) K(x), as the integral of exp(x - x cosh t) cosh(order t). The trapezoid rule converges geometrically."""
    step = 2 * (20 / x).sqrt().asinh() / _NODES
    t = step[..., None] * torch.arange(_NODES, device=x.device)
    total = ((-2 * x[..., None] * (t / 2).sinh() ** 2).exp() * (order * t).cosh()).sum(-1)
    return ((total - 0.5) * step).masked_fill(x == 0, math.inf).masked_fill(x == math.inf, 0)


_elementwise(aten.special_scaled_modified_bessel_k0.default)(lambda x: _scaled_bessel_k(x, 0))
_elementwise(aten.special_scaled_modified_bessel_k1.default)(lambda x: _scaled_bessel_k(x, 1))
_elementwise(aten.special_modified_bessel_k0.default)(lambda x: _scaled_bessel_k(x, 0) * (-x).exp())
_elementwise(aten.special_modified_bessel_k1.default)(lambda x: _scaled_bessel_k(x, 1) * (-x).exp())


@_elementwise(aten.digamma.default, in_place=aten.digamma_.default)
def _digamma(x: Tensor) -> Tensor:
    z = torch.where(x < 0, 1 - x, x)
    far = z + _HEAD
    series = torch.zeros_like(x)
    for k, number in reversed(list(enumerate(_BERNOULLI, 1))):
        series = (series + number / (2 * k)) / (far * far)
    out = far.log() - 0.5 / far - series
    for k in range(_HEAD):
        out = out - 1 / (z + k if k else z)
    reflected = (out - math.pi / (math.pi * (x - x.round())).tan()).masked_fill(x == x.floor(), math.nan)
    return torch.where(x < 0, reflected, out)


def _hurwitz(s: Tensor | float, q: Tensor) -> Tensor:
    """The sum of (q + k)^-s over k >= 0, for q > 0."""
    # For a higher order the series has no weight, and would overflow.
    least = s.clamp(max=400) if isinstance(s, Tensor) else min(s, 400)
    far = q + _HEAD
    series = torch.zeros_like(q)
    for k, number in reversed(list(enumerate(_BERNOULLI, 1))):
        series = number / math.factorial(2 * k) + series * (least + (2 * k - 1)) * (least + 2 * k) / (far * far)
    out = far ** (1 - s) * (1 / (s - 1) + (0.5 + series * s / far) / far)
    for k in range(_HEAD):
        out = out + (q + k) ** -s
    return out


def _zeta(s: Tensor | float, q: Tensor) -> Tensor:
    """As `_hurwitz`, and for a negative q when s is whole: the negative terms are a difference of two such sums."""
    above = q - q.floor()
    sign = 1 - 2 * (s % 2)
    mirrored = _hurwitz(s, above) + sign * (_hurwitz(s, 1 - above) - _hurwitz(s, 1 - q))
    found = torch.where(q > 0, _hurwitz(s, q), mirrored).masked_fill((q <= 0) & (q == q.floor()), math.inf)
    return found.masked_fill(q == math.inf, math.nan)


def _trigamma(given: Tensor) -> Tensor:
    """Eager rounds the angle, so that its poles are large numbers."""
    x, angle = given.double(), math.pi * given.to(torch.promote_types(_real_type(given), torch.float32))
    above = _hurwitz(2.0, torch.where(x < 0.5, 1 - x, x))
    return torch.where(x < 0.5, (math.pi / angle.double().sin()) ** 2 - above, above)


@decomposes(aten.polygamma.default)
def polygamma(n: int, x: Tensor) -> Tensor:
    if n < 2:
        out = _trigamma(x) if n else _digamma(x.double())
    else:
        out = _zeta(n + 1.0, x.double()) * float((-1) ** (n + 1) * math.factorial(n))
    return laid_out_like(x, out.to(_real_type(x)))


@decomposes(aten.special_zeta.default)
def zeta(x: Tensor, other: Tensor) -> Tensor:
    s, q = torch.broadcast_tensors(x.double(), other.double())
    limit = torch.where(q < 1, math.inf, q.masked_fill(q > 1, math.nan))
    undefined = (s < 1) | ((q < 0) & (q != q.floor()) & (s != s.floor()))
    found = torch.where(s == math.inf, limit, _zeta(s, q))
    return found.masked_fill(undefined, math.nan).masked_fill(s == 1, math.inf).to(_real_type(x + other))


@triton.jit(do_not_specialize=["count"])
def euclid(a: Ptr, b: Ptr, out: Ptr, count: Int, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x, y = tl.abs(tl.load(a + at, at < count, 0).to(tl.int64)), tl.abs(tl.load(b + at, at < count, 0).to(tl.int64))
    while tl.max((y != 0).to(tl.int32), 0) > 0:
        rest = x % tl.where(y == 0, 1, y)
        x, y = tl.where(y == 0, x, y), rest
    tl.store(out + at, x, at < count)


@decomposes(aten.gcd.default, in_place=aten.gcd_.default)
def gcd(a: Tensor, b: Tensor) -> Any:
    dtype = torch.result_type(a, b)
    if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        return NotImplemented
    device = a.device if a.dim() else b.device
    a, b = (dense(t) for t in torch.broadcast_tensors(a.to(device, dtype), b.to(device, dtype)))
    out = a.new_empty(a.shape)
    euclid[(cdiv(out.numel(), _BLOCK),)](a, b, out, out.numel(), BLOCK=_BLOCK)
    return out


@decomposes(aten.lcm.default, in_place=aten.lcm_.default)
def lcm(a: Tensor, b: Tensor) -> Tensor:
    return (a // gcd(a, b).clamp(min=1) * b).abs()
