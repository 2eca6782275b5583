"""Walks a tape. Subclasses say what a symbolic number and an opaque step become."""

from __future__ import annotations

import abc
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ingot._compiler.capture.tape import Layout, Op, Step, Storage, Tape, Value, View
from ingot._torch import pytree
from ingot._torch.tensors import make_contiguous_strides_for
from ingot.errors import ExportError

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Replay(abc.ABC):
    def __init__(self, tape: Tape, inputs: Sequence[torch.Tensor]) -> None:
        self.tape = tape
        self.tensors: dict[Value, torch.Tensor] = {}
        # Each needed storage as a row-major tensor. It is taken at birth, as in-place view ops may change the owner.
        self.memory: dict[Storage, torch.Tensor] = {}
        self._needed = {s for r in tape.records if isinstance(r, Step) for s in r.storages}
        self._needed |= {r.storage for r in tape.records if isinstance(r, View)}
        for storage, tensor in zip(tape.inputs, inputs, strict=True):
            self._bind(storage.owner, tensor)

    @abc.abstractmethod
    def number(self, symbolic: Any) -> Any: ...

    @abc.abstractmethod
    def step(self, step: Step) -> None: ...

    def device(self, device: torch.device) -> torch.device:
        return device

    def layout(self, value: Value) -> Layout:
        return value.layout

    def apply(self, record: Op) -> Any:
        return record.op(*self.convert(record.args), **self.convert(record.kwargs))

    def run(self) -> Iterator[Op | View | Step]:
        """Gives each record just before doing it."""
        for record in self.tape.records:
            yield record
            if isinstance(record, Op):
                results = self.apply(record)
                for value, tensor in zip(record.results, pytree.tree_leaves(results), strict=True):
                    if value is not None:
                        _check_like(record, self.layout(value), tensor)
                        self._bind(value, tensor)
            elif isinstance(record, View):
                self._bind(record.result, self.view(record.storage, self.layout(record.result)))
            else:
                self.step(record)

    def view(self, storage: Storage, layout: Any) -> torch.Tensor:
        memory = self.memory[storage].view(-1)
        if memory.dtype != layout.dtype:
            memory = memory.view(layout.dtype)
        sizes, strides, offset = self.convert((layout.sizes, layout.strides, layout.offset))
        static = all(isinstance(number, int) for number in (*sizes, *strides, offset))
        # PyTorch cannot compile a write through `as_strided`, so that is the last resort.
        if static and strides == make_contiguous_strides_for(sizes):
            return memory[offset : offset + math.prod(sizes)].view(sizes)
        return memory.as_strided(sizes, strides, offset)

    def convert(self, tree: Any) -> Any:
        def leaf(value: Any) -> Any:
            if isinstance(value, Value):
                return self.tensors[value]
            if isinstance(value, torch.device):
                return self.device(value)
            return self.number(value) if isinstance(value, _SYMBOLIC) else value

        return pytree.tree_map(leaf, tree)

    def settle(self, storage: Storage, tensor: torch.Tensor) -> torch.Tensor:
        """The owner of a needed storage, in the layout that the trace saw."""
        return tensor

    def _bind(self, value: Value, tensor: torch.Tensor) -> None:
        storage = self.tape.storages[value]
        if value is storage.owner and storage in self._needed:
            tensor = self.settle(storage, tensor)
            if any(isinstance(size, int) and size == 0 for size in storage.owner.layout.sizes):
                # An empty tensor may have a stride of 0, which Inductor takes for a broadcast.
                self.memory[storage] = tensor.new_empty(0)
            elif storage.order is None:
                count = storage.elements * (value.layout.dtype.itemsize // tensor.element_size())
                self.memory[storage] = tensor.as_strided((self.convert(count),), (1,), 0)
            else:
                # A complex tensor may be replayed with one more axis.
                self.memory[storage] = tensor.permute((*storage.order, *range(len(storage.order), tensor.ndim)))
        self.tensors[value] = tensor


def _check_like(record: Op, traced: Layout, tensor: torch.Tensor) -> None:
    """A decomposition can get an op's result wrong, and all that follows would then be built on it."""
    fixed = [(a, b) for a, b in zip(traced.sizes, tensor.shape) if isinstance(a, int) and isinstance(b, int)]
    if traced.dtype != tensor.dtype or len(traced.sizes) != tensor.ndim or any(a != b for a, b in fixed):
        raise ExportError(
            f"{record.source}: {record.op} gives {traced.dtype} {list(traced.sizes)}, but PyTorch's compiler makes "
            f"{tensor.dtype} {list(tensor.shape)} of it"
        )
