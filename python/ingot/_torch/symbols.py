"""PyTorch's additions to SymPy, and the expressions behind its symbolic numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dynamo.source import ConstantSource
from torch.utils._sympy.functions import FloorDiv, Max, Min
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import SymPyValueRangeAnalysis, ValueRanges


def as_written(number: Any) -> Any:
    """A symbolic number's expression, with none of the equalities applied that tracing has learnt."""
    return number.node._expr


def add_range_rule(name: str, rule: Callable[..., Any]) -> None:
    """PyTorch finds the range of a function's values by the function's `_torch_handler_name`."""
    setattr(SymPyValueRangeAnalysis, name, staticmethod(rule))
