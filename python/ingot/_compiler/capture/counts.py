"""Integers that a model keeps between calls, and that take too many values for each to be a phase.

A phase holds a `Count` in place of each. A trace sees a symbol there, as it does for a size, and the runtime keeps the
value on the host. So a branch on a count is a guard, and no call waits for the device to learn it.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from ingot._compiler.capture import positions
from ingot._compiler.capture.holders import Cache, Contents, Holder, rebuilt, same, same_contents
from ingot._compiler.capture.reach import Snapshot, leaves, unrecorded
from ingot._compiler.capture.recorder import DEVICE, Recorder
from ingot._compiler.capture.weights import memory_of
from ingot._compiler.sizes.exprs import Expr, expr_of, symbols_of
from ingot._compiler.sizes.numbers import type_of
from ingot._torch.fake import FakeTensor
from ingot.errors import ExportError

# The runtime's `kMaxCounts`.
_MOST = 31
_LOWS = (None, 0, 1)


@dataclasses.dataclass(frozen=True)
class Count:
    """Places that are always equal, as in the layers of a cache, share an `index`.

    `low` is a bound that holds for it, if any does. With a `dtype`, the model keeps it in a tensor with no axes.
    """

    index: int
    low: int | None
    dtype: torch.dtype | None


# Holders compare what is no plain value by identity.
_count = functools.cache(Count)


@dataclasses.dataclass(frozen=True)
class Left:
    """What a traced call leaves in one count. `example` is the value at the sizes of that trace."""

    count: Count
    path: str
    expr: Expr
    example: int


def _converted(holder: Holder, path: str, contents: Contents, convert: Callable[[str, Any], Any]) -> Contents:
    return {key: rebuilt(holder.path_of(path, key), value, convert) for key, value in contents.items()}


def put_in(contents: dict[Holder, Contents], numbers: list[Any]) -> None:
    """Before a traced call: gives the holders of a phase each count's number."""

    @functools.cache
    def value(count: Count) -> Any:
        number = numbers[count.index]
        return number if count.dtype is None else torch.full((), number, dtype=count.dtype, device=DEVICE)

    for holder, found in contents.items():
        filled = _converted(holder, "", found, lambda _, item: value(item) if type(item) is Count else item)
        if not same_contents(filled, found):
            holder.write(filled)


def _in_tensors(recorder: Recorder, now: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    """The number in each tensor with no axes that follows from sizes and counts, and that nothing else views."""
    with unrecorded():
        fakes = {path: value for path, value in now.items() if type(value) is FakeTensor}
        views = collections.Counter(map(memory_of, {id(tensor): tensor for tensor in fakes.values()}.values()))
        scalars = {p: t for p, t in fakes.items() if not t.ndim and t.dtype == torch.int64 and views[memory_of(t)] == 1}
    found = {path: positions.number_in(recorder, recorder.value(tensor)) for path, tensor in scalars.items()}
    return {
        path: number
        for path, number in found.items()
        if number is not None and (symbols_of(expr_of(number)) or type(old.get(path)) is Count)
    }


def take_out(recorder: Recorder, after: Snapshot, old: dict[str, Any], is_count: Callable[[str], bool]) -> list[Left]:
    """After a traced call: puts a `Count` in place of each number. `old` has what the call found, by path."""
    after = {holder: found for holder, found in after.items() if type(holder) is not Cache}
    env, now = recorder.env, dict(leaves(after))
    numbers = _in_tensors(recorder, now, old) | {
        path: value
        for path, value in now.items()
        if type(value) in (int, torch.SymInt)
        and type_of(value) is int
        and not same(value, old.get(path))
        and is_count(path)
        and symbols_of(expr_of(value)) <= env.point.keys()
    }
    groups: dict[Any, list[str]] = collections.defaultdict(list)
    for path, number in numbers.items():
        groups[expr_of(number), id(now[path]) if type(now[path]) is FakeTensor else None].append(path)
    if len(groups) > _MOST:
        raise ExportError(
            f"the model keeps {len(groups)} different counts in Python, such as {min(numbers)!r}, and a package can "
            f"keep {_MOST}; keep them in a tensor"
        )
    left, counts = [], dict[str, Count]()
    for index, ((expr, tensor), paths) in enumerate(groups.items()):
        least = env.bounds(expr)[0]
        # A bound only ever falls, or else each guard on a count would lead to another phase.
        lows = [None if least is None or least < 0 else min(least, 1)]
        lows += [old[path].low for path in paths if type(old.get(path)) is Count]
        count = _count(index, min(lows, key=_LOWS.index), torch.int64 if tensor else None)
        counts |= dict.fromkeys(paths, count)
        left.append(Left(count, paths[0], expr, env.current_value(expr)))
    for holder, (path, contents) in after.items() if counts else ():
        if not same_contents(marked := _converted(holder, path, contents, counts.get), contents):
            holder.write(marked)
    return left
