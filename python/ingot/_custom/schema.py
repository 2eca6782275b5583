"""Reads a function's annotations into the schema of its op."""

from __future__ import annotations

import collections.abc
import dataclasses
import inspect
import types
import typing
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from ingot._custom import values
from ingot._torch.dispatch import SUPPORTED_PARAM_TYPES, SUPPORTED_RETURN_TYPES

_UNIONS = (typing.Union, types.UnionType)
_CONTAINERS = (tuple, list, collections.abc.Sequence)
_PLAIN = (type(None), bool, str, torch.dtype, torch.device)
_RESULTS: dict[Any, str] = {
    **SUPPORTED_RETURN_TYPES,
    torch.Tensor | None: "Tensor?",
    tuple[torch.Tensor, ...]: "Tensor[]",
}


class Unregistrable(Exception):
    """Says why a function cannot be an op."""


@dataclasses.dataclass(frozen=True)
class Parameter:
    """`native` is the type in the schema, where PyTorch has one. `holds` says what can be inside any other value."""

    name: str
    native: str = ""
    holds: frozenset[str] = frozenset()

    @property
    def has_lists(self) -> bool:
        return bool(self.holds - {"generator"})


def _holds(kind: Any, seen: frozenset[Any] = frozenset()) -> frozenset[str]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in _UNIONS or origin in _CONTAINERS:
        return frozenset().union(*(_holds(item, seen) for item in arguments if item is not Ellipsis))
    if origin is typing.Literal:
        return frozenset().union(*(_holds(type(item)) for item in arguments))
    if kind in _PLAIN or kind in seen:
        return frozenset()
    if kind in (int, float, torch.Size):
        return frozenset({"number"})
    if not isinstance(kind, type) or kind.__module__ in ("builtins", "typing", "collections.abc", "inspect"):
        raise Unregistrable(kind.__name__ if isinstance(kind, type) else str(kind))
    if issubclass(kind, torch.Tensor | torch.Generator):
        return frozenset({"tensor" if issubclass(kind, torch.Tensor) else "generator"})
    values.learn(kind)
    if values.is_enum(kind):
        return frozenset()
    if (names := values.field_names(kind)) is None:
        return frozenset({"object"})
    hints = _hints(kind)
    # A subclass may add numbers.
    return frozenset({"number"}).union(*(_holds(hints.get(name, Any), seen | {kind}) for name in names))


