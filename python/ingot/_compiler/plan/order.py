"""Which steps of one straight run must follow which, for the passes that move steps."""

from __future__ import annotations

import collections
import heapq
import itertools
from collections.abc import Callable

from ingot import _core
from ingot._compiler.plan.steps import Buffer, Copy, Fill, Launch, Step, Template
from ingot._compiler.sizes.exprs import Table


def by_runs(block: list[Step], change: Callable[[list[Step]], list[Step]]) -> list[Step]:
    """Changes each straight run. Nothing moves across a read, a branch, a loop or a host call."""
    runs = itertools.groupby(block, key=lambda step: isinstance(step, Launch | Fill | Copy | Template))
    return [step for movable, run in runs for step in (change(list(run)) if movable else run)]


def predecessors(run: list[Step]) -> list[set[int]]:
    """The steps that each one must follow, by the runtime's analysis. Those that the others imply are left out."""
    table = Table()
    buffers: dict[Buffer, int] = {}
    operands = [[o.record(buffers.setdefault(o.buffer, len(buffers)), table) for o in step.operands] for step in run]
    floats = [not symbol.is_integer for symbol in table.symbols]
    return _core.predecessors(table.nodes, floats, [bool(symbol.is_nonnegative) for symbol in table.symbols], operands)


def depths(before: list[set[int]]) -> list[int]:
    """The longest chain above each step. Steps of one depth are independent."""
    found: list[int] = []
    for earlier in before:
        found.append(1 + max((found[index] for index in earlier), default=0))
    return found


def in_order(groups: list[list[int]], before: list[set[int]]) -> list[list[int]]:
    """The groups in an order that is valid to run, and as close to the original as that allows."""
    leader = {index: group[0] for group in groups for index in group}
    members = {group[0]: group for group in groups}
    waiting = {first: {leader[other] for index in group for other in before[index]} for first, group in members.items()}
    followers = collections.defaultdict(list)
    for first, earlier in waiting.items():
        for other in earlier:
            followers[other].append(first)
    ready = sorted(first for first, earlier in waiting.items() if not earlier)
    ordered = []
    while ready:
        ordered.append(members[first := heapq.heappop(ready)])
        for follower in followers[first]:
            waiting[follower].remove(first)
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    return ordered
