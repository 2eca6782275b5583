"""`export_model`: writes a lowered module as a package."""

import dataclasses
import pathlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import Dim

import ingot
from ingot import _needs_torch  # noqa: F401
from ingot._compiler.capture.trees import open_node
from ingot.aot_tensor.api.lowering import LoweringResult, example_tuples

__all__ = ["ExportOptions", "export_model"]


@dataclasses.dataclass(frozen=True)
class ExportOptions:
    """`validation_inputs` are more examples, on which the package must match the module too."""

    validation_inputs: Sequence[Sequence[Any]] = dataclasses.field(default=(), kw_only=True)


def _every_size(values: list[Any]) -> Any:
    """The `dynamic_shapes` that lets all sizes vary, for what the examples have in one place."""
    if ranks := [value.dim() for value in values if isinstance(value, torch.Tensor)]:
        return dict.fromkeys(range(min(ranks)), Dim.AUTO)
    nodes = [node for node in map(open_node, values) if node]
    keys = {key: None for node in nodes for key in node.keys}
    return {key: _every_size([dict(zip(n.keys, n.children)).get(key) for n in nodes]) for key in keys} or None


def export_model(lowering: LoweringResult, *, options: ExportOptions | None = None) -> pathlib.Path:
    """Writes `model.ingot` in the lowering's folder, and gives its path. Sizes vary as far as the model allows."""
    more = example_tuples("export_model: validation_inputs", (options or ExportOptions()).validation_inputs)
    examples = list({tuple(map(id, example)): example for example in [*lowering._examples, *more]}.values())
    path = lowering.work_dir / "model.ingot"
    shapes = list((_every_size(examples) or {}).values())
    ingot.export(lowering.module, examples, path, shapes, lowering._targets)
    return path
