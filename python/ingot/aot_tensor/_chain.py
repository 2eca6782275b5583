"""Adapter over the autotuners and heuristics around a Triton kernel: copies them, and runs them with less overhead."""

from __future__ import annotations

import copy
import functools
import math
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction

from ingot._compiler.triton.compiler import UNFIT
from ingot._compiler.triton.eager import Winners
from ingot._torch.triton import namer_of

if TYPE_CHECKING:
    from ingot.aot_tensor._annotations import Annotations

# Takes the grid, and then the kernel's arguments.
Launch = Callable[..., None]

# An autotuner's key may hold a size, of which there is no end.
_REMEMBERED_KEYS = 4096


def innermost(kernel: Any) -> JITFunction:
    while isinstance(kernel, Autotuner | Heuristics):
        kernel = kernel.fn
    if not isinstance(kernel, JITFunction):
        raise TypeError(f"triton_aot: expected a kernel from triton.jit, got {type(kernel).__name__}")
    return kernel


def annotated(kernel: Any, annotations: Annotations) -> Any:
    """A copy whose numbers have their annotated types, whichever launcher runs it."""
    if not isinstance(kernel, JITFunction):
        outer = copy.copy(kernel)
        outer.fn = annotated(kernel.fn, annotations)
        if isinstance(kernel, Autotuner):
            outer.cache = {}
        return outer
    old = kernel.fn
    new = types.FunctionType(old.__code__, old.__globals__, old.__name__, old.__defaults__, old.__closure__)
    new.__module__, new.__qualname__, new.__kwdefaults__ = old.__module__, old.__qualname__, old.__kwdefaults__
    # Left with no type, an argument of 1 becomes a constant, and a pointer may be None.
    new.__annotations__ = old.__annotations__ | {
        p.name: kind
        for p in kernel.params
        if (kind := annotations.types.get(p.name, "*"))[0] != "*"
        and annotations.hints.get(p.name) != 1
        and not p.is_constexpr
    }
    kept = ("version", "do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline", "launch_metadata")
    typed = type(kernel)(new, repr=namer_of(kernel), **{name: getattr(kernel, name) for name in kept})
    typed.pre_run_hooks = [annotations.check, *kernel.pre_run_hooks]
    return typed


def around(kernel: Any, launch: Launch, winners: Winners) -> Launch:
    """`launch`, which stands for the innermost function, under the kernel's autotuners, heuristics and hooks."""
    if isinstance(kernel, JITFunction):
        hooks = kernel.pre_run_hooks[1:]
        return functools.partial(_hooked, hooks, launch) if hooks else launch
    inner = around(kernel.fn, launch, winners)
    if isinstance(kernel, Heuristics):
        return functools.partial(_derived, kernel, inner)
    return _Tuned(kernel, inner, winners.setdefault(kernel, {})).launch


def _hooked(hooks: list[Callable[..., None]], inner: Launch, grid: Any, /, *args: Any, **kwargs: Any) -> None:
    for hook in hooks:
        hook(*args, **kwargs)
    inner(grid, *args, **kwargs)


def _derived(kernel: Heuristics, inner: Launch, grid: Any, /, *args: Any, **kwargs: Any) -> None:
    named = dict(zip(kernel.arg_names, args), **kwargs)
    for name, derive in kernel.values.items():
        named[name] = kwargs[name] = derive(named)
    inner(grid, *args, **kwargs)


def _distance(seen: tuple[Any, ...], key: tuple[Any, ...]) -> tuple[int, float]:
    """In how many things but sizes two keys differ, and by how much their sizes do."""
    sizes = [(a, b) for a, b in zip(seen, key) if type(a) is type(b) is int]
    others = sum(type(a) is not type(b) or (isinstance(a, str | bool) and a != b) for a, b in zip(seen, key))
    return others, sum(abs(math.log(max(a, 1) / max(b, 1))) for a, b in sizes)


class _Tuned:
    """Never measures. A key takes the config that won at the nearest example, or else the first that fits."""

    def __init__(self, tuner: Autotuner, inner: Launch, measured: dict[tuple[Any, ...], Any]) -> None:
        self._tuner, self._inner, self._measured = tuner, inner, measured
        self._keys = [(tuner.arg_names.index(name), name) for name in tuner.keys if name in tuner.arg_names]
        self._chosen: dict[tuple[Any, ...], tuple[Any, dict[str, Any]]] = {}

    def launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> None:
        # Plain loops, since before Python 3.12 a comprehension is a call.
        found = []
        for index, name in self._keys:
            found.append(args[index] if index < len(args) else kwargs.get(name))
        for value in (*args, *kwargs.values()) if kwargs else args:
            if type(value) is not int and isinstance(value, Tensor):
                found.append(value.dtype)
        if chosen := self._chosen.get(key := tuple(found)):
            if chosen[0] is None and not kwargs:
                return self._inner(grid, *args, **chosen[1])
            return self._run(*chosen, grid, args, kwargs)
        configs = self._preferred(tuple(str(v) if isinstance(v, torch.dtype) else v for v in key), args, kwargs)
        for config in configs:
            try:
                self._run(config.pre_hook, config.all_kwargs(), grid, args, kwargs)
                break
            except UNFIT:
                if config is configs[-1]:
                    raise
        if len(self._chosen) >= _REMEMBERED_KEYS:
            self._chosen.clear()
        self._chosen[key] = config.pre_hook, config.all_kwargs()

    def _run(self, hook: Any, chosen: dict[str, Any], grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if hook is not None:
            hook(dict(zip(self._tuner.arg_names, args)) | kwargs | chosen)
        self._inner(grid, *args, **kwargs, **chosen)

    def _preferred(self, key: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        configs = list(self._tuner.configs)
        if len(configs) > 1:
            # Pruning reads the arguments from the tuner, which other threads share.
            tuner = copy.copy(self._tuner)
            tuner.nargs = dict(zip(tuner.arg_names, args))
            configs = list(tuner.prune_configs(kwargs))
        nearest = [self._measured[seen] for seen in sorted(self._measured, key=lambda seen: _distance(seen, key))]
        return sorted(configs, key=lambda config: nearest.index(config) if config in nearest else len(nearest))
