"""What the caller passed as a model, as the function that a call of it runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ingot.errors import ExportError


def function_of(model: Any) -> Callable[..., Any]:
    if isinstance(model, torch.export.ExportedProgram):
        return model.module(check_guards=False)
    model = getattr(model, "_orig_mod", model) if isinstance(model, torch.nn.Module) else model
    if not callable(model):
        raise ExportError(f"the model must be a module, a function or an ExportedProgram, not a {type(model).__name__}")
    return model
