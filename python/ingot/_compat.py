"""Adapter over the private names that differ between the releases of PyTorch that Ingot supports."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch._prims_common


def either(owner: Any, *names: str) -> Any:
    """The attribute, under the first of its names that this release has."""
    return getattr(owner, next((name for name in names if hasattr(owner, name)), names[0]))


# Whether the elements fill their memory exactly, in any order. False where that depends on a value that is read.
is_dense: Callable[[torch.Tensor], bool] = either(
    torch._prims_common, "is_non_overlapping_and_dense_or_false", "is_non_overlapping_and_dense"
)
