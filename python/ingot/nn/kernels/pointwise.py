"""One pass over a matrix: an activation or its gradient, then any of a store, an FP8 cast, its transpose, and sums."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import ingot
from ingot._compiler.kernels.signature import Int, Ptr, Tile
from ingot._compiler.kernels.sizes import Size, at_least, cdiv, dense
from ingot._compiler.triton.anywhere import launch
from ingot.nn.kernels.curves import Activation, apply
from ingot.nn.kernels.scaling import in_range, padded
from ingot.nn.kernels.sums import added_up, partial_sums

_ROWS, _COLUMNS = 64, 64


@triton.jit
def _emit(
    value: Tile, row: Tile, column: Tile, in_columns: Tile, band: Int, out: Ptr, turned: Ptr, sums: Ptr, slot: Ptr,
    inverse: Ptr, rows: Int, turned_rows: Int, out_step: Int, turned_step: Int,
) -> None:  # fmt: skip
    if sums is not None:
        tl.store(sums + band * out_step + column, tl.sum(value, 0, keep_dims=True), in_columns)
    if slot is not None:
        value = in_range(value, slot, inverse, out.dtype.element_ty)
    tl.store(out + row * out_step + column, value, (row < rows) & in_columns)
    if turned is not None:
        # ptxas 12.8 and 12.9 miscompile an FP8 conversion that is stored both packed and byte by byte: they read the
        # bytes before they write them. Adding 0, which no compiler may drop, gives this store a conversion of its own.
        tl.store(turned + column * turned_step + row, value + 0.0, (row < turned_rows) & in_columns)


@triton.jit(do_not_specialize=["rows", "slot"])
def sweep(
    x: Ptr, grad: Ptr, out: Ptr, turned: Ptr, sums: Ptr, slot: Ptr, inverse: Ptr, rows: Int, turned_rows: Int,
    width: Int, out_step: Int, turned_step: Int,
    CURVE: tl.constexpr, GATED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`width` is that of the activation's result. Every curve and gradient is 0 where the loads are masked."""
    across = tl.cdiv(width, COLUMNS)
    band = (tl.program_id(0) // across).to(tl.int64)
    row = band * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    in_columns = column < width
    inside = (row < rows) & in_columns
    x += row * (2 * width if GATED else width) + column
    a = tl.load(x, inside, 0.0).to(tl.float32)
    b = tl.load(x + width, inside, 0.0).to(tl.float32) if GATED else a
    value, by_a, by_b = apply(a, b, CURVE, GATED, ALPHA, LIMIT)
    if grad is not None:
        dy = tl.load(grad + row * width + column, inside, 0.0).to(tl.float32)
        value = dy * by_a
    _emit(
        value, row, column, in_columns, band, out, turned, sums, slot, inverse, rows, turned_rows, out_step, turned_step
    )
    if GATED and grad is not None:
        _emit(
            dy * by_b, row, column + width, in_columns, band, out, turned, sums, slot, inverse, rows, turned_rows,
            out_step, turned_step,
        )  # fmt: skip


def _bands(rows: Size) -> Size:
    """At least one, so that sums and an inverse scale are written for an empty batch too."""
    return at_least(cdiv(rows, _ROWS), 1)


def _result_width(x: Tensor, grad: Tensor | None, kind: Activation) -> Size:
    return x.shape[-1] // 2 if kind.gated and grad is None else x.shape[-1]


def _sweep(
    x: Tensor, grad: Tensor | None, kind: Activation, out: Tensor, out_step: Size, sums: Tensor | None = None,
    turned: Tensor | None = None, slot: Tensor | None = None, inverse: Tensor | None = None,
) -> None:  # fmt: skip
    """`sums` has the same distance between its rows as `out`."""
    rows, width = math.prod(x.shape[:-1]), _result_width(x, None, kind)
    turned_rows, turned_step = (0, 0) if turned is None else (turned.shape[1], turned.stride(0))
    launch(
        sweep, (_bands(rows) * cdiv(width, _COLUMNS),), dense(x), None if grad is None else dense(grad), out, turned,
        sums, slot, inverse, rows, turned_rows, width, out_step, turned_step,
        CURVE=kind.curve, GATED=kind.gated, ALPHA=kind.alpha, LIMIT=kind.limit, ROWS=_ROWS, COLUMNS=_COLUMNS,
        num_warps=8 if kind.gated else 4,
    )  # fmt: skip


@ingot.op("ingot::activation")
def activation(x: Tensor, curve: str, gated: bool, alpha: float, limit: float) -> Tensor:
    kind = Activation(curve, gated, alpha, limit)
    out = x.new_empty((*x.shape[:-1], _result_width(x, None, kind)))
    _sweep(x, None, kind, out, out.shape[-1])
    return out


@ingot.op("ingot::activation_backward")
def activation_backward(
    grad: Tensor, x: Tensor, curve: str, gated: bool, alpha: float, limit: float, summed: bool
) -> tuple[Tensor, Tensor]:
    """The gradient of `x` and, if asked, its sum over the rows, which is the gradient of a bias within `x`."""
    out = x.new_empty(x.shape)
    sums = partial_sums(_bands(math.prod(x.shape[:-1])), x.shape[-1], x) if summed else None
    _sweep(x, grad, Activation(curve, gated, alpha, limit), out, x.shape[-1], sums)
    return out, x.new_empty(0) if sums is None else added_up(sums, x)


@ingot.op("ingot::cast_fp8", mutates=("state",))
def cast_fp8(
    parts: list[Tensor], dim: int, grad: Tensor | None, curve: str, gated: bool, alpha: float, limit: float,
    state: Tensor, slot: int, dtype: torch.dtype, transposed: bool, summed: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Casts the activation of matrices joined along `dim`; with `grad`, the gradient of the one matrix given.

    Gives the cast, its padded transpose, the inverse of its scale, and the sum of the rows before rounding. What was
    not asked for is empty. Matrices joined along their rows have no sums, and must need no padding.
    """
    kind, first = Activation(curve, gated, alpha, limit), parts[0]
    sizes = [_result_width(part, grad, kind) if dim else part.shape[0] for part in parts]
    rows, width = (first.shape[0], sum(sizes)) if dim else (sum(sizes), _result_width(first, grad, kind))
    out = first.new_empty((rows, width), dtype=dtype)
    turned = out.new_empty((width, padded(rows)) if transposed else 0)
    sums = partial_sums(_bands(rows), width, first) if summed else None
    inverse, scale = state.new_empty(()), state[slot]

    def shares(whole: Tensor | None, axis: int) -> Sequence[Any]:
        return [whole] * len(parts) if whole is None or len(parts) == 1 else whole.split_with_sizes(sizes, axis)

    for part, own, own_sums, own_turned in zip(
        parts, shares(out, dim), shares(sums, -1), shares(turned if transposed else None, 1 - dim)
    ):
        _sweep(part, grad, kind, own, width, own_sums, own_turned, scale, inverse)
    return out, turned, inverse, first.new_empty(0) if sums is None else added_up(sums, first)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.kind = inputs[1:]


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return activation_backward(grad, ctx.saved_tensors[0], *Activation(*ctx.kind), False)[0], None, None, None, None


activation.register_autograd(_gradient, setup_context=_remember)
