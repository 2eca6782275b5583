"""Plain objects among a call's arguments, such as a cache: checks them, and assigns what the model assigned.

A package makes no such object, and runs no code of its class. It only sets attributes of those that the caller gave.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ingot.errors import InputError, PackageError

DEVICE = "a device"


def name_of(value: Any) -> str | None:
    """The text that stands in a plan for a class, a dtype or a device. All devices are alike, as in a trace."""
    if isinstance(value, type):
        return f"{value.__module__}:{value.__qualname__}"
    kind = type(value).__module__, type(value).__name__
    return str(value) if kind == ("torch", "dtype") else DEVICE if kind == ("torch", "device") else None


class Expected:
    """The form of one argument. `fixed` has the `name_of` each attribute that is no input."""

    def __init__(self, path: str, class_name: str, fields: Sequence[str], fixed: Mapping[str, str]) -> None:
        self._path, self._class_name, self._fixed = path, class_name, fixed
        self._names = {*fields, *fixed}

    def check(self, value: Any) -> None:
        if (given := name_of(type(value))) != self._class_name:
            raise InputError(f"'{self._path}': expected a {self._class_name}, got a {given}")
        if (attributes := getattr(value, "__dict__", {})).keys() != self._names:
            raise InputError(f"'{self._path}': expected the attributes {sorted(self._names)}, got {sorted(attributes)}")
        for name, text in self._fixed.items():
            if name_of(attributes[name]) != text:
                raise InputError(
                    f"'{self._path}.{name}' was fixed at export: expected {text}, got {attributes[name]!r}"
                )


def _named(text: str, attributes: Mapping[str, Any]) -> Any:
    if text == DEVICE:
        value = next((item.device for item in attributes.values() if hasattr(item, "__dlpack__")), None)
        if value is not None:
            return value
    elif name_of(value := getattr(sys.modules.get("torch"), "__dict__", {}).get(text.removeprefix("torch."))) == text:
        return value
    raise PackageError(f"the model assigns {text} to an argument, but there is no such value here")


def assigned(values: tuple[Any, ...]) -> Any:
    """Makes an `assigning` object of a result tree."""
    result, changes = values
    for argument, plain, named in changes:
        vars(argument).update(plain | {name: _named(text, plain) for name, text in named.items()})
    return result
