"""Decides from a kernel's IR whether a `tl.constexpr` integer means the same as a 32-bit argument.

Where the kernel needs it to compile, as in `tl.arange`, there is no IR. Otherwise two things could differ:

- Arithmetic among constexprs is Python's. It floors, never overflows, and has floats of 64 bits.
- A constexpr takes the type of the tensor that it meets, where an argument widens a narrow tensor.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ingot._base.source import is_library
from ingot._compiler.tile import ir
from ingot._compiler.triton.call import Descriptor, Request
from ingot._compiler.triton.compiler import ir_fact
from ingot._compiler.triton.targets import Target
from ingot._torch import patches

# Each element is ["argument", position], ["constant", value], or an op and the indices of two earlier elements.
Arithmetic = list[list[Any]]

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.divsi": operator.floordiv,
    "arith.remsi": operator.mod,
    "arith.minsi": torch.sym_min,
    "arith.maxsi": torch.sym_max,
}
_SPREADING = ("tt.splat", "tt.broadcast", "tt.expand_dims")
# These give what Python would. Only tests and choices may then follow, since no number is kept for their results.
_EXACT = (*_SPREADING, "arith.extsi", "arith.sitofp", "arith.cmpi", "arith.select")
_LOGICAL = ("arith.andi", "arith.ori", "arith.xori")
_NARROW = ("i8", "i16", "bf16")
_INT32 = 2**31
_unfit: set[str] = set()


class _Uses:
    """`derived` has the values that would be constexprs, each with its place in `arithmetic` if it has one."""

    def __init__(self, module: ir.Module, positions: Sequence[int]) -> None:
        self.arithmetic: Arithmetic = [["argument", index] for index in range(len(positions))]
        self._derived: dict[ir.Value, int | None] = {module.parameters[p]: index for index, p in enumerate(positions)}
        self._ops = list(module.entry.walk())
        self._makers = {value: op for op in self._ops for value in op.results}

    def _is_literal(self, value: ir.Value) -> bool:
        return value in self._makers and self._makers[value].name == "arith.constant"

    def _is_static(self, value: ir.Value) -> bool:
        return value in self._derived or self._is_literal(value)

    def _place(self, value: ir.Value) -> int | None:
        if value.type != "i32" or value in self._derived:
            return self._derived.get(value)
        self.arithmetic.append(["constant", self._makers[value].integer("value")])
        return len(self.arithmetic) - 1

    def _among_constexprs(self, op: ir.Op) -> bool:
        (result, *others) = op.results
        if op.name in _OPERATORS and None not in (places := list(map(self._place, op.operands))):
            self._derived[result] = len(self.arithmetic)
            self.arithmetic.append([op.name, *places])
            return True
        self._derived[result] = None
        # A tensor that is a literal may have been a narrow one.
        if others or any(self._is_literal(value) and value.shape for value in op.operands):
            return False
        return op.name in _EXACT or (op.name in _LOGICAL and result.type == "i1")

    def _was_widened(self, value: ir.Value, op: ir.Op) -> bool:
        while (maker := self._makers.get(value)) and maker.name in _SPREADING:
            value = maker.operands[0]
        if maker is None or maker.name not in ("arith.extsi", "arith.extui", "arith.extf"):
            return False
        # Triton divides narrow floats in 32 bits, whatever the other side is.
        return maker.operands[0].element in _NARROW and op.name not in ("arith.divf", "arith.remf")

    def _is_same(self, op: ir.Op) -> bool:
        if op.name in ("tt.call", "cf.br", "cf.cond_br"):
            return op.name == "cf.cond_br" and len(op.operands) == 1 and not any(b.arguments for b in op.successors)
        if op.name == "scf.if":
            return not any(
                map(self._is_static, (v for region in op.regions for b in region for v in b.ops[-1].operands))
            )
        if op.results and not op.regions and all(map(self._is_static, op.operands)):
            return self._among_constexprs(op)
        return not any(self._was_widened(value, op) for value in op.operands)

    def are_same(self) -> bool:
        using = (op for op in self._ops if not self._derived.keys().isdisjoint(op.operands))
        # A branch comes before its ops, and is judged by what they give.
        branches = [op for op in using if op.name == "scf.if" or not self._is_same(op)]
        return all(op.name == "scf.if" and self._is_same(op) for op in branches)


def _truth(tensor: Any) -> bool:
    """A `constexpr_function` would take a tensor for true, whatever its value."""
    if not is_library(sys._getframe(1).f_globals.get("__name__", "")):
        raise TypeError("a value that only the run knows has no truth while the kernel compiles")
    return True


def arithmetic_on(request: Request, positions: list[int], target: Target) -> Arithmetic | None:
    """What the kernel computes from those of the request's arguments alone, or None if they must stay constexprs."""

    def look(module: Any) -> Arithmetic | None:
        uses = _Uses(ir.parse(module), positions)
        return uses.arithmetic if uses.are_same() else None

    # A descriptor becomes several parameters.
    described = any(isinstance(leaf, Descriptor) for leaf in request.arguments[: max(positions)])
    if described or request.code.asks_for_types or request.kernel.is_gluon() or request.key in _unfit:
        return None
    try:
        with patches.truth_of_tiles(_truth):
            found: Arithmetic | None = ir_fact(f"constexprs-{'-'.join(map(str, positions))}", request, target, look)
    except Exception:
        _unfit.add(request.key)
        return None
    return found


def is_exact(arithmetic: Arithmetic, arguments: Sequence[Any]) -> bool:
    """Whether 32 bits give what Python does. For symbolic arguments, the answer holds under the guards that it adds."""
    values: list[Any] = []
    for op, *operands in arithmetic:
        if op in _OPERATORS:
            a, b = (values[index] for index in operands)
            if op in ("arith.divsi", "arith.remsi") and not (a >= 0 and b > 0):
                return False
            values.append(_OPERATORS[op](a, b))
        else:
            values.append(arguments[operands[0]] if op == "argument" else operands[0])
        if not -_INT32 <= values[-1] < _INT32:
            return False
    return True
