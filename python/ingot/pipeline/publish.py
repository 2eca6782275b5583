"""Puts a finished package in its place, so that a process killed at any moment leaves the old model or the new one."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ingot import _core
from ingot.capture.weights import Weight
from ingot.errors import ExportError, PackageError
from ingot.lower.emit import Contents
from ingot.pipeline import write


@contextlib.contextmanager
def flushing(new: str, destination: Path) -> Iterator[None]:
    """The disk takes the new file while the body runs, and has all of it afterwards."""
    with open(new, "rb") as file, concurrent.futures.ThreadPoolExecutor(1) as thread:
        flushed = thread.submit(os.fsync, file.fileno())
        yield
        if error := flushed.exception():
            raise PackageError(f"cannot write {destination}: {error}") from error


def _move(source: Path, destination: Path) -> None:
    os.replace(source, destination)
    # Flushing keeps the renames in order through a power cut. Some file systems cannot flush a folder.
    with contextlib.suppress(OSError):
        folder = os.open(destination.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _keep_mode(new: Path, old: Path) -> None:
    """A private file stays private."""
    with contextlib.suppress(OSError):
        shutil.copymode(old, new)


def package(new: Path, destination: Path) -> None:
    _keep_mode(new, destination)
    _move(new, destination)


def with_weights(new: Path, destination: Path, new_weights: Path, weights: Path) -> None:
    """No rename replaces two files. So each package's weights wait under a name that only it looks for, and the
    weights' own name is empty while the packages change places: it never stands for the other package's."""
    _keep_mode(new_weights, weights)
    incoming = _core.waiting_weights(new, weights)
    try:
        outgoing = _core.waiting_weights(destination, weights)
    except PackageError:
        outgoing = incoming
    if outgoing == incoming:
        # The old package is absent or unreadable, or is the same as the new one.
        _move(new_weights, weights)
        package(new, destination)
    else:
        _move(new_weights, incoming)
        if os.path.lexists(weights):
            _move(weights, outgoing)
        try:
            package(new, destination)
        except OSError:
            if os.path.lexists(outgoing):
                _move(outgoing, weights)
            incoming.unlink()
            raise
        _move(incoming, weights)
    for left in weights.parent.glob(f"{glob.escape(weights.name)}.{'[0-9a-f]' * 8}.waiting"):
        left.unlink(missing_ok=True)


@dataclasses.dataclass(frozen=True)
class Draft:
    """A written package, and its separate weights if it has any, that have not taken their places yet."""

    package: str
    weights: str | None


class Files:
    """Where one export writes. Making it refuses places that cannot be written."""

    def __init__(self, package: Path, weights: Path | None, tuning_file: str | os.PathLike[str] | None) -> None:
        for file in (package, weights or package):
            if not file.parent.is_dir() or file.is_dir() or not os.access(file.parent, os.W_OK):
                raise ExportError(f"cannot write {file}: it must be a file in an existing, writable folder")
        if weights and weights.resolve() == package.resolve():
            raise ExportError(f"the weights and the package cannot both be written to {package}")
        self._package, self._weights = package, weights

    @contextlib.contextmanager
    def drafted(self, plans: list[dict[str, Any]], contents: Contents, every: list[Weight]) -> Iterator[Draft]:
        """The files take their places only if the body, which validates them, ends without an error."""
        with contextlib.ExitStack() as stack:

            def beside(file: Path) -> Path:
                return Path(stack.enter_context(tempfile.TemporaryDirectory(".tmp", ".ingot", file.parent)), file.name)

            new, weights = beside(self._package), self._weights
            separate = None
            if weights:
                # A file of that name beside the package would be some other model's, if these are in another folder.
                separate = str(beside(weights)), weights.name if weights.parent.samefile(self._package.parent) else None
            write.package(str(new), plans, contents, every, separate)
            with flushing(str(new), self._package):
                yield Draft(str(new), separate[0] if separate else None)
            if separate and weights:
                with_weights(new, self._package, Path(separate[0]), weights)
            else:
                package(new, self._package)
