"""Describes all that a model reaches by value, so that two states of it can be compared."""

from __future__ import annotations

import types
from typing import Any

import torch

from ingot._compiler.capture.holders import PLAIN, Holder, holders_of, joined
from ingot._compiler.capture.reach import Snapshot, leaves
from ingot._compiler.capture.tripwire import Tripwire
from ingot._compiler.capture.weights import identity
from ingot._torch.patches import own_class

Key = dict[str, Any]


def _described(snapshot: Snapshot) -> Key:
    """The same for two snapshots that no model can tell apart, even if their objects are not the same ones."""
    found: Key = {}
    first: dict[int, str] = {}
    for path, value in leaves(snapshot):
        kind = own_class(value)
        if kind in PLAIN or kind is torch.Size:
            token: Any = repr(value) if kind is float else value
        elif issubclass(kind, torch.Tensor):
            token = identity(value) if value.layout == torch.strided else id(value)
        elif issubclass(kind, tuple) or kind is Tripwire:
            token = None if kind is Tripwire else len(value)
        elif not issubclass(kind, type) and (next(holders_of(value), None) or kind is types.FunctionType):
            token = first.setdefault(id(value), path), getattr(value, "__code__", None) if callable(value) else None
        else:
            token = value if kind.__hash__ else id(value)
        found[path] = *found.get(path, ()), kind, token
    orders = (
        (path, tuple(map(repr, contents))) for holder, (path, contents) in snapshot.items() if _is_ordered(holder)
    )
    return found | {joined(path, "<order>"): order for path, order in orders}


def _is_ordered(holder: Holder) -> bool:
    return not holder.named and isinstance(holder.owner, dict) and all(type(key) in PLAIN for key in holder.owner)


def is_integer(key: Key, path: str) -> bool:
    return (key.get(path) or (None,))[0] is int


def difference(snapshot: Snapshot, base: Snapshot) -> Key:
    ours, theirs = _described(snapshot), _described(base)
    return {path: ours.get(path) for path in ours.keys() | theirs.keys() if ours.get(path) != theirs.get(path)}
