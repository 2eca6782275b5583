"""Has Helion generate a kernel's Triton code and its launcher, and then traces that launcher like any other."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from ingot._compiler.capture import builtins
from ingot._compiler.sizes.arithmetic import is_symbolic
from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.sizes.exprs import expr_of
from ingot._compiler.sizes.numbers import fixed
from ingot._torch import helion, pytree
from ingot._torch.fake import keep_device_guard

_INT32_MAX = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class _Sample:
    """A tensor's layout at the sizes that are being traced."""

    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    fixed_axes: tuple[int, ...]


@dataclasses.dataclass
class _Generated:
    launcher: Callable[..., Any]
    bound: Any
    # The positions of the numbers whose values it depends on.
    constants: list[int]


def _generated(kernel: Any, args: tuple[Any, ...], config: Any) -> _Generated:
    def matters(index: int) -> bool:
        other = (*args[:index], type(args[index])(not args[index]), *args[index + 1 :])
        return bool(kernel.specialization_key(other) != kernel.specialization_key(args))

    bound, numbers = kernel.bind(args), (i for i, arg in enumerate(args) if type(arg) in (int, float, bool))
    return _Generated(bound.compile_config(config), bound, list(filter(matters, numbers)))


class Kernels:
    """Helion is shown real tensors on `device`, which it does not read."""

    def __init__(self, env: SizeEnv, device: torch.device) -> None:
        self._env, self._device = env, device
        self._twins: dict[tuple[Any, bool], Any] = {}

    def traced(self) -> contextlib.AbstractContextManager[None]:
        return helion.calls(lambda kernel, *args, **kwargs: self._call(kernel, args, kwargs))

    def _sample(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return self._env.current_value(expr_of(leaf)) if is_symbolic(leaf) else leaf
        sizes, strides = (tuple(map(self._sample, numbers)) for numbers in (leaf.shape, leaf.stride()))
        return _Sample(leaf.dtype, sizes, strides, tuple(a for a, n in enumerate(leaf.shape) if not is_symbolic(n)))

    def _call(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        keep_device_guard()
        with builtins.suspended(), concurrent.futures.ThreadPoolExecutor(1) as untraced:
            args = kernel.normalize_args(*args, **kwargs)
            tensors = [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            varies = any(is_symbolic(number) for tensor in tensors for number in (*tensor.shape, *tensor.stride()))
            made = untraced.submit(self._generate, kernel, pytree.tree_map(self._sample, args), varies).result()
            # Helion generates other code for these cases, at least in some of its releases.
            cases = [(tensor.numel() > _INT32_MAX, [(n == 0, n == 1) for n in tensor.shape]) for tensor in tensors]
            constants = [args[position] for position in made.constants]
            pytree.tree_map(fixed, (cases, constants, helion.specialised_on(made.bound, args)))
            for condition in helion.assumed(made.bound, args, expr_of):
                self._env.assume(condition)
        return made.launcher(*args)

    def _generate(self, kernel: Any, samples: tuple[Any, ...], varies: bool) -> _Generated:
        """By default Helion makes a constant of every size. Those that vary stay arguments, if the kernel allows it."""

        def twin(*, static: bool) -> Any:
            return self._twins.setdefault((kernel, static), helion.twin(kernel, static=static))

        def tensor(x: _Sample) -> torch.Tensor:
            return torch.empty_strided(x.sizes, x.strides, dtype=x.dtype, device=self._device)

        own, args = twin(static=kernel.settings.static_shapes), pytree.tree_map_only(_Sample, tensor, samples)
        config = helion.config_of(own.bind(args))
        if kernel.settings.static_shapes and varies:
            marked = pytree.tree_map_only(_Sample, lambda x: helion.with_static(tensor(x), x.fixed_axes), samples)
            with contextlib.suppress(Exception):
                return _generated(twin(static=False), marked, config)
        return _generated(own, args, config)
