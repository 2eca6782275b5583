"""What other packages need of a weights file that an export is about to replace."""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ingot import _core
from ingot._compiler.pipeline import places
from ingot.errors import PackageError

# A weight's name, and its checksum.
Marks = dict[str, str]

_MARK = "__ingot__/"
_SHARED = "ingot_shared"
_FOLDERS = "ingot_folders"


def _marks(metadata: dict[str, str]) -> Marks:
    return {key.removeprefix(_MARK): mark for key, mark in metadata.items() if key.startswith(_MARK)}


@dataclasses.dataclass(frozen=True)
class _User:
    """A package with separate weights, and the name under which only it looks for them."""

    path: Path
    marks: Marks
    waiting: Path

    @staticmethod
    def at(path: Path, weights: Path) -> _User | None:
        with contextlib.suppress(OSError, PackageError):
            if path.is_file() and _core.kind_of(path) == "package":
                manifest = json.loads(_core.manifest(path))
                marks = {w["name"]: w.get("mark", "") for w in manifest["weights"] if w.get("external")}
                named = manifest.get("weights_file")
                own = path.with_name(named) if named else weights
                if marks and own.resolve() == weights.resolve():
                    return _User(path, marks, _core.waiting_weights(path, weights))
        return None

    def finds_all_in(self, marks: Marks) -> bool:
        return self.marks.items() <= marks.items()


def folders_record(weights: Path, folders: set[Path]) -> dict[str, str]:
    """The metadata by which a later export finds packages that are not beside their weights."""
    here = weights.parent.resolve()
    others = sorted(os.path.relpath(folder.resolve(), here) for folder in folders if folder.resolve() != here)
    return {_FOLDERS: json.dumps(others)} if others else {}


class Sharing:
    """The packages that use `weights`, as `package` is about to take its place. Use it while both are locked."""

    def __init__(self, package: Path, weights: Path) -> None:
        self._package, self._weights = package, weights
        self._previous = _User.at(package, weights)
        # After a killed export the file's own name may be empty.
        self._old = self._previous.waiting if self._previous and not weights.exists() else weights
        self._metadata = _readable_metadata(self._old)
        self._others = list(self._find_others()) if self._metadata or self._waiting() else []

    def _waiting(self) -> set[Path]:
        return set(self._weights.parent.glob(f"{glob.escape(self._weights.name)}.{'[0-9a-f]' * 8}.waiting"))

    def _find_others(self) -> Iterator[_User]:
        listed = json.loads(self._metadata.get(_FOLDERS, "[]"))
        replaced = places.entry(self._package)
        listed_folders = (self._weights.parent / name for name in (".", *listed))
        for folder in {replaced.parent, *(each.resolve() for each in listed_folders)}:
            with contextlib.suppress(OSError):
                for path in folder.iterdir():
                    if replaced not in (path, Path(os.path.realpath(path))) and (user := _User.at(path, self._weights)):
                        yield user

    def carry_over(self, new_weights: Path) -> None:
        """Adds to the new file each tensor that it lacks and another package needs."""
        old, written = _marks(self._metadata), _core.metadata(new_weights)
        new = _marks(written)
        # A package that loses some of its values keeps all of them aside. The rest must not mix with the new ones.
        needed = {name for user in self._others if user.finds_all_in(old | new) for name in user.marks}
        # Whatever no known package accounts for may be that of one which cannot be found from here.
        known = {item for user in (*self._others, self._previous) if user for item in user.marks.items()}
        needed |= {name for name, _ in old.items() - known}
        folders = {self._package.parent, *(user.path.parent for user in self._others)}
        metadata = folders_record(self._weights, folders)
        if needed and (needed != new.keys() or _SHARED in self._metadata):
            metadata[_SHARED] = "true"
        if not metadata.items() <= written.items():
            _core.merge_weights(new_weights, self._old, sorted(needed - new.keys()), metadata)

    def set_aside(self) -> None:
        """Gives each other package the old file under its waiting name."""
        for user in self._others:
            if user.finds_all_in(_marks(self._metadata)) and not user.waiting.exists():
                with places.beside(user.waiting) as copy:
                    try:
                        os.link(self._old.resolve(), copy)
                    except OSError:
                        shutil.copy(self._old, copy)
                    places.move(copy, user.waiting)

    def tidy(self) -> None:
        """Once the new file is in place, waiting weights stay only for packages whose values it no longer has."""
        marks = _marks(_core.metadata(self._weights))
        kept = {user.waiting for user in self._others if not user.finds_all_in(marks)}
        for left in self._waiting() - kept:
            left.unlink(missing_ok=True)


def _readable_metadata(weights: Path) -> dict[str, str]:
    """An absent, empty or truncated file has nothing that a package could load."""
    try:
        return _core.metadata(weights)
    except PackageError:
        return {}
