"""The launch of the attention template, and the other tilings that the tuner may try."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import sympy

from ingot._compiler.generate import libraries
from ingot._compiler.generate.calls import Source, extent, index_type
from ingot._compiler.kernels.attention import MAX_HEAD
from ingot._compiler.plan import steps
from ingot._compiler.plan.tilings import fit
from ingot._compiler.sizes.exprs import Expr, blocks_of, expr_of, largest, quotient
from ingot._compiler.triton.call import Constant, KernelCall, Leaf

# Queries and keys in a block, warps and stages.
_Tiling = tuple[int, int, int, int]
# Those that outgrow the shared memory drop out when they compile.
_TILINGS = ((16, 64, 4, 3), (64, 32, 4, 3), (64, 64, 4, 3), (64, 128, 4, 3), (128, 64, 4, 3), (128, 64, 8, 3))


def _cpu_tiling(source: Source) -> _Tiling:
    """The scores of a block fill the first cache."""
    queries, keys = (source.sizes.env.bounds(source.extents[index])[1] or 128 for index in (1, 4))
    return fit(queries, 64), fit(keys, 128), 4, 1


def _default_tiling(source: Source) -> _Tiling:
    """It keeps the kernel within 100 KB of shared memory."""
    _, queries, dv, d, _ = source.extents
    width, operands = max(d, dv), source.heavy.operands
    if operands[0][0] == "float32":
        rows, step, stages = 32, 32 if width <= 64 else 16, 2
    elif width <= 64:
        rows, step, stages = 64, 64, 3
    elif width <= 128:
        rows, step, stages = (128, 64, 2) if len(operands) == 3 else (64, 32, 3)
    else:
        rows, step, stages = 32, 32, 2
    most = source.sizes.env.bounds(queries)[1]
    rows = rows if most is None else fit(most, rows)
    return rows, step, 8 if rows == 128 else 4, stages


def _call(source: Source, bits: int, rows: int, step: int, warps: int, stages: int) -> KernelCall:
    heavy, (matrices, queries, dv, d, keys) = source.heavy, source.extents
    extra = [dtype for dtype, _, _ in heavy.operands[3:]]
    constants = {
        "PRECISION": "ieee" if heavy.exact else "tf32",
        "SCALE": heavy.scale,
        "NATURAL": bool(extra) and extra[0] != "bool",
        "CAUSAL": bool(heavy.diagonal),
        "D": d,
        "DV": dv,
        "DEPTH": fit(d, MAX_HEAD),
        "COLUMNS": fit(dv, MAX_HEAD),
        "ROWS": rows,
        "STEP": step,
    }
    more: dict[str, Leaf] = {
        "query_count": extent(queries, bits, align=False),
        "key_count": extent(keys, bits, align=bool(extra)),
        "diagonal": extent(source.sizes.expr(heavy.diagonal[0]) if heavy.diagonal else 0, bits, align=False),
        "INDEX": index_type(bits),
        **{name: Constant(value) for name, value in constants.items()},
    }
    optional = (name if index < len(extra) else "None" for index, name in enumerate(("mask", "factor")))
    return source.through(
        "attention", f"query, keys, values, {', '.join(optional)}, finish", source.parameters(bits), more,
        matrices * blocks_of(queries, rows), num_warps=warps, num_stages=stages,
        # To keep a subnormal weight would take each exponential three more instructions.
        enable_reflect_ftz=True,
    )  # fmt: skip


def _flops(source: Source) -> Expr:
    matrices, queries, dv, d, keys = source.extents
    pairs = queries * keys
    for diagonal in map(source.sizes.expr, source.heavy.diagonal):
        # The hidden pairs are a triangle, less the parts of it that stick out past the last query and the first key.
        side = largest(keys - 1 - diagonal, 0)
        triangles = side, largest(side - queries, 0), largest(side - keys, 0)
        whole, below, before = (quotient(n * (n + 1), 2) for n in triangles)
        pairs = largest(pairs - (whole - below - before), 0)
    return expr_of(2 * matrices * pairs * (d + dv))


def step_of(source: Source, operands: list[steps.Operand]) -> steps.Launch:
    def candidates(index: int, point: dict[sympy.Symbol, Any]) -> list[steps.Path]:
        if source.heavy.operands[0][0] == "float32":
            return []
        tilings: list[steps.Path] = [(True, _call(source, source.widths[index][1], *tiling)) for tiling in _TILINGS]
        return [*tilings, *libraries.attention(source, point)]

    def paths(tiling: Callable[[Source], _Tiling]) -> list[steps.Path]:
        return [(when, _call(source, bits, *tiling(source))) for when, bits in source.widths]

    launch = steps.Launch("attention", source.kernel.line, operands, paths(_default_tiling), flops=_flops(source))
    return dataclasses.replace(launch, candidates=candidates, on_cpu=lambda: paths(_cpu_tiling))
