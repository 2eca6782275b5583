"""Random numbers. Each element has 64 bits of its own, from its op's key and its place."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from ingot._compiler.lower.table import Call, Key, Rule, rule
from ingot._compiler.lower.tensor import Tensor, apply, flatten, where, working

aten = torch.ops.aten


def _draws(*ops: Key) -> Callable[[Rule], Rule]:
    """A package has a generator of its own, so it cannot follow one that the model names."""

    def register(function: Rule) -> Rule:
        def run(call: Call, *args: Any, generator: Any = None, **options: Any) -> Any:
            return function(call, *args, **options) if generator is None else NotImplemented

        rule(*ops)(run)
        return function

    return register


def _bits(call: Call) -> Tensor:
    return apply("random", call.seed(), call.graph.index(call.shape, lambda *point: flatten(point, call.shape)))


def _fraction(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """In [0, 1), and exact in `dtype`, so that no rounding makes 1 of it."""
    digits = 1 - round(math.log2(torch.finfo(dtype).eps))
    return (bits & (1 << digits) - 1).to(torch.int32 if digits < 32 else torch.int64).to(working(dtype)) * 2.0**-digits


@_draws(aten.rand, aten.rand_like)
def uniform(call: Call, *args: Any, **options: Any) -> Tensor:
    return _fraction(_bits(call), call.dtype)


@_draws(aten.randn, aten.randn_like)
def normal(call: Call, *args: Any, **options: Any) -> Tensor:
    """By the method of Box and Muller."""
    dtype, bits = working(call.dtype), _bits(call)
    radius, angle = _fraction(bits, dtype), _fraction(bits >> 32 if dtype == torch.float32 else _bits(call), dtype)
    return apply("sqrt", -2 * apply("log", 1 - radius)) * apply("cos", 2 * math.pi * angle)


@_draws(aten.exponential)
def exponential(call: Call, x: Tensor, rate: float = 1) -> Tensor:
    """Never 0 and never infinite, since models divide by it and take its logarithm."""
    dtype, info = working(call.dtype), torch.finfo(call.dtype)
    fraction = _fraction(_bits(call), dtype).maximum(torch.finfo(dtype).eps / 4)
    return (-apply("log1p", -fraction) / rate).maximum(info.tiny * info.eps)


@_draws(aten.geometric)
def geometric(call: Call, x: Tensor, p: float) -> Tensor:
    fraction = _fraction(_bits(call), torch.float64 if call.dtype == torch.float64 else torch.float32)
    return apply("floor", apply("log1p", -fraction) / math.log1p(-p)) + 1


@_draws(aten.randint, aten.randint_like)
def between(call: Call, *args: Any, **options: Any) -> Tensor:
    """Its bounds stand before the sizes, or after the tensor whose shape it takes."""
    low, high = (0, *(args[:-1] if isinstance(args[-1], list) else args[1:]))[-2:]
    first, span = call.full(low, torch.int64), call.full(high, torch.int64) - call.full(low, torch.int64)
    (span > 0).check(1, 2, "expected a low bound below the high one")
    return apply("rem", _bits(call).bitcast(torch.uint64), span.bitcast(torch.uint64)).bitcast(torch.int64) + first


def _with_chance(call: Call, chance: Any) -> Tensor:
    return _fraction(_bits(call), torch.float32) < call.full(chance, torch.float32)


@_draws(aten.bernoulli)
def bernoulli(call: Call, x: Tensor, p: Any = None) -> Tensor:
    if isinstance(chance := x if p is None else p, Tensor):
        ((chance.widened() >= 0) & (chance.widened() <= 1)).check(1, 2, "expected probabilities from 0 to 1")
    return _with_chance(call, chance)


_draws(aten.bernoulli_)(lambda call, x, p=0.5: bernoulli(call, x, p))


@rule(aten.rrelu_with_noise_functional)
def leaky_at_random(
    call: Call, given: Tensor, noise: Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False,
    generator: Any = None,
) -> Any:  # fmt: skip
    x = given.widened()
    if not training:
        return where(x > 0, x, x * ((low + high) / 2)), noise
    slope = where(x > 0, 1, low + (high - low) * _fraction(_bits(call), x.dtype))
    return (x * slope, slope) if generator is None else NotImplemented


@rule(aten.native_dropout)
def dropout(call: Call, x: Tensor, p: Any, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x, call.full(True, torch.bool)
    x, chance = x.widened(), 1 - call.graph.full((), p, torch.float64)
    kept = _with_chance(call, chance)
    return x * kept.to(x.dtype) * where(chance > 0, 1 / chance, 0).to(x.dtype), kept
