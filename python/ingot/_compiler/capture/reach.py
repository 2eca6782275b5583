"""Everything in Python that a model's calls can reach, so that what they change is seen and put back.

Attributes, containers and closures are followed from the model. Globals join as the code that names them is entered.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import dis
import functools
import gc
import io
import queue
import sys
import threading
import traceback
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ingot._base.source import is_library
from ingot._compiler.capture.holders import (
    PLAIN,
    Cell,
    Contents,
    Data,
    Global,
    Holder,
    Packed,
    Variable,
    holders_of,
    is_own,
    joined,
    same,
    same_contents,
)
from ingot._torch import patches
from ingot._torch.dispatch import DisableTorchDispatch, DisableTorchFunction
from ingot._torch.patches import own_class
from ingot.errors import ExportError

# Each holder with its path and its contents.
Snapshot = dict[Holder, tuple[str, Contents]]
ABSENT: Any = object()
WHOLE: Any = object()
_RANDOM_MODULES = ("random", "numpy", "numpy.random")
# PyTorch's settings are followed only where the model's code names their setters, since other threads may change them.
_SETTINGS = {
    put.__name__: Packed(put, get, put)
    for get, put in (
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    )
}
_BY_NAME = {"getattr", "setattr", "globals", "vars"}


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Inside, tensors are looked at without any mode seeing it."""
    with DisableTorchFunction(), DisableTorchDispatch():
        yield


@dataclasses.dataclass
class Change:
    """One attribute, variable or item. A container that gained or lost items is one change, with the key `WHOLE`."""

    path: str
    holder: Holder
    key: Any
    old: Any
    new: Any

    def put(self, value: Any) -> None:
        contents = value if self.key is WHOLE else self.holder.read() | {self.key: value}
        self.holder.write({key: item for key, item in contents.items() if item is not ABSENT})


def changes(before: Snapshot) -> list[Change]:
    found = []
    for holder, (path, old) in before.items():
        if same_contents(old, new := holder.read()):
            continue
        if not holder.named and not (len(old) == len(new) and all(map(same, old, new))):
            found.append(Change(path, holder, WHOLE, old, new))
            continue
        pairs = ((key, old.get(key, ABSENT), new.get(key, ABSENT)) for key in old | new)
        found += [Change(holder.path_of(path, key), holder, key, a, b) for key, a, b in pairs if not same(a, b)]
    return found


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """What an object refers to and no call can replace."""
    kind = type(value)
    if issubclass(kind, tuple):
        yield from ((str(index), item) for index, item in enumerate(value))
    elif kind is types.FunctionType:
        cells = zip(value.__code__.co_freevars, value.__closure__ or ())
        if is_library(value.__globals__.get("__name__") or "torch"):
            # A library's decorator leads to the model's function, and the rest of its closure is its own.
            yield "", vars(value).get("__wrapped__")
        else:
            yield from ((name, cell) for name, cell in cells if name != "__class__")
            yield from (("<defaults>", value.__defaults__), ("<defaults>", value.__kwdefaults__))
    elif kind is functools.partial:
        yield from (("", value.func), ("args", value.args), ("keywords", value.keywords))
    elif kind is weakref.ref:
        yield "", value()
    elif issubclass(kind, type):
        yield from ((f"<{base.__name__}>", base) for base in value.__bases__ if is_own(value))
    elif is_own(kind):
        yield f"<{kind.__name__}>", own_class(value)
    elif kind is property:
        yield from (("", value.fget), ("", value.fset))
    elif callable(value) or kind is classmethod:
        yield from (("", getattr(value, name, None)) for name in ("__self__", "__func__", "__wrapped__"))


def walk(roots: Iterable[tuple[str, Any]], view: Callable[[Holder], Contents | None]) -> Snapshot:
    """Each object gets a path of its own, the shortest from the first root that has one.

    `view` gives a holder's contents, or None to stop there.
    """
    found: Snapshot = {}
    seen: dict[int, Any] = {}
    uses: collections.Counter[tuple[str, bool]] = collections.Counter()
    pending: collections.deque[tuple[str, Any]] = collections.deque()
    for root in roots:
        pending.append(root)
        while pending:
            path, value = pending.popleft()
            if type(value) in PLAIN or id(value) in seen:
                continue
            seen[id(value)] = value
            if issubclass(type(value), Holder):
                holders = [value]
            else:
                holders = list(holders_of(value))
                seen |= {id(holder.owner): holder.owner for holder in holders}
                pending += ((joined(path, name), part) for name, part in _parts(value))
            if holders:
                # A variable shares its path with the object in it.
                uses[kind := (path, isinstance(holders[0], Global | Cell | Variable))] += 1
                path = path if uses[kind] == 1 else f"{path}#{uses[kind]}"
            for holder in holders:
                if holder not in found and (contents := view(holder)) is not None:
                    found[holder] = path, contents
                    pending += ((holder.path_of(path, k), v) for k, v in contents.items() if type(v) not in PLAIN)
    return found


