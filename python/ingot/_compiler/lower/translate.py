"""Translates one tape into one program of the IR."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ingot._compiler import _ir
from ingot._compiler.lower.decompose import Decomposer, Decomposition
from ingot._compiler.lower.memory import Memory
from ingot._compiler.lower.scatter import Scatter
from ingot._compiler.lower.table import TABLE, Call, Real, Rule
from ingot._compiler.lower.tensor import Graph, Tensor
from ingot.capture import tape
from ingot.capture.tape import Op, Storage, Tape, Value
from ingot.capture.weights import Weight
from ingot.errors import ExportError
from ingot.sizes.exprs import expr_of

# The IR's `Effect`.
_NONE, _KEPT, _ORDERED, _BARRIER = range(4)
# An odd number with no pattern, which sets the keys of the random ops apart.
_KEY_STEP = 0x61C8864680B583EB
_DEEPEST = 12


@dataclasses.dataclass
class Seed:
    """Stands for the step that draws the key of a program's random ops."""

    source: str


@dataclasses.dataclass
class Translation:
    """`inputs` has the storage of each input by its number, and `steps` each opaque step."""

    program: _ir.Program
    inputs: list[Storage]
    steps: list[tape.Step | Seed]


def _effect(step: tape.Step) -> int:
    if isinstance(step, tape.Launch):
        return _NONE if any("w" in access for access in step.access) else _KEPT
    return _ORDERED if isinstance(step, tape.Exchange) else _BARRIER


@functools.cache
def _written(op: Any) -> tuple[str, ...]:
    arguments = () if torch.Tag.inplace_view in op.tags else op._schema.arguments
    return tuple(a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write)


@functools.cache
def _functional(op: Any) -> Any:
    """The overload that takes the same arguments, but for any `out`, and returns what this one writes."""

    def taken(schema: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in schema.arguments if not a.is_out]

    name = op._schema.name.partition("::")[2]
    name = f"__{name[3:]}" if name.startswith("__i") else name if name.endswith("__") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    others = (getattr(packet, overload) for overload in (packet.overloads() if packet else ()))
    return next((other for other in others if not _written(other) and taken(other._schema) == taken(op._schema)), None)


@functools.cache
def _rule(op: Any) -> Rule | None:
    plain = _functional(op) if _written(op) else op
    own = op.overloadpacket if not any(a.is_out for a in op._schema.arguments) else None
    return next((TABLE[key] for key in (op, own, plain, plain and plain.overloadpacket) if key in TABLE), None)


