"""PyTorch's dispatcher: its ops, its modes, and the switches that turn parts of it off."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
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

from ingot._base.locks import Lock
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

_EXPANDING = (DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd)
# For each op whose expansion is replaced: how many traces want that, and its own kernels.
_users: collections.Counter[Any] = collections.Counter()
_saved: dict[Any, dict[Any, Any]] = {}
_expanding = Lock()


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


def add_meta(op: Any, function: Callable[..., Any]) -> None:
    """Gives an op a function for its results' shapes that takes symbolic sizes, unless it has one."""
    if DispatchKey.Meta not in op.py_kernels:
        op.py_impl(DispatchKey.Meta)(function)


@contextlib.contextmanager
def expanded_by(functions: Mapping[Any, Callable[..., Any] | None]) -> Iterator[None]:
    """PyTorch's tracing expands some ops in Python before any mode sees them. Inside, and for every thread, each of
    these runs its function first, which may return `NotImplemented`; or, given None, is not expanded.
    """
    with _expanding:
        for op, function in functions.items():
            _users[op] += 1
            if _users[op] == 1:
                _saved[op] = dict(op.py_kernels)
                _set_kernels(op, _expanding_by(op, function))
    try:
        yield
    finally:
        with _expanding:
            for op in functions:
                _users[op] -= 1
                if _users[op] == 0:
                    _set_kernels(op, _saved.pop(op))


def is_expanded_in_python(op: Any) -> bool:
    return any(key in _saved.get(op, op.py_kernels) for key in _EXPANDING)


def _expanding_by(op: Any, function: Callable[..., Any] | None) -> dict[Any, Any]:
    others = {key: kernel for key, kernel in op.py_kernels.items() if key not in _EXPANDING}
    if function is None:
        return others
    original = op.py_kernels.get(_EXPANDING[0]) or functools.partial(op._op_dk, _EXPANDING[0])

    def run(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return original(*args, **kwargs) if result is NotImplemented else result

    return others | dict.fromkeys({_EXPANDING[0]} | (op.py_kernels.keys() & {_EXPANDING[1]}), run)


def _set_kernels(op: Any, kernels: dict[Any, Any]) -> None:
    op.py_kernels.clear()
    op.py_kernels.update(kernels)
    op._dispatch_cache.clear()
