"""Takes apart the arguments that PyTorch's schemas cannot carry, and puts them together again.

A value becomes a description, which is a Python literal, and lists of the tensors and numbers in it. Dynamo traces
`take_apart`, and so guards on all that the description says.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import enum
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from ingot._custom import checks, objects
from ingot._torch import dynamo_ops
from ingot._torch.dispatch import TorchDispatchModeKey, get_dispatch_mode

# The commonest classes that hold no tensor.
INERT = frozenset({type(None), bool, int, float, str, torch.dtype})
_classes: dict[str, type] = {}
_members: dict[str, Any] = {}


class _Known(threading.local):
    """During a backward pass: how each object of the forward call travelled, by the id of what stood for it."""

    def __init__(self) -> None:
        self.objects: dict[int, tuple[int, torch.Tensor | None]] = {}
        self.token: torch.Tensor | None = None


_known = _Known()


def is_enum(kind: type) -> bool:
    """Python's enums, and those of pybind11."""
    return issubclass(kind, enum.Enum) or hasattr(kind, "__members__")


def field_names(kind: type) -> tuple[str, ...] | None:
    """The fields of a class whose instances are just their fields."""
    if issubclass(kind, tuple):
        return getattr(kind, "_fields", None)
    if dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        return tuple(field.name for field in dataclasses.fields(kind))
    return None


def _class_name(kind: type) -> str:
    name = f"{kind.__module__}.{kind.__qualname__}"
    while _classes.setdefault(name, kind) is not kind:
        name += "+"
    return name


def _member_name(member: Any) -> str:
    name = f"{_class_name(type(member))}.{member.name or member.value}"
    _members[name] = member
    return name


def learn(kind: type) -> None:
    """Makes a class known by name, for a process that is handed descriptions which another one wrote."""
    _class_name(kind)
    for member in getattr(kind, "__members__", {}).values():
        _member_name(member)


def _is_builtin(kind: type) -> bool:
    return kind.__module__ == "builtins"


def _device_name(generator: torch.Generator) -> str:
    return str(generator.device)


class Parts:
    """What one argument consists of. `handles` and `state` are shared by all arguments of a call."""

    def __init__(self, handles: list[torch.Tensor], state: list[torch.Tensor]) -> None:
        self.tensors: list[torch.Tensor] = []
        self.integers: list[Any] = []
        self.reals: list[Any] = []
        self.handles, self.state = handles, state


def take_apart(value: Any, parts: Parts) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, torch.Tensor):
        parts.tensors.append(value)
        return "tensor"
    if isinstance(value, enum.Enum):
        return ("member", dynamo_ops.constant(_member_name, value))
    if isinstance(value, (int, torch.SymInt)):
        parts.integers.append(value)
        return "integer"
    if isinstance(value, (float, torch.SymFloat)):
        parts.reals.append(value)
        return "real"
    if isinstance(value, str):
        return ("text", value)
    if isinstance(value, (torch.dtype, torch.device)):
        return ("dtype" if isinstance(value, torch.dtype) else "device", str(value))
    kind = type(value)
    names = dynamo_ops.constant(field_names, kind)
    if names is not None:
        fields = [(name, take_apart(getattr(value, name), parts)) for name in names]
        return ("record", dynamo_ops.constant(_class_name, kind), *fields)
    if isinstance(value, (tuple, list)):
        return ("list" if isinstance(value, list) else "tuple", *[take_apart(item, parts) for item in value])
    if dynamo_ops.constant(is_enum, kind):
        return ("member", dynamo_ops.constant(_member_name, value))
    if dynamo_ops.constant(_is_builtin, kind):
        dynamo_ops.refuse(f"an ingot.op cannot be compiled with a {kind.__name__} among its arguments")
    return _refer(value, parts)


def _travel(value: Any, generator: bool) -> tuple[int, torch.Tensor | None, torch.Tensor | None]:
    """The object's number, its handle, and the token. A graph that Dynamo did not trace is tied to this object."""
    if torch.compiler.is_dynamo_compiling():
        number = -1 if generator else dynamo_ops.constant(objects.number_of, value, False)
        return number, dynamo_ops.graph_input(objects.new_handle, value), dynamo_ops.graph_input(objects.new_token)
    if id(value) in _known.objects:
        return *_known.objects[id(value)], _known.token
    modes = TorchDispatchModeKey
    if any(get_dispatch_mode(key) for key in (modes.FAKE, modes.PROXY)):
        return objects.number_of(value), None, None
    return -1, objects.new_handle(value), None


def _refer(value: Any, parts: Parts) -> tuple[Any, ...]:
    generator = isinstance(value, torch.Generator)
    number, handle, token = _travel(value, generator)
    if token is not None and not parts.state:
        parts.state.append(token)
    place = -1
    if handle is not None:
        place = len(parts.handles)
        parts.handles.append(handle)
    if generator:
        return ("generator", number, place, dynamo_ops.constant(_device_name, value, False))
    own: list[tuple[str, int]] = []
    settings = []
    for name in dynamo_ops.constant(objects.attribute_names, value, False):
        attribute = getattr(value, name)
        if isinstance(attribute, torch.Tensor):
            # What needs a gradient is only read.
            own.append((name, -1 if attribute.requires_grad else len(parts.state)))
            (parts.tensors if attribute.requires_grad else parts.state).append(attribute)
        elif objects.is_setting(attribute):
            settings.append(take_apart(attribute, parts))
    site = -1 if number < 0 else dynamo_ops.constant(objects.new_site, value, False)
    dynamo_ops.note_reads(value, _read_later, site)
    return ("object", number, place, tuple(own), site, dynamo_ops.constant(_class_name, type(value)), tuple(settings))