def _hints(annotated: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(annotated)
    except (NameError, TypeError, AttributeError) as error:
        raise Unregistrable(f"an annotation of {annotated.__name__} cannot be evaluated ({error})") from None


def _parameter(name: str, hints: dict[str, Any]) -> Parameter:
    if name not in hints:
        raise Unregistrable(f"parameter {name!r} has no type annotation")
    kind = hints[name]
    if typing.get_origin(kind) is typing.Literal and all(isinstance(item, str) for item in typing.get_args(kind)):
        kind = str
    if kind in SUPPORTED_PARAM_TYPES:
        return Parameter(name, SUPPORTED_PARAM_TYPES[kind])
    try:
        return Parameter(name, "", _holds(kind))
    except Unregistrable as error:
        raise Unregistrable(f"parameter {name!r} has an unsupported type: {error}") from None


def _results(hints: dict[str, Any]) -> list[str]:
    if "return" not in hints:
        raise Unregistrable("its result has no type annotation")
    kind = hints["return"]
    if kind is type(None):
        return []
    kinds = typing.get_args(kind) if typing.get_origin(kind) is tuple and kind not in _RESULTS else (kind,)
    if not all(item in _RESULTS for item in kinds):
        raise Unregistrable(f"its result has an unsupported type: {kind}; return tensors, numbers or a tuple of them")
    return [_RESULTS[item] for item in kinds]


class Schema:
    """The op takes each parameter in order, all by position, and in a second form the objects' handles and state."""

    def __init__(self, function: Callable[..., Any], mutates: Collection[str]) -> None:
        declared = inspect.signature(function).parameters
        for name, parameter in declared.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise Unregistrable(f"parameter {name!r} takes any number of arguments")
        hints = _hints(function)
        self.parameters = tuple(_parameter(name, hints) for name in declared)
        self.takes_objects = any(p.holds & {"generator", "object"} for p in self.parameters)
        self.is_native = all(p.native for p in self.parameters)
        self.results = _results(hints)
        # The dispatcher gives a lone result as itself, and a variable number of them as a list.
        in_tuple = typing.get_origin(hints["return"]) is tuple and len(self.results) == 1
        self.wrapping = "" if not in_tuple else "list" if hints["return"] in _RESULTS else "single"
        if (mutates or self.takes_objects) and set(self.results) - {"Tensor"}:
            raise Unregistrable("an op that writes its arguments, or takes an object, can return only plain tensors")
        slots = [slot for p in self.parameters for slot in _slots(p, p.name in mutates)]
        self.width = len(slots)
        self._written = [index for index, (_, _, written) in enumerate(slots) if written]
        arguments = [
            f"{kind.replace('Tensor', f'Tensor(a{index}!)') if written else kind} {name}"
            for index, (kind, name, written) in enumerate(slots)
        ]
        self.texts = {"": f"({', '.join(arguments)}) -> ({', '.join(self.results)})"}
        if self.takes_objects:
            arguments += ["Tensor[] ingot_handles", "Tensor(z!)[] ingot_state"]
            self.texts[".objects"] = f"({', '.join(arguments)}) -> ({', '.join(self.results)})"

    def written(self, flat: Sequence[Any]) -> list[torch.Tensor]:
        if not self._written and len(flat) == self.width:
            return []
        return values.tensors_in([*(flat[index] for index in self._written), *flat[self.width + 1 :]])

    def flatten(self, given: Sequence[Any]) -> list[Any]:
        flat: list[Any] = []
        handles: list[torch.Tensor] = []
        state: list[torch.Tensor] = []
        for parameter, value in zip(self.parameters, given):
            if parameter.native:
                flat.append(value)
                continue
            parts = values.Parts(handles, state)
            flat.append(repr(values.take_apart(value, parts)))
            if parameter.has_lists:
                flat += [parts.tensors, parts.integers, parts.reals]
        return [*flat, handles, state] if handles or state else flat

    def assemble(self, flat: Sequence[Any], *, fake: bool) -> tuple[list[Any], values.Assembly]:
        assembly = values.Assembly(*(flat[self.width :] or ([], [])), fake=fake)
        if self.is_native:
            return list(flat), assembly
        found = [slots[0] if parameter.native else assembly.value(*slots) for parameter, slots in self._grouped(flat)]
        return found, assembly

    def refers_to_objects(self, flat: Sequence[Any]) -> bool:
        return any(not p.native and values.refers_to_objects(slots[0]) for p, slots in self._grouped(flat))

    def may_refer_to_objects(self, texts: Sequence[str]) -> bool:
        """The same from the strings among a call's arguments, in any order."""
        return self.takes_objects and any(mark in text for text in texts for mark in ("('generator', ", "('object', "))

    def _grouped(self, flat: Sequence[Any]) -> list[tuple[Parameter, list[Any]]]:
        rest = iter(flat)
        return [(p, [next(rest) for _ in range(4 if p.has_lists else 1)]) for p in self.parameters]

    def to_dispatcher(self, result: Any) -> Any:
        if not self.results:
            return None
        return result[0] if self.wrapping == "single" else list(result) if self.wrapping else result

    def from_dispatcher(self, result: Any) -> Any:
        return (result,) if self.wrapping == "single" else tuple(result) if self.wrapping else result


def _slots(parameter: Parameter, written: bool) -> list[tuple[str, str, bool]]:
    name = parameter.name
    if written and not (parameter.native.startswith("Tensor") or parameter.holds - {"number"}):
        raise Unregistrable(f"mutates names {name!r}, which holds no tensor")
    if parameter.native:
        return [(parameter.native, name, written)]
    lists = [
        ("Tensor[]", f"{name}_tensors", written and "tensor" in parameter.holds),
        ("SymInt[]", f"{name}_integers", False),
        ("float[]", f"{name}_reals", False),
    ]
    return [("str", name, False), *(lists if parameter.has_lists else ())]
