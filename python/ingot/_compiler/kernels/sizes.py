"""Questions about sizes and layouts that add no guard, whether the sizes are numbers or symbols."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ingot._compiler.sizes.env import SizeEnv

# An int or a torch.SymInt. PyTorch's own annotations call both `int`.
Size = Any


def known(condition: Any) -> bool:
    """Whether the condition holds for every value of its symbols."""
    return bool(statically_known_true(condition))


def require(condition: Any, message: str) -> None:
    """Raises now if a condition on sizes is false, or has the package check it if it depends on symbols."""
    if isinstance(condition, torch.SymBool) and isinstance(env := condition.node.shape_env, SizeEnv):
        env.require(condition, message)
    else:
        torch._check(condition, lambda: message)


def cdiv(size: Size, block: Size) -> Size:
    return (size + block - 1) // block


def at_least(size: Size, least: int) -> Size:
    return max(size, least) if type(size) is int else torch.sym_max(size, least)


def power_over(size: int) -> int:
    """The least power of two that covers `size`. Triton's own function takes microseconds to call."""
    return 1 << max(size - 1, 0).bit_length()


def block_for(size: Size, least: int, most: int) -> int:
    """The power of two in [least, most] that best covers `size`; `most` when the size is dynamic."""
    return min(most, max(least, power_over(size))) if isinstance(size, int) else most


def dense(x: Tensor) -> Tensor:
    """`x` in row-major order, copied unless it is known to be so already."""
    if type(x) in (Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling() and x.is_contiguous():
        return x
    expected: Size = 1
    for size, stride in zip(reversed(x.shape), reversed(x.stride()), strict=True):
        if not (known(size == 1) or known(stride == expected)):
            return x.clone(memory_format=torch.contiguous_format)
        expected = expected * size
    return x


def flat(x: Tensor) -> Tensor:
    """The elements of `x` as a dense vector."""
    return dense(x).view(x.numel())


def laid_out_like(x: Tensor, result: Tensor) -> Tensor:
    """`result`, which has the shape of `x`, with its axes in the same order in memory."""
    return torch.empty_like(x, dtype=result.dtype).copy_(result)


def is_channels_last(x: Tensor) -> bool:
    """Whether eager would answer this batch of images or volumes with a channels-last result."""
    return x.dim() in (4, 5) and known(x.stride(1) == 1) and not all(known(step <= 1) for step in x.stride()[2:])


def empty_image(like: Tensor, shape: Sequence[Size], channels_last: bool) -> Tensor:
    if channels_last:
        return like.new_empty([shape[0], *shape[2:], shape[1]]).movedim(-1, 1)
    return like.new_empty(shape)


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """A view of `vector` that broadcasts along axis `dim` of a tensor of that rank."""
    return vector[(slice(None), *[None] * (rank - 1 - dim))]


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The type in which sums of `dtype` are kept."""
    if dtype.is_floating_point:
        return torch.float64 if dtype == torch.float64 else torch.float32
    return torch.int64
