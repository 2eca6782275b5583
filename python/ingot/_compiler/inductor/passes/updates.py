"""Makes the copies into written inputs, which end the graph, happen as if all at once."""

from __future__ import annotations

import torch
from torch.fx import Graph

from ingot._compiler.inductor.passes.matmuls import insert

aten = torch.ops.aten


def read_before_writing(graph: Graph) -> None:
    """Inductor drops a clone of an input even when an earlier of these copies overwrites that input, as in a swap."""
    copies = [node for node in graph.nodes if node.target is aten.copy_.default]
    written = {copy.args[0].meta["val"].untyped_storage()._cdata for copy in copies}
    for copy in copies:
        if copy.args[1].meta["val"].untyped_storage()._cdata in written:
            copy.update_arg(1, insert(copy, aten.clone.default, copy.args[1]))
    for copy in copies:
        graph.output_node().prepend(copy)
