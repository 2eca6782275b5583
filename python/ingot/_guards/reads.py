"""Walks from the model along what a watched trace has read, and lists each value with the way to it."""

from __future__ import annotations

import collections
import contextvars
import functools
import gc
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ingot._base.source import is_library
from ingot._compiler.capture.holders import Slots, is_own
from ingot._compiler.capture.reach import ABSENT, unrecorded
from ingot._guards import places, texts
from ingot._guards.kinds import has_identity, is_kernel, is_own_function, is_service, parts_of, runs, slots_of
from ingot._guards.names import Names
from ingot._guards.uses import Use, nested
from ingot._guards.watch import Watch

ROOT = -1
# The kinds whose value is their parent, and whose text is about its contents.
OUTLINES: dict[str, Callable[[Any], str]] = {
    "outline": texts.outline,
    "count": functools.partial(texts.outline, counted=True),
    "packed": texts.contents,
}
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
# Of PyTorch's own names, the ways to the functions that people replace with theirs.
_REPLACEABLE: dict[str, Iterable[str]] = {
    "torch": ("nn",),
    "torch.nn": ("functional",),
    "torch.nn.functional": [name for name, value in vars(torch.nn.functional).items() if callable(value)],
}


class Read(NamedTuple):
    """`parent` is the index of an earlier read. `late` says that backward reads it."""

    parent: int
    kind: str
    key: Any
    text: str
    late: bool = False


