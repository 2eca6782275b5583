"""The activations and their derivatives, on tiles of fp32. A gated one multiplies its curve by a second operand."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from ingot._compiler.kernels.signature import Tile

_GELU = tl.constexpr(2 * math.sqrt(2 / math.pi))
_CUBIC = tl.constexpr(0.044715 * 2 * math.sqrt(2 / math.pi))
_LOG2_E = tl.constexpr(math.log2(math.e))


class Activation(NamedTuple):
    """`alpha` is the slope inside a swish. A positive `limit` clamps both operands, and adds 1 to the second."""

    curve: str
    gated: bool = False
    alpha: float = 1.0
    limit: float = 0.0


IDENTITY = Activation("identity")


@triton.jit
def _sigmoid(x: Tile) -> Tile:
    """A root and its square take two instructions. A division takes enough to bound these kernels by arithmetic."""
    root = tl.rsqrt(1 + tl.exp2(x * -_LOG2_E))
    return root * root


@triton.jit
def _curve(x: Tile, CURVE: tl.constexpr, ALPHA: tl.constexpr) -> tuple[Tile, Tile]:
    """The value and the slope. The compiler drops whichever goes unused."""
    if CURVE == "gelu":
        # The tanh approximation, since 1 + tanh(u) = 2 sigmoid(2u).
        gate = _sigmoid(x * (_GELU + _CUBIC * (x * x)))
        value, slope = x * gate, gate + x * gate * (1 - gate) * (_GELU + 3 * _CUBIC * (x * x))
    elif CURVE == "exact_gelu":
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value, slope = x * gate, gate + x * tl.exp(-0.5 * x * x) * 0.3989422804014327
    elif CURVE == "swish":
        gate = _sigmoid(ALPHA * x)
        value, slope = x * gate, gate + ALPHA * x * gate * (1 - gate)
    elif CURVE == "sigmoid":
        value = _sigmoid(x)
        slope = value * (1 - value)
    elif CURVE == "relu":
        value, slope = tl.where(x <= 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    elif CURVE == "squared_relu":
        value, slope = tl.where(x <= 0, 0.0, x * x), tl.where(x <= 0, 0.0, 2 * x)
    else:
        tl.static_assert(CURVE == "identity")
        value, slope = x, tl.full(x.shape, 1.0, tl.float32)
    return value, slope


@triton.jit
def apply(
    a: Tile, b: Tile, CURVE: tl.constexpr, GATED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tuple[Tile, Tile, Tile]:
    """The activation, and its derivatives by `a` and, if gated, by `b`."""
    if LIMIT > 0:
        value, slope = _curve(tl.where(a > LIMIT, LIMIT, a), CURVE, ALPHA)
        factor = tl.clamp(b, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL) + 1
        by_a, by_b = tl.where(a > LIMIT, 0.0, slope * factor), tl.where(tl.abs(b) > LIMIT, 0.0, value)
        value *= factor
    else:
        value, by_a = _curve(a, CURVE, ALPHA)
        by_b = value
        if GATED:
            value, by_a = value * b, by_a * b
    return value, by_a, by_b
