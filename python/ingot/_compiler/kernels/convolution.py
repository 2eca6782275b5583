"""Checks a convolution of any rank, plain or transposed, and lays out its result. The IR gets an op of ours."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ingot._compiler.kernels.registry import decomposes
from ingot._compiler.kernels.sizes import dense, empty_image, is_channels_last, known, require
from ingot._compiler.triton.targets import CPU

aten = torch.ops.aten


def _takes_tf32(x: Tensor) -> bool:
    """The CPU device has no such type, though its plans are traced as for a GPU."""
    allowed = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return allowed and x.is_cuda and torch.cuda.get_device_name() != CPU.product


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


@decomposes(aten.convolution.default, aten._convolution.default)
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
