"""The kinds of Python object that a call can change, each read and written as a dict of its contents."""

from __future__ import annotations

import abc
import array
import collections
import contextvars
import ctypes
import enum
import functools
import gc
import io
import itertools
import operator
import pickle
import random
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from ingot._base.source import is_library
from ingot._compiler.capture.tripwire import Tripwire
from ingot._torch.patches import own_class
from ingot._torch.tensors import scripted_attributes, set_scripted_attribute

Contents = dict[Any, Any]

PLAIN = frozenset(
    {type(None), bool, int, float, complex, str, bytes, frozenset, range, torch.dtype, torch.device, torch.layout}
)
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
# A library's objects are its own business, but for these, in which a model keeps its data.
_OPEN = ("types", "argparse", "collections", "queue", "weakref", "functools", "contextlib", "torch.distributions")
_RANDOM = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
_SERIAL, _SERIALS = itertools.count(1), WeakIdKeyDictionary()


def same(a: Any, b: Any) -> bool:
    """Whether a place that held `a` is unchanged if it holds `b`."""
    if a is b or type(a) is not type(b):
        return a is b
    if issubclass(type(a), tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return type(a) in PLAIN and (repr(a) == repr(b) if isinstance(a, float | complex) else bool(a == b))


def same_contents(a: Contents, b: Contents) -> bool:
    if len(a) != len(b):
        return False
    return any(all(map(test, a.values(), b.values())) and all(map(test, a, b)) for test in (operator.is_, same))


def joined(path: str, name: Any) -> str:
    return f"{path}.{name}" if path and name != "" else f"{path}{name}"


def rebuilt(path: str, value: Any, convert: Callable[[str, Any], Any]) -> Any:
    """The value, or each item of a tuple, converted."""
    if not issubclass(type(value), tuple) or type(value) is torch.Size:
        return convert(path, value)
    items = [rebuilt(joined(path, index), item, convert) for index, item in enumerate(value)]
    if all(new is old for new, old in zip(items, value)):
        return value
    return value._make(items) if hasattr(value, "_make") else type(value)(items)


class Holder(abc.ABC):
    """`named` says that the keys are attributes or variables, each of which has a life of its own."""

    named: ClassVar[bool] = False

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __hash__(self) -> int:
        return id(self.owner)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Holder) and self.owner is other.owner and type(self) is type(other)

    def path_of(self, path: str, key: Any) -> str:
        """Each key has a path of its own."""
        return joined(path, key if type(key) is str and (self.named or key.isidentifier() or not key) else _spelt(key))

    @abc.abstractmethod
    def read(self) -> Contents: ...

    @abc.abstractmethod
    def write(self, contents: Contents) -> None: ...


def _spelt(key: Any) -> str:
    if isinstance(key, tuple):
        return f"({', '.join(map(_spelt, key))})"
    if type(key) in PLAIN or isinstance(key, enum.Enum) or not type(key).__weakrefoffset__:
        return repr(key)
    # PyTorch's weak table would take such a class for a tensor.
    if isinstance(key, type) and issubclass(key, torch.Tensor):
        return f"<class {key.__module__}.{key.__qualname__}>"
    return f"<{type(key).__name__} {_SERIALS.get(key) or _SERIALS.setdefault(key, next(_SERIAL))}>"


class Items(Holder):
    """A dict, whatever its subclass makes of its methods."""

    def _base(self) -> Any:
        return collections.OrderedDict if isinstance(self.owner, collections.OrderedDict) else dict

    def read(self) -> Contents:
        return dict(self._base().items(self.owner))

    def write(self, contents: Contents) -> None:
        base, now = self._base(), self.read()
        # Keys stay where they can, since another thread may be reading them.
        kept = [key for key in now if key in contents]
        in_order = all(map(same, kept, contents))
        for key in (key for key in now if not in_order or key not in contents):
            base.__delitem__(self.owner, key)
        for key, value in contents.items():
            base.__setitem__(self.owner, key, value)


class Attributes(Items):
    """An object's `__dict__`, or one of the tables in which a module keeps its attributes."""

    named = True

    def path_of(self, path: str, key: Any) -> str:
        return path if key in _MODULE_TABLES else super().path_of(path, key)


class Sequence(Holder):
    """A list or a deque."""

    def read(self) -> Contents:
        return dict(enumerate(self.owner))

    def write(self, contents: Contents) -> None:
        self.owner.clear()
        self.owner.extend(contents.values())


