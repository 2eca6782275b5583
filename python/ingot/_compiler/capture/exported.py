"""Keeps what an `ExportedProgram` assumed of its inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import sympy
import torch

from ingot._compiler.sizes.exprs import expr_of, symbols_of
from ingot._torch import pytree
from ingot._torch.dispatch import OpOverload, schema_of
from ingot._torch.graphs import checking_sizes_by


def _check_size(
    assumed: Any, size: Any, ranges: Mapping[Any, Any], values: dict[Any, Any], path: Any, axis: int | None = None
) -> None:
    """PyTorch's own check passes any symbolic size, and 0 and 1 where the program was traced for 2 and more."""
    name = pytree.keystr(path[1:2]).strip("[]") + pytree.keystr(path[2:])
    label = f"input {name}" if axis is None else f"axis {axis} of input {name}"

    def require(holds: Any, what: str) -> None:
        if not holds:
            raise ValueError(f"the ExportedProgram was made for {label} {what}; export it again with a wider Dim")

    expr = expr_of(assumed)
    if not symbols_of(expr):
        return require(size == expr, f"= {expr}")
    if len(symbols_of(expr)) > 1:
        return None
    (symbol,) = symbols_of(expr)
    scale, offset = int(expr.coeff(symbol)), int(expr.subs(symbol, 0))
    value = values.setdefault(symbol, (size - offset) // scale)
    require(size == scale * value + offset, f"= {expr}, where other sizes share {symbol}")
    if known := ranges.get(symbol):
        if isinstance(known.lower, sympy.Integer):
            require(value >= int(known.lower), f">= {scale * known.lower + offset}")
        if isinstance(known.upper, sympy.Integer):
            require(value <= int(known.upper), f"<= {scale * known.upper + offset}")
    return None


def checking_inputs() -> contextlib.AbstractContextManager[None]:
    return checking_sizes_by(_check_size)


def was_traced_in_training(node: torch.fx.Node) -> bool:
    names = (
        [argument.name for argument in schema_of(node.target).arguments] if isinstance(node.target, OpOverload) else []
    )
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return given.get("train") is True or given.get("training") is True
