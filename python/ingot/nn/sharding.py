"""Tells DTensor along which axes the layers' ops may be split. A choice places the results, then the inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from ingot._torch.sharding import cache_by_every_argument
from ingot.nn.kernels import norm, pointwise, rope  # noqa: F401

Choices = list[tuple[list[Any], list[Any]]]
WHOLE = Replicate()


def _rule(name: str) -> Callable[[Callable[..., Choices]], None]:
    def register(choices: Callable[..., Choices]) -> None:
        if not hasattr(torch.ops.ingot, name):
            # Registration is turned off, and DTensor sees only registered ops.
            return
        op = getattr(torch.ops.ingot, name).default

        def listed(*args: Any) -> Choices:
            # An argument that is no tensor has no placement.
            return [
                (results, [p if hasattr(a, "placements") else None for a, p in zip(args, inputs + [None] * len(args))])
                for results, inputs in choices(*args)
            ]

        register_sharding(op)(listed)
        cache_by_every_argument(op)

    return register


def _rows(x: Any) -> list[Any]:
    """Whole, or split along any axis but the last."""
    return [WHOLE, *map(Shard, range(x.ndim - 1))]


def _summed(rows: Any, wanted: bool = True) -> Any:
    """The placement of a sum over the rows. One that was not asked for is empty."""
    return Partial() if wanted and rows != WHOLE else WHOLE


@_rule("norm")
def _norm(x: Any, *rest: Any) -> Choices:
    return [([p, p], [p, WHOLE, WHOLE]) for p in _rows(x)]


@_rule("add_norm")
def _add_norm(x: Any, *rest: Any) -> Choices:
    return [([p, p, p], [p, p, WHOLE, WHOLE]) for p in _rows(x)]


@_rule("norm_backward")
def _norm_backward(grad: Any, x: Any, weight: Any, stats: Any, extra: Any, centered: bool, *rest: Any) -> Choices:
    return [([p, _summed(p), _summed(p, centered)], [p, p, WHOLE, p, p]) for p in _rows(x)]


def _elements(x: Any, gated: bool) -> list[Any]:
    """A gate pairs the two halves of a row, so then rows stay whole."""
    return _rows(x) if gated else [*_rows(x), Shard(x.ndim - 1)]


@_rule("activation")
def _activation(x: Any, curve: str, gated: bool, *rest: Any) -> Choices:
    return [([p], [p]) for p in _elements(x, gated)]


@_rule("activation_backward")
def _activation_backward(
    grad: Any, x: Any, curve: str, gated: bool, alpha: float, limit: float, summed: bool
) -> Choices:
    last = Shard(x.ndim - 1)
    return [([p, Shard(0) if summed and p == last else _summed(p, summed)], [p, p]) for p in _elements(x, gated)]


@_rule("rope")
def _rope(t: Any, freqs: Any, starts: Any, cu_seqlens: Any, tensor_format: str, *rest: Any) -> Choices:
    """A token's angle follows from its place, so the sequence stays whole."""
    choices: Choices = [([p], [p, WHOLE, WHOLE, WHOLE]) for p in (WHOLE, Shard(t.ndim - 2))]
    if "b" in tensor_format:
        batch = Shard(tensor_format.index("b"))
        choices.append(([batch], [batch, WHOLE, Shard(0), WHOLE]))
    return choices
