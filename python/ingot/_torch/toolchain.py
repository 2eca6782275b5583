"""Adapter over NVIDIA's tools in Triton: which assembler runs, and the driver that its code needs."""

from __future__ import annotations

import contextlib
import functools
import pathlib
import re
import threading
from collections.abc import Iterator
from typing import Any

import torch
from triton import knobs
from triton.backends.nvidia import compiler
from triton.runtime.cache import triton_key

from ingot._torch.patching import in_this_thread

_get_ptxas = compiler.get_ptxas
_PYTORCHS = pathlib.Path(torch.__file__).absolute().parent / "bin" / "ptxas"
_BLACKWELL, _FIRST_FOR_BLACKWELL = 100, 12080


def assembler(arch: int) -> Any:
    """Triton's, or the one that the user names. Inductor names PyTorch's when it first runs, which must not count."""
    tool = _get_ptxas(arch)
    own = vars(type(knobs.nvidia))["ptxas"].default_path
    return knobs.NvidiaTool.from_path(own) if pathlib.Path(tool.path) == _PYTORCHS else tool


@contextlib.contextmanager
def selected() -> Iterator[None]:
    """Inside, Triton runs `assembler`. Its version is in Triton's cache key, for which Triton would ask only once."""
    with in_this_thread(compiler, get_ptxas=assembler, get_ptxas_version=lambda arch=80: assembler(arch).version):
        yield


@functools.cache
def hashing_triton() -> threading.Thread:
    """Triton's first compilation hashes all of its own files, and each thread that came meanwhile would do so too."""
    (thread := threading.Thread(target=triton_key, name="ingot-triton-key")).start()
    return thread


def _release_of(ptx: str) -> int:
    """The release of CUDA that brought this version of PTX."""
    major, minor = map(int, re.findall(r"^\.version (\d+)\.(\d+)", ptx, re.MULTILINE)[0])
    # PTX 8.5 served both CUDA 12.5 and 12.6.
    return (major + 4) * 1000 + 10 * (minor + (major == 8 and minor > 5))


def driver_needs(compiler_major: int, arch: int, ptx: str | None) -> dict[str, int]:
    """The least driver, as `cuDriverGetVersion` gives it, for a kernel's cubin and for the PTX that goes with it.

    Any driver of the compiler's major release loads a cubin for a card that it knows. PTX needs its own release.
    """
    needs = {"cuda": max(compiler_major * 1000, _FIRST_FOR_BLACKWELL if arch >= _BLACKWELL else 0)}
    return needs if ptx is None else needs | {"ptx_cuda": _release_of(ptx)}
