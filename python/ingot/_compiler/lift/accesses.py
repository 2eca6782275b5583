"""Finds what each load and store touches over the whole grid, and proves that their order cannot matter."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from ingot._compiler import _ir
from ingot._compiler._ir import Index
from ingot._compiler.lift.evaluate import Evaluator
from ingot._compiler.lift.kernel import Bound
from ingot._compiler.lift.terms import ALWAYS, Address, Holds, Space, Term, Unliftable, axes_in, clamped, within
from ingot._compiler.lower.tensor import Number, Shape, count_of, flatten, shape_of
from ingot._compiler.tile import ir


@dataclasses.dataclass(frozen=True)
class Box:
    """Each point of `shape` stands for another lane of a tile in some program, which `programs` and `lanes` give."""

    shape: Shape
    programs: Shape
    lanes: Shape

    def moved(self, shape: Sequence[Index], point: Sequence[Number]) -> Box:
        """`point` has the old coordinates, in terms of the new ones."""
        programs, lanes = (tuple(x.substitute(point) for x in part) for part in (self.programs, self.lanes))
        return Box(tuple(shape), programs, lanes)

    def reshaped(self, shape: Shape) -> Box:
        return self.moved(shape, _ir.unflatten(flatten(_ir.variables(shape), shape), self.shape))

    def permuted(self, order: Sequence[int]) -> Box:
        """An axis that is left out has a size of 1."""
        shape = [self.shape[axis] for axis in order]
        variables = dict(zip(order, _ir.variables(shape), strict=True))
        return self.moved(shape, [variables.get(axis, 0) for axis in range(len(self.shape))])


def _linear(index: Index, shape: Shape) -> tuple[Index, dict[int, Index]] | None:
    """Its value at the origin, and its step along each axis that it has."""
    start, variables = index.substitute([0] * len(shape)), _ir.variables(shape)
    steps = {a: index.substitute([int(a == b) for b in range(len(shape))]) - start for a in sorted(axes_in(index))}
    return (start, steps) if index == sum((step * variables[axis] for axis, step in steps.items()), start) else None


def _cut(box: Box, margin: Index) -> Box | None:
    """The part where the margin is not negative, if that is a box once its axes are one, as for `pid * B + i < n`."""
    if not (found := _linear(margin, box.shape)) or not found[1]:
        return None
    start, steps = found
    axes = sorted(steps, key=lambda axis: -abs(steps[axis].hint))
    sizes, unit = [box.shape[axis] for axis in axes], steps[axes[-1]].constant
    if not unit or margin != start + unit * flatten([_ir.variables(box.shape)[axis] for axis in axes], sizes):
        return None
    if not all(_ir.is_non_negative(size - 1) for size in sizes[1:]):
        return None
    first, end = Index(0), count_of(sizes)
    if unit < 0:
        end = clamped(start // -unit + 1, end)
    else:
        first = clamped(-(start // unit), end)
    shape = [end - first if a == axes[0] else Index(1) if a in axes else size for a, size in enumerate(box.shape)]
    point = _ir.variables(shape)
    parts = dict(zip(axes, _ir.unflatten(first + point[axes[0]], sizes), strict=True))
    return box.moved(shape, [parts.get(axis, variable) for axis, variable in enumerate(point)])


class Access:
    """A load or a store. Its box has every lane that its mask admits, with the axes in the order of memory."""

    def __init__(self, bound: Bound, op: ir.Op) -> None:
        self.op, self.stores, self._bound = op, op.name == "tt.store", bound
        shape = (*bound.grid, *shape_of(op.operands[0].shape))
        variables = tuple(_ir.variables(shape))
        self._place(Box(shape, variables[:3], variables[3:]))
        for _ in self.margins:
            cuts = (_cut(self.box, margin) for margin in self.margins)
            if box := next(filter(None, cuts), None):
                self._place(box)
        steps = (_linear(self.address.index, self.box.shape) or (0, {}))[1]
        axes = [axis for axis, size in enumerate(self.box.shape) if size != 1]
        self._place(self.box.permuted(sorted(axes, key=lambda a: -steps[a].hint if a in steps else -(2**63))))

    def _place(self, box: Box) -> None:
        self.box = box
        self._evaluator = Evaluator(self._bound, Space(box.shape), box.programs)
        masks = self.op.operands[1 + self.stores :]
        self.mask: Term = self._evaluator.at(masks[0], box.lanes) if masks else ALWAYS
        self.margins = self.mask.margins if isinstance(self.mask, Holds) else ()

    @property
    def address(self) -> Address:
        return self._evaluator.address(self.op.operands[0], self.box.lanes, self.op.location)

    @property
    def strides(self) -> list[Index] | None:
        """From the outermost, for the axes that can have more than one element."""
        axes = [axis for axis, variable in enumerate(_ir.variables(self.box.shape)) if variable != 0]
        found = _linear(self.address.index, self.box.shape)
        return None if found is None else [found[1].get(axis, Index(0)) for axis in axes]

    def refuse(self, reason: str) -> Unliftable:
        return Unliftable(reason, self.op.location)


def _is_injective(store: Access) -> bool:
    if (strides := store.strides) is None:
        return False
    shape = store.box.shape
    sizes, span = [size for size, variable in zip(shape, _ir.variables(shape)) if variable != 0], Index(0)
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        if not _ir.is_non_negative(stride - span - 1):
            return False
        span += stride * (size - 1)
    return True


def _are_apart(store: Access, other: Access) -> bool:
    """Whether one lies wholly before the other: in the storage, or within each period of one of the store's strides."""
    both = _ir.variables([*store.box.shape, *other.box.shape])
    a, b = store.address.index, other.address.index.substitute(both[len(store.box.shape) :])
    start = a.substitute([0] * len(both))
    periods = [stride for stride in store.strides or () if _ir.is_non_negative(stride - 2)]
    pairs = [(a, b), *(((a - start) % period, (b - start) % period) for period in periods)]
    return any(_ir.is_non_negative(x - y - 1) or _ir.is_non_negative(y - x - 1) for x, y in pairs)


def _is_own(load: Access, store: Access) -> bool:
    """Whether each program loads just the elements that it stores."""
    return all(
        a == b for a, b in zip(*((each.box.shape, each.box.programs, each.address.index) for each in (load, store)))
    )


def stores_of(bound: Bound) -> list[Access]:
    """Raises unless each element is stored at most once, and every load gets what was there before the launch."""
    accesses = [Access(bound, op) for op in bound.kernel.ops if op.name in ("tt.load", "tt.store")]
    for each in accesses:
        if each.stores and each.mask is not ALWAYS:
            raise each.refuse("a store's mask is not a box of coordinates")
        if not within(each.address.index, bound.count(each.address.storage), each.margins):
            raise each.refuse(f"a {'store' if each.stores else 'load'} may be out of bounds")
        if each.stores and not _is_injective(each):
            raise each.refuse("a store may write an element twice")
    for first, second in itertools.combinations(accesses, 2):
        if first.address.storage != second.address.storage or not (first.stores or second.stores):
            continue
        if first.stores and not _are_apart(first, second):
            raise second.refuse("two stores may overlap" if second.stores else "a load may follow a store to its place")
        if not first.stores and not _is_own(first, second) and not _are_apart(second, first):
            raise first.refuse("one program may load what another stores")
    return [each for each in accesses if each.stores]
