"""From a tape's collectives to a plan's steps, in an order that lets them overlap other work."""

from __future__ import annotations

import itertools
import math
from typing import Any

from ingot._compiler.capture import tape
from ingot._compiler.plan import order, steps
from ingot._compiler.plan.steps import Operand, Region, Sized, dtype_name
from ingot._compiler.sizes.exprs import expr_of
from ingot._runtime import world


def step_of(record: tape.Exchange, storages: list[Operand]) -> steps.Collective:
    collective = record.collective
    operands: list[Operand] = []

    def count(view: tape.TensorArgument) -> Any:
        return expr_of(math.prod(view.layout.sizes))

    def place(view: tape.TensorArgument) -> int:
        whole, item = storages[view.index], view.layout.dtype.itemsize
        offset = expr_of(whole.offset + expr_of(view.layout.offset * item))
        operands.append(Operand(whole.buffer, offset, whole.access, Region(item, (count(view),), (1,))))
        return len(operands) - 1

    fields: dict[str, Any] = {"kind": collective.kind, "transfers": []}
    for send, receive in zip(record.sends, record.receives, strict=True):
        transfer = {"dtype": dtype_name(send.layout.dtype), "send": place(send), "receive": place(receive)}
        if collective.kind != "all_to_all":
            transfer["count"] = Sized(count(send if collective.kind == "all_gather" else receive))
        fields["transfers"].append(transfer)
    fields |= {name: value for name in ("reduction", "root") if (value := getattr(collective, name)) is not None}
    for name in ("send_counts", "receive_counts") if collective.kind == "all_to_all" else ():
        fields[name] = [Sized(expr_of(number)) for number in getattr(collective, name)]
    if isinstance(record.factor, tape.TensorArgument):
        fields["factor"] = {"operand": place(record.factor)}
    elif record.factor is not None:
        fields["factor"] = {"value": Sized(expr_of(record.factor))}
    communicator = world.describe(collective.group)
    return steps.Collective(collective.kind, record.source, operands, communicator, fields)


def _overlap(run: list[steps.Step]) -> list[steps.Step]:
    before = order.predecessors(run)
    placed: dict[int, None] = {}
    running: set[int] = set()

    def place(index: int) -> None:
        placed[index] = None
        running.difference_update(before[index])
        if isinstance(run[index], steps.Collective):
            running.add(index)

    for index, step in enumerate(run):
        if index in placed:
            continue
        # Looking no further than the next collective prefetches one all-gather, not all of them.
        for later in range(index + 1, len(run)) if before[index] & running else ():
            communicates = isinstance(run[later], steps.Collective)
            ready = later not in placed and all(other in placed and other not in running for other in before[later])
            if ready and not (communicates and isinstance(step, steps.Collective)):
                place(later)
            if communicates:
                break
        place(index)
    return [run[index] for index in placed]


def overlap(block: list[steps.Step]) -> list[steps.Step]:
    """Ahead of a step that waits for a collective, runs the later ones that need not. Collectives keep their order."""
    if not any(isinstance(step, steps.Collective) for step in block):
        return block
    runs = itertools.groupby(block, lambda step: isinstance(step, steps.Read | steps.Branch | steps.Loop | steps.Host))
    return [step for fixed, run in runs for step in (run if fixed else _overlap(list(run)))]
