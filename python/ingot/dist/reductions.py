"""`torch.distributed`'s three reductions, with its arguments, for ops that include a pre-multiplied sum."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ingot._torch import functional_collectives
from ingot.errors import InputError

Group = dist.ProcessGroup | DeviceMesh | None
Output = TypeVar("Output", torch.Tensor, Sequence[torch.Tensor])

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclasses.dataclass(frozen=True, eq=False)
class PremulSum:
    factor: Any


def premul_sum(factor: float | torch.Tensor) -> PremulSum:
    """The op that gives the sum over ranks of `factor * x`. Each rank multiplies first, by a factor of its own.

    Args:
        factor: A number, or a tensor of one element, read at each collective and converted to the data's dtype.
    """
    if isinstance(factor, torch.Tensor):
        if factor.numel() != 1 or factor.is_complex():
            raise InputError(
                f"premul_sum: expected a factor of one real element, got {factor.dtype} {list(factor.shape)}"
            )
    elif isinstance(factor, bool) or not isinstance(factor, (int, float, torch.SymInt, torch.SymFloat)):
        raise InputError(f"premul_sum: expected a number or a tensor of one element, got {type(factor).__name__}")
    return PremulSum(factor)


def _reduction(op: Any) -> str:
    if isinstance(op, PremulSum):
        return "sum"
    for name, known in functional_collectives.REDUCTIONS.items():
        # Given `is`, Dynamo would reuse the compiled code for any other op.
        if op == name if isinstance(op, str) else id(op) == id(known):
            return name
    # Dynamo follows only the comparison above; a copy of an op needs this one.
    for name, known in functional_collectives.REDUCTIONS.items():
        if known == getattr(op, "op", op):
            return name
    raise InputError(f"expected ingot.dist.premul_sum(factor) or one of {list(functional_collectives.REDUCTIONS)}, got {op!r}")


def _term(tensor: torch.Tensor, op: Any) -> torch.Tensor:
    """This rank's part of the reduction. Export knows these two products, and leaves them to NCCL."""
    factor = op.factor if isinstance(op, PremulSum) else None
    if not functional_collectives.HAVE_GRADIENTS and (
        _recorded(tensor) or (isinstance(factor, torch.Tensor) and _recorded(factor))
    ):
        raise InputError("collectives have gradients only from PyTorch 2.11 on: detach the tensor")
    if factor is None:
        return tensor.contiguous()
    if tensor.dtype not in _FLOATS:
        raise InputError(f"premul_sum: expected float16, bfloat16, float32 or float64 data, got {tensor.dtype}")
    if isinstance(factor, torch.Tensor):
        return tensor.contiguous() * factor.to(tensor.device, tensor.dtype).reshape(())
    product: torch.Tensor = torch.ops.aten.mul.Scalar(tensor.contiguous(), factor)
    return product


def _process_group(group: Group) -> dist.ProcessGroup:
    if isinstance(group, DeviceMesh):
        return group.get_group()
    found = dist.group.WORLD if group is None else group
    if found is None:
        raise InputError("there is no default process group: call torch.distributed.init_process_group first")
    if isinstance(found, int):
        raise InputError("expected a process group that this rank is in, got one that it is not in")
    return found


def _name(group: dist.ProcessGroup, op: Any) -> Any:
    return functional_collectives.premul_name(group.group_name) if isinstance(op, PremulSum) else group.group_name


def _in_place(output: torch.Tensor, term: torch.Tensor) -> bool:
    """Whether PyTorch's own collective will do, which copies less but which no tracer or gradient can follow."""
    return not functional_collectives.tracing() and output.is_contiguous() and not _recorded(output) and not _recorded(term)


