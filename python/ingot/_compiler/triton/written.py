"""Makes a kernel of source text that Ingot wrote, in a way that another process can repeat."""

from __future__ import annotations

import functools
import hashlib
import importlib
import linecache
from typing import Any

import triton


def is_generated(kernel: Any) -> bool:
    """Whether Ingot wrote all of it, and it wraps no other."""
    return hasattr(kernel, "recipe") and kernel.recipe[3] is None


@functools.lru_cache(maxsize=4096)
def kernel_from(source: str, name: str, home: str, inner: Any = None) -> Any:
    """The source may use the names of the module `home`, and call `inner` as `kernel`."""
    # Triton reads a kernel's source back through `inspect`.
    filename = f"<{name} {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = (0, None, source.splitlines(keepends=True), filename)
    scope = vars(importlib.import_module(home)) | {"tl": triton.language, "kernel": inner}
    exec(compile(source, filename, "exec"), scope)
    jit = type(inner) if inner is not None and inner.is_gluon() else triton.jit
    kernel = scope[name] if isinstance(scope[name], triton.JITFunction) else jit(scope[name])
    kernel.recipe = source, name, home, inner
    return kernel
