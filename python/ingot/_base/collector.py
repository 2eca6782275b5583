"""Keeps Python's garbage collector from walking the whole heap while a compiler is adding to it."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_NEVER = 1 << 30


@contextlib.contextmanager
def young_only() -> Iterator[None]:
    """With PyTorch imported, a full collection takes a tenth of a second or more, and an export would start several."""
    young, middle, old = gc.get_threshold()
    if old == _NEVER:
        yield
        return
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(*gc.get_threshold()[:2], old)
