"""The one way from a trace to a program, for export, the backend, training steps and validation alike."""

from __future__ import annotations

from ingot._compiler.capture.trace import Trace
from ingot._compiler.inductor import cache
from ingot._compiler.plan import steps
from ingot._compiler.plan.program import Prepare, Program
from ingot._compiler.triton.targets import Target


def _lower(trace: Trace, target: Target, optimize: bool) -> tuple[list[steps.Step], bool, Prepare | None]:
    # Importing Inductor would take a fifth of an export that finds its lowering on disk.
    from ingot._compiler.inductor import lowering

    return lowering.lower(trace, target, optimize)


def lower(trace: Trace, target: Target, *, optimize: bool = True) -> Program:
    return Program(trace, *cache.cached(trace, target, optimize, lambda: _lower(trace, target, optimize)))
