"""From a generated kernel to a step of the plan."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from ingot._compiler import _ir
from ingot._compiler.generate import attention, blocks, matmul
from ingot._compiler.generate.calls import Source
from ingot._compiler.lower.sizes import Sizes
from ingot._compiler.plan import steps


@dataclasses.dataclass
class Generated:
    """`operands` has one for each of the kernel's pointers."""

    kernel: _ir.Kernel
    sizes: Sizes
    operands: list[steps.Operand]

    def step(self) -> steps.Step:
        heavy = self.kernel.heavy
        kind = blocks if heavy is None else attention if heavy.op == "attention" else matmul
        source = Source(self.kernel, self.sizes)
        operands = list(map(self._within, self.operands, self.kernel.boxes, source.dtypes))
        step: steps.Step = kind.step_of(source, operands)
        return step

    def _within(self, operand: steps.Operand, box: Any, dtype: torch.dtype) -> steps.Operand:
        if box is None:
            return operand
        offset, sizes, strides = box
        region = steps.Region(dtype.itemsize, *(tuple(map(self.sizes.expr, numbers)) for numbers in (sizes, strides)))
        return dataclasses.replace(operand, offset=self.sizes.expr(offset * dtype.itemsize), region=region)