def _recorded(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def all_reduce(tensor: torch.Tensor, op: Any = "sum", group: Group = None) -> torch.Tensor:
    """Replaces `tensor`, on every rank, with the reduction over the group, and returns it.

    Args:
        tensor: This rank's data.
        op: A `premul_sum`, or `ReduceOp`'s SUM, AVG, PRODUCT, MIN or MAX, or such a name in lower case.
        group: A process group or a mesh of one dimension. By default all ranks.
    """
    ranks, reduction, term = _process_group(group), _reduction(op), _term(tensor, op)
    if not _in_place(tensor, term):
        return tensor.copy_(functional_collectives.ops.wait_tensor(functional_collectives.ops.all_reduce(term, reduction, _name(ranks, op))))
    dist.all_reduce(term, functional_collectives.REDUCTIONS[reduction], ranks)
    return tensor if term is tensor else tensor.copy_(term)


def reduce(
    tensor: torch.Tensor, dst: int | None = None, op: Any = "sum", group: Group = None, *, group_dst: int | None = None
) -> torch.Tensor:
    """Like `all_reduce`, but only one rank's tensor changes: rank `dst` of the world, or `group_dst` of the group."""
    ranks = _process_group(group)
    members = dist.get_process_group_ranks(ranks)
    if (dst is None) == (group_dst is None):
        raise InputError("reduce: expected one of dst and group_dst")
    root = members.index(dst) if dst is not None and dst in members else group_dst
    if root is None or not 0 <= root < len(members):
        given = f"dst={dst}" if group_dst is None else f"group_dst={group_dst}"
        raise InputError(f"reduce: expected a destination in the group, whose ranks are {members}, got {given}")
    term = _term(tensor, op)
    if _recorded(term):
        raise InputError("reduce has no gradient: detach the tensor, or use all_reduce")
    result = functional_collectives.reduce(term, tensor, _reduction(op), root, _name(ranks, op))
    # The wait keeps a compiler from dropping the collective on a rank that does not use the result.
    return tensor.copy_(functional_collectives.ops.wait_tensor(result))


def reduce_scatter(
    output: Output, input: torch.Tensor | Sequence[torch.Tensor], op: Any = "sum", group: Group = None
) -> Output:
    """Reduces `input` over the group, writes piece `r` of the result to the `output` of rank `r`, and returns that.

    Args:
        output: A tensor; or a list of them, which are reduced in one collective with no concatenation.
        input: For each output, a tensor with that many elements for each rank. For a single output it may also be a
            list, with one tensor for each rank.
        op: As for `all_reduce`.
        group: As for `all_reduce`.
    """
    ranks, reduction = _process_group(group), _reduction(op)
    size = ranks.size()
    if isinstance(output, torch.Tensor):
        outputs, inputs = [output], [input if isinstance(input, torch.Tensor) else torch.stack(list(input))]
    else:
        outputs, inputs = list(output), [input] if isinstance(input, torch.Tensor) else list(input)
    if len(outputs) != len(inputs) or not outputs:
        raise InputError(f"reduce_scatter: expected one input for each of {len(outputs)} outputs, got {len(inputs)}")
    for piece, whole in zip(outputs, inputs):
        if whole.dtype != outputs[0].dtype or piece.dtype != whole.dtype or whole.numel() != size * piece.numel():
            raise InputError(
                f"reduce_scatter: expected {outputs[0].dtype} throughout and an input {size} times the size of its "
                f"output, got {whole.dtype} {list(whole.shape)} for {piece.dtype} {list(piece.shape)}"
            )
    terms = [_term(whole.reshape(-1), op) for whole in inputs]
    if len(terms) > 1:
        results = functional_collectives.ops.reduce_scatter_tensor_coalesced(terms, reduction, size, _name(ranks, op))
    elif _in_place(outputs[0], terms[0]):
        dist.reduce_scatter_tensor(outputs[0].view(-1), terms[0], functional_collectives.REDUCTIONS[reduction], ranks)
        return output
    else:
        results = [functional_collectives.ops.reduce_scatter_tensor(terms[0], reduction, size, _name(ranks, op))]
    for piece, result in zip(outputs, results):
        piece.copy_(functional_collectives.ops.wait_tensor(result).view(piece.shape))
    return output
