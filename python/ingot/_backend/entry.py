"""Adapter over AOTAutograd: the function that `torch.compile` calls with each graph that Dynamo captures.

AOTAutograd turns it into ATen ops, and takes care of tensor subclasses, of results that alias inputs, and of autograd:
where a gradient is needed, both the forward and the backward graph come here.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from ingot._backend import kernels
from ingot._backend.build import Options
from ingot._backend.runner import Boxed
from ingot._compiler.lower import expansions
from ingot._torch import repairs
from ingot._torch.backend import aot_autograd, min_cut_rematerialization_partition, recognise_without_gpu
from ingot._torch.dispatch import expanded_by
from ingot._torch.settings import configured
from ingot.errors import ExportError

_MODES: dict[str | None, dict[str, Any]] = {
    None: {},
    # Plans run as CUDA graphs in any case.
    "reduce-overhead": {},
    "max-autotune": {"tune": "full"},
    "max-autotune-no-cudagraphs": {"tune": "full", "graphs": False},
}
_OPTIONS = ("tune", "libraries", "optimize", "graphs", "cache")

recognise_without_gpu()
repairs.for_ops_that_write()


def _options(mode: str | None, given: dict[str, Any]) -> Options:
    if mode not in _MODES:
        raise ExportError(f"unknown mode {mode!r}: expected one of default, {', '.join(filter(None, _MODES))}")
    if unknown := sorted(set(given) - set(_OPTIONS)):
        raise ExportError(f'backend "ingot" has no option {unknown[0]!r}: expected some of {", ".join(_OPTIONS)}')
    return Options(**_MODES[mode] | given)


def compile_graph(
    module: torch.fx.GraphModule,
    inputs: list[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    chosen = _options(mode, options or {})
    training = dataclasses.replace(chosen, for_backward=True)
    kernels.convert(module)
    # Only the second version says which views of one tensor an op writes.
    with configured({"enable_auto_functionalized_v2": True}), expanded_by(expansions.for_autograd()):
        return aot_autograd(
            inference_compiler=lambda graph, _: Boxed(graph, chosen),
            fw_compiler=lambda graph, _: Boxed(graph, training),
            bw_compiler=lambda graph, _: Boxed(graph, chosen),
            partition_fn=min_cut_rematerialization_partition,
            keep_inference_input_mutations=True,
        )(module, inputs)
