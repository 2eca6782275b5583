"""Keeps Inductor's split scan, which takes a row of the grid for each row of its input, within the grid's limit."""

from __future__ import annotations

import contextlib
from typing import Any

import sympy
from torch._inductor import ir
from torch._inductor.virtualized import V

from ingot._compiler.inductor.generated import GRID_Y_LIMIT
from ingot._torch.patching import in_this_thread

_num_splits = ir.Scan.num_splits


def _splits(**scan: Any) -> tuple[Any, Any]:
    """The question becomes a guard, so more rows get a variant that does not split."""
    hint, count = _num_splits(**scan)
    fits = sympy.Le(sympy.Mul(*scan["pointwise_ranges"]), GRID_Y_LIMIT)
    return hint, count if count == 1 or V.graph.sizevars.guard_or_false(fits) else 1


def within_grid() -> contextlib.AbstractContextManager[None]:
    return in_this_thread(ir.Scan, num_splits=staticmethod(_splits))
