"""Wraps a kernel, unchanged, in a generated one that does something first and then calls it."""

from __future__ import annotations

from typing import Any

from ingot._compiler.triton import written
from ingot._compiler.triton.call import KernelCall

_PLAIN_OPTIONS = {"num_warps", "num_stages", "debug", "sanitize_overflow", "enable_fp_fusion", "enable_reflect_ftz"}


def can_wrap(call: object) -> bool:
    if not isinstance(call, KernelCall) or call.kernel.noinline:
        return False
    if call.kernel.is_gluon():
        return written.is_generated(call.kernel)
    # An autotuner always names `num_ctas`.
    options = {name for name, value in call.options.items() if (name, value) != ("num_ctas", 1)}
    return options <= _PLAIN_OPTIONS and all(not isinstance(arg, tuple) for arg in call.args)


def parameter(kernel: Any, index: int, *, constant: bool) -> str:
    """A name that cannot clash with the wrapper's own. A constant keeps its name, since `inspect` shows it."""
    name = kernel.arg_names[index]
    return name if constant and name not in ("kernel", "tl", "member") and not name.startswith("_") else f"_{index}"


def wrapper(
    kernel: Any, name: str, parameters: tuple[str, ...], first: tuple[str, ...], arguments: tuple[str, ...]
) -> Any:
    body = (*first, f"kernel({', '.join(arguments)})")
    lines = [f"def {name}({', '.join(parameters)}):\n", *(f"    {line}\n" for line in body)]
    return written.kernel_from("".join(lines), name, written.__name__, kernel)
