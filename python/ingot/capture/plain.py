"""The surroundings in which a model runs as plain Python, whether it is traced or run for its results."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.attention.flex_attention


@contextlib.contextmanager
def plain_python(device_type: str) -> Iterator[None]:
    """Inside, `torch.compile` does nothing, gradients are off, and autocast applies to the device in use."""
    make_autocast = torch.autocast.__init__

    def autocast(self: Any, device_type_asked: str = "cuda", *args: Any, **kwargs: Any) -> None:
        asked = kwargs.pop("device_type", device_type_asked)
        make_autocast(self, asked, *args, **kwargs)
        self.device = device_type

    with (
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
        mock.patch.object(torch.autocast, "__init__", autocast),
        mock.patch.object(torch.nn.attention.flex_attention, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True),
        mock.patch.object(torch.cuda, "is_available", lambda: True),
        # The original takes only plain numbers. PyTorch 2.13 no longer has it.
        mock.patch.object(torch.nn.functional, "_infer_size", torch.broadcast_shapes, create=True),
    ):
        yield
