"""Orders equal elements as PyTorch's CPU ops do, which differs from a GPU's lowest index first.

Which of several equal scores wins decides, for example, a token's experts. On the CPU it follows from each swap of an
unstable algorithm, so these kernels make the same swaps: libstdc++'s for `sort`, `topk` and `mode`, and Sedgewick's
quickselect for `kthvalue`. One program takes a row, an element at a time, which suits only the CPU device.
"""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ingot._compiler.kernels.ordering import sort_keys
from ingot._compiler.kernels.signature import Int, Ptr, Tile
from ingot._compiler.kernels.sizes import Size

_on_cpu: contextvars.ContextVar[Callable[[], bool]] = contextvars.ContextVar("on_cpu", default=lambda: False)
_SCANNED = tl.constexpr(256)


@contextlib.contextmanager
def as_on_cpu_if(condition: Callable[[], bool]) -> Iterator[None]:
    """`condition` is called only where it matters, since asking ties a trace to its target."""
    token = _on_cpu.set(condition)
    try:
        yield
    finally:
        _on_cpu.reset(token)


def as_on_cpu() -> bool:
    return _on_cpu.get()()


@triton.jit
def _less(row: Tile, a: Int, b: Int) -> Int:
    """A row is a pair of pointers: to its keys, and to the indices that they started at."""
    return tl.load(row[0] + a) < tl.load(row[0] + b)


@triton.jit
def _swap(row: Tile, a: Int, b: Int) -> None:
    for part in tl.static_range(2):
        first, second = tl.load(row[part] + a), tl.load(row[part] + b)
        tl.store(row[part] + a, second)
        tl.store(row[part] + b, first)


@triton.jit
def _order_pair(row: Tile, a: Int, b: Int) -> None:
    if _less(row, b, a):
        _swap(row, a, b)


@triton.jit
def _insertion_sort(row: Tile, first: Int, end: Int) -> None:
    for start in range(first + 1, end):
        at = start
        while _less(row, at, tl.maximum(at - 1, first)):
            _swap(row, at, at - 1)
            at -= 1


