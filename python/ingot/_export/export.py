"""`ingot.export`: from a model and its examples to a validated package."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pathlib
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

from ingot._base import collector
from ingot._compiler.capture import loopback
from ingot._compiler.pipeline import autocast, entries, limits, write
from ingot._compiler.pipeline.entries import Entry
from ingot._compiler.pipeline.programs import Programs, build_programs
from ingot._compiler.plan.emit import Contents
from ingot._compiler.triton import helpers, residency
from ingot._compiler.triton import targets as known_targets
from ingot._compiler.triton.targets import Target
from ingot._compiler.tune.plan import tuned_plan
from ingot._compiler.tune.records import Records, TuningFile
from ingot._compiler.validation import stage
from ingot._compiler.validation.examples import Examples
from ingot._export import isolation, packed, publish, summary
from ingot._export.batching import Batching, declarations
from ingot._export.progress import shown
from ingot._export.report import Report
from ingot._runtime import connect
from ingot._torch import fingerprint, toolchain, versions
from ingot.errors import ExportError

_LIBRARIES = ("cublaslt", "cudnn")
# PyTorch's tables of ops, and its symbolic numbers, are changed for the whole process.
ONE_AT_A_TIME = threading.RLock()


@dataclasses.dataclass
class _Export:
    entries: list[Entry]
    settings: write.Settings
    full_tuning: bool
    progress: Callable[[str], None]
    notes: list[str] = dataclasses.field(default_factory=list)
    contents: Contents = dataclasses.field(default_factory=Contents)
    programs: dict[Target, Programs] = dataclasses.field(default_factory=dict)
    plans: dict[Target, dict[str, Any]] = dataclasses.field(default_factory=dict)
    examples: Examples = dataclasses.field(default_factory=Examples)
    stages: dict[str, float] = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.stages[name] = time.perf_counter() - began

    def build(self, target: Target, records: Records | None) -> None:
        """`records` is None for a target that is not tuned."""

        def progress(text: str) -> None:
            self.progress(f"{target.name}: {text}")

        programs = build_programs(self.entries, target, self.programs, self.settings.optimize, progress, self.notes)
        if records is None:
            plan = write.plan(programs, target, self.contents, self.settings, progress)
        else:
            given = programs, records, self.contents, self.settings, progress, self.examples
            plan = tuned_plan(*given, full=self.full_tuning)
            if records.missed:
                self.notes.append(f"{len(records.missed)} choices for {target.name} are not in the tuning file")
        limits.check(plan, programs, target)
        self.notes += residency.notes(plan)
        self.plans[target], self.programs[target] = plan, programs


def _targets(names: Sequence[str] | None) -> list[Target]:
    if names is None:
        return [*list(known_targets.attached().values())[:1], known_targets.CPU]
    found = list(dict.fromkeys(map(known_targets.find, [names] if isinstance(names, str) else names)))
    if not found:
        raise ExportError("targets is empty; name at least one, or leave it out")
    return found


def _records(target: Target, tuning: TuningFile, *, cpu: bool) -> Records | None:
    """A target is tuned where its device is here, or from the file. Beside a GPU, the CPU is not worth the wait."""
    device = known_targets.device_for(target) if cpu or not target.is_cpu else None
    return tuning.records(target, device) if device or tuning.has(target) else None


def settings_for(libraries: Sequence[str] | None, optimize: bool, *, full_tuning: bool) -> write.Settings:
    if unknown := sorted(set(libraries or ()) - set(_LIBRARIES)):
        raise ExportError(f"unknown library {unknown[0]!r}: expected some of {', '.join(_LIBRARIES)}")
    named = frozenset(_LIBRARIES[:1] if libraries is None else libraries)
    if "cudnn" in named and not full_tuning:
        raise ExportError("cuDNN is kept only where it measures faster, so it needs tune='full' or a tuning_file")
    return write.Settings(optimize=optimize, libraries=named)


def export(
    model: Any,
    examples: Any,
    path: str | os.PathLike[str],
    dynamic_shapes: Any = None,
    targets: Sequence[str] | None = None,
    *,
    tune: bool | Literal["full"] = True,
    libraries: Sequence[str] | None = None,
    host_ops: Collection[Any] = (),
    weights: str | os.PathLike[str] | None = None,
    validate: bool = True,
    optimize: bool = True,
    tuning_file: str | os.PathLike[str] | None = None,
    batching: Batching | Mapping[str, Batching] | None = None,
    quantize: str | None = None,
    data: Mapping[str, bytes] | None = None,
    _approve: Callable[[publish.Draft, dict[Target, dict[str, Any]]], None] | None = None,
) -> Report:
    """Compiles `model`, its Triton kernels included, into the package at `path`.

    Args:
        model: A module, a function or an `ExportedProgram`; or a dict of them, one for each entry point.
        examples: A tuple of arguments or a dict of keywords, or a list of these. With entry points, a dict by entry.
        path: Where to write. A failed export leaves an existing file as it was.
        dynamic_shapes: The sizes that vary, in `torch.export`'s forms. With entry points, a dict by entry.
        targets: Such as "sm_90" and "cpu". By default the attached GPU, if any, and the CPU.
        tune: Measure kernels' configs on the device, where it is present. "full" measures every kernel at every
            power of two, and takes longer.
        libraries: The vendor libraries that may be used, of "cublaslt" and "cudnn". By default the first; `[]` needs
            only the GPU's driver.
        host_ops: Ops, or their names, that the serving program will run.
        weights: A safetensors file to write the weights to, in place of the package.
        validate: Compare the package with the model: on the examples, and on other values and sizes.
        optimize: Apply Ingot's own passes.
        tuning_file: Where full tuning finds and keeps its results, so that a machine with no GPU can use them.
        batching: How a server's requests combine into one call. With entry points, a dict by entry.
        quantize: "int8", "fp8" or "int4", to quantise the weights of the linear layers.
        data: Files for the package to carry, by name, such as a tokenizer's.
    """
    versions.require("ingot.export")
    began = time.perf_counter()
    destination = pathlib.Path(path)
    full = tune == "full" or tuning_file is not None
    if (isinstance(tune, str) and tune != "full") or (full and not tune):
        raise ExportError(f"tune is {tune!r}: expected True, 'full', or, with no tuning_file, False")
    if not all(isinstance(name, str) and isinstance(content, bytes) for name, content in (data or {}).items()):
        raise ExportError("data: expected a mapping from names to bytes")
    settings = settings_for(libraries, optimize, full_tuning=full)
    files = publish.Files(destination, pathlib.Path(weights) if weights else None, tuning_file)
    tuning = TuningFile(tuning_file)
    wanted = [target if known_targets.device_for(target) else tuning.card(target) for target in _targets(targets)]
    with ONE_AT_A_TIME, shown() as progress, contextlib.ExitStack() as stack:
        if not all(target.is_cpu for target in wanted):
            toolchain.hashing_triton()
            stack.enter_context(helpers.started())
        stack.enter_context(collector.young_only())
        stack.enter_context(fingerprint.remembered())
        stack.enter_context(connect.locally(loopback.perform))
        prepared = packed.prepare(model, quantize)
        found = entries.collect(prepared.model, examples, dynamic_shapes, host_ops, tune=bool(tune), defer=full)
        stack.enter_context(autocast.moved_into(found))
        for entry in found:
            entry.subject.for_cpu = all(target.is_cpu for target in wanted)
        declared = declarations(batching, found, wanted)
        job = _Export(found, settings, full, progress, prepared.notes)
        job.contents.data = {**(data or {}), **prepared.data}
        here = job.entries[0].subject.launcher.target
        if (validate and any(map(known_targets.device_for, wanted))) or (tune and here in wanted):
            with job.timed("running the examples, to autotune and validate"):
                job.examples.run(found, progress)
        for target in wanted:
            try:
                with job.timed(f"compiling and tuning for {target.name}"):
                    job.build(target, _records(target, tuning, cpu=full and len(wanted) == 1) if tune else None)
            except ExportError as error:
                if targets is not None or not job.plans:
                    raise
                job.notes.append(f"the cpu target was dropped: {error}")
        tuning.save()
        for declaration in declared:
            declaration.write(job.programs, job.plans, job.contents)
        every = job.entries[0].subject.weights
        progress("writing")
        with files.drafted(list(job.plans.values()), job.contents, list(every)) as draft, job.timed("validating"):
            if _approve:
                _approve(draft, job.plans)
            given = job.programs, job.plans, job.examples, settings, progress
            named = targets is not None
            findings = stage.validate(draft.package, draft.weights, *given, named=named) if validate else {}
            job.notes += isolation.validate(draft.package, draft.weights, declared, job.programs, progress)
    seconds = time.perf_counter() - began
    return summary.report(destination, job.plans, job.programs, findings, job.notes, seconds, job.stages)
