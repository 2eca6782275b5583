"""Tells the model's code from that of the libraries under it, to name the user's line in reports and errors."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType

_LIBRARIES = frozenset(
    # PyTorch's deprecated functions are reached through a wrapper in typing_extensions.
    {"torch", "torchgen", "triton", "helion", "sympy", "numpy", "mpmath", "typing_extensions", "ingot"}
    | sys.stdlib_module_names
) - {"__main__"}
_state = threading.local()


@functools.cache
def is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def is_library_file(filename: str) -> bool:
    folders = (os.path.dirname(sys.modules[name].__file__ or "") for name in ("torch", "ingot"))
    return filename.startswith(("<", *(folder + os.sep for folder in folders)))


@contextlib.contextmanager
def labelled(label: str) -> Iterator[None]:
    """Inside, the model's line is `label`: the model is a graph, whose lines are not on the stack."""
    previous, _state.label = getattr(_state, "label", ""), label
    try:
        yield
    finally:
        _state.label = previous


def _format(filename: str, line: int | None) -> str:
    return f"{os.path.basename(filename)}:{line}"


@contextlib.contextmanager
def outside_model() -> Iterator[None]:
    """Marks the caller as no part of the model, so that the search for the model's line stops short of it."""
    previous = getattr(_state, "floor", None)
    _state.floor = sys._getframe(2)
    try:
        yield
    finally:
        _state.floor = previous


def _innermost(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The first line of user code; for a model made only of PyTorch's layers, the first line of one of those."""
    layer = ""
    for frame, line in frames:
        module = frame.f_globals.get("__name__") or "torch"
        if not is_library(module):
            return _format(frame.f_code.co_filename, line)
        if module.startswith("torch.nn.modules.") and frame.f_code.co_name == "forward":
            layer = layer or _format(frame.f_code.co_filename, line)
    return layer


def user_line() -> str:
    """The innermost line of the model that is running, as "model.py:12"."""
    if label := getattr(_state, "label", ""):
        return label
    floor = getattr(_state, "floor", None)
    return _innermost(itertools.takewhile(lambda item: item[0] is not floor, traceback.walk_stack(sys._getframe(1))))


def running_module() -> object:
    """The innermost `nn.Module` that is being called, or None."""
    floor = getattr(_state, "floor", None)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not floor:
        if frame.f_code.co_name == "_call_impl":
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None


def located(line: str, module: str) -> str:
    """As "model.py:12 in layers.3.mlp". The layers of a model share their lines."""
    return f"{line} in {module}" if line and module else line


def is_inside(module: str) -> bool:
    """Whether some function of that module is running."""
    return any(frame.f_globals.get("__name__") == module for frame, _ in traceback.walk_stack(sys._getframe(1)))


def failing_line(error: BaseException) -> str:
    """The innermost line of user code that the error passed through."""
    return _innermost(reversed(list(traceback.walk_tb(error.__traceback__))))