def _read_later(site: int) -> set[str]:
    return objects.SITES[site].read_later


class Assembly(contextlib.ExitStack):
    """Rebuilds one call's arguments. Until it is closed, real objects hold the tensors that the call was given."""

    def __init__(self, handles: list[torch.Tensor], state: list[torch.Tensor], *, fake: bool) -> None:
        super().__init__()
        self._handles, self._state, self._fake = handles, state, fake
        self._token_place = 0 if state and handles else -1
        self._travelled: dict[int, tuple[int, torch.Tensor | None]] = {}
        # True if an object had no copy, so that running the body would change the real one.
        self.shares_objects = False
        # The numbers of real objects that are not what they were when the graph was traced.
        self.renumbered: list[str] = []

    def value(self, description: str, tensors: Any = (), integers: Any = (), reals: Any = ()) -> Any:
        self._lists = {"tensor": iter(tensors), "integer": iter(integers), "real": iter(reals)}
        return self._build(_parsed(description))

    def _build(self, node: Any) -> Any:
        if not isinstance(node, tuple):
            return next(self._lists[node]) if isinstance(node, str) else node
        match node:
            case ("text", text):
                return text
            case ("member", name):
                return _members[name]
            case ("dtype", name):
                return getattr(torch, name.removeprefix("torch."))
            case ("device", name):
                return torch.device(name)
            case ("record", name, *fields):
                return _record(_classes[name], {field: self._build(part) for field, part in fields})
            case ("list" | "tuple" as kind, *items):
                return (list if kind == "list" else tuple)(map(self._build, items))
        kind, number, place, detail = node[:4]
        return self._object(kind, number, place, detail, node[4] if kind == "object" else -1)

    def _object(self, kind: str, number: int, place: int, detail: Any, at_site: int) -> Any:
        site = objects.SITES[at_site] if 0 <= at_site < len(objects.SITES) else objects.Site({})
        handle = self._handles[place] if place >= 0 else None
        own = () if kind == "generator" else detail
        tensors = {name: next(self._lists["tensor"]) if at < 0 else self._state[at] for name, at in own}
        if self._token_place in dict(own).values():
            self._token_place = -1
        if not self._fake:
            real = objects.numbered(number) if handle is None else objects.held_by(handle)
            if read_later := site.read_later - tensors.keys():
                self.enter_context(checks.unchanged(real, read_later))
            now = objects.numbers_of(real)
            self.renumbered += [f"{type(real).__name__}.{k}" for k, n in site.numbers.items() if now.get(k) != n]
            found = self.enter_context(objects.holding(real, tensors))
        elif kind == "generator":
            found = torch.Generator(detail)
        else:
            found = objects.stand_in(objects.numbered(number), tensors)
            self.shares_objects |= found is objects.numbered(number)
            if site.numbers and found is not objects.numbered(number):
                vars(found).update(site.numbers)
        self._travelled[id(found)] = number, handle
        return found

    @contextlib.contextmanager
    def recalled(self) -> Iterator[None]:
        """Inside, an op that is given one of this call's objects gets it by the same handle."""
        before = _known.objects, _known.token
        _known.objects, _known.token = self._travelled, self._state[0] if self._token_place == 0 else None
        try:
            yield
        finally:
            _known.objects, _known.token = before


@functools.lru_cache(maxsize=4096)
def _parsed(description: str) -> Any:
    return ast.literal_eval(description)


def refers_to_objects(description: str) -> bool:
    def search(node: Any) -> bool:
        if not isinstance(node, tuple) or not node:
            return False
        return (len(node) >= 4 and node[0] in ("generator", "object")) or any(map(search, node))

    return search(_parsed(description))


def _record(kind: Any, fields: dict[str, Any]) -> Any:
    """`__post_init__` has had its say already."""
    if issubclass(kind, tuple):
        return kind(**fields)
    record = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def children(value: Any) -> list[Any] | None:
    """The items of a container or the fields of a record, and None for any other value."""
    if isinstance(value, tuple | list):
        return list(value)
    names = _cached_field_names(type(value))
    return None if names is None else [getattr(value, name) for name in names]


_cached_field_names: Any = functools.cache(field_names)


def objects_in(value: Any) -> list[Any]:
    """The generators and stateful objects."""
    if (inside := children(value)) is not None:
        return [found for child in inside for found in objects_in(child)]
    plain = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, torch.dtype, torch.device)
    return [] if isinstance(value, plain) or _is_builtin(type(value)) or is_enum(type(value)) else [value]


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    found = []
    for child in children(value) or ():
        if isinstance(child, torch.Tensor):
            found.append(child)
        elif type(child) not in INERT:
            found += tensors_in(child)
    return found
