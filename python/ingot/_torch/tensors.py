"""Tensors and modules: their layouts, their versions, and the ops that have no public name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch._prims_common
from torch._prims_common import clone_preserve_strides, make_contiguous_strides_for
from torch._prims_common import compute_elementwise_output_logical_to_physical_perm as physical_order
from torch._refs import tensor as tensor_from_symbols

assert_async = torch._assert_async
scaled_mm = torch._scaled_mm
set_conj = torch._C._set_conj
gpu_sleep = torch.cuda._sleep
_allocators: Any = torch._C._dynamo.guards
reinterpret_tensor = _allocators._reinterpret_tensor


def either(owner: Any, *names: str) -> Any:
    """The attribute, under the first of its names that this release has."""
    return getattr(owner, next((name for name in names if hasattr(owner, name)), names[0]))


# Whether the elements fill their memory exactly, in any order. False where that depends on a value that is read.
is_dense: Callable[[torch.Tensor], bool] = either(
    torch._prims_common, "is_non_overlapping_and_dense_or_false", "is_non_overlapping_and_dense"
)


def current_gpu() -> int:
    """Without the checks of `torch.cuda.current_device`. A build for the CPU alone has no such function."""
    return torch._C._cuda_getDevice()


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def tensor_tables(module: torch.nn.Module) -> list[Any]:
    """Its own parameters and buffers, by name."""
    return [module._parameters, module._buffers]


def has_hooks(module: torch.nn.Module) -> bool:
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(len(table) > 0 for table in hooks)


def scripted_attributes(module: Any) -> dict[str, Any]:
    """Of a TorchScript module, with its children. Its lists and dicts come as copies."""
    attributes = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]  # type: ignore[attr-defined]
    values = {name: value for name, value in attributes if not isinstance(value, torch.ScriptObject)}
    return values | dict(module._modules.items())


def set_scripted_attribute(module: Any, name: str, value: Any) -> None:
    module._c.setattr(name, value)
