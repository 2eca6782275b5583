"""Runs a tape op by op on real tensors. That gives the example's value of each number that the model reads."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from ingot._compiler.capture import loopback
from ingot._compiler.capture.replay import Replay
from ingot._compiler.capture.tape import Branch, Exchange, HostCall, Launch, Loop, Operand, Read, Step, Storage, Tape
from ingot._compiler.sizes.exprs import value_at
from ingot._compiler.triton.call import Pointer
from ingot._compiler.triton.eager import EagerLauncher
from ingot._torch import pytree
from ingot._torch.dispatch import schema_of
from ingot._torch.symbols import as_written


class Execution(Replay):
    def __init__(
        self, tape: Tape, inputs: Sequence[torch.Tensor], numbers: dict[sympy.Symbol, Any], launcher: EagerLauncher
    ) -> None:
        """`numbers` has the sizes and scalar inputs, and gains each value that is read."""
        self.numbers = numbers
        self._launcher = launcher
        super().__init__(tape, inputs)

    def finish(self) -> None:
        for _ in self.run():
            pass

    def number(self, symbolic: Any) -> Any:
        return self._value(as_written(symbolic))

    def device(self, device: torch.device) -> torch.device:
        return device if device.type == "meta" else self._launcher.device

    def settle(self, storage: Storage, tensor: torch.Tensor) -> torch.Tensor:
        layout = storage.owner.layout
        sizes, strides = self.convert((layout.sizes, layout.strides))
        if tensor.stride() == strides and tensor.storage_offset() == 0:
            return tensor
        return torch.empty_strided(sizes, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)

    def step(self, step: Step) -> None:
        if isinstance(step, Launch):
            self._launch(step)
        elif isinstance(step, Read) and step.storages:
            self.numbers.update(zip(step.symbols, self.memory[step.storages[0]].flatten().tolist(), strict=True))
        elif isinstance(step, Branch):
            self._nested(step.then if self._value(step.condition) else step.otherwise)
        elif isinstance(step, Loop):
            while self._nested(step.test) or self._value(step.condition):
                self._nested(step.body)
        elif isinstance(step, HostCall):
            self._host(step)
        elif isinstance(step, Exchange):
            loopback.execute(step, lambda tree: self._real(step, tree))

    def _value(self, expr: Any) -> Any:
        return value_at(expr, self.numbers)

    def _nested(self, tape: Tape) -> bool:
        inputs = [self.view(storage.origin, storage.owner.layout) for storage in tape.inputs]
        Execution(tape, inputs, self.numbers, self._launcher).finish()
        return False

    def _launch(self, step: Launch) -> None:
        def real(pointer: Pointer) -> Pointer:
            memory = self.memory[step.storages[pointer.base]].view(-1).view(torch.uint8)
            return dataclasses.replace(pointer, base=memory[self._value(pointer.offset) :], offset=0)

        call = next(call for condition, call in step.paths if self._value(condition))
        if call is not None:
            self._launcher.launch(call.mapped(real, self._value))

    def _real(self, step: Step, tree: Any) -> Any:
        def real(operand: Operand) -> torch.Tensor:
            return self.view(step.storages[operand.index], operand.layout)

        return self.convert(pytree.tree_map_only(Operand, real, tree))

    def _host(self, step: HostCall) -> None:
        values = self._real(step, step.arguments)
        given, targets = values[: len(values) - step.results], values[len(values) - step.results :]
        named = {argument.name: value for argument, value in zip(schema_of(step.op).arguments, given, strict=True)}
        results = [r for r in pytree.tree_leaves(step.op(**named)) if r is not None and all(r is not g for g in given)]
        for target, result in zip(targets, results, strict=True):
            target.copy_(result)
