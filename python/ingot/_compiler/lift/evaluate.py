"""Evaluates a kernel's values symbolically: program ids and lanes are expressions of a space's coordinates."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

import torch

from ingot._compiler import _ir
from ingot._compiler._ir import Index
from ingot._compiler.lift import arithmetic, integers
from ingot._compiler.lift.kernel import Bound, plain_combiner, refuse_other_width
from ingot._compiler.lift.terms import (
    ALWAYS,
    NEVER,
    Address,
    Computed,
    Float,
    Holds,
    Integer,
    Loaded,
    Reduced,
    Space,
    Term,
    Undefined,
    Unliftable,
    axes_in,
    clamped,
)
from ingot._compiler.lower.tensor import SIGNED, Shape, count_of, flatten, where
from ingot._compiler.tile import ir


def _constant(op: ir.Op) -> Term:
    dtype = arithmetic.dtype_of(op.results[0], op.location)
    text = op.attributes["value"].partition(" : ")[0].removeprefix("dense<").removesuffix(">")
    if text.startswith(("[", '"')):
        raise Unliftable("it has a constant with unequal elements", op.location)
    if dtype == torch.bool:
        return ALWAYS if text == "true" else NEVER
    if dtype.is_floating_point and not text.startswith("0x"):
        return Float(float(text), dtype)
    half = 2 ** (8 * dtype.itemsize - 1)
    bits = Index((int(text, 0) + half) % (2 * half) - half)
    if dtype.is_floating_point:
        return Computed(operator.methodcaller("bitcast", dtype), [Integer(bits, SIGNED[dtype.itemsize])])
    return Integer(bits, dtype)


def _moved(op: ir.Op, result: ir.Value, point: Shape) -> Sequence[Index] | None:
    """For an op that only moves elements, the lane of its operand that goes to this one."""
    shape = op.operands[0].shape if op.operands else ()
    match op.name:
        case "tt.splat":
            return ()
        case "tt.broadcast":
            return [Index(0) if size == 1 else lane for lane, size in zip(point, shape, strict=True)]
        case "tt.expand_dims":
            return [lane for axis, lane in enumerate(point) if axis != op.integer("axis")]
        case "tt.reshape":
            return _ir.unflatten(flatten(point, result.shape), shape)
        case "tt.trans":
            return [point[op.integers("order").index(axis)] for axis in range(len(point))]
        case "tt.split":
            return [*point, Index(op.results.index(result))]
    return None


def _chosen(condition: Term, then: Callable[[], Term], otherwise: Callable[[], Term]) -> Term:
    if condition is ALWAYS or condition is NEVER:
        return then() if condition is ALWAYS else otherwise()
    return Computed(where, [condition, then(), otherwise()])


class Evaluator:
    def __init__(self, bound: Bound, space: Space, programs: Shape) -> None:
        self._bound, self._space, self._programs = bound, space, programs
        self._known: dict[tuple[ir.Value, Shape], Term] = {}

    def at(self, value: ir.Value, lanes: Sequence[Index]) -> Term:
        if (key := (value, tuple(lanes))) not in self._known:
            self._known[key] = self._define(*key)
        return self._known[key]

    def address(self, value: ir.Value, lanes: Sequence[Index], line: str) -> Address:
        if not isinstance(found := self.at(value, lanes), Address):
            raise Unliftable("it chooses between pointers", line)
        return found

    def _define(self, value: ir.Value, point: Shape) -> Term:
        if (op := self._bound.kernel.makers.get(value)) is None:
            given = self._bound.arguments[value]
            return integers.decided(given.margins) if isinstance(given, Holds) else given
        if (source := _moved(op, value, point)) is not None:
            return self.at(op.operands[0], source)

        def operand(number: int, lanes: Shape = point) -> Callable[[], Term]:
            return lambda: self.at(op.operands[number], lanes)

        match op.name:
            case "arith.constant":
                return _constant(op)
            case "tt.get_program_id" | "tt.get_num_programs":
                numbers = self._programs if op.name == "tt.get_program_id" else self._bound.grid
                return Integer(numbers[op.integer("axis")], torch.int32)
            case "tt.make_range":
                return Integer(point[0] + op.integer("start"), torch.int32)
            case "tt.join":
                first = integers.decided([-point[-1]])
                return _chosen(first, operand(0, point[:-1]), operand(1, point[:-1]))
            case "arith.select":
                condition = operand(0, point if op.operands[0].shape else ())()
                return _chosen(condition, operand(1), operand(2))
            case "tt.addptr":
                return self._advanced(op, point)
            case "tt.bitcast" if value.element.startswith("!tt.ptr"):
                address = self.address(op.operands[0], point, op.location)
                refuse_other_width(value, self._bound.held[address.storage], op.location)
                return address
            case "tt.load":
                address = self.address(op.operands[0], point, op.location)
                loaded = Loaded(address, arithmetic.dtype_of(value, op.location))
                other = operand(2) if len(op.operands) > 2 else lambda: Undefined(op.location)
                return _chosen(operand(1)() if len(op.operands) > 1 else ALWAYS, lambda: loaded, other)
            case "tt.reduce":
                return self._reduced(op, point)
        operands = [self.at(each, point) for each in op.operands]
        return integers.simplified(op, operands) or Computed(arithmetic.function_of(op), operands)

    def _advanced(self, op: ir.Op, point: Shape) -> Address:
        base, offset = self.address(op.operands[0], point, op.location), self.at(op.operands[1], point)
        if isinstance(offset, Integer):
            return Address(base.storage, base.index + offset.index)
        if any(isinstance(term, Loaded) for term in offset.walk(set())):
            raise Unliftable("an address depends on loaded values", op.location)
        raise Unliftable("an address is not affine, or may overflow its type", op.location)

    def _reduced(self, op: ir.Op, point: Shape) -> Reduced:
        if (combiner := plain_combiner(op)) is None:
            raise Unliftable("it has a reduction with its own combiner, or in fewer than 32 bits", op.location)
        space, axis = self._space, op.integer("axis")
        block = Index(op.operands[0].shape[axis])

        def along(start: Index, extent: Index) -> tuple[int, Index, Term]:
            number, lane = space.extend(extent)
            return number, lane, self.at(op.operands[0], (*point[:axis], start + lane, *point[axis:]))

        number, lane, body = along(Index(0), block)
        found = Reduced(combiner, number, body, None, Index(0))
        # A mask on this lane alone may mark the end of the row, beyond which every lane holds the same.
        masks = (margin for term in body.walk(set()) if isinstance(term, Holds) for margin in term.margins)
        if ends := [margin + lane + 1 for margin in masks if lane != 0 and not axes_in(margin + lane)]:
            width = clamped(max(ends, key=lambda end: end.hint), block)
            beyond, _, padding = along(width, block - width)
            if beyond not in padding.axes and combiner != "mul":
                number, _, body = along(Index(0), width)
                found = Reduced(combiner, number, body, padding, block - width)
        rows = count_of([space.extents[each] for each in found.axes])
        if rows.hint > count_of(self._bound.grid).hint * math.prod(op.results[0].shape):
            raise Unliftable("it reduces blocks that are not rows of its result", op.location)
        return found
