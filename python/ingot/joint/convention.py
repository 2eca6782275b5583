"""Calls forward and backward as entries of a package. It needs no tracer, so a saved step starts quickly."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ingot._torch import training
from ingot._torch.tensors import reinterpret_tensor
from ingot.joint.step import BoxedFunction


@dataclasses.dataclass
class CallingConvention:
    """How a graph's tensors pass through an entry, which takes dense tensors and gives row-major ones.

    `spans` has, for each input that is not dense, its index and the length of the memory passed in its place.
    `outputs` has, for each of the graph's, one of the entry's, and then any sizes, strides and offset to view it with.
    """

    spans: list[list[int]]
    outputs: list[list[Any]]

    def enter(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        passed = list(inputs)
        for index, length in self.spans:
            passed[index] = reinterpret_tensor(passed[index], (length,), (1,), 0)
        return passed

    def boxed(self, entry: Callable[..., Any]) -> BoxedFunction:
        picks = [(index, view and (tuple(view[0]), tuple(view[1]), view[2])) for index, *view in self.outputs]

        def run(inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
            made = entry(*self.enter(inputs))
            inputs.clear()
            return [reinterpret_tensor(made[index], *view) if view else made[index] for index, view in picks]

        return run


@dataclasses.dataclass
class BackwardChain:
    """Backward in pieces. Its tensors are numbered: backward's inputs, and then each piece's outputs in turn.

    `takes` has each piece's inputs, `gives` backward's outputs, and `overwritten` the inputs that a piece writes to.
    """

    takes: list[list[int]]
    gives: list[int]
    overwritten: list[int]

    def boxed(self, pieces: Sequence[BoxedFunction]) -> BoxedFunction:
        last = {index: piece for piece, taken in enumerate([*self.takes, self.gives]) for index in taken}
        ends = [[index for index in taken if last[index] == piece] for piece, taken in enumerate(self.takes)]

        def run(tensors: list[Any]) -> Sequence[torch.Tensor]:
            for index in self.overwritten:
                if training.is_needed_later(tensors[index]):
                    tensors[index] = tensors[index].clone()
            for piece, taken, ended in zip(pieces, self.takes, ends, strict=True):
                given = [tensors[index] for index in taken]
                for index in ended:
                    tensors[index] = None
                tensors += piece(given)
            outputs = [tensors[index] for index in self.gives]
            tensors.clear()
            return outputs

        return run


def joined(entries: Sequence[BoxedFunction], chain: BackwardChain | None) -> tuple[BoxedFunction, BoxedFunction | None]:
    """Forward and backward, from a step's entries in order."""
    forward, *pieces = entries
    return forward, chain.boxed(pieces) if chain else pieces[0] if pieces else None