class Walk:
    """`values` has the value of each of `reads`. `uses` has, for each place that code touches, what it does there.

    `changed` has the places that the trace changed, each as its table's or owner's id and its key. A place that is
    only stored to, or counted up, needs no guard if the step repeats that.
    """

    def __init__(self, watch: Watch, modules: dict[str, Any], changed: set[tuple[int, Any]]) -> None:
        self._watch, self._modules, self._changed = watch, modules, changed
        self._own = set(map(id, modules.values()))
        self.names = Names(watch.lines)

    def run(self, roots: Iterable[tuple[str, Any]]) -> Walk:
        roots, known = list(roots), -1
        # The attributes that a kernel names count for objects that were met before it.
        while known < len(self.names.static):
            known = len(self.names.static)
            self.reads: list[Read] = []
            self.values: list[Any] = []
            self.first: dict[int, int] = {}
            self.uses: dict[tuple[int, Any], set[Use]] = collections.defaultdict(set)
            self.impure: list[str] = []
            self._guarded: set[tuple[int, Any]] = set()
            self._index: dict[tuple[int, str, Any], int] = {}
            self._done: set[tuple[int, Use]] = set()
            self._pending: collections.deque[tuple[int, Use]] = collections.deque()
            self._classes: set[tuple[int, Use]] = set()
            self._covered: set[types.CodeType] = set()
            with unrecorded():
                for kind, key in (*roots, *(("environ", name) for name in sorted(self._watch.variables))):
                    self._edge(ROOT, kind, key, [Use()])
                self._drain()
                self._strays()
        return self

    def _strays(self) -> None:
        """Finds a way to the functions that ran although nothing that was read leads to them."""
        for name in places.names_of_ops():
            found = places.functions_of_op(name)
            if found is not ABSENT and any(runs(each, self._watch.lines.keys() - self._covered) for each in found):
                self._edge(ROOT, "op", name, [Use()])
                self._drain()
        for kernel in self._watch.kernels:
            self._edge(ROOT, "object", kernel, [Use()])
            self._drain()
        for code in self._watch.lines:
            for function in gc.get_referrers(code) if code not in self._covered else ():
                if is_own_function(function):
                    self._named(function)

    def _named(self, function: Any) -> None:
        """By its module and its name if those lead to it; or else as itself, which only this process can follow."""
        name = function.__globals__["__name__"]
        if name in sys.modules:
            module = self._edge(ROOT, "module", name, [])
            self._edge(module, "attribute", function.__code__.co_qualname.partition(".")[0], [Use()])
            self._drain()
        if id(function) not in self.first:
            self._edge(ROOT, "object", function, [Use()])
            self._drain()

    def _edge(self, parent: int, kind: str, key: Any, uses: Iterable[Use], value: Any = ABSENT) -> int:
        owner = self._modules if parent == ROOT else self.values[parent]
        value = places.get(owner, kind, key) if value is ABSENT else value
        place, table = (parent, kind, id(key) if kind == "object" else key), places.table_of(owner, kind)
        spot = id(owner if table is None else table), place[2]
        self.uses[spot].update(uses := list(uses))
        changed, kinds = spot in self._changed, {"read" if use.keys else use.kind for use in self.uses[spot]}
        if changed and (kinds == {"store"} or (kinds == {"count"} and type(value) is int)):
            return ROOT
        self._guarded.add(spot)
        if place not in self._index:
            self._index[place] = index = len(self.reads)
            first = self.first.setdefault(id(value), index) if has_identity(value) else index
            text = texts.describe(value) if first == index else f"the same as {first}"
            self.reads.append(Read(parent, kind, key, text))
            self.values.append(value)
        index = self._index[place]
        if not changed and any(use.late for use in uses):
            self.reads[index] = self.reads[index]._replace(late=True)
        index = self.first.get(id(value), index) if has_identity(value) else index
        for use in () if texts.is_plain(value) else uses:
            # `x += [1]` and the like read the value, unless it is a number.
            self._pending.append((index, use._replace(kind="read") if use.kind == "count" and not use.keys else use))
        return index

    def _drain(self) -> None:
        while self._pending:
            if (item := self._pending.popleft()) not in self._done:
                self._done.add(item)
                self._visit(*item)

    def _visit(self, index: int, use: Use) -> None:
        value = self.values[index]
        kind, inner = type(value), [Use(late=use.late, static=use.static)]
        self.impure += self.names.impure(value)
        if issubclass(kind, texts.CONTAINERS):
            self._container(index, value, use)
        if kind is types.FunctionType:
            self._function(index, value, use.static)
        elif kind in (types.CellType, contextvars.ContextVar):
            self._edge(index, "contents", None, [use] if kind is types.CellType else inner)
        elif kind is weakref.ref:
            self._edge(index, "referent", None, inner)
        elif issubclass(kind, types.ModuleType):
            if not is_library(value.__name__):
                self._by_name(index, "attribute", vars(value), use.static, escapes=use.kind == "read")
            elif value.__name__ in _REPLACEABLE:
                names = _REPLACEABLE[value.__name__]
                self._by_name(index, "attribute", {name: vars(value)[name] for name in names}, use.static)
        elif issubclass(kind, type):
            self._class(index, value, use, {})
        elif texts.packed(value) is not ABSENT:
            self._outline(index, "packed", use)
        elif kind not in (*texts.CONTAINERS, *_DICTS, types.CodeType):
            for name in parts_of(value):
                self._edge(index, "part", name, [inner[0]._replace(static=use.static or is_kernel(value))])
            cached = kind.__name__ == "_lru_cache_wrapper" and is_own_function(value.__wrapped__)
            if cached and not places.is_installed(value.__wrapped__.__globals__):
                self._edge(index, "cached", None, inner)
                # It may not have run, and yet will again once the cache is cleared.
                self._edge(index, "part", "__wrapped__", [Use(static=True)])
            self._object(index, value, use)

    def _outline(self, index: int, kind: str, use: Use) -> None:
        if (place := (index, kind, None)) not in self._index:
            self._index[place] = len(self.reads)
            self.reads.append(Read(index, kind, None, OUTLINES[kind](self.values[index])))
            self.values.append(ABSENT)
            self._guarded.add((id(self.values[index]), None))
        if use.late and not any(owner == id(self.values[index]) for owner, _ in self._changed):
            self.reads[self._index[place]] = self.reads[self._index[place]]._replace(late=True)

    def is_guarded(self, owner: Any, key: Any) -> bool:
        return not self._guarded.isdisjoint([(id(owner), key), (id(owner), None)])

    def _container(self, index: int, value: Any, use: Use) -> None:
        if use.keys and type(value) in (*_DICTS, list, tuple):
            self._edge(index, "item", use.keys[0], [use._replace(keys=use.keys[1:])])
        elif use.kind != "append" or type(value) is not list:
            name, items = self.reads[index].key, texts.items_of(value)
            is_hooks = isinstance(value, collections.OrderedDict) and "_hooks" in str(name)
            self._outline(index, "count" if is_hooks else "outline", use)
            is_dict, inner = isinstance(value, dict), [Use(late=use.late, static=use.static)]
            for position, item in (pair for pair in enumerate(items) if not texts.is_plain(pair[1])):
                key = items[position - len(items) // 2] if is_dict and 2 * position >= len(items) else position
                named = not is_dict or (2 * position >= len(items) and type(key) in (str, int) and not is_hooks)
                self._edge(index, "item" if named else "position", key if named else position, inner, item)

    def _function(self, index: int, function: Any, static: bool) -> None:
        inner = [Use(static=static)]
        if "__wrapped__" in vars(function):
            self._edge(index, "part", "__wrapped__", inner)
        if not is_own_function(function):
            return
        self._edge(index, "part", "__code__", inner)
        if not static and not any(code in self._watch.lines for code in nested(function.__code__)):
            return
        self._edge(index, "part", "__defaults__", inner)
        self._edge(index, "part", "__kwdefaults__", inner)
        self._by_name(index, "attribute", vars(function), static)
        scope = function.__globals__
        for code in nested(function.__code__):
            self._covered.add(code)
            if static:
                self.names.add_kernel(code)
            for where, name, _, use in self.names.sites(code, static):
                is_variable = name in scope or use.kind == "store"
                if where == "cell" and name in function.__code__.co_freevars:
                    self._pending.append((self._edge(index, "cell", name, []), use))
                elif where == "import" and (name[0] == "." or not is_library(name)):
                    for each in {name, name.partition(".")[0] or name}:
                        self._edge(index, "import", each, [use])
                elif where == "import":
                    self.impure += self.names.impure(sys.modules.get(name))
                elif where == "global" and name == "globals":
                    for each in [each for each in scope if each[:2] != "__" and texts.is_plain(scope[each])]:
                        self._edge(index, "global", each, inner)
                elif where == "global" and is_variable and not places.is_private(scope, name, scope.get(name)):
                    self._edge(index, "global", name, [use])

    def _by_name(self, index: int, kind: str, table: Any, static: bool, *, escapes: bool = False) -> None:
        """For what no hook can watch: the attributes that any line names, and more if it may compute a name."""
        # One that is missing counts if the trace added it, or if `getattr` or `hasattr` may have asked for it.
        missing = [name for owner, name in self._changed if owner == id(table)] + [*self.names.asked] * escapes
        for name, value in (dict.fromkeys(sorted(missing), ABSENT) | dict(table)).items():
            if name in self.names.uses and name[:2] != "__" and not places.is_private(table, name, value):
                self._edge(
                    index, kind, name, [use._replace(static=use.static or static) for use in self.names.uses[name]]
                )
            elif escapes and self.names.computed and name[0] != "_" and texts.is_plain(value):
                self._edge(index, kind, name, [Use()])

    def _class(self, index: int, kind: type, use: Use, wanted: dict[str, set[Use]]) -> None:
        """`wanted` has what was asked of an instance that did not hold it."""
        if is_own(kind) and (index, use) not in self._classes:
            self._classes.add((index, use))
            # A package names its classes all the time, to make them or to test for them.
            escapes = use.kind == "read" and not places.is_installed(vars(sys.modules.get(kind.__module__, sys)))
            self._by_name(index, "member", places.table_of(kind, "member"), use.static, escapes=escapes)
            for name, member in list(vars(kind).items()):
                if runs(member, self._watch.lines):
                    self._edge(index, "member", name, [Use()])
        for name, uses in wanted.items():
            if is_own(kind) or name == "forward":
                self._edge(index, "member", name, uses)
        for position, base in enumerate(kind.__bases__):
            if any(map(is_own, base.__mro__)) or (issubclass(base, torch.nn.Module) and base is not torch.nn.Module):
                way = self._edge(self._edge(index, "part", "__bases__", []), "item", position, [])
                self._class(way, base, use._replace(kind="member"), wanted)

    def _object(self, index: int, value: Any, use: Use) -> None:
        kind: type = type(value)
        table, noted = places.attributes_of(value), self._watch.attributes.get(id(value), {})
        wanted: dict[str, set[Use]] = {}
        slots = {name for base in kind.__mro__ if "__slots__" in vars(base) for name in slots_of(base)}
        if use.static or kind not in self._watch.watched:
            escapes = kind is types.SimpleNamespace or is_own(kind)
            self._by_name(index, "attribute", table, use.static, escapes=escapes)
            self._by_name(index, "slot", Slots(value).read() if slots else {}, use.static)
            noted = {name: uses for name, uses in noted.items() if name in table and not is_service(value)}
        if issubclass(kind, torch.nn.Module) and id(value) not in self._own and "forward" in noted:
            self._weights(index, value)
        for name, uses in noted.items():
            if issubclass(kind, torch.nn.Module) and self._module_attribute(index, value, name, uses):
                continue
            if name == "__dict__":
                for each in list(table):
                    self._edge(index, "attribute", each, [Use()])
            elif name[:2] != "__" or name in table:
                self._edge(index, "slot" if name in slots else "attribute", name, uses)
                wanted |= {} if name in table or name in slots else {name: uses}
        if is_own(kind) or kind in self._watch.watched:
            self._class(self._edge(index, "part", "__class__", []), kind, Use(kind="member", static=use.static), wanted)

    def _weights(self, index: int, module: torch.nn.Module) -> None:
        """All at once, since a trace that writes to one of them stops there."""
        for kind in places.MODULE_TABLES:
            for name, value in vars(module)[kind].items():
                known = id(value) in self.first
                if (
                    (way := self._edge(index, kind, name, [])) != ROOT
                    and kind == "_modules"
                    and value is not None
                    and not known
                ):
                    self._weights(way, value)

    def _module_attribute(self, index: int, module: Any, name: str, uses: set[Use]) -> bool:
        """Whether the name has been dealt with. A step checks its own modules' tensors, children and modes itself."""
        table, own = places.attributes_of(module), id(module) in self._own
        if holder := next((each for each in places.MODULE_TABLES if name in table.get(each, ())), None):
            tensor = table[holder][name]
            if not own or (isinstance(tensor, torch.Tensor) and self.names.uses.keys() & vars(tensor).keys()):
                self._edge(index, holder, name, uses)
            return True
        if own and (name in places.MODULE_TABLES or name == "training"):
            return True
        overridden = any(name in vars(base) for base in type(module).__mro__ if is_own(base))
        return name not in table and name != "forward" and not overridden and hasattr(torch.nn.Module, name)
