"""The releases of PyTorch and Triton whose private APIs Ingot's adapters know. Loading a package needs neither."""

from __future__ import annotations

import importlib
import re

from ingot.errors import ExportError

# The oldest and the newest release of each. The `export` extra in pyproject.toml has the same ranges.
SUPPORTED = {"torch": ((2, 10), (2, 14)), "triton": ((3, 6), (3, 8))}
_TITLES = {"torch": "PyTorch", "triton": "Triton"}


class UnsupportedVersionError(ExportError, ImportError):
    """Also an `ImportError`, since it may come from `import ingot.nn`, where callers expect one."""


def complaint(library: str, version: str) -> str | None:
    """Why this version of "torch" or "triton" will not do, if it will not. A nightly counts as its release."""
    oldest, newest = SUPPORTED[library]
    release = re.match(r"(\d+)\.(\d+)", version)
    if release and oldest <= (int(release[1]), int(release[2])) <= newest:
        return None
    return f"{_TITLES[library]} {oldest[0]}.{oldest[1]} to {newest[0]}.{newest[1]}, but {version} is installed"


def require(feature: str) -> None:
    """Call this before importing anything private, which on another release would fail with no word of the cause."""
    for library in SUPPORTED:
        try:
            version = str(importlib.import_module(library).__version__)
        except ModuleNotFoundError as error:
            if error.name != library:
                raise
            hint = f"{feature} needs {library}: pip install 'torch-ingot[export]'"
            raise ModuleNotFoundError(hint, name=library) from error
        if reason := complaint(library, version):
            raise UnsupportedVersionError(
                f"{feature} needs {reason}. pip install 'torch-ingot[export]' brings versions that work; "
                "loading and running a package need neither."
            )
