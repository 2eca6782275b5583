"""Puts a finished package in its place, so that a process killed at any moment leaves the old model or the new one."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ingot import _core
from ingot._compiler.capture.weights import Weight
from ingot._compiler.pipeline import places, write
from ingot._compiler.plan.emit import Contents
from ingot._export import sharing
from ingot.errors import ExportError, PackageError


@contextlib.contextmanager
def flushing(new: str, destination: Path) -> Iterator[None]:
    """The disk takes the new file while the body runs, and has all of it afterwards."""
    with open(new, "rb") as file, concurrent.futures.ThreadPoolExecutor(1) as thread:
        flushed = thread.submit(os.fsync, file.fileno())
        yield
        if error := flushed.exception():
            raise PackageError(f"cannot write {destination}: {error}") from error


def _package(new: Path, destination: Path) -> None:
    places.keep_mode(new, destination)
    places.move(new, destination)


def _with_weights(new: Path, destination: Path, new_weights: Path, weights: Path) -> None:
    """No rename replaces two files. So each package's weights wait under a name that only it looks for, and the
    weights' own name is empty while the packages change places: it never stands for the other package's."""
    places.keep_mode(new_weights, weights)
    incoming = _core.waiting_weights(new, weights)
    try:
        outgoing = _core.waiting_weights(destination, weights)
    except PackageError:
        outgoing = incoming
    if outgoing == incoming:
        # The old package is absent or unreadable, or is the same as the new one.
        places.move(new_weights, weights)
        _package(new, destination)
        return
    places.move(new_weights, incoming)
    # If the old package's weights are waiting already, the file is another export's.
    aside = new_weights if outgoing.exists() else outgoing
    if moved := os.path.lexists(weights):
        places.move(weights, aside)
    try:
        _package(new, destination)
    except OSError:
        if moved:
            places.move(aside, weights)
        incoming.unlink()
        raise
    places.move(incoming, weights)


@dataclasses.dataclass(frozen=True)
class Draft:
    """A written package, and its separate weights if it has any, that have not taken their places yet."""

    package: str
    weights: str | None


class Files:
    """Where one export writes. Making it refuses places that cannot be written, and files that are not its own."""

    def __init__(self, package: Path, weights: Path | None, tuning_file: str | os.PathLike[str] | None) -> None:
        self._package, self._weights = package, weights
        named = {"package": package, "weights": weights, "tuning file": Path(tuning_file) if tuning_file else None}
        seen: dict[str, str] = {}
        for name, file in named.items():
            if file and (other := seen.setdefault(os.path.realpath(file), name)) != name:
                raise ExportError(f"the {name} and the {other} cannot both be written to {file}")
        self._check()

    def _check(self) -> None:
        places.check(self._package, "package")
        if self._weights:
            places.check(self._weights, "weights file")

    @contextlib.contextmanager
    def drafted(self, plans: list[dict[str, Any]], contents: Contents, every: list[Weight]) -> Iterator[Draft]:
        """The files take their places only if the body, which validates them, ends without an error."""
        with contextlib.ExitStack() as stack:
            new, weights = stack.enter_context(places.beside(self._package)), self._weights
            separate = None
            if weights:
                separate = write.Separate(
                    str(stack.enter_context(places.beside(weights))),
                    # A file of that name beside the package would be another model's, if these are in another folder.
                    weights.name if weights.parent.samefile(self._package.parent) else None,
                    sharing.folders_record(weights, {self._package.parent}),
                )
            write.package(str(new), plans, contents, every, separate)
            with flushing(str(new), self._package):
                yield Draft(str(new), separate.path if separate else None)
            stack.enter_context(places.locked(self._package, *filter(None, [weights])))
            self._check()
            if separate and weights:
                others = sharing.Sharing(self._package, weights)
                others.carry_over(Path(separate.path))
                others.set_aside()
                _with_weights(new, self._package, Path(separate.path), weights)
                others.tidy()
            else:
                _package(new, self._package)
