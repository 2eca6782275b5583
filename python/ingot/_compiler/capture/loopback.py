"""Collectives with no communication, as if every other rank held the same data as this one.

Export runs both the model and its package this way. So one process can export for all, and it never waits for a peer.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ingot._compiler.capture import tape
from ingot._torch.collective_ops import Collective, Tensors, translate


def _reduced(x: torch.Tensor, reduction: str | None, size: int) -> torch.Tensor:
    return x * size if reduction == "sum" else x**size if reduction == "product" else x


def _exchanged(collective: Collective, x: torch.Tensor, rank: int) -> torch.Tensor:
    """What this rank sends to itself comes from each rank, cut or padded where another count is expected."""
    own = x.split(list(collective.send_counts))[rank]
    return torch.cat([torch.cat([own, own.new_zeros(count)])[:count] for count in collective.receive_counts])


def perform(collective: Collective, sends: Tensors, receives: Tensors) -> None:
    rank, size = collective.group.rank(), collective.group.size()
    if collective.kind == "reduce" and rank != collective.root:
        return
    for send, receive in zip(sends, receives, strict=True):
        result = send.reshape(-1)
        if collective.kind == "all_to_all":
            result = _exchanged(collective, result, rank)
        elif collective.kind == "all_gather":
            result = result.repeat(size)
        elif collective.kind == "reduce_scatter":
            result = result.view(size, receive.numel())[rank]
        receive.copy_(_reduced(result, collective.reduction, size).view(receive.shape))


def apply(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return translate(op, args, kwargs, perform)


def execute(step: tape.Exchange, real: Callable[[Any], Any]) -> None:
    """Runs a step of a tape. `real` turns operands into tensors and sizes into numbers, in any structure."""
    collective, factor = step.collective, real(step.factor)
    counts = real((collective.send_counts, collective.receive_counts))
    sends = [send if factor is None else send * factor for send in real(step.sends)]
    concrete = Collective(collective.kind, collective.group, collective.reduction, collective.root, *counts)
    perform(concrete, sends, real(step.receives))
