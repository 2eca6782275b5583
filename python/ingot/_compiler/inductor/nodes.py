"""Adapter over Inductor's IR: nodes for our ops, which it schedules and allocates for but cannot see into."""

from __future__ import annotations

from typing import Any

import sympy
from torch._inductor import ir
from torch._inductor.lowering import mutate_to, register_lowering
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from ingot._compiler.capture import tape
from ingot._compiler.capture.recorder import DEVICE
from ingot._compiler.inductor import ops
from ingot._compiler.sizes.exprs import expr_of, symbols_of


def _mentioned(step: Any) -> set[sympy.Symbol]:
    """The symbols that a step needs from outside."""
    if isinstance(step, tape.Launch):
        numbers = [n for condition, call in step.paths for n in (condition, *(call.numbers() if call else ()))]
        return symbols_of(*numbers)
    if isinstance(step, tape.Branch | tape.Loop | tape.HostCall | tape.Exchange):
        return set(V.graph.bound_unbacked_symbols)
    return set()


class Opaque(ir.ExternKernel):
    """`inputs` are the storages that the step only reads, then those that it writes."""

    def __init__(self, meaning: Any, reads: list[Any], writes: list[Any]) -> None:
        super().__init__(None, ir.NoneLayout(device=DEVICE), self.unwrap_storage([*reads, *writes]))
        self.meaning = meaning
        self.needs = _mentioned(meaning)
        self.observes = not writes
        self.name = V.graph.register_buffer(self)
        self.mutation_outputs = [ir.MutationOutput(ir.NoneLayout(device=DEVICE), x, self) for x in writes]
        V.graph.register_operation(self)

    def should_allocate(self) -> bool:
        return False

    def has_side_effects(self) -> bool:
        return self.observes

    def get_unbacked_symbol_defs(self) -> OrderedSet[sympy.Symbol]:
        return OrderedSet(self.meaning.symbols if isinstance(self.meaning, tape.Read) else ())

    def get_free_symbol_uses(self, unbacked_only: bool = False) -> OrderedSet[sympy.Symbol]:
        backed = V.graph.sizevars.shape_env.point if unbacked_only else {}
        ours = sorted((symbol for symbol in self.needs if symbol not in backed), key=str)
        return OrderedSet([*super().get_free_symbol_uses(unbacked_only), *ours])


class Product(ir.ExternKernelOut):
    def __init__(self, operands: list[Any], alpha: float, beta: float, activation: str) -> None:
        a, b = operands[:2]
        layout = ir.FlexibleLayout(a.get_device(), a.get_dtype(), [*a.get_size()[:-1], b.get_size()[-1]])
        super().__init__(layout, [self.realize_input(x) for x in operands])
        self.alpha, self.beta, self.activation = alpha, beta, activation


def _row_major(tensor: Any) -> Any:
    # A size of 0 would make strides of 0, which Inductor takes for a broadcast.
    sizes = [1 if V.graph.sizevars.statically_known_equals(size, 0) else size for size in tensor.get_size()]
    strides = ir.FlexibleLayout.contiguous_strides(sizes)
    return ir.ExternKernel.require_exact_strides(ir.ExternKernel.realize_input(tensor), strides)


def _lower_step(index: int, reads: list[Any], writes: list[Any] = ()) -> None:  # type: ignore[assignment]
    for tensor in writes:
        tensor.realize()
    placed = [_row_major(tensor) for tensor in writes]
    Opaque(ops.TABLE.get()[index], [_row_major(tensor) for tensor in reads], placed)
    for tensor, copy in zip(writes, placed, strict=True):
        # Where Inductor had already fixed another layout, the step worked on a copy.
        if copy.get_name() != tensor.get_name():
            mutate_to(tensor, ir.TensorBox.create(copy) if not isinstance(copy, ir.TensorBox) else copy)


def _lower_product(a: Any, b: Any, c: Any, alpha: float, beta: float, activation: str) -> Any:
    return ir.TensorBox.create(Product([a, b] if c is None else [a, b, c], alpha, beta, activation))


def _lower_number(index: int) -> Any:
    return sympy.sympify(expr_of(ops.TABLE.get()[index]))


_LOWERINGS: dict[Any, Any] = {
    ops.step: _lower_step,
    ops.observe: _lower_step,
    ops.product: _lower_product,
    ops.integer: _lower_number,
    ops.real: _lower_number,
}
for _op, _lowering in _LOWERINGS.items():
    register_lowering(_op, type_promotion_kind=None)(_lowering)
