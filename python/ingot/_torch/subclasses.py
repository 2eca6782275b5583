"""Tensor subclasses that hold other tensors and have no memory of their own, as quantised weights do."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass_type


def is_wrapper(tensor: Any) -> bool:
    return is_traceable_wrapper_subclass_type(type(tensor))


def any_wrapper(kinds: Iterable[type]) -> bool:
    """A dispatch mode leaves an op on such types to them, and so sees the plain ops that they turn it into."""
    return any(map(is_traceable_wrapper_subclass_type, kinds))


def own_handler(kinds: Iterable[Any]) -> Any:
    """The `__torch_function__` of the one class among these that has written its own, if there is just one.

    PyTorch calls it with the current function mode off, so a mode that must see the calls inside calls it itself.
    """
    found = [kind.__torch_function__ for kind in kinds if not _is_default(kind.__torch_function__)]
    return found[0] if len(found) == 1 and torch._C._is_torch_function_enabled() else None


def _is_default(handler: Any) -> bool:
    default: Any = torch.Tensor.__torch_function__
    return getattr(handler, "__func__", handler) in (default.__func__, torch._C._disabled_torch_function_impl)


def is_transparent(kind: Any) -> bool:
    """Whether tensors of that type compute as plain ones do."""
    return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and _is_default(kind.__torch_function__)


def plain_parts(name: str, tensor: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensor itself, or those inside it, each named by its attribute after a dot."""
    if not is_wrapper(tensor):
        yield name, tensor
        return
    for attribute in tensor.__tensor_flatten__()[0]:
        if isinstance(inner := getattr(tensor, attribute), torch.Tensor):
            yield from plain_parts(f"{name}.{attribute}", inner)


def with_parts(wrapper: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    attributes, context = wrapper.__tensor_flatten__()
    held = {attribute: getattr(wrapper, attribute) for attribute in attributes}
    parts = {name: change(inner) if isinstance(inner, torch.Tensor) else inner for name, inner in held.items()}
    return type(wrapper).__tensor_unflatten__(parts, context, wrapper.shape, wrapper.stride())
