"""Triton's compiler, and what it keeps of a kernel."""

from __future__ import annotations

from typing import Any

from triton._C import libtriton
from triton._C.libtriton import get_cache_invalidating_env_vars, ir
from triton._utils import canonicalize_dtype
from triton.experimental.gluon._runtime import GluonASTSource


def namer_of(kernel: Any) -> Any:
    """What `triton.jit` was given as `repr`."""
    return kernel._repr
