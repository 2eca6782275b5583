"""Keeps what tuning measured: in Triton's disk cache, and in a file that another machine can use."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import pathlib
from typing import Any

from triton.runtime.cache import get_cache_manager

from ingot._compiler.pipeline import places
from ingot._compiler.triton.targets import Target
from ingot.errors import ExportError

_HEADER = {"format": "ingot-tuning", "version": 1}
_CARD = {"product": str, "sm_count": int, "shared_memory": int}
_CACHED = "ingot-times.json"


def _digest(facts: Any) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()


@dataclasses.dataclass
class Records:
    """One target's results, each under the facts that it depends on. `device` is where more can be measured."""

    target: Target
    device: str | None
    known: dict[str, Any] = dataclasses.field(default_factory=dict)
    missed: set[str] = dataclasses.field(default_factory=set)

    def _key(self, facts: Any) -> str:
        return _digest((self.target.name, self.target.sm_count, facts))[:24]

    def _cache(self, key: str) -> Any:
        return get_cache_manager(_digest((key, self.target.product)))

    def get(self, facts: Any) -> Any:
        key = self._key(facts)
        if key not in self.known and self.device and (path := self._cache(key).get_file(_CACHED)):
            self.known[key] = json.loads(pathlib.Path(path).read_text())
        if key not in self.known and not self.device:
            self.missed.add(key)
        return self.known.get(key)

    def rename(self, old: Any, new: Any) -> None:
        """Takes over a result that the tuning file has under facts of an earlier form."""
        if (key := self._key(old)) in self.known:
            self.known.setdefault(self._key(new), self.known.pop(key))

    def put(self, facts: Any, result: Any) -> Any:
        key = self._key(facts)
        self._cache(key).put(json.dumps(result, allow_nan=False), _CACHED, binary=False)
        self.known[key] = result
        return result


def _is_section(section: Any) -> bool:
    fields = _CARD | {"results": dict, "checksum": str}
    if not isinstance(section, dict) or not all(isinstance(section.get(name), kind) for name, kind in fields.items()):
        return False
    return section["checksum"] == _checksum(section)


def _checksum(section: dict[str, Any]) -> str:
    return _digest(json.dumps([section[name] for name in (*_CARD, "results")], sort_keys=True))[:16]


class TuningFile:
    """With no path it is empty, and saving does nothing."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self._path = None if path is None else pathlib.Path(path)
        if self._path and not self._path.parent.is_dir():
            raise ExportError(f"cannot use the tuning file {path}: its folder does not exist")
        self._sections: dict[str, Any] = self._read(self._path) if self._path else {}
        self._opened: list[Records] = []

    @staticmethod
    def _read(path: pathlib.Path) -> dict[str, Any]:
        if not path.exists() or (path.is_file() and path.stat().st_size == 0):
            return {}
        try:
            whole = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise ExportError(f"cannot read the tuning file {path}: {error}") from None
        if not isinstance(whole, dict) or whole.get("format") != _HEADER["format"]:
            raise ExportError(f"{path} is not a tuning file: expected JSON that ingot.export wrote")
        if whole.get("version") != _HEADER["version"]:
            raise ExportError(f"the tuning file {path} is of version {whole.get('version')}: expected version 1")
        if not isinstance(whole.get("targets"), dict) or not all(map(_is_section, whole["targets"].values())):
            raise ExportError(f"the tuning file {path} is damaged or was edited; delete it to tune again")
        return whole["targets"]

    def has(self, target: Target) -> bool:
        return target.name in self._sections

    def card(self, target: Target) -> Target:
        """The card on which this target was tuned, since its size shapes the kernels that were measured."""
        section = self._sections.get(target.name)
        return dataclasses.replace(target, **{name: section[name] for name in _CARD}) if section else target

    def records(self, target: Target, device: str | None) -> Records:
        self._opened.append(Records(target, device, dict(self._sections.get(target.name, {}).get("results", {}))))
        return self._opened[-1]

    def save(self) -> None:
        measured = [records for records in self._opened if records.device]
        if self._path is None or not measured:
            return
        if all(r.known == self._sections.get(r.target.name, {}).get("results") for r in measured):
            return
        with places.replacing(self._path, "tuning file") as written:
            # Another export may have added to it since it was read.
            self._sections = self._read(self._path)
            for records in measured:
                card, old = (
                    {name: getattr(records.target, name) for name in _CARD},
                    self._sections.get(records.target.name),
                )
                section = card | {"results": (old["results"] if old else {}) | records.known}
                self._sections[records.target.name] = section | {"checksum": _checksum(section)}
            written.write_text(json.dumps(_HEADER | {"targets": self._sections}, indent=1, sort_keys=True) + "\n")
