"""What validation must know of a kernel before it runs it on other values, and a way to run it on copies."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
from typing import Any

import torch
from triton.runtime.jit import JITFunction

from ingot._compiler.capture.weights import memory_of
from ingot._compiler.triton.call import Constant, KernelCall, Pointer
from ingot._compiler.triton.eager import bytes_of


@functools.lru_cache(maxsize=1024)
def _syntax(kernel: JITFunction) -> frozenset[str]:
    """The kinds of node, and the names, in a kernel's source and in that of each helper that it names."""
    found: set[str] = set()
    pending, seen = [kernel], {id(kernel)}
    while pending:
        function = pending.pop()
        nodes = list(ast.walk(function.parse()))
        names = {n.id if isinstance(n, ast.Name) else n.attr for n in nodes if isinstance(n, ast.Name | ast.Attribute)}
        found |= names | {type(node).__name__ for node in nodes}
        values = [value for name, value in function.get_capture_scope().items() if name in names]
        for module in (value for value in values if inspect.ismodule(value) and "triton" not in value.__name__):
            values += [value for name, value in vars(module).items() if name in names and not inspect.ismodule(value)]
        pending += [value for value in values if isinstance(value, JITFunction) and id(value) not in seen]
        seen.update(map(id, values))
    return frozenset(found)


def _mentions(call: KernelCall, *words: str) -> bool:
    """From the source, since the IR would cost a compilation. Of a kernel that is not Triton's, anything may hold."""
    helpers = [x.value for _, x in call.leaves() if isinstance(x, Constant) and isinstance(x.value, JITFunction)]
    if not isinstance(call.kernel, JITFunction):
        return True
    return any(not _syntax(function).isdisjoint(words) for function in (call.kernel, *helpers))


def has_dot(call: KernelCall) -> bool:
    return _mentions(call, "dot", "dot_scaled")


def has_while_loop(call: KernelCall) -> bool:
    return _mentions(call, "While")


def is_ours(call: KernelCall, package: str = "ingot.") -> bool:
    return str(getattr(call.kernel, "module", "")).startswith(package)


def is_autotuned(call: KernelCall) -> bool:
    """Every `triton.Config` sets this option, and other launches seldom do."""
    return "num_ctas" in call.options


def memories(call: KernelCall) -> dict[int, torch.Tensor]:
    """One of the call's tensors for each memory that it is given."""
    return {memory_of(pointer.base): pointer.base for pointer in call.pointers()}


def bytes_given(call: KernelCall) -> int:
    return sum(tensor.untyped_storage().nbytes() for tensor in memories(call).values())


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """All the memory behind a tensor, as a vector of its dtype, or of its parts if it is complex."""
    memory, dtype = bytes_of(tensor), tensor.dtype.to_real()
    return memory[: len(memory) // dtype.itemsize * dtype.itemsize].view(dtype)


def placed(memory: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The inverse of `whole`: the view of `memory` that `like` is of its own."""
    if like.is_complex():
        memory = memory.view(memory.dtype.to_complex())
    return memory.as_strided(like.shape, like.stride(), like.storage_offset())


def redirected(call: KernelCall, copies: dict[int, torch.Tensor]) -> KernelCall:
    """The call with each memory in `copies` replaced by that vector."""

    def moved(pointer: Pointer) -> Any:
        if (copy := copies.get(memory_of(pointer.base))) is None:
            return pointer
        return dataclasses.replace(pointer, base=placed(copy.view(pointer.base.dtype.to_real()), pointer.base))

    return call.mapped(moved)
