"""Moves an addition and an activation that follow a product into its kernel."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ingot._compiler.inductor import ops
from ingot._compiler.inductor.passes.matmuls import insert

aten = torch.ops.aten
_convert = torch.ops.prims.convert_element_type.default
# Inductor would split these before a product could take them.
KEPT_WHOLE = (aten.gelu.default, aten.silu.default)
ACTIVATIONS = {
    aten.relu.default: "relu",
    aten.gelu.default: "gelu",
    aten.silu.default: "silu",
    aten.sigmoid.default: "sigmoid",
    aten.tanh.default: "tanh",
}


def _same_sizes(a: Any, b: Any) -> bool:
    return len(a) == len(b) and bool(statically_known_true(sym_eq(tuple(a), tuple(b))))


def _only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _sizes_as_arguments(node: Node, like: Node) -> list[Any]:
    sizes = like.meta["val"].shape
    return [size if isinstance(size, int) else insert(node, ops.integer, ops.enter(size)) for size in sizes]


def _absorbed(product: Node, seen: Node, user: Node) -> Node | None:
    """The product with `user` folded in. `seen` is the product as `user` gets it, perhaps reshaped."""
    a, b, c, alpha, beta, activation = product.args
    value = user.meta.get("val")
    if activation or not isinstance(value, torch.Tensor) or value.dtype != product.meta["val"].dtype:
        return None
    if user.target in ACTIVATIONS and user.kwargs.get("approximate", "none") == "none":
        return insert(user, ops.product, a, b, c, alpha, beta, ACTIVATIONS[user.target])
    if user.target is not aten.add.Tensor or c is not None or user.kwargs or user.args[0] is user.args[1]:
        return None
    other = user.args[user.args[0] is seen]
    added = other.meta["val"] if isinstance(other, Node) else None
    if (
        not isinstance(added, torch.Tensor)
        or added.dtype != value.dtype
        or not _same_sizes(value.shape, seen.meta["val"].shape)
    ):
        return None
    if _same_sizes(added.shape, value.shape) and (seen is product or added.is_contiguous()):
        other = insert(user, aten.reshape.default, other, _sizes_as_arguments(user, product))
    elif not (_same_sizes(added.shape, value.shape[-1:]) and _same_sizes(added.shape, product.meta["val"].shape[-1:])):
        return None
    return insert(user, ops.product, a, b, other, alpha, 1.0, "")


def fuse(graph: Graph) -> None:
    pending = list(graph.find_nodes(op="call_function", target=ops.product))
    while pending:
        product = seen = pending.pop()
        while (user := _only_user(seen)) is not None and user.target is aten.reshape.default:
            seen = user
        if user is None or (fused := _absorbed(product, seen, user)) is None:
            continue
        fused.meta["stack_trace"] = product.meta.get("stack_trace")
        user.replace_all_uses_with(
            fused if seen is product else insert(user, aten.reshape.default, fused, seen.args[1])
        )
        graph.erase_node(user)
        pending.append(fused)


def expand_activations(graph: Graph) -> None:
    """Spells out, in fp32 at least, the activations that were kept whole and that no product took."""
    for node in [node for node in graph.nodes if node.target in KEPT_WHOLE]:
        dtype = node.meta["val"].dtype
        at = functools.partial(insert, node)
        x = at(_convert, node.args[0], torch.promote_types(dtype, torch.float32))
        if node.target is aten.silu.default:
            gate = at(aten.sigmoid.default, x)
        else:
            if node.kwargs.get("approximate", "none") == "none":
                step = at(aten.erf.default, at(aten.mul.Tensor, x, math.sqrt(0.5)))
            else:
                cubic = at(aten.add.Tensor, x, at(aten.mul.Tensor, at(aten.pow.Tensor_Scalar, x, 3), 0.044715))
                step = at(aten.tanh.default, at(aten.mul.Tensor, cubic, math.sqrt(2 / math.pi)))
            gate = at(aten.mul.Tensor, at(aten.add.Tensor, step, 1), 0.5)
        node.replace_all_uses_with(at(_convert, at(aten.mul.Tensor, x, gate), dtype))
        graph.erase_node(node)
