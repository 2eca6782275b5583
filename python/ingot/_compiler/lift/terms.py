"""What one element of a kernel's tile is, as a function of some coordinates."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ingot._compiler import _ir
from ingot._compiler._ir import Index
from ingot._compiler.lower.tensor import Tensor


class Unliftable(Exception):
    """The launch stays opaque. The message ends the sentence "It is not lifted, since ..."."""

    def __init__(self, reason: str, line: str = "") -> None:
        super().__init__(f"{reason} ({line})" if line else reason)


@functools.lru_cache(maxsize=4096)
def axes_in(index: Index) -> frozenset[int]:
    """The numbers of the variables that it has."""
    found: set[int] = set()
    for kind, number, left, right in (atom for _, atoms in index.terms for atom in atoms):
        found |= {number} if kind == "variable" else axes_in(left) | axes_in(right)
    return frozenset(found)


class Space:
    """Variable k runs over `extents[k]`."""

    def __init__(self, extents: Sequence[Index]) -> None:
        self.extents = list(extents)

    def extend(self, extent: Index) -> tuple[int, Index]:
        """The number of one more axis, and its variable."""
        self.extents.append(extent)
        return len(self.extents) - 1, _ir.variables(self.extents)[-1]


def within(index: Index, count: Index, given: Sequence[Index] = ()) -> bool:
    """Whether the index is proved to be in [0, count) wherever none of `given` is negative."""
    return all(
        any(_ir.is_non_negative(margin - x) for x in (Index(0), *given)) for margin in (index, count - 1 - index)
    )


def fits(index: Index, dtype: torch.dtype) -> bool:
    limit = 2 ** min(8 * dtype.itemsize - 1, 62)
    return _ir.is_non_negative(index + limit) and _ir.is_non_negative(limit - 1 - index)


def clamped(index: Index, most: Index) -> Index:
    """The nearest number in [0, most]."""
    return _ir.maximum(_ir.minimum(index, most), 0)


@dataclasses.dataclass(eq=False)
class Term:
    def parts(self) -> Sequence[Term | Index]:
        return ()

    @functools.cached_property
    def axes(self) -> frozenset[int]:
        """Those along which it varies."""
        return frozenset().union(*(axes_in(part) if isinstance(part, Index) else part.axes for part in self.parts()))

    def walk(self, seen: set[Term]) -> Iterator[Term]:
        if self not in seen:
            seen.add(self)
            yield self
            for part in self.parts():
                yield from part.walk(seen) if isinstance(part, Term) else ()


@dataclasses.dataclass(eq=False)
class Integer(Term):
    """One that follows from the coordinates and the sizes, and is proved not to have wrapped."""

    index: Index
    dtype: torch.dtype

    def parts(self) -> Sequence[Index]:
        return (self.index,)


@dataclasses.dataclass(eq=False)
class Holds(Term):
    """True where no margin is negative."""

    margins: tuple[Index, ...]

    def parts(self) -> Sequence[Index]:
        return self.margins


ALWAYS, NEVER = Holds(()), Holds((Index(-1),))


@dataclasses.dataclass(eq=False)
class Address(Term):
    """An element of one of the launch's storages."""

    storage: int
    index: Index


@dataclasses.dataclass(eq=False)
class Float(Term):
    """A number, or an expression of what a call passes."""

    value: Any
    dtype: torch.dtype


@dataclasses.dataclass(eq=False)
class Undefined(Term):
    """What a load with no `other` gives outside its mask."""

    line: str


@dataclasses.dataclass(eq=False)
class Loaded(Term):
    """What was at the address before the launch, or 0 if that is outside its storage."""

    address: Address
    dtype: torch.dtype

    def parts(self) -> Sequence[Index]:
        return (self.address.index,)


@dataclasses.dataclass(eq=False)
class Computed(Term):
    function: Callable[..., Tensor]
    operands: Sequence[Term]

    def parts(self) -> Sequence[Term]:
        return self.operands


@dataclasses.dataclass(eq=False)
class Reduced(Term):
    """Combines `body` along an axis, and then `count` times `padding`, the value in the lanes beyond that axis."""

    combiner: str
    axis: int
    body: Term
    padding: Term | None
    count: Index

    def parts(self) -> Sequence[Term]:
        return (self.body,) if self.padding is None else (self.body, self.padding)

    @functools.cached_property
    def axes(self) -> frozenset[int]:
        return frozenset().union(*(part.axes for part in self.parts())) - {self.axis}
