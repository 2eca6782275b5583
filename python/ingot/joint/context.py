"""A step's place in Python: the values that it assumes, the tensors that it finds there, and what it changes."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ingot._guards import places, texts
from ingot._guards.guard import Guard
from ingot._guards.reads import ROOT
from ingot.errors import ExportError
from ingot.joint import effects
from ingot.joint.call import Call, State
from ingot.joint.effects import Effect


def found_tensors(guard: Guard, state: State) -> dict[str, int]:
    """The reads of tensors that are no part of the state, such as one in a list or a global, by name."""
    slots = {(id(table), key) for _, table, key in state.slots}
    found: dict[str, int] = {}
    for index in (index for index, read in enumerate(guard.reads) if read.text == texts.TENSOR):
        parent, kind, key = guard.place(index)
        if kind == "position" or (id(places.table_of(parent, kind)), key) not in slots:
            name = guard.path(index)
            found[f"{name} ({len(found)})" if name in found else name] = index
    return found


def _with(parent: Any, key: Any, value: Any) -> Any:
    if isinstance(parent, weakref.ref):
        return weakref.ref(value)
    items = list(parent)
    items[key] = value
    return tuple.__new__(type(parent), items)


@contextlib.contextmanager
def replaced(guard: Guard, tensors: dict[int, Any]) -> Iterator[None]:
    """Inside, the places of these reads hold other tensors. A tuple or a weak reference is replaced as a whole."""
    rebuilt: dict[int, Any] = {}
    with contextlib.ExitStack() as undo:
        for start, value in tensors.items():
            index: int = start
            while isinstance((place := guard.place(index))[0], tuple | weakref.ref):
                index, (parent, _, key) = guard.reads[index].parent, place
                value = rebuilt[index] = _with(rebuilt.get(index, parent), key, value)
            if guard.reads[index].parent == ROOT or not places.can_put(*place[1:]):
                raise ExportError(
                    f"the model reads the tensor {guard.path(start)!r} from a place that cannot hold another; "
                    "keep it in an attribute, a list or a dict"
                )
            undo.callback(places.put, *place, places.get(*place))
            places.put(*place, value)
        yield


class Context:
    """The first guard is the model's. Any other is for what the graphs or the plans hold fixed."""

    def __init__(
        self, guards: list[Any], tensors: dict[str, int] | None = None, changes: list[Effect] | None = None
    ) -> None:
        self.guards, self.tensors, self.effects = guards, tensors or {}, changes or []
        # What forward both reads and changes, if anything.
        self.unsettled: str | None = None
        self._once, self._spent = effects.serves_once(self.effects), False
        self._layouts: Any = None
        self._fetchers: tuple[Any, list[Callable[[], Any]]] = (None, [])

    def admit(self, call: Call, *, thorough: bool = True) -> Call | None:
        """The call with the tensors that the step finds in Python, if the step serves it. This runs at every call."""
        if self._spent:
            return None
        for guard in self.guards:
            if not (guard.is_unchanged() or (thorough and guard.difference() is None)):
                return None
        if not self.tensors:
            return call
        call = self.extend(call)
        return call if call.found_key == self._layouts else None

    def extend(self, call: Call) -> Call:
        if self.tensors:
            guard = self.guards[0]
            if self._fetchers[0] is not guard.values:
                self._fetchers = guard.values, list(map(guard.fetcher, self.tensors.values()))
            call = call.extended(list(self.tensors), [fetch() for fetch in self._fetchers[1]])
        return call

    def settle(self, call: Call) -> None:
        """The step is for tensors like this extended call's."""
        self._layouts = call.found_key

    def difference(self) -> str | None:
        found = next(filter(None, (guard.difference() for guard in self.guards)), None)
        return found or (f"{self.effects[0].path}: forward makes a new object at each call" if self._spent else None)

    def repeat(self, inputs: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
        self._spent = self._once
        effects.apply(self.effects, self.guards[0].values, inputs, results)

    def to_json(self, others: Sequence[Guard]) -> dict[str, Any]:
        guards = [guard.to_json() for guard in (self.guards[0], *others)]
        return {
            "guards": guards,
            "tensors": list(map(list, self.tensors.items())),
            "effects": effects.to_json(self.effects),
        }

    @staticmethod
    def from_json(data: dict[str, Any], state: State) -> Context:
        guards = [Guard.from_json(guard, state.modules) for guard in data["guards"]]
        return Context(guards, dict(data["tensors"]), effects.from_json(data["effects"]))
