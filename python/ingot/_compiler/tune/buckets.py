"""The sizes at which a launch is measured, and the paths that give each size the choice made nearest to it."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import sympy

from ingot._compiler.plan.steps import Launch, Library, Path
from ingot._compiler.plan.tilings import point_near
from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.sizes.exprs import Expr, expr_of, symbols_of, value_at
from ingot._compiler.triton.call import KernelCall
from ingot._compiler.tune.trial import OWN, Point, Trial, buffers_of

_SMALLEST = 16
# Where a size has no upper bound, buckets go on to this, or to so many times the example.
_OPEN_END, _OPEN_FACTOR = 4096, 16
_MOST_BYTES = 2 << 30
_UNKNOWN_SIZE = 256
# The choice of the bucket before is kept when it is this close, which saves kernels and changes of kernel.
_FAMILIAR, _NOISE_MICROSECONDS = 1.04, 0.05
# A library must win clearly: it is slow to open, and a graph that holds its call serves only one size.
_LIBRARY_FACTOR, _LIBRARY_MICROSECONDS = 1.05, 5.0


def numbers_of(step: Launch) -> list[Expr]:
    calls = [call for _, call in step.paths if isinstance(call, KernelCall)]
    regions = [n for o in step.operands if o.region for n in (*o.region.sizes, *o.region.strides)]
    places = [n for operand in step.operands for n in (operand.offset, operand.buffer.bytes)]
    return [*(when for when, _ in step.paths), *(n for call in calls for n in call.numbers()), *regions, *places]


def example_point(step: Launch, env: SizeEnv) -> Point:
    return {symbol: env.point.get(symbol, _UNKNOWN_SIZE) for symbol in symbols_of(*numbers_of(step))}


def size_of(step: Launch, env: SizeEnv) -> Expr:
    """What grows with the launch's work: its largest buffer that varies, less any constant factor."""
    point = example_point(step, env)
    varying = [buffer.bytes for buffer in buffers_of(step) if symbols_of(buffer.bytes)]
    if not varying:
        return expr_of(sympy.Mul(*(symbol for symbol in env.point if symbol in point)))
    largest = max(varying, key=lambda size: (value_at(size, point), str(size)))
    return expr_of(sympy.expand(largest).as_content_primitive()[1])


def path_at(step: Launch, point: Point) -> int | None:
    """The path that these sizes take, if it launches a kernel."""
    index = next((i for i, (when, _) in enumerate(step.paths) if value_at(when, point)), None)
    call = None if index is None else step.paths[index][1]
    return index if isinstance(call, KernelCall) and all(value_at(n, point) > 0 for n in call.grid) else None


def _admitted(point: Point, env: SizeEnv) -> bool:
    whole = env.point | point
    conditions = [env.replace(c) for c in (*(c.expr for c in env.conditions), *(guard.expr for guard in env.guards))]
    return all(value_at(condition, whole) for condition in conditions if symbols_of(condition) <= whole.keys())


def points(step: Launch, env: SizeEnv) -> list[Point]:
    """Sizes that the variant serves: the example's, and one set near each power of two."""
    size, example = size_of(step, env), example_point(step, env)
    seen = value_at(size, example)
    # Nobody has promised that a user's kernel stays inside its tensors beyond the example.
    high = env.bounds(size)[1] or (max(_OPEN_END, _OPEN_FACTOR * seen) if step.generated else seen)
    found = {_octave(seen): example}
    for power in range(_SMALLEST.bit_length() - 1, (high - 1).bit_length() + 1) if symbols_of(size) else ():
        moved = point_near(size, 1 << power, [], env)
        point = example | {symbol: value for symbol, value in moved.items() if symbol in env.point}
        light = sum(value_at(buffer.bytes, point) for buffer in buffers_of(step)) <= _MOST_BYTES
        if light and value_at(size, point) <= high and _admitted(point, env):
            found.setdefault(_octave(value_at(size, point)), point)
    return [point for _, point in sorted(found.items())]


def _octave(size: int) -> int:
    return round(math.log2(max(size, _SMALLEST)))


def _winner(trial: Trial, times: dict[str, float], familiar: str) -> list[str]:
    """The labels to try in turn: the fastest kernel, after the library if that is clearly faster still."""
    known = {name: time for name, time in times.items() if name in trial.candidates}
    vendors = [name for name in known if isinstance(trial.candidates[name][1], Library)]
    kernels = {name: time for name, time in known.items() if name not in vendors} or {OWN: 0.0}
    best = min(kernels, key=lambda name: (kernels[name], name))
    close = [n for n in (familiar, OWN) if kernels.get(n, math.inf) <= kernels[best] * _FAMILIAR + _NOISE_MICROSECONDS]
    ahead = [name for name in vendors if known[name] * _LIBRARY_FACTOR + _LIBRARY_MICROSECONDS < kernels[best]]
    return [*ahead, (*close, best)[0]]


def _conditions(names: list[str], trial: Trial) -> list[Expr]:
    return [trial.candidates[name][0] for name in names]


def decided(step: Launch, env: SizeEnv, measured: list[tuple[Trial, dict[str, Any]]]) -> Launch:
    size = size_of(step, env)
    paths: list[Path] = []
    for index, (condition, own) in enumerate(step.paths):
        mine = sorted((m for m in measured if m[0].index == index), key=lambda m: value_at(size, m[0].point))
        sizes = [value_at(size, trial.point) for trial, _ in mine]
        # Each range of sizes, up to its upper end, with the labels that serve it.
        ranges: list[tuple[Expr, list[str], Trial]] = []
        for position, (trial, times) in enumerate(mine):
            names = _winner(trial, times, ranges[-1][1][-1] if ranges else OWN)
            if ranges and ranges[-1][1] == names and _conditions(*ranges[-1][1:]) == _conditions(names, trial):
                ranges.pop()
            last = position == len(mine) - 1
            ranges.append((last or sympy.Le(size, math.isqrt(sizes[position] * sizes[position + 1])), names, trial))
        chosen = [(end, *trial.candidates[name]) for end, names, trial in ranges for name in names]
        paths += [(expr_of(sympy.And(condition, end, when)), call) for end, when, call in chosen]
        if not chosen or chosen[-1][1] is not True:
            paths.append((condition, own))
    return dataclasses.replace(step, paths=paths, candidates=None, shortcuts=0)
