"""Checks that what a trace has read still holds: by identity at each call, and by its text once an object is new."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import sys
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ingot._compiler.capture.holders import is_own, same
from ingot._compiler.capture.reach import ABSENT
from ingot._guards import places, texts
from ingot._guards.kinds import has_identity, is_own_function
from ingot._guards.reads import OUTLINES, ROOT, Read
from ingot._torch.tensors import version_of
from ingot.errors import ExportError

PYTHON = "{}.{}".format(*sys.version_info)
# Nothing can change these while their parent stays, or the step has a check of its own.
_FIXED = ("submodule", "object", "cell", "import", "module")
_FIXED_PARTS = ("__func__", "__self__", "__bases__", "fget", "fset", "func", "args", "keywords")


def _has_no_text(value: Any) -> bool:
    """Whether another object with the same text and the same parts may still act differently."""
    kind: type = type(value)
    if kind is types.FunctionType:
        return not is_own_function(value)
    known = (
        *texts.CONTAINERS,
        set,
        torch.nn.Module,
        types.SimpleNamespace,
        types.CellType,
        functools.partial,
        weakref.ref,
    )
    opaque = has_identity(value) and not (is_own(kind) or issubclass(kind, known) or texts.is_value(value))
    return opaque and kind.__module__ not in ("argparse", "numpy")


class _Checks:
    """Columns of arguments for `map`, so that no Python code runs for each value."""

    def __init__(self) -> None:
        self._columns: dict[Any, tuple[list[Any], list[Any], list[Any]]] = collections.defaultdict(lambda: ([], [], []))
        self._empty: list[Any] = []
        self._filled: list[Any] = []
        self._lengths: list[int] = []
        self._views: list[Any] = []
        self._items: list[Any] = []

    def add(self, getter: Callable[..., Any], parent: Any, key: Any, value: Any) -> None:
        for column, item in zip(self._columns[getter], (parent, key, value)):
            column.append(item)

    def add_container(self, container: Any) -> None:
        """Its length, its keys and its plain items. Each other item is a read of its own."""
        if isinstance(container, tuple):
            return
        if not container:
            self._empty.append(container)
            return
        self._filled.append(container)
        self._lengths.append(len(container))
        is_dict = isinstance(container, dict)
        pairs = dict.items(container) if is_dict else enumerate(container)
        plain = [(key, item) for key, item in pairs if texts.is_plain(item)]
        views: list[Any] = (
            [container if isinstance(container, collections.OrderedDict) else dict.keys(container)] if is_dict else []
        )
        if len(plain) == len(container):
            views.append(dict.values(container) if is_dict else container)
        else:
            for key, item in plain:
                self.add(dict.get if is_dict else places.GETTERS["item"], container, key, item)
        self._views += views
        self._items += itertools.chain.from_iterable(views)

    def hold(self) -> bool:
        if any(self._empty) or list(map(len, self._filled)) != self._lengths:
            return False
        if not all(map(operator.is_, itertools.chain.from_iterable(self._views), self._items)):
            return False
        for getter, (parents, keys, held) in self._columns.items():
            arguments: tuple[Any, ...] = (parents,) if getter is type else (parents, keys)
            arguments += (itertools.repeat(ABSENT),) if getter in (dict.get, getattr) else ()
            if not all(map(operator.is_, map(getter, *arguments), held)):
                # An equal number in a new object is no change.
                if not all(map(same, now := list(map(getter, *arguments)), held)):
                    return False
                held[:] = now
        return True


class Guard:
    """`values` has the present value of each read, from when no difference was last found.

    Given the values of the trace, it also asks for the same object wherever a text cannot stand for one.
    """

    def __init__(
        self, reads: Sequence[Read], modules: dict[str, Any], values: list[Any] | None = None, pinned: Any = ()
    ) -> None:
        self.reads, self._modules = reads, modules
        self._pinned = {i: v for i, v in enumerate(values or ()) if id(v) in pinned or _has_no_text(v)}
        self.values: list[Any] = []
        self._checks: _Checks | None = None
        # What backward must find unchanged, if anything.
        self.late: _Checks | None = None
        self.by_source = False
        if values is not None:
            self._bind(values)

    def is_unchanged(self) -> bool:
        """The quick test. If it fails, `difference` decides."""
        return self._checks is not None and self._checks.hold()

    def difference(self) -> str | None:
        """Follows each way again. If all is as it was read, the quick test looks at the objects that it has found."""
        values: list[Any] = []
        first: dict[int, int] = {}
        items = functools.cache(lambda parent: texts.items_of(values[parent]))
        for index, (parent, kind, key, expected, _) in enumerate(self.reads):
            owner = self._modules if parent == ROOT else values[parent]
            if kind in OUTLINES:
                value, text = ABSENT, OUTLINES[kind](owner)
            else:
                value = items(parent)[key] if kind == "position" else places.get(owner, kind, key)
                alias = first.setdefault(id(value), index) if has_identity(value) else index
                text = texts.describe(value) if alias == index else f"the same as {alias}"
                text = texts.source_of(value) if self.by_source and type(value) is types.CodeType else text
            if text != expected:
                return f"{self.path(index)}: expected {self._worded(expected)}, got {self._worded(text)}"
            if self._pinned.get(index, value) is not value:
                return f"{self.path(index)}: expected the same object, got {text}"
            values.append(value)
        self._bind(values)
        return None

    def _worded(self, text: str) -> str:
        alias = text.removeprefix("the same as ")
        return f"the same object as {self.path(int(alias))}" if alias != text and alias.isdigit() else text

    def _bind(self, values: list[Any]) -> None:
        every, late = _Checks(), _Checks()
        for read, value in zip(self.reads, values):
            owner = self._modules if read.parent == ROOT else values[read.parent]
            local = issubclass(type(owner), threading.local)
            for checks in (every, late) if read.late and not local else (every,):
                _check(checks, owner, read, value, local)
        self.values, self._checks = values, every
        self.late = late if any(read.late for read in self.reads) else None

    def fetcher(self, index: int) -> Callable[[], Any]:
        """Gives what the place holds at the time, for as long as `values` is the same list."""
        parent, kind, key = self.place(index)
        return functools.partial(places.get, parent, kind, key)

    def place(self, index: int) -> tuple[Any, str, Any]:
        parent, kind, key, *_ = self.reads[index]
        owner = self._modules if parent == ROOT else self.values[parent]
        return _place(owner, kind, key)

    def path(self, index: int) -> str:
        return path_of(self.reads, index)

    def to_json(self) -> dict[str, Any]:
        if stray := next((read for read in self.reads if read.kind == "object"), None):
            raise ExportError(
                f"the step cannot be saved: it runs {getattr(stray.key, '__qualname__', stray.text)}, which neither "
                "the model nor a module leads to, so an edit would go unseen; keep it in an attribute of the model"
            )
        codes = {i: texts.source_of(v) for i, v in enumerate(self.values) if type(v) is types.CodeType}
        return {"python": PYTHON, "reads": list(map(list, self.reads)), "sources": list(map(list, codes.items()))}

    @staticmethod
    def from_json(data: dict[str, Any], modules: dict[str, Any]) -> Guard:
        reads = [Read(*read) for read in data["reads"]]
        if any(read.kind == "object" or not ROOT <= read.parent < index for index, read in enumerate(reads)):
            raise ValueError("a read has no parent")
        guard = Guard(reads, modules)
        guard.by_source = data["python"] != PYTHON
        for index, text in data["sources"] if guard.by_source else ():
            reads[index] = reads[index]._replace(text=text)
        return guard


class Constants:
    """Guards the real tensors that a graph holds as constants, such as those from an `lru_cache`."""

    late = None

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self._held = [
            (line, tensor, version_of(tensor)) for line, tensor in tensors.items() if not tensor.is_inference()
        ]

    def is_unchanged(self) -> bool:
        return self.difference() is None

    def difference(self) -> str | None:
        return next(
            (f"value of the tensor at {line}" for line, t, version in self._held if version_of(t) != version), None
        )


def _place(owner: Any, kind: str, key: Any) -> tuple[Any, str, Any]:
    """A position among a dict's values becomes an item."""
    if kind == "position" and key >= len(owner):
        return owner, "item", texts.items_of(owner)[key - len(owner)]
    return owner, kind, key


