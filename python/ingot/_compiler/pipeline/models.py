"""What the caller passed as a model, as the function that a call of it runs."""

from __future__ import annotations

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ingot._base.source import is_library
from ingot._compiler.capture import exported
from ingot._torch.graphs import module_of
from ingot.errors import ExportError


def function_of(model: Any) -> Callable[..., Any]:
    if isinstance(model, torch.export.ExportedProgram):
        return module_of(model)
    if not callable(model):
        raise ExportError(f"the model must be a module, a function or an ExportedProgram, not a {type(model).__name__}")
    return model


@functools.lru_cache(maxsize=1024)
def _reads_mode(kind: type) -> bool:
    """Whether some method that a call may run looks at `self.training`."""
    members = (item for base in kind.__mro__ if base not in torch.nn.Module.__mro__ for item in vars(base).items())
    methods = (inspect.unwrap(f) for name, f in members if inspect.isfunction(f) and name not in ("__init__", "train"))
    return any(inspect.isfunction(method) and "training" in method.__code__.co_names for method in methods)


def _trains(module: torch.nn.Module) -> bool:
    if isinstance(module, torch.fx.GraphModule):
        return any(map(exported.was_traced_in_training, module.graph.nodes))
    return module.training and _reads_mode(type(module))  # type: ignore[arg-type]


def warn_of_training(modules: Mapping[str, torch.nn.Module]) -> None:
    """`modules` are keyed by the prefixes of their names."""
    found = [
        f"{prefix + name!r} ({type(module).__name__})" if prefix + name else f"the {type(module).__name__}"
        for prefix, root in modules.items()
        for name, module in root.named_modules()
        if _trains(module)
    ]
    if not found:
        return
    level = 1
    while is_library(sys._getframe(level - 1).f_globals.get("__name__", "")) and sys._getframe(level - 1).f_back:
        level += 1
    others = f" and {len(found) - 1} more are" if len(found) > 1 else " is"
    warnings.warn(
        f"{found[0]}{others} in training mode, so the package keeps any dropout and updates any batch statistics. "
        "Call model.eval() first to export for inference.",
        stacklevel=level,
    )
