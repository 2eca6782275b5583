"""Matmuls."""

from __future__ import annotations

from typing import Any

import torch

from ingot._compiler._ir import Index
from ingot._compiler.lower.table import Call, rule
from ingot._compiler.lower.tensor import Shape, Tensor, working

aten = torch.ops.aten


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
