"""Has a trace keep each op that has a rule whole, and not expand it by a form or by PyTorch's decomposition."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey

from ingot._compiler.lower.overloads import overloads_of
from ingot._compiler.lower.table import COMPOSITES, EXPANDED_IF, TABLE, key_of
from ingot.kernels.table import FORMS, Form, FormTable

_EXPANDING = (DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd)


def _only_if(condition: Callable[..., bool], form: Form) -> Form:
    return lambda *args, **kwargs: form(*args, **kwargs) if condition(*args, **kwargs) else NotImplemented


def forms() -> FormTable:
    """Those that the table needs beside it."""
    kept = FormTable()
    kept.by_name = {name: form for name, form in FORMS.by_name.items() if name not in TABLE}
    for op, form in FORMS.items():
        if (key := key_of(op)) is None:
            kept[op] = form
        elif key in EXPANDED_IF:
            kept[op] = _only_if(EXPANDED_IF[key], form)
    kept.update(COMPOSITES)
    return kept


def _expanded_in_python(op: Any) -> bool:
    """Eager runs a kernel for it, and PyTorch's tracing a decomposition, which need not agree."""
    if not any(key in op.py_kernels for key in _EXPANDING):
        return False
    return not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), DispatchKey.CompositeImplicitAutograd)


@contextlib.contextmanager
def without_expansions() -> Iterator[None]:
    keys = (key for key in TABLE if not isinstance(key, str))
    listed = (op for key in keys for op in (overloads_of(key) if hasattr(key, "overloads") else [key]))
    saved = {op: dict(op.py_kernels) for op in listed if _expanded_in_python(op)}
    try:
        for op in saved:
            for key in _EXPANDING:
                op.py_kernels.pop(key, None)
            op._dispatch_cache.clear()
        yield
    finally:
        for op, kernels in saved.items():
            op.py_kernels.update(kernels)
            op._dispatch_cache.clear()
