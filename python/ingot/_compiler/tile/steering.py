"""Finds whether the values that a kernel loads decide which memory it touches, or how long it runs."""

from __future__ import annotations

from typing import Any

from ingot._compiler.tile import ir
from ingot._compiler.tile.access import ACCESS, Flow

# How many of an op's first operands decide where control goes.
_DECIDING = {"scf.if": 1, "scf.for": 3, "scf.condition": 1, "cf.cond_br": 1, "llvm.intr.assume": 1}
# The operand of a memory op that is only written to memory.
_STORED = {"tt.store": 1, "tt.atomic_rmw": 1, "tt.descriptor_store": 1, "tt.descriptor_reduce": 1}


def is_steered(module: Any) -> bool:
    """False only when the kernel is safe to run on arbitrary values, and takes the same course on all of them."""
    flow = _Steering(ir.parse(module))
    return flow.opaque or not flow.from_memory().isdisjoint(flow.deciding)


def scatters(module: Any) -> bool:
    """Whether loaded values say where the kernel stores, so that two equal ones may make a race."""
    flow = _Steering(ir.parse(module))
    return not flow.from_memory().isdisjoint(flow.stored_at)


class _Steering(Flow):
    def __init__(self, module: ir.Module) -> None:
        self.loaded: list[ir.Value] = []
        self.deciding: list[ir.Value] = []
        self.stored_at: list[ir.Value] = []
        self.opaque = False
        super().__init__(module)

    def from_memory(self) -> set[ir.Value]:
        reached, pending = set(), list(self.loaded)
        while pending:
            if (value := pending.pop()) not in reached:
                reached.add(value)
                pending += self.edges[value]
        return reached

    def _control(self, op: ir.Op) -> bool:
        self.deciding += op.operands[: _DECIDING.get(op.name, 0)]
        # A failed assertion ends a GPU's context, and may depend on the sizes alone.
        self.opaque |= op.name == "tt.assert"
        return op.name != "arith.cmpi" and super()._control(op)

    def _data(self, op: ir.Op) -> None:
        self._mix(op.operands, op.results)
        if op.name in ACCESS:
            self.loaded += op.results
            self.stored_at += op.operands[:1] if op.name == "tt.store" else []
            self.deciding += [value for index, value in enumerate(op.operands) if index != _STORED.get(op.name)]
        elif op.name in ("tt.gather", "tt.histogram"):
            self.deciding += op.operands
        elif op.regions or op.attributes.get("pure") == "false" or op.name.startswith(("ttg.", "ttng.", "amdg.")):
            self.opaque = True
