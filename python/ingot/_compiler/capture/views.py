"""The layout of a view with symbolic sizes, by eager's rule.

PyTorch's own code splits and joins one axis at a time. It asks many questions on the way, each a guard that is slow to
decide, and leaves strides such as `n // (n // 7)` for later ops to reason about.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.sizes.exprs import expr_of, largest, symbols_of


def _same(a: Any, b: Any, x: torch.Tensor) -> bool:
    """PyTorch's strides count an empty axis as 1, which makes no difference where `x` has elements."""
    if (a := expr_of(a)) == (b := expr_of(b)):
        return True
    padded = {largest(size, 1): expr_of(size) for size in x.shape if symbols_of(expr_of(size))}
    return bool(sympy.expand(sympy.sympify(a - b).xreplace(padded)) == 0)


def _runs(x: torch.Tensor) -> list[tuple[Any, Any]]:
    """The count and the stride of each stretch of axes that plainly lie end to end, the innermost first."""
    runs: list[tuple[Any, Any]] = []
    for size, stride in zip(reversed(x.shape), reversed(x.stride()), strict=True):
        if expr_of(size) == 1:
            continue
        if runs and _same(stride, runs[-1][0] * runs[-1][1], x):
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        else:
            runs.append((size, stride))
    return runs


def layout(env: SizeEnv, x: torch.Tensor, shape: Sequence[Any]) -> tuple[list[Any], list[Any]] | None:
    """The sizes and strides of `x.view(shape)`, or None to leave it to PyTorch. What they rely on becomes guards."""
    symbols = symbols_of(*map(expr_of, (*x.shape, *x.stride(), *shape)))
    if not symbols or not symbols <= env.point.keys() or env.is_forked:
        return None

    def now(number: Any) -> int:
        return int(env.current_value(expr_of(number)))

    sizes, runs = list(shape), _runs(x)
    free = [axis for axis, size in enumerate(sizes) if expr_of(size) == -1]
    given = [size for size in sizes if expr_of(size) != -1]
    if not runs or len(free) > 1 or min(map(now, (*given, *x.shape))) < 1:
        return None
    # A size that happens to be 1 could belong to the run on either side.
    if len(runs) > 1 and any(now(size) == 1 and expr_of(size) != 1 for size in (*given, *x.shape)):
        return None
    values = [now(x.numel()) // math.prod(map(now, given)) if axis in free else now(n) for axis, n in enumerate(sizes)]
    groups, axes = [], list(range(len(sizes)))
    for count, _ in runs:
        groups.append(group := list[int]())
        while axes and (math.prod(values[a] for a in group) < now(count) or expr_of(sizes[axes[-1]]) == 1):
            group.append(axes.pop())
        if math.prod(values[a] for a in group) != now(count):
            return None
    if any(values[axis] != 1 for axis in axes) or (len(runs) > 1 and any(values[axis] == 1 for axis in free)):
        return None
    groups[-1] += reversed(axes)
    strides: list[Any] = [1] * len(sizes)
    for size in given:
        torch._check(size > 0 if free else size >= 0)
    for (count, step), group in zip(runs, groups, strict=True):
        for axis in set(free) & set(group):
            sizes[axis] = count // math.prod(sizes[other] for other in group if other != axis)
        torch._check(math.prod(sizes[axis] for axis in group) == count)
        for axis in group:
            strides[axis], step = step, step * sizes[axis]
    return sizes, strides
