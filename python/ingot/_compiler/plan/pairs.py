"""Inductor has no complex numbers, so a complex64 tensor reaches it as float32 with a last axis of 2."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ingot._compiler.capture.recorder import DEVICE
from ingot._compiler.capture.tape import Layout, Op, Tape, Value
from ingot._torch import pytree

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class Pairs:
    """An argument that stands for a complex tensor."""

    memory: Tensor

    def axis(self, dim: int) -> int:
        return dim % max(self.memory.ndim - 1, 1)


def as_real(layout: Layout) -> Layout:
    if not layout.dtype.is_complex:
        return layout
    strides = (*(2 * stride for stride in layout.strides), 1)
    return Layout(layout.dtype.to_real(), (*layout.sizes, 2), strides, 2 * layout.offset)


def _parts(x: Any) -> tuple[Any, Any]:
    if isinstance(x, Pairs):
        return x.memory[..., 0], x.memory[..., 1]
    return (x.real, x.imag) if isinstance(x, complex) else (x, 0)


def _multiply(x: Any, y: Any) -> tuple[Any, Any]:
    (a, b), (c, d) = _parts(x), _parts(y)
    return a * c - b * d, a * d + b * c


def _add(x: Any, y: Any, alpha: Any = 1) -> tuple[Any, Any]:
    (a, b), (c, d) = _parts(x), _parts(y) if alpha == 1 else _multiply(y, alpha)
    return a + c, b + d


def _copy(x: Any, **options: Any) -> tuple[Any, Any]:
    return _parts(x)


# Each takes the result's sizes as real numbers, and then the op's arguments.
_VIEWS: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys(
        (aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims),
        lambda sizes, x, *_: x.memory.view(sizes),
    ),
    **dict.fromkeys(
        (aten.view_as_real.default, aten.expand.default, aten.alias.default, aten.detach.default),
        lambda sizes, x, *_, **__: x.memory.expand(sizes),
    ),
    aten.view_as_complex.default: lambda sizes, x: x.expand(sizes),
    aten.permute.default: lambda sizes, x, dims: x.memory.permute(*map(x.axis, dims), -1),
    aten.transpose.int: lambda sizes, x, a, b: x.memory.transpose(x.axis(a), x.axis(b)),
    aten.transpose_.default: lambda sizes, x, a, b: x.memory.transpose_(x.axis(a), x.axis(b)),
    aten.squeeze_.dim: lambda sizes, x, dim: x.memory.squeeze_(x.axis(dim)),
    aten.select.int: lambda sizes, x, dim, index: x.memory.select(x.axis(dim), index),
    aten.slice.Tensor: lambda sizes, x, dim=0, *bounds: aten.slice.Tensor(x.memory, x.axis(dim), *bounds),
}
# Each gives the real and the imaginary part of the result, of which a real result keeps the first.
_PARTS: dict[Any, Callable[..., tuple[Any, Any]]] = {
    aten.complex.default: lambda real, imaginary: (real, imaginary),
    aten.polar.default: lambda size, angle: (size * angle.cos(), size * angle.sin()),
    aten.clone.default: _copy,
    aten._to_copy.default: _copy,
    aten.mul.Tensor: _multiply,
    aten.add.Tensor: _add,
    aten.sub.Tensor: lambda x, y, alpha=1: _add(x, y, -alpha),
    aten.abs.default: lambda x: (torch.hypot(*_parts(x)), 0),
    aten.angle.default: lambda x: (torch.atan2(*reversed(_parts(x))), 0),
    aten.index.Tensor: lambda x, indices: (aten.index(_parts(x)[0], indices), aten.index(_parts(x)[1], indices)),
}


def complex_types(record: Op) -> set[torch.dtype]:
    values = pytree.tree_leaves((record.args, record.kwargs, record.results))
    return {v.layout.dtype for v in values if isinstance(v, Value) and v.layout.dtype.is_complex}


def _has_form(record: Op) -> bool:
    known = record.op in _VIEWS or record.op in _PARTS or record.op is aten.empty_strided.default
    # Truth depends on both parts.
    to_truth = any(value is not None and value.layout.dtype == torch.bool for value in record.results)
    return known and not to_truth and complex_types(record) == {torch.complex64}


def without_unsupported(tape: Tape, found: list[tuple[str, str]]) -> Tape:
    """Adds each op on complex numbers that has no form to `found`, with its line.

    In the tape that is returned, such an op is a hole with its operands as outputs, so that lowering finds the rest.
    """
    rest = dataclasses.replace(tape, records=[], outputs=list(tape.outputs))
    for record in tape.records:
        if not isinstance(record, Op) or not (types := complex_types(record)) or _has_form(record):
            rest.records.append(record)
            continue
        found.append((f"{record.op} (on {', '.join(sorted(map(str, types)))})", record.source))
        operands = pytree.tree_leaves((record.args, record.kwargs))
        rest.outputs += [value for value in operands if isinstance(value, Value)]
        for value in filter(None, record.results):
            like = {"dtype": value.layout.dtype, "device": DEVICE}
            hole = Op(
                aten.empty_strided.default, (value.layout.sizes, value.layout.strides), like, [value], record.source
            )
            rest.records.append(hole)
    return rest if found else tape


def apply_to_pairs(record: Op, convert: Callable[[Any], Any], device: torch.device) -> Tensor:
    """`convert` gives the tensors and numbers for a tree of values and symbols."""

    def argument(leaf: Any) -> Any:
        return Pairs(convert(leaf)) if isinstance(leaf, Value) and leaf.layout.dtype.is_complex else convert(leaf)

    args, kwargs = pytree.tree_map(argument, (record.args, record.kwargs))
    # An op that works in place has no new result.
    result = record.results[0] or record.args[0]
    layout = as_real(result.layout)
    sizes, strides = convert((layout.sizes, layout.strides))
    if record.op in _VIEWS:
        return _VIEWS[record.op](sizes, *args, **kwargs)
    out = torch.empty_strided(sizes, strides, dtype=layout.dtype, device=device)
    if record.op is aten.empty_strided.default:
        return out
    real, imaginary = _PARTS[record.op](*args, **kwargs)
    if not result.layout.dtype.is_complex:
        return out.copy_(real)
    real, imaginary = (part[..., None] if isinstance(part, Tensor) else part for part in (real, imaginary))
    return out.copy_(torch.where(torch.arange(2, device=device) == 0, real, imaginary))
