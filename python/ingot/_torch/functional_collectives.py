"""Adapter over PyTorch's functional collectives, and the one that it lacks: a reduction to one rank."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives
from torch.distributed.distributed_c10d import (
    _register_process_group,
    _resolve_process_group,
    _unregister_process_group,
)

ops = torch.ops._c10d_functional

REDUCTIONS: dict[str, Any] = {
    "sum": dist.ReduceOp.SUM,
    "avg": dist.ReduceOp.AVG,
    "product": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}
# PyTorch 2.10 would pass a gradient through these as if they were the identity.
HAVE_GRADIENTS = hasattr(_functional_collectives, "all_reduce_backward")
_PREMUL_SUM = "/premul_sum"


def tracing() -> bool:
    return bool(_functional_collectives._are_we_tracing())


def group_named(name: Any) -> dist.ProcessGroup:
    return name if isinstance(name, dist.ProcessGroup) else _resolve_process_group(name)


def premul_name(name: Any) -> Any:
    """A second name of the group, which marks a sum as pre-multiplied.

    NCCL picks its algorithm by the op, so ranks must agree on it. The name is the one argument of a collective that
    can carry that through every graph pass, whatever becomes of the multiplication on this rank.
    """
    group, marked = group_named(name), name + _PREMUL_SUM
    with contextlib.suppress(RuntimeError):
        if _resolve_process_group(marked) is group:
            return marked
    _unregister_process_group(marked)
    _register_process_group(marked, group)
    return marked


# This is what `torch.compiler.assume_constant_result` does, after a slow import of Dynamo that loading would pay for.
vars(premul_name)["_dynamo_marked_constant"] = True


def is_premul_name(name: Any) -> bool:
    return isinstance(name, str) and name.endswith(_PREMUL_SUM)


def _reduce(input: torch.Tensor, elsewhere: torch.Tensor, reduction: str, root: int, name: str) -> torch.Tensor:
    group = group_named(name)
    # Gloo uses the other ranks' tensors as scratch space.
    result = input.clone(memory_format=torch.contiguous_format)
    dist.reduce(result, dist.get_global_rank(group, root), REDUCTIONS[reduction], group)
    return result if group.rank() == root else result.copy_(elsewhere)


_library = torch.library.Library("ingot", "FRAGMENT")
# Ranks other than the root get a copy of `elsewhere`, so that one graph serves them all.
_library.define("reduce(Tensor input, Tensor elsewhere, str reduce_op, int root, str group_name) -> Tensor")
_library.impl("reduce", _reduce, "CompositeExplicitAutograd")
reduce = torch.ops.ingot.reduce.default
torch.library.register_fake(reduce, lambda input, *rest: input.new_empty(input.shape), lib=_library)