def unrolled(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    yield path, value
    if issubclass(type(value), tuple) and type(value) is not torch.Size:
        for index, item in enumerate(value):
            yield from unrolled(joined(path, index), item)


def leaves(snapshot: Snapshot) -> Iterator[tuple[str, Any]]:
    """Every value that a holder has, directly or in a tuple, with its path."""
    for holder, (path, contents) in snapshot.items():
        for key, value in () if type(holder) is Data else contents.items():
            yield from unrolled(holder.path_of(path, key), value)


class _Stopped:
    """Stands in for an iterator or a `SimpleQueue`, which could not be put back if a call advanced it.

    Other threads reach the real one through it.
    """

    def __init__(self, real: Any, what: str) -> None:
        self._real, self._what, self._thread = real, what, threading.get_ident()

    def __iter__(self) -> _Stopped:
        return self

    def __next__(self) -> Any:
        return next(self._reached())

    def __call__(self, *args: Any) -> Any:
        return self._reached()(*args)

    def __getattr__(self, name: str) -> Any:
        if name not in ("send", "put", "put_nowait", "get", "get_nowait", "empty", "qsize"):
            raise AttributeError(name)
        return getattr(self._reached(), name)

    def _reached(self) -> Any:
        if threading.get_ident() != self._thread:
            return self._real
        raise ExportError(
            f"the model advances the {self._what}, which a package cannot do; "
            "keep its values and its position in tensors"
        )


def _stopped(path: str, value: Any) -> Any:
    if type(value) is tuple:
        items = tuple(_stopped(joined(path, index), item) for index, item in enumerate(value))
        return value if same(items, value) else items
    kind = type(value.__self__ if type(value) is types.MethodWrapperType else value)
    if kind is queue.SimpleQueue:
        return _Stopped(value, f"queue {path!r}")
    advances = hasattr(kind, "__next__") and not is_own(kind) and not issubclass(kind, io.IOBase | _Stopped)
    return _Stopped(value, f"iterator {path!r}") if advances else value


def _named_by(code: types.CodeType) -> tuple[str, ...]:
    texts = (c for c in code.co_consts if isinstance(c, str) and c.isidentifier())
    return (*code.co_names, *(() if _BY_NAME.isdisjoint(code.co_names) else texts))


@functools.lru_cache(maxsize=1024)
def _rebinds(code: types.CodeType) -> bool:
    """Whether the code, or any inside it, assigns to a variable of a closure."""
    steps = (step for step in dis.get_instructions(code) if step.opname in ("STORE_DEREF", "DELETE_DEREF"))
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return any(step.argval in code.co_freevars for step in steps) or any(map(_rebinds, inner))


class Reach:
    """`start` is what a call finds: the user's own contents, with iterators stopped."""

    def __init__(self, roots: Iterable[tuple[str, Any]]) -> None:
        hooks = (item for item in vars(torch.nn.modules.module).items() if item[0].startswith("_global_forward"))
        self.roots = [*roots, *hooks]
        self.start: dict[Holder, Contents] = {}
        # The first path to each tensor, by its id.
        self.paths: dict[int, str] = {}
        self._saved: dict[Holder, Contents] = {}
        # The model's code that has run, with its globals.
        self._entered: dict[types.CodeType, dict[str, Any]] = {}
        self._closed: set[types.CodeType] = set()
        self._variables: set[int] = set()
        self._modules: dict[str, types.ModuleType] = {}
        self._importing = False
        self._library_imports = 0
        self._add(self.roots)

    def snapshot(self, view: dict[Holder, Contents] | None = None) -> Snapshot:
        """All that can be reached now, or that could if the holders had the contents in `view`."""
        with unrecorded():
            return walk(self.roots, (lambda holder: holder.read()) if view is None else view.get)

    def _add(self, roots: list[tuple[str, Any]]) -> list[Holder]:
        with unrecorded():
            found = walk(roots, lambda holder: None if holder in self._saved else holder.read())
        for holder, (path, contents) in found.items():
            self._saved[holder] = contents
            self.start[holder] = start = dict(contents)
            for key, value in contents.items():
                if (kind := type(value)) is types.FunctionType:
                    self._closed.add(value.__code__)
                elif issubclass(kind, types.ModuleType) and not isinstance(holder, Global):
                    self._modules[value.__name__] = value
                elif kind not in PLAIN:
                    start[key] = _stopped(holder.path_of(path, key), value)
            if isinstance(holder.owner, torch.Tensor):
                self.paths[id(holder.owner)] = path
        return list(found)

    def entered(self, frame: types.FrameType) -> None:
        """Is told of each call of the model's own code, before that runs."""
        code = frame.f_code
        unseen_closure = code.co_freevars and code not in self._closed
        if self._importing or self._library_imports or (code in self._entered and not unseen_closure):
            return
        roots = self._captured(frame) if unseen_closure else []
        if code not in self._entered:
            self._entered[code] = frame.f_globals
            roots += self._globals(frame.f_globals, _named_by(code))
            roots += [(f"<torch>.{name}", _SETTINGS[name]) for name in code.co_names if name in _SETTINGS]
            self._closed.update(inner for inner in code.co_consts if isinstance(inner, types.CodeType))
        self.roots += roots
        self._put({holder: self.start[holder] for holder in self._add(roots)})

    def _captured(self, frame: types.FrameType) -> list[tuple[str, Any]]:
        """The variables of a closure that only a library refers to, as with a custom op's body."""
        code, known = frame.f_code, frame.f_locals
        values = {name: known[name] for name in code.co_freevars if name in known and name != "__class__"}
        if _rebinds(code) or any(_stopped("", value) is not value for value in values.values()):
            # Only the function has the variables themselves, and finding it takes a search of all objects.
            self._closed.add(code)
            return [(code.co_name, f) for f in gc.get_referrers(code) if type(f) is types.FunctionType]
        fresh = {name: v for name, v in values.items() if type(v) not in PLAIN and id(v) not in self._variables}
        self._variables.update(map(id, fresh.values()))
        return [(joined(code.co_name, name), value) for name, value in fresh.items()]

    def names(self) -> set[str]:
        """The attributes and variables that the model's code has named so far."""
        return {name for code in self._entered for name in (*_named_by(code), *code.co_freevars)}

    def scopes_naming(self, name: str) -> list[dict[str, Any]]:
        """The globals of the model's code that has named it."""
        return list({id(scope): scope for code, scope in self._entered.items() if name in _named_by(code)}.values())

    def values(self) -> Iterator[tuple[str, Any]]:
        """What a call finds, with its path."""
        yield from leaves(self.snapshot(self.start))

    def _globals(self, scope: dict[str, Any], names: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        """The code's own globals, and those of each module that it may name, import or be handed."""
        imported = (sys.modules.get(name) for name in names)
        scopes = [scope, *(vars(module) for module in (*imported, *self._modules.values()) if module is not None)]
        for table in scopes:
            path = str(table.get("__name__"))
            if is_library(path) and path not in _RANDOM_MODULES:
                continue
            for name in names:
                value = table.get(name)
                if issubclass(type(value), types.ModuleType) and all(vars(value) is not other for other in scopes):
                    scopes.append(vars(value))
                if is_library(path):
                    yield from [(path, getattr(value, "__self__", None))] if callable(value) else ()
                elif not name.startswith("__") and Global(table, name) not in self._saved:
                    yield f"<{path}>.{name}", Global(table, name)

    def _put(self, wanted: dict[Holder, Contents]) -> None:
        with unrecorded():
            for holder, contents in wanted.items():
                if not same_contents(contents, holder.read()):
                    holder.write(contents)

    def _importer(self, load: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """An import happens once, so what it adds to a registry stays."""

        def run(spec: Any) -> Any:
            if self._importing or is_library(spec.name):
                # What a library's import runs, in any package, is not the model's code.
                self._library_imports += 1
                try:
                    return load(spec)
                finally:
                    self._library_imports -= 1
            # To read a holder may run code that passes for the model's, such as a named tuple's constructor.
            self._importing = True
            with unrecorded():
                before = {holder: ("", holder.read()) for holder in self._saved}
            try:
                return load(spec)
            finally:
                with unrecorded():
                    found = changes(before)
                self._importing = False
                for change in found:
                    for table in (self._saved, self.start):
                        whole = change.key is WHOLE
                        table[change.holder] = change.new if whole else table[change.holder] | {change.key: change.new}
                    self._add([("", item) for item in (change.new.values() if whole else [change.new])])

        return run

    def _environment(self, write: Callable[..., None]) -> Callable[..., None]:
        """A variable of the environment joins when the model's own code first writes it."""

        def run(table: Any, name: str, *value: str) -> None:
            modules = (
                frame.f_globals.get("__name__") or "torch" for frame, _ in traceback.walk_stack(sys._getframe(1))
            )
            caller = next(module for module in modules if module not in ("os", "collections.abc"))
            if not is_library(caller) and not self._importing and Global(table, name) not in self._saved:
                self.roots.append((f"<os>.environ.{name}", Global(table, name)))
                self._add(self.roots[-1:])
            write(table, name, *value)

        return run

    @contextlib.contextmanager
    def installed(self, other: dict[Holder, Contents]) -> Iterator[None]:
        """Inside, calls find `start`, with `other` over it. Afterwards all is as the user left it.

        The caller must pass each frame of the model's code to `entered`.
        """
        try:
            self._put({h: c for h, c in self.start.items() if not same_contents(c, self._saved[h])} | other)
            with patches.imports_and_environment(self._importer, self._environment):
                yield
        finally:
            self._put(self._saved)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Undoes whatever the calls inside change in Python. Writes into tensors are not its concern."""

        def watch(frame: types.FrameType, event: str, arg: Any) -> None:
            if event == "call" and not is_library(frame.f_globals.get("__name__") or "torch"):
                self.entered(frame)

        previous = sys.getprofile()
        with self.installed({}):
            sys.setprofile(watch)
            try:
                yield
            finally:
                sys.setprofile(previous)
