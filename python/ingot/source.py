"""Tells the model's code from that of the libraries under it, to name the user's line in reports and errors."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Iterator

_LIBRARIES = frozenset({"torch", "triton", "sympy", "numpy", "mpmath", "ingot", *sys.stdlib_module_names}) - {
    "__main__"
}
_state = threading.local()


@functools.cache
def is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _format(filename: str, line: int | None) -> str:
    return f"{os.path.basename(filename)}:{line}"


@contextlib.contextmanager
def blamed_on(line: str) -> Iterator[None]:
    """Inside, work that no user code is doing belongs to `line`. The search for user code stops here."""
    previous = getattr(_state, "floor", None)
    _state.floor = (sys._getframe(2), line)
    try:
        yield
    finally:
        _state.floor = previous


def user_line() -> str:
    """The innermost line of user code that is running, as "model.py:12"."""
    floor, default = getattr(_state, "floor", None) or (None, "")
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        if frame is floor:
            break
        if not is_library(frame.f_globals.get("__name__") or "torch"):
            return _format(frame.f_code.co_filename, line)
    return str(default)


def failing_line(error: BaseException) -> str:
    """The innermost line of user code that the error passed through."""
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    found = (
        _format(f.f_code.co_filename, n) for f, n in frames if not is_library(f.f_globals.get("__name__") or "torch")
    )
    return next(found, "")
