"""What a trace is lowered to: steps, over buffers, with the tensors that it returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from ingot._compiler.capture.trace import Trace
from ingot._compiler.capture.weights import Weight
from ingot._compiler.plan import steps
from ingot._compiler.sizes.exprs import Expr
from ingot.errors import ExportError


@dataclasses.dataclass
class Prepare:
    """Steps that compute `results` from `sources`, ahead of any call."""

    sources: list[Weight]
    results: list[Weight]
    steps: list[steps.Step]


@dataclasses.dataclass(frozen=True)
class Lifting:
    """What became of a launch of the user's. It was lifted into the IR unless there is a `reason`."""

    kernel: str
    source: str
    reason: str


@dataclasses.dataclass
class Program:
    """`for_few_rows` may give a program that is faster where each count in its `few_rows` is within its limit."""

    trace: Trace
    steps: list[steps.Step]
    random: bool = False
    folded: Prepare | None = None
    liftings: list[Lifting] = dataclasses.field(default_factory=list)
    few_rows: dict[Expr, int] = dataclasses.field(default_factory=dict)
    for_few_rows: Callable[[], Program | None] = lambda: None


class Unsupported(ExportError):
    def __init__(self, found: list[tuple[str, str]]) -> None:
        self.found = list(dict.fromkeys(found))
        listed = "".join(f"\n  {source or 'unknown line'}: {op}" for op, source in self.found)
        super().__init__(
            f"these ops cannot be packaged:{listed}\n"
            "Rewrite them with other ops, or name them in host_ops to have the serving program run them."
        )
