"""An entry's parameters and examples, flattened to named leaves, with the sizes that `dynamic_shapes` frees."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.export import Dim

from ingot.capture.trees import open_node
from ingot.errors import ExportError

Parameter = inspect.Parameter
_KINDS: dict[Any, str] = {Parameter.POSITIONAL_ONLY: "positional", Parameter.KEYWORD_ONLY: "keyword"}
_ABSENT = object()


@dataclasses.dataclass(frozen=True)
class Dimension:
    """A size or an integer input that varies. `promised` says that both bounds were declared."""

    name: str
    low: int | None
    high: int | None
    promised: bool = False
    is_size: bool = True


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


@dataclasses.dataclass(eq=False)
class Example:
    """`arrange` puts other leaves where this example has its own, as arguments and keywords."""

    leaves: list[Any]
    inputs: tuple[Input, ...]
    point: dict[Dimension, int]
    arrange: Callable[[Sequence[Any]], tuple[tuple[Any, ...], dict[str, Any]]]


def _named(function: Callable[..., Any], example: Any) -> dict[str, tuple[str, Any, Any]]:
    """Each parameter's kind, value and default; `*args` and `**kwargs` become parameters of their own."""
    if not isinstance(example, tuple | Mapping):
        raise ExportError(f"an example is a tuple of arguments or a dict of keywords, not a {type(example).__name__}")
    signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    try:
        given = (signature.bind(*example) if isinstance(example, tuple) else signature.bind(**example)).arguments
    except TypeError as error:
        raise ExportError(f"the example does not fit the model's parameters {signature}: {error}") from None
    found: dict[str, tuple[str, Any, Any]] = {}
    for name, parameter in signature.parameters.items():
        if parameter.kind is Parameter.VAR_POSITIONAL:
            found |= {f"{name}.{i}": ("positional", v, Parameter.empty) for i, v in enumerate(given.get(name, ()))}
        elif parameter.kind is Parameter.VAR_KEYWORD:
            found |= {key: ("keyword", value, Parameter.empty) for key, value in given.get(name, {}).items()}
        else:
            found[name] = (_KINDS.get(parameter.kind, "either"), given.get(name, _ABSENT), parameter.default)
    return found


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | float | str)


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


