"""Arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ingot._compiler.lower.scatter import Scatter
from ingot._compiler.lower.table import Call, is_number, operands, pointwise, promoted, rule
from ingot._compiler.lower.tensor import SIGNED, Tensor, apply, broadcast, where, working

aten, prims = torch.ops.aten, torch.ops.prims
_RENAMED = {
    "min": (aten.minimum, prims.minimum),
    "max": (aten.maximum, prims.maximum),
    "and": (aten.bitwise_and, prims.bitwise_and),
    "or": (aten.bitwise_or, prims.bitwise_or),
    "xor": (aten.bitwise_xor, prims.bitwise_xor),
}
_COMPARISONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "eq": Tensor.eq,
    "ne": Tensor.ne,
    "lt": Tensor.__lt__,
    "le": Tensor.__le__,
    "gt": Tensor.__gt__,
    "ge": Tensor.__ge__,
}


def named(name: str) -> list[Any]:
    """ATen's op of that name, and the primitive one that decompositions call."""
    return [getattr(space, name) for space in (aten, prims) if hasattr(space, name)]


def _rounding(name: str, x: Tensor) -> Tensor:
    return apply(name, x) if x.is_float else x


def _compare(comparison: Callable[[Tensor, Tensor], Tensor], call: Call, a: Any, b: Any) -> Tensor:
    return comparison(*operands(call, (a, b), promoted(a, b)))


def _logical(name: str, call: Call, a: Tensor, b: Tensor) -> Tensor:
    return apply(name, *operands(call, (a, b), torch.bool))


@rule(aten.addcmul)
def addcmul(call: Call, x: Tensor, a: Tensor, b: Tensor, value: Any = 1) -> Any:
    """Eager's kernels round this once too."""
    if not (isinstance(value, int) and value == 1 and x.dtype == a.dtype == b.dtype == torch.float32):
        return NotImplemented
    return apply("fma", *operands(call, (a, b, x), torch.float32))


for _name in ("neg", "abs"):
    pointwise(*named(_name), wide_numbers=False)(functools.partial(apply, _name))
for _name, _ops in _RENAMED.items():
    pointwise(*_ops, wide_numbers=False)(functools.partial(apply, _name))
for _name in ("floor", "ceil", "trunc"):
    pointwise(*named(_name))(functools.partial(_rounding, _name))
for _name, _comparison in _COMPARISONS.items():
    rule(*named(_name))(functools.partial(_compare, _comparison))
for _name in ("and", "or", "xor"):
    rule(getattr(aten, f"logical_{_name}"))(functools.partial(_logical, _name))
pointwise(aten.round.default, prims.round)(functools.partial(_rounding, "rint"))
pointwise(aten.reciprocal, prims.reciprocal)(lambda x: 1 / x)
pointwise("prims::fma")(functools.partial(apply, "fma"))
pointwise(aten.frac)(lambda x: x - apply("trunc", x))
rule(aten.logical_not)(lambda call, x: ~x.to(torch.bool))
rule(aten.bitwise_not, prims.bitwise_not)(lambda call, x: ~x)
rule(aten.isnan)(lambda call, x: x.widened().ne(x.widened()))
rule(aten.isinf)(lambda call, x: apply("abs", x.widened()).eq(math.inf) if x.is_float else call.full(False))
rule(prims.isfinite)(lambda call, x: apply("abs", x.widened()) < math.inf if x.is_float else call.full(True))


def _factors(call: Call, a: Any, b: Any) -> list[Tensor]:
    """A number that multiplies or divides is not rounded first. On the CPU, nor is a tensor with no axes."""
    if isinstance(b, Tensor) and b.ndim == 0 and call.graph.like_cpu and call.dtype.is_floating_point:
        return [*operands(call, [a], call.dtype, wide_numbers=True), b.to(working(call.dtype))]
    return operands(call, (a, b), call.dtype, wide_numbers=True)


rule(aten.mul, prims.mul)(lambda call, a, b: apply("mul", *_factors(call, a, b)))


def _scaled(call: Call, a: Any, b: Any, alpha: Any) -> tuple[Tensor, Tensor]:
    # The CPU rounds a number that is added, though not one that multiplies.
    a, b, alpha = operands(call, (a, b, alpha), call.dtype, wide_numbers=not call.graph.like_cpu)
    return a, b * alpha


@rule(aten.add, prims.add)
def add(call: Call, a: Any, b: Any, alpha: Any = 1) -> Tensor:
    return apply("add", *_scaled(call, a, b, alpha))


@rule(aten.sub, prims.sub)
def sub(call: Call, a: Any, b: Any, alpha: Any = 1) -> Tensor:
    return apply("sub", *_scaled(call, a, b, alpha))


rule(aten.rsub)(lambda call, a, b, alpha=1: sub(call, b, a, alpha))


def signbit(x: Tensor) -> Tensor:
    x = x.widened()
    return (x.bitcast(SIGNED[x.dtype.itemsize]) if x.is_float else x) < 0


