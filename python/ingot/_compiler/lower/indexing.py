"""Ops that take indices from tensors. Each index is checked as eager checks it, and one that fails selects nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ingot._compiler.kernels.by_value import is_mask
from ingot._compiler.kernels.registry import DECOMPOSITIONS
from ingot._compiler.lower.arithmetic import floor_divide
from ingot._compiler.lower.scatter import Scatter
from ingot._compiler.lower.selection import Selection, by_axes, by_elements, checked, slices_at
from ingot._compiler.lower.table import Call, rule
from ingot._compiler.lower.tensor import Tensor, count_of, where

aten = torch.ops.aten
Written = Tensor | Scatter
_COMBINES = {"sum": "add", "add": "add", "mean": "add", "amax": "max", "amin": "min"}


def _vector(x: Tensor) -> Tensor:
    return x if x.ndim else x.reshape([1])


def _flat(x: Tensor) -> Tensor:
    return x.reshape([count_of(x.shape)])


def _has_mask(x: Any, indices: Sequence[Any], *rest: Any) -> bool:
    return any(map(is_mask, indices))


def _advanced(x: Tensor, indices: Sequence[Tensor | None], trusted: bool) -> Selection:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    # Eager looks at no index where it has nothing to copy.
    trusted = trusted or any(
        0 in given[axis].shape if axis in given else size == 0 for axis, size in enumerate(x.shape)
    )
    return by_axes(x, {a: checked(index, x.shape[a], wraps=True, trusted=trusted) for a, index in given.items()})


def _get(trusted: bool, call: Call, x: Tensor, indices: Sequence[Any]) -> Any:
    return NotImplemented if _has_mask(x, indices) else _advanced(x, indices, trusted).read(x)


def _put(trusted: bool, call: Call, x: Tensor, indices: Sequence[Any], values: Tensor, *options: bool) -> Any:
    combine = "add" if options and options[0] else "copy"
    if not _has_mask(x, indices):
        return _advanced(x, indices, trusted).write(x, values, combine)
    if len(indices) > 1 or count_of(values.shape) != 1:
        return NotImplemented
    new = values.reshape(()).to(x.dtype)
    new = (x.widened() + new.widened()).to(x.dtype) if combine == "add" else new
    return where(indices[0].to(torch.bool).along(0, x.ndim), new, x)


rule(aten.index)(functools.partial(_get, False))
rule(aten._unsafe_index)(functools.partial(_get, True))
rule(aten.index_put, aten._index_put_impl)(functools.partial(_put, False))
rule(aten._unsafe_index_put)(functools.partial(_put, True))
rule(aten.embedding)(lambda call, table, ids, *options: slices_at(table, 0, checked(ids, table.shape[0])).read(table))


def _slices(x: Tensor, dim: int, index: Tensor, *, wraps: bool = False) -> Selection:
    return slices_at(x, x.axis(dim), checked(_vector(index), x.shape[dim], wraps=wraps))


def _places(x: Tensor, index: Tensor) -> Selection:
    """Of `x` in row-major order."""
    return slices_at(_flat(x), 0, checked(index, count_of(x.shape), wraps=True))


rule(aten.take)(lambda call, x, index: _places(x, index).read(_flat(x)))


@rule(aten.put)
def put(call: Call, x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    found = _places(x, _flat(index))
    return found.write(_flat(x), _flat(source), "add" if accumulate else "copy", exact=True).result().reshape(x.shape)


@rule(aten.index_select)
def index_select(call: Call, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _slices(_vector(x), dim, index).read(_vector(x)).reshape(call.shape)


@rule(aten.gather)
def gather_elements(call: Call, x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if 0 in index.shape:
        return call.graph.empty(call.shape, call.dtype)
    return by_elements(_vector(x), dim, _vector(index)).read(_vector(x)).reshape(call.shape)


def _finished(x: Tensor, written: Written) -> Written:
    if x.ndim:
        return written
    return (written.result() if isinstance(written, Scatter) else written).reshape(())


def _combined(x: Tensor, found: Selection, values: Any, how: str, *, include_self: bool = True) -> Written:
    """`how` is "copy", or the name of a reduction."""
    combine, base = _COMBINES.get(how, how), x
    if not include_self and combine == "add":
        base = found.write(x, 0).result()
    elif not include_self:
        # Any of a place's own values will do for its start.
        base = found.write(x, values).result()
    total = found.write(base, values, combine, exact=True)
    if how != "mean":
        return total
    counts = x.graph.full(x.shape, int(include_self), torch.int32)
    divisor = found.write(counts, 1, "add").result().maximum(1).to(x.dtype).widened()
    return total.result().widened() / divisor if x.is_float else floor_divide(total.result().widened(), divisor)


def put_elements(x: Tensor, dim: int, index: Tensor, source: Any, how: str, *, include_self: bool = True) -> Written:
    if 0 in index.shape:
        return x
    found = by_elements(_vector(x), dim, _vector(index))
    if isinstance(source, Tensor):
        for own, needed in zip(_vector(source).shape, found.shape, strict=True):
            x.graph.require(own - needed, "expected an index no larger than the source")
        source = _vector(source).view(found.shape, lambda *point: point)
    return _finished(x, _combined(_vector(x), found, source, how, include_self=include_self))


def _put_slices(x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, *, include_self: bool = True) -> Written:
    found = _slices(_vector(x), dim, index)
    return _finished(x, _combined(_vector(x), found, _vector(source), how, include_self=include_self))


def _reducing(put_by: Callable[..., Written], call: Call, *args: Any, **options: Any) -> Any:
    """Only `scatter` names its reduction by a keyword, or has none."""
    args = args if len(args) == 5 else (*args, options.pop("reduce", "copy"))
    return put_by(*args, **options) if args[-1] in (*_COMBINES, "copy") else NotImplemented


rule(aten.scatter, aten.scatter_reduce)(functools.partial(_reducing, put_elements))
rule(aten.index_reduce)(functools.partial(_reducing, _put_slices))
rule(aten.scatter_add)(lambda call, x, dim, index, source: put_elements(x, dim, index, source, "add"))
rule(aten.index_copy)(lambda call, x, dim, index, source: _put_slices(x, dim, index, source, "copy"))


@rule(aten.index_add)
def index_add(call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Written:
    scaled = source.widened() * call.graph.full((), alpha, source.widened().dtype)
    return _put_slices(x, dim, index, scaled, "add")


@rule(aten.index_fill)
def index_fill(call: Call, x: Tensor, dim: int, index: Tensor, value: Any) -> Written:
    return _finished(x, _slices(_vector(x), dim, index, wraps=True).write(_vector(x), value))


@rule(aten.masked_scatter)
def masked_scatter(call: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    chosen, count = _flat(mask.expand(call.shape)), count_of(source.shape)
    taken = chosen.to(torch.int64).scan("add", 0)
    taken.check(0, count + 1, "the mask selects more elements than the source has")
    values = slices_at(_flat(source), 0, taken - 1).read(_flat(source))
    return where(chosen, values, _flat(x.expand(call.shape))).reshape(call.shape)


@rule(aten.masked_scatter_backward)
def masked_scatter_backward(call: Call, gradient: Tensor, mask: Tensor, sizes: Sequence[Any]) -> Tensor:
    chosen, zeros = _flat(mask.expand(gradient.shape)), _flat(call.full(0))
    places = where(chosen, chosen.to(torch.int64).scan("add", 0) - 1, -1)
    return slices_at(zeros, 0, places).write(zeros, _flat(gradient)).result().reshape(call.shape)


def _one_hot(x: torch.Tensor, num_classes: Any = -1) -> Any:
    """PyTorch's tracing only compares, so a class that is out of range would give a row of zeros."""
    if x.dtype != torch.int64:
        return NotImplemented
    if isinstance(num_classes, int) and num_classes == -1:
        num_classes = x.max().item() + 1
        torch._check(num_classes > 0)
    classes = torch.arange(num_classes, device=x.device)
    return (aten.embedding.default(classes[:, None], x) == classes).long()


DECOMPOSITIONS[aten.one_hot.default] = _one_hot
