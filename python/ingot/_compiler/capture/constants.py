"""Knows the values of a small tensor of integers that the model made from plain numbers alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from ingot._compiler.capture.tape import Op, Tape, Value
from ingot._torch import pytree
from ingot._torch.dispatch import DisableTorchFunction, disable_current_modes

_MOST_ELEMENTS, _MOST_OPS = 4096, 64


class _UnknownError(Exception):
    pass


def _is_plain(value: Value) -> bool:
    """Floats round in another way on each device."""
    sizes, dtype = value.layout.sizes, value.layout.dtype
    small = all(type(size) is int for size in sizes) and math.prod(sizes) <= _MOST_ELEMENTS
    return small and not dtype.is_floating_point and not dtype.is_complex


def _is_determined(op: Any) -> bool:
    varies = torch.Tag.nondeterministic_seeded in op.tags or "empty" in op.name()
    return op.namespace == "aten" and not varies


def values_of(
    value: Value,
    tape: Tape,
    makers: dict[Value, Op],
    reshaped: set[Value],
    literal: Callable[[Value], torch.Tensor | None],
) -> list[Any] | None:
    """The elements in row-major order, or None. `literal` gives those of a `torch.tensor(...)`."""
    known: dict[Value, torch.Tensor] = {}
    asked: set[Value] = set()

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool):
            raise _UnknownError
        return tensor(leaf) if isinstance(leaf, Value) else "cpu" if isinstance(leaf, torch.device) else leaf

    def tensor(own: Value) -> torch.Tensor:
        asked.add(own)
        if not _is_plain(own) or own in reshaped or tape.storages[own].written or len(asked) > _MOST_OPS:
            raise _UnknownError
        if own not in known and (record := makers.get(own)) and _is_determined(record.op):
            args, kwargs = pytree.tree_map(convert, (record.args, record.kwargs))
            made = zip(record.results, pytree.tree_leaves(record.op(*args, **kwargs)), strict=True)
            known.update({result: real for result, real in made if result is not None})
        if (found := known[own] if own in known else literal(own)) is None:
            raise _UnknownError
        return found

    with DisableTorchFunction(), disable_current_modes():
        try:
            return tensor(value).flatten().tolist()
        except (_UnknownError, RuntimeError, IndexError):
            # An op that fails here fails in the call, as it does in eager.
            return None
