"""The surroundings in which a model runs as plain Python, whether it is traced or run for its results."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
import torch._dynamo.eval_frame
import torch.nn.attention.flex_attention

from ingot._torch import disabled_autocast, layers
from ingot._torch.patching import in_this_thread

_MAKE, _ENTER, _EXIT = torch.autocast.__init__, torch.autocast.__enter__, torch.autocast.__exit__


def _autocast_methods(device_type: str, home: str) -> dict[str, Any]:
    entered: list[Any] = []

    def make(self: Any, *args: Any, **kwargs: Any) -> None:
        _MAKE(self, *args, **kwargs)
        self._made_beside_gpu = True

    def enter(self: Any) -> Any:
        # The user's own object may outlive the export.
        block = copy.copy(self)
        block._enabled = self._enabled if hasattr(self, "_made_beside_gpu") else disabled_autocast.was_asked_for(self)
        block.device = device_type if self.device in ("cuda", home) else self.device
        entered.append(_ENTER(block))
        return self

    return {"__init__": make, "__enter__": enter, "__exit__": lambda self, *error: _EXIT(entered.pop(), *error)}


@contextlib.contextmanager
def plain_python(device_type: str, home: str) -> Iterator[None]:
    """Inside, `torch.compile` does nothing and gradients are off, for this thread alone.

    An autocast for "cuda", or for `home`, where the model's tensors are, applies to `device_type`.
    """
    with (
        torch.no_grad(),
        layers.as_in_eager(home),
        in_this_thread(torch._dynamo.eval_frame._stance, stance="force_eager"),
        in_this_thread(torch.autocast, **_autocast_methods(device_type, home)),
        in_this_thread(torch.nn.attention.flex_attention, _FLEX_ATTENTION_DISABLE_COMPILE_DEBUG=True),
        in_this_thread(torch.cuda, is_available=lambda: True),
        # The original takes only plain numbers. PyTorch 2.13 no longer has it.
        in_this_thread(torch.nn.functional, _infer_size=torch.broadcast_shapes),
    ):
        yield
