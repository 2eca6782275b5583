"""Tunes the launches that have candidates: users' configs, and the configs and tilings of generated kernels.

A kernel whose course no loaded value steers is measured on random values, at each power of two. Any other could fault
on those, or take a course that real ones never would. It is measured only where the examples bring it, on their real
intermediate values, which a trial package hands over through a host step.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable
from typing import Any

import sympy
import torch

from ingot._compiler.capture.arguments import Example
from ingot._compiler.pipeline import write
from ingot._compiler.pipeline.entries import Entry
from ingot._compiler.plan.emit import Contents, PlanWriter, StepWriter
from ingot._compiler.plan.steps import SEED, Host, Launch, Library, Operand, Sized, Step
from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.sizes.exprs import Table, symbols_of, value_at
from ingot._compiler.triton import helpers
from ingot._compiler.triton.binaries import Binaries
from ingot._compiler.triton.call import KernelCall, Request, specialize
from ingot._compiler.triton.compiler import is_steered
from ingot._compiler.tune import buckets, warps
from ingot._compiler.tune.records import Records
from ingot._compiler.tune.trial import Point, Trial, buffers_of
from ingot._compiler.validation import package
from ingot.errors import InputError
from ingot.model import Model, load

_PROBE = "ingot::probe.default"


@dataclasses.dataclass
class _Subject:
    """A launch, or all that are alike. Its result is a list of {"sizes", "path", "times"}."""

    step: Launch
    env: SizeEnv
    records: Records
    nested: bool
    example_sizes: Any

    @functools.cached_property
    def symbols(self) -> list[sympy.Symbol]:
        return sorted(symbols_of(*buckets.numbers_of(self.step)), key=str)

    @functools.cached_property
    def needs_real_values(self) -> bool:
        """Sizes that are read from tensors, or that a branch guards, can't be made up either."""
        if self.nested or not set(self.symbols) <= {*self.env.point, SEED}:
            return True
        # A shortcut may be in Gluon, which cannot be read. It loads what the later paths do.
        calls = [call for _, call in self.step.paths[self.step.shortcuts :] if isinstance(call, KernelCall)]
        return any(is_steered(specialize(call)) for call in calls)

    def trial(self, point: Point) -> Trial | None:
        index = buckets.path_at(self.step, point)
        return None if index is None else Trial(self.step, index, point, self.env, self.records.target)

    @functools.cached_property
    def trials(self) -> list[Trial]:
        """Where real values are needed, these only show which kernels will be wanted."""
        real = self.needs_real_values
        points = [buckets.example_point(self.step, self.env)] if real else buckets.points(self.step, self.env)
        return [trial for trial in map(self.trial, points) if trial]

    @functools.cached_property
    def facts(self) -> Any:
        facts = self._facts(lambda request: request.key)
        # Ingot 0.1 named a kernel by Triton's key.
        self.records.rename(self._facts(lambda request: request.tritons_key), facts)
        return facts

    def _facts(self, name: Callable[[Request], str]) -> str:
        kernels = [(when, call) for when, call in self.step.paths if isinstance(call, KernelCall)]
        calls = [(when, name(specialize(call)), call.numbers()) for when, call in kernels]
        sizes = [buffer.bytes for buffer in buffers_of(self.step)]
        trials = [(sorted(trial.point.items(), key=str), list(trial.candidates)) for trial in self.trials]
        return repr((calls, sizes, trials, self.needs_real_values and self.example_sizes))

    def measure(self, trial: Trial, values: list[torch.Tensor], point: Point) -> dict[str, Any]:
        """The times count for the sizes of `point`."""
        times = trial.measure(values, steered=self.needs_real_values)
        return {"sizes": {str(s): value for s, value in point.items()}, "path": trial.index, "times": times}


