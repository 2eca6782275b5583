"""What takes the place of the expansions that PyTorch's tracing makes in Python, some of which differ from eager."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ingot._compiler.kernels.registry import DECOMPOSITIONS
from ingot._compiler.lower.table import TABLE
from ingot._compiler.overloads import overloads_of
from ingot._torch.dispatch import OpOverloadPacket, is_composite, is_expanded_in_python

aten = torch.ops.aten


@functools.cache
def for_capture() -> dict[Any, Any]:
    """An op that has a rule stays whole, and a composite op goes through our decomposition if it has one."""
    keys = (key for key in TABLE if not isinstance(key, str))
    listed = (op for key in keys for op in (overloads_of(key) if isinstance(key, OpOverloadPacket) else [key]))
    whole = dict.fromkeys(op for op in listed if is_expanded_in_python(op) and not is_composite(op))
    return whole | {op: function for op, function in DECOMPOSITIONS.items() if is_composite(op)}


@functools.cache
def for_autograd() -> dict[Any, Any]:
    """For a graph that is differentiated or made functional first, and that must hold only PyTorch's ops.

    Batch norm declares that it writes its statistics only when it is expanded.
    """
    return {
        op: function
        for op, function in for_capture().items()
        if (op is aten.one_hot.default or "upsample" in op.name() if function else "batch_norm" not in op.name())
    }
