"""The ops of ours that travel through PyTorch's compiler. Each carries an index into the table of what it means."""

from __future__ import annotations

import contextvars
from typing import Any

import torch

# What the graph being lowered refers to: opaque steps, and symbolic numbers.
TABLE: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("table")

_library = torch.library.Library("ingot", "FRAGMENT")
# Each storage is passed once, whole and row-major. Given overlapping views, Inductor may split them.
_library.define("step(int index, Tensor[] reads, Tensor(a!)[] writes) -> ()", tags=torch.Tag.needs_exact_strides)
_library.define("observe(int index, Tensor[] reads) -> ()", tags=torch.Tag.needs_exact_strides)
_library.define("integer(int index) -> SymInt")
_library.define("real(int index) -> Scalar")
_library.define("product(Tensor a, Tensor b, Tensor? c, float alpha, float beta, str activation) -> Tensor")

step = torch.ops.ingot.step.default
observe = torch.ops.ingot.observe.default
integer = torch.ops.ingot.integer.default
real = torch.ops.ingot.real.default
product = torch.ops.ingot.product.default


def _number(index: int) -> Any:
    """A new object each time, since the tracer tells numbers apart by identity."""
    node = TABLE.get()[index].node
    return type(TABLE.get()[index])(type(node)(node.expr, node.shape_env, node.pytype, node.hint))


torch.library.register_fake(step, lambda index, reads, writes: None, lib=_library)
torch.library.register_fake(observe, lambda index, reads: None, lib=_library)
torch.library.register_fake(integer, _number, lib=_library)
torch.library.register_fake(real, _number, lib=_library)
torch.library.register_fake(product, lambda a, b, *rest: a.new_empty((*a.shape[:-1], b.shape[-1])), lib=_library)
torch.fx.node.has_side_effect(observe)


def enter(meaning: Any) -> int:
    TABLE.get().append(meaning)
    return len(TABLE.get()) - 1
