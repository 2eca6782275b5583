"""Checks a model against saved steps of versions 1 and 2, which record its settings and its code but not its reads."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from ingot.joint.call import State
from ingot.joint.older import sources
from ingot.joint.older.settings import Settings

_PLAIN = (bool, int, float, str, torch.dtype)


def _describe(state: State, settings: Settings) -> dict[str, str]:
    known: dict[Any, str] = {}

    def setting(value: Any) -> str | None:
        if inspect.isroutine(value):
            function = getattr(value, "__func__", value)
            return known.get(function) or known.setdefault(function, sources.code_of(function))
        plain = all(isinstance(item, _PLAIN) for item in (value if isinstance(value, tuple) else [value]))
        return repr(value) if plain else None

    found = {}
    for module, path in state.paths.items():
        attributes = {name: value for name, value in vars(module).items() if name[0] != "_" and name != "training"}
        texts = {name: setting(value) for name, value in (attributes | {"forward": module.forward}).items()}
        listed = ", ".join(f"{name}={text}" for name, text in sorted(texts.items()) if text is not None)
        found[f"module {path}" if path else "model"] = f"{type(module).__name__}({listed})"
    return found | {f"setting {path}": setting(value) or repr(value) for path, value in settings.values.items()}


class Guard:
    """`model` and `code` are the file's records."""

    late = None

    def __init__(self, model: dict[str, str], code: dict[str, str], state: State) -> None:
        self._model = {name: text for name, text in model.items() if is_about_modules(name)}
        self._code, self._state = code, state
        self._settings: Settings | None = None

    def is_unchanged(self) -> bool:
        return self._settings is not None and self._settings.changed() is None

    def difference(self) -> str | None:
        settings = Settings(self._state.paths)
        found = _describe(self._state, settings)
        for name in self._model | found:
            if self._model.get(name) != found.get(name):
                return f"{name}: expected {self._model.get(name, 'nothing')}, got {found.get(name, 'nothing')}"
        # A name that only one side reaches follows from an edit that both see, or from a module not yet imported.
        for name, text in sources.reachable(self._state, settings).items() if self._code else ():
            if self._code.get(name, text) != text:
                return f"{name}: expected {self._code[name]}, got {text}"
        self._settings = settings
        return None


def is_about_modules(name: str) -> bool:
    return name == "model" or name.startswith(("module ", "setting "))