@triton.jit
def _sift(heap: Tile, root: Int, size: Int) -> None:
    """Sinks the root all the way along the larger children, and lets it rise again."""
    at = root
    while 2 * at + 1 < size:
        right = tl.minimum(2 * at + 2, size - 1)
        child = tl.where(_less(heap, right, 2 * at + 1), 2 * at + 1, right)
        _swap(heap, at, child)
        at = child
    while _less(heap, tl.maximum((at - 1) // 2, root), at):
        _swap(heap, (at - 1) // 2, at)
        at = (at - 1) // 2


@triton.jit
def _heap_select(row: Tile, first: Int, middle: Int, end: Int, ordered: Int) -> None:
    """Puts the least elements of [first, end) before `middle`, as a heap or else `ordered`."""
    heap, size = (row[0] + first, row[1] + first), middle - first
    for parent in range(size // 2 - 1, -1, -1):
        _sift(heap, parent, size)
    at = middle
    while at < end:
        lane = tl.arange(0, _SCANNED)
        top = tl.load(heap[0])
        skipped = tl.min(tl.where(tl.load(row[0] + at + lane, at + lane < end, top) < top, lane, _SCANNED))
        at += skipped
        if skipped < _SCANNED:
            _swap(row, first, at)
            _sift(heap, 0 * size, size)
            at += 1
    for last in range(tl.where(ordered, size - 1, 0), 0, -1):
        _swap(heap, 0, last)
        _sift(heap, 0 * last, last)


@triton.jit
def _cross(row: Tile, pivot: Int, low: Int, high: Int) -> tuple[Int, Int]:
    """Hoare's partition of what lies between `low` and `high`. Gives the two cursors once they have met."""
    key, searching = tl.load(row[0] + pivot), True
    while searching:
        low, high = low + 1, high - 1
        while tl.load(row[0] + low) < key:
            low += 1
        while key < tl.load(row[0] + high):
            high -= 1
        searching = low < high
        if searching:
            _swap(row, low, high)
    return low, high


@triton.jit
def _partition(row: Tile, first: Int, end: Int) -> Int:
    a, b, c = first + 1, first + (end - first) // 2, end - 1
    rising, falling = tl.where(_less(row, a, c), c, a), tl.where(_less(row, b, c), c, b)
    median = tl.where(_less(row, a, b), tl.where(_less(row, b, c), b, rising), tl.where(_less(row, a, c), a, falling))
    _swap(row, first, median)
    return _cross(row, first, first, end)[0]


@triton.jit
def _depth_limit(length: Int) -> Int:
    return 2 * tl.sum(((length >> tl.arange(0, 64)) > 1).to(tl.int32))


@triton.jit
def _nth_element(row: Tile, nth: Int, end: Int) -> None:
    first, depth = 0 * end, _depth_limit(end)
    while (end - first > 3) & (depth > 0):
        cut = _partition(row, first, end)
        first, end, depth = tl.where(cut <= nth, cut, first), tl.where(cut <= nth, end, cut), depth - 1
    if end - first > 3:
        _heap_select(row, first, nth + 1, end, False)
        _swap(row, first, nth)
    else:
        _insertion_sort(row, first, end)


@triton.jit
def _introsort(row: Tile, length: Int) -> None:
    """In place of recursion, `ends` holds the end of the part that waits at each depth."""
    level = tl.arange(0, 128)
    first, ends = 0 * length, tl.where(level == _depth_limit(length), length, 0)
    while first < length:
        end = tl.min(tl.where(ends > first, ends, length))
        depth = tl.min(tl.where(ends == end, level, 128))
        while (end - first > 16) & (depth > 0):
            depth -= 1
            ends = tl.where(level == depth, end, ends)
            end = _partition(row, first, end)
        if end - first > 16:
            _heap_select(row, first, end, end, True)
        else:
            _insertion_sort(row, first, end)
        first = end


@triton.jit
def _row(keys: Ptr, order: Ptr, length: Int) -> Tile:
    start = tl.program_id(0) * length
    return keys + start, order + start


@triton.jit(do_not_specialize=["length", "k"])
def select_top(keys: Ptr, order: Ptr, length: Int, k: Int, SORTED: tl.constexpr) -> None:
    length, k = length.to(tl.int64), k.to(tl.int64)
    row = _row(keys, order, length)
    if (k > 0) & (64 * k <= length):
        _heap_select(row, 0 * k, k, length, True)
    elif k > 0:
        _nth_element(row, k - 1, length)
        if SORTED:
            _introsort(row, k - 1)


@triton.jit(do_not_specialize=["length", "k"])
def select_kth(keys: Ptr, order: Ptr, length: Int, k: Int) -> None:
    length = length.to(tl.int64)
    row = _row(keys, order, length)
    first, last = 0 * length, length - 1
    while last > first + 1:
        _swap(row, (first + last) // 2, first + 1)
        _order_pair(row, first + 1, last)
        _order_pair(row, first, last)
        _order_pair(row, first + 1, first)
        low, high = _cross(row, first, first + 1, last)
        # Cursors that stop at one element both move past it.
        if low == high:
            low, high = _cross(row, first, low, high)
        _swap(row, first, high)
        first, last = tl.where(high < k, low, first), tl.where(high >= k - 1, high - 1, last)
    if last == first + 1:
        _order_pair(row, first, last)


@triton.jit(do_not_specialize=["length"])
def sort_unstably(keys: Ptr, order: Ptr, length: Int) -> None:
    length = length.to(tl.int64)
    _introsort(_row(keys, order, length), length)


def rearranged(kernel: Any, x: Tensor, *args: Size, descending: bool = False) -> Tensor:
    """The indices along the last axis of `x`, in the order in which one of these kernels leaves them."""
    keys = sort_keys(x, descending).clone(memory_format=torch.contiguous_format)
    order = torch.arange(x.shape[-1], device=x.device).expand(x.shape).clone(memory_format=torch.contiguous_format)
    kernel[(math.prod(x.shape[:-1]),)](keys, order, x.shape[-1], *args)
    return order