class Members(Holder):
    """A class's own attributes."""

    named = True

    def read(self) -> Contents:
        # Python itself adds some of the special ones, when it first pickles or inspects the class.
        return {name: value for name, value in vars(self.owner).items() if not name.startswith(("__", "_abc_"))}

    def write(self, contents: Contents) -> None:
        now = self.read()
        for name in now.keys() - contents.keys():
            type.__delattr__(self.owner, name)
        for name, value in contents.items():
            if name not in now or now[name] is not value:
                type.__setattr__(self.owner, name, value)


class Slots(Holder):
    named = True

    def _descriptors(self) -> Iterator[tuple[str, Any]]:
        members = (
            item for kind in type(self.owner).__mro__ if "__slots__" in vars(kind) for item in vars(kind).items()
        )
        return ((name, member) for name, member in members if isinstance(member, types.MemberDescriptorType))

    def read(self) -> Contents:
        return {name: member.__get__(self.owner) for name, member in self._descriptors() if hasattr(self.owner, name)}

    def write(self, contents: Contents) -> None:
        for name, member in self._descriptors():
            if name in contents:
                member.__set__(self.owner, contents[name])
            elif hasattr(self.owner, name):
                member.__delete__(self.owner)


class Global(Holder):
    """One name in a module's globals, which may be unbound. The other names may be other threads' to change."""

    named = True

    def __init__(self, scope: dict[str, Any], name: str) -> None:
        self.owner, self.name = scope, name

    def __hash__(self) -> int:
        return hash((id(self.owner), self.name))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Global) and self.owner is other.owner and self.name == other.name

    def path_of(self, path: str, key: Any) -> str:
        return path

    def read(self) -> Contents:
        return {self.name: self.owner[self.name]} if self.name in self.owner else {}

    def write(self, contents: Contents) -> None:
        self.owner.update(contents) if contents else self.owner.pop(self.name, None)


class Cell(Holder):
    def read(self) -> Contents:
        try:
            return {"": self.owner.cell_contents}
        except ValueError:
            return {}

    def write(self, contents: Contents) -> None:
        setattr(self.owner, "cell_contents", contents[""]) if contents else delattr(self.owner, "cell_contents")


class Variable(Holder):
    """A context variable. One that had no value cannot lose its value again, and gets its default or None."""

    def read(self) -> Contents:
        try:
            return {"": self.owner.get()}
        except LookupError:
            return {"": None}

    def write(self, contents: Contents) -> None:
        self.owner.set(contents[""])


class Data(Holder):
    """Which memory a tensor views, and how: what `.data =` and ops such as `t_()` change."""

    def __init__(self, owner: torch.Tensor) -> None:
        self.owner = owner

    def read(self) -> Contents:
        t = self.owner
        return {"data": _View(t.untyped_storage(), t.storage_offset(), t.shape, t.stride(), t.dtype)}

    def write(self, contents: Contents) -> None:
        *place, dtype = contents["data"]
        self.owner.data = torch.empty(0, dtype=dtype, device=place[0].device).set_(*place)


_View = collections.namedtuple("_View", "storage offset sizes strides dtype")


class Packed(Holder):
    """An object whose whole state is one plain value."""

    def __init__(self, owner: Any, get: Callable[[], Any], put: Callable[[Any], Any]) -> None:
        self.owner, self._get, self._put = owner, get, put

    def read(self) -> Contents:
        return {"": self._get()}

    def write(self, contents: Contents) -> None:
        self._put(contents[""])


class Unkept(Holder):
    """What can be put back after a call, but cannot be state. `complaint` is the error, around the path."""

    complaint: ClassVar[str]


class Generator(Packed, Unkept):
    complaint = "the model draws from Python's or NumPy's random numbers ({}); use torch's"


class Class(Unkept):
    complaint = "the model gives an object another class ({}); set a flag instead"

    def read(self) -> Contents:
        return {"__class__": own_class(self.owner)}

    def write(self, contents: Contents) -> None:
        object.__setattr__(self.owner, "__class__", contents["__class__"])


class Scripted(Unkept):
    """The attributes of a TorchScript module, which only C++ holds."""

    named = True
    complaint = (
        "TorchScript assigns to an attribute ({}); write into a buffer in place, or export the module unscripted"
    )

    def read(self) -> Contents:
        return {name: _frozen(value) for name, value in scripted_attributes(self.owner).items()}

    def write(self, contents: Contents) -> None:
        now = self.read()
        for name in (name for name, value in contents.items() if not same(value, now[name])):
            set_scripted_attribute(self.owner, name, _thawed(contents[name]))


def _frozen(value: Any) -> Any:
    """A container becomes a tuple that starts with its type."""
    kind = type(value)
    return (kind, *map(_frozen, value.items() if kind is dict else value)) if kind in (list, tuple, dict) else value


def _thawed(value: Any) -> Any:
    return value[0](map(_thawed, value[1:])) if type(value) is tuple else value


