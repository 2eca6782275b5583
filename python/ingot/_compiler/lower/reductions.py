"""Reductions and scans. One that gives an index is two plain ones: the extreme, and the first place that has it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ingot._compiler.lower.table import Call, rule
from ingot._compiler.lower.tensor import Tensor, apply, count_of, flatten, where, working

aten, prims = torch.ops.aten, torch.ops.prims
Dims = int | Sequence[int] | None


def axes_of(x: Tensor, dims: Dims) -> list[int]:
    """No axes means all of them, as it does to most of PyTorch."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return sorted({x.axis(dim) for dim in listed}) if x.ndim else []


def _wide(x: Tensor) -> Tensor:
    return x.widened() if x.is_float or x.dtype.itemsize >= 4 else x.to(torch.int32)


def _require_elements(x: Tensor, dim: Dims) -> None:
    for axis in axes_of(x, dim):
        x.graph.require(x.shape[axis] - 1, "expected no empty axis to reduce")


def _combine(op: str, call: Call, x: Tensor, dim: Dims = None, keepdim: bool = False, **options: Any) -> Tensor:
    if op in ("min", "max"):
        _require_elements(x, dim)
    return _wide(x.to(call.dtype)).reduce(op, axes_of(x, dim), keep=keepdim)


def _any_or_all(op: str, call: Call, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    axes = [] if dim in ([], ()) else axes_of(x, dim)
    return _wide(x.to(torch.bool)).reduce(op, axes, keep=keepdim) > 0


def _scan(op: str, call: Call, x: Tensor, dim: int, **options: Any) -> Tensor:
    return _wide(x.to(call.dtype)).scan(op, x.axis(dim))


def _extreme(op: str, x: Tensor, dim: Dims, keep: bool) -> tuple[Tensor, Tensor]:
    _require_elements(x, dim)
    x, axes = _wide(x), axes_of(x, dim)
    best, sizes = x.reduce(op, axes, keep=True), [x.shape[axis] for axis in axes]
    places = x.graph.index(x.shape, lambda *point: flatten([point[axis] for axis in axes], sizes))
    found = x.eq(best) | x.ne(x) if x.is_float else x.eq(best)
    first = where(found, places, count_of(sizes)).reduce("min", axes, keep=keep)
    return best.reshape(first.shape), first


def _running_extreme(op: str, call: Call, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Here the last of equal elements wins."""
    x, axis = _wide(x), x.axis(dim)
    best, places = x.scan(op, axis), x.graph.index(x.shape, lambda *point: point[axis] if point else 0)
    return best, where(x.eq(best) | x.ne(x), places, 0).scan("max", axis)


@rule("fbgemm::asynchronous_complete_cumsum")
def offsets(call: Call, lengths: Tensor) -> Tensor:
    return _scan("add", call, lengths, -1).padded(call.shape, lambda *point: [*point[:-1], point[-1] - 1], 0)


rule(aten.cummax)(functools.partial(_running_extreme, "max"))
rule(aten.cummin)(functools.partial(_running_extreme, "min"))
rule(aten.sum, prims.sum)(functools.partial(_combine, "add"))
rule(aten.prod, prims.prod)(functools.partial(_combine, "mul"))
rule(aten.amax, aten.max.default, prims.amax)(functools.partial(_combine, "max"))
rule(aten.amin, aten.min.default, prims.amin)(functools.partial(_combine, "min"))
rule(aten.any)(functools.partial(_any_or_all, "max"))
rule(aten.all)(functools.partial(_any_or_all, "min"))
rule(aten.cumsum)(functools.partial(_scan, "add"))
rule(aten.cumprod)(functools.partial(_scan, "mul"))
rule(aten.logcumsumexp, aten._logcumsumexp)(functools.partial(_scan, "logaddexp"))
rule(aten.max.dim)(lambda call, x, dim, keepdim=False: _extreme("max", x, dim, keepdim))
rule(aten.min.dim)(lambda call, x, dim, keepdim=False: _extreme("min", x, dim, keepdim))
rule(aten.argmax)(lambda call, x, dim=None, keepdim=False: _extreme("max", x, dim, keepdim)[1])
rule(aten.argmin)(lambda call, x, dim=None, keepdim=False: _extreme("min", x, dim, keepdim)[1])


def mean_of(x: Tensor, axes: Sequence[int], *, keep: bool = True) -> Tensor:
    return x.reduce("add", axes, keep=keep) / count_of([x.shape[axis] for axis in axes])


@rule(aten.mean)
def mean(call: Call, x: Tensor, dim: Dims = None, keepdim: bool = False, **options: Any) -> Tensor:
    return mean_of(x.to(working(call.dtype)), axes_of(x, dim), keep=keepdim)


@rule(aten.var_mean.correction)
def var_mean(
    call: Call, x: Tensor, dim: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    x, axes = x.widened(), axes_of(x, dim)
    middle = mean_of(x, axes)
    squares = ((x - middle) * (x - middle)).reduce("add", axes, keep=keepdim)
    count = call.graph.full((), count_of([x.shape[axis] for axis in axes]), x.dtype)
    freedom = (count - call.graph.full((), 1 if correction is None else correction, x.dtype)).maximum(0)
    return squares / freedom, middle.reshape(squares.shape)


rule(aten.var.correction)(lambda call, *args, **kwargs: var_mean(call, *args, **kwargs)[0])
rule(aten.std.correction)(lambda call, *args, **kwargs: apply("sqrt", var_mean(call, *args, **kwargs)[0]))
rule(prims.var)(lambda call, x, dims, correction=1, **options: var_mean(call, x, dims, correction=correction)[0])


@rule(aten.linalg_vector_norm)
def vector_norm(
    call: Call, x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, **options: Any
) -> Tensor:
    x, axes = x.to(working(call.dtype)), axes_of(x, dim)
    if abs(ord) == math.inf:
        return _combine("max" if ord > 0 else "min", call, apply("abs", x), dim, keepdim)
    if ord == 2:
        return apply("sqrt", (x * x).reduce("add", axes, keep=keepdim))
    if ord in (0, 1):
        return (apply("abs", x) if ord else x.ne(0).to(x.dtype)).reduce("add", axes, keep=keepdim)
    return apply("pow", apply("pow", apply("abs", x), ord).reduce("add", axes, keep=keepdim), 1 / ord)


@rule(aten.logsumexp)
def logsumexp(call: Call, x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    x, axes = x.to(working(call.dtype)), axes_of(x, dim)
    largest = x.reduce("max", axes, keep=True)
    shift = where(apply("abs", largest).eq(math.inf), 0, largest)
    return (apply("log", apply("exp", x - shift).reduce("add", axes, keep=True)) + shift).reshape(call.shape)
