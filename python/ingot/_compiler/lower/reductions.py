"""Reductions and scans. One that gives an index is two plain ones: the extreme, and the first place that has it."""

from __future__ import annotations

import functools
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


def _combine(op: str, call: Call, x: Tensor, dim: Dims = None, keepdim: bool = False, **options: Any) -> Tensor:
    return _wide(x.to(call.dtype)).reduce(op, axes_of(x, dim), keep=keepdim)


def _any_or_all(op: str, call: Call, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    axes = [] if dim in ([], ()) else axes_of(x, dim)
    return _wide(x.to(torch.bool)).reduce(op, axes, keep=keepdim) > 0


def _scan(op: str, call: Call, x: Tensor, dim: int, **options: Any) -> Tensor:
    return _wide(x.to(call.dtype)).scan(op, x.axis(dim))


def _extreme(op: str, x: Tensor, dim: Dims, keep: bool) -> tuple[Tensor, Tensor]:
    x, axes = _wide(x), axes_of(x, dim)
    best, sizes = x.reduce(op, axes, keep=True), [x.shape[axis] for axis in axes]
    places = x.graph.index(x.shape, lambda *point: flatten([point[axis] for axis in axes], sizes))
    found = x.eq(best) | x.ne(x) if x.is_float else x.eq(best)
    first = where(found, places, count_of(sizes)).reduce("min", axes, keep=keep)
    return best.reshape(first.shape), first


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
