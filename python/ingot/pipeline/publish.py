"""Puts a finished package in its place, so that a process killed at any moment leaves the old model or the new one."""

from __future__ import annotations

import concurrent.futures
import contextlib
import glob
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ingot import _core
from ingot.errors import PackageError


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
