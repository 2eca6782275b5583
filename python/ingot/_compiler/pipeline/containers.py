"""Checks what the model makes of the dicts among its arguments, of which a package sees only the values."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ingot._compiler.capture.arguments import Example
from ingot._compiler.capture.trace import Trace
from ingot._compiler.capture.trees import number_of, open_node
from ingot._compiler.eager import experiment, reference
from ingot._compiler.eager.values import Vary, example_at
from ingot._compiler.pipeline.entries import Entry
from ingot.errors import ExportError

Arrange = Callable[[Sequence[Any]], tuple[tuple[Any, ...], dict[str, Any]]]


def _dicts(value: Any) -> Iterator[dict[Any, Any]]:
    if type(value) is dict and len(value) > 1:
        yield value
    for child in node.children if (node := open_node(value)) else ():
        yield from _dicts(child)


def _by_key(value: Any) -> Any:
    """A result's leaves, in an order that no dict's own order changes."""
    if number_of(value) is not None or (node := open_node(value)) is None:
        return value
    return [_by_key(child) for _, child in sorted(zip(map(repr, node.keys), node.children), key=lambda pair: pair[0])]


def _reordered(arrange: Arrange, way: int, *, keywords: bool) -> Arrange:
    """A rotation and a swap generate every order. Dicts rotate by turns, since two may be read side by side."""

    def other(leaves: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = arrange(leaves)
        for index, table in enumerate([kwargs] if keywords else list(_dicts([args, list(kwargs.values())]))):
            keys = list(table)
            for key in [keys[0], *keys[2:]] if way == 2 else keys[:1] if index % 2 == way else ():
                table[key] = table.pop(key)
        return args, kwargs

    return other


def _results(entry: Entry, calls: list[Example]) -> reference.Outcome | Exception:
    function = entry.subject.function
    subject = dataclasses.replace(entry.subject, function=lambda *args, **kwargs: _by_key(function(*args, **kwargs)))
    with reference.session(subject) as eager:
        return [experiment.attempt(eager, subject, example) for example in calls][-1]


def _matters(entry: Entry, example: Example, ways: Callable[[], list[Arrange]], calls: int = 1) -> bool:
    """Whether another way to pass the arguments gives another result. True if that cannot be learnt."""
    for vary in Vary:
        plain = example_at(example, vary=vary)
        if not isinstance(expected := _results(entry, [plain] * calls), Exception):
            others = (_results(entry, [dataclasses.replace(plain, arrange=way)] * calls) for way in ways())
            return not all(experiment.agree(other, expected) for other in others)
    return True


def _order_matters(entry: Entry, example: Example, count: int, *, keywords: bool) -> bool:
    ways = (0, 2) if count == 1 else (0, 1, 2)
    return _matters(entry, example, lambda: [_reordered(example.arrange, way, keywords=keywords) for way in ways])


def _reused(arrange: Arrange) -> list[Arrange]:
    given: dict[None, Any] = {}
    return [lambda leaves: given.setdefault(None, arrange(leaves))]


def _mark_ordered(tree: Any) -> None:
    if isinstance(tree, dict) and "dict" in tree:
        tree["ordered"] = True
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        _mark_ordered(child)


def check(entry: Entry, traces: list[Trace]) -> None:
    """Marks the entry's dicts as ordered if the model reads them so, and a call must then keep the example's order."""
    keywords = {p["name"] for p in entry.arguments.parameters if p["kind"] == "keyword"}
    added = sorted({key for trace in traces for key in trace.added_keys})
    for example in entry.arguments.examples:
        args, kwargs = example.arrange(example.leaves)
        count = len(list(_dicts([args, list(kwargs.values())])))
        if count and _order_matters(entry, example, count, keywords=False):
            _mark_ordered(entry.arguments.parameters)
        if len(keywords & kwargs.keys()) > 1 and _order_matters(entry, example, 1, keywords=True):
            raise ExportError(
                f"the result of {entry.name} may depend on the order of its keyword arguments; pass a list or a dict"
            )
        if added and _matters(entry, example, functools.partial(_reused, example.arrange), calls=2):
            raise ExportError(
                f"{entry.name} adds {added[0]!r} to a dict that it is given, and a later call may read it there, but "
                "a package does not change its caller's dict; take it as an argument, or keep it in a buffer"
            )
