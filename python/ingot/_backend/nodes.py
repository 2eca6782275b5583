"""What the nodes of an ATen graph are: which only view memory, which write it, and how their values are laid out."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node

from ingot._compiler.capture.bodies import DEFINITIONS
from ingot._compiler.capture.recorder import dense_order
from ingot._compiler.capture.tape import Layout
from ingot._compiler.sizes.exprs import expr_of
from ingot._torch import pytree
from ingot._torch.backend import auto_functionalized_v2_dense
from ingot._torch.dispatch import OperatorBase, OpOverload, schema_of

aten = torch.ops.aten
NUMBERS = (int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool)
QUERIES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.sym_storage_offset.default)


def write(op: Any, /, **kwargs: Any) -> Any:
    """A node of `auto_functionalized_v2` without its copies: the op writes `_all_bases` themselves."""
    return auto_functionalized_v2_dense(op, (), **kwargs)


def value_of(node: Node) -> Any:
    return node.meta.get("val")


def tensors_of(node: Node) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value_of(node)) if isinstance(leaf, torch.Tensor)]


def op_of(node: Node) -> Any:
    return node.args[0] if node.target is write else node.target


def definition_of(node: Node) -> Any:
    """The node's op as `ingot.op` defined it, or None."""
    op = op_of(node)
    return DEFINITIONS.get(schema_of(op).name) if isinstance(op, OpOverload) else None


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return isinstance(node.args[0], Node) and is_view(node.args[0])
    is_op = isinstance(node.target, OpOverload)
    return is_op and (node.target.is_view or node.target is aten._unsafe_view.default)  # type: ignore[union-attr]


def root_of(node: Any) -> Node:
    """The node that made the memory which this one views."""
    while is_view(node):
        node = node.args[0]
    return node


def is_light(node: Node) -> bool:
    """Whether the node does no work, so that each part of a graph that needs it can have its own copy."""
    if node.op != "call_function" or is_view(node):
        return node.op in ("call_function", "get_attr")
    if node.target in QUERIES:
        return root_of(node.args[0]).op == "placeholder"
    computes = not isinstance(node.target, OperatorBase) and node.target not in (operator.getitem, write)
    return computes and isinstance(value_of(node), NUMBERS)


def written_roots(node: Node) -> list[Node]:
    given: Any = ()
    if node.target is write:
        given = node.kwargs["_all_bases"]
    elif isinstance(node.target, OpOverload):
        parameters = schema_of(node.target).arguments
        named = dict(zip((parameter.name for parameter in parameters), node.args)) | node.kwargs
        given = [named.get(p.name) for p in parameters if p.alias_info is not None and p.alias_info.is_write]
    return [root_of(item) for item in pytree.tree_leaves(given) if isinstance(item, Node)]


def uses_offsets(node: Node) -> bool:
    """Whether the node counts elements from the start of a tensor's storage, not from the tensor's own first one."""
    named = node.target is write and any(name.endswith("_storage_offset") for name in node.kwargs)
    return named or "as_strided" in str(node.target) or node.target is aten.sym_storage_offset.default


def order_of(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """The axes from outermost to innermost, if the elements are known to fill their memory."""
    return dense_order(Layout.of(tensor))


def is_shifted(tensor: torch.Tensor) -> bool:
    return bool(expr_of(tensor.storage_offset()) != 0)


def fixed(numbers: Any) -> tuple[int, ...] | None:
    """The numbers, if none of them varies."""
    values = tuple(map(expr_of, numbers))
    return values if all(isinstance(value, int) for value in values) else None
