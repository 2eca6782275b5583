"""Orders the blocks of a function, so that its branches can be written as nested blocks and jumps."""

from __future__ import annotations

import graphlib

from ingot._compiler.tile import ir
from ingot._compiler.tile.builder import UnsupportedError


class BlockGraph:
    """The blocks that a region's entry reaches. Triton writes its loops with `scf`, so they form no cycle."""

    def __init__(self, region: list[ir.Block]) -> None:
        self.predecessors: dict[ir.Block, list[ir.Block]] = {region[0]: []}
        pending = [region[0]]
        while pending:
            block = pending.pop()
            for successor in block.ops[-1].successors:
                if successor not in self.predecessors:
                    pending.append(successor)
                self.predecessors.setdefault(successor, []).append(block)
        try:
            self.order = list(graphlib.TopologicalSorter(self.predecessors).static_order())
        except graphlib.CycleError:
            raise UnsupportedError("with a loop made of cf branches") from None

        # The blocks that every path to a block passes through, outermost first.
        dominators: dict[ir.Block, list[ir.Block]] = {}
        self._joins: dict[ir.Block, list[ir.Block]] = {block: [] for block in self.order}
        for block in self.order:
            paths = [dominators[predecessor] for predecessor in self.predecessors[block]]
            common = [steps[0] for steps in zip(*paths, strict=False) if len(set(steps)) == 1]
            dominators[block] = [*common, block]
            if len(paths) > 1:
                self._joins[common[-1]].append(block)

    def joins(self, block: ir.Block) -> list[ir.Block]:
        """In order, the blocks where paths meet that last parted at `block`."""
        return self._joins[block]
