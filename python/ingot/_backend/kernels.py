"""Adapter over Dynamo's Triton nodes: each becomes a node of `ingot::triton_launch`.

PyTorch's own path gives a kernel a private copy of each tensor that it writes, so views that overlapped no longer do.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from ingot._compiler.capture.weights import memory_of
from ingot._compiler.sizes.exprs import expr_of
from ingot._compiler.triton.binding import bind
from ingot._custom.fake import Addresses
from ingot._custom.launch_op import TRITON_LAUNCH, BareLaunch, Group, map_operands, op_arguments
from ingot._custom.writes import written_by
from ingot._torch.backend import triton_kernel_wrap as wrapped


def launch_of(
    *, kernel_idx: int, constant_args_idx: int, grid: Sequence[Any], tma_descriptor_metadata: Any, kwargs: Any, **_: Any
) -> BareLaunch:
    """What a node of `triton_kernel_wrapper_mutation` says. An autotuner comes with a grid for each config."""
    kernel: Any = wrapped.kernel_side_table.get_kernel(kernel_idx)
    kwargs = {**kwargs, **wrapped.kernel_side_table.get_constant_args(constant_args_idx)}
    choices = [{}] if len(grid) == 1 else [config.kwargs for config in kernel.configs]
    blocks: dict[str, Any] = {}
    for name, metadata in tma_descriptor_metadata.items():
        (blocks[name],) = wrapped.maybe_unpack_tma_stable_metadata(metadata)  # type: ignore[misc]
    return BareLaunch(kernel, (), kwargs, list(zip(choices, grid, strict=True)), blocks)


def _example(node: Node) -> Any:
    return node.meta["example_value"]


def _written_memory(launch: BareLaunch) -> set[int]:
    """What any config of the kernel may write; everything, if none compiles."""
    kernel = launch.kernel
    choices = [config.all_kwargs() for config in kernel.configs] if isinstance(kernel, Autotuner) else [{}]
    while not isinstance(kernel, JITFunction):
        kernel = kernel.fn
    found: list[set[int]] = []
    for choice in choices:
        with contextlib.suppress(Exception), Addresses():
            args, kwargs = launch.arguments(_example)
            call = bind(kernel, (1,), args, kwargs | choice).mapped(lambda p: p, expr_of)
            found.append(set(map(memory_of, written_by(call))))
    values: list[Any] = []
    map_operands(launch.kwargs, lambda node: values.append(_example(node)))
    return set().union(*found) if found else {memory_of(v) for v in values if isinstance(v, torch.Tensor)}


def _replace(graph: torch.fx.Graph, node: Node) -> None:
    given: Any = node.kwargs
    written = _written_memory(launch := launch_of(**given))

    def group_of(operand: Node) -> Group:
        value = _example(operand)
        if isinstance(value, torch.Tensor):
            return "writes" if memory_of(value) in written else "reads"
        if isinstance(value, bool | torch.SymBool):
            return "flags"
        return "integers" if isinstance(value, int | torch.SymInt) else "reals"

    index, reads, writes, integers, reals = op_arguments(launch, group_of)
    with graph.inserting_before(node):
        integers = [graph.call_function(torch.sym_ite, (n, 1, 0)) if group_of(n) == "flags" else n for n in integers]
    node.target, node.args, node.kwargs = TRITON_LAUNCH, (index, reads, writes, integers, reals), {}


def convert(module: torch.fx.GraphModule) -> None:
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            nodes = part.graph.find_nodes(op="call_function", target=wrapped.triton_kernel_wrapper_mutation)
            for node in nodes:
                _replace(part.graph, node)
            if nodes:
                part.recompile()
