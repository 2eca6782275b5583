"""What tracing records: ATen ops and opaque steps, in order, over tensors and the storages that they view."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import sympy
import torch

from ingot._compiler.sizes.exprs import Expr, expr_of
from ingot._compiler.triton.call import KernelCall


@dataclasses.dataclass(frozen=True)
class Layout:
    """Sizes, strides and offset, in elements, as ints or `SymInt`s."""

    dtype: torch.dtype
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any = 0

    @staticmethod
    def of(tensor: torch.Tensor) -> Layout:
        return Layout(tensor.dtype, tuple(tensor.shape), tuple(tensor.stride()), tensor.storage_offset())

    def packed(self) -> Layout:
        """The same sizes in row-major order, from the start of the memory."""
        strides = (math.prod(torch.sym_max(n, 1) for n in self.sizes[axis + 1 :]) for axis in range(len(self.sizes)))
        return Layout(self.dtype, self.sizes, tuple(strides))

    def equals(self, tensor: torch.Tensor) -> bool:
        first, second = ([*map(expr_of, (*x.sizes, *x.strides, x.offset))] for x in (self, Layout.of(tensor)))
        return first == second

    @property
    def bytes(self) -> Expr:
        return expr_of(math.prod(self.sizes) * self.dtype.itemsize)


@dataclasses.dataclass(eq=False)
class Value:
    """One tensor of the trace."""

    layout: Layout


@dataclasses.dataclass(eq=False)
class Storage:
    """The memory that `owner` was born with. A step gets all of it, once, however many views it was given.

    `order` lists the owner's axes from outermost to innermost, or is None when the owner leaves gaps.
    `origin` is what an input of the tape stands for: an argument's number, a weight, or the enclosing tape's storage.
    """

    owner: Value
    order: tuple[int, ...] | None
    elements: Any
    origin: Any = None
    written: bool = False


@dataclasses.dataclass(eq=False)
class Op:
    """An ATen call. In `args` and `kwargs` a tensor is a `Value`; `results` follows the flattened outputs."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Value | None]
    source: str
    # The path of the module that made the call, if that is not the model itself.
    module: str = ""


@dataclasses.dataclass(eq=False)
class View:
    """A tensor made from a storage without an op: one that an enclosing tape made, or a view kept by the model."""

    storage: Storage
    result: Value
    source: str


@dataclasses.dataclass(eq=False)
class Step:
    """Work that the compiler does not look into. It may touch all of each storage, as `access` says."""

    source: str
    storages: list[Storage]
    access: list[str]
    module: str = dataclasses.field(default="", kw_only=True)

    def use(self, storage: Storage, access: str) -> int:
        """Adds to what the step does with a storage, and gives that storage's index."""
        if storage not in self.storages:
            self.storages.append(storage)
            self.access.append("")
        index = self.storages.index(storage)
        self.access[index] = "".join(sorted(set(self.access[index] + access)))
        return index


@dataclasses.dataclass(eq=False)
class Launch(Step):
    """Each path is a condition and the call made under it, where a pointer's base is an index into `storages`.

    A path with no call launches nothing. `covered` is what the paths leave runnable, if not everything.
    `candidates` has, by path, the calls that an autotuner's other configs would make, each with its own condition.
    """

    paths: list[tuple[Expr, KernelCall | None]]
    covered: Expr = True
    candidates: dict[int, list[tuple[Expr, KernelCall]]] = dataclasses.field(default_factory=dict)
    autotuned: bool = False


@dataclasses.dataclass(eq=False)
class Read(Step):
    """Sets the symbols from consecutive elements. With no storage, they are scalar inputs."""

    symbols: list[sympy.Symbol]


@dataclasses.dataclass(eq=False)
class Turn(Read):
    """Sets its one symbol to the number of turns that the innermost loop has finished, which the host knows."""


@dataclasses.dataclass(eq=False)
class Branch(Step):
    condition: Expr
    then: Tape
    otherwise: Tape


@dataclasses.dataclass(eq=False)
class Loop(Step):
    test: Tape
    condition: Expr
    body: Tape


@dataclasses.dataclass(frozen=True)
class TensorArgument:
    """A tensor argument of a host call: a view of one of the step's storages."""

    index: int
    layout: Layout


@dataclasses.dataclass(eq=False)
class HostCall(Step):
    op: Any
    arguments: list[Any]
    results: int


@dataclasses.dataclass(eq=False)
class Exchange(Step):
    """A collective, of `ingot.dist`'s. A sum first multiplies by `factor`: None, a number or an operand."""

    collective: Any
    sends: list[TensorArgument]
    receives: list[TensorArgument]
    factor: Any


def communicates(record: Op | View | Step) -> bool:
    """Whether it is a collective, or holds one."""
    bodies = (body for body in vars(record).values() if isinstance(body, Tape))
    return isinstance(record, Exchange) or any(communicates(inner) for body in bodies for inner in body.records)


@dataclasses.dataclass(eq=False)
class Tape:
    inputs: list[Storage] = dataclasses.field(default_factory=list)
    records: list[Op | View | Step] = dataclasses.field(default_factory=list)
    outputs: list[Value] = dataclasses.field(default_factory=list)
    # The storage that each value views.
    storages: dict[Value, Storage] = dataclasses.field(default_factory=dict)

    def all_records(self) -> Iterator[Op | View | Step]:
        """With those of its branches and loops."""
        for record in self.records:
            yield record
            for body in vars(record).values():
                if isinstance(body, Tape):
                    yield from body.all_records()

    def launches(self) -> Iterator[Launch]:
        return (record for record in self.all_records() if isinstance(record, Launch))
