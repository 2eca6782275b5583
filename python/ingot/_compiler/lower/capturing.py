"""Has a trace keep each op that has a rule whole, and not expand it by a form or by PyTorch's decomposition."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ingot._compiler.capture.rewrite import EXPANDING
from ingot._compiler.kernels.table import FORMS, Form, FormTable
from ingot._compiler.lower.overloads import functional, has_out, overloads_of, written
from ingot._compiler.lower.table import COMPOSITES, EXPANDED_IF, TABLE, key_of
from ingot._torch.dispatch import is_composite


def _only_if(condition: Callable[..., bool], form: Form) -> Form:
    return lambda *args, **kwargs: form(*args, **kwargs) if condition(*args, **kwargs) else NotImplemented


def _into(names: Sequence[str], form: Form) -> Form:
    """The form of the overload that takes its results by these names."""

    def run(*args: Any, **kwargs: Any) -> Any:
        outs = [kwargs.pop(name) for name in names]
        if (found := form(*args, **kwargs)) is NotImplemented:
            return found
        for out, result in zip(outs, found if len(outs) > 1 else [found], strict=True):
            (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
        return tuple(outs) if len(outs) > 1 else outs[0]

    return run


def forms() -> FormTable:
    """Those that the table needs beside it."""
    kept = FormTable()
    kept.by_name = {name: form for name, form in FORMS.by_name.items() if name not in TABLE}
    for op, form in FORMS.items():
        if (key := key_of(op)) is None:
            kept[op] = form
        elif key in EXPANDED_IF:
            kept[op] = _only_if(EXPANDED_IF[key], form)
    for op, form in list(kept.items()):
        outs = (other for other in overloads_of(op.overloadpacket) if has_out(other) and functional(other) is op)
        kept.update({other: _into(written(other), form) for other in outs if other not in kept})
    kept.update(COMPOSITES)
    return kept


def _expanded_in_python(op: Any) -> bool:
    """Eager runs a kernel for it, and PyTorch's tracing a decomposition, which need not agree."""
    if not any(key in op.py_kernels for key in EXPANDING):
        return False
    return not is_composite(op)


def whole_ops() -> list[Any]:
    keys = (key for key in TABLE if not isinstance(key, str))
    listed = (op for key in keys for op in (overloads_of(key) if hasattr(key, "overloads") else [key]))
    return list(filter(_expanded_in_python, listed))