class Cache(Holder):
    """What an `lru_cache` holds besides plain values, which are right to keep. It can only be emptied."""

    def read(self) -> Contents:
        pending = [x for x in gc.get_referents(self.owner) if x is not vars(self.owner)]
        if self.owner.cache_parameters()["maxsize"] is None:
            pending = [item for table in pending if isinstance(table, dict) for item in table.items()]
        else:
            # The table itself holds only links, and the keys and results stand beside it.
            size = self.owner.cache_info().currsize
            table = next((x for x in reversed(pending) if isinstance(x, dict) and len(x) == size), None)
            pending = [x for x in pending if x is not table]
        found = {}
        while pending:
            kind: Any = type(value := pending.pop())
            if isinstance(value, tuple):
                pending += value
            elif isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | dict | list) or _is_open(kind):
                found[id(value)] = value
        return dict(sorted(found.items()))

    def path_of(self, path: str, key: Any) -> str:
        return joined(path, "<cached>")

    def write(self, contents: Contents) -> None:
        if not self.read().keys() <= contents.keys():
            self.owner.cache_clear()


def is_own(kind: type) -> bool:
    """Whether a class is the model's rather than a library's."""
    return not is_library(str(kind.__module__))


@functools.lru_cache(maxsize=1024)
def _is_open(kind: Any) -> bool:
    if issubclass(kind, type | types.ModuleType) or kind.__name__ == "_lru_cache_wrapper":
        return False
    mine = issubclass(kind, torch.nn.Module | threading.local) or is_own(kind)
    return mine or (str(kind.__module__).startswith(_OPEN) and kind.__dictoffset__ != 0)


def _packed(value: Any) -> Holder | None:
    if isinstance(value, set):
        return Packed(value, lambda: frozenset(value), lambda items: value.symmetric_difference_update(value ^ items))
    if isinstance(value, np.ndarray) and value.flags.writeable and not value.dtype.hasobject:
        return Packed(
            value, value.tobytes, lambda b: np.copyto(value, np.frombuffer(b, value.dtype).reshape(value.shape))
        )
    if isinstance(value, bytearray | array.array):
        make: Any = functools.partial(array.array, value.typecode) if isinstance(value, array.array) else bytes
        return Packed(value, lambda: bytes(value), lambda b: value.__setitem__(slice(None), make(b)))
    if isinstance(value, ctypes._SimpleCData | ctypes.Array | ctypes.Structure):
        return Packed(value, lambda: bytes(value), lambda b: ctypes.memmove(ctypes.addressof(value), b, len(b)))
    if isinstance(value, io.StringIO | io.BytesIO) and not value.closed:
        stream: Any = value
        return Packed(
            value, lambda: pickle.dumps(stream.__getstate__()), lambda b: stream.__setstate__(pickle.loads(b))
        )
    if isinstance(value, torch.Generator):
        restore = value.set_state
        return Packed(value, lambda: bytes(value.get_state().numpy()), lambda b: restore(torch.tensor([*b]).byte()))
    if isinstance(value, _RANDOM) and not isinstance(value, random.SystemRandom):
        source: Any = getattr(value, "bit_generator", value)
        return Generator(
            value, lambda: pickle.dumps(source.__getstate__()), lambda b: source.__setstate__(pickle.loads(b))
        )
    return None


def holders_of(value: Any) -> Iterator[Holder]:
    kind: Any = type(value)
    if kind is Tripwire:
        return
    if issubclass(kind, torch.Tensor):
        if kind in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_nested:
            yield from (Data(value), Attributes(vars(value)))
        return
    if issubclass(kind, dict):
        yield Items(value)
    elif issubclass(kind, list | collections.deque):
        yield Sequence(value)
    elif issubclass(kind, type):
        yield from [Members(value)] if is_own(value) else ()
    elif kind is types.CellType:
        yield Cell(value)
    elif kind is contextvars.ContextVar:
        yield Variable(value)
    elif kind.__name__ == "_lru_cache_wrapper":
        yield Cache(value)
    elif packed := _packed(value):
        yield packed
    if _is_open(kind) or (kind is types.FunctionType and not is_library(value.__globals__.get("__name__") or "torch")):
        if kind.__dictoffset__ or issubclass(kind, threading.local):
            yield Attributes(object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else vars(value))
        if issubclass(kind, torch.nn.Module):
            tables = (vars(value).get(name) for name in _MODULE_TABLES)
            yield from (Attributes(table) for table in tables if isinstance(table, dict))
        if hasattr(kind, "__slots__"):
            yield Slots(value)
        if issubclass(kind, torch.jit.RecursiveScriptModule):
            yield Scripted(value)
        elif is_own(kind):
            yield Class(value)
