"""Random numbers. Each element has 64 bits of its own, from its op's key and its place."""

from __future__ import annotations

import math
from typing import Any

import torch

from ingot._compiler.lower.table import Call, rule
from ingot._compiler.lower.tensor import Tensor, apply, flatten, where, working

aten = torch.ops.aten


def _bits(call: Call) -> Tensor:
    return apply("random", call.seed(), call.graph.index(call.shape, lambda *point: flatten(point, call.shape)))


def _fraction(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """In [0, 1), and exact in `dtype`, so that no rounding makes 1 of it."""
    digits = 1 - round(math.log2(torch.finfo(dtype).eps))
    return (bits & (1 << digits) - 1).to(torch.int32 if digits < 32 else torch.int64).to(working(dtype)) * 2.0**-digits


@rule(aten.rand.default, aten.rand_like.default)
def uniform(call: Call, *args: Any, **options: Any) -> Tensor:
    return _fraction(_bits(call), call.dtype)


@rule(aten.randn.default, aten.randn_like.default)
def normal(call: Call, *args: Any, **options: Any) -> Tensor:
    """By the method of Box and Muller."""
    dtype, bits = working(call.dtype), _bits(call)
    radius, angle = _fraction(bits, dtype), _fraction(bits >> 32 if dtype == torch.float32 else _bits(call), dtype)
    return apply("sqrt", -2 * apply("log", 1 - radius)) * apply("cos", 2 * math.pi * angle)


@rule(aten.exponential)
def exponential(call: Call, x: Tensor, rate: Any = 1, *, generator: Any = None) -> Any:
    """Never 0 and never infinite, since models divide by it and take its logarithm."""
    if generator is not None:
        return NotImplemented
    dtype = working(call.dtype)
    fraction = _fraction(_bits(call), dtype).maximum(torch.finfo(dtype).eps / 4)
    return (-apply("log1p", -fraction) / call.full(rate, dtype)).maximum(
        torch.finfo(call.dtype).tiny * torch.finfo(call.dtype).eps
    )


@rule(aten.geometric)
def geometric(call: Call, x: Tensor, p: float, *, generator: Any = None) -> Any:
    if generator is not None or not 0 < p < 1:
        return NotImplemented
    fraction = _fraction(_bits(call), torch.float64 if call.dtype == torch.float64 else torch.float32)
    return apply("floor", apply("log1p", -fraction) / math.log1p(-p)) + 1


def _between(call: Call, low: Any, high: Any) -> Tensor:
    first, span = call.full(low, torch.int64), call.full(high, torch.int64) - call.full(low, torch.int64)
    return apply("rem", _bits(call).bitcast(torch.uint64), span.bitcast(torch.uint64)).bitcast(torch.int64) + first


rule(aten.randint.default)(lambda call, high, sizes, **options: _between(call, 0, high))
rule(aten.randint.low)(lambda call, low, high, sizes, **options: _between(call, low, high))
rule(aten.randint_like.default)(lambda call, x, high, **options: _between(call, 0, high))
rule(aten.randint_like.low_dtype)(lambda call, x, low, high, **options: _between(call, low, high))


def _with_chance(call: Call, chance: Any) -> Tensor:
    return _fraction(_bits(call), torch.float32) < call.full(chance, torch.float32)


@rule(aten.bernoulli)
def bernoulli(call: Call, x: Tensor, p: Any = None, *, generator: Any = None) -> Any:
    if generator is not None:
        return NotImplemented
    if isinstance(chance := x if p is None else p, Tensor):
        ((chance.widened() >= 0) & (chance.widened() <= 1)).check(1, 2, "expected probabilities from 0 to 1")
    return _with_chance(call, chance)


rule(aten.bernoulli_)(lambda call, x, p=0.5, **options: bernoulli(call, x, p, **options))


@rule(aten.native_dropout)
def dropout(call: Call, x: Tensor, p: Any, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x, call.full(True, torch.bool)
    x, chance = x.widened(), 1 - call.graph.full((), p, torch.float64)
    kept = _with_chance(call, chance)
    return x * kept.to(x.dtype) * where(chance > 0, 1 / chance, 0).to(x.dtype), kept
