"""Which steps of one straight run must follow which. The runtime derives its own edges; these guide the passes."""

from __future__ import annotations

import collections
import heapq

from ingot._compiler.plan.steps import Buffer, Operand, Step
from ingot._compiler.sizes.exprs import Expr, expr_of


def _span(operand: Operand, period: Expr) -> tuple[Expr, Expr] | None:
    """The bytes that the operand touches within each stretch of `period` bytes, or in all if that is 0."""
    region = operand.region
    if region is None:
        return None
    begin = operand.offset % period if period else operand.offset
    steps = [(size, stride * region.item) for size, stride in zip(region.sizes, region.strides, strict=True)]
    last = sum((size - 1) * step for size, step in steps if not (period and expr_of(step % period) == 0))
    span = expr_of(begin), expr_of(begin + last + region.item)
    return span if all(isinstance(end, int) for end in span) and (not period or span[1] <= period) else None


def _apart(a: Operand, b: Operand) -> bool:
    """True for column slices of one concatenated buffer, whatever its number of rows."""
    strides = [stride * a.region.item for stride in a.region.strides if isinstance(stride, int)] if a.region else []
    spans = ((_span(a, period), _span(b, period)) for period in {0, *strides})
    return any(x and y and (x[1] <= y[0] or y[1] <= x[0]) for x, y in spans)


def predecessors(run: list[Step]) -> list[set[int]]:
    reads: dict[Buffer, list[tuple[int, Operand]]] = collections.defaultdict(list)
    writes: dict[Buffer, list[tuple[int, Operand]]] = collections.defaultdict(list)
    found: list[set[int]] = []
    for index, step in enumerate(run):
        found.append(set())
        for operand in step.operands:
            earlier = writes[operand.buffer] + (reads[operand.buffer] if "w" in operand.access else [])
            found[index].update(other for other, theirs in earlier if other != index and not _apart(operand, theirs))
            (writes if "w" in operand.access else reads)[operand.buffer].append((index, operand))
    return found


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
