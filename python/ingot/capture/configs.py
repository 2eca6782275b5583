"""Guards against host code that learns which config a launch took, where that is only decided at run time."""

from __future__ import annotations

import dis
from collections.abc import Callable
from typing import Any

_STORES = {"STORE_DEREF", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_ATTR"}
_MUTATORS = {"append", "extend", "add", "update", "setdefault", "insert", "__setitem__"}


def leaves_a_trace(grid: Any) -> bool:
    """Whether a grid function may keep what it is given, as one that notes the block size for its caller does."""
    code = getattr(getattr(grid, "func", grid), "__code__", None)
    if code is None:
        return False
    stores = (i for i in dis.get_instructions(code) if i.opname in _STORES and i.argval not in code.co_cellvars)
    return any(True for _ in stores) or not _MUTATORS.isdisjoint(code.co_names)


class Watched:
    """Stands as an autotuner's `best_config`, and tells when the model looks at it."""

    def __init__(self, config: Any, seen: Callable[[], None]) -> None:
        self._config, self._seen = config, seen

    def _look(self) -> Any:
        self._seen()
        return self._config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._look(), name)

    def __eq__(self, other: object) -> bool:
        return bool(self._look() == other)

    def __hash__(self) -> int:
        return hash(self._look())

    def __str__(self) -> str:
        return str(self._look())
