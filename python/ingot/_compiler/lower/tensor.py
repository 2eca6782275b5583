"""A value of the IR, with the operations from which the table builds PyTorch's ops."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ingot._base.source import located
from ingot._compiler import _ir
from ingot._compiler._ir import Index
from ingot._compiler.lower.sizes import Sizes
from ingot._compiler.plan.steps import dtype_name

Shape = tuple[Index, ...]
Number = Index | int
# From the coordinates of a point, and then the value of each index there if it has any, to a point.
Map = Callable[..., Sequence[Number]]
# By its bytes, the integer that holds a float's bits.
SIGNED = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_COMPARISONS = ("eq", "ne", "lt", "le")


def shape_of(sizes: Sequence[Number]) -> Shape:
    return tuple(size if isinstance(size, Index) else Index(size) for size in sizes)


def count_of(sizes: Sequence[Number]) -> Index:
    return math.prod(sizes, start=Index(1))  # type: ignore[return-value]


def flatten(point: Sequence[Number], shape: Sequence[Number]) -> Index:
    """The point's place in row-major order."""
    place = Index(0)
    for coordinate, size in zip(point, shape, strict=True):
        place = place * size + coordinate
    return place


def working(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which PyTorch computes for this one."""
    if dtype == torch.bool:
        return torch.int8
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


class Graph:
    """A program while it is built. `like_cpu` says which eager to follow where the CPU's and the GPU's differ."""

    def __init__(self, sizes: Sizes, *, like_cpu: bool) -> None:
        self.builder, self.sizes, self.like_cpu = _ir.Builder(), sizes, like_cpu
        self.op = self.line = ""

    def locate(self, op: str, line: str, module: str = "") -> None:
        self.op, self.line = op, line
        self.builder.locate(op, located(line, module))

    def require(self, margin: Number, failure: str) -> None:
        """A condition on sizes that eager checks, and that tracing may not have: `margin` is not negative."""
        self.sizes.require(margin, f"{self.op}: {failure}")

    def require_equal(self, a: Index, b: Number, failure: str) -> None:
        self.require(a - b, failure)
        self.require(b - a, failure)

    def add(self, op: str, dtype: torch.dtype, shape: Sequence[Number], *operands: Tensor, **fields: Any) -> Tensor:
        value = self.builder.add(op, dtype_name(dtype), shape, [operand.id for operand in operands], **fields)
        return Tensor(self, value, dtype, shape_of(shape))

    def empty(self, shape: Sequence[Number], dtype: torch.dtype) -> Tensor:
        return self.add("empty", dtype, shape)

    def index(self, shape: Sequence[Number], value: Callable[..., Number]) -> Tensor:
        """An int64 tensor, each of whose elements is `value(*its coordinates)`."""
        return self.add("index", torch.int64, shape, at=[value(*_ir.variables(shape))])

    def full(self, shape: Sequence[Number], value: Any, dtype: torch.dtype) -> Tensor:
        """`value` is a Python number, an index, or a tensor that broadcasts."""
        if isinstance(value, Index):
            value = self.index((), lambda: value) if value.constant is None else value.constant
        if isinstance(value, Tensor):
            return value.to(dtype).expand(shape)
        if isinstance(value, int) and (-(2**63) <= value < 2**63 or not dtype.is_floating_point):
            made = self.builder.integer(dtype_name(dtype), shape, (value + 2**63) % 2**64 - 2**63)
        else:
            made = self.builder.real(dtype_name(dtype), shape, value)
        return Tensor(self, made, dtype, shape_of(shape))


def _operator(op: str, *, mirrored: bool = False) -> Callable[[Tensor, Any], Tensor]:
    return lambda a, b: apply(op, b, a) if mirrored else apply(op, a, b)


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """Its operators broadcast, and take numbers as of its own dtype. They promote nothing, and `/` truncates ints."""

    graph: Graph
    id: int
    dtype: torch.dtype
    shape: Shape

    __add__, __radd__ = _operator("add"), _operator("add", mirrored=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", mirrored=True)
    __mul__ = __rmul__ = _operator("mul")
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", mirrored=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", mirrored=True)
    __le__, __ge__ = _operator("le"), _operator("le", mirrored=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    eq, ne, minimum, maximum = _operator("eq"), _operator("ne"), _operator("min"), _operator("max")

    def __neg__(self) -> Tensor:
        return apply("neg", self)

    def __invert__(self) -> Tensor:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a value of the IR has no truth until it runs")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    def axis(self, dim: int) -> int:
        return dim % max(self.ndim, 1)

    def to(self, dtype: torch.dtype, *, exact: bool = True) -> Tensor:
        """Without `exact`, a kernel may keep a bfloat16 wider. It has the range of a float32, so nothing overflows."""
        if dtype == self.dtype:
            return self
        # PyTorch goes by way of these, which decides ties and what a negative float becomes as a uint8.
        if dtype.is_floating_point and dtype.itemsize < 4 and self.dtype not in (torch.float32, torch.bool):
            return self.to(torch.float32).to(dtype, exact=exact or not self.is_float)
        if self.is_float and dtype in (torch.uint8, torch.int8, torch.int16):
            return self.to(torch.int64 if dtype == torch.uint8 else torch.int32).to(dtype)
        rounds = dtype == torch.bfloat16 and (exact or not self.is_float)
        return self.graph.add("cast", dtype, self.shape, self, exact=rounds)

    def widened(self) -> Tensor:
        return self.to(working(self.dtype))

    def bitcast(self, dtype: torch.dtype) -> Tensor:
        if dtype == self.dtype:
            return self
        if torch.bool in (dtype, self.dtype):
            return self.bitcast(torch.uint8).to(dtype) if dtype == torch.bool else self.to(torch.uint8).bitcast(dtype)
        return self.graph.add("bitcast", dtype, self.shape, self)

    def view(self, shape: Sequence[Number], at: Map) -> Tensor:
        """The element at each point is this tensor's at `at(*point)`, which must exist."""
        return self.graph.add("view", self.dtype, shape, self, at=at(*_ir.variables(shape)))

    def padded(self, shape: Sequence[Number], at: Map, fill: Any, margins: Map = lambda *point: ()) -> Tensor:
        """The same, with `fill` wherever that point lies outside, or one of `margins(*point)` is negative."""
        variables = _ir.variables(shape)
        point = shape_of(at(*variables))
        limits = [limit for i, size in zip(point, self.shape, strict=True) for limit in (i, size - 1 - i)]
        limits += shape_of(margins(*variables))
        otherwise = self.graph.full(shape, fill, self.dtype)
        return self.graph.add("pad", self.dtype, shape, self, otherwise, at=point, limits=limits)

    def reshape(self, shape: Sequence[Number]) -> Tensor:
        if shape_of(shape) == self.shape:
            return self
        return self.view(shape, lambda *point: _ir.unflatten(flatten(point, shape), self.shape))

    def permute(self, order: Sequence[int]) -> Tensor:
        if list(order) == list(range(self.ndim)):
            return self
        return self.view([self.shape[a] for a in order], lambda *p: [p[order.index(a)] for a in range(self.ndim)])

    def expand(self, shape: Sequence[Number]) -> Tensor:
        if (shape := shape_of(shape)) == self.shape:
            return self
        lead = len(shape) - self.ndim
        if lead < 0 or any(own != 1 and (own - wanted).constant for own, wanted in zip(self.shape, shape[lead:])):
            raise ValueError(f"the shape {list(self.shape)} does not broadcast to {list(shape)}")

        def coordinate(i: Index, own: Index, wanted: Index) -> Number:
            # A size that is not known to be either 1 or the wanted one has a guard that it is one of them.
            return 0 if own == 1 else i if self.graph.sizes.equal(own, wanted) else _ir.minimum(i, own - 1)

        return self.view(shape, lambda *point: list(map(coordinate, point[lead:], self.shape, shape[lead:])))

    def along(self, axis: int, rank: int) -> Tensor:
        """With axes of size 1 around its own, which then start at `axis`."""
        return self.reshape([*[1] * axis, *self.shape, *[1] * (rank - axis - self.ndim)])

    def reduce(self, op: str, axes: Sequence[int], *, keep: bool = False) -> Tensor:
        shape = [size for axis, size in enumerate(self.shape) if axis not in axes]
        result = self.graph.add("reduce", self.dtype, shape, self, axes=sorted(axes), combine=op)
        return result.reshape([1 if a in axes else size for a, size in enumerate(self.shape)]) if keep else result

    def scan(self, op: str, axis: int) -> Tensor:
        return self.graph.add("scan", self.dtype, self.shape, self, axes=[axis] if self.ndim else [], combine=op)

    def check(self, low: Number, high: Number, what: str) -> None:
        """The call fails unless each element is in [low, high)."""
        graph = self.graph
        text = f"{graph.line}: {graph.op}: {what}".removeprefix(": ")
        graph.add("check", torch.bool, (), self.to(torch.int64), limits=[low, high], text=text)


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((*[Index(1)] * (rank - len(shape)), *shape) for shape in shapes))
    return tuple(next((size for size in sizes if size != 1), sizes[0]) for sizes in columns)


def _alike(*operands: Any) -> list[Tensor]:
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    first, shape = tensors[0], broadcast(*(tensor.shape for tensor in tensors))
    return [x.expand(shape) if isinstance(x, Tensor) else first.graph.full(shape, x, first.dtype) for x in operands]


def apply(op: str, *operands: Any) -> Tensor:
    """An elementwise op of the IR, or a function of libdevice's."""
    first, *others = _alike(*operands)
    return first.graph.add(op, torch.bool if op in _COMPARISONS else first.dtype, first.shape, first, *others)


def where(condition: Tensor, a: Any, b: Any) -> Tensor:
    """At least one of `a` and `b` is a tensor."""
    a, b = _alike(a, b)
    return a.graph.add("select", a.dtype, broadcast(condition.shape, a.shape), *_alike(condition, a, b))
