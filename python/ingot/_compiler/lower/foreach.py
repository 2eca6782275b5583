"""The `_foreach` ops, as a plain op for each tensor of their lists."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ingot._compiler.capture.tape import Op
from ingot._compiler.overloads import written

_PREFIX = "_foreach_"
# Those that differ from the plain op of the same name.
_PLAIN: dict[str, Callable[..., torch.Tensor]] = {
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "powsum": lambda x, ord=2, dtype=None: x.to(dtype or x.dtype).abs().pow(ord).sum(),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "copy": lambda x, source, non_blocking=False: torch.empty_like(x).copy_(source),
    "zero": torch.zeros_like,
}


def is_foreach(op: Any) -> bool:
    return bool(op.namespace == "aten" and op.overloadpacket.__name__.startswith(_PREFIX))


def split(record: Op) -> list[Op]:
    """The same op on lists of one. In turn, each sees what the earlier ones wrote, as in eager."""
    count = len(next(argument for argument in record.args if isinstance(argument, list | tuple)))

    def part(argument: Any, i: int) -> Any:
        return [argument[i]] if isinstance(argument, list | tuple) else argument

    return [
        Op(
            record.op,
            tuple(part(argument, i) for argument in record.args),
            {name: part(argument, i) for name, argument in record.kwargs.items()},
            [] if written(record.op) else [record.results[i]],
            record.source,
        )
        for i in range(count)
    ]


def decomposition(op: Any) -> Callable[..., torch.Tensor]:
    """Of a functional op, for lists of one."""
    name = op.overloadpacket.__name__.removeprefix(_PREFIX)
    plain = _PLAIN.get(name) or getattr(torch, name)
    return lambda *args, **kwargs: plain(*(x[0] if isinstance(x, list | tuple) else x for x in args), **kwargs)
