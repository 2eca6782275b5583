"""Powers, the functions of libdevice, and those on the bits of a float."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ingot._compiler.lower.arithmetic import named, shift
from ingot._compiler.lower.table import Call, operands, pointwise, rule
from ingot._compiler.lower.tensor import SIGNED, Tensor, apply, where

aten, prims = torch.ops.aten, torch.ops.prims
_SAME_NAME = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf", "erfc", "erfinv", "lgamma"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("hypot", "logaddexp"),
)
_BESSEL = {
    "cyl_bessel_i0": (aten.i0, aten.special_modified_bessel_i0),
    "cyl_bessel_i1": (aten.special_i1, aten.special_modified_bessel_i1),
    "j0": (aten.special_bessel_j0,),
    "j1": (aten.special_bessel_j1,),
    "y0": (aten.special_bessel_y0,),
    "y1": (aten.special_bessel_y1,),
}


def _bessel(name: str, x: Tensor) -> Tensor:
    """PyTorch's series have no value at infinity, and its I1 has only one zero."""
    return where(apply("abs", x) < math.inf, apply(name, x + 0.0 if name.endswith("i1") else x), math.nan)


for _name in _SAME_NAME:
    pointwise(*named(_name), wide_numbers=False)(functools.partial(apply, _name))
for _name, _ops in _BESSEL.items():
    pointwise(*_ops)(functools.partial(_bessel, _name))
pointwise(*named("erfcx"), aten.special_erfcx)(functools.partial(apply, "erfcx"))


@rule(aten.round.decimals)
def round_decimals(call: Call, given: Tensor, *, decimals: int) -> Tensor:
    x, scale = given.widened(), 10.0 ** abs(decimals)
    return apply("rint", x / scale) * scale if decimals < 0 else apply("rint", x * scale) / scale


def _by_squaring(x: Tensor, power: int) -> Tensor:
    half = x if power < 4 else _by_squaring(x, power // 2)
    return x if power == 1 else half * half * x if power % 2 else half * half


def _integer_power(x: Tensor, y: Tensor, *, is_two: bool) -> Tensor:
    one = x.graph.full((), 1, x.dtype)
    if is_two:
        return shift("shl", one, y)
    result, square = one, x
    for bit in range(torch.iinfo(y.dtype).max.bit_length()):
        result, square = where((y & 1 << bit).ne(0), result * square, result), square * square
    # Only 1 and -1 have whole inverses, and the bits of a negative exponent give those.
    return where((y < 0) & apply("abs", x).ne(1), 0, result)


@rule(aten.pow, prims.pow)
def power(call: Call, base: Any, exponent: Any) -> Any:
    x, y = operands(call, (base, exponent), call.dtype)
    if not isinstance(exponent, int | float):
        return apply("pow", x, y) if x.is_float else _integer_power(x, y, is_two=isinstance(base, int) and base == 2)
    if exponent == 0:
        return call.full(1)
    if exponent in (1, 2, 3) or (not x.is_float and exponent > 0):
        return _by_squaring(x, int(exponent))
    special: dict[float, Callable[[], Tensor]] = {
        0.5: lambda: apply("sqrt", x),
        -0.5: lambda: apply("rsqrt", x),
        -1: lambda: 1 / x,
        -2: lambda: 1 / (x * x),
    }
    return special[exponent]() if exponent in special else apply("pow", x, y)


@rule(aten.nextafter, prims.nextafter)
def next_after(call: Call, start: Tensor, goal: Tensor) -> Tensor:
    (x, y), signed = operands(call, (start, goal), call.dtype), SIGNED[call.dtype.itemsize]
    bits, goal_bits = (call.full(each).bitcast(signed) for each in (start, goal))
    moved = where((x < y) ^ (x > 0), bits - 1, bits + 1)
    least = goal_bits & torch.iinfo(signed).min | 1
    found = where(x.eq(y), goal_bits, where(x.eq(0), least, moved)).bitcast(call.dtype)
    return where(x.ne(x) | y.ne(y), math.nan, found)


@rule(aten.frexp, prims.frexp)
def frexp(call: Call, given: Tensor) -> tuple[Tensor, Tensor]:
    x = given.widened()
    info, size = torch.finfo(x.dtype), apply("abs", x)
    digits, half = -round(math.log2(info.eps)), -round(math.log2(info.tiny))
    subnormal = size < info.tiny
    bits = where(subnormal, x * 2.0**digits, x).bitcast(SIGNED[x.dtype.itemsize])
    field = 2 * half + 3 << digits
    exponent = ((bits & field) >> digits) - half - subnormal.to(bits.dtype) * digits
    ordinary = (size > 0) & (size < math.inf)
    return where(ordinary, (bits & ~field | half << digits).bitcast(x.dtype), x), where(ordinary, exponent, 0)


@rule(aten.ldexp)
def ldexp(call: Call, given: Tensor, exponent: Tensor) -> Tensor:
    x = call.full(given).widened()
    if exponent.is_float or not given.is_float:
        return x * apply("exp2", exponent.to(x.dtype))
    # In thirds, since the whole power may be out of range where the result is not.
    most = 3 * -round(math.log2(torch.finfo(x.dtype).tiny)) - 6
    whole = exponent.to(torch.int64).maximum(-most).minimum(most)
    for part in (whole / 3, whole / 3, whole - 2 * (whole / 3)):
        x = x * apply("exp2", part.to(x.dtype))
    return x
