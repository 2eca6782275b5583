"""Notices a model that sets PyTorch's random state, which neither a package nor a compiled step can repeat."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ingot._base.source import user_line
from ingot._torch.patching import in_this_thread

_SETTERS = ("manual_seed", "manual_seed_all", "set_rng_state", "set_rng_state_all")


@contextlib.contextmanager
def seedings() -> Iterator[list[str]]:
    """Inside, setting the random state only adds the model's line to the list."""
    lines: list[str] = []

    def note(*args: Any, **kwargs: Any) -> None:
        lines.append(user_line() or "a library")

    with contextlib.ExitStack() as stack:
        for module in (torch, torch.random, torch.cuda):
            stack.enter_context(in_this_thread(module, **{name: note for name in _SETTERS if name in vars(module)}))
        yield lines
