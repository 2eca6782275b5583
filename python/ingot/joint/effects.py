"""What forward changes in Python, as writes that a step repeats after each run."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from ingot._compiler.capture import holders
from ingot._compiler.capture.holders import Attributes, Holder, holders_of, same
from ingot._compiler.capture.reach import ABSENT, WHOLE, Change, leaves, walk
from ingot._guards import places, texts
from ingot._guards.reads import Walk
from ingot._torch import training
from ingot._torch.training import pytree
from ingot.errors import ExportError

# How to make a value: a tag, and what that tag needs. The first six are plain data.
Recipe = Sequence[Any]
_DATA = ("plain", "result", "input", "list", "tuple", "dict")


class Effect(NamedTuple):
    """`parent` is the index of a read. The actions are "set", "add", "extend", and "write" for all of the contents."""

    parent: int
    kind: str
    key: Any
    action: str
    value: Recipe
    path: str


@dataclasses.dataclass
class _Write:
    """`owner` is the dict that has the key, if there is one."""

    owner: Any
    key: Any
    action: str
    old: Any
    new: Any
    path: str
    value: Recipe = ()


def _refuse(path: str, reason: str) -> NoReturn:
    raise ExportError(f"forward changes {path!r}, which a compiled step cannot repeat: {reason}")


def _writes(change: Change) -> Iterator[_Write]:
    holder, old, new, path = change.holder, change.old, change.new, change.path
    kind, owner = type(holder), holder.owner
    if isinstance(holder, holders.Unkept):
        raise ExportError(holder.complaint.format(repr(path)))
    if kind is holders.Data:
        _refuse(path, "write into the tensor with copy_")
    if kind is holders.Packed:
        yield _Write(owner, None, "write", old, {"": new}, path)
    elif change.key is not WHOLE:
        owner = places.table_of(owner, "member") if kind is holders.Members else owner
        yield _Write(owner, None if kind in (holders.Cell, holders.Variable) else change.key, "set", old, new, path)
    elif type(owner) is list and len(new) > len(old) and all(map(same, old.values(), new.values())):
        yield _Write(owner, None, "extend", [], list(new.values())[len(old) :], path)
    elif kind is holders.Items and list(new)[: len(kept := [key for key in old if key in new])] == kept:
        pairs = ((key, old.get(key, ABSENT), new.get(key, ABSENT)) for key in old | new)
        yield from (_Write(owner, k, "set", a, b, holder.path_of(path, k)) for k, a, b in pairs if not same(a, b))
    else:
        yield _Write(owner, None, "write", old, new, path)


class Recorded:
    """Is made when forward ends. `tensors` has the results, and after them the other tensors that forward stored."""

    def __init__(
        self, changes: list[Change], known: dict[Holder, Any], inputs: list[torch.Tensor], results: list[torch.Tensor]
    ) -> None:
        self.tensors, self._inputs, self._known = list(results), inputs, known
        self._fresh: set[int] = set()
        self.writes = [write for change in changes for write in _writes(change)]
        self.changed = {(id(write.owner), write.key) for write in self.writes}
        for write in self.writes:
            write.value = self._recipe(write.new, write.path)

    def _recipe(self, value: Any, path: str) -> Recipe:
        kind: Any = type(value)
        if kind is not tuple and texts.is_plain(value):
            return ["plain", value]
        if training.is_traced(value):
            return self._tensor(value, path)
        found = list(holders_of(value))
        if isinstance(value, torch.Tensor) or any(holder in self._known for holder in found):
            return ["object", value]
        if found and id(value) in self._fresh:
            _refuse(path, "it stores one new object in two places")
        self._fresh |= {id(value)} if found else set()
        if kind in (list, tuple, dict):
            return [kind.__name__, *(self._recipe(item, path) for item in texts.items_of(value))]
        if not pytree.tree_is_leaf(value):
            items, structure = pytree.tree_flatten(value, lambda item: item is not value)
            return [
                "call",
                lambda *parts: pytree.tree_unflatten(parts, structure),
                *(self._recipe(i, path) for i in items),
            ]
        kinds = [type(holder) for holder in found if type(holder) is not holders.Class]
        if kinds == [Attributes] and kind.__new__ is object.__new__:
            return ["call", _instance, ["object", kind], self._recipe(dict(vars(value)), path)]
        inside = walk([(path, value)], lambda holder: None if holder in self._known else holder.read())
        if any(training.is_traced(item) for _, item in leaves(inside)):
            _refuse(path, f"it stores a new {kind.__name__} that holds tensors; make it beforehand, or return them")
        return ["object", value]

    def _tensor(self, tensor: torch.Tensor, path: str) -> Recipe:
        for tag, known in (("input", self._inputs), ("result", self.tensors)):
            if (index := next((i for i, other in enumerate(known) if other is tensor), None)) is not None:
                return [tag, index]
        if isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf):
            _refuse(path, "it makes a parameter; call the model once before compiling it")
        self.tensors.append(tensor)
        return ["result", len(self.tensors) - 1]

    def effects(self, found: Walk) -> list[Effect]:
        ways: dict[int, tuple[int, str]] = {}
        for index, value in enumerate(found.values):
            for kind, owner in _owners(value):
                ways.setdefault(id(owner), (index, kind))
        made = []
        for write in self.writes:
            if id(write.owner) not in ways:
                _refuse(write.path, "only a library's object leads to it")
            action, value = write.action, _bound(write.value, found)
            counted = {use.kind for use in found.uses.get((id(write.owner), write.key), ())} == {"count"}
            if counted and type(write.old) is type(write.new) is int:
                action, value = "add", ["plain", write.new - write.old]
            made.append(Effect(*ways[id(write.owner)], write.key, action, value, write.path))
        return made

    def unsettled(self, found: Walk) -> str | None:
        """A value that forward both reads and changes, so that the next call needs another step."""
        for write in self.writes:
            tensors = isinstance(write.old, torch.Tensor) and isinstance(write.new, torch.Tensor)
            alike = type(write.old) is type(write.new) and not texts.is_plain(write.old) and write.action == "set"
            if found.is_guarded(write.owner, write.key) and not (tensors or alike):
                return write.path
        return None


def _instance(kind: type, attributes: dict[str, Any]) -> Any:
    made: Any = object.__new__(kind)
    vars(made).update(attributes)
    return made


def _owners(value: Any) -> Iterator[tuple[str, Any]]:
    """What a `_Write` may have as its owner, with the kind of way from the value to its keys."""
    if texts.is_plain(value):
        return
    if isinstance(value, type):
        yield "member", places.table_of(value, "member")
        return
    yield (
        "item" if isinstance(value, texts.CONTAINERS) else "slot" if hasattr(type(value), "__slots__") else "contents",
        value,
    )
    kinds = ["attribute", *places.MODULE_TABLES * isinstance(value, torch.nn.Module)]
    kinds += ["global"] * hasattr(type(value), "__globals__")
    yield from ((kind, table) for kind in kinds if (table := places.table_of(value, kind)) is not places.NO_TABLE)


def _parts(recipe: Recipe) -> int:
    """Where the recipes inside it begin."""
    return 2 if recipe[0] == "call" else 1 if recipe[0] in ("list", "tuple", "dict") else len(recipe)


def _bound(recipe: Recipe, found: Walk) -> Recipe:
    if recipe[0] == "object" and id(recipe[1]) in found.first:
        return ["read", found.first[id(recipe[1])]]
    return [*recipe[: _parts(recipe)], *(_bound(part, found) for part in recipe[_parts(recipe) :])]


def _every(recipe: Recipe) -> Iterator[Recipe]:
    yield recipe
    for part in recipe[_parts(recipe) :]:
        yield from _every(part)


def serves_once(effects: list[Effect]) -> bool:
    """An object that the trace made, and that cannot be made again, goes to the first call alone."""
    objects = (part[1] for effect in effects for part in _every(effect.value) if part[0] == "object")
    return any(not isinstance(each, type) and not texts.is_value(each) for each in objects)


def _made(recipe: Recipe, sources: dict[str, Sequence[Any]]) -> Any:
    tag = recipe[0]
    if tag in ("plain", "object"):
        return recipe[1]
    if tag in sources:
        return sources[tag][recipe[1]]
    parts = [_made(part, sources) for part in recipe[_parts(recipe) :]]
    if tag == "dict":
        return dict(zip(parts, parts[len(parts) // 2 :]))
    return recipe[1](*parts) if tag == "call" else tuple(parts) if tag == "tuple" else parts


def apply(effects: list[Effect], reads: Sequence[Any], inputs: Sequence[Any], results: Sequence[Any]) -> None:
    sources = {"read": reads, "input": inputs, "result": results}
    for parent, kind, key, action, recipe, _ in effects:
        owner, value = reads[parent], _made(recipe, sources)
        if action == "extend":
            owner.extend(value)
        elif action == "write":
            next(holders_of(owner)).write(value)
        else:
            places.put(owner, kind, key, value if action == "set" else places.get(owner, kind, key) + value)


def _is_data(effect: Effect) -> bool:
    def fits(value: Any) -> bool:
        return type(value) in (type(None), bool, str) or (type(value) in (int, float) and math.isfinite(value))

    return fits(effect.key) and all(
        part[0] in _DATA and (part[0] != "plain" or fits(part[1])) for part in _every(effect.value)
    )


def to_json(effects: list[Effect]) -> list[Any]:
    if odd := next((effect for effect in effects if not _is_data(effect)), None):
        raise ExportError(
            f"the step cannot be saved: forward changes {odd.path!r}, and a file holds only changes to tensors, "
            "numbers, strings and containers of them"
        )
    return list(map(list, effects))


def from_json(data: list[Any]) -> list[Effect]:
    effects = [Effect(*effect) for effect in data]
    if not all(map(_is_data, effects)):
        raise ValueError("an effect is not plain data")
    return effects
