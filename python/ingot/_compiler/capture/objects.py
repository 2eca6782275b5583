"""Plain objects as arguments, such as a cache. Their attributes are inputs, and what a call assigns is an output."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ingot._compiler.capture.holders import same
from ingot._compiler.capture.reach import ABSENT
from ingot._compiler.capture.trees import Assigning, nodes_of, number_of
from ingot._runtime.objects import DEVICE, name_of
from ingot.errors import ExportError

# Whether such an attribute has changed may depend on its value, so it always counts as assigned.
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


def _assignments(argument: Any, before: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any], dict[str, str]]]:
    now, kind = vars(argument), type(argument).__name__
    if deleted := before.keys() - now.keys():
        raise ExportError(f"the model deletes {min(deleted)!r} of a {kind} that it is given; set it to None instead")
    changed = {
        name: now[name]
        for name in sorted(now)
        if type(now[name]) in _NUMBERS or not same(now[name], before.get(name, ABSENT))
    }
    named = {name: text for name, value in changed.items() if not isinstance(value, type) and (text := name_of(value))}
    # A trace and a run name the same device differently.
    named = {name: text for name, text in named.items() if text != name_of(before.get(name))}
    plain = {name: value for name, value in changed.items() if isinstance(value, type) or not name_of(value)}
    if DEVICE in named.values() and not any(isinstance(value, torch.Tensor) for value in plain.values()):
        raise ExportError(f"the model assigns a device to a {kind} that it is given, and no tensor to take that from")
    if plain or named:
        yield argument, plain, named


def reporting(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, whose result also says what it has assigned to the objects among its arguments."""

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        nodes = nodes_of([args, list(kwargs.values())])
        given = {number: node for node in nodes if (number := number_of(node)) is not None}
        before = [(given[number], dict(vars(given[number]))) for number in sorted(given)]
        result = function(*args, **kwargs)
        changes = [change for pair in before for change in _assignments(*pair)]
        return Assigning(result, changes) if changes else result

    return call
