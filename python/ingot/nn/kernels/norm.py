"""LayerNorm, and RMSNorm where there is no bias, over the last axis. A program holds whole rows."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import ingot
from ingot._compiler.kernels.signature import Float, Int, Ptr
from ingot._compiler.kernels.sizes import at_least, cdiv, dense, power_over
from ingot._compiler.triton.anywhere import launch
from ingot.nn.kernels.scaling import in_range, padded_transpose
from ingot.nn.kernels.sums import added_up, partial_sums

MAX_WIDTH = 65536
_TILE = 2048
# Two for each multiprocessor of a large GPU. More would add partial sums and no bandwidth.
_BACKWARD_PROGRAMS = 256
_STAGED_BYTES = 24576


@triton.jit(do_not_specialize=["rows", "slot"])
def normalize(
    x: Ptr, addend: Ptr, weight: Ptr, bias: Ptr, out: Ptr, stats: Ptr, total: Ptr, cast: Ptr, slot: Ptr, inverse: Ptr,
    rows: Int, eps: Float, WIDTH: tl.constexpr, ZERO_CENTERED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
    value = tl.load(x + at, inside, 0.0).to(tl.float32)
    gain = tl.load(weight + column, column < WIDTH, 0.0)
    if addend is not None:
        # Backward sees only the rounded sum, so the statistics must be those of that.
        rounded = (value + tl.load(addend + at, inside, 0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + at, rounded, inside)
        value = rounded.to(tl.float32)
    mean = tl.zeros([ROWS, 1], tl.float32)
    if bias is not None:
        mean = tl.sum(value, 1, keep_dims=True) / WIDTH
        value = tl.where(column < WIDTH, value - mean, 0.0)
    rstd = tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / WIDTH + eps)
    value *= rstd * (gain.to(tl.float32) + 1.0 if ZERO_CENTERED else gain.to(tl.float32))
    if bias is not None:
        value += tl.load(bias + column, column < WIDTH, 0.0).to(tl.float32)
    if out is not None:
        tl.store(out + at, value, inside)
    if cast is not None:
        tl.store(cast + at, in_range(tl.where(inside, value, 0.0), slot, inverse, cast.dtype.element_ty), inside)
    tl.store(stats + 2 * row, mean, row < rows)
    tl.store(stats + 2 * row + 1, rstd, row < rows)


@triton.jit(do_not_specialize=["rows"])
def normalize_backward(
    grad: Ptr, x: Ptr, weight: Ptr, stats: Ptr, extra: Ptr, out: Ptr, weight_sums: Ptr, bias_sums: Ptr, rows: Int,
    WIDTH: tl.constexpr, ZERO_CENTERED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """One pass gives the input's gradient, plus `extra`, and this program's share of the parameters'."""
    column = tl.arange(0, BLOCK)[None, :]
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    if ZERO_CENTERED:
        gain += 1.0
    weight_sum = tl.zeros([ROWS, BLOCK], tl.float32)
    bias_sum = tl.zeros([ROWS, BLOCK], tl.float32)
    for block in tl.range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0), num_stages=STAGES):
        row = tl.cast(block, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
        dy = tl.load(grad + at, inside, 0.0).to(tl.float32)
        value = tl.load(x + at, inside, 0.0).to(tl.float32)
        if extra is not None:
            added = tl.load(extra + at, inside, 0.0)
        rstd = tl.load(stats + 2 * row + 1, row < rows, 0.0)
        if bias_sums is not None:
            value -= tl.load(stats + 2 * row, row < rows, 0.0)
            bias_sum += dy
        value *= rstd
        weight_sum += dy * value
        dy *= gain
        dx = dy - value * (tl.sum(dy * value, 1, keep_dims=True) / WIDTH)
        if bias_sums is not None:
            dx -= tl.sum(dy, 1, keep_dims=True) / WIDTH
        dx *= rstd
        if extra is not None:
            dx += added.to(tl.float32)
        tl.store(out + at, dx, inside)
    mine = tl.program_id(0) * WIDTH + column
    tl.store(weight_sums + mine, tl.sum(weight_sum, 0, keep_dims=True), column < WIDTH)
    if bias_sums is not None:
        tl.store(bias_sums + mine, tl.sum(bias_sum, 0, keep_dims=True), column < WIDTH)


def _tiling(weight: Tensor) -> dict[str, int]:
    width = int(weight.shape[0])
    block = power_over(width)
    rows = max(1, _TILE // block)
    return {"WIDTH": width, "ROWS": rows, "BLOCK": block, "num_warps": min(16, rows * block // 512)}


def _normalize(
    x: Tensor, addend: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, zero_centered_gamma: bool,
    out: Tensor | None, fp8: tuple[Tensor | None, ...] = (None, None, None),
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Fills `out` and the FP8 results. Gives each row's mean and 1/deviation, and the sum, if there is an addend."""
    tiling, rows = _tiling(weight), math.prod(x.shape[:-1])
    stats = x.new_empty((*x.shape[:-1], 2), dtype=torch.float32)
    total = x.new_empty(0 if addend is None else x.shape)
    launch(
        normalize, (at_least(cdiv(rows, tiling["ROWS"]), 1),),
        *(None if t is None else dense(t) for t in (x, addend, weight, bias)), out, stats,
        None if addend is None else total, *fp8, rows, eps, ZERO_CENTERED=zero_centered_gamma, **tiling,
    )  # fmt: skip
    return stats, total


@ingot.op("ingot::norm")
def norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered_gamma: bool
) -> tuple[Tensor, Tensor]:
    out = x.new_empty(x.shape)
    return out, _normalize(x, None, weight, bias, eps, zero_centered_gamma, out)[0]


@ingot.op("ingot::add_norm")
def add_norm(
    x: Tensor, addend: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered_gamma: bool
) -> tuple[Tensor, Tensor, Tensor]:
    out = x.new_empty(x.shape)
    return out, *_normalize(x, addend, weight, bias, eps, zero_centered_gamma, out)


@ingot.op("ingot::norm_fp8", mutates=("state",))
def norm_fp8(
    x: Tensor, addend: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, zero_centered_gamma: bool,
    state: Tensor, keep: bool, transposed: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """As `add_norm` of a matrix, then the result in e4m3, its padded transpose, and the inverse of its scale.

    What was not asked for is empty. A program has too few rows to write columns, so the transpose is a second launch.
    """
    out = x.new_empty(x.shape if keep else 0)
    cast, inverse = x.new_empty(x.shape, dtype=torch.float8_e4m3fn), state.new_empty(())
    fp8 = cast, state[0], inverse
    stats, total = _normalize(x, addend, weight, bias, eps, zero_centered_gamma, out if keep else None, fp8)
    return out, stats, total, cast, padded_transpose(cast) if transposed else cast.new_empty(0), inverse


@ingot.op("ingot::norm_backward")
def norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, stats: Tensor, extra: Tensor | None, centered: bool,
    zero_centered_gamma: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of the input, with `extra` added, of the weight, and of the bias, which is empty for RMSNorm."""
    tiling, rows = _tiling(weight), math.prod(x.shape[:-1])
    programs = at_least(torch.sym_min(cdiv(rows, tiling["ROWS"]), _BACKWARD_PROGRAMS), 1)
    out = x.new_empty(x.shape)
    weight_sums = partial_sums(programs, weight.shape[0], weight)
    bias_sums = partial_sums(programs, weight.shape[0], weight) if centered else None
    staged = 3 * tiling["ROWS"] * tiling["BLOCK"] * x.element_size()
    launch(
        normalize_backward, (programs,), *(None if t is None else dense(t) for t in (grad, x, weight, stats, extra)),
        out, weight_sums, bias_sums, rows, ZERO_CENTERED=zero_centered_gamma,
        STAGES=1 + min(2, 2 * _STAGED_BYTES // staged), **tiling,
    )  # fmt: skip
    return out, added_up(weight_sums, weight), weight.new_empty(0) if bias_sums is None else added_up(bias_sums, weight)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, _, ctx.zero_centered_gamma = inputs
    ctx.centered = bias is not None
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, weight, output[1])


def _gradients(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 5
    x, weight, stats = ctx.saved_tensors
    dx, dweight, dbias = norm_backward(grad, x, weight, stats, None, ctx.centered, ctx.zero_centered_gamma)
    return dx, dweight, dbias if ctx.centered else None, None, None


norm.register_autograd(_gradients, setup_context=_remember)
