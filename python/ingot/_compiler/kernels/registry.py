"""Ingot's own decompositions, which tracing runs in place of their ops.

One has its op's signature, and is made of plain torch ops and kernel launches. It is traced on sizes that are symbolic
and may be 0 or 1, so it branches only on what is known statically. For a case that it leaves to the op's rule, it
returns `NotImplemented` before it has launched anything.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from ingot._compiler.overloads import functional, has_out, overloads_of, written
from ingot._torch.dispatch import OpOverload

Function = Callable[..., Any]
_F = TypeVar("_F", bound=Function)
DECOMPOSITIONS: dict[OpOverload, Function] = {}
# For the ops of libraries that may not be loaded, by their qualified names.
BY_NAME: dict[str, Function] = {}


def _into(names: Sequence[str], function: Function) -> Function:
    """For the overload that takes its results by these names."""

    def run(*args: Any, **kwargs: Any) -> Any:
        outs = [kwargs.pop(name) for name in names]
        if (found := function(*args, **kwargs)) is NotImplemented:
            return found
        for out, result in zip(outs, found if len(outs) > 1 else [found], strict=True):
            (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
        return tuple(outs) if len(outs) > 1 else outs[0]

    return run


def decomposes(*ops: OpOverload, in_place: OpOverload | None = None) -> Callable[[_F], _F]:
    """Also serves their overloads with an `out`, and `in_place`, whose first argument gets the result."""

    def register(function: _F) -> _F:
        def overwrite(target: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            result = function(target, *args, **kwargs)
            return result if result is NotImplemented else target.copy_(result)

        for op in ops:
            DECOMPOSITIONS[op] = function
            for other in overloads_of(op.overloadpacket):
                if has_out(other) and functional(other) is op:
                    DECOMPOSITIONS.setdefault(other, _into(written(other), function))
        if in_place is not None:
            DECOMPOSITIONS[in_place] = overwrite
        return function

    return register


def decomposes_by_name(name: str) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        BY_NAME[name] = function
        return function

    return register
