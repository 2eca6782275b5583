"""The layers of flash-linear-attention, if it is installed. In eager they need a GPU."""

from __future__ import annotations

import ast
import functools
import importlib
import importlib.util
import inspect
import pathlib
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch.export import Dim

from zoo.check import Case, built

_WIDTH = 256
# Each layer gets those of these that it takes, and if it cannot run so, the next row too.
_SETTINGS = (
    {"hidden_size": _WIDTH, "num_heads": 4, "head_dim": 64, "num_key_value_heads": 4, "layer_idx": 0},
    {"num_heads": None, "num_hidden_layers": 2},
    {"num_heads": 8},
    {"num_heads": 16, "num_kv_heads": 1},
)
_SHAPES = {0: Dim("batch", min=1, max=16), 1: Dim("length", min=65, max=512)}
_SIZES = ((2, 80), (3, 211))
# For bfloat16, which most of the kernels demand.
_TOLERANCE = 0.03


class _Output(torch.nn.Module):
    def __init__(self, layer: torch.nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: torch.Tensor) -> Any:
        result = self.layer(x)
        return result[0] if isinstance(result, tuple) else result


def _keep_one_config() -> None:
    """To time every config takes minutes for each layer. The first is the smallest, and so fits any card."""
    make = triton.runtime.Autotuner.__init__

    def first_only(self: Any, fn: Any, arg_names: Any, configs: Any, *args: Any, **kwargs: Any) -> None:
        pruned = kwargs.get("prune_configs_by") and kwargs["prune_configs_by"].get("early_config_prune")
        make(self, fn, arg_names, configs if pruned else list(configs)[:1], *args, **kwargs)

    triton.runtime.Autotuner.__init__ = first_only


def _inputs(batch: int, length: int) -> dict[str, Any]:
    return {"x": torch.randn(batch, length, _WIDTH, dtype=torch.bfloat16)}


def candidates(name: str) -> list[Callable[[], Case]]:
    _keep_one_config()
    kind = getattr(importlib.import_module("fla.layers"), name)
    taken = inspect.signature(kind).parameters

    def case(settings: dict[str, Any]) -> Case:
        layer = built(lambda: kind(**{key: value for key, value in settings.items() if key in taken}))
        return Case(_Output(layer).bfloat16().eval(), _inputs, {"x": _SHAPES}, _SIZES, _TOLERANCE)

    return [functools.partial(case, _SETTINGS[0] | more) for more in _SETTINGS]


def _first_that_runs(name: str) -> Case:
    errors = []
    for make in candidates(name):
        try:
            case = make()
            case.model.cuda()(_inputs(*_SIZES[0])["x"].cuda())
        except Exception as error:
            errors.append(error)
        else:
            return case
    raise errors[0]


def layers() -> dict[str, Callable[[], Case]]:
    """From its source: to import it starts CUDA, which a forked process could then not use."""
    if (spec := importlib.util.find_spec("fla")) is None:
        return {}
    paths = (pathlib.Path(folder, "layers", "__init__.py") for folder in spec.submodule_search_locations or ())
    statements = ast.parse(next(path for path in paths if path.exists()).read_text()).body
    names = (s.value for s in statements if isinstance(s, ast.Assign) and ast.unparse(s.targets[0]) == "__all__")
    return {name: functools.partial(_first_that_runs, name) for name in ast.literal_eval(next(names))}
