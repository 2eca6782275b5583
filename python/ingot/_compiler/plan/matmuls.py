"""Chooses how a matrix product runs: for each range of row counts, a tiling of our kernel, or cuBLASLt."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import sympy
import torch

from ingot._compiler.plan.matmul_calls import Tiling, activation_call, kernel_call, library_call, regions, sizes
from ingot._compiler.plan.steps import Launch, Library, Product, Step
from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.sizes.exprs import Expr, expr_of, symbols_of, value_at
from ingot._compiler.triton.call import KernelCall
from ingot._compiler.triton.targets import Target

# Upper ends of the ranges of row counts. The last also serves all above it.
_BUCKETS = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 16384)
_UNTUNED_BUCKETS = (32, 256, 4096)
# Untuned, the library takes over at this many multiply-adds. Opening it costs far more than a small product saves.
_LIBRARY_WORK = 1 << 30
# Up to here requests tend to differ in size, and a graph that holds a library call serves only one.
FEW_ROWS = 256
_UNKNOWN_SIZE = 256
_LARGEST_TILE, _MOST_EXAMPLES = 128, 8
_LIBRARY_ACTIVATIONS = ("", "relu")


@dataclasses.dataclass(frozen=True)
class Choice:
    """`tiling` serves alone, or where the library is missing."""

    tiling: Tiling
    library: bool = False


@dataclasses.dataclass(frozen=True)
class Shape:
    batch: int
    m: int
    n: int
    k: int


# Measures the candidates for a product at given sizes, and gives the best, or None if it cannot.
Tuner = Callable[[Any, dict[sympy.Symbol, int], Shape], Choice | None]


def fit(size: int, largest: int) -> int:
    return max(16, min(largest, 1 << max(size - 1, 0).bit_length()))


def default_tiling(shape: Shape, dtype: torch.dtype, target: Target) -> Tiling:
    """The largest tile that still gives most SMs a program."""
    if target.is_cpu:
        return Tiling(fit(shape.m, 64) if shape.m <= 16 else 64, 64, 64)
    wide = dtype.itemsize > 2
    for m, n in ((64, 64), (32, 32), (16, 16)) if wide else ((128, 128), (64, 128), (64, 64), (32, 32), (32, 16)):
        m, n = fit(shape.m, m), fit(shape.n, n)
        if shape.batch * -(-shape.m // m) * -(-shape.n // n) >= target.sm_count * 3 // 4:
            break
    depth = fit(shape.k, 32 if wide else 64 if m * n > 1024 else 128)
    return Tiling(m, n, depth, 8 if m * n > 8192 else 4, 3 if wide or m * n > 8192 else 4)


def point_near(rows: Expr, bucket: int, others: list[Expr], env: SizeEnv) -> dict[sympy.Symbol, int]:
    """Sizes near the examples' at which `rows` is about `bucket`."""
    start = {s: max(env.point.get(s, _UNKNOWN_SIZE), 1) for s in symbols_of(rows, *others)}
    point = dict(start)
    for symbol in sorted(symbols_of(rows), key=lambda s: (start[s], str(s)), reverse=True):
        low, high = env.bounds(symbol)
        # Sizes add up as often as they multiply, so the slope is taken, and not the ratio.
        now, doubled = (value_at(rows, point | {symbol: value}) for value in (point[symbol], 2 * point[symbol]))
        if doubled > now:
            wanted = point[symbol] + (bucket - now) * point[symbol] // (doubled - now)
            point[symbol] = min(max(wanted, low or 1, 1), high or max(wanted, 1))
    return point


def buckets(rows: Expr, env: SizeEnv) -> list[int]:
    """Each example gets a range that ends near it. How well tiles fill the SMs can differ much within a wide one."""
    symbols = symbols_of(rows)
    seen = [value_at(rows, point) for point in env.examples or [env.point] if symbols and symbols <= point.keys()]
    own = [-(-count // _LARGEST_TILE) * _LARGEST_TILE for count in seen[:_MOST_EXAMPLES] if count > FEW_ROWS]
    return sorted({*_BUCKETS, *own})


def _choices(
    step: Product, env: SizeEnv, target: Target, *, library: bool, tuner: Tuner | None
) -> list[tuple[Expr, Choice]]:
    batch, m, n, k = sizes(step)
    rows = expr_of(batch * m)
    low, high = env.bounds(rows)
    limits = buckets(rows, env) if tuner else _UNTUNED_BUCKETS
    numbers = [n for region in regions(step) for n in (*region.sizes, *region.strides)]
    found: list[tuple[Expr, Choice]] = []
    for before, bucket in zip((-1, *limits), limits):
        if (high is not None and before >= high) or (bucket < (low or 0) and bucket != limits[-1]):
            continue
        point = point_near(rows, bucket, numbers, env)
        shape = Shape(*(value_at(size, point) for size in (batch * step.siblings, m, n, k)))
        large = library and bucket > FEW_ROWS and math.prod(dataclasses.astuple(shape)) >= _LIBRARY_WORK
        measured = tuner(step, point, shape) if tuner else None
        choice = measured or Choice(default_tiling(shape, step.dtype, target), large)
        if found and found[-1][1] == choice:
            found.pop()
        found.append((sympy.Le(rows, bucket), choice))
    return [*found[:-1], (True, found[-1][1])]


def launches(step: Product, choices: list[tuple[Expr, Choice]]) -> list[Launch]:
    """The product; and, where the library runs it but lacks its activation, a step that applies that in place."""
    bare = step if step.activation in _LIBRARY_ACTIVATIONS else dataclasses.replace(step, activation="")
    vendor = library_call(step)
    paths: list[tuple[Expr, KernelCall | Library | None]] = []
    for when, choice in choices:
        if choice.library:
            paths.append((when, vendor))
        paths.append((when, kernel_call(bare if choice.library else step, choice.tiling)))
    found = [Launch(step.name, step.source, step.operands, paths, flops=expr_of(2 * math.prod(sizes(step))))]
    if bare is not step and any(choice.library for _, choice in choices):
        out = dataclasses.replace(step.operands[2], access="rw")
        after = [(when, activation_call(step) if choice.library else None) for when, choice in choices]
        found.append(Launch(step.activation, step.source, [out], list(after), generated=True, follows_library=True))
    return found


def choose(step: Product, env: SizeEnv, target: Target, *, library: bool, tuner: Tuner | None) -> list[Launch]:
    usable = library and target.is_nvidia and library_call(step) is not None
    return launches(step, _choices(step, env, target, library=usable, tuner=tuner))


def before_library(block: list[Step]) -> tuple[Expr, list[Step]]:
    """The condition under which every launch takes a path ahead of any library call, and the steps with only those."""
    conditions: list[Expr] = []
    found: list[Step] = []
    for step in block:
        if isinstance(step, Launch) and any(isinstance(call, Library) for _, call in step.paths):
            paths = list(itertools.takewhile(lambda path: not isinstance(path[1], Library), step.paths))
            if not paths:
                return False, []
            conditions.append(paths[-1][0])
            found.append(dataclasses.replace(step, paths=[*paths[:-1], (True, paths[-1][1])]))
        elif not (isinstance(step, Launch) and step.follows_library):
            found.append(step)
    return expr_of(sympy.And(*conditions)), found
