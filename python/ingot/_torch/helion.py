"""Helion's kernels, if the model has imported Helion."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch

from ingot._torch import pytree
from ingot._torch.patching import in_this_thread
from ingot._torch.symbols import as_written


def calls(call: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Helion traces a kernel with symbols of its own, which cannot stand for ours."""
    helion = sys.modules.get("helion")
    return in_this_thread(helion.Kernel, __call__=call) if helion else contextlib.nullcontext()


def twin(kernel: Any, *, static: bool) -> Any:
    """A copy with caches of its own. They start as the kernel's, unless it is to treat sizes in another way."""
    made, same = copy.copy(kernel), static == kernel.settings.static_shapes
    vars(made).update(
        {name: dict(cache if same else ()) for name, cache in vars(kernel).items() if type(cache) is dict}
    )
    made.settings = copy.copy(kernel.settings)
    made.settings.static_shapes = static
    return made


def config_of(bound: Any) -> Any:
    """The one that eager has tuned or was given. Otherwise the first candidate, or Helion's default."""
    return bound._config or next(iter(bound.configs), None) or bound.config_spec.default_config()


def _layouts(bound: Any, args: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """Each size and stride among `args`, with what stood for it while Helion traced."""

    def numbers(tree: Any) -> list[Any]:
        tensors = (leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor))
        return [number for tensor in tensors for number in (*tensor.shape, *tensor.stride())]

    return zip(numbers(args), numbers(bound.fake_args), strict=True)


def specialised_on(bound: Any, args: Sequence[Any]) -> list[Any]:
    """The sizes and strides that the kernel's code has made constants of."""
    plain = [ours for ours, its in _layouts(bound, args) if type(its) is int]
    return [*plain, *(extract(args) for extract in bound._specialize_extra())]


def assumed(bound: Any, args: Sequence[Any], expr_of: Callable[[Any], Any]) -> list[Any]:
    """What Helion's trace took for granted, in the symbols of `args`."""
    names = {
        as_written(its): sympy.sympify(expr_of(ours)) for ours, its in _layouts(bound, args) if type(its) is not int
    }
    return [
        guard.expr.xreplace(names) for guard in bound.env.shape_env.guards if guard.expr.free_symbols <= names.keys()
    ]


def with_static(tensor: Any, axes: Sequence[int]) -> Any:
    tensor._dynamo_static_indices = set(axes)
    return tensor
