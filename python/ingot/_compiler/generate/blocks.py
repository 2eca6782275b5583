"""The launch of a pointwise, tiled or reducing kernel, with a path for each width of address."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import sympy

from ingot._compiler import _ir
from ingot._compiler.generate.calls import Source, index_type
from ingot._compiler.plan import steps
from ingot._compiler.sizes.exprs import blocks_of, expr_of, value_at
from ingot._compiler.triton.call import Constant, KernelCall
from ingot._compiler.triton.targets import Target

# How many times the example's size the largest is taken to be: if it has no bound, and at most.
_OPEN_FACTOR, _MOST_FACTOR = 64, 1024
_HUGE = 2**31
# Beyond so many rows, a tuned plan's reduction takes the config for the largest size.
_MANY_ROWS = 4096


def _call(source: Source, bits: int, rows: int, columns: int, warps: int) -> KernelCall:
    grid = blocks_of(source.extents[0], rows)
    grid = grid * blocks_of(source.extents[1], columns) if source.kernel.kind == "tiled" else grid
    args = (*source.parameters(bits), index_type(bits), Constant(rows), Constant(columns))
    return source.call(args, grid, num_warps=warps, num_stages=1)


def _typical(source: Source, extent: _ir.Index) -> int:
    """One config serves most sizes, so it is chosen for one between the example's and the largest."""
    seen, high = max(extent.hint, 1), source.sizes.env.bounds(source.sizes.expr(extent))[1]
    return math.isqrt(seen * min(_OPEN_FACTOR * seen if high is None else high, _MOST_FACTOR * seen))


def step_of(source: Source, operands: list[steps.Operand]) -> steps.Launch:
    kernel = source.kernel

    def candidates(index: int, point: dict[sympy.Symbol, Any]) -> list[steps.Path]:
        configs = kernel.configs(*(value_at(extent, point) for extent in source.extents))
        return [(True, _call(source, source.widths[index][1], *config)) for config in configs]

    rows, columns = (_typical(source, extent) for extent in kernel.extents)
    # A second path serves only huge sizes, at which blocks of few rows could be too many for a grid.
    most = min(source.sizes.env.bounds(source.extents[0])[1] or _HUGE, _HUGE)
    paths: list[steps.Path] = [
        (when, _call(source, bits, *kernel.configs(count, columns)[0]))
        for (when, bits), count in zip(source.widths, (rows, most))
    ]

    def for_target(target: Target, tuned: bool) -> steps.Launch:
        count, (narrow, bits), largest = source.extents[0], source.widths[0], kernel.configs(most, columns)[0]
        varies = (source.sizes.env.bounds(count)[0] or 0) <= _MANY_ROWS < most
        if not (tuned and target.is_nvidia and varies) or largest == kernel.configs(rows, columns)[0]:
            return launch
        many = expr_of(sympy.And(narrow, sympy.Gt(count, _MANY_ROWS)))
        return launch.with_shortcuts([(many, _call(source, bits, *largest))])

    launch = steps.Launch(kernel.name, kernel.line, operands, paths, generated=True, candidates=candidates)
    return dataclasses.replace(launch, for_target=for_target) if kernel.kind == "reduction" else launch
