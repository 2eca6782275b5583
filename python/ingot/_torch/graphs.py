"""The modules that `torch.compile`, `torch.export` and FX make."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import OptimizedModule, mark_static_address
from torch._export import utils
from torch.export import _unlift

from ingot._torch.patching import in_this_thread


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` has wrapped. It has the signature and the names; a call goes to the wrapper."""
    while isinstance(module, OptimizedModule):
        module = module._orig_mod
    return module


def module_of(program: torch.export.ExportedProgram) -> torch.nn.Module:
    """A module that has the program's other guards, such as `n % 4 == 0`, would skip the check of its ranges."""
    module = program.module()
    module.register_forward_pre_hook(_unlift._check_input_constraints_for_module, with_kwargs=True, prepend=True)
    return module


def checking_sizes_by(check: Callable[..., None]) -> contextlib.AbstractContextManager[None]:
    """An exported module's own check of a size passes any that is symbolic."""
    return in_this_thread(utils, _check_symint=check)


def generator_of(graph: torch.fx.Graph) -> Any:
    """What writes the graph's Python."""
    return graph._codegen
