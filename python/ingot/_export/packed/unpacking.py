"""A module whose `weight` is computed from its packed tensors wherever its code, or any other, reads it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch


@functools.cache
def _unpacking(kind: type) -> type:
    return type(kind.__name__, (kind,), {"weight": property(lambda module: module.unpack_weight(module))})


def unpack_on_reading(module: Any, unpack: Callable[[Any], torch.Tensor]) -> None:
    module.unpack_weight = unpack
    kind: type = type(module)
    module.__class__ = _unpacking(kind)


def is_unpacking(module: Any) -> bool:
    return "unpack_weight" in vars(module)
