"""The orthogonal polynomials of `torch.special`, by their three-term recurrences in float64."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ingot._compiler.kernels.registry import decomposes
from ingot._compiler.kernels.signature import Int, Ptr
from ingot._compiler.kernels.sizes import cdiv, dense

_BLOCK = 256
_CHEBYSHEV = [f"{shift}chebyshev_polynomial_{kind}" for shift in ("", "shifted_") for kind in "tuvw"]
_OTHERS = ["hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l", "legendre_polynomial_p"]


@triton.jit(do_not_specialize=["count"])
def evaluate_polynomial(
    points: Ptr, degrees: Ptr, out: Ptr, count: Int, KIND: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """KIND is the polynomial's letter, as it ends the op's name."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x, degree = tl.load(points + at, at < count, 0.0), tl.load(degrees + at, at < count, 0)
    value = tl.where(degree < 0, 0.0, 1.0).to(tl.float64)
    # Chebyshev's four kinds differ only in the polynomial of degree -1.
    before = x if KIND == "t" else tl.full([BLOCK], 1 if KIND == "v" else -1 if KIND == "w" else 0, tl.float64)
    for k in range(tl.max(degree, 0)):
        if KIND == "h":
            after = 2 * x * value - 2 * k * before
        elif KIND == "he":
            after = x * value - k * before
        elif KIND == "l":
            after = ((2 * k + 1 - x) * value - k * before) / (k + 1)
        elif KIND == "p":
            after = ((2 * k + 1) * x * value - k * before) / (k + 1)
        else:
            after = 2 * x * value - before
        before, value = value, tl.where(k < degree, after, value)
    tl.store(out + at, value, at < count)


def _polynomial(name: str, x: Any, n: Any) -> Tensor:
    dtype = torch.result_type(x, n)
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    like = x if isinstance(x, Tensor) else n
    x, n = (v.to(dtype) if isinstance(v, Tensor) else like.new_full((), v, dtype=dtype) for v in (x, n))
    x, n = torch.broadcast_tensors(2 * x.double() - 1 if name.startswith("shifted") else x.double(), n.long())
    out = x.new_empty(x.shape, dtype=dtype)
    evaluate_polynomial[(cdiv(out.numel(), _BLOCK),)](
        dense(x), dense(n), out, out.numel(), KIND=name.rpartition("_")[2], BLOCK=_BLOCK
    )
    return out


for _name in _CHEBYSHEV + _OTHERS:
    _op = getattr(torch.ops.aten, f"special_{_name}")
    decomposes(_op.default, _op.x_scalar, _op.n_scalar)(functools.partial(_polynomial, _name))
