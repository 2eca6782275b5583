"""Adapter over PyTorch's functional collectives, and the one that it lacks: a reduction to one rank."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives
from torch.distributed.distributed_c10d import _resolve_process_group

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


def tracing() -> bool:
    return bool(_functional_collectives._are_we_tracing())


def group_named(name: Any) -> dist.ProcessGroup:
    return name if isinstance(name, dist.ProcessGroup) else _resolve_process_group(name)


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
