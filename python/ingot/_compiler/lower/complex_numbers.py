"""Ops on complex numbers. In memory a complex tensor has one more axis, of size 2; a rule here sees its two parts."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ingot._compiler.lower.reductions import vector_norm
from ingot._compiler.lower.scatter import Scatter
from ingot._compiler.lower.table import TABLE, Call, Rule, key_of, operands
from ingot._compiler.lower.tensor import Tensor, apply, where
from ingot._compiler.overloads import keys_of

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class Complex:
    real: Tensor
    imag: Tensor

    @staticmethod
    def of(pairs: Tensor) -> Complex:
        return Complex(*(pairs.view(pairs.shape[:-1], lambda *point, k=k: [*point, k]) for k in (0, 1)))

    def pairs(self) -> Tensor:
        real, imag = (part.along(0, part.ndim + 1) for part in (self.real, self.imag))
        return where(real.graph.index([2], lambda k: k) < 1, real, imag)

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __mul__(self, other: Complex) -> Complex:
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Complex(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: Complex) -> Complex:
        """By Smith's method, which squares nothing."""
        a, b, c, d = self.real, self.imag, other.real, other.imag
        wide = apply("abs", c) >= apply("abs", d)
        ratio = where(wide, d / c, c / d)
        scale = 1 / where(wide, c + d * ratio, d + c * ratio)
        real, imag = where(wide, a + b * ratio, a * ratio + b), where(wide, b - a * ratio, b * ratio - a)
        zero = c.eq(0) & d.eq(0)
        return Complex(where(zero, a / 0.0, real * scale), where(zero, b / 0.0, imag * scale))


def _part(name: str, x: Any, *, is_value: bool) -> Any:
    """Of an argument. `is_value` tells a real number that stands for a complex one from an index or a setting."""
    if isinstance(x, list):
        return [_part(name, item, is_value=is_value) for item in x]
    if isinstance(x, Complex | complex):
        return getattr(x, name)
    if name == "real" or not is_value:
        return x
    return x.graph.full(x.shape, 0, x.dtype) if isinstance(x, Tensor) else 0


def _lifted(call: Call, x: Any) -> Complex:
    parts = [_part(name, x, is_value=True) for name in ("real", "imag")]
    return Complex(*operands(call, parts, call.dtype))


def _add(call: Call, a: Any, b: Any, alpha: Any = 1, *, negate: bool = False) -> Complex:
    scaled = _lifted(call, b) if alpha == 1 else _lifted(call, b) * _lifted(call, alpha)
    return _lifted(call, a) + (-scaled if negate else scaled)


def _polar(size: Tensor, angle: Tensor) -> Complex:
    return Complex(size * apply("cos", angle), size * apply("sin", angle))


def _exp(call: Call, z: Complex) -> Complex:
    found = _polar(apply("exp", z.real), z.imag)
    # An infinite size times a sine of 0 would be NaN.
    return Complex(found.real, where(z.imag.eq(0), z.imag, found.imag))


def _cast(call: Call, x: Any, *args: Any, **options: Any) -> Complex | Tensor:
    return x.real.ne(0) | x.imag.ne(0) if call.dtype == torch.bool else _lifted(call, x)


def _by_parts(values: Sequence[int], op: Any, call: Call, *args: Any, **kwargs: Any) -> Any:
    """For an op that is linear in the arguments at the places `values`."""

    def run(name: str) -> Any:
        parts = (_part(name, x, is_value=place in values) for place, x in enumerate(args))
        result = TABLE[key_of(op)](call, *parts, **kwargs)
        return result.result() if isinstance(result, Scatter) else result

    return NotImplemented if (real := run("real")) is NotImplemented else Complex(real, run("imag"))


RULES: dict[Any, Rule] = {
    aten.complex: lambda call, real, imag: Complex(*operands(call, (real, imag), call.dtype)),
    aten.polar: lambda call, size, angle: _polar(*operands(call, (size, angle), call.dtype)),
    aten.clone: _cast,
    aten._to_copy: _cast,
    aten.copy: lambda call, x, source, non_blocking=False: _cast(call, source),
    aten.add: _add,
    aten.sub: functools.partial(_add, negate=True),
    aten.rsub: lambda call, a, b, alpha=1: _add(call, b, a, alpha, negate=True),
    aten.mul: lambda call, a, b: _lifted(call, a) * _lifted(call, b),
    aten.div.Tensor: lambda call, a, b: _lifted(call, a) / _lifted(call, b),
    aten.reciprocal: lambda call, z: _lifted(call, 1) / z,
    aten.neg: lambda call, z: -z,
    aten.exp: _exp,
    aten._conj_physical: lambda call, z: Complex(z.real, -z.imag),
    aten.abs: lambda call, z: apply("hypot", z.real, z.imag),
    aten.linalg_vector_norm: lambda call, z, *args, **options: vector_norm(call, apply("hypot", z.real, z.imag), *args),
    aten.angle: lambda call, z: apply("atan2", z.imag, z.real),
    **dict.fromkeys((aten.ones, aten.ones_like, aten.new_ones), lambda call, *args, **options: _lifted(call, 1)),
}
_LINEAR: dict[Any, Sequence[int]] = {
    **dict.fromkeys((aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided), ()),
    **dict.fromkeys((aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero), ()),
    **dict.fromkeys((aten.cat, aten.stack, aten.flip, aten.roll, aten.repeat, aten.tril, aten.triu), (0,)),
    **dict.fromkeys((aten.index, aten.index_select, aten.gather, aten.embedding), (0,)),
    **dict.fromkeys((aten.sum, aten.mean, aten.cumsum, aten.scalar_tensor), (0,)),
    **dict.fromkeys((aten.full, aten.full_like, aten.fill), (1,)),
    **dict.fromkeys((aten.constant_pad_nd, aten.masked_fill, aten.index_put), (0, 2)),
    aten.slice_scatter: (0, 1),
    aten.where.self: (1, 2),
}


def rule_of(op: Any) -> Callable[..., Any] | None:
    """Its `Call` has the dtype and the shape of one part."""
    for key in keys_of(op):
        if key in RULES or key in _LINEAR:
            return RULES.get(key) or functools.partial(_by_parts, _LINEAR[key], op)
    return None
