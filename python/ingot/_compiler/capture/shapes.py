"""Reads `dynamic_shapes`, in `torch.export`'s forms, into what may vary about each input."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.export import Dim

from ingot._compiler.capture.trees import open_node
from ingot.errors import ExportError


@dataclasses.dataclass(frozen=True)
class Dimension:
    """A size, an integer input or a count that varies. `promised` says that both bounds were declared."""

    name: str
    low: int | None
    high: int | None
    promised: bool = False
    is_size: bool = True
    is_count: bool = False


@dataclasses.dataclass(frozen=True)
class Size:
    dimension: Dimension
    scale: int = 1
    offset: int = 0


@dataclasses.dataclass(frozen=True)
class Input:
    """What the calls served by one trace share. `value` is a fixed scalar, or a `Size` or None for one that varies."""

    kind: str
    dtype: torch.dtype | None = None
    sizes: tuple[int | Size, ...] = ()
    value: Any = None


def by_parameter(shapes: Any, given: list[str], known: list[str]) -> dict[str, Any]:
    """`given` are the parameters that a sequence of shapes follows; `*args` has become "args.0", "args.1" and so on."""
    if isinstance(shapes, tuple | list):
        # torch.export takes all of `*args` as one element. One element for each is accepted too.
        grouped = list(dict.fromkeys(name.partition(".")[0] for name in given))
        last = shapes[-1] if len(shapes) == len(grouped) > 0 else None
        nested = isinstance(last, tuple) and not any(isinstance(item, Dim | type(Dim.AUTO) | int) for item in last)
        names = grouped if nested else given
        if len(shapes) != len(names):
            raise ExportError(f"dynamic_shapes has {len(shapes)} elements for the arguments {', '.join(names)}")
        shapes = dict(zip(names, shapes))
    found: dict[str, Any] = {}
    for name, spec in (shapes or {}).items():
        if f"{name}.0" in known:
            found |= {f"{name}.{index}": item for index, item in enumerate(spec or ())}
        elif name in known:
            found[name] = spec
        else:
            raise ExportError(f"dynamic_shapes names {name!r}, but the arguments are {', '.join(known)}")
    return found


def _dimension(dim: Any, label: str, size: int) -> int | Size:
    if dim is None or dim == Dim.STATIC or (isinstance(dim, int) and dim == size):
        return size
    if isinstance(dim, type(Dim.AUTO)):
        return Size(Dimension(label, dim.min or 0, dim.max, dim.max is not None and dim.type != Dim.AUTO.type))
    if not isinstance(dim, Dim):
        raise ExportError(
            f"dynamic_shapes gives {dim!r} for {label}, which is {size}; expected a torch.export.Dim or None"
        )
    root, line = getattr(dim, "root", dim), getattr(dim, "fn", lambda n: n)
    high = int(root.max) if isinstance(root.max, int | sympy.Integer) else None
    return Size(Dimension(root.__name__, int(root.min), high, high is not None), line(1) - line(0), line(0))


def child(spec: Any, key: Any, position: int) -> Any:
    if isinstance(spec, Mapping):
        return spec.get(key)
    node = open_node(spec)
    return node.children[position] if node and position < len(node.children) else None


def input_of(name: str, value: Any, spec: Any) -> Input:
    if value is None:
        return Input("none")
    if isinstance(value, bool) or (not isinstance(value, torch.Tensor) and spec == Dim.STATIC):
        return Input(type(value).__name__, value=value)
    if isinstance(value, float):
        return Input("float")
    if isinstance(value, int):
        free = Size(Dimension(name, None, None, is_size=False))
        return Input(
            "int", value=free if spec is None or spec in (Dim.AUTO, Dim.DYNAMIC) else _dimension(spec, name, value)
        )
    if value.layout != torch.strided or value.is_nested or value.is_meta:
        raise ExportError(f"input {name!r} must be a dense tensor with values")
    axes = dict(spec if isinstance(spec, Mapping) else enumerate(spec or ()))
    if any(not -value.ndim <= axis < value.ndim for axis in axes):
        raise ExportError(f"dynamic_shapes names axes {sorted(axes)} of {name!r}, which has {value.ndim}")
    dims = {axis % value.ndim: dim for axis, dim in axes.items()}
    sizes = tuple(_dimension(dims.get(axis), f"{name}.shape[{axis}]", size) for axis, size in enumerate(value.shape))
    return Input("tensor", value.dtype, sizes)


def _varying(names: list[str], leaves: list[Any], inputs: tuple[Input, ...]) -> Iterator[tuple[str, Size, int]]:
    for name, leaf, spec in zip(names, leaves, inputs, strict=True):
        if isinstance(spec.value, Size):
            yield name, spec.value, leaf
        for axis, size in enumerate(spec.sizes):
            if isinstance(size, Size):
                yield f"{name}.shape[{axis}]", size, leaf.shape[axis]


def point_of(names: list[str], leaves: list[Any], inputs: tuple[Input, ...]) -> dict[Dimension, int]:
    """The value of each dimension in an example."""
    point: dict[Dimension, int] = {}
    for label, size, actual in _varying(names, leaves, inputs):
        dimension, (value, rest) = size.dimension, divmod(actual - size.offset, size.scale)
        low, high = dimension.low, dimension.high
        if rest or point.setdefault(dimension, value) != value:
            raise ExportError(f"{label} is {actual} in the example, which does not fit its Dim {dimension.name!r}")
        if (low is not None and value < low) or (high is not None and value > high):
            raise ExportError(f"{label} is {actual} in the example, outside the range of Dim {dimension.name!r}")
    return point
