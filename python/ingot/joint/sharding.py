"""Fully sharded data parallelism that a tracer can follow: reading a parameter gathers it."""

from __future__ import annotations

import dataclasses
import threading
from typing import Any, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import ingot.dist
from ingot._torch import training
from ingot._torch.training import collectives
from ingot.errors import InputError

Model = TypeVar("Model", bound=torch.nn.Module)


@dataclasses.dataclass(frozen=True)
class _Layout:
    """How one parameter is spread. `rows` is its first size before data parallelism, or None if it is not split."""

    rows: int | None
    shards: Any
    replicas: Any
    dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    # The mesh and placements that tensor parallelism gave it.
    inner: tuple[DeviceMesh, tuple[Any, ...]] | None

    def __deepcopy__(self, memo: Any) -> _Layout:
        return self


def _padded(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    if tensor.shape[0] == rows:
        return tensor.contiguous()
    return torch.nn.functional.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, rows - tensor.shape[0])).contiguous()


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, part: torch.Tensor, layout: _Layout) -> torch.Tensor:
        context.layout, context.dtype, context.shape = layout, part.dtype, part.shape
        part, size = part.to(layout.dtype or part.dtype), layout.shards.size()
        if layout.rows is None or size == 1:
            return part.view_as(part)
        started = collectives.all_gather_into_tensor(
            _padded(part, -(-layout.rows // size)), size, layout.shards.group_name
        )
        whole: torch.Tensor = collectives.wait_tensor(started)
        return whole if whole.shape[0] == layout.rows else whole[: layout.rows]

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        layout = context.layout
        gradient = gradient.to(layout.reduce_dtype or context.dtype)
        size, groups = layout.shards.size(), [layout.shards, layout.replicas]
        if layout.rows is not None and size > 1:
            rows = -(-layout.rows // size)
            part = gradient.new_empty((rows, *gradient.shape[1:]))
            ingot.dist.reduce_scatter(part, _padded(gradient, rows * size), _average(layout.shards), groups.pop(0))
            gradient = part if rows == context.shape[0] else part[: context.shape[0]]
        for group in groups:
            if group is not None and group.size() > 1:
                gradient = ingot.dist.all_reduce(gradient.clone(), _average(group), group)
        return gradient.to(context.dtype), None


def _average(group: Any) -> Any:
    return ingot.dist.premul_sum(1 / group.size())


class _Running(threading.local):
    depth = 0


_running = _Running()


def _enter(module: torch.nn.Module, args: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _running.depth += 1


def _leave(module: torch.nn.Module, args: Any, result: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _running.depth = max(_running.depth - 1, 0)


def _computing() -> bool:
    """Elsewhere an attribute is the shard itself, for optimisers, initialisers and checkpoints."""
    return torch.compiler.is_dynamo_compiling() or _running.depth > 0 or training.running_autograd_node() is not None


def _gathering(name: str, layout: _Layout) -> property:
    def read(module: torch.nn.Module) -> Any:
        parameter = training.tables(module)[0][name]
        if not _computing():
            return parameter
        whole = _Gather.apply(parameter.to_local(), layout)
        if layout.inner is None:
            return whole
        return DTensor.from_local(whole, *layout.inner, shape=parameter.shape, stride=parameter.stride())

    return property(read)


def _sharded(
    parameter: torch.Tensor, mesh: DeviceMesh, whole_mesh: DeviceMesh, dtypes: tuple[Any, Any]
) -> tuple[torch.nn.Parameter, _Layout]:
    part, inner = training.local(parameter).detach(), None
    placements: list[Any] = [Replicate()] * whole_mesh.ndim
    if isinstance(parameter, DTensor):
        inner = (parameter.device_mesh, tuple(parameter.placements))
        placements[mesh.ndim :] = parameter.placements
    rows = part.shape[0] if part.ndim else None
    if rows is not None:
        each = -(-rows // mesh.size(mesh.ndim - 1))
        start = each * mesh.get_local_rank(mesh.ndim - 1)
        part = part[start : start + each]
        # Rows that tensor parallelism has split are split again, so the later mesh dimension is the outer one.
        splits = 1
        for dim, placement in enumerate(placements):
            splits *= whole_mesh.size(dim) if placement.is_shard(0) else 1
        placements[mesh.ndim - 1] = Shard(0) if splits == 1 else training.StridedShard(0, split_factor=splits)
    strides = torch.empty(parameter.shape, device="meta").stride()
    spec = training.make_spec(whole_mesh, placements, parameter.shape, strides, parameter.dtype)
    part = part.to("meta" if part.is_meta else mesh.device_type).clone(memory_format=torch.contiguous_format)
    # Copies that began differently would never meet again, since they get the same gradients.
    for dim, placement in enumerate(placements):
        if placement.is_replicate() and whole_mesh.size(dim) > 1 and not part.is_meta:
            torch.distributed.broadcast(part, group=whole_mesh.get_group(dim), group_src=0)
    dtype, reduce_dtype = dtypes if parameter.is_floating_point() else (None, None)
    replicas = mesh.get_group(0) if mesh.ndim == 2 else None
    layout = _Layout(rows, mesh.get_group(mesh.ndim - 1), replicas, dtype, reduce_dtype, inner)
    return torch.nn.Parameter(training.distributed(part, spec), parameter.requires_grad), layout


def _whole_mesh(model: torch.nn.Module, mesh: DeviceMesh) -> DeviceMesh:
    """One mesh for every parameter, since optimisers and gradient clipping cannot mix meshes."""
    inner = {p.device_mesh: name for name, p in model.named_parameters() if isinstance(p, DTensor)}
    if not inner:
        return mesh
    if len(inner) > 1:
        raise InputError(
            f"shard: expected tensor parallelism over one mesh, got another for each of {[*inner.values()]}"
        )
    ((other, name),) = inner.items()
    if not mesh.mesh_dim_names or not other.mesh_dim_names or set(mesh.mesh_dim_names) & set(other.mesh_dim_names):
        raise InputError(
            f"shard: {name} is already spread over {other}; expected other named dimensions of the same mesh, "
            f"such as mesh['dp'] beside mesh['tp'], got {mesh}"
        )
    return training.joined([mesh, other])


def shard(
    model: Model, mesh: DeviceMesh, *, param_dtype: torch.dtype | None = None, reduce_dtype: torch.dtype | None = None
) -> Model:
    """Splits every parameter's rows over the mesh, in place, and averages gradients over it. Returns the model.

    Each rank keeps its rows of its own copy, and what is replicated comes from the first rank that has it. Apply
    tensor parallelism first, and make the optimiser afterwards.

    Args:
        model: A module. Its parameters may be DTensors on other dimensions of the same mesh.
        mesh: The data-parallel ranks. With two dimensions, the first holds replicas and the second shards.
        param_dtype: What parameters are gathered and used as. By default their own dtype.
        reduce_dtype: What gradients are averaged as. By default the parameters' own dtype.
    """
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"shard: expected a module, got {type(model).__name__}")
    if not isinstance(mesh, DeviceMesh) or mesh.ndim > 2:
        raise InputError(f"shard: expected a DeviceMesh of one dimension, or of two (replicas, shards), got {mesh}")
    if any(hasattr(type(module), "_ingot_sharded") for module in model.modules()):
        raise InputError("shard: the model, or a part of it, is sharded already")
    whole_mesh = _whole_mesh(model, mesh)
    done = {
        parameter: _sharded(parameter, mesh, whole_mesh, (param_dtype, reduce_dtype))
        for parameter in model.parameters()
    }
    moved = {buffer: buffer if buffer.is_meta else buffer.to(mesh.device_type) for buffer in model.buffers()}
    for module in model.modules():
        module.register_forward_pre_hook(_enter, prepend=True)
        module.register_forward_hook(_leave, always_call=True)
        table, members = training.tables(module)[0], dict[str, Any](_ingot_sharded=True)
        for name, parameter in table.items():
            if parameter is not None:
                table[name], layout = done[parameter]
                members[name] = _gathering(name, layout)
        buffers = training.tables(module)[1]
        buffers |= {name: moved[buffer] for name, buffer in buffers.items() if buffer is not None}
        if len(members) > 1:
            module.__class__ = type(type(module).__name__, (type(module),), members)
    return model