def copysign(x: Tensor, sign: Tensor) -> Tensor:
    size = apply("abs", x)
    return where(signbit(sign), -size, size)


rule(aten.signbit, prims.signbit)(lambda call, x: signbit(x))
pointwise(aten.copysign, wide_numbers=False)(copysign)
pointwise(aten.sign, aten.sgn, prims.sign)(lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype))


def _divisor(a: Tensor, b: Tensor) -> Tensor:
    if b.is_float:
        return b
    # A GPU gives some number instead, which a model may go on to mask.
    if b.graph.like_cpu:
        b.eq(0).expand(broadcast(a.shape, b.shape)).check(0, 1, "an integer is divided by zero")
    return where(b.eq(0), 1, b)


def _falls_short(rest: Tensor, divisor: Tensor) -> Tensor:
    """Where truncating differs from flooring."""
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    b = _divisor(a, b)
    rest = apply("rem", a, b)
    if not a.is_float:
        return a / b - _falls_short(rest, b).to(a.dtype)
    # The quotient of the multiple below, which is a whole number but for rounding. `floor(a / b)` may be one too many.
    near = (a - rest) / b
    near = where(_falls_short(rest, b), near - 1, near)
    whole = apply("floor", near)
    whole = where(near - whole > 0.5, whole + 1, whole)
    return where(b.eq(0), a / b, where(near.eq(0), copysign(near, a / b), whole))


@rule(aten.div, aten.true_divide, prims.div)
def divide(call: Call, dividend: Any, divisor: Any, *, rounding_mode: str | None = None) -> Tensor:
    a, b = _factors(call, dividend, divisor)
    if rounding_mode == "floor":
        return floor_divide(a, b)
    # A GPU multiplies by the inverse of a number.
    exact = a * (1 / b) if a.is_float and is_number(divisor) and not call.graph.like_cpu else a / _divisor(a, b)
    return _rounding("trunc", exact.to(call.dtype).widened()) if rounding_mode else exact


rule(aten.floor_divide)(functools.partial(divide, rounding_mode="floor"))
pointwise(aten.fmod, prims.fmod, wide_numbers=False)(lambda a, b: apply("rem", a, _divisor(a, b)))


@pointwise(aten.remainder, prims.remainder, wide_numbers=False)
def remainder(a: Tensor, b: Tensor) -> Tensor:
    rest = apply("rem", a, _divisor(a, b))
    return where(_falls_short(rest, b), rest + b, rest)


def shift(name: str, x: Tensor, by: Tensor) -> Tensor:
    last = 8 * x.dtype.itemsize - 1
    within = (by >= 0) & (by <= last)
    if name == "shr" and x.dtype.is_signed:
        return apply(name, x, where(within, by, last))
    return where(within, apply(name, x, by & last), 0)


pointwise(aten.bitwise_left_shift, aten.__lshift__, prims.shift_left)(functools.partial(shift, "shl"))
pointwise(aten.bitwise_right_shift, aten.__rshift__, prims.shift_right_arithmetic)(functools.partial(shift, "shr"))


@rule(aten.clamp, aten.clamp_min)
def clamp(call: Call, given: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x, low, high = operands(call, (given, min, max), call.dtype)
    # The CPU keeps the sign of a zero that equals a bound.
    keeps = call.graph.like_cpu and x.is_float
    if low is not None:
        x = where(x < low, low, x) if keeps and min == 0 else x.maximum(low)
    if high is not None:
        x = where(x > high, high, x) if keeps and max == 0 else x.minimum(high)
    return x


rule(aten.clamp_max)(lambda call, x, most: clamp(call, x, None, most))
rule(aten.hardtanh)(lambda call, x, least=-1, most=1: clamp(call, x, least, most))
rule(aten.relu)(lambda call, x: clamp(call, x, 0))
pointwise(aten.fmin, prims.fmin)(lambda a, b: where(b.ne(b) | (a < b), a, b))
pointwise(aten.fmax, prims.fmax)(lambda a, b: where(b.ne(b) | (a > b), a, b))


@rule(aten.where.self, prims.where)
def select(call: Call, condition: Tensor, a: Any, b: Any) -> Tensor:
    return where(call.full(condition, torch.bool), call.full(a), call.full(b))


@rule(aten.masked_fill)
def masked_fill(call: Call, x: Tensor, mask: Tensor, value: Any) -> Tensor | Scatter:
    if not any(stride == 0 and size != 1 for size, stride in zip(call.shape, call.strides)):
        return select(call, mask, value, x)
    # In an expanded tensor, an element that stays must not overwrite one that is filled.
    return Scatter(x, call.full(value), lambda *point: point[:-1], [((~mask).to(torch.int64), 1)])


@rule(aten._assert_async, aten._functional_assert_async)
def assert_async(call: Call, condition: Tensor, message: str = "the condition is false", token: Any = None) -> Any:
    condition.to(torch.bool).check(1, 2, message)
    return token
