"""The settings of PyTorch's compilers, which are the whole process's."""

from __future__ import annotations

import contextlib
import copy
import importlib
import types
from collections.abc import Iterator
from typing import Any

from ingot._torch.patching import in_this_thread


@contextlib.contextmanager
def configured(changes: dict[str, Any], compiler: str = "inductor") -> Iterator[None]:
    """Like its `config.patch`, on a copy of the settings that only this thread reads and writes."""
    config: Any = importlib.import_module(f"torch._{compiler}.config")
    entries = {name: copy.copy(entry) for name, entry in config._config.items()}

    def attribute(module: types.ModuleType, name: str) -> Any:
        return entries if name == "_config" else types.ModuleType.__getattribute__(module, name)

    with in_this_thread(type(config), __getattribute__=attribute), config.patch(changes):
        yield
