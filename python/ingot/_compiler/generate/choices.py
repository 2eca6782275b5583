"""Chooses a tiling or the library for each range of a matmul's row counts: by the tuner, or else by a rule on sizes."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING

import sympy
import torch

from ingot._compiler.plan import tilings
from ingot._compiler.plan.tilings import Choice, Shape, Tiling
from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.sizes.exprs import Expr, expr_of, symbols_of, value_at
from ingot._compiler.triton.targets import Target

if TYPE_CHECKING:
    from ingot._compiler.generate.matmul import Matmul

# Upper ends of ranges of row counts. A batch of images has many rows for each item, and needs more ranges.
_UNTUNED_BUCKETS = (32, 256, 4096)
_UNTUNED_IMAGE_BUCKETS, _IMAGE_BUCKETS = (1024, 16384, 65536), (65536, 262144)
# Untuned, the library takes over at this many multiply-adds. Opening it costs far more than a small matmul saves.
# Where sizes vary and the template has tensor descriptors, it must also make up for a query at each new size.
_LIBRARY_WORK, _VARYING_LIBRARY_WORK = 1 << 30, 1 << 37
# Below this depth, to pass over the result again would cost more than the library gains.
_LIBRARY_DEPTH = 2048
# Up to this depth a tile's time is mostly its epilogue's, which only a second program on the same SM can hide.
_SHALLOW = 256
# From this depth on, a split surely repays its second launch.
_DEEP = 16384
# A range grows into the next only for such a gain, as a factor and in microseconds, since it makes one more size class.
_CLEARLY, _WORTH_A_RANGE = 1.1, 0.5
_WIDE = Tiling(128, 256, 64, 8, 3, tma=True)


def default_tiling(step: Matmul, shape: Shape, target: Target) -> Tiling:
    if step.suits_lines(shape, target):
        return step.fitted(tilings.of_lines(shape, *((16384, 2) if step.unpacks else (8192, 4))))
    if target.is_cpu:
        # The CPU device's matmul takes such a right operand straight from memory. It is fast from 64 columns a sum.
        in_place = step.code.heavy.loads_right and step.dtype in (torch.float32, torch.bfloat16, torch.float16)
        tiling = tilings.in_place(shape) if in_place else tilings.default_tiling(shape, step.dtype, target)
        # Each field is a product of its own, which ends with a sum across a vector for each column.
        depth = tiling.k if step.fields == 1 else step.fields * (32 if shape.k // step.fields % 64 else 64)
        # Its loaders and its epilogue pass over masked rows too.
        rows = 2 if step.code.extents[1] in (1, 2) else tiling.m
        return step.fitted(dataclasses.replace(tiling, m=rows, n=tiling.n * step.sides, k=depth))
    tiling = step.fitted(tilings.default_tiling(shape, step.dtype, target))
    if tiling.m == tiling.n == 128 and shape.k <= _SHALLOW:
        tiling = dataclasses.replace(tiling, n=64)
    if not (tiling.m == 128 and step.siblings == 1 and step.suits_tma(target)):
        return tiling
    if step.dtype.itemsize == 2 and tiling.n == 128 and shape.m * shape.n >= 0.9 * target.sm_count * _WIDE.m * _WIDE.n:
        return step.fitted(dataclasses.replace(_WIDE, programs=target.sm_count))
    return dataclasses.replace(tiling, tma=True)


def _by_rule(step: Matmul, shape: Shape, target: Target, *, splits: bool) -> Choice:
    ends, tiling = step.code.heavy.library, default_tiling(step, shape, target)
    least = _VARYING_LIBRARY_WORK if step.suits_tma(target) and symbols_of(*step.extents) else _LIBRARY_WORK
    large = shape.batch * shape.m > tilings.FEW_ROWS and math.prod(dataclasses.astuple(shape)) >= least
    if step.name == "matmul" and step.library and large and ends and (ends[-1] or shape.k >= _LIBRARY_DEPTH):
        return Choice(tiling, library=True)
    if splits and shape.k >= _DEEP and not target.is_cpu and not step.suits_lines(shape, target):
        coarse = step.fitted(
            Tiling(tilings.fit(shape.m, 64), tilings.fit(shape.n, 64), 128 // max(step.dtype.itemsize, 2))
        )
        tiling = found if (found := tilings.split(coarse, shape, target)) != coarse else tiling
    return Choice(tiling)


def by_rows(step: Matmul, env: SizeEnv, target: Target, tuner: tilings.Tuner | None) -> list[tuple[Expr, Choice]]:
    batch, m, n, k, taps = step.extents
    rows, others = (m, batch * n) if step.name == "convolution" else (expr_of(batch * m), n)
    low, high = env.bounds(rows)
    if rows in step.within:
        least, most = step.within[rows]
        low, high = max(low or 0, least), min(filter(None, (high, most)), default=None)
    images = step.name == "convolution" or sympy.sympify(rows).as_coeff_Mul()[0] > 1
    more = [end for end in (_IMAGE_BUCKETS if tuner else _UNTUNED_IMAGE_BUCKETS) if images and end < 4 * (high or end)]
    more += [1] if step.has_few_rows and not target.is_cpu else []
    limits = sorted({*(tilings.buckets(rows, env) if tuner else _UNTUNED_BUCKETS), *more})
    # Each range's last count of rows and its choice; and how far the last choice could go on at the same speed.
    found: list[tuple[int, Choice]] = []
    reach = 0
    for before, bucket in zip((-1, *limits), limits):
        if (high is not None and before >= high) or (bucket < (low or 0) and bucket != limits[-1]):
            continue
        point = tilings.point_near(rows, bucket, step.numbers, env)
        shape = Shape(*(value_at(size, point) for size in (batch * step.siblings, m, n, k * taps)))
        # The room for a split's parts is fixed, so its range must have an end.
        most = high if bucket == limits[-1] else min(bucket, high or bucket)
        splits = step.can_split and most is not None and most <= 2 * shape.batch * shape.m and isinstance(others, int)
        measured = tuner(step, point, shape, splits) if tuner and step.reaches else None
        choice = measured or _by_rule(step, shape, target, splits=splits)
        if choice.tiling.splits > 1:
            choice = dataclasses.replace(choice, parts=(most or 0) * others * choice.tiling.splits)
        if found and (found[-1][1].tiling, found[-1][1].library) == (choice.tiling, choice.library):
            found.pop()
        elif (
            found
            and reach > before
            and choice.took
            and (found[-1][1].took or math.inf) * _CLEARLY + _WORTH_A_RANGE < choice.took
        ):
            found[-1] = min(reach, bucket), found[-1][1]
        found.append((bucket, choice))
        plain = measured and not (target.is_cpu or choice.library or choice.parts or choice.tiling.m == 1)
        whole = rows == m and isinstance(others, int) and shape.m * shape.n > 0
        reach = tilings.rows_at_no_cost(choice.tiling, shape, target) if plain and whole else 0
    return [*((sympy.Le(rows, end), choice) for end, choice in found[:-1]), (True, found[-1][1])]
