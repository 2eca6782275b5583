"""Finds the C++ examples that the build made, and runs programs."""

import subprocess
from pathlib import Path

import pytest


def example_program(name):
    path = Path(__file__).resolve().parents[2] / "build" / name
    if not path.exists():
        pytest.fail(f"{path} is missing: build it with `make install`, or `make dev TARGETS={name}`")
    return path


def output_of(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
