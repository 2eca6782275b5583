"""Translates one tape into one program of the IR."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch

from ingot._compiler import _ir
from ingot._compiler.capture import tape
from ingot._compiler.capture.tape import Op, Storage, Tape, Value
from ingot._compiler.capture.weights import Weight
from ingot._compiler.lower.blame import blamed_on
from ingot._compiler.lower.decompose import Decomposer
from ingot._compiler.lower.dispatch import Dispatcher
from ingot._compiler.lower.memory import Memory
from ingot._compiler.lower.tensor import Graph, Tensor

# The IR's `Effect`.
_NONE, _KEPT, _ORDERED, _BARRIER = range(4)
# An odd number with no pattern, which sets the keys of the random ops apart.
_KEY_STEP = 0x61C8864680B583EB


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


class Translator:
    """Adds each op that has no rule, with its line, to `unsupported`, and goes on to find the others.

    `lift` may do a launch's work in the IR, and says whether it has.
    """

    def __init__(
        self, graph: Graph, decompose: Decomposer, unsupported: list[tuple[str, str]],
        lift: Callable[[Graph, Memory, tape.Launch], bool],
    ) -> None:  # fmt: skip
        self._graph, self._unsupported, self._lift = graph, unsupported, lift
        self._dispatch = Dispatcher(graph, decompose, self._input, self._seed)
        self._inputs: list[Storage] = []
        self._steps: list[tape.Step | Seed] = []
        self._key: Tensor | None = None
        self._draws = 0

    def run(self, recorded: Tape) -> Translation:
        memory, line = Memory(self._graph, recorded), ""
        memory.contents |= {storage: self._input(memory, storage) for storage in recorded.inputs}
        for record in recorded.records:
            line = record.source
            if isinstance(record, Op):
                self._graph.locate(record.op.overloadpacket.__name__, line, record.module)
                with blamed_on(line, str(record.op)):
                    missing = self._dispatch(memory, record)
                self._unsupported += [(missing, line)] if missing else []
            elif isinstance(record, tape.Step):
                with blamed_on(line, "this step"):
                    if not (isinstance(record, tape.Launch) and self._lift(self._graph, memory, record)):
                        self._graph.locate("", line)
                        self._step(memory, record)
        with blamed_on(line, "the results"):
            outputs = [memory.read(self._held("a result", value)).id for value in recorded.outputs]
            writes = [(i, memory.whole(storage).id) for i, storage in enumerate(recorded.inputs) if storage.written]
        return Translation(self._graph.builder.finish(outputs, writes), self._inputs, self._steps)

    def _held(self, what: str, value: Value) -> Value:
        if (dtype := value.layout.dtype).is_complex and dtype != torch.complex64:
            self._unsupported.append((f"{what} of {dtype}", self._graph.line))
        return value

    def _input(self, memory: Memory, storage: Storage) -> Tensor:
        origin, dtype = storage.origin, memory.strided(self._held("an input or weight", storage.owner)).dtype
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
