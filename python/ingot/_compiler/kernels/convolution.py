"""Convolution of every rank, plain or transposed: an implicit matrix product, or a direct sum for narrow groups."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ingot._compiler.kernels.signature import Int, Ptr, Tile
from ingot._compiler.kernels.sizes import block_for, cdiv, dense, empty_image, is_channels_last, known, require
from ingot._compiler.kernels.table import form
from ingot._compiler.triton.targets import CPU

aten = torch.ops.aten
_DIRECT_BLOCK = 512


@triton.jit
def _source(
    at: Tile, tap: Tile, size: Int, STRIDE: tl.constexpr, PAD: tl.constexpr, GAP: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tuple[Tile, Tile]:
    """Along one axis: the input position that a tap brings to an output position, and whether there is one."""
    if TRANSPOSED:
        spread = at + PAD - tap * GAP
        source = spread // STRIDE
        found = (spread >= 0) & (spread % STRIDE == 0) & (source < size)
    else:
        source = at * STRIDE - PAD + tap * GAP
        found = (source >= 0) & (source < size) if PAD > 0 else tl.full(source.shape, True, tl.int1)
    return source.to(tl.int64), found


@triton.jit(do_not_specialize=["points", "depth", "height", "width", "out_h", "out_w"])
def convolve_by_product(
    x: Ptr, w: Ptr, bias: Ptr, out: Ptr, xn: Int, xc: Int, xd: Int, xh: Int, xw: Int, on: Int, oc: Int, op: Int,
    points: Int, depth: Int, height: Int, width: Int, volume: Int, out_h: Int, out_w: Int,
    INS: tl.constexpr, OUTS: tl.constexpr, GROUPS: tl.constexpr, KD: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr,
    SD: tl.constexpr, SH: tl.constexpr, SW: tl.constexpr, PD: tl.constexpr, PH: tl.constexpr, PW: tl.constexpr,
    GD: tl.constexpr, GH: tl.constexpr, GW: tl.constexpr, TRANSPOSED: tl.constexpr, BY_TAP: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_O: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """A group has INS inputs and OUTS outputs. `w` is dense: [output, tap, input] if BY_TAP, else [output, input, tap].

    BY_TAP takes a block of channels at one tap in each step, which loads whole vectors from a channels-last input.
    """
    TAPS: tl.constexpr = KD * KH * KW
    PER_GROUP: tl.constexpr = (OUTS + BLOCK_O - 1) // BLOCK_O
    PER_TAP: tl.constexpr = (INS + BLOCK_K - 1) // BLOCK_K
    group = tl.program_id(0) // PER_GROUP % GROUPS
    output = tl.program_id(0) % PER_GROUP * BLOCK_O + tl.arange(0, BLOCK_O)
    # Division is far cheaper in 32 bits, so the points are numbered in the type that their count came in.
    point = (tl.program_id(0) // (PER_GROUP * GROUPS)).to(points.dtype) * BLOCK_P + tl.arange(0, BLOCK_P)
    item, place = (point // volume).to(tl.int64), point % volume
    z = (place // out_w // out_h).to(tl.int32)[:, None]
    y = (place // out_w % out_h).to(tl.int32)[:, None]
    column = (place % out_w).to(tl.int32)[:, None]
    channel = (group * OUTS + output).to(tl.int64)
    x += item[:, None] * xn + group.to(tl.int64) * INS * xc
    w += channel[None, :] * (INS * TAPS)

    # Where Triton can prove no axis contiguous, it lays threads along the first. For row-major images, that is points.
    acc = tl.zeros([BLOCK_P, BLOCK_O], tl.float32)
    for step in range(TAPS * PER_TAP if BY_TAP else (INS * TAPS + BLOCK_K - 1) // BLOCK_K):
        if BY_TAP:
            tap = step // PER_TAP
            source = step % PER_TAP * BLOCK_K + tl.arange(0, BLOCK_K)
            term = tap * INS + source
        else:
            term = step * BLOCK_K + tl.arange(0, BLOCK_K)
            source, tap = term // TAPS, (term % TAPS)[None, :]
        d, has_d = _source(z, tap // (KH * KW), depth, SD, PD, GD, TRANSPOSED)
        h, has_h = _source(y, tap // KW % KH, height, SH, PH, GH, TRANSPOSED)
        c, has_c = _source(column, tap % KW, width, SW, PW, GW, TRANSPOSED)
        found = has_d & has_h & has_c & (point < points)[:, None] & (source < INS)[None, :]
        patch = tl.load(x + (d * xd + h * xh + c * xw) + source[None, :].to(tl.int64) * xc, found, 0.0)
        weights = tl.load(w + term[:, None], (output < OUTS)[None, :] & (source < INS)[:, None], 0.0)
        acc = tl.dot(patch, weights, acc, input_precision=PRECISION)
    if bias is not None:
        acc += tl.load(bias + channel, output < OUTS, 0.0).to(tl.float32)[None, :]
    out += channel[None, :] * oc + (item * on + place.to(tl.int64) * op)[:, None]
    tl.store(out, acc, (output < OUTS)[None, :] & (point < points)[:, None])


@triton.jit(do_not_specialize=["count", "depth", "height", "width", "out_d", "out_h", "out_w"])
def convolve_directly(
    x: Ptr, w: Ptr, bias: Ptr, out: Ptr, xn: Int, xc: Int, xd: Int, xh: Int, xw: Int,
    count: Int, depth: Int, height: Int, width: Int, out_d: Int, out_h: Int, out_w: Int,
    INS: tl.constexpr, OUTS: tl.constexpr, GROUPS: tl.constexpr, KD: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr,
    SD: tl.constexpr, SH: tl.constexpr, SW: tl.constexpr, PD: tl.constexpr, PH: tl.constexpr, PW: tl.constexpr,
    GD: tl.constexpr, GH: tl.constexpr, GW: tl.constexpr, TRANSPOSED: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    SUM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One lane for each element of `out`, in memory order. `w` is dense: [input, tap, output]."""
    CHANNELS: tl.constexpr = OUTS * GROUPS
    at = tl.program_id(0).to(count.dtype) * BLOCK + tl.arange(0, BLOCK)
    live = at < count
    volume = out_d.to(count.dtype) * out_h * out_w
    if CHANNELS_LAST:
        item, channel, place = at // CHANNELS // volume, at % CHANNELS, at // CHANNELS % volume
    else:
        item, channel, place = at // volume // CHANNELS, at // volume % CHANNELS, at % volume
    line = (place // out_w).to(tl.int32)
    z, y, column = line // out_h, line % out_h, (place % out_w).to(tl.int32)
    x += item.to(tl.int64) * xn + (channel // OUTS).to(tl.int64) * INS * xc

    acc = tl.zeros([BLOCK], SUM)
    for row in range(INS * KD * KH):
        d, has_d = _source(z, row // KH % KD, depth, SD, PD, GD, TRANSPOSED)
        h, has_h = _source(y, row % KH, height, SH, PH, GH, TRANSPOSED)
        start = x + tl.cast(row // (KD * KH), tl.int64) * xc + d * xd + h * xh
        for tap in tl.range(KW, loop_unroll_factor=KW if KW <= 7 else 1):
            c, has_c = _source(column, tap, width, SW, PW, GW, TRANSPOSED)
            weight = tl.load(w + tl.cast(row * KW + tap, tl.int64) * CHANNELS + channel)
            acc += tl.load(start + c * xw, live & has_d & has_h & has_c, 0).to(SUM) * weight.to(SUM)
    if bias is not None:
        acc += tl.load(bias + channel).to(SUM)
    tl.store(out + at, acc, live)


def _three(values: Sequence[Any], fill: int) -> list[Any]:
    return [fill] * (3 - len(values)) + list(values)


def _takes_tf32(x: Tensor) -> bool:
    """The CPU device has no such type, though its plans are traced as for a GPU."""
    allowed = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return allowed and x.is_cuda and torch.cuda.get_device_name() != CPU.product


def round_to_tf32(x: Tensor) -> Tensor:
    """Tensor cores cut off the low bits. That shrinks every product, and the loss adds up from layer to layer."""
    return torch.where(x.isnan(), x, ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32))


def _by_product(x: Tensor, w: Tensor, bias: Tensor | None, out: Tensor, shape: dict[str, Any]) -> None:
    exact = x.dtype == torch.float32 and not _takes_tf32(x)
    if x.dtype == torch.float32 and not exact:
        x, w = round_to_tf32(x), round_to_tf32(w)
    by_tap = shape["INS"] >= 16
    if by_tap:
        # Inductor folds this change of layout into the kernel that makes `x`.
        x, w = dense(x.movedim(1, -1)).movedim(-1, 1), w.movedim(1, -1)
    volume = math.prod(out.shape[2:])
    points = out.shape[0] * volume
    block_o = block_for(shape["OUTS"], 16, 64)
    deepest = (128 if by_tap else 64) // x.element_size()
    block_k = block_for(shape["INS"] if by_tap else math.prod(w.shape[1:]), 16, 16 if exact else deepest)
    blocks_across = shape["GROUPS"] * cdiv(shape["OUTS"], block_o)
    # Wide blocks need enough points to keep every multiprocessor busy; a dynamic batch counts as 8.
    likely = math.prod(size if isinstance(size, int) else 8 for size in (out.shape[0], *out.shape[2:]))
    block_p = 128 if by_tap and not exact and likely * blocks_across >= 128 * 256 else 64
    warps = 8 if block_p == 128 else 4
    convolve_by_product[(cdiv(points, block_p) * blocks_across,)](
        x, dense(w), bias, out, *x.stride()[:2], *_three(x.stride()[2:], 0), *out.stride()[:2], out.stride(-1),
        points, *_three(x.shape[2:], 1), volume, *_three(out.shape[2:], 1)[1:], **shape, BY_TAP=by_tap,
        PRECISION="ieee" if exact else "tf32", BLOCK_P=block_p, BLOCK_O=block_o, BLOCK_K=block_k,
        num_warps=warps, num_stages=3,
    )  # fmt: skip


def _directly(x: Tensor, w: Tensor, bias: Tensor | None, out: Tensor, shape: dict[str, Any], last: bool) -> None:
    total = tl.float64 if x.dtype == torch.float64 else tl.float32 if x.is_floating_point() else tl.int64
    convolve_directly[(cdiv(out.numel(), _DIRECT_BLOCK),)](
        x, dense(w.movedim(0, -1)), bias, out, *x.stride()[:2], *_three(x.stride()[2:], 0),
        out.numel(), *_three(x.shape[2:], 1), *_three(out.shape[2:], 1), **shape,
        CHANNELS_LAST=last, SUM=total, BLOCK=_DIRECT_BLOCK,
    )  # fmt: skip


_library = torch.library.Library("ingot", "FRAGMENT")
_library.define(
    "convolve(Tensor x, Tensor w, Tensor? bias, SymInt[] sizes, int[] stride, int[] padding, int[] dilation,"
    " bool transposed, int groups, bool tf32) -> Tensor"
)


def _eagerly(
    x: Tensor, w: Tensor, bias: Tensor | None, sizes: list[int], stride: list[int],
    padding: list[int], dilation: list[int], transposed: bool, groups: int, tf32: bool,
) -> Tensor:  # fmt: skip
    axes = zip(sizes[2:], x.shape[2:], w.shape[2:], stride, padding, dilation, strict=True)
    more = [
        (size - (n - 1) * step + 2 * pad - gap * (taps - 1) - 1) * transposed for size, n, taps, step, pad, gap in axes
    ]
    w = w.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1) if transposed else w
    return torch.convolution(x, w, bias, stride, padding, dilation, transposed, more, groups).contiguous()


_library.impl("convolve", _eagerly, "CompositeExplicitAutograd")
torch.library.register_fake("ingot::convolve", lambda x, w, bias, sizes, *others: x.new_empty(sizes), lib=_library)


@form(aten.convolution.default, aten._convolution.default)
def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int],
    dilation: Sequence[int], transposed: bool, output_padding: Sequence[int], groups: int, *_backend_flags: bool,
) -> Any:  # fmt: skip
    rank = weight.dim() - 2
    if x.is_complex() or not 1 <= rank <= 3:
        return NotImplemented
    require(x.dim() == rank + 2, f"convolution: expected an input of rank {rank + 2}, got {x.dim()}")
    require(x.dtype == weight.dtype, f"convolution: expected an input of {weight.dtype}, got {x.dtype}")
    stride, padding, dilation, output_padding = (
        list(values) * rank if len(values) == 1 else values for values in (stride, padding, dilation, output_padding)
    )
    channels_last = is_channels_last(x) or is_channels_last(weight)
    if transposed:
        weight = weight.unflatten(0, (groups, weight.shape[0] // groups)).transpose(1, 2).flatten(0, 1)
    # Kernels are compiled for one filter shape.
    channels, ins, *taps = (int(size) for size in weight.shape)
    require(x.shape[1] == ins * groups, f"convolution: expected {ins * groups} input channels, got {x.shape[1]}")
    require(channels % groups == 0, f"convolution: expected a multiple of {groups} filters, got {channels}")
    if bias is not None:
        require(bias.numel() == channels, f"convolution: expected {channels} biases, got {bias.numel()}")
        bias = dense(bias)

    sizes = []
    for axis, size in enumerate(x.shape[2:]):
        reach = dilation[axis] * (taps[axis] - 1) + 1
        if transposed:
            sizes.append((size - 1) * stride[axis] - 2 * padding[axis] + reach + output_padding[axis])
            require(sizes[-1] >= 0, "convolution: expected an output larger than its padding")
        else:
            require(size + 2 * padding[axis] >= reach, f"convolution: expected a padded input of at least {reach}")
            sizes.append((size + 2 * padding[axis] - reach) // stride[axis] + 1)
    out = empty_image(x, [x.shape[0], channels, *sizes], channels_last)
    if known(out.numel() == 0):
        return out

    windows = ([int(number) for number in numbers] for numbers in (stride, padding, dilation))
    tf32 = x.dtype == torch.float32 and _takes_tf32(x)
    return out.copy_(torch.ops.ingot.convolve(x, weight, bias, out.shape, *windows, transposed, groups, tf32))
