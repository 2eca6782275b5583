"""Notes which lines of the model's code run during a trace, and which attributes of its objects are read."""

from __future__ import annotations

import builtins
import collections
import contextlib
import enum
import functools
import gc
import os
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ingot._base.source import is_library
from ingot._compiler.capture.holders import Cache, Global, holders_of, is_own
from ingot._compiler.capture.reach import Change, Reach, Snapshot, changes, unrecorded, unrolled, walk
from ingot._guards import places
from ingot._guards.uses import Use, sites
from ingot._torch import patches

# What these call, such as a log handler or a module's body, is no part of the model.
_SERVICES = ("logging", "warnings", "_py_warnings", "importlib._bootstrap", "_frozen_importlib")
_TRACER = (
    "ingot._compiler.capture.",
    "ingot._guards.",
    "ingot.joint.",
    "ingot._compiler.triton.",
    "ingot._custom.launch_op",
    "ingot._torch.",
    "inspect",
)
_GETENV = type(os.environ).__getitem__.__code__


class _Thread(threading.local):
    watch: Watch | None = None


_thread = _Thread()


def _module_of(frame: types.FrameType) -> str:
    return frame.f_globals.get("__name__") or "torch"


@functools.cache
def _is_plain_library(module: str | None) -> bool:
    return not module or module.startswith("namedtuple_") or (is_library(module) and not module.startswith(_SERVICES))


