"""Applies the `torch.autocast` that surrounds a call of `export` to the model."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ingot._compiler.pipeline.entries import Entry
from ingot._torch import disabled_autocast


@contextlib.contextmanager
def moved_into(entries: list[Entry]) -> Iterator[None]:
    """The caller's `torch.autocast` then covers the model, wherever it is run or traced, and nothing else of export."""
    active = [kind for kind in ("cuda", "cpu") if torch.is_autocast_enabled(kind)]
    asked = active or ["cuda"] * disabled_autocast.surrounds_caller()
    with contextlib.ExitStack() as stack:
        for kind in active:
            torch.set_autocast_enabled(kind, False)
            stack.callback(torch.set_autocast_enabled, kind, True)
        for subject in (entry.subject for entry in entries):
            # A model on the CPU takes the course that it would take on a GPU.
            if kinds := [kind for kind in (subject.launcher.device.type, "cuda") if kind in asked]:
                subject.function = functools.partial(_autocast, torch.get_autocast_dtype(kinds[0]), subject.function)
        yield


def _autocast(dtype: torch.dtype, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast("cuda", dtype, cache_enabled=False):
        return function(*args, **kwargs)
