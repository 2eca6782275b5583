"""A variant's steps before kernels are compiled for a target. Sizes are Python numbers or SymPy expressions."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import Any

import sympy
import torch

from ingot._compiler.sizes.exprs import Expr, Table
from ingot._compiler.triton.call import KernelCall
from ingot._compiler.triton.targets import Target

SEED = sympy.Symbol("seed", integer=True, nonnegative=True)


@dataclasses.dataclass(eq=False)
class Buffer:
    """`origin` is an input's or an output's number, or a weight."""

    kind: str
    bytes: Expr
    origin: Any = None


@dataclasses.dataclass(frozen=True)
class Region:
    item: int
    sizes: tuple[Expr, ...]
    strides: tuple[Expr, ...]


@dataclasses.dataclass(frozen=True)
class Operand:
    """A kernel may read `slack` bytes beyond a temporary's end, and must ignore their values."""

    buffer: Buffer
    offset: Expr = 0
    access: str = "r"
    region: Region | None = None
    slack: int = 0

    def record(self, buffer: int, table: Table) -> dict[str, Any]:
        """As a plan has it, given its buffer's number."""
        record = {"buffer": buffer, "offset": table(self.offset), "access": self.access}
        if region := self.region:
            sizes, strides = list(map(table, region.sizes)), list(map(table, region.strides))
            record["region"] = {"item": region.item, "sizes": sizes, "strides": strides}
        return record


@dataclasses.dataclass(eq=False)
class Step:
    name: str
    source: str
    operands: list[Operand]


@dataclasses.dataclass(frozen=True)
class Library:
    """A call of a vendor library. `params` is its JSON, where each size is wrapped as a `Sized`.

    An operand is given by its index, or by a `Pointer` into it.
    """

    library: str
    call: str
    params: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Sized:
    expr: Expr


Path = tuple[Expr, KernelCall | Library | None]
# Given a path's index and some sizes: the other calls that could stand for that path's, each under a condition.
Candidates = Callable[[int, dict[sympy.Symbol, Any]], list[Path]]


@dataclasses.dataclass(eq=False)
class Launch(Step):
    """The first path whose condition holds runs. A pointer's base is an index into `operands`.

    `generated` marks pointwise and reducing kernels, whose alignment is not worth a second specialization.
    """

    paths: list[Path]
    generated: bool = False
    # It only completes the library call of the step before.
    follows_library: bool = False
    flops: Expr | None = None
    candidates: Candidates | None = None
    # Gives the launch for a target, where it depends on that. The flag says that the plan is tuned.
    for_target: Callable[[Target, bool], Launch] | None = None
    # It is a user's, and its candidates differ only in their warps.
    free_warps: bool = False
    # So many first paths only add speed: the later ones are right at their sizes too.
    shortcuts: int = 0

    def with_shortcuts(self, first: list[Path]) -> Launch:
        def candidates(index: int, point: dict[sympy.Symbol, Any]) -> list[Path]:
            return self.candidates(max(index - len(first), 0), point) if self.candidates else []

        return dataclasses.replace(self, paths=[*first, *self.paths], candidates=candidates, shortcuts=len(first))


@dataclasses.dataclass(eq=False)
class Template(Step, abc.ABC):
    """A generated matmul or convolution, whose launches depend on the target and on tuning."""

    # How many like this one, itself included, can run as one launch.
    siblings: int = dataclasses.field(default=1, kw_only=True)
    # Bounds that its variant puts on some counts of rows.
    within: dict[Expr, tuple[int, int | None]] = dataclasses.field(default_factory=dict, kw_only=True)

    @property
    @abc.abstractmethod
    def flops(self) -> Expr: ...

    @abc.abstractmethod
    def likeness(self) -> Any:
        """Equal for steps that can share a launch."""

    @abc.abstractmethod
    def launches(self, env: Any, target: Any, allowed: Collection[str], tuner: Any) -> list[Step]:
        """`allowed` names the libraries that may serve."""


@dataclasses.dataclass(eq=False)
class Fill(Step):
    bytes: Expr


@dataclasses.dataclass(eq=False)
class Copy(Step):
    bytes: Expr


@dataclasses.dataclass(eq=False)
class Read(Step):
    """With no operand, its symbol counts the innermost loop's turns."""

    dtype: torch.dtype
    symbols: list[sympy.Symbol]


@dataclasses.dataclass(eq=False)
class Branch(Step):
    condition: Expr
    then: list[Step]
    otherwise: list[Step]


@dataclasses.dataclass(eq=False)
class Loop(Step):
    test: list[Step]
    condition: Expr
    body: list[Step]


@dataclasses.dataclass(eq=False)
class Host(Step):
    """`arguments` is JSON, where each size is wrapped as a `Sized`."""

    arguments: list[Any]
    results: int
    schema: str


@dataclasses.dataclass(eq=False)
class Collective(Step):
    """`fields` is JSON, where each size is wrapped as a `Sized`."""

    communicator: Any
    fields: dict[str, Any]


def bodies(step: Step) -> dict[str, list[Step]]:
    """The lists of steps directly inside this one, by field."""
    names = ("then", "otherwise") if isinstance(step, Branch) else ("test", "body") if isinstance(step, Loop) else ()
    return {name: getattr(step, name) for name in names}


def blocks(steps: list[Step]) -> Iterator[list[Step]]:
    """This list of steps, and every list nested in it."""
    yield steps
    for step in steps:
        for body in bodies(step).values():
            yield from blocks(body)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
