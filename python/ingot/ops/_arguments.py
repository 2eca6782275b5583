"""Checks that the ops share, and the forms that a paged cache may take."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ingot._compiler.kernels.sizes import Size, dense
from ingot._torch.fake import active_fake_mode

PagedCache = Tensor | tuple[Tensor, Tensor]

# Launch options that turn a kernel's assertions on, without one for each integer operation.
ASSERTING = {"debug": True, "sanitize_overflow": False}


def is_traced() -> bool:
    """Whether tensors have no values just now, because a compiler or `ingot.export` is running the code."""
    return torch.compiler.is_compiling() or active_fake_mode() is not None


def fixed(size: Size) -> int:
    """A size that kernels are compiled for. A trace takes it as given from here on."""
    return operator.index(size)


def block_over(size: Size, least: int = 1) -> int:
    """The power of two that covers a fixed size."""
    return max(least, 1 << (fixed(size) - 1).bit_length())


def refuse(where: str, **arguments: tuple[Any, Any]) -> None:
    """Takes (what came, the only value that is supported) for each argument."""
    for name, (value, supported) in arguments.items():
        if value is not None if supported is None else value != supported:
            got = "a tensor" if isinstance(value, Tensor) else repr(value)
            raise NotImplementedError(f"{where}: {name} is not supported: expected {supported!r}, got {got}")


def expect_shape(where: str, name: str, tensor: Tensor, shape: Sequence[Size]) -> None:
    """A string in `shape` names a size that may be anything."""
    if tensor.dim() != len(shape) or any(not isinstance(b, str) and a != b for a, b in zip(tensor.shape, shape)):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{where}: expected {name} of shape [{wanted}], got {list(tensor.shape)}")


def expect_dtype(where: str, name: str, tensor: Tensor, *dtypes: torch.dtype) -> None:
    if tensor.dtype not in dtypes:
        raise ValueError(f"{where}: expected {name} to be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")


def expect_device(where: str, device: torch.device, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.device != device:
            raise ValueError(f"{where}: expected {name} on {device}, got it on {tensor.device}")


def index_vector(where: str, name: str, tensor: Tensor, length: Size, device: torch.device) -> Tensor:
    expect_shape(where, name, tensor, [length])
    expect_dtype(where, name, tensor, torch.int32, torch.int64)
    expect_device(where, device, **{name: tensor})
    return dense(tensor)


def heads_first(where: str, kv_layout: str) -> bool:
    if kv_layout not in ("NHD", "HND"):
        raise ValueError(f"{where}: expected kv_layout to be 'NHD' or 'HND', got {kv_layout!r}")
    return kv_layout == "HND"


def cache_tensors(where: str, cache: PagedCache) -> tuple[Tensor, Tensor | None]:
    """A joint cache reaches an op whole: a compiler that saw two views being written might copy it."""
    if isinstance(cache, Tensor):
        return cache, None
    if not isinstance(cache, tuple | list) or len(cache) != 2:
        raise TypeError(f"{where}: expected paged_kv_cache to be a tensor or a pair of tensors")
    return cache[0], cache[1]


def cache_views(where: str, cache: Tensor, values: Tensor | None, by_head: bool) -> tuple[Tensor, Tensor]:
    """The keys and the values, each as [page, slot, head, channel]."""
    keys = cache
    if values is None:
        if cache.dim() not in (4, 5) or cache.shape[1] != 2:
            raise ValueError(
                f"{where}: expected a single paged_kv_cache to have 4 or 5 axes, with keys and values on axis 1, "
                f"got shape {list(cache.shape)}"
            )
        keys, values = cache[:, 0], cache[:, 1]
    if keys.dim() not in (3, 4):
        raise ValueError(f"{where}: expected the key cache to have 3 or 4 axes, got shape {list(keys.shape)}")
    expect_shape(where, "the value cache", values, keys.shape)
    expect_dtype(where, "the value cache", values, keys.dtype)
    expect_device(where, keys.device, **{"the value cache": values})
    if keys.dim() == 3:
        return keys.unsqueeze(1), values.unsqueeze(1)
    return (keys.transpose(1, 2), values.transpose(1, 2)) if by_head else (keys, values)
