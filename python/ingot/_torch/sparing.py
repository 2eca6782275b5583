"""Keeps code that runs on fake tensors from changing real ones."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree


@contextlib.contextmanager
def sparing_real_tensors(mode: Any) -> Iterator[None]:
    """A fake mode really runs some ops whose tensors are all real, such as `counter.add_(1)`. Inside, it does not."""
    dispatch = mode.dispatch

    def fake(leaf: Any) -> Any:
        return mode.from_tensor(leaf, static_shapes=True) if type(leaf) in (torch.Tensor, torch.nn.Parameter) else leaf

    def faking(function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(function, torch._ops.OpOverload) and function._schema.is_mutable:
            args, kwargs = pytree.tree_map(fake, (args, kwargs))
        return dispatch(function, types, args, kwargs or {})

    with mock.patch.object(mode, "dispatch", faking):
        yield
