"""Runs an op's body on tensors that have no memory, which gives the shapes of its results."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.overrides import TorchFunctionMode

from ingot._base.source import is_library
from ingot._compiler.capture import builtins
from ingot._compiler.capture.address import Address
from ingot._compiler.capture.recorder import written_arguments
from ingot._compiler.capture.weights import memory_of
from ingot._compiler.triton.intercept import intercept
from ingot._custom.writes import Rehearsal
from ingot._torch import pytree
from ingot._torch.dispatch import TorchDispatchMode
from ingot._torch.fake import active_fake_mode
from ingot._torch.sparing import sparing_real_tensors
from ingot.errors import ExportError


class Opaque(ExportError):
    """The body does something that tracing cannot follow."""


@contextlib.contextmanager
def no_extensions() -> Iterator[None]:
    """Stops a call of compiled code before it starts: given a fake tensor, it would read from a null pointer."""
    previous = sys.getprofile()

    def watch(frame: types.FrameType, event: Any, function: Any) -> None:
        if event == "c_call":
            module = getattr(function, "__module__", None)
            if module and not is_library(module) and not is_library(frame.f_globals.get("__name__") or "torch"):
                raise Opaque(f"it calls the compiled function {module}.{function.__name__}")
        elif previous is not None:
            previous(frame, event, function)

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(previous)


class Addresses(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.data_ptr:
            return Address(memory_of(args[0]), args[0].storage_offset() * args[0].element_size())
        with builtins.suspended():
            return function(*args, **(kwargs or {}))


class OpEffects(TorchDispatchMode):
    """Notes the memory that PyTorch's ops write, and whether any of them draws random numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.written: set[int] = set()
        self.random = False
        self._kept: list[torch.Tensor] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        self._kept += (written := written_arguments(op, args, kwargs or {}))
        self.written.update(map(memory_of, written))
        self.random |= torch.Tag.nondeterministic_seeded in op.tags
        return op(*args, **(kwargs or {}))


def derive(body: Callable[[], Any], watch: OpEffects, *, trusted: bool) -> Any:
    """The body's results, with its kernels skipped. It may read values, if no result's size depends on them."""
    mode = active_fake_mode()
    env = mode.shape_env if mode else None
    before = set(env.var_to_range) if env else set()
    reads = env.ignore_fresh_unbacked_symbols() if env else contextlib.nullcontext()
    sparing = sparing_real_tensors(mode) if mode else contextlib.nullcontext()
    launches = Rehearsal(None if trusted else watch.written)
    with reads, sparing, intercept(launches), watch, Addresses(), builtins.symbolic(), no_extensions():
        result = body()
    leaves = [leaf for leaf in pytree.tree_leaves(result) if leaf is not None]
    if set(free_unbacked_symbols(leaves)) - before:
        raise Opaque("a result, or its size, depends on the values in a tensor")
    return result
