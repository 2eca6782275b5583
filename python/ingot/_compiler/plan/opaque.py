"""The steps for the records of a tape that no compiler looks into."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from ingot._base.source import located
from ingot._compiler.capture import tape
from ingot._compiler.kernels.seeds import draw_seeds
from ingot._compiler.plan import collectives, steps
from ingot._compiler.plan.steps import Buffer, Operand, Sized, dtype_name
from ingot._compiler.sizes.exprs import Expr, expr_of
from ingot._compiler.triton.call import KernelCall, Pointer, Scalar
from ingot._torch import pytree
from ingot._torch.dispatch import schema_of


def _json(argument: Any) -> Any:
    if isinstance(argument, tape.TensorArgument):
        layout = argument.layout
        sizes, strides = ([Sized(expr_of(n)) for n in numbers] for numbers in (layout.sizes, layout.strides))
        return {"operand": argument.index, "dtype": dtype_name(layout.dtype), "sizes": sizes, "strides": strides}
    if isinstance(argument, list | tuple):
        return {"list": [_json(item) for item in argument]}
    for kind, types in (
        ("bool", (bool, torch.SymBool)),
        ("int", (int, torch.SymInt)),
        ("float", (float, torch.SymFloat)),
    ):
        if isinstance(argument, types):
            return {kind: Sized(expr_of(argument))}
    if isinstance(argument, torch.dtype | torch.layout | torch.memory_format):
        return {"string": str(argument).removeprefix("torch.")}
    return None if argument is None else {"string": str(argument)}


def _host(record: tape.HostCall, storages: list[Operand]) -> steps.Step:
    operands: list[Operand] = []

    def place(view: tape.TensorArgument) -> tape.TensorArgument:
        whole = storages[view.index]
        offset = expr_of(whole.offset + expr_of(view.layout.offset * view.layout.dtype.itemsize))
        operands.append(Operand(whole.buffer, offset, whole.access))
        return dataclasses.replace(view, index=len(operands) - 1)

    arguments = pytree.tree_map_only(tape.TensorArgument, place, record.arguments)
    name = f"{schema_of(record.op).name}.{schema_of(record.op).overload_name or 'default'}"
    return steps.Host(
        name, record.source, operands, list(map(_json, arguments)), record.results, str(schema_of(record.op))
    )


def steps_of(record: Any, operands: list[Operand]) -> list[steps.Step]:
    """`operands` has one for each of the record's storages. The bodies of a branch or a loop are left empty."""
    if isinstance(record, tape.Exchange):
        return [collectives.step_of(record, operands)]
    if isinstance(record, tape.Launch):
        name = next((call.name for _, call in record.paths if call), "")
        others: Any = (lambda index, point: list(record.candidates.get(index, ()))) if record.candidates else None
        source = located(record.source, record.module)
        return [steps.Launch(name, source, operands, list(record.paths), candidates=others)]
    if isinstance(record, tape.Turn):
        return [steps.Read("turn", record.source, [], torch.int64, record.symbols)]
    if isinstance(record, tape.Read):
        dtypes = [storage.owner.layout.dtype for storage in record.storages]
        return [steps.Read("read", record.source, operands, dtype, record.symbols) for dtype in dtypes]
    if isinstance(record, tape.Branch):
        return [steps.Branch("cond", record.source, [], record.condition, [], [])]
    if isinstance(record, tape.Loop):
        return [steps.Loop("while_loop", record.source, [], [], record.condition, [])]
    return [_host(record, operands)]


def seeds(source: str, out: Operand, count: Expr, counter: Buffer) -> steps.Step:
    """The plan's counter moves on at each draw, so a draw inside a loop differs from pass to pass."""
    args = (Pointer(0, "*i64"), Pointer(1, "*i64"), Scalar(steps.SEED, "i64", align=False), Scalar(count, "i32"))
    call = KernelCall(draw_seeds, args, {}, (1, 1, 1))
    return steps.Launch("seeds", source, [out, Operand(counter, access="rw")], [(True, call)], generated=True)
