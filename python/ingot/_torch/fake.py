"""Fake tensors, which have sizes and no values."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import active_fake_mode
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import (
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
    is_fake,
    unset_fake_temporarily,
)

from ingot._base.source import user_line
from ingot._torch.dispatch import disable_current_modes
from ingot._torch.patching import in_this_thread
from ingot.errors import ExportError


class TracingMode(FakeTensorMode):
    """To rebuild a view with symbolic sizes from PyTorch's cache takes longer than to work it out again."""

    def _cached_dispatch_impl(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if args and getattr(args[0], "_has_symbolic_sizes_strides", False) and getattr(func, "is_view", False):
            return self._dispatch_impl(func, types, args, kwargs)
        return super()._cached_dispatch_impl(func, types, args, kwargs)


@functools.cache
def keep_device_guard() -> None:
    """With no GPU, the first thread to use fake tensors lends the others its guard for CUDA devices, which ends with
    that thread. So it must be one that stays.
    """
    lent = threading.Event()

    def lend() -> None:
        with disable_current_modes(), in_this_thread(FakeTensorMode, avoid_device_init=True), FakeTensorMode():
            lent.set()

    def stay() -> None:
        lend()
        if not torch.cuda.is_available():
            threading.Event().wait()

    if threading.current_thread() is threading.main_thread():
        lend()
    else:
        threading.Thread(target=stay, name="ingot-device-guard", daemon=True).start()
        lent.wait()


def _refuse_jiterator(*args: Any) -> None:
    raise ExportError(f"{user_line()}: a jiterator kernel cannot be packaged; write it in Triton")


@contextlib.contextmanager
def without_gpu() -> Iterator[None]:
    """Fake GPU tensors that never touch a real GPU, so a trace is the same on every machine."""
    keep_device_guard()
    with (
        in_this_thread(fake_tensor, init_gpu_context=lambda device: None),
        in_this_thread(fake_tensor.FakeTensorMode, avoid_device_init=True),
        # It prints each error that it raises, also those of sizes that are only being tried.
        in_this_thread(fake_tensor.log, disabled=True),
        # It passes by the dispatcher, and would launch on tensors that have no memory.
        in_this_thread(torch._C, _cuda_jiterator_compile_and_launch_kernel=_refuse_jiterator),
        in_this_thread(torch.cuda, _lazy_init=lambda: None),
        enable_python_dispatcher(),
    ):
        yield
