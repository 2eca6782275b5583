"""Adapter over PyTorch's tracing: replays a tape as a functional FX graph of the ops that Inductor lowers."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
import torch.fx.traceback as fx_traceback
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from ingot._compiler.capture.recorder import DEVICE
from ingot._compiler.capture.replay import Replay
from ingot._compiler.capture.tape import Layout, Op, Step, Storage, Tape, Value, communicates
from ingot._compiler.inductor import ops
from ingot._compiler.inductor.passes.epilogues import KEPT_WHOLE
from ingot._compiler.plan.pairs import apply_to_pairs, as_real, complex_types
from ingot._compiler.sizes.arithmetic import as_int
from ingot._compiler.sizes.exprs import expr_of
from ingot.errors import ExportError


@dataclasses.dataclass
class Outputs:
    """Stands for the step that hands over the results."""

    source: str = ""


@dataclasses.dataclass
class Kept:
    """Stands for a step that does nothing but keep the collectives alive, whether or not their results are used."""


class _Functional(Replay):
    # Each collective pretends to write it, which keeps them in program order. Ranks that differ in that would deadlock.
    turn: torch.Tensor | None = None

    def number(self, symbolic: Any) -> Any:
        value = expr_of(symbolic)
        if isinstance(value, bool | int | float):
            return value
        if isinstance(symbolic, torch.SymBool):
            return self.number(as_int(symbolic)) == 1
        return (ops.integer if isinstance(symbolic, torch.SymInt) else ops.real)(ops.enter(symbolic))

    def apply(self, record: Op) -> Any:
        return apply_to_pairs(record, self.convert, DEVICE) if complex_types(record) else super().apply(record)

    def layout(self, value: Value) -> Layout:
        return as_real(value.layout)

    def settle(self, storage: Storage, tensor: torch.Tensor) -> torch.Tensor:
        layout = self.layout(storage.owner)
        pairs = zip(layout.sizes, layout.strides, tensor.stride(), strict=True)
        same = all(expr_of(size) in (0, 1) or expr_of(a) == expr_of(b) for size, a, b in pairs)
        if storage.origin is not None or (same and expr_of(tensor.storage_offset()) == 0):
            return tensor
        # A decomposition chose another layout than the op itself had.
        sizes, strides = self.convert((layout.sizes, layout.strides))
        return torch.empty_strided(sizes, strides, dtype=tensor.dtype, device=DEVICE).copy_(tensor)

    def step(self, step: Step) -> None:
        pairs = list(zip(step.storages, step.access, strict=True))
        reads = [self.memory[storage] for storage, access in pairs if "w" not in access]
        writes = [self.memory[storage] for storage, access in pairs if "w" in access]
        if communicates(step):
            self.turn = torch.empty(1, dtype=torch.int32, device=DEVICE) if self.turn is None else self.turn
            writes.append(self.turn)
        if writes:
            ops.step(ops.enter(step), reads, writes)
        else:
            ops.observe(ops.enter(step), reads)


def _replay(tape: Tape, inputs: Sequence[torch.Tensor]) -> None:
    with FunctionalTensorMode():
        wrapped = [FunctionalTensor.to_functional(tensor) for tensor in inputs]
        replay, source = _Functional(tape, wrapped), ""
        try:
            for record in replay.run():
                source = record.source
                fx_traceback.set_stack_trace([source])
        except RuntimeError as error:
            raise ExportError(f"{source}: PyTorch cannot compile this op: {error}") from error
        if replay.turn is not None:
            ops.observe(ops.enter(Kept()), [replay.turn])
        if tape.outputs:
            ops.observe(ops.enter(Outputs()), [replay.tensors[value] for value in tape.outputs])
        pairs = zip(tape.inputs, inputs, wrapped, strict=True)
        updates = [(tensor, now.from_functional()) for storage, tensor, now in pairs if storage.written]
    for tensor, final in updates:
        if final is not tensor:
            tensor.copy_(final if final.shape == tensor.shape else final.reshape(tensor.shape))


def functional_graph(tape: Tape, fake_mode: FakeTensorMode) -> tuple[torch.fx.GraphModule, list[torch.Tensor]]:
    """The graph returns nothing: its results go to an `observe` step, and it ends by copying into written inputs."""
    with fake_mode:
        layouts = [as_real(storage.owner.layout) for storage in tape.inputs]
        inputs = [torch.empty_strided(x.sizes, x.strides, dtype=x.dtype, device=DEVICE) for x in layouts]

    def program(*tensors: torch.Tensor) -> tuple[()]:
        _replay(tape, tensors)
        return ()

    with torch.no_grad(), fake_mode, fx_traceback.preserve_node_meta():
        table = {op: function for op, function in select_decomp_table().items() if op not in KEPT_WHOLE}
        module = make_fx(program, table, tracing_mode="symbolic")(*inputs)
    module.graph.eliminate_dead_code()
    return module, inputs
