"""Compiles programs for a target, and writes plans, kernels and weights as one package."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import json
from collections.abc import Callable
from typing import Any

import sympy
import torch
import triton

import ingot
from ingot import _core
from ingot._compiler.capture.weights import Weight
from ingot._compiler.generate import bundle, together
from ingot._compiler.pipeline import manifest, prune
from ingot._compiler.pipeline.entries import Entry
from ingot._compiler.plan import merge, steps, tilings
from ingot._compiler.plan.emit import Contents, PlanWriter, StepWriter
from ingot._compiler.plan.program import Program
from ingot._compiler.plan.variant import VariantWriter
from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.sizes.exprs import Expr, Table, expr_of, symbols_of
from ingot._compiler.triton import fake_device, helpers
from ingot._compiler.triton.binaries import Binaries
from ingot._compiler.triton.targets import Target

# Gives the steps that stand for a launch with candidates. The flag says that it is inside a branch or a loop.
LaunchTuner = Callable[[steps.Launch, SizeEnv, bool], list[steps.Step]]


@dataclasses.dataclass(frozen=True)
class Settings:
    optimize: bool = True
    tuner: tilings.Tuner | None = None
    launch_tuner: LaunchTuner | None = None
    libraries: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True)
class Separate:
    """Where to write the named weights in place of the package, and any name under which `load` finds them."""

    path: str
    name: str | None
    metadata: dict[str, str]


def _finished(
    block: list[steps.Step], env: SizeEnv, target: Target, settings: Settings, *, nested: bool = False
) -> list[steps.Step]:
    block = merge.launches(block, env, target) if settings.optimize else block
    if tune := settings.launch_tuner:
        block = [
            x for s in block for x in (tune(s, env, nested) if isinstance(s, steps.Launch) and s.candidates else [s])
        ]
    return together.launches(block, env) if settings.optimize else block


def _chosen(block: list[steps.Step], env: SizeEnv, target: Target, settings: Settings) -> list[steps.Step]:
    """A copy of the steps with this target's choices made; the program itself may serve other targets too."""
    found: list[steps.Step] = []
    for step in merge.count_siblings(bundle.bundles(block, env)) if settings.optimize else block:
        if isinstance(step, steps.Template):
            found += step.launches(env, target, settings.libraries if target.is_nvidia else (), settings.tuner)
            continue
        if isinstance(step, steps.Launch) and step.for_target:
            step = step.for_target(target, settings.tuner is not None)
        nested: dict[str, Any] = {
            name: _finished(_chosen(body, env, target, settings), env, target, settings, nested=True)
            for name, body in steps.bodies(step).items()
        }
        found.append(dataclasses.replace(step, **nested))
    return found


def _by_rows(program: Program, settings: Settings) -> list[tuple[Expr, Program]]:
    """A tuned plan has a variant for few rows, where that needs fewer kernels. Each is tuned only for its own rows."""
    short = program.for_few_rows() if settings.tuner else None
    if short is None:
        return [(True, program)]

    def bounded(of: Program, within: dict[Expr, tuple[int, int | None]]) -> Program:
        found = [dataclasses.replace(s, within=within) if isinstance(s, steps.Template) else s for s in of.steps]
        return dataclasses.replace(of, steps=found)

    limits = short.few_rows.items()
    few = expr_of(sympy.And(*(sympy.Le(rows, most) for rows, most in limits)))
    general = bounded(program, {rows: (most + 1, None) for rows, most in limits}) if len(limits) == 1 else program
    return [(few, bounded(short, {rows: (0, most) for rows, most in limits})), (True, general)]


def _versions(program: Program, target: Target, settings: Settings) -> list[tuple[Expr, list[steps.Step]]]:
    """Matmuls that may call a library cannot merge. So the sizes at which none does get a variant of their own."""
    env = program.trace.env
    chosen = _chosen(program.steps, env, target, settings)
    general = _finished(chosen, env, target, settings)
    small, without = merge.before_library(chosen)
    if isinstance(small, bool) or not symbols_of(small) <= env.point.keys():
        return [(True, general)]
    merged = _finished(without, env, target, settings)
    return [(small, merged), (True, merge.beyond(small, general))] if len(merged) < len(general) else [(True, general)]


def ask_tuner(programs: list[Program], target: Target, settings: Settings) -> None:
    """Puts every question to the tuner that `plan` will."""
    for program in programs:
        for _, own in _by_rows(program, settings):
            _chosen(own.steps, own.trace.env, target, settings)


