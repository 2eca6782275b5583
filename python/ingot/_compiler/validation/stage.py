"""Validation as a stage of export: loads the package for each target whose device is here, and explains a mismatch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from ingot._compiler.eager import kernels
from ingot._compiler.eager.budget import Meter
from ingot._compiler.pipeline import write
from ingot._compiler.pipeline.programs import Programs
from ingot._compiler.triton import targets
from ingot._compiler.triton.targets import Target
from ingot._compiler.validation import diagnose
from ingot._compiler.validation.configs import Trials
from ingot._compiler.validation.examples import Examples
from ingot._compiler.validation.package import Findings, Mismatch, Package
from ingot._compiler.validation.points import Served
from ingot._compiler.validation.run import Validation, user_launches
from ingot.errors import ExportError

# In seconds, at the budget's prices. A model of a billion weights costs more.
_DEAREST_ON_CPU = 4.0


def _price_on_cpu(programs: Programs, examples: Examples) -> float:
    served = {entry.name: Served(list(map(Meter, found))) for entry, found in programs}
    works = (served[case.entry.name].meter_for(case.example).at(case.example.point) for case in examples.expected)
    return sum(work.package("cpu") for work in works)


def validate(
    path: str,
    weights: str | None,
    programs: dict[Target, Programs],
    plans: dict[Target, dict[str, Any]],
    examples: Examples,
    settings: write.Settings,
    progress: Callable[[str], None],
    *,
    named: bool,
) -> dict[Target, Findings]:
    """`named` says that the caller chose the targets. Where none can run, autotune configs are still compared."""
    devices = {t: device for t in sorted(plans, key=lambda t: t.is_cpu) if (device := targets.device_for(t))}
    first = programs[next(iter(devices or plans))]
    if not devices:
        if not any(map(kernels.is_autotuned, user_launches(first))):
            return {}
        if not examples.expected:
            examples.run([entry for entry, _ in first], progress)
        if examples.failure is not None:
            return {target: Findings(left_out=[f"the autotuners' configs: {examples.failure}"]) for target in plans}
    if examples.failure is not None:
        raise examples.failure
    spared = {}
    if not named and len(devices) > 1 and _price_on_cpu(programs[targets.CPU], examples) > _DEAREST_ON_CPU:
        del devices[targets.CPU]
        spared[targets.CPU] = Findings(left_out=["every call, over the budget; name the targets to run the examples"])
    packages = {target: Package(path, weights, device) for target, device in devices.items()}
    validation = Validation(first, list(packages.values()), examples, Trials.of(plans.values()), progress)
    try:
        validation.run()
    except Mismatch as mismatch:
        progress("looking for the first step that differs")
        case, target = mismatch.case, next(t for t, device in devices.items() if device == mismatch.device)
        served = Served([Meter(p) for entry, found in programs[target] if entry is case.entry for p in found])
        trace, found = served.meter_for(case.example).program.trace, ""
        # The mismatch must be told even if the search fails, as for want of memory.
        with contextlib.suppress(Exception):
            found = diagnose.first_difference(case, trace, target, mismatch.device, f"{path}.probed", settings)
        raise ExportError(f"{mismatch}. {found}".strip()) from None
    findings = {t: package.findings for t, package in packages.items()} or {target: Findings() for target in plans}
    for own in findings.values():
        own.left_out[:0] = validation.left_out
    return findings | spared
