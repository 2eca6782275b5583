"""The parts of mapping calls and results that are easier in Python: classes and constants."""

import dataclasses
import sys
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from ingot._runtime.objects import assigned

Values = tuple[Any, ...]


class Record(dict[str, Any]):
    """Stands in for a class such as Hugging Face's outputs: a field is found by key, attribute or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the result has no field {name!r}, only {', '.join(self)}")
        return self[name]

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> Values:
        return tuple(self.values())


class Maker:
    """Makes one `object` of a result tree from its fields' values."""

    def __init__(self, class_name: str, form: str, fields: Sequence[str]) -> None:
        self._module, _, self._qualified_name = class_name.partition(":")
        self._form = form
        self._fields = tuple(fields)
        self._make: Callable[[Values], Any] | None = assigned if form == "assigning" else None
        self._stand_in = self._make_stand_in()

    def __call__(self, values: Values) -> Any:
        # The module may be imported after the first call.
        self._make = self._make or self._find_class()
        return (self._make or self._stand_in)(values)

    def _by_keywords(self, kind: Callable[..., Any]) -> Callable[[Values], Any]:
        fields = self._fields
        return lambda values: kind(**dict(zip(fields, values)))

    def _make_stand_in(self) -> Callable[[Values], Any]:
        if self._form == "namedtuple":
            return namedtuple("Result", self._fields, rename=True)._make  # type: ignore[attr-defined]
        return self._by_keywords(Record if self._form == "mapping" else SimpleNamespace)

    def _find_class(self) -> Callable[[Values], Any] | None:
        kind: Any = sys.modules.get(self._module)
        for name in self._qualified_name.split("."):
            # Not getattr, which makes a lazy module import things.
            kind = getattr(kind, "__dict__", {}).get(name)
        if not isinstance(kind, type):
            return None
        if self._form == "namedtuple":
            if not issubclass(kind, tuple) or getattr(kind, "__match_args__", None) != self._fields:
                return None
            # Classes written in C, such as torch.return_types.max, take one sequence.
            return self._by_keywords(kind) if hasattr(kind, "_fields") else kind
        if not dataclasses.is_dataclass(kind) or issubclass(kind, Mapping) != (self._form == "mapping"):
            return None
        known = {field.name for field in dataclasses.fields(kind) if field.init}
        return self._by_keywords(kind) if known.issuperset(self._fields) else None


def same_constant(expected: Any, given: Any) -> bool:
    """Whether an argument is the JSON value that export fixed. Unlike `==`, it tells True from 1."""
    if isinstance(expected, list):
        fits = isinstance(given, list | tuple) and len(given) == len(expected)
        return fits and all(map(same_constant, expected, given))
    if isinstance(expected, dict):
        fits = isinstance(given, Mapping) and given.keys() == expected.keys()
        return fits and all(same_constant(value, given[key]) for key, value in expected.items())
    accepted = (int, float) if isinstance(expected, float) else type(expected)
    return (
        isinstance(given, accepted)
        and isinstance(given, bool) == isinstance(expected, bool)
        and bool(given == expected)
    )
