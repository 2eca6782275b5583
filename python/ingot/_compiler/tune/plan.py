"""Writes one target's plan with each choice that can be measured, or that is on record, made by its result."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from ingot._compiler.pipeline import write
from ingot._compiler.pipeline.entries import Entry
from ingot._compiler.plan.emit import Contents
from ingot._compiler.plan.program import Program
from ingot._compiler.plan.steps import Launch
from ingot._compiler.triton import fake_device
from ingot._compiler.tune import matmuls, warps, whole
from ingot._compiler.tune.launches import LaunchTuner
from ingot._compiler.tune.records import Records
from ingot._compiler.validation.examples import Examples


def tuned_plan(
    programs: list[tuple[Entry, list[Program]]],
    records: Records,
    contents: Contents,
    settings: write.Settings,
    progress: Callable[[str], None],
    examples: Examples,
    *,
    full: bool,
) -> dict[str, Any]:
    """Without `full`, only matmuls and warps are tuned. If one of the `examples` has failed in eager, none is run."""
    target, entries = records.target, [entry for entry, _ in programs]
    runnable = examples.failure is None
    programs = warps.offered(programs, target) if settings.optimize else programs
    every = [program for _, found in programs for program in found]
    cold = any(map(matmuls.outgrows_cache, every))
    libraries = settings.libraries if target.is_nvidia else frozenset()
    free = any(isinstance(step, Launch) and step.free_warps for program in every for step in program.steps)
    launches = LaunchTuner(records, entries, libraries, progress, full) if full or free else None

    def matmul_tuner() -> matmuls.MatmulTuner:
        return matmuls.MatmulTuner(records, progress, cold)

    def planned(tuner: write.LaunchTuner | None, into: Contents) -> dict[str, Any]:
        chosen = dataclasses.replace(settings, tuner=matmul_tuner(), launch_tuner=tuner)
        return write.plan(programs, target, into, chosen, progress)

    if records.device is not None:
        progress("compiling candidates")
        with fake_device.triton_driver(fake_device.Questions(target)):
            with matmul_tuner().compiling_ahead() as start:
                write.ask_tuner(every, target, dataclasses.replace(settings, tuner=start))
            if launches and runnable:
                launches.measure(planned)
    plan = planned(launches, contents)
    cases = examples.cases(entries)
    return whole.tuned(plan, records, contents, cases, full=full) if settings.optimize and runnable else plan
