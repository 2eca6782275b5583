"""Other ways to make a launch's call, for the tuner to measure: a user's other configs, and our kernels' tilings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import sympy
from torch.utils._sympy.functions import FloorDiv

from ingot.capture import tape
from ingot.kernels.convolution import convolve_by_product
from ingot.kernels.flash import flash_attention
from ingot.launch.call import KernelCall
from ingot.lower.steps import Path, Rivals
from ingot.sizes.exprs import blocks_of, expr_of, largest

# BLOCK_M, BLOCK_N, warps and stages. Those that outgrow the shared memory drop out when they compile.
_ATTENTION = (
    (16, 64, 4, 3),
    (64, 32, 4, 3),
    (64, 64, 4, 3),
    (64, 128, 4, 3),
    (128, 64, 4, 3),
    (128, 64, 8, 3),
    (128, 128, 8, 3),
)
# BLOCK_P, BLOCK_O, warps and stages.
_CONVOLUTION = ((32, 32, 4, 4), (64, 64, 4, 4), (64, 128, 4, 3), (128, 64, 4, 4), (128, 128, 8, 3), (256, 64, 8, 3))


def _attention(call: KernelCall) -> list[KernelCall]:
    given = call.named()
    if given["q"].type == "*fp32":
        return []
    rows = given["q_len"].value * given["PACK"].value
    heads = FloorDiv(sympy.sympify(call.grid[0]), largest(blocks_of(rows, given["BLOCK_M"].value), 1))
    return [
        call.retiled(
            {"BLOCK_M": m, "BLOCK_N": n, "num_warps": warps, "num_stages": stages},
            (expr_of(heads * blocks_of(rows, m)), *call.grid[1:]),
        )
        for m, n, warps, stages in _ATTENTION
    ]


def _convolution(call: KernelCall) -> list[KernelCall]:
    given = call.named()
    points, outs, groups = (given[name].value for name in ("points", "OUTS", "GROUPS"))
    return [
        call.retiled(
            {"BLOCK_P": p, "BLOCK_O": o, "num_warps": warps, "num_stages": stages},
            (expr_of(blocks_of(points, p) * groups * blocks_of(outs, o)), 1, 1),
        )
        for p, o, warps, stages in _CONVOLUTION
        if o < 2 * max(outs, 32) and given["PRECISION"].value != "ieee"
    ]


_TILINGS: dict[Any, Callable[[KernelCall], list[KernelCall]]] = {
    flash_attention.fn: _attention,
    convolve_by_product.fn: _convolution,
}


def of(record: tape.Launch) -> Rivals | None:
    ours = [_TILINGS.get(call.kernel.fn) if call else None for _, call in record.paths]
    if not record.rivals and not any(ours):
        return None

    def rivals(index: int, point: Any) -> list[Path]:
        tilings, call = ours[index], record.paths[index][1]
        if tilings is None or call is None:
            return list(record.rivals.get(index, ()))
        return [(True, other) for other in tilings(call)]

    return rivals