class Translator:
    """Adds each op that has no form, with its line, to `unsupported`, and goes on to find the others."""

    def __init__(self, graph: Graph, decompose: Decomposer, unsupported: list[tuple[str, str]]) -> None:
        self._graph, self._decompose, self._unsupported = graph, decompose, unsupported
        self._inputs: list[Storage] = []
        self._steps: list[tape.Step | Seed] = []
        self._key: Tensor | None = None
        self._draws = 0

    def run(self, recorded: Tape) -> Translation:
        memory = Memory(self._graph, recorded)
        memory.contents |= {storage: self._input(memory, storage) for storage in recorded.inputs}
        for record in recorded.records:
            if isinstance(record, Op):
                self._graph.locate(record.op.overloadpacket.__name__, record.source)
                self._located(memory, record)
            elif isinstance(record, tape.Step):
                self._graph.locate("", record.source)
                self._step(memory, record)
        outputs = [memory.read(value).id for value in recorded.outputs]
        writes = [(i, memory.whole(storage).id) for i, storage in enumerate(recorded.inputs) if storage.written]
        return Translation(self._graph.builder.finish(outputs, writes), self._inputs, self._steps)

    def _input(self, memory: Memory, storage: Storage) -> Tensor:
        origin, dtype = storage.origin, memory.strided(storage.owner).dtype
        if storage.owner.layout.dtype.is_complex and storage.owner.layout.dtype != torch.complex64:
            self._unsupported.append((f"an input or weight of {storage.owner.layout.dtype}", ""))
        name = origin.name if isinstance(origin, Weight) and not (storage.written or origin.state) else ""
        self._inputs.append(storage)
        return self._graph.add("input", dtype, memory.whole_shape(storage), number=len(self._inputs) - 1, text=name)

    def _opaque(self, step: tape.Step | Seed, operands: list[Tensor], written: list[int], effect: int) -> list[Tensor]:
        self._steps.append(step)
        made = self._graph.add(
            "step", torch.bool, (), *operands, axes=written, bits=effect, number=len(self._steps) - 1
        )
        return [self._graph.add("result", operands[i].dtype, operands[i].shape, made, number=i) for i in written]

    def _step(self, memory: Memory, step: tape.Step) -> None:
        written = [index for index, access in enumerate(step.access) if "w" in access]
        results = self._opaque(step, list(map(memory.whole, step.storages)), written, _effect(step))
        memory.contents |= {step.storages[index]: result for index, result in zip(written, results)}

    def _seed(self) -> Tensor:
        if self._key is None:
            (self._key,) = self._opaque(Seed(self._graph.line), [self._graph.empty((), torch.int64)], [0], _NONE)
        self._draws += 1
        return self._key + self._draws * _KEY_STEP

    def _located(self, memory: Memory, record: Op) -> None:
        try:
            if missing := self._op(memory, record, 0):
                self._unsupported.append((missing, record.source))
        except ExportError:
            raise
        except Exception as error:
            raise ExportError(
                f"{record.source}: cannot compile {record.op}: {type(error).__name__}: {error}"
            ) from error

    def _op(self, memory: Memory, record: Op, depth: int) -> str:
        """Gives the name of the op if it has no form."""
        op, targets, written = record.op, record.results, _written(record.op)
        made, reshapes = [value for value in targets if value], torch.Tag.inplace_view in op.tags
        for value in made if written or "resize" in op.name() else ():
            memory.grow(value)
        if reshapes or (made and not written and not any(map(memory.owns, made))):
            return ""
        if written and (_functional(op) or _rule(op)):
            named = dict(zip((a.name for a in op._schema.arguments), record.args)) | record.kwargs
            given = [value for name in written for value in pytree.tree_leaves(named.get(name))]
            # An `out` that the op has resized is a new value.
            targets = [new or old for new, old in zip([*targets, *[None] * len(given)], given)]
        kwargs = {name: value for name, value in record.kwargs.items() if name not in written}
        if (rule := _rule(op)) and self._apply(memory, rule, record.args, kwargs, targets):
            return ""
        plain = dataclasses.replace(record, op=_functional(op), kwargs=kwargs) if written and _functional(op) else None
        for attempt, results in ((plain, targets), (record, record.results)):
            if attempt and depth < _DEEPEST and (found := self._decompose(attempt)):
                inner = self._inline(memory, attempt, found, results, depth)
                return inner and f"{op}, through {inner.rpartition(' ')[2]}"
        return str(op)

    def _argument(self, memory: Memory, leaf: Any) -> Any:
        if isinstance(leaf, Value):
            return memory.read(leaf)
        if isinstance(leaf, list | tuple):
            return [self._argument(memory, item) for item in leaf]
        if not isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool) or isinstance(
            expr_of(leaf), int | float
        ):
            return expr_of(leaf)
        graph = self._graph
        if not isinstance(leaf, torch.SymFloat):
            return graph.sizes.index(leaf)
        return Real(graph, graph.add("real", torch.float64, (), number=graph.sizes.real(leaf)).id, torch.float64, ())

    def _apply(
        self, memory: Memory, rule: Rule, args: Any, kwargs: dict[str, Any], targets: list[Value | None]
    ) -> bool:
        values = (x for x in pytree.tree_leaves((args, kwargs, targets)) if isinstance(x, Value))
        if any(value.layout.dtype.is_complex for value in values):
            return False
        first = memory.strided(targets[0]) if targets and targets[0] else None
        call = Call(self._graph, *((first.dtype, first.shape) if first else (torch.bool, ())), self._seed)
        options = {name: self._argument(memory, value) for name, value in kwargs.items()}
        if (results := rule(call, *self._argument(memory, args), **options)) is NotImplemented:
            return False
        self._write(memory, targets, results if isinstance(results, tuple | list) else [results])
        return True

    def _write(self, memory: Memory, targets: list[Value | None], results: Any) -> None:
        for target, result in zip(targets, results):
            if target is not None and isinstance(result, Scatter):
                memory.write(target, result)
            elif target is not None:
                view = memory.strided(target)
                memory.write(target, result.to(view.dtype, exact=False).expand(view.shape))

    def _inline(self, memory: Memory, record: Op, found: Decomposition, targets: list[Value | None], depth: int) -> str:
        leaves = pytree.tree_leaves((record.args, record.kwargs))
        inner = Memory(self._graph, found.tape)
        for storage in found.tape.inputs:
            given = isinstance(storage.origin, int)
            inner.contents[storage] = memory.read(leaves[storage.origin]) if given else self._input(inner, storage)
        for each in found.tape.records:
            if isinstance(each, Op) and (missing := self._op(inner, each, depth + 1)):
                return missing
            if isinstance(each, tape.Step):
                return str(record.op)
        results = [value and inner.read(value) for value in found.results]
        written = [storage for storage in found.tape.inputs if storage.written]
        self._write(memory, [leaves[s.origin] for s in written], [inner.read(s.owner) for s in written])
        self._write(memory, targets, results)
        return ""
