"""Passes a size at run time where a kernel takes it as a `tl.constexpr`, and would need a form for each value."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ingot._compiler.capture import builtins
from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.sizes.exprs import Expr, evaluate, expr_of, symbols_of
from ingot._compiler.sizes.space import OPEN_LIMIT, Range, Space
from ingot._compiler.triton import constexprs
from ingot._compiler.triton.binding import bind
from ingot._compiler.triton.call import specialize
from ingot._compiler.triton.targets import Target

# With no more values than this, each keeps a specialization of its own.
_FEW = 8
_SAMPLE = 1024


def _takes_many_values(env: SizeEnv, expr: Expr) -> bool:
    """Powers of two are block sizes, which a kernel needs to compile."""
    if not (symbols := symbols_of(expr)) or not all(symbol.is_integer for symbol in symbols):
        return False
    ends = {symbol: env.bounds(symbol) for symbol in sorted(symbols, key=str)}
    ranges = {s: Range(low or 0, (low or 0) + OPEN_LIMIT if high is None else high) for s, (low, high) in ends.items()}
    space = Space(ranges, {symbol: span.low for symbol, span in ranges.items()}, sweep=_SAMPLE)
    values = np.unique(evaluate(expr, space.columns()))
    return len(values) > _FEW and bool((values & (values - 1)).any())


class Constexprs:
    def __init__(self, env: SizeEnv, target: Target) -> None:
        self._env, self._target = env, target
        self._many: dict[Expr, bool] = {}

    def _varies(self, value: Any) -> bool:
        if type(value) is not torch.SymInt:
            return False
        if (expr := expr_of(value)) not in self._many:
            self._many[expr] = _takes_many_values(self._env, expr)
        return self._many[expr]

    @builtins.suspended()
    def at_run_time(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> frozenset[str]:
        """The names of those that this launch can pass as arguments."""
        given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        wanted = [p.name for p in kernel.params if p.is_constexpr and self._varies(given.get(p.name))]
        if not wanted or self._allows(kernel, given, wanted, []):
            return frozenset(wanted)
        found: list[str] = []
        for name in wanted if len(wanted) > 1 else ():
            if self._allows(kernel, given, [*found, name], wanted):
                found.append(name)
        # With the others bound as the launch will bind them.
        return frozenset(found if found and self._allows(kernel, given, found, []) else ())

    def _allows(self, kernel: Any, given: dict[str, Any], names: list[str], undecided: list[str]) -> bool:
        """The `undecided` have their present values, with no guard, since a guard could not be taken back."""
        present = {name: self._env.current_value(expr_of(given[name])) for name in undecided if name not in names}
        call = bind(kernel, (1,), (), given | present, frozenset(names))
        request = specialize(call)
        passed = [path for path, _ in call.leaves() if path not in request.constants]
        positions = [passed.index((kernel.arg_names.index(name),)) for name in names]
        arithmetic = constexprs.arithmetic_on(request, positions, self._target)
        return arithmetic is not None and constexprs.is_exact(arithmetic, [given[name] for name in names])
