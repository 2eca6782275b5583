"""The table of ops: how each of PyTorch's becomes IR. What it lacks is decomposed into ops that it has.

A rule gets a `Call`, and then its op's arguments: tensors as values of the IR, symbolic integers as indices, and
symbolic floats as `Real`s. What it returns is cast and broadcast to the op's results. It never writes: an op that works
in place uses the rule of its functional twin. It may return `NotImplemented`, which leaves the op to its decomposition.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from ingot._compiler._ir import Index
from ingot._compiler.lower.tensor import Graph, Shape, Tensor, working
from ingot._compiler.overloads import keys_of
from ingot._torch.dispatch import DisableTorchDispatch, DisableTorchFunction, OpOverload, OpOverloadPacket

Rule = Callable[..., Any]
_R = TypeVar("_R", bound=Rule)
# An op whose library may not be loaded goes by its qualified name.
Key = OpOverload | OpOverloadPacket | str
TABLE: dict[Key, Rule] = {}


@dataclasses.dataclass(frozen=True, eq=False)
class Real(Tensor):
    """A Python float that only a call knows. It promotes as a number does, not as a tensor."""


@dataclasses.dataclass(frozen=True)
class Call:
    """`dtype`, `shape` and `strides` are those of the first result. `seed` gives a key that no other random op has."""

    graph: Graph
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    seed: Callable[[], Tensor]

    def full(self, value: Any, dtype: torch.dtype | None = None) -> Tensor:
        return self.graph.full(self.shape, value, dtype or self.dtype)


def rule(*ops: Key) -> Callable[[_R], _R]:
    """A packet stands for all its overloads that have no rule of their own."""

    def register(function: _R) -> _R:
        TABLE.update(dict.fromkeys(ops, function))
        return function

    return register


def key_of(op: OpOverload) -> Any:
    """Under what the table has the op's rule, or None."""
    return next((key for key in keys_of(op) if key in TABLE), None)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | Index | Real)


@functools.cache
def _promoted(a: tuple[Any, ...], b: tuple[Any, ...]) -> torch.dtype:
    with DisableTorchFunction(), DisableTorchDispatch():
        return torch.result_type(
            *(torch.empty([1] * x[1], dtype=x[0], device="meta") if x[1:] else x[0]() for x in (a, b))
        )


def promoted(a: Any, b: Any) -> torch.dtype:
    def kind(x: Any) -> tuple[Any, ...]:
        return ({Index: int, Real: float}.get(type(x), type(x)),) if is_number(x) else (x.dtype, min(x.ndim, 1))

    return _promoted(kind(a), kind(b))


def operands(call: Call, values: Sequence[Any], common: torch.dtype, *, wide_numbers: bool = False) -> list[Any]:
    """Each in the working dtype for `common`, to which it is first rounded; but for numbers, with `wide_numbers`."""

    def convert(x: Any) -> Any:
        if is_number(x):
            return call.graph.full(
                (), x, working(common) if wide_numbers and common.is_floating_point else common
            ).widened()
        if not isinstance(x, Tensor):
            return x
        # Sizes that only a guard makes equal become the result's.
        sizes = call.shape[len(call.shape) - x.ndim :]
        return x.to(common).widened().expand([own if own == 1 else size for own, size in zip(x.shape, sizes)])

    return list(map(convert, values))


def pointwise(*ops: Key, wide_numbers: bool = True) -> Callable[[_R], _R]:
    """For a function of the op's arguments, whose tensors and numbers it gets as tensors of the working dtype."""

    def register(function: _R) -> _R:
        def run(call: Call, *args: Any, **kwargs: Any) -> Any:
            converted = operands(call, [*args, *kwargs.values()], call.dtype, wide_numbers=wide_numbers)
            return function(*converted[: len(args)], **dict(zip(kwargs, converted[len(args) :])))

        rule(*ops)(run)
        return function

    return register
