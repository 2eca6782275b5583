"""From a generated kernel to a step of the plan."""

from __future__ import annotations

import dataclasses

from ingot._compiler import _ir
from ingot._compiler.launches import attention, blocks, matmul
from ingot._compiler.launches.calls import Source
from ingot._compiler.lower.sizes import Sizes
from ingot.lower import steps


@dataclasses.dataclass
class Generated:
    """`operands` has one for each of the kernel's pointers."""

    kernel: _ir.Kernel
    sizes: Sizes
    operands: list[steps.Operand]

    def step(self) -> steps.Step:
        heavy = self.kernel.heavy
        kind = blocks if heavy is None else attention if heavy.op == "attention" else matmul
        step: steps.Step = kind.step_of(Source(self.kernel, self.sizes), self.operands)
        return step
