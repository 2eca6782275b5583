"""Adapter over Dynamo's Triton nodes: each becomes one op of ours, whose body is the plain launch.

PyTorch's own path gives a kernel a private copy of each tensor that it writes, so views that overlapped no longer do.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from ingot._compiler.capture.weights import memory_of
from ingot._compiler.sizes.exprs import expr_of
from ingot._compiler.triton.anywhere import launch
from ingot._compiler.triton.binding import bind
from ingot._custom.fake import Addresses
from ingot._custom.writes import written_by
from ingot._guards import watch
from ingot._torch.backend import triton_kernel_wrap as wrapped


def _arguments(constant_args_idx: int, tma_descriptor_metadata: Any, kwargs: Any, **_: Any) -> dict[str, Any]:
    arguments = {**kwargs, **wrapped.kernel_side_table.get_constant_args(constant_args_idx)}
    # The graph may have put another launch before it than eager mode did.
    arguments.pop("launch_pdl", None)
    for name, metadata in tma_descriptor_metadata.items():
        (block,) = wrapped.maybe_unpack_tma_stable_metadata(metadata)  # type: ignore[misc]
        arguments[name] = TensorDescriptor.from_tensor(arguments[name], list(block))
    return arguments


def run_kernel(*, kernel_idx: int, grid: Sequence[Any], **rest: Any) -> None:
    """Does what a node of `triton_kernel_wrapper_mutation` says. An autotuner comes with a grid for each config."""
    kernel: Any = wrapped.kernel_side_table.get_kernel(kernel_idx)
    watch.note_kernel(kernel)

    def pick(meta: dict[str, Any]) -> Any:
        if len(grid) == 1:
            return grid[0]
        pairs = zip(kernel.configs, grid, strict=True)
        return next(sizes for config, sizes in pairs if all(meta.get(k, v) == v for k, v in config.kwargs.items()))

    launch(kernel, pick, **_arguments(**rest))


def _written_memory(node: dict[str, Any]) -> set[int]:
    """What any config of the kernel may write; everything, if none compiles."""
    kernel: Any = wrapped.kernel_side_table.get_kernel(node["kernel_idx"])
    choices = [config.all_kwargs() for config in kernel.configs] if isinstance(kernel, Autotuner) else [{}]
    while not isinstance(kernel, JITFunction):
        kernel = kernel.fn
    found: list[set[int]] = []
    for choice in choices:
        with contextlib.suppress(Exception), Addresses():
            call = bind(kernel, (1,), (), _arguments(**node) | choice).mapped(lambda p: p, expr_of)
            found.append(set(map(memory_of, written_by(call))))
    tensors = [value for value in node["kwargs"].values() if isinstance(value, torch.Tensor)]
    return set().union(*found) if found else set(map(memory_of, tensors))


@dataclasses.dataclass(frozen=True)
class _Slot:
    """Stands for an element of one of the op's lists."""

    group: str
    index: int


_sites: list[Any] = []


@torch.library.custom_op("ingot::triton_launch", mutates_args=("writes",))
def _launch(
    site: int, reads: list[torch.Tensor], writes: list[torch.Tensor], integers: list[int], reals: list[float]
) -> None:
    groups: dict[str, Any] = {"reads": reads, "writes": writes, "integers": integers, "reals": reals}

    def fill(value: Any) -> Any:
        if not isinstance(value, _Slot):
            return value
        return bool(integers[value.index]) if value.group == "flags" else groups[value.group][value.index]

    run_kernel(**torch.fx.node.map_aggregate(_sites[site], fill))


def _replace(graph: torch.fx.Graph, node: torch.fx.Node) -> None:
    written = _written_memory(dict(torch.fx.map_arg(node.kwargs, lambda given: given.meta["example_value"])))
    groups: dict[str, list[torch.fx.Node]] = {"reads": [], "writes": [], "integers": [], "reals": []}

    def place(given: torch.fx.Node) -> Any:
        value = given.meta["example_value"]
        if isinstance(value, bool | torch.SymBool):
            groups["integers"].append(graph.call_function(torch.sym_ite, (given, 1, 0)))
            return _Slot("flags", len(groups["integers"]) - 1)
        if isinstance(value, torch.Tensor):
            # A view that is only read goes with those that are written, or it would not see the writes.
            group = "writes" if memory_of(value) in written else "reads"
        else:
            group = "integers" if isinstance(value, int | torch.SymInt) else "reals"
        groups[group].append(given)
        return _Slot(group, len(groups[group]) - 1)

    with graph.inserting_before(node):
        _sites.append(torch.fx.map_arg(node.kwargs, place))
    node.target, node.args, node.kwargs = torch.ops.ingot.triton_launch.default, (len(_sites) - 1, *groups.values()), {}


def convert(module: torch.fx.GraphModule) -> None:
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            nodes = part.graph.find_nodes(op="call_function", target=wrapped.triton_kernel_wrapper_mutation)
            for node in nodes:
                _replace(part.graph, node)
            if nodes:
                part.recompile()
