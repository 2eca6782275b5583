"""The launch of a pointwise, tiled or reducing kernel, with a path for each width of address."""

from __future__ import annotations

from typing import Any

import sympy

from ingot._compiler.launches.calls import Source, index_type
from ingot.launch.call import Constant, KernelCall
from ingot.lower import steps
from ingot.sizes.exprs import blocks_of, value_at


def _call(source: Source, bits: int, rows: int, columns: int, warps: int) -> KernelCall:
    grid = blocks_of(source.extents[0], rows)
    grid = grid * blocks_of(source.extents[1], columns) if source.kernel.kind == "tiled" else grid
    args = (*source.parameters(bits), index_type(bits), Constant(rows), Constant(columns))
    return source.call(args, grid, num_warps=warps, num_stages=1)


def step_of(source: Source, operands: list[steps.Operand]) -> steps.Launch:
    kernel = source.kernel

    def rivals(index: int, point: dict[sympy.Symbol, Any]) -> list[steps.Path]:
        configs = kernel.configs(*(value_at(extent, point) for extent in source.extents))
        return [(True, _call(source, source.widths[index][1], *config)) for config in configs]

    config = kernel.configs(*(extent.hint for extent in kernel.extents))[0]
    paths: list[steps.Path] = [(when, _call(source, bits, *config)) for when, bits in source.widths]
    return steps.Launch(kernel.name, kernel.line, operands, paths, generated=True, rivals=rivals)
