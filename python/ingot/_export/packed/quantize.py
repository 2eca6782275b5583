"""`quantize=`: rounds the weights of a model's linear layers."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ingot._export.packed.unpacking import unpack_on_reading
from ingot._runtime.packing import Form
from ingot._torch.tensors import tensor_tables
from ingot.errors import ExportError

# A narrower matrix saves nothing, and is often a gate that rounding would upset.
_LEAST = 16
_GROUPS = (64, 32)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _is_turned(module: torch.nn.Module) -> bool:
    """GPT-2's linear layer."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def _form_of(kind: str, weight: torch.Tensor, holders: Mapping[str, Any], finer: Collection[str]) -> Form | None:
    """`holders` are the modules that have this weight, by name."""
    linear = [module for module in holders.values() if isinstance(module, torch.nn.Linear) or _is_turned(module)]
    plain = type(weight) is torch.nn.Parameter and weight.dtype in _DTYPES and not weight.is_meta
    if not linear or not plain or min(weight.shape) < _LEAST:
        return None
    turned = _is_turned(linear[0])
    group = next((size for size in _GROUPS if weight.shape[0 if turned else 1] % size == 0), 0)
    # A table of embeddings loses much more from four bits than its share of the weights.
    if kind == "int4" and (not group or len(linear) < len(holders) or any(name in finer for name in holders)):
        kind = "int8"
    return Form(kind, str(weight.dtype).removeprefix("torch."), tuple(weight.shape), group * (kind == "int4"), turned)


def linear_layers(
    modules: Mapping[str, torch.nn.Module], kind: str, finer: Collection[str]
) -> tuple[dict[str, Form], str]:
    """Changes the modules, which are keyed by the prefixes of their names. Gives each weight's form, and a note."""
    holders: dict[torch.Tensor, dict[str, Any]] = collections.defaultdict(dict)
    total = sum(weight.numel() for weight in {weight for root in modules.values() for weight in root.parameters()})
    for prefix, root in modules.items():
        for name, module in root.named_modules(prefix=prefix.rstrip("."), remove_duplicate=False):
            if (weight := tensor_tables(module)[0].get("weight")) is not None:
                holders[weight][name] = module
    forms: dict[str, Form] = {}
    count, error, size = 0, 0.0, 0.0
    for weight, named in holders.items():
        if (form := _form_of(kind, weight, named, finer)) is None:
            continue
        names = [f"{name}.weight".lstrip(".") for name in named]
        if not weight.isfinite().all():
            raise ExportError(f"{names[0]!r} has values that are not finite, so it cannot be quantised")
        parts = form.pack(weight)
        for module in set(named.values()):
            del module.weight
            for suffix, part in parts.items():
                module.register_buffer(f"weight{suffix}", part)
            unpack_on_reading(module, form.unpack)
        forms |= dict.fromkeys(names, form)
        count += weight.numel()
        error += float((module.weight.float() - weight).square().sum())
        size += float(weight.float().square().sum())
    if not forms:
        raise ExportError(f"quantize={kind!r}: the model has no linear layer with a plain weight of 16 x 16 or more")
    change = math.sqrt(error / size) if size else 0
    return forms, f"quantize={kind!r} packed {count / total:.0%} of the parameters, and changed them by {change:.2%}"
