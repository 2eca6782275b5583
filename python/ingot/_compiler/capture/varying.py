"""Tells what a call computes from its arguments, sizes or state from what it computes from constant weights alone."""

from __future__ import annotations

from collections.abc import Collection

import torch

from ingot._compiler.capture.recorder import Recorder
from ingot._compiler.capture.tape import Launch, Op, Step, Storage, Value
from ingot._compiler.capture.weights import Weight
from ingot._compiler.sizes.exprs import expr_of, symbols_of
from ingot._torch import pytree
from ingot._torch.dispatch import schema_of


def varying_storages(recorder: Recorder, states: Collection[Weight]) -> set[Storage]:
    storages = recorder.tape.storages
    found = {s for s in recorder.tape.inputs if s.written or not isinstance(s.origin, Weight) or s.origin in states}
    for record in recorder.tape.records:
        if isinstance(record, Op):
            arguments = pytree.tree_leaves((record.args, record.kwargs))
            used = [storages[value] for value in arguments if isinstance(value, Value)]
            made = [storages[value] for value in record.results if value]
            made += [s for s in used if s.written and schema_of(record.op).is_mutable]
            varies = torch.Tag.nondeterministic_seeded in record.op.tags or symbols_of(*map(expr_of, arguments))
        elif isinstance(record, Step):
            used, made = record.storages, [s for s, access in zip(record.storages, record.access) if "w" in access]
            calls = [call for _, call in record.paths if call] if isinstance(record, Launch) else []
            varies = len(calls) != 1 or symbols_of(*calls[0].numbers())
        else:
            continue
        if varies or not found.isdisjoint(used):
            found.update(made)
    return found
