"""Runs a tape op by op on real tensors. That gives the example's value of each number that the model reads."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from ingot._compiler.capture import loopback
from ingot._compiler.capture.tape import (
    Branch,
    Exchange,
    HostCall,
    Launch,
    Layout,
    Loop,
    Op,
    Read,
    Step,
    Storage,
    Tape,
    TensorArgument,
    Turn,
    Value,
    View,
)
from ingot._compiler.sizes.exprs import value_at
from ingot._compiler.triton.call import Pointer
from ingot._compiler.triton.eager import EagerLauncher
from ingot._torch import pytree
from ingot._torch.dispatch import schema_of
from ingot._torch.symbols import as_written


def _needed_by(records: Sequence[Op | View | Step]) -> set[Storage]:
    steps = {storage for record in records if isinstance(record, Step) for storage in record.storages}
    return steps | {record.storage for record in records if isinstance(record, View)}


class Execution:
    def __init__(
        self,
        tape: Tape,
        inputs: Sequence[torch.Tensor],
        numbers: dict[sympy.Symbol, Any],
        launcher: EagerLauncher,
        on_read: Callable[[Read, dict[sympy.Symbol, Any]], None] = lambda step, numbers: None,
    ) -> None:
        """`numbers` has the sizes and scalar inputs, and gains each value that is read."""
        self._on_read = on_read
        self.numbers = numbers
        self._launcher = launcher
        self.tape = tape
        self.tensors: dict[Value, torch.Tensor] = {}
        # Each storage's owner as it was born, since in-place view ops may change it.
        self._born: dict[Storage, torch.Tensor] = {}
        # Each needed storage as a row-major tensor.
        self.memory: dict[Storage, torch.Tensor] = {}
        self._done, self._needed = 0, _needed_by(tape.records)
        self._written = [storage.written for storage in tape.inputs]
        for storage, tensor in zip(tape.inputs, inputs, strict=True):
            self._bind(storage.owner, tensor)

    def follow(self, real: Callable[[Storage], torch.Tensor]) -> bool:
        """Gets ready for what the tape has gained. False if that needs a copy of a tensor that is already in use."""
        known, needed = len(self._written), _needed_by(self.tape.records[self._done :])
        late = (needed - self._needed) & self._born.keys()
        if self._written != [storage.written for storage in self.tape.inputs[:known]]:
            return False
        if not all(self._is_as_traced(storage, self._born[storage]) for storage in late):
            return False
        self._needed |= needed
        self.memory |= {storage: self._whole(storage, self._born[storage]) for storage in late}
        for storage in self.tape.inputs[known:]:
            self._written.append(storage.written)
            self._bind(storage.owner, real(storage))
        return True

    def finish(self) -> None:
        """Runs the records that have not run yet."""
        start, self._done = self._done, len(self.tape.records)
        for record in self.tape.records[start:]:
            if isinstance(record, Op):
                results = record.op(*self.convert(record.args), **self.convert(record.kwargs))
                for value, tensor in zip(record.results, pytree.tree_leaves(results), strict=True):
                    if value is not None:
                        self._bind(value, tensor)
            elif isinstance(record, View):
                self._bind(record.result, self.view(record.storage, record.result.layout))
            else:
                self.step(record)

    def view(self, storage: Storage, layout: Layout) -> torch.Tensor:
        memory = self.memory[storage].view(-1).view(layout.dtype)
        return memory.as_strided(*self.convert((layout.sizes, layout.strides, layout.offset)))

    def convert(self, tree: Any) -> Any:
        def leaf(value: Any) -> Any:
            if isinstance(value, Value):
                return self.tensors[value]
            if isinstance(value, torch.device):
                return value if value.type == "meta" else self._launcher.device
            is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
            return self._value(as_written(value)) if is_symbolic else value

        return pytree.tree_map(leaf, tree)

    def _is_as_traced(self, storage: Storage, tensor: torch.Tensor) -> bool:
        return bool(tensor.stride() == self.convert(storage.owner.layout.strides) and tensor.storage_offset() == 0)

    def _whole(self, storage: Storage, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.numel():
            return tensor.new_empty(0)
        if storage.order is None:
            return tensor.as_strided((self.convert(storage.elements),), (1,), 0)
        return tensor.permute(storage.order)

    def _bind(self, value: Value, tensor: torch.Tensor) -> None:
        storage = self.tape.storages[value]
        if value is storage.owner and storage in self._needed:
            # A step must find the layout that the trace saw.
            if not self._is_as_traced(storage, tensor):
                sizes, strides = self.convert((value.layout.sizes, value.layout.strides))
                tensor = torch.empty_strided(sizes, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
            self.memory[storage] = self._whole(storage, tensor)
        elif value is storage.owner:
            self._born[storage] = tensor.detach()
        self.tensors[value] = tensor

    def step(self, step: Step) -> None:
        if isinstance(step, Launch):
            self._launch(step)
        elif isinstance(step, Read) and step.storages:
            self.numbers.update(zip(step.symbols, self.memory[step.storages[0]].flatten().tolist(), strict=True))
            self._on_read(step, self.numbers)
        elif isinstance(step, Branch):
            self._nested(step.then if self._value(step.condition) else step.otherwise)
        elif isinstance(step, Loop):
            self._loop(step)
        elif isinstance(step, HostCall):
            self._host(step)
        elif isinstance(step, Exchange):
            loopback.execute(step, lambda tree: self._real(step, tree))

    def _loop(self, step: Loop) -> None:
        symbols = [r.symbols[0] for r in (*step.test.records, *step.body.records) if isinstance(r, Turn)]
        for turn in itertools.count():
            self.numbers.update(dict.fromkeys(symbols, turn))
            self._nested(step.test)
            if not self._value(step.condition):
                return
            self._nested(step.body)

    def _value(self, expr: Any) -> Any:
        return value_at(expr, self.numbers)

    def _nested(self, tape: Tape) -> None:
        inputs = [self.view(storage.origin, storage.owner.layout) for storage in tape.inputs]
        Execution(tape, inputs, self.numbers, self._launcher, self._on_read).finish()

    def _launch(self, step: Launch) -> None:
        def real(pointer: Pointer) -> Pointer:
            memory = self.memory[step.storages[pointer.base]].view(-1).view(torch.uint8)
            return dataclasses.replace(pointer, base=memory[self._value(pointer.offset) :], offset=0)

        call = next(call for condition, call in step.paths if self._value(condition))
        if call is not None:
            self._launcher.launch(call.mapped(real, self._value))

    def _real(self, step: Step, tree: Any) -> Any:
        def real(operand: TensorArgument) -> torch.Tensor:
            return self.view(step.storages[operand.index], operand.layout)

        return self.convert(pytree.tree_map_only(TensorArgument, real, tree))

    def _host(self, step: HostCall) -> None:
        values = self._real(step, step.arguments)
        given, targets = values[: len(values) - step.results], values[len(values) - step.results :]
        named = {argument.name: value for argument, value in zip(schema_of(step.op).arguments, given, strict=True)}
        results = [r for r in pytree.tree_leaves(step.op(**named)) if r is not None and all(r is not g for g in given)]
        for target, result in zip(targets, results, strict=True):
            target.copy_(result)
