"""Nested arguments and results, as the trees of the package format."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ingot._base.source import is_library
from ingot._runtime.objects import name_of
from ingot.errors import ExportError

NUMBERS = (bool, int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
# Each plain object that was made as an argument of a call, with its number in the entry's signature.
ARGUMENTS = WeakIdKeyDictionary()
_SPECIAL = ("__new__", "__del__", "__call__", "__getattr__", "__getattribute__")


class Assigning(NamedTuple):
    """A result, with what the call has assigned to its arguments: each object, its plain values and its named ones."""

    result: Any
    assigned: list[tuple[Any, dict[str, Any], dict[str, str]]]


@dataclasses.dataclass(frozen=True)
class Node:
    """One level of a container: its keys, its children, and how to write and rebuild it."""

    kind: str
    keys: list[Any]
    children: list[Any]
    rebuild: Callable[[list[Any]], Any]
    extra: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def is_instance(self) -> bool:
        return self.extra.get("form") == "instance"

    def tree(self, children: list[Any]) -> dict[str, Any]:
        if self.kind in ("tuple", "list"):
            return {self.kind: children}
        return {self.kind: [list(pair) for pair in zip(self.keys, children, strict=True)], **self.extra}


def _object(value: Any, form: str, fields: Mapping[str, Any]) -> Node:
    kind = type(value)

    def rebuild(children: list[Any]) -> Any:
        return kind(**dict(zip(fields, children, strict=True)))

    extra = {"class": f"{kind.__module__}:{kind.__qualname__}", "form": form}
    return Node("object", list(fields), list(fields.values()), rebuild, extra)


def _instance(value: Any) -> Node | None:
    """An object whose `__dict__` is all that there is to it."""
    kind, attributes = type(value), getattr(value, "__dict__", None)
    if is_library(kind.__module__):
        return None
    members = {name: member for base in kind.__mro__[-2::-1] for name, member in vars(base).items()}
    if type(attributes) is not dict or members.get("__slots__") or any(name in members for name in _SPECIAL):
        return None
    if any(hasattr(members.get(name), "__set__") for name in attributes):
        return None
    fixed = {name: text for name, item in attributes.items() if (text := name_of(item))}
    fields = [name for name in attributes if name not in fixed]

    def rebuild(children: list[Any]) -> Any:
        vars(made := object.__new__(kind)).update(attributes | dict(zip(fields, children, strict=True)))
        return made

    extra = {"class": name_of(kind), "form": "instance", "fixed": fixed}
    return Node("object", fields, [attributes[name] for name in fields], rebuild, extra)


def open_node(value: Any) -> Node | None:
    """None for what is no container."""
    if type(value) is Assigning:
        return _object(value, "assigning", value._asdict())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _object(value, "namedtuple", dict(zip(value._fields, value, strict=True)))
    if isinstance(value, tuple) and hasattr(value, "n_fields"):
        fields: tuple[str, ...] = type(value).__match_args__  # type: ignore[attr-defined]
        return _object(value, "namedtuple", dict(zip(fields, value, strict=True)))
    if isinstance(value, tuple | list):
        kind = tuple if isinstance(value, tuple) else list
        return Node(kind.__name__, list(range(len(value))), list(value), kind)
    if isinstance(value, Mapping) and dataclasses.is_dataclass(value):
        return _object(value, "mapping", value)
    if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
        keys = list(value)
        return Node("dict", keys, list(value.values()), lambda children: dict(zip(keys, children, strict=True)))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _object(
            value, "dataclass", {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
        )
    return _instance(value)


def nodes_of(value: Any) -> Iterator[Any]:
    """The value, and all that its containers hold."""
    yield value
    for child in node.children if (node := open_node(value)) else ():
        yield from nodes_of(child)


def number_of(value: Any) -> int | None:
    """For an object that a call was given, its number."""
    return ARGUMENTS.get(value) if type(value).__weakrefoffset__ else None


def flatten_result(value: Any, leaves: list[Any], path: str = "the result") -> Any:
    """Appends the tensors and numbers to `leaves`, and gives the tree over them."""
    if isinstance(value, (torch.Tensor, *NUMBERS)):
        leaves.append(value)
        return len(leaves) - 1
    if value is None or isinstance(value, str):
        return {"const": value}
    if (number := number_of(value)) is not None:
        return {"argument": number}
    if (node := open_node(value)) is None or node.is_instance:
        hint = "; pass use_cache=False, or a cache of your own" if "Cache" in type(value).__name__ else ""
        raise ExportError(
            f"{path} is a {type(value).__name__}; a package returns tensors, numbers and containers{hint}"
        )
    pairs = zip(node.keys, node.children, strict=True)
    return node.tree([flatten_result(child, leaves, f"{path}[{key!r}]") for key, child in pairs])
