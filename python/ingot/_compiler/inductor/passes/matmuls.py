"""Turns `mm`, `addmm` and `bmm` into our one product op, which Inductor leaves to us."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from ingot._compiler.inductor import ops

aten = torch.ops.aten
PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def insert(before: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """A new call ahead of `before`, with its fake value, and blamed on the same line."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    fake_args, fake_kwargs = torch.fx.node.map_arg((args, kwargs), lambda argument: argument.meta["val"])
    node.meta.update(val=op(*fake_args, **fake_kwargs), stack_trace=before.meta.get("stack_trace"))
    return node


def _by_summing(node: Node, a: Node, b: Node) -> Node:
    terms = insert(
        node, aten.mul.Tensor, insert(node, aten.unsqueeze.default, a, -1), insert(node, aten.unsqueeze.default, b, -3)
    )
    return insert(node, aten.sum.dim_IntList, terms, [-2], dtype=a.meta["val"].dtype)


def claim(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target not in PRODUCTS:
            continue
        *added, a, b = node.args
        alpha, beta = node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
        # With beta 0 the added tensor is not read, so its NaNs must not spread.
        c = added[0] if added and beta != 0 else None
        if node.meta["val"].dtype in _FLOATS and not isinstance(alpha, Node) and not isinstance(beta, Node):
            result = insert(node, ops.product, a, b, c, float(alpha), float(beta), "")
        elif node.meta["val"].is_complex():
            continue
        else:
            result = insert(node, aten.mul.Tensor, _by_summing(node, a, b), alpha)
            if c is not None:
                result = insert(node, aten.add.Tensor, result, insert(node, aten.mul.Tensor, c, beta))
        node.replace_all_uses_with(result)
        graph.erase_node(node)
