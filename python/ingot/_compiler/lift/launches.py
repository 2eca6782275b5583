"""Decides which launches of a trace are lifted, and keeps the reason for each that is not."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable
from typing import Any

from ingot._base import switches
from ingot._compiler.capture.tape import Launch, Op, Storage, Tape, Value
from ingot._compiler.lift import emit
from ingot._compiler.lift.accesses import Access, stores_of
from ingot._compiler.lift.kernel import bind, kernel_of
from ingot._compiler.lift.terms import Unliftable
from ingot._compiler.lower.memory import Memory
from ingot._compiler.lower.tensor import Graph, Tensor
from ingot._compiler.overloads import written
from ingot._compiler.plan.program import Lifting
from ingot._compiler.sizes.exprs import expr_of
from ingot._compiler.triton.call import KernelCall
from ingot._compiler.triton.targets import Target
from ingot._torch import pytree


def _used(step: Launch, access: str) -> list[Storage]:
    return [storage for storage, own in zip(step.storages, step.access, strict=True) if access in own]


class Lifter:
    """For one tape. It adds to `outcomes` what became of each launch of the user's own."""

    def __init__(self, recorded: Tape, target: Target, outcomes: list[Lifting], *, optimize: bool) -> None:
        self._tape, self._target, self._outcomes = recorded, target, outcomes
        self._off = "optimize is off" if not optimize else "" if switches.lifts() else f"{switches.LIFT} is off"
        self._fusable: set[Launch] | None = None

    def __call__(self, graph: Graph, memory: Memory, step: Launch) -> bool:
        """Whether the memory now holds what the launch leaves there."""
        call = next((call for _, call in step.paths if call), None)
        if call is None or getattr(call.kernel, "module", "").startswith("ingot."):
            return False
        reason = ""
        try:
            graph.locate(call.name, step.source, step.module)
            memory.contents |= self._lifted(graph, memory, step)
        except Unliftable as error:
            reason = str(error)
        except (OverflowError, RecursionError):
            reason = "its arithmetic is too large to follow"
        self._outcomes.append(Lifting(call.name, step.source, reason))
        return not reason

    def _lifted(self, graph: Graph, memory: Memory, step: Launch) -> dict[Storage, Tensor]:
        if self._off:
            raise Unliftable(self._off)
        calls = [call for _, call in step.paths if call]
        if kernel_of(calls[0], self._target).reduces and step.autotuned:
            raise Unliftable("it is an autotuned reduction")
        if step not in self._with_neighbours():
            raise Unliftable("it has nothing to fuse with")
        if len(calls) < len(step.paths) or expr_of(step.covered) is not True:
            raise Unliftable("it does not run at every size")
        held, results = list(map(memory.whole, step.storages)), None
        for call in calls:
            found = self._path(graph, step, call, held)
            if results is not None and {s: x.id for s, x in results.items()} != {s: x.id for s, x in found.items()}:
                raise Unliftable("what it computes differs between sizes")
            results = found
        assert results is not None
        return results

    def _path(self, graph: Graph, step: Launch, call: KernelCall, held: list[Tensor]) -> dict[Storage, Tensor]:
        bound = bind(kernel_of(call, self._target), call, held, graph.sizes)
        if 0 in bound.grid:
            return {}
        stores: dict[Storage, list[Access]] = collections.defaultdict(list)
        for store in stores_of(bound):
            stores[step.storages[store.address.storage]].append(store)
        if not stores:
            raise Unliftable("it stores nothing")
        if any(len(stores.get(s, ())) > 1 and s in self._tape.inputs for s in _used(step, "r")):
            raise Unliftable("it rewrites parts of an input or a state in place, which would take a copy")
        return {storage: emit.written(graph, bound, its) for storage, its in stores.items()}

    def _with_neighbours(self) -> set[Launch]:
        """The launches that take a value from, or give one to, an op or another kernel that may be lifted."""
        if self._fusable is None:
            self._fusable = set()
            writers: dict[Storage, Any] = {}
            for record in self._tape.records:
                reads, writes = self._traffic(record)
                for writer in (writers[storage] for storage in reads if storage in writers):
                    self._fusable |= {each for each in (writer, record) if isinstance(each, Launch)}
                writers |= dict.fromkeys(writes, record)
        return self._fusable

    def _traffic(self, record: Any) -> tuple[Iterable[Storage], Iterable[Storage]]:
        """What a record that can fuse reads and writes."""

        def storages(tree: Any) -> list[Storage]:
            return [self._tape.storages[leaf] for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Value)]

        if isinstance(record, Op) and "empty" not in record.op.name():
            reads, made = storages((record.args, record.kwargs)), storages(record.results)
            if written(record.op):
                return reads, [*made, *storages((record.args[:1], record.kwargs))]
            return (reads, made) if set(made) - set(reads) else ((), ())
        if isinstance(record, Launch) and (call := next((call for _, call in record.paths if call), None)):
            with contextlib.suppress(Unliftable):
                if not getattr(call.kernel, "module", "").startswith("ingot.") and kernel_of(call, self._target):
                    return _used(record, "r"), _used(record, "w")
        return (), ()
