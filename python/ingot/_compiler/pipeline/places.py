"""The places that Ingot writes to: which files it may replace, and how it keeps two writers apart."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from ingot import _core
from ingot.errors import ExportError, PackageError

Kind = Literal["package", "saved step", "weights file", "tuning file"]

_MAX_TUNING_BYTES = 100_000_000


def _is_tuning_file(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, AttributeError, RecursionError):
        return path.stat().st_size < _MAX_TUNING_BYTES and json.loads(path.read_bytes()).get("format") == "ingot-tuning"
    return False


def _kinds(path: Path, found: str) -> tuple[str, ...]:
    """The runtime knows neither saved steps nor tuning files. A damaged package may have been a saved step."""
    if found == "package":
        try:
            return ("saved step",) if "training" in json.loads(_core.manifest(path)) else ("package",)
        except PackageError:
            return "package", "saved step"
    return ("tuning file",) if found == "foreign" and _is_tuning_file(path) else (found,)


def check(path: Path, kind: Kind) -> None:
    """Refuses a place that cannot be written, or that holds anything but an empty file or Ingot's own of that kind."""
    if not path.parent.is_dir() or path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ExportError(f"cannot write {path}: it must be a file in an existing, writable folder")
    try:
        found = _kinds(path, _core.kind_of(path))
    except PackageError as error:
        raise ExportError(f"cannot tell whether {path} may be replaced: {error}") from None
    if "empty" not in found and kind not in found:
        what = "a file that Ingot did not write" if "foreign" in found else f"Ingot's {found[0]}"
        raise ExportError(f"will not write a {kind} over {path}, which is {what}: choose another path, or delete it")


def entry(path: Path) -> Path:
    """One spelling for each name that a rename can replace. A link at the end is not followed, as in a rename."""
    return path.parent.resolve() / path.name


@contextlib.contextmanager
def _held(path: Path) -> Iterator[None]:
    while True:
        with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "r+b") as file:
            # Another user may be the next to need it. Some file systems have no modes, and some have no locks.
            with contextlib.suppress(OSError):
                os.fchmod(file.fileno(), 0o666)
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            try:
                current = os.path.samestat(os.fstat(file.fileno()), path.stat())
            except FileNotFoundError:
                current = False
            # Otherwise the last holder has removed this file, and a later writer may hold its successor.
            if current:
                try:
                    yield
                finally:
                    with contextlib.suppress(OSError):
                        path.unlink()
                    # Closing would not release it while a forked child has the descriptor.
                    with contextlib.suppress(OSError):
                        fcntl.flock(file, fcntl.LOCK_UN)
                return


@contextlib.contextmanager
def locked(*paths: Path) -> Iterator[None]:
    """Waits for every other thread and process that is replacing one of these files. It is not reentrant."""
    locks = {entry(path).with_name(f".ingot-{zlib.crc32(os.fsencode(path.name)):08x}.lock") for path in paths}
    with contextlib.ExitStack() as stack:
        for lock in sorted(locks):
            stack.enter_context(_held(lock))
        yield


@contextlib.contextmanager
def beside(path: Path) -> Iterator[Path]:
    """A path of the same name in a hidden folder, from which a rename reaches `path`."""
    # NFS keeps a file that a failed validation still has mapped.
    with tempfile.TemporaryDirectory(".tmp", ".ingot", path.parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder, path.name)


def keep_mode(new: Path, old: Path) -> None:
    """A private file stays private."""
    with contextlib.suppress(OSError):
        shutil.copymode(old, new)


def move(source: Path, destination: Path) -> None:
    os.replace(source, destination)
    # Flushing keeps the renames in order through a power cut. Some file systems cannot flush a folder.
    with contextlib.suppress(OSError):
        folder = os.open(destination.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def replacing(path: Path, kind: Kind) -> Iterator[Path]:
    """Gives a path to write, which takes the place of `path` if the body ends without an error.

    Other writers wait meanwhile, so the body may read the old file and add to it.
    """
    check(path, kind)
    with locked(path), beside(path) as new:
        yield new
        with open(new, "rb") as file:
            os.fsync(file.fileno())
        check(path, kind)
        keep_mode(new, path)
        move(new, path)
