"""Matmuls."""

from __future__ import annotations

from typing import Any

import torch

from ingot._compiler._ir import Index
from ingot._compiler.lower.table import Call, rule
from ingot._compiler.lower.tensor import Shape, Tensor, count_of, working

aten = torch.ops.aten
_FLOAT8 = {torch.float8_e4m3fn, torch.float8_e5m2}


def takes_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def multiplied(a: Tensor, b: Tensor, shape: Shape, *, exact: bool) -> Tensor:
    batch, m, n = (Index(1), *shape)[-3:]
    k = a.shape[-1]
    a, b = a.expand([batch, m, k]), b.expand([batch, k, n])
    if a.dtype.is_floating_point and a.dtype.itemsize > 1 and k != 1:
        return a.graph.add("matmul", working(a.dtype), [batch, m, n], a, b, exact=exact).reshape(shape)
    wide = working(a.dtype) if a.is_float else torch.int64
    terms = a.to(wide).reshape([batch, m, k, 1]) * b.to(wide).reshape([batch, 1, k, n])
    return terms.reduce("add", [2]).reshape(shape)


@rule(aten.mm, aten.bmm)
def matmul(call: Call, a: Tensor, b: Tensor, *dtype: Any) -> Tensor:
    return multiplied(a, b, call.shape, exact=not takes_tf32())


@rule(aten.addmm, aten.baddbmm)
def addmm(call: Call, added: Tensor, a: Tensor, b: Tensor, *dtype: Any, beta: Any = 1, alpha: Any = 1) -> Tensor:
    total = matmul(call, a, b)
    total = total * call.full(alpha, total.dtype)
    # With a beta of 0 the tensor is not read, so its NaNs must not spread.
    return total if beta == 0 else total + call.full(added, total.dtype) * call.full(beta, total.dtype)


def _of_bytes(call: Call, a: Tensor, b: Tensor, dtype: torch.dtype, *, exact: bool) -> Tensor:
    (m, n), k = call.shape, a.shape[1]
    call.graph.require_equal(b.shape[0], k, "expected as many rows on the right as columns on the left")
    return call.graph.add("matmul", dtype, [1, m, n], a.expand([1, m, k]), b.expand([1, k, n]), exact=exact).reshape(
        [m, n]
    )


@rule(aten._int_mm)
def int_mm(call: Call, a: Tensor, b: Tensor) -> Any:
    return _of_bytes(call, a, b, torch.int32, exact=True) if a.dtype == b.dtype == torch.int8 else NotImplemented


@rule(aten._scaled_mm)
def scaled_mm(
    call: Call, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None = None,
    scale_result: Tensor | None = None, out_dtype: torch.dtype | None = None, use_fast_accum: bool = False,
) -> Any:  # fmt: skip
    """Scales are for whole tensors, or for rows and columns. As in eager, `scale_result` has no effect."""
    if not ({a.dtype, b.dtype} <= _FLOAT8 and scale_a.dtype == scale_b.dtype == torch.float32):
        return NotImplemented
    total = _of_bytes(call, a, b, torch.float32, exact=not use_fast_accum)
    for axis, scale in enumerate((scale_a, scale_b)):
        if count_of(scale.shape) == 1:
            total = total * call.full(scale.reshape(()), total.dtype)
        elif scale.ndim == 2 and scale.shape[1 - axis] == 1:
            call.graph.require_equal(scale.shape[axis], call.shape[axis], "expected one scale for each row or column")
            total = total * call.full(scale, total.dtype)
        else:
            return NotImplemented
    if bias is not None:
        call.graph.require_equal(count_of(bias.shape), call.shape[1], "expected one bias for each column")
        total = total + call.full(bias.reshape(call.shape[1:]), total.dtype)
    return total
