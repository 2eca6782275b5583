"""An entry's parameters and examples, flattened to named leaves."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ingot._compiler.capture import shapes
from ingot._compiler.capture.shapes import Dimension, Input
from ingot._compiler.capture.trees import ARGUMENTS, open_node
from ingot._torch.graphs import uncompiled
from ingot.errors import ExportError

Parameter = inspect.Parameter
_KINDS: dict[Any, str] = {Parameter.POSITIONAL_ONLY: "positional", Parameter.KEYWORD_ONLY: "keyword"}
_ABSENT = object()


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
    try:
        signature = inspect.signature(
            uncompiled(function).forward if isinstance(function, torch.nn.Module) else function
        )
    except ValueError:
        # A function written in C, such as `torch.tanh`, does not tell.
        signature = inspect.signature(lambda *args, **kwargs: None)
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
        # The path of each plain object, and by example those that have been met.
        self.objects: list[str] = []
        self._met: set[tuple[int, int]] = set()
        specs = self._specs_by_name(function, given, dynamic_shapes)
        for name, (kind, _, default) in {name: p for named in self._named for name, p in named.items()}.items():
            self._add_parameter(name, kind, default, specs.get(name))
        self.examples = [self._example(index) for index in range(len(given))]

    def _specs_by_name(self, function: Callable[..., Any], examples: list[Any], spec: Any) -> dict[str, Any]:
        first = examples[0]
        if hasattr(spec, "dynamic_shapes"):
            spec = spec.dynamic_shapes(function, *((first, {}) if isinstance(first, tuple) else ((), first)))
        given = [name for named in self._named for name, (_, value, _) in named.items() if value is not _ABSENT]
        order = list(dict.fromkeys([*(first if isinstance(first, Mapping) else ()), *given]))
        return shapes.by_parameter(spec, order, list(dict.fromkeys(name for named in self._named for name in named)))

    def _add_parameter(self, name: str, kind: str, default: Any, spec: Any) -> None:
        values = [named.get(name, (kind, _ABSENT))[1] for named in self._named]
        left_out = [value is _ABSENT for value in values]
        if all(left_out):
            # Only the default can be honoured. Where JSON cannot hold it, a marker that no caller passes stands in.
            tree = {"const": default if _is_plain(default) else "<default>"}
            self.parameters.append({"name": name, "kind": kind, "tree": tree, "required": False, "default": []})
            return
        fallback = default if _is_plain(default) else None
        first = len(self.names)
        tree, self._builders[name] = self._flatten(name, [fallback if v is _ABSENT else v for v in values], spec)
        if isinstance(tree, int):
            optional = any(left_out) or (_is_plain(default) and not isinstance(default, str))
        else:
            optional = tree["const"] == default if "const" in tree else any(left_out) or default is None
        defaults = [fallback if isinstance(tree, int) and optional else None] * (len(self.names) - first)
        self.parameters.append(
            {"name": name, "kind": kind, "tree": tree, "required": not optional, "default": defaults}
        )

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
        forms = [
            (node.kind, node.keys, node.is_instance and node.extra) if node else None
            for node, value in zip(nodes, values, strict=True)
            if value is not None
        ]
        if None in forms and len({type(value) for value in present}) == 1 and not isinstance(present[0], str):
            raise ExportError(
                f"input {path!r} is a {type(present[0]).__name__}; "
                "a package takes tensors, numbers, None, and containers and plain objects of them"
            )
        if None in forms or any(form != forms[0] for form in forms):
            raise ExportError(f"the examples differ in the structure of {path!r}; export them as separate entries")
        model = next(node for node in nodes if node)
        number = self._add_object(path, values) if model.is_instance else None
        parts = [
            self._flatten(
                f"{path}.{key}", [node.children[i] if node else None for node in nodes], shapes.child(spec, key, i)
            )
            for i, key in enumerate(model.keys)
        ]

        def build(example: int, leaves: Sequence[Any]) -> Any:
            if values[example] is None:
                return None
            made = model.rebuild([part(example, leaves) for _, part in parts])
            if number is not None:
                ARGUMENTS[made] = number
            return made

        return model.tree([tree for tree, _ in parts]) | ({} if number is None else {"number": number}), build

    def _add_object(self, path: str, values: list[Any]) -> int:
        met = {(example, id(value)) for example, value in enumerate(values) if value is not None}
        if met & self._met:
            raise ExportError(f"input {path!r} is an object that the arguments also hold elsewhere; pass it once")
        self._met |= met
        self.objects.append(path)
        return len(self.objects) - 1

    def signature(self) -> dict[str, Any]:
        return {"parameters": self.parameters} | ({"objects": len(self.objects)} if self.objects else {})

    def _example(self, index: int) -> Example:
        leaves = [column[index] for column in self._columns]
        inputs = tuple(map(shapes.input_of, self.names, leaves, self._specs))
        point = shapes.point_of(self.names, leaves, inputs)

        def arrange(others: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
            # A number that this example leaves to its default still varies, if another example gives it.
            values = {
                name: self._builders[name](index, others)
                for name, (_, value, default) in self._named[index].items()
                if value is not _ABSENT or (name in self._builders and isinstance(default, int | float))
            }
            # As the example was written: some wrappers of forward tell positions from keywords.
            order = [name for name, (kind, _, _) in self._named[index].items() if kind != "keyword"]
            count = next((i for i, name in enumerate(order) if name not in values), len(order))
            return tuple(values.pop(name) for name in order[:count]), values

        return Example(leaves, inputs, point, arrange)
