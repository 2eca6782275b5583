"""Guards against host code that learns which config a launch took, where that is only decided at run time."""

from __future__ import annotations

import dis
import math
from collections.abc import Callable
from typing import Any

import torch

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


def nearest(winners: dict[tuple[Any, ...], Any], key: tuple[Any, ...], configs: list[Any]) -> Any:
    """The config that won under the key most like this one, if any has."""
    measured = [(seen, config) for seen, config in winners.items() if config in configs]
    alike = [(seen, config) for seen, config in measured if _comparable(seen, key)] or measured[:1]
    if not alike:
        return None
    best = alike[0]
    for other in alike[1:]:
        if other[1] is not best[1] and _distance(other[0], key) < _distance(best[0], key):
            best = other
    return best[1]


def _is_size(value: Any) -> bool:
    return isinstance(value, int | torch.SymInt) and not isinstance(value, bool)


def _comparable(seen: tuple[Any, ...], key: tuple[Any, ...]) -> bool:
    pairs = zip(seen, key, strict=False)
    return len(seen) == len(key) and all(
        (_is_size(a) and _is_size(b)) or isinstance(a, torch.Tensor) or a == b for a, b in pairs
    )


def _distance(seen: tuple[Any, ...], key: tuple[Any, ...]) -> Any:
    """How many times larger or smaller the sizes are, multiplied over the key."""
    pairs = [(max(a, 1), torch.sym_max(b, 1)) for a, b in zip(seen, key, strict=True) if _is_size(a)]
    return math.prod(torch.sym_max(a, b) / torch.sym_min(a, b) for a, b in pairs)
