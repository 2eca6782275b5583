"""Keeps a kernel's integers as indices, and its masks as conditions on those, wherever that is exact."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import torch

from ingot._compiler import _ir
from ingot._compiler._ir import Index
from ingot._compiler.lift.arithmetic import dtype_of
from ingot._compiler.lift.terms import ALWAYS, NEVER, Holds, Integer, Term, axes_in, fits
from ingot._compiler.tile import ir
from ingot._compiler.tile.elementwise import INTEGER_PREDICATES

_FUNCTIONS: dict[str, Callable[..., Index]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.minsi": _ir.minimum,
    "arith.maxsi": _ir.maximum,
    "arith.divsi": operator.floordiv,
    "arith.remsi": operator.mod,
    "arith.extsi": lambda x: x,
    "arith.trunci": lambda x: x,
}


def decided(margins: Sequence[Index]) -> Holds:
    """`ALWAYS` or `NEVER` where either is proved."""
    if any(_ir.is_non_negative(-1 - margin) for margin in margins):
        return NEVER
    left = tuple(margin for margin in dict.fromkeys(margins) if not _ir.is_non_negative(margin))
    return Holds(left) if left else ALWAYS


def _negated(condition: Holds) -> Holds | None:
    if condition is ALWAYS:
        return NEVER
    return decided([-1 - condition.margins[0]]) if len(condition.margins) == 1 else None


def _compared(predicate: str, a: Index, b: Index) -> Holds | None:
    if predicate.startswith("u") and not (_ir.is_non_negative(a) and _ir.is_non_negative(b)):
        return None
    if predicate == "ne":
        return _negated(decided([a - b, b - a]))
    margins = {"eq": [a - b, b - a], "lt": [b - a - 1], "le": [b - a], "gt": [a - b - 1], "ge": [a - b]}
    return decided(margins[predicate.removeprefix("u")])


def _is_exact(name: str, a: Index, b: Index) -> bool:
    """Triton's division truncates, where an index's floors."""
    if name in ("arith.divsi", "arith.remsi"):
        return _ir.is_non_negative(a) and not axes_in(b) and _ir.is_non_negative(b - 1)
    return name != "arith.muli" or not (axes_in(a) and axes_in(b))


def _logical(name: str, a: Holds, b: Holds) -> Holds | None:
    if name == "arith.andi":
        return decided(a.margins + b.margins)
    if name == "arith.ori" and ALWAYS in (a, b):
        return ALWAYS
    if name in ("arith.ori", "arith.xori") and NEVER in (a, b):
        return a if b is NEVER else b
    return _negated(a) if name == "arith.xori" and b is ALWAYS else None


def simplified(op: ir.Op, operands: Sequence[Term]) -> Term | None:
    """None where the op must be computed on values, as the kernel computes it."""
    first, last = operands[0], operands[-1]
    if isinstance(first, Holds) and isinstance(last, Holds):
        return _logical(op.name, first, last)
    if not (isinstance(first, Integer) and isinstance(last, Integer)):
        return None
    if op.name == "arith.cmpi":
        return _compared(INTEGER_PREDICATES[op.integer("predicate")], first.index, last.index)
    dtype = dtype_of(op.results[0], op.location)
    if op.name not in _FUNCTIONS or dtype == torch.bool or not _is_exact(op.name, first.index, last.index):
        return None
    try:
        index = _FUNCTIONS[op.name](*(first.index, last.index)[: len(operands)])
        return Integer(index, dtype) if fits(index, dtype) else None
    except OverflowError:
        return None
