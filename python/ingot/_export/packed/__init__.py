"""Models whose weights are packed into fewer bits, as copies in which reading a weight unpacks it.

A trace of such a copy has the unpacking as ordinary ops, which the compiler moves into the matmuls.
"""

from __future__ import annotations

import copy
import dataclasses
import json
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ingot._compiler.capture.twin import twin
from ingot._compiler.pipeline.entries import modules_of
from ingot._export.packed import compressed, quantize
from ingot._runtime.packing import KINDS
from ingot._runtime.updates import PACKED
from ingot.errors import ExportError


@dataclasses.dataclass
class Prepared:
    """The model to export, files for its package, and notes for its report."""

    model: Any
    data: dict[str, bytes] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)


def _refuse_prepacked(modules: Mapping[str, torch.nn.Module]) -> None:
    for prefix, root in modules.items():
        for name, module in root.named_modules():
            if type(module).__module__.startswith("torch.ao.nn.quantized") and hasattr(module, "_packed_params"):
                raise ExportError(
                    f"{prefix + name!r} is quantised by torch.ao.quantization, whose weights only its CPU kernels can "
                    "read. Export the float model with quantize='int8', or quantise it with torchao"
                )


def prepare(model: Any, kind: str | None, finer: Collection[str] = ()) -> Prepared:
    """`model` is as for `ingot.export`, and `kind` is its `quantize`. The modules named `finer` keep 8 bits."""
    if kind is not None and kind not in KINDS:
        raise ExportError(f"quantize: expected None or one of {', '.join(map(repr, KINDS))}, got {kind!r}")
    functions = dict(model) if isinstance(model, Mapping) else {"forward": model}
    modules = modules_of(functions)
    _refuse_prepacked(modules)
    if kind is None and not any(map(compressed.is_compressed, modules.values())):
        return Prepared(model)
    owners = [getattr(function, "__self__", function) for function in functions.values()]
    if not all(isinstance(owner, torch.nn.Module) for owner in owners):
        raise ExportError("to pack its weights, export needs the model as a module or its methods, not as a function")
    copies: dict[int, Any] = {}
    for owner in owners:
        twin(owner, copies)
    functions = copy.deepcopy(functions, copies)
    prepared, modules = (
        Prepared(functions if isinstance(model, Mapping) else functions["forward"]),
        modules_of(functions),
    )
    with torch.no_grad():
        for module in modules.values():
            compressed.keep_packed(module)
        if kind is not None:
            forms, note = quantize.linear_layers(modules, kind, finer)
            prepared.data[PACKED] = json.dumps({name: vars(form) for name, form in forms.items()}).encode()
            prepared.notes.append(note)
    return prepared