def _check(checks: _Checks, owner: Any, read: Read, value: Any, local: bool) -> None:
    _, kind, key = _place(owner, read.kind, read.key)
    if kind in ("outline", "count"):
        checks.add_container(owner)
    elif kind == "packed":
        checks.add(texts.packed, owner, None, texts.packed(owner))
    elif kind in (*_FIXED, "position") or (kind == "part" and key in _FIXED_PARTS) or read.text == texts.TENSOR:
        return
    elif kind == "part":
        checks.add(type if key == "__class__" else getattr, owner, key, value)
    elif local:
        checks.add(_local_attribute, owner, key, value)
    elif (table := places.table_of(owner, kind)) is not None:
        checks.add(dict.get, table, key, value)
    elif not isinstance(owner, tuple):
        checks.add(places.GETTERS[kind], owner, key, value)


def _local_attribute(owner: Any, name: str) -> Any:
    return places.get(owner, "attribute", name)


def path_of(reads: Sequence[Read], index: int) -> str:
    """In words, such as "blocks.0.config.scale" or "SHIFT"."""
    parent, kind, key, text, _ = reads[index]
    if parent == ROOT:
        return {"environ": f"os.environ[{key!r}]", "op": f"op {key}", "object": text}.get(kind, str(key))
    if kind in ("global", "cell", "import"):
        return str(key)
    before = path_of(reads, parent)
    if key == "__class__":
        return (
            text.removeprefix("the class ")
            if text.startswith("the class ")
            else f"the class of {before or 'the model'}"
        )
    if kind in ("item", "position"):
        return (
            before
            if reads[parent].key == "__bases__"
            else f"{before}[{key!r}]"
            if kind == "item"
            else f"an item of {before}"
        )
    if kind == "part" and key not in ("__defaults__", "__kwdefaults__", "args", "keywords"):
        return before
    return before if key is None else f"{before}.{key}".lstrip(".")
