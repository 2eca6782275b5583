"""What an op's schema says: which arguments it writes, and which overload returns them instead."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ingot._torch.dispatch import schema_of

# What a factory takes from its `out` instead.
_OF_OUT = ("dtype", "layout", "device", "pin_memory")


@functools.cache
def written(op: Any) -> tuple[str, ...]:
    arguments = () if torch.Tag.inplace_view in op.tags else schema_of(op).arguments
    return tuple(a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write)


def has_out(op: Any) -> bool:
    return any(argument.is_out for argument in schema_of(op).arguments)


def named(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in schema_of(op).arguments), args)) | kwargs


def overloads_of(packet: Any) -> list[Any]:
    return [getattr(packet, name) for name in packet.overloads()]


@functools.cache
def functional(op: Any) -> Any:
    """The overload that takes the same arguments, but for any `out`, and returns what this one writes."""

    def taken(overload: Any, ignored: tuple[str, ...]) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in schema_of(overload).arguments if not a.is_out and a.name not in ignored]

    if not written(op):
        return op
    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name if name.endswith("__") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    others = [other for other in (overloads_of(packet) if packet else ()) if not written(other)]
    return next(
        (other for ignored in ((), _OF_OUT) for other in others if taken(other, ignored) == taken(op, ())), None
    )


@functools.cache
def keys_of(op: Any) -> tuple[Any, ...]:
    """Under what a table may list the op, from the most exact: itself, its packet, or its functional twin's."""
    plain = functional(op)
    own = (op, op.name()) if has_out(op) else (op, op.name(), op.overloadpacket)
    return (*own, plain, plain.overloadpacket) if plain else own
