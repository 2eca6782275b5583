"""Finds the code that a model's `forward` can reach by name, without running it, so that an edit can be noticed."""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

from ingot._base.source import is_library
from ingot._compiler.capture.bodies import DEFINITIONS
from ingot.joint.call import State
from ingot.joint.older.settings import Settings, names_in

_CONSTANTS = (bool, int, float, str)
# Where wrappers keep their functions: decorators, methods, properties, Triton's kernels and PyTorch's custom ops.
_WRAPPED = ("__wrapped__", "__func__", "func", "fget", "fn", "_init_fn", "_backward_fn", "_setup_context_fn")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def code_of(function: Any) -> str:
    """Tells edited code from what was saved. A library's own is left out: it cannot change what the plans do."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    name = getattr(function, "__qualname__", type(function).__qualname__)
    if (getattr(function, "__module__", None) or "torch").partition(".")[0] not in ("torch", "ingot"):
        with contextlib.suppress(OSError, TypeError):
            return f"{name} {_digest(inspect.getsource(function))}"
    return name


def _is_own(module: Any) -> bool:
    return isinstance(module, str) and not is_library(module)


def _members(kind: type) -> Iterator[tuple[str, str, Any]]:
    for owner in kind.__mro__:
        if _is_own(owner.__module__):
            yield from ((f"{owner.__qualname__}.{name}", name, value) for name, value in vars(owner).items())


def _inner(value: Any) -> Iterator[Any]:
    """The functions that a call of this value comes to."""
    if isinstance(value, types.MethodType | property | staticmethod | classmethod | functools.partial):
        yield from (getattr(value, name) for name in _WRAPPED if hasattr(value, name))
    elif callable(value) and not isinstance(value, type):
        fields = getattr(value, "__dict__", {})
        yield from (fields[name] for name in _WRAPPED if name in fields)
        if isinstance(name := fields.get("_qualname"), str) and name in DEFINITIONS:
            yield from (DEFINITIONS[name].formula.backward, DEFINITIONS[name].formula.setup_context)


class _Walk:
    def __init__(self, objects: Iterable[Any]) -> None:
        self.found: dict[str, set[str]] = collections.defaultdict(set)
        self.pending: list[tuple[str, Any]] = []
        self._seen: set[tuple[str, int]] = set()
        self._texts: dict[Any, str] = {}
        # Any attribute may be a method of one of these objects.
        self._methods = collections.defaultdict(list)
        for kind in set(map(type, objects)):
            for path, name, value in _members(kind):
                self._methods[name].append((path, value))
        self.pending += [*self._methods["forward"], *self._methods["__call__"]]

    def run(self) -> dict[str, str]:
        while self.pending:
            path, value = self.pending.pop()
            if (path, id(value)) not in self._seen:
                self._seen.add((path, id(value)))
                self._visit(path, value)
        return {path: ", ".join(sorted(texts)) for path, texts in sorted(self.found.items())}

    def _visit(self, path: str, value: Any) -> None:
        self.pending += [(path, inner) for inner in _inner(value)]
        kind = type(value)
        if kind is types.FunctionType:
            if _is_own(value.__globals__.get("__name__")):
                if value not in self._texts:
                    self._texts[value] = code_of(value)
                    self._follow(value)
                self.found[path].add(self._texts[value])
        elif isinstance(value, type):
            self.pending += [(path, member) for path, _, member in _members(value)]
        elif (kind.__module__, kind.__name__) == ("ingot._cuda.kernel", "CudaKernel"):
            self.found[path].add(_digest(value._function._source))
        elif kind.__name__ == "constexpr" and type(value.value) in _CONSTANTS:
            self.found[path].add(repr(value.value))
        elif kind in _CONSTANTS:
            # A variable, such as a counter, need not have the same value in each process.
            if path.partition(" in ")[0].rpartition(".")[2].isupper():
                self.found[path].add(repr(value))
        elif callable(value):
            self.pending += [(path, member) for path, name, member in _members(kind) if name in ("__call__", "forward")]

    def _follow(self, function: types.FunctionType) -> None:
        names, code = set(names_in(function.__code__)), function.__code__
        named = {name: function.__globals__[name] for name in names if name in function.__globals__}
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):
                named[name] = cell.cell_contents
        # `super()` refers to the class, whose other methods need not run.
        items, modules = [item for item in named.items() if item[0] != "__class__"], set()
        for path, value in items:
            if not isinstance(value, types.ModuleType):
                self.pending.append((f"{path} in {code.co_qualname}", value))
            elif _is_own(value.__name__) and value not in modules:
                modules.add(value)
                items += [(f"{path}.{name}", vars(value)[name]) for name in sorted(names & vars(value).keys())]
        self.pending += [method for name in names for method in self._methods.get(name, ())]


def reachable(state: State, settings: Settings) -> dict[str, str]:
    """The digest of each function, and the value of each constant, by where it is named."""
    walk = _Walk([*state.paths, *settings.configs])
    walk.pending += [item for item in settings.values.items() if callable(item[1])]
    for module, path in state.paths.items():
        own = vars(module).items()
        walk.pending += [(f"{path}.{name}".lstrip("."), v) for name, v in own if callable(v) and name[0] != "_"]
    return walk.run()