class Arguments:
    def __init__(self, function: Callable[..., Any], examples: Any, dynamic_shapes: Any) -> None:
        given = examples if isinstance(examples, list) else [examples]
        if not given:
            raise ExportError("export needs at least one example")
        self._named = [_named(function, example) for example in given]
        self.names: list[str] = []
        self._columns: list[list[Any]] = []
        self._specs: list[Any] = []
        self._builders: dict[str, Callable[[int, Sequence[Any]], Any]] = {}
        self.parameters: list[dict[str, Any]] = []
        specs = self._specs_by_name(function, given[0], dynamic_shapes)
        for name, (kind, _, default) in {name: p for named in self._named for name, p in named.items()}.items():
            self._add_parameter(name, kind, default, specs.get(name))
        self.examples = [self._example(index) for index in range(len(given))]

    def _specs_by_name(self, function: Callable[..., Any], first: Any, shapes: Any) -> dict[str, Any]:
        if hasattr(shapes, "dynamic_shapes"):
            shapes = shapes.dynamic_shapes(function, *((first, {}) if isinstance(first, tuple) else ((), first)))
        supplied = [name for named in self._named for name, (_, value, _) in named.items() if value is not _ABSENT]
        order = list(first) if isinstance(first, Mapping) else list(dict.fromkeys(supplied))
        if isinstance(shapes, tuple | list):
            starred = next((name.partition(".")[0] for name in order if "." in name), None)
            # torch.export takes all of `*args` as one element.
            grouped = list(dict.fromkeys(name.partition(".")[0] for name in order))
            keys = (
                grouped
                if starred
                and len(shapes) == len(grouped)
                and isinstance(shapes[-1], tuple)
                and all(isinstance(item, Mapping | tuple | list | None) for item in shapes[-1])
                else order
            )
            if len(shapes) > len(keys) or len(shapes) < len([key for key in keys if key in supplied[: len(first)]]):
                raise ExportError(f"dynamic_shapes has {len(shapes)} elements for the arguments {', '.join(keys)}")
            shapes = dict(zip(keys, shapes, strict=False))
        specs: dict[str, Any] = {}
        for name, spec in (shapes or {}).items():
            if f"{name}.0" in order:
                specs |= {f"{name}.{i}": item for i, item in enumerate(spec or ())}
            elif any(name in named for named in self._named):
                specs[name] = spec
            else:
                raise ExportError(f"dynamic_shapes names {name!r}, but the arguments are {', '.join(order)}")
        return specs

    def _add_parameter(self, name: str, kind: str, default: Any, spec: Any) -> None:
        values = [named.get(name, (kind, _ABSENT))[1] for named in self._named]
        record = {
            "name": name,
            "kind": kind,
            "required": default is Parameter.empty and _ABSENT not in map(_absent, values),
        }
        if all(value is _ABSENT for value in values):
            # Never given, so only the default can be honoured. A marker that no caller passes holds the place.
            tree = {"const": default if _is_plain(default) else "<default>"}
            self.parameters.append(record | {"tree": tree, "default": []})
            return
        fallback = default if _is_plain(default) else None
        first = len(self.names)
        tree, self._builders[name] = self._flatten(name, [fallback if v is _ABSENT else v for v in values], spec)
        count = len(self.names) - first
        record["required"] = record["required"] or not (_is_plain(default) or _ABSENT in map(_absent, values))
        record["required"] = record["required"] or (isinstance(tree, dict) and tree.get("const", fallback) != fallback)
        defaults = [fallback if isinstance(tree, int) and not isinstance(fallback, str) else None] * count
        self.parameters.append(record | {"tree": tree, "default": defaults})

    def _flatten(self, path: str, values: list[Any], spec: Any) -> tuple[Any, Callable[[int, Sequence[Any]], Any]]:
        present = [value for value in values if value is not None]
        if all(isinstance(value, torch.Tensor | bool | int | float) for value in present):
            index = len(self.names)
            self.names.append(path)
            self._columns.append(values)
            self._specs.append(spec)
            return index, lambda example, leaves: leaves[index]
        if all(isinstance(value, str) and value == values[0] for value in values):
            return {"const": values[0]}, lambda example, leaves: values[0]
        nodes = [open_node(value) for value in values]
        shapes = [
            (node.kind, node.keys) if node else None
            for node, value in zip(nodes, values, strict=True)
            if value is not None
        ]
        if None in shapes and len({type(value) for value in present}) == 1 and not isinstance(present[0], str):
            raise ExportError(
                f"input {path!r} is a {type(present[0]).__name__}; "
                "a package takes tensors, numbers, None and containers of them"
            )
        if None in shapes or any(shape != shapes[0] for shape in shapes):
            raise ExportError(f"the examples differ in the structure of {path!r}; export them as separate entries")
        model = next(node for node in nodes if node)
        parts = [
            self._flatten(f"{path}.{key}", [node.children[i] if node else None for node in nodes], _child(spec, key, i))
            for i, key in enumerate(model.keys)
        ]

        def build(example: int, leaves: Sequence[Any]) -> Any:
            return None if values[example] is None else model.rebuild([part(example, leaves) for _, part in parts])

        return model.tree([tree for tree, _ in parts]), build

    def _example(self, index: int) -> Example:
        leaves = [column[index] for column in self._columns]
        inputs = tuple(map(_input, self.names, leaves, self._specs))
        point: dict[Dimension, int] = {}
        for label, size, actual in _varying(self.names, leaves, inputs):
            dimension, (value, rest) = size.dimension, divmod(actual - size.offset, size.scale)
            low, high = dimension.low, dimension.high
            if rest or point.setdefault(dimension, value) != value:
                raise ExportError(f"{label} is {actual} in the example, which does not fit its Dim {dimension.name!r}")
            if (low is not None and value < low) or (high is not None and value > high):
                raise ExportError(f"{label} is {actual} in the example, outside the range of Dim {dimension.name!r}")

        def arrange(others: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
            given = [(name, kind) for name, (kind, value, _) in self._named[index].items() if value is not _ABSENT]
            values = {name: self._builders[name](index, others) for name, _ in given}
            # As the example was written: some wrappers of forward tell positions from keywords.
            order = [name for name, (kind, _, _) in self._named[index].items() if kind != "keyword"]
            count = next((i for i, name in enumerate(order) if name not in values), len(order))
            return tuple(values.pop(name) for name in order[:count]), values

        return Example(leaves, inputs, point, arrange)


def _absent(value: Any) -> Any:
    return value if value is _ABSENT else None


def _child(spec: Any, key: Any, position: int) -> Any:
    if isinstance(spec, Mapping):
        return spec.get(key)
    node = open_node(spec)
    return node.children[position] if node and position < len(node.children) else None


def _input(name: str, value: Any, spec: Any) -> Input:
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
