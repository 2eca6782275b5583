"""Sums over rows in two steps, so that a parameter's gradient needs no atomics and is the same on every run."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ingot._compiler.kernels.signature import Int, Ptr
from ingot._compiler.kernels.sizes import Size, cdiv, known
from ingot._compiler.triton.anywhere import launch


@triton.jit(do_not_specialize=["count"])
def add_rows(partial: Ptr, out: Ptr, count: Int, width: Int, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([ROWS, BLOCK], tl.float32)
    for first in range(0, count, ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        total += tl.load(partial + row * width + column[None, :], (row < count) & (column < width)[None, :], 0.0)
    tl.store(out + column, tl.sum(total, 0), column < width)


def partial_sums(count: Size, width: Size, like: Tensor) -> Tensor:
    """Room for `count` programs' sums. A lone program's are the result already, and take the dtype of `like`."""
    return like.new_empty(width) if known(count == 1) else like.new_empty((count, width), dtype=torch.float32)


def added_up(partial: Tensor, like: Tensor) -> Tensor:
    if partial.dim() == 1:
        return partial
    count, width = partial.shape
    out = like.new_empty(width)
    launch(add_rows, (cdiv(width, 32),), partial, out, count, width, ROWS=128, BLOCK=32)
    return out
