"""Takes one op of a tape to the IR: by its rule, or else through its decomposition."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from ingot._compiler.capture.tape import Layout, Op, Step, Storage, Value
from ingot._compiler.lower import complex_numbers, foreach
from ingot._compiler.lower.complex_numbers import Complex
from ingot._compiler.lower.decompose import Decomposer, Decomposition
from ingot._compiler.lower.memory import Memory
from ingot._compiler.lower.scatter import Scatter
from ingot._compiler.lower.table import TABLE, Call, Real, key_of
from ingot._compiler.lower.tensor import Graph, Tensor
from ingot._compiler.lower.trusted import decomposition_of
from ingot._compiler.overloads import functional, has_out, named, written
from ingot._compiler.sizes.exprs import expr_of
from ingot._torch import pytree
from ingot._torch.dispatch import schema_of

aten = torch.ops.aten
Targets = list[Value | None]
_DEEPEST = 12
_UNDECLARED_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)


def _values(tree: Any) -> list[Value]:
    if isinstance(tree, list | tuple):
        return [value for item in tree for value in _values(item)]
    return [tree] if isinstance(tree, Value) else []


def _only_views(memory: Memory, op: Any, made: list[Value]) -> bool:
    """Tracing may give a view of no elements some memory of its own."""
    is_view = op.is_view or op.overloadpacket in _UNDECLARED_VIEWS
    own = (value for value in made if memory.owns(value) and not (is_view and 0 in memory.strided(value).shape))
    return torch.Tag.inplace_view in op.tags or bool((made or is_view) and not written(op) and not any(own))


def _promotes(record: Op, targets: Targets) -> bool:
    """Whether an elementwise op may compute in another dtype than that of the tensor which it writes."""
    dtypes = [value.layout.dtype for value in _values([record.args, *record.kwargs.values()])]
    is_elementwise = torch.Tag.pointwise in record.op.tags or record.op.overloadpacket is aten.floor_divide
    if not is_elementwise or not dtypes or not targets[0]:
        return False
    return functools.reduce(torch.promote_types, dtypes) != targets[0].layout.dtype


def _strided_view(memory: Memory, of: Value, sizes: Any, strides: Any, offset: Any = None) -> Value:
    return memory.alias(of, Layout(of.layout.dtype, sizes, strides, of.layout.offset if offset is None else offset))


def _as_strided_copy(memory: Memory, result: Value, x: Value, *layout: Any) -> None:
    memory.write(result, memory.read(_strided_view(memory, x, *layout)))


def _as_strided_scatter(memory: Memory, result: Value, x: Value, source: Value, *layout: Any) -> None:
    """The result has the strides of `x`, on a copy of all its memory."""
    memory.copy_storage(x, result)
    view = _strided_view(memory, result, *layout)
    memory.write(view, memory.read(source).to(memory.strided(view).dtype))


# What these give depends on where their operand lies in memory.
_ON_MEMORY: dict[Any, Callable[..., None]] = {
    aten.as_strided_copy.default: _as_strided_copy,
    aten.as_strided_scatter.default: _as_strided_scatter,
}


@dataclasses.dataclass
class Dispatcher:
    """`new_input` gives the value of a constant that a decomposition brings."""

    graph: Graph
    decompose: Decomposer
    new_input: Callable[[Memory, Storage], Tensor]
    seed: Callable[[], Tensor]

    def __call__(self, memory: Memory, record: Op, depth: int = 0) -> str:
        """Gives the name of the op if it has no rule."""
        op, made = record.op, _values(record.results)
        if foreach.is_foreach(op):
            return next(filter(None, (self._compute(memory, part, depth) for part in foreach.split(record))), "")
        for value in made if written(op) or op.overloadpacket in (aten.resize_, aten.resize_as_) else ():
            memory.grow(value)
        if _only_views(memory, op, made):
            memory.note_view(op, record.args[0], made)
            return ""
        if op in _ON_MEMORY:
            _ON_MEMORY[op](memory, *made, *record.args)
            return ""
        return self._compute(memory, record, depth)

    def _compute(self, memory: Memory, record: Op, depth: int) -> str:
        op, targets, plain = record.op, record.results, record
        if written(op) and (functional(op) or key_of(op)):
            given = _values([named(op, record.args, record.kwargs).get(name) for name in written(op)])
            # An `out` that the op has resized is a new value.
            targets = [new or old for new, old in zip([*targets, *[None] * len(given)], given)]
            kwargs = {name: value for name, value in record.kwargs.items() if name not in written(op)}
            plain = dataclasses.replace(record, op=functional(op) or op, kwargs=kwargs)
            if has_out(op) and "layout" in (argument.name for argument in schema_of(plain.op).arguments):
                kwargs["dtype"] = given[0].layout.dtype
        ways = [(plain, decomposition_of(plain.op), targets)]
        if plain.op is not op and _promotes(plain, targets):
            ways = [(plain, plain.op, targets)]
        elif self._apply(memory, op, plain, targets):
            return ""
        complexes = {str(v.layout.dtype) for v in _values([record.args, targets]) if v.layout.dtype.is_complex}
        name = f"{op} (on {', '.join(sorted(complexes))})" if complexes else str(op)
        for attempt, function, results in [*ways, (record, decomposition_of(op), record.results)]:
            if function and depth < _DEEPEST and (found := self.decompose(attempt, function)):
                inner = self._inline(memory, attempt, found, results, depth)
                return inner and (name if complexes else f"{name}, through {inner.rpartition(' ')[2]}")
        return name

    def _argument(self, memory: Memory, leaf: Any) -> Any:
        if isinstance(leaf, Value):
            return Complex.of(memory.read(leaf)) if leaf.layout.dtype.is_complex else memory.read(leaf)
        if isinstance(leaf, list | tuple):
            return [self._argument(memory, item) for item in leaf]
        number, graph = expr_of(leaf), self.graph
        if not isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool) or isinstance(number, int | float):
            return number
        if not isinstance(leaf, torch.SymFloat):
            return graph.sizes.index(leaf)
        return Real(graph, graph.add("real", torch.float64, (), number=graph.sizes.real(leaf)).id, torch.float64, ())

    def _apply(self, memory: Memory, op: Any, record: Op, targets: Targets) -> bool:
        values = _values([record.args, *record.kwargs.values(), targets])
        is_complex = any(value.layout.dtype.is_complex for value in values)
        if not (rule := complex_numbers.rule_of(op) if is_complex else TABLE.get(key_of(op))):
            return False
        call = Call(self.graph, torch.bool, (), (), self.seed)
        if targets and (first := targets[0]):
            view, rank = memory.strided(first), len(first.layout.sizes)
            call = Call(self.graph, view.dtype, view.shape[:rank], view.strides[:rank], self.seed)
        options = {name: self._argument(memory, value) for name, value in record.kwargs.items()}
        if (results := rule(call, *self._argument(memory, record.args), **options)) is NotImplemented:
            return False
        self._write(memory, targets, results if isinstance(results, tuple | list) else [results])
        return True

    def _write(self, memory: Memory, targets: Targets, results: Any) -> None:
        for target, result in zip(targets, results):
            if target is None:
                continue
            view = memory.strided(target)
            if target.layout.dtype.is_complex:
                both = (result.real, result.imag) if isinstance(result, Complex) else (result, 0)
                result = Complex(*(self.graph.full(view.shape[:-1], part, view.dtype) for part in both)).pairs()
            elif isinstance(result, Complex):
                result = result.real
            whole = result if isinstance(result, Scatter) else result.to(view.dtype, exact=False).expand(view.shape)
            memory.write(target, whole)

    def _inline(self, memory: Memory, record: Op, found: Decomposition, targets: Targets, depth: int) -> str:
        leaves = pytree.tree_leaves((record.args, record.kwargs))
        inner = Memory(self.graph, found.tape)
        for storage in found.tape.inputs:
            given = isinstance(storage.origin, int)
            inner.contents[storage] = memory.read(leaves[storage.origin]) if given else self.new_input(inner, storage)
        for each in found.tape.records:
            if isinstance(each, Op) and (missing := self(inner, each, depth + 1)):
                return missing
            if isinstance(each, Step):
                return str(record.op)
        changed = [storage for storage in found.tape.inputs if storage.written]
        results = [self._argument(inner, value) for value in (*(s.owner for s in changed), *found.results)]
        self._write(memory, [*(leaves[storage.origin] for storage in changed), *targets], results)
        return ""
