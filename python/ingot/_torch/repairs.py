"""Adapter over two habits of PyTorch's compiler that would give an op of ours a wrong answer."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._functorch import compile_utils
from torch._higher_order_ops import auto_functionalize
from torch.fx.experimental.symbolic_shapes import statically_known_true


def never_merge(op: Any) -> None:
    """Any body may draw random numbers, and PyTorch merges equal calls of all ops but those on this list."""
    compile_utils.rand_ops.append(op)


@functools.cache
def for_ops_that_write() -> None:
    """PyTorch describes a written slice by its offset in the storage, and later takes that for the offset in its base.

    The two differ when the base is itself part of a larger tensor, such as one layer of a cache.
    """
    never_merge(auto_functionalize.auto_functionalized_v2)
    original = auto_functionalize.try_use_slice

    def relative(base: torch.Tensor, tensor: torch.Tensor) -> Any:
        found = original(base, tensor)
        if found is None or statically_known_true(base.storage_offset() == 0):
            return found
        axis = found[0]
        shift, stride = tensor.storage_offset() - base.storage_offset(), tensor.stride(axis)
        start = shift // stride
        fits = shift % stride == 0 and start + tensor.size(axis) <= base.size(axis)
        return (axis, start, start + tensor.size(axis)) if fits else None

    auto_functionalize.try_use_slice = relative
