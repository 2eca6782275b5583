"""The common activations. Their decompositions give the same, but slowly and with exact divisions."""

from __future__ import annotations

import functools
import math

import torch

from ingot._compiler.lower.table import Call, operands, pointwise, rule
from ingot._compiler.lower.tensor import Tensor, apply, where

aten = torch.ops.aten
# A minimax fit to the logarithm of the normal distribution's tail, highest power first. It too falls for ever.
_TAIL = (-1.7351435e-06, 5.9744522e-05, -0.00091687095, 0.0084572789, -0.053861055, -0.45856191, -1.1512099, -1.0)

pointwise(aten.hardshrink, wide_numbers=False)(lambda x, limit=0.5: where(apply("abs", x) <= limit, 0, x))
pointwise(aten.hardshrink_backward, aten.softshrink_backward, wide_numbers=False)(
    lambda gradient, x, limit: where(apply("abs", x) <= limit, 0, gradient)
)


def quick_exp(x: Tensor) -> Tensor:
    """As Triton's `exp` on a GPU. In float32 it is within a relative 1e-5, in a third of the instructions."""
    return apply("exp2", x * math.log2(math.e))


def _sigmoid(call: Call, given: Tensor, *, itself: bool) -> Tensor:
    (x,) = operands(call, [given], call.dtype)
    return apply("quick_div", x if itself else 1, 1 + (quick_exp(-x) if call.dtype.itemsize == 2 else apply("exp", -x)))


rule(aten.sigmoid)(functools.partial(_sigmoid, itself=False))
rule(aten.silu)(functools.partial(_sigmoid, itself=True))


@rule(aten.gelu)
def gelu(call: Call, given: Tensor, *, approximate: str = "none") -> Tensor:
    x = given.widened()
    if approximate == "tanh":
        return 0.5 * x * (1 + apply("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    if given.dtype.itemsize > 2:
        return 0.5 * x * (1 + apply("erf", x * math.sqrt(0.5)))
    # Within 6e-6 of that, relatively, wherever |x| < 5.5, in a third of the instructions.
    size, logarithm = apply("abs", x), call.full(_TAIL[0], x.dtype)
    for coefficient in _TAIL[1:]:
        logarithm = apply("fma", logarithm, size, coefficient)
    tail = apply("exp2", logarithm)
    return x * where(x > 0, 1 - tail, tail)
