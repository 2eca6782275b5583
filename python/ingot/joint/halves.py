"""A half of a step as an entry of a package. It needs no tracer, so a saved step starts quickly."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import _reinterpret_tensor  # type: ignore[attr-defined]


@dataclasses.dataclass
class Crossing:
    """How a half's tensors pass through an entry, which takes dense tensors and gives row-major ones.

    `spans` has, for each input that is not dense, its index and the length of the memory passed in its place.
    `outputs` has, for each of the half's, one of the entry's, and then any sizes, strides and offset to view it with.
    """

    spans: list[list[int]]
    outputs: list[list[Any]]

    def enter(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        passed = list(inputs)
        for index, length in self.spans:
            passed[index] = _reinterpret_tensor(passed[index], (length,), (1,), 0)
        return passed

    def half(self, entry: Callable[..., Any]) -> Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]:
        picks = [(index, view and (tuple(view[0]), tuple(view[1]), view[2])) for index, *view in self.outputs]

        def run(inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
            made = entry(*self.enter(inputs))
            inputs.clear()
            return [_reinterpret_tensor(made[index], *view) if view else made[index] for index, view in picks]

        return run