class Watch:
    """`attributes` has, by an object's id, the uses of each name. `late` is set while backward is traced."""

    def __init__(self, roots: Iterable[tuple[str, Any]] = ()) -> None:
        self.reach = Reach(roots)
        self.late = False
        self.lines: dict[types.CodeType, set[tuple[int, bool]]] = {}
        self.attributes: dict[int, dict[str, set[Use]]] = {}
        self.watched: set[type] = set()
        # The objects that a graph refers to as themselves.
        self.pinned: set[int] = set()
        self.variables: set[str] = set()
        # Those that a graph launches, and that no traced code names.
        self.kernels: list[Any] = []
        self._kept: list[Any] = []
        self._stored: set[tuple[int, str]] = set()
        self._known = 0
        self._entered: dict[int, types.CodeType] = {}
        self._paused: Any = None
        self._patches = contextlib.ExitStack()
        self._patched: set[type] = set()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Whatever the code inside changes in Python is undone afterwards."""
        previous = sys.gettrace(), _thread.watch
        with self.reach.installed({}), self._patches:
            self._known, self._patched, self._stored = 0, set(), set()
            self._patch(value for _, value in self.reach.roots)
            _thread.watch = self
            sys.settrace(self._on_call)
            try:
                yield
            finally:
                sys.settrace(previous[0])
                _thread.watch = previous[1]

    def changes(self, since: Snapshot | None = None) -> list[Change]:
        """While running: what has changed since the start, or since that snapshot."""
        before = self.reach.snapshot(self.reach.start) | (since or {})
        with unrecorded():
            found = [change for change in changes(before) if type(change.holder) is not Cache]
            private = [(path, holder) for holder, (path, _) in before.items() if found and _is_private(holder)]
            ignored = walk(private, lambda holder: before[holder][1] if holder in before else None)
        return [change for change in found if change.holder not in ignored]

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        with unrecorded():
            before = {holder: holder.read() for holder in self.reach.start}
        paused, self._paused = self._paused, self._paused or self
        try:
            yield
        finally:
            self._paused = paused
            self.reach._put(self.reach.start | before)

    def _on_call(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        """This runs for each Python call of the trace, nearly all of which are PyTorch's."""
        module, code = frame.f_globals.get("__name__"), frame.f_code
        if _is_plain_library(module):
            direct = code is _GETENV or id(getattr(frame.f_back, "f_code", None)) in self._entered
            return self._on_library_call(frame) if direct and not self._paused else None
        if self._paused is not None and self._paused is not self:
            return None
        if is_library(module) or code.co_name == "__del__" or code in map(places.code_of, gc.callbacks):
            return self._pause_for(frame)
        self.reach.entered(frame)
        if self._paused:
            return None
        lines, self._entered[id(code)] = self.lines.setdefault(code, set()), code
        self._patch(frame.f_locals.values())

        def on_line(frame: types.FrameType, event: str, arg: Any) -> Any:
            lines.add((frame.f_lineno, self.late))
            return on_line

        return on_line

    def _pause_for(self, frame: types.FrameType) -> Any:
        before, self._paused = self._paused, frame

        def on_event(frame: types.FrameType, event: str, arg: Any) -> Any:
            if event == "return":
                self._paused = before
            return on_event

        return on_event

    def _on_library_call(self, frame: types.FrameType) -> None:
        caller, code = frame.f_back, frame.f_code
        if code is _GETENV:
            while caller is not None and caller.f_code.co_name in ("get", "getenv", "__contains__"):
                caller = caller.f_back if is_library(_module_of(caller)) else None
            if caller is None or not is_library(_module_of(caller)):
                self.variables.add(frame.f_locals["key"])
        elif code.co_varnames[:1] == ("self",) and type(owner := frame.f_locals.get("self")) not in self.watched:
            # A method such as a scheduler's `get_last_lr` may read any attribute that it names.
            for name in code.co_names:
                self._note(owner, name, Use(late=self.late))

    def _note(self, owner: Any, name: str, use: Use) -> None:
        if id(owner) not in self.attributes:
            self._kept.append(owner)
            self.attributes[id(owner)] = collections.defaultdict(set)
        self.attributes[id(owner)][name].add(use)

    def _patch(self, values: Iterable[Any]) -> None:
        values = list(values)
        if self._known < len(start := self.reach.start):
            values += [value for contents in list(start.values())[self._known :] for value in contents.values()]
            self._known = len(start)
        objects: dict[type, Any] = {type(item): item for value in values for _, item in unrolled("", value)}
        for kind, value in objects.items():
            fixed = not kind.__flags__ & places.HEAP_TYPE or issubclass(kind, type | torch.Tensor | enum.Enum)
            if kind in self._patched or fixed or kind.__flags__ & places.IMMUTABLE_TYPE:
                continue
            self._patched.add(kind)
            if is_own(kind) or any(holder.named for holder in holders_of(value)):
                hooks = self._getting(kind), self._setting(kind.__setattr__)
                self._patches.enter_context(patches.attributes(kind, *hooks))
                self.watched.add(kind)

    def _site(self, frame: types.FrameType, name: str, otherwise: Use) -> Use:
        site = sites(frame.f_code).get(frame.f_lasti) if id(frame.f_code) in self._entered else None
        return (site.use if site and site.name == name else otherwise)._replace(late=self.late)

    def _getting(self, kind: Any) -> Callable[[Any, str], Any]:
        get = kind.__getattribute__
        # A class's own `__getattribute__` may answer with any other attribute.
        renames = any("__getattribute__" in vars(base) and places.renames(base) for base in kind.__mro__)

        def getting(owner: Any, name: str) -> Any:
            frame = sys._getframe(1)
            module = _module_of(frame)
            if not (self._paused or module.startswith(_TRACER) or (id(owner), name) in self._stored):
                if module == "ingot._custom.objects":
                    # The op gets the object itself, and its numbers are its own state.
                    self.pinned.add(id(owner))
                    if name == "__dict__" or not places.shapes_a_graph(get(owner, name)):
                        return get(owner, name)
                if name != "__dict__" or not module.startswith(("torch", "ingot")):
                    self._note(owner, name, self._site(frame, name, Use()))
                if renames:
                    self._note(owner, "__dict__", Use())
            return get(owner, name)

        return getting

    def _setting(self, put: Any) -> Callable[[Any, str, Any], None]:
        def setting(owner: Any, name: str, value: Any) -> None:
            frame = sys._getframe(1)
            noted = not (self._paused or _module_of(frame).startswith(_TRACER))
            if noted:
                self._note(owner, name, use := self._site(frame, name, Use(kind="store")))
            put(owner, name, value)
            if noted and use.kind == "store":
                self._stored.add((id(owner), name))

        return setting


def _is_private(holder: Any) -> bool:
    """The tracer lends some builtins' names to the model's globals."""
    return type(holder) is Global and (
        holder.name in vars(builtins) or places.is_private(holder.owner, holder.name, holder.owner.get(holder.name))
    )


def note_kernel(kernel: Any) -> None:
    if _thread.watch is not None:
        _thread.watch.kernels.append(kernel)


def aside() -> contextlib.AbstractContextManager[None]:
    """For code that is only rehearsed, and runs again at each call: its reads count for nothing, nor do its writes."""
    return contextlib.nullcontext() if _thread.watch is None else _thread.watch._aside()
