"""Names a kernel by all that its code depends on, as that is now.

Triton's `cache_key` is worked out once, and leaves out the constants of other modules and what objects hold. Here
each function's globals and closure are followed. Of a module, a class or an object that is met, each attribute counts
whose name any of those functions uses, so it does not matter by what way the kernel gets hold of it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import os
import re
import sys
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITCallable

from ingot._compiler.triton.names import Names, names_in
from ingot._torch.dispatch import DisableTorchDispatch, DisableTorchFunction

PLAIN = frozenset({type(None), bool, int, float, str, bytes, tl.dtype})
# Their code is known by its name, since their versions are in the key of each cache.
_LIBRARIES = frozenset({"triton", "torch", "numpy", *sys.stdlib_module_names})
# A property may give a new object each time, without end.
_DEEPEST = 8
_ABSENT = object()
# An aggregate keeps its constructor in `hash_attrs`.
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__", "hash_attrs")
_OPERATOR = re.compile(
    r"_fields|__(call|getitem|iter|len|contains|bool|int|index|float|neg|invert|eq|ne|[lg][te]"
    r"|r?(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift))__"
)
_ASKS_FOR_TARGET = ("triton.language.target_info", "torch.cuda")


@dataclasses.dataclass(frozen=True)
class Key:
    digest: str
    # The kernel can learn, while it compiles, which GPU it is for.
    asks_for_target: bool
    # It can tell a constexpr from an argument.
    asks_for_types: bool = False


def _is_library(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def _attribute(owner: Any, name: str) -> Any:
    if _is_library(type(owner).__module__) and not isinstance(owner, type | types.ModuleType):
        # A library's properties are not run.
        return getattr(owner, "__dict__", {}).get(name, _ABSENT)
    try:
        return getattr(owner, name)
    except Exception:
        return _ABSENT


def _data_names(owner: Any) -> set[str]:
    """What a computed name may stand for. Modules, classes and host functions would lead through whole programs."""
    spaces = (getattr(space, "__dict__", {}) for space in (owner, *getattr(owner, "__mro__", type(owner).__mro__)))
    code = types.ModuleType | type | types.FunctionType
    return {n for space in spaces for n, v in list(space.items()) if not (n.startswith("__") or isinstance(v, code))}


def _is_added_builtin(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and tl.core.is_builtin(value) and not _is_library(value.__module__)


class _Walk:
    def __init__(self) -> None:
        self.parts: list[str] = []
        self.asks_for_target = self.asks_for_types = False
        self._met: dict[int, tuple[int, Any]] = {}
        self._attributes: set[str] = set()
        self._computes_names = False
        # Each module, class and object, with its depth and the attributes that have been read.
        self._owners: list[tuple[Any, int, set[str]]] = []
        self._libraries: dict[types.ModuleType, set[str]] = {}
        self._strings: set[str] = set()
        self._depth = 0

    def run(self, value: Any) -> None:
        self._add(value)
        while self._read_more():
            pass
        # A `constexpr_function` is plain Python, and may read settings.
        if os in self._libraries:
            self.parts += [repr(os.environ.get(name)) for name in sorted(self._strings) if name.isidentifier()]
        if torch.backends in self._libraries or "get_float32_matmul_precision" in self._attributes:
            self.parts.append(torch.backends.cuda.matmul.fp32_precision)

    def _read_more(self) -> bool:
        """What is read may bring in other functions, and so other names to read of what has been met."""
        owners = map(self._read_attributes, range(len(self._owners)))
        return any(owners) or any(map(self._read_library, list(self._libraries)))

    def _read_library(self, module: types.ModuleType) -> bool:
        """Only code for the GPU counts. The rest follows from the version, and a tracer may have patched it."""
        names = sorted(self._attributes - self._libraries[module])
        self._libraries[module].update(names)
        for name in names:
            value = vars(module).get(name)
            if isinstance(value, types.ModuleType) and _is_library(value.__name__):
                self._library(value)
            elif isinstance(value, JITCallable | tl.constexpr) or value is driver or _is_added_builtin(value):
                self.parts.append(f"{module.__name__}.{name}")
                self._add(value)
        return bool(names)

    def _library(self, module: types.ModuleType) -> None:
        self.asks_for_target |= module.__name__ in _ASKS_FOR_TARGET
        self._libraries.setdefault(module, set())

    def _read_attributes(self, index: int) -> bool:
        owner, depth, done = self._owners[index]
        wanted = self._attributes
        if self._computes_names:
            wanted = wanted | self._strings | _data_names(owner)
        names, self._depth = sorted(wanted - done), depth + 1
        done.update(names)
        for name in names:
            if (value := _attribute(owner, name)) is not _ABSENT:
                self.parts.append(f"{index}.{name}")
                self._add(value)
        return bool(names)

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind in PLAIN:
            self.parts.append(repr(value))
            if kind is str:
                self._strings.add(value)
        elif isinstance(value, tl.constexpr | tl.tuple):
            self._items(kind.__name__, [value.value] if isinstance(value, tl.constexpr) else value.values)
        elif kind is tuple:
            self._items("tuple", value)
        elif id(value) in self._met:
            self.parts.append(f"#{self._met[id(value)][0]}")
        else:
            self._met[id(value)] = len(self._met), value
            self._add_new(value)

    def _items(self, label: str, items: Any) -> None:
        self.parts.append(f"{label}(")
        for item in items:
            self._add(item)
        self.parts.append(")")

    def _add_new(self, value: Any) -> None:
        if value is os.environ or value is os.getenv:
            self._library(os)
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, types.ModuleType) and _is_library(value.__name__):
            self.parts.append(value.__name__)
            self._library(value)
        elif isinstance(value, types.ModuleType):
            self._owner(value, "module")
        elif isinstance(value, type):
            if not _is_library(value.__module__):
                self._owner(value, "class")
            self._class(value, _CONSTRUCTORS)
        elif isinstance(value, types.MethodType | JITCallable) and hasattr(value, "__func__"):
            self._items("method", (value.__func__, value.__self__))
        elif isinstance(value, JITCallable):
            self._kernel(value)
        elif isinstance(value, Autotuner):
            configs = [(config.all_kwargs(), config.pre_hook) for config in value.configs]
            self._items("autotuner", (value.fn, configs, value.keys, value.early_config_prune, value.perf_model))
        elif isinstance(value, Heuristics):
            self._items("heuristics", (value.fn, value.values))
        elif isinstance(value, functools.partial):
            self._items("partial", (value.func, value.args, value.keywords))
        elif isinstance(value, types.BuiltinFunctionType):
            self._items(value.__qualname__, [value.__self__] if isinstance(value.__self__, dict | list) else ())
        elif isinstance(value, np.ndarray) or type(value) in (torch.Tensor, torch.nn.Parameter):
            with DisableTorchFunction(), DisableTorchDispatch():
                self._items(str(value.dtype), [value.tolist()])
        elif type(value).__module__ == "ingot._cuda.function":
            self.parts.append(value.cache_key)
        elif value is driver:
            self.asks_for_target = True
        else:
            self._object(value)

    def _owner(self, value: Any, label: str) -> None:
        self.parts.append(label)
        if self._depth < _DEEPEST:
            self._owners.append((value, self._depth, set()))

    def _class(self, kind: type, constructors: tuple[str, ...] = ()) -> None:
        """Special methods run without being named."""
        self.parts.append(
            f"{kind.__module__}.{kind.__qualname__}" if _is_library(kind.__module__) else kind.__qualname__
        )
        for base in (base for base in kind.__mro__ if not _is_library(base.__module__)):
            members = vars(base).items()
            self._items("", [(n, v) for n, v in members if n in constructors or _OPERATOR.fullmatch(n)])

    def _object(self, value: Any) -> None:
        self._class(kind := type(value))
        if isinstance(value, Mapping):
            self._items("", list(value.items()))
        elif isinstance(value, tuple | list | set | frozenset):
            self._items("", value if isinstance(value, tuple | list) else sorted(value, key=repr))
        elif dataclasses.is_dataclass(value):
            self._items("", [getattr(value, field.name, None) for field in dataclasses.fields(value)])
        elif isinstance(value, property | staticmethod | functools._lru_cache_wrapper):
            self._add(value.fget if isinstance(value, property) else value.__wrapped__)
        elif kind.__repr__ is not object.__repr__:  # type: ignore[comparison-overlap]
            self.parts.append(repr(value))
        # A type's text says all about it.
        if not (isinstance(value, tl.dtype) or kind in (list, dict, set)):
            self._owner(value, "")

    def _kernel(self, kernel: Any) -> None:
        if (module := kernel.__globals__.get("__name__", "")).partition(".")[0] == "triton":
            self.asks_for_target |= module in _ASKS_FOR_TARGET
            self.parts.append(f"{module}.{kernel.__qualname__}")
            return
        # The line is in the messages of the kernel's assertions.
        self.parts.append(f"{type(kernel).__name__} {kernel.__qualname__}:{kernel.starting_line_number}\n{kernel.src}")
        self._items("", (getattr(kernel, "noinline", None), getattr(kernel, "_repr", None)))
        self._computes_names |= not names_in(kernel.src).globals.isdisjoint(("getattr", "hasattr", "vars"))
        self._follow(kernel.fn, names_in(kernel.src))

    def _function(self, function: Any) -> None:
        module = function.__globals__.get("__name__")
        if not _is_library(module):
            self.parts.append(names_in(function.__code__).text)
            self._follow(function, names_in(function.__code__))
            return
        self.asks_for_target |= module in _ASKS_FOR_TARGET
        self.parts.append(f"{module}.{function.__qualname__}")
        # A decorator of a library's may hold a function of the user's.
        if not _is_library(function.__module__) and hasattr(function, "__wrapped__"):
            self._add(function.__wrapped__)

    def _follow(self, function: Any, names: Names) -> None:
        self.asks_for_types |= not names.globals.isdisjoint(("isinstance", "type", "hasattr", "getattr"))
        self._attributes |= names.attributes
        self._strings |= names.strings
        scope = function.__globals__
        found = {name: scope[name] for name in names.globals if name in scope}
        # In a kernel, a local name that has no value yet finds the global one.
        found |= {name: scope[name] for name in names.locals if isinstance(scope.get(name), tl.constexpr)}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                found[name] = cell.cell_contents
        for name, level in names.imports:
            with contextlib.suppress(ImportError):
                found[f"{level} {name}"] = importlib.import_module("." * level + name, scope.get("__package__"))
        for name in sorted(found):
            self.parts.append(name)
            self._add(found[name])
        self._items("defaults", (function.__defaults__, function.__kwdefaults__))


def examine(value: Any) -> Key:
    (walk := _Walk()).run(value)
    return Key(hashlib.sha256("\0".join(walk.parts).encode()).hexdigest(), walk.asks_for_target, walk.asks_for_types)


def key_of(value: Any) -> str:
    """For a kernel, an autotuner, a constant, or a tuple of these. It is the same on every machine."""
    return examine(value).digest
