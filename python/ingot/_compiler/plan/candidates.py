"""Other ways to make a launch's call, for the tuner to measure: a user's configs, our own tilings, and cuDNN."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ingot._compiler.capture import tape
from ingot._compiler.kernels.convolution import convolve_by_product
from ingot._compiler.kernels.flash import flash_attention
from ingot._compiler.plan import cudnn
from ingot._compiler.plan.steps import Path, Rivals
from ingot._compiler.plan.work import head_groups
from ingot._compiler.sizes.exprs import blocks_of, expr_of
from ingot._compiler.triton.call import KernelCall

# BLOCK_M, BLOCK_N, warps and stages. Those that outgrow the shared memory drop out when they compile.
_ATTENTION = (
    (16, 64, 4, 3),
    (64, 32, 4, 3),
    (64, 64, 4, 3),
    (64, 128, 4, 3),
    (128, 64, 4, 3),
    (128, 64, 8, 3),
)
# BLOCK_P, BLOCK_O, warps and stages.
_CONVOLUTION = ((32, 32, 4, 4), (64, 64, 4, 4), (64, 128, 4, 3), (128, 64, 4, 4), (128, 128, 8, 3), (256, 64, 8, 3))


def _attention(call: KernelCall, point: Any) -> list[Path]:
    v = call.values()
    if v["q"].type == "*fp32":
        return []
    tilings = [
        call.retiled(
            {"BLOCK_M": m, "BLOCK_N": n, "num_warps": warps, "num_stages": stages},
            (expr_of(head_groups(call) * blocks_of(v["q_len"] * v["PACK"], m)), *call.grid[1:]),
        )
        for m, n, warps, stages in _ATTENTION
    ]
    return [*((True, tiling) for tiling in tilings), *cudnn.attention(call, point)]


def _convolution(call: KernelCall, _: Any) -> list[Path]:
    v = call.values()
    tilings = [
        call.retiled(
            {"BLOCK_P": p, "BLOCK_O": o, "num_warps": warps, "num_stages": stages},
            (expr_of(blocks_of(v["points"], p) * v["GROUPS"] * blocks_of(v["OUTS"], o)), 1, 1),
        )
        for p, o, warps, stages in _CONVOLUTION
        if o < 2 * max(v["OUTS"], 32) and v["PRECISION"] != "ieee"
    ]
    return [*((True, tiling) for tiling in tilings), *cudnn.convolution(call)]


_OURS: dict[Any, Callable[[KernelCall, Any], list[Path]]] = {
    flash_attention: _attention,
    convolve_by_product: _convolution,
}


def _rivals(record: tape.Launch, index: int, point: Any) -> list[Path]:
    call = record.paths[index][1]
    return _OURS[call.kernel](call, point) if call and call.kernel in _OURS else list(record.rivals.get(index, ()))


def of(record: tape.Launch) -> Rivals | None:
    ours = any(call and call.kernel in _OURS for _, call in record.paths)
    return functools.partial(_rivals, record) if ours or record.rivals else None
