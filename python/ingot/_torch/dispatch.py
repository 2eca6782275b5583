"""PyTorch's dispatcher: its ops, its modes, and the switches that turn parts of it off."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch._C import DispatchKey
from torch._dispatch.python import enable_python_dispatcher
from torch._library.custom_ops import OPDEFS
from torch._library.infer_schema import SUPPORTED_PARAM_TYPES, SUPPORTED_RETURN_TYPES
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket
from torch.autograd import profiler
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes

from ingot._torch.loading import schema_of

DisableTorchFunction = torch._C.DisableTorchFunction
DisableTorchDispatch = torch._C._DisableTorchDispatch
DisablePythonDispatcher = torch._C._DisablePythonDispatcher
DisableAutocast = torch._C._DisableAutocast
AutoDispatchBelowAutograd = torch._C._AutoDispatchBelowAutograd
TorchDispatchModeKey = torch._C._TorchDispatchModeKey
after_autograd_keyset = torch._C._after_autograd_keyset
current_autograd_node = torch._C._current_autograd_node
get_dispatch_mode = torch._C._get_dispatch_mode
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_functorch_wrapped_tensor = torch._C._functorch.is_functorch_wrapped_tensor
is_torch_function_mode_enabled = torch._C._is_torch_function_mode_enabled
len_torch_dispatch_stack = torch._C._len_torch_dispatch_stack


def add_tag(op: Any, tag: torch.Tag) -> None:
    op._tags = [*op.tags, tag]


def destroy(library: torch.library.Library) -> None:
    library._destroy()


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


class CustomOp(NamedTuple):
    """The Python behind a `torch.library.custom_op`. `bodies` is by device type."""

    bodies: dict[str | None, Callable[..., Any]]
    backward: Callable[..., Any] | None
    setup_context: Callable[..., Any] | None


def custom_op(name: str) -> CustomOp | None:
    found = OPDEFS.get(name)
    return None if found is None else CustomOp(found._backend_fns, found._backward_fn, found._setup_context_fn)


def is_composite(op: Any) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), DispatchKey.CompositeImplicitAutograd))


def expansion(op: Any) -> Callable[..., Any]:
    """What a composite op runs."""
    key = DispatchKey.CompositeImplicitAutograd
    return op.py_kernels.get(key) or (lambda *args, **kwargs: op._op_dk(key, *args, **kwargs))


@contextlib.contextmanager
def python_kernels(ops: Iterable[Any], edit: Callable[[Any], object]) -> Iterator[None]:
    """Inside, each op has the `py_kernels` that `edit` leaves it. They run before any mode can see the op."""
    saved = {op: dict(op.py_kernels) for op in ops}
    try:
        for op in saved:
            edit(op)
            op._dispatch_cache.clear()
        yield
    finally:
        for op, kernels in saved.items():
            op.py_kernels.clear()
            op.py_kernels.update(kernels)
            op._dispatch_cache.clear()
