"""Adapter over Triton's compiled kernels: repeats a launch of one of Ingot's own without binding it again."""

from __future__ import annotations

from typing import Any

import torch
from triton import knobs
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from ingot._compiler.triton import intercept

_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
_CONSTANTS = frozenset({type(None), bool, int, float, str})
# Sizes and seeds are part of a key, so there is no end to them.
_MOST = 4096
# For each launch seen: Triton's compiled kernel, the parameters not given by position, and the kernel itself,
# which keeps its id from being used again.
_seen: dict[tuple[Any, ...], tuple[Any, list[Any], Any]] = {}


def _is_watched() -> bool:
    hooks = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return intercept.has_launcher() or knobs.runtime.debug or any(getattr(hook, "calls", hook) for hook in hooks)


def launch(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], device: int) -> None:
    """`kernel[grid](*args, **kwargs)` on the current device. Triton makes the first of each kind, and checks it."""
    # A user's kernel may have hooks, or read globals that change.
    ours = type(kernel) is JITFunction and kernel.module.startswith("ingot.")
    if not ours or type(grid) is not tuple or not _CONSTANTS.issuperset(map(type, kwargs.values())) or _is_watched():
        kernel[grid](*args, **kwargs)
        return
    traits: list[Any] = [id(kernel), device, *kwargs.items()]
    values = []
    for value in args:
        kind = type(value)
        if kind in _CONSTANTS:
            traits += kind, value
        elif kind in _TENSORS and value.get_device() == device:
            # Given an address rather than a tensor, the launcher does not ask the driver whose memory it is.
            dtype, value = value.dtype, value.data_ptr()
            traits += dtype, value % 16
        else:
            kernel[grid](*args, **kwargs)
            return
        values.append(value)
    key = tuple(traits)
    if known := _seen.get(key):
        compiled, rest, _ = known
        x, y, z = (*grid, 1, 1)[:3]
        stream = driver.active.get_current_stream(device)
        compiled.run(x, y, z, stream, compiled.function, compiled.packed_metadata, None, None, None, *values, *rest)
        return
    compiled = kernel[grid](*args, **kwargs)
    if compiled is not None:
        if len(_seen) >= _MOST:
            _seen.clear()
        _seen[key] = compiled, [kwargs.get(p.name, p.default) for p in kernel.params[len(args) :]], kernel
