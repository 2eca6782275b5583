"""Finds the C++ examples that the build made."""

from pathlib import Path

import pytest


def example_program(name):
    path = Path(__file__).resolve().parents[2] / "build" / name
    if not path.exists():
        pytest.fail(f"{path} is missing: build it with `make install`, or `make dev TARGETS={name}`")
    return path
