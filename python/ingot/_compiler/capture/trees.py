"""Nested arguments and results, as the trees of the package format."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ingot.errors import ExportError

NUMBERS = (bool, int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclasses.dataclass(frozen=True)
class Node:
    """One level of a container: its keys, its children, and how to write and rebuild it."""

    kind: str
    keys: list[Any]
    children: list[Any]
    rebuild: Callable[[list[Any]], Any]
    extra: dict[str, str] = dataclasses.field(default_factory=dict)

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


def open_node(value: Any) -> Node | None:
    """None for what is no container."""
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
    return None


def flatten_result(value: Any, leaves: list[Any], path: str = "the result") -> Any:
    """Appends the tensors and numbers to `leaves`, and gives the tree over them."""
    if isinstance(value, (torch.Tensor, *NUMBERS)):
        leaves.append(value)
        return len(leaves) - 1
    if value is None or isinstance(value, str):
        return {"const": value}
    if (node := open_node(value)) is None:
        hint = "; pass use_cache=False, or keep the cache in buffers" if "Cache" in type(value).__name__ else ""
        raise ExportError(
            f"{path} is a {type(value).__name__}; a package returns tensors, numbers and containers{hint}"
        )
    pairs = zip(node.keys, node.children, strict=True)
    return node.tree([flatten_result(child, leaves, f"{path}[{key!r}]") for key, child in pairs])
