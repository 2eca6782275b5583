"""Defines the PyTorch op of a kernel, and has the C++ launcher serve it."""

import dataclasses
import threading
from typing import Any

import torch

from ingot import _core
from ingot.errors import ExportError

# A parameter's name and its type in a schema.
Signature = tuple[tuple[str, str], ...]


@dataclasses.dataclass(frozen=True)
class NativeOp:
    overload: Any
    signature: Signature
    slot: int
    schema: str


_lock = threading.Lock()
# The dispatcher drops an op along with its library, so both are kept until the process ends.
_libraries: dict[str, torch.library.Library] = {}
_ops: dict[tuple[str, str], dict[Signature, NativeOp]] = {}


def native_op(namespace: str, name: str, signature: Signature) -> NativeOp:
    """Kernels of one name share an op, with an overload for each signature."""
    with _lock:
        overloads = _ops.setdefault((namespace, name), {})
        if signature not in overloads:
            if not overloads and hasattr(getattr(torch.ops, namespace), name):
                raise ExportError(f"torch.ops.{namespace}.{name} already exists; choose another op_namespace")
            overloads[signature] = _define(namespace, name, f"v{len(overloads)}" if overloads else "", signature)
        return overloads[signature]


def _define(namespace: str, name: str, overload: str, signature: Signature) -> NativeOp:
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "FRAGMENT")
    library, full = _libraries[namespace], f"{name}.{overload}" if overload else name
    parameters = ", ".join(f"{kind} {parameter}" for parameter, kind in signature)
    schema = f"{full}(int _form, int[] _grid, {parameters}) -> ()"
    library.define(schema)
    # Autograd knows nothing of a launch by Triton either.
    for key in ("Autograd", "ADInplaceOrView"):
        library.impl(full, torch.library.fallthrough_kernel, key)
    slot = _core.serve_op(namespace, full, "".join("t" if "Tensor" in kind else "n" for _, kind in signature))
    packet = getattr(getattr(torch.ops, namespace), name)
    return NativeOp(getattr(packet, overload or "default"), signature, slot, schema)
