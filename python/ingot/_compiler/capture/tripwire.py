"""Stands in for a value that a call has left behind, to learn whether a later call looks at it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
# Every operator of a number, a list or a context, but for those that counting and Python's own machinery need.
_LOOKS = {name for kind in (int, list, memoryview) for name in vars(kind) if name.startswith("__")} | {
    "__call__",
    "__str__",
}
_LOOKS -= {
    "__add__",
    "__radd__",
    "__iadd__",
    "__sub__",
    "__rsub__",
    "__new__",
    "__init__",
    "__getattribute__",
    "__doc__",
}
_LOOKS -= {"__class_getitem__", "__buffer__", "__release_buffer__"}


class Tripwire:
    """It may be counted up or down and appended to, which tells the model nothing. All else calls `tripped`."""

    __slots__ = ("_kind", "_tripped")

    def __init__(self, kind: type, tripped: Callable[[], Any]) -> None:
        self._kind, self._tripped = kind, tripped

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def _count(self, other: Any) -> Any:
        wanted = list if self._kind is list else _NUMBERS
        return self if issubclass(self._kind, wanted) and isinstance(other, wanted) else self._tripped()

    __add__ = __radd__ = __sub__ = __rsub__ = _count

    def __getattr__(self, name: str) -> Any:
        if self._kind is list and name in ("append", "extend"):
            return lambda items: None
        if name.startswith("_") and not hasattr(self._kind, name):
            raise AttributeError(name)
        return self._tripped()


for _name in _LOOKS:
    setattr(Tripwire, _name, lambda self, *args, **kwargs: self._tripped())
