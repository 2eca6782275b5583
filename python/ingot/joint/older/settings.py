"""The Python values that a model's code reads, which a trace holds fixed: numbers, flags, configs and hooks."""

from __future__ import annotations

import argparse
import enum
import inspect
import operator
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

PLAIN = (bool, int, float, str, type(None), enum.Enum, torch.dtype)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_OWN = frozenset(vars(torch.nn.Module()))
_DEPTH = 4
_MOST_ITEMS = 1024


def names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from names_in(inner)


def _names_used(kind: type) -> frozenset[str]:
    """What the class's methods may read. A counter that only the trainer keeps on a module is thereby left out."""
    owners = [owner for owner in kind.__mro__ if owner not in torch.nn.Module.__mro__]
    members = [member for owner in owners for name, member in vars(owner).items() if name != "__init__"]
    functions = [inspect.unwrap(f) for member in members if inspect.isfunction(f := getattr(member, "fget", member))]
    return frozenset(name for f in functions if inspect.isfunction(f) for name in names_in(f.__code__))


def _is_config(value: Any) -> bool:
    package = type(value).__module__.partition(".")[0]
    foreign = package in sys.stdlib_module_names or package in ("torch", "triton", "ingot")
    own = not foreign and hasattr(value, "__dict__") and not isinstance(value, torch.nn.Module | torch.Tensor)
    return own or isinstance(value, types.SimpleNamespace | argparse.Namespace)


def _same(now: Any, before: Any) -> bool:
    return now is before or (type(now) is type(before) and isinstance(now, PLAIN) and bool(now == before))


class Settings:
    """A snapshot. `values` has each plain value and function by its path, such as "block.config.scale"."""

    def __init__(self, paths: dict[torch.nn.Module, str]) -> None:
        self.values: dict[str, Any] = {}
        self.configs: list[Any] = []
        self._names: list[str] = []
        self._tables: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._containers: list[tuple[str, Any, list[Any]]] = []
        self._seen: set[int] = set()
        used = frozenset().union(*map(_names_used, {type(module) for module in paths}))
        for module, path in paths.items():
            prefix, table = f"{path}." if path else "", vars(module)
            for name in (name for name in table if name in used and name not in _OWN):
                self._watch(prefix + name, table, name, _DEPTH)
            for name in _HOOKS:
                self._watch_items(prefix + name, table[name].values(), 1)
        self._held = list(map(dict.get, self._tables, self._keys))
        self._watched = [items for _, items, _ in self._containers]
        self._lengths = list(map(len, self._watched))
        self._filled = [container for container in self._containers if container[2]]

    def _watch(self, path: str, table: dict[Any, Any], key: Any, depth: int) -> None:
        if not isinstance(table[key], torch.Tensor):
            self._names.append(path)
            self._tables.append(table)
            self._keys.append(key)
            self._enter(path, table[key], depth)

    def _watch_items(self, path: str, items: Any, depth: int) -> None:
        if len(items) <= _MOST_ITEMS and not any(isinstance(item, torch.Tensor) for item in items):
            if not isinstance(items, tuple):
                self._containers.append((path, items, list(items)))
            for index, item in enumerate(items):
                self._enter(f"{path}[{index}]", item, depth - 1)

    def _enter(self, path: str, value: Any, depth: int) -> None:
        if isinstance(value, PLAIN) or inspect.isroutine(value):
            self.values[path] = value
        elif depth and isinstance(value, list | tuple):
            self._watch_items(path, value, depth)
        elif depth and id(value) not in self._seen:
            self._seen.add(id(value))
            if isinstance(value, dict) and len(value) <= _MOST_ITEMS:
                self._containers.append((path, value, list(value)))
                for key in (key for key in value if isinstance(key, PLAIN)):
                    self._watch(f"{path}[{key!r}]", value, key, depth - 1)
            elif _is_config(value):
                self.configs.append(value)
                for name in (name for name in vars(value) if not name.startswith("_")):
                    self._watch(f"{path}.{name}", vars(value), name, depth - 1)

    def changed(self) -> str | None:
        """The path of a value that is no longer what it was. This runs at every call."""
        now = list(map(dict.get, self._tables, self._keys))
        if not all(map(operator.is_, now, self._held)):
            for name, value, before in zip(self._names, now, self._held):
                if not _same(value, before):
                    return name
        for path, items, held in self._filled if list(map(len, self._watched)) == self._lengths else self._containers:
            if len(items) != len(held) or not all(map(_same, items, held)):
                return path
        return None