def asks_for_rank(programs: list[tuple[Entry, list[Program]]]) -> bool:
    return any(program.trace.recorder.asked_rank for _, found in programs for program in found)


def plan(
    programs: list[tuple[Entry, list[Program]]],
    target: Target,
    contents: Contents,
    settings: Settings,
    progress: Callable[[str], None],
) -> dict[str, Any]:
    with fake_device.triton_driver(fake_device.Questions(target)), helpers.Pool() as pool:
        # Tuning comes first, so that compiling does not disturb its timing.
        parted = [(entry, [part for p in found for part in _by_rows(p, settings)]) for entry, found in programs]
        versions = [
            (
                entry,
                [
                    (p.trace, expr_of(sympy.And(few, when)), own)
                    for few, p in found
                    for when, own in _versions(p, target, settings)
                ],
            )
            for entry, found in parted
        ]
        writer = PlanWriter(Binaries(target, pool), contents)
        variants = [
            (entry, [VariantWriter(writer, entry.arguments.names, *v) for v in found]) for entry, found in versions
        ]
        folded = {tuple(p.folded.results): p.folded.steps for _, found in parted for _, p in found if p.folded}
        untuned = dataclasses.replace(settings, tuner=None, libraries=frozenset())
        ahead = _chosen([step for found in folded.values() for step in found], SizeEnv(), target, untuned)
        prepare = StepWriter(writer, SizeEnv(), ahead, Table())
        futures = writer.binaries.futures()
        for done, _ in enumerate(concurrent.futures.as_completed(futures), 1):
            progress(f"compiled {done} of {len(futures)} kernels")
        entries = [
            {
                "name": entry.name,
                "inputs": entry.arguments.names,
                "signature": entry.arguments.signature(),
                "variants": [variant.write() for variant in found],
            }
            for entry, found in variants
        ]
        prepared = prepare.write_alone([]) if ahead else None
    parts = {"target": target.name, "kernels": writer.kernels, "entries": entries, "prepare": prepared}
    liftings = dict.fromkeys(each for _, found in programs for program in found for each in program.liftings)
    parts |= {"liftings": list(map(dataclasses.asdict, liftings))} if liftings else {}
    sized = any(program.trace.recorder.asked_world_size for _, found in programs for program in found)
    return parts | writer.world.fields(for_this_rank=asks_for_rank(programs), for_this_size=sized)


def package(
    path: str,
    plans: list[dict[str, Any]],
    contents: Contents,
    every: list[Weight],
    separate: Separate | None = None,
    more: dict[str, Any] | None = None,
    *,
    flush: bool = False,
) -> None:
    """A package that is to last must be flushed to the disk, here or later."""
    plans, weights = prune.used_only(plans, contents.weights)
    weights = [*weights, *manifest.phase_weights(plans)]
    records = [manifest.record(weight, external=separate is not None) for weight in weights]
    kept = set(weights)
    fields: dict[str, Any] = {
        "producer": {"ingot": ingot.__version__, "torch": str(torch.__version__), "triton": triton.__version__},
        "targets": [plan["target"] for plan in plans],
        "weights": records,
        "unused_weights": [n for w in every if w.named and w not in kept for n in (w.name, *w.aliases)],
        **(more or {}),
    }
    outside = {w.name: w.tensor for w, record in zip(weights, records, strict=True) if record["external"]}
    if copies := manifest.copies(every, kept):
        fields["copies"] = copies
    if separate is not None:
        fields |= {"weights_file": separate.name} if separate.name else {}
        marks = _core.write_weights(separate.path, outside, separate.metadata)
        for record in (record for record in records if record["external"]):
            record["mark"] = marks[record["name"]]
    used = {kernel[field] for plan in plans for kernel in plan["kernels"] for field in ("binary", "ptx")}
    documents = {"manifest": fields} | {f"plan/{plan['target']}": plan for plan in plans}
    blobs = {
        f"__ingot__/{name}": json.dumps(value, separators=(",", ":")).encode() for name, value in documents.items()
    }
    blobs |= {f"__ingot__/kernel/{name}": code for name, code in contents.code.items() if name in used}
    blobs |= {f"__ingot__/data/{name}": content for name, content in contents.data.items()}
    inside = {w.name: w.tensor for w in weights if not (w.derived or w.name in outside)}
    _core.write_package(path, inside, blobs, flush)
