"""The patches whose replacements other parts supply. Each holds for one thread, unless it says otherwise."""

from __future__ import annotations

import contextlib
import gc
import importlib._bootstrap
import math
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager as Patch
from typing import Any

import numpy as np
import torch
import triton
from torch.utils.checkpoint import CheckpointFunction
from triton.compiler import CompiledKernel
from triton.runtime import driver
from triton.runtime.jit import KernelInterface

from ingot._torch import pytree
from ingot._torch.patching import for_workers, in_this_thread, own_class

Function = Callable[..., Any]
_ENVIRONMENT = {name: getattr(type(os.environ), name) for name in ("__setitem__", "__delitem__")}
_CALL_SCRIPT = torch.jit.ScriptFunction.__call__
plain_subscript = KernelInterface.__getitem__


def launches(kind: type, run: Function) -> Patch[None]:
    """A bare `kernel[grid](...)` passes by PyTorch's dispatcher, so only the `run` of Triton's classes shows it."""
    return in_this_thread(kind, run=run)


def compiled_launches(members: dict[str, Any]) -> Patch[None]:
    """A kernel that was compiled beforehand is launched without `run`."""
    return in_this_thread(CompiledKernel, **members)


def truth_of_tiles(truth: Function) -> Patch[None]:
    """Triton's tensors are always true to plain Python, so code that expects a constexpr would not notice one."""
    return in_this_thread(triton.language.tensor, __bool__=truth)


def set_subscript(function: Function) -> None:
    """For every thread, since autograd launches a backward pass's kernels from threads of its own."""
    KernelInterface.__getitem__ = function


def own_best_config(tuner: Any) -> Patch[None]:
    """What a trace chooses must not replace what another thread's real launch has measured."""
    return in_this_thread(tuner, best_config=None)


def triton_driver(answering: Any) -> Patch[None]:
    """Triton's own driver needs a GPU and a C compiler."""
    return in_this_thread(driver, _active=answering)


@contextlib.contextmanager
def cuda(members: dict[str, Any], synchronize: Function) -> Iterator[None]:
    """Launchers ask `torch.cuda` about a GPU that may be absent. The model may hold real streams and events too."""
    with (
        in_this_thread(torch.cuda.streams.Stream, synchronize=synchronize),
        in_this_thread(torch.cuda.streams.Event, synchronize=synchronize),
        in_this_thread(torch.accelerator, synchronize=synchronize),
        in_this_thread(torch.cuda, **members),
    ):
        yield


@contextlib.contextmanager
def functions_of_sizes(of_math: dict[str, Function], product: Function, next_power_of_2: Function) -> Iterator[None]:
    """The originals take plain numbers, and so would fix a symbolic size to the example's."""
    with (
        in_this_thread(math, **of_math),
        in_this_thread(np, prod=product),
        in_this_thread(triton.next_power_of_2, fn=next_power_of_2),
    ):
        # A patched module has a class of its own. Triton lets a kernel use `math.pi` from a plain module, or from this.
        for module in (math, np):
            type(module).__triton_builtin__ = True  # type: ignore[attr-defined]
        yield


def script_functions() -> Patch[None]:
    """TorchScript's interpreter would fix each symbolic size that it reads, so the function's own Python runs instead.

    Like the interpreter, it gets copies of the lists and dicts among its arguments.
    """

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = pytree.tree_map(lambda leaf: leaf, (args, kwargs))
        source = getattr(function, "_torchdynamo_inline", None)
        return source(*args, **kwargs) if source else _CALL_SCRIPT(function, *args, **kwargs)

    return in_this_thread(torch.jit.ScriptFunction, __call__=call)


def set_methods_of_sizes(kind: type, methods: dict[str, Any]) -> None:
    """For every thread; None removes one. PyTorch's arithmetic on symbolic numbers is not exactly Python's."""
    # Assigning to a class's `__class__` would change its metaclass, so that goes into its dictionary. The assignments
    # that follow make Python forget what it has cached.
    table, methods = gc.get_referents(vars(kind))[0], dict(methods)
    table.update(__class__=own) if (own := methods.pop("__class__")) else table.pop("__class__")
    for name, method in methods.items():
        delattr(kind, name) if method is None else setattr(kind, name, method)


@contextlib.contextmanager
def imports_and_environment(importing: Function, writing: Function) -> Iterator[None]:
    """What a call changes is undone, but not if an import did it. Each function wraps the original."""
    loader: Any = importlib._bootstrap
    with (
        in_this_thread(loader, _load_unlocked=importing(loader._load_unlocked)),
        in_this_thread(type(os.environ), **{name: writing(write) for name, write in _ENVIRONMENT.items()}),
    ):
        yield


def attributes(kind: type, get: Function, put: Function) -> Patch[None]:
    """A compiled step is guarded by the attributes that its trace read, and repeats those that it wrote."""
    return in_this_thread(kind, __getattribute__=get, __setattr__=put)


def reentrant_checkpoints(forward: Function) -> Patch[None]:
    """Such a checkpoint would compute again outside the FP8 region of its first run."""
    return in_this_thread(CheckpointFunction, forward=staticmethod(forward))