@dataclasses.dataclass
class LaunchTuner:
    """Without `full`, it tunes only the warps of users' launches."""

    records: Records
    entries: list[Entry]
    libraries: frozenset[str]
    progress: Callable[[str], None]
    full: bool = True

    @functools.cached_property
    def _example_sizes(self) -> Any:
        examples = [example for entry in self.entries for example in entry.arguments.examples]
        return [[tuple(leaf.shape) for leaf in e.leaves if isinstance(leaf, torch.Tensor)] for e in examples]

    def _subject(self, step: Launch, env: SizeEnv, nested: bool) -> _Subject:
        offered = step.candidates
        assert offered is not None

        def candidates(index: int, point: Point) -> Any:
            found = offered(index, point)
            return [path for path in found if not isinstance(path[1], Library) or path[1].library in self.libraries]

        return _Subject(
            dataclasses.replace(step, candidates=candidates), env, self.records, nested, self._example_sizes
        )

    def __call__(self, step: Launch, env: SizeEnv, nested: bool) -> list[Step]:
        """The step with what has been measured applied."""
        if not (self.full or step.free_warps):
            return [step]
        subject = self._subject(step, env, nested)
        by_name = {str(symbol): symbol for symbol in subject.symbols}
        measured = [
            (trial, found["times"])
            for found in self.records.get(subject.facts) or ()
            if (trial := subject.trial({by_name[name]: value for name, value in found["sizes"].items()}))
        ]
        return [buckets.decided(step, env, measured)]

    def measure(self, plan: Callable[[write.LaunchTuner, Contents], dict[str, Any]]) -> None:
        """Measures what is not on record. `plan` writes the whole plan with a given tuner."""
        device = self.records.device
        assert device is not None
        wanted: dict[Any, _Subject] = {}

        def probed(step: Launch, env: SizeEnv, nested: bool) -> list[Step]:
            subject = self._subject(step, env, nested)
            if not (self.full or step.free_warps) or self.records.get(subject.facts) is not None:
                return self(step, env, nested)
            first = wanted.setdefault(subject.facts, subject)
            return [_probe(list(wanted).index(subject.facts), subject), step] if first.needs_real_values else [step]

        contents = Contents()
        written = plan(probed, contents)
        self._compile(list(wanted.values()))
        if any(subject.needs_real_values for subject in wanted.values()):
            self._on_examples(written, contents, list(wanted.values()), device)
        for subject in (subject for subject in wanted.values() if not subject.needs_real_values):
            self.progress(f"tuning {subject.step.name}")
            trials = [trial for trial in subject.trials if len(trial.candidates) > 1]
            self.records.put(subject.facts, [subject.measure(t, t.made_up(device), t.point) for t in trials])

    def _compile(self, subjects: list[_Subject]) -> None:
        """All candidates compile side by side, and before any is timed."""
        self.progress("compiling candidates")
        with helpers.Pool() as pool:
            plan = PlanWriter(Binaries(self.records.target, pool), Contents())
            for subject in subjects:
                calls = {(t.index, name): t.launch(c) for t in subject.trials for name, (_, c) in t.candidates.items()}
                StepWriter(plan, subject.env, list(calls.values()), Table())

    def _on_examples(self, plan: dict[str, Any], contents: Contents, subjects: list[_Subject], device: str) -> None:
        found: list[dict[int, dict[str, Any]]] = [{} for _ in subjects]

        def probe(number: int, sizes: list[Any], values: list[torch.Tensor]) -> None:
            subject = subjects[number]
            trial = subject.trial(dict(zip(subject.symbols, sizes, strict=True)))
            if trial is None or len(trial.candidates) == 1:
                return
            for point, each in filter(None, [(trial.point, trial), warps.under_load(trial)]):
                bucket = int(value_at(buckets.size_of(subject.step, subject.env), point)).bit_length()
                if bucket not in found[number]:
                    self.progress(f"tuning {subject.step.name}")
                    found[number][bucket] = subject.measure(each, values, point)

        with tempfile.TemporaryDirectory() as folder:
            write.package(path := os.path.join(folder, "probed.ingot"), [plan], contents, [])
            model = load(path, device, host_ops={_PROBE: probe})
            calls = [(entry, example) for entry in self.entries for example in entry.arguments.examples]
            for index, (entry, example) in enumerate(calls):
                model.reset_state()
                model.manual_seed(0)
                if not _is_served(model, entry, example, device):
                    # It may need other entries to have run.
                    for other in (*calls[:index], *calls[index + 1 :], calls[index]):
                        _is_served(model, *other, device)
        for subject, results in zip(subjects, found, strict=True):
            if subject.needs_real_values:
                self.records.put(subject.facts, list(results.values()))


def _is_served(model: Model, entry: Entry, example: Example, device: str) -> bool:
    try:
        package.call(model, entry, example, device)
    except InputError:
        return False
    return True


def _probe(number: int, subject: _Subject) -> Host:
    """A call that shows the sizes, and every buffer of the launch as it is about to find them."""
    buffers = buffers_of(subject.step)
    sizes = [{"int" if symbol.is_integer else "float": Sized(symbol)} for symbol in subject.symbols]
    values = [
        {"operand": index, "dtype": "uint8", "sizes": [Sized(buffer.bytes)], "strides": [Sized(1)]}
        for index, buffer in enumerate(buffers)
    ]
    arguments = [{"int": Sized(number)}, {"list": sizes}, {"list": values}]
    return Host(_PROBE, subject.step.source, list(map(Operand, buffers)), arguments, 0, "")
