"""A written package on one device, and what validation has found of it."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from ingot._compiler.capture import objects
from ingot._compiler.capture.arguments import Example
from ingot._compiler.capture.trees import flatten_result
from ingot._compiler.eager.compare import Comparison
from ingot._compiler.eager.reference import Outcome, copy_of
from ingot._compiler.pipeline.entries import Entry
from ingot._compiler.pipeline.manifest import PHASE
from ingot._compiler.validation.judge import RANDOM, Case, Comparisons, Judge, parts
from ingot._runtime.host import EVERY_OP
from ingot.errors import ExportError
from ingot.model import load

# A draw from few values may come out the same for several seeds.
_SEEDS = 8


class Mismatch(ExportError):
    def __init__(self, problem: str, case: Case, device: str) -> None:
        super().__init__(f"{problem} ({case.where(device)})")
        self.case, self.device = case, device


@dataclasses.dataclass
class Findings:
    """The errors are those on the examples, and None until something has been compared."""

    largest: float | None = None
    relative: float | None = None
    calls: list[str] = dataclasses.field(default_factory=list)
    left_out: list[str] = dataclasses.field(default_factory=list)
    not_compared: list[str] = dataclasses.field(default_factory=list)


def call(model: Any, entry: Entry, example: Example, device: str) -> Outcome:
    inputs = [copy_of(leaf, torch.device(device)) for leaf in example.leaves]
    args, kwargs = example.arrange(inputs)
    results: list[Any] = []
    flatten_result(objects.reporting(model.entry(entry.name))(*args, **kwargs), results)
    state = {name: torch.from_dlpack(value) for name, value in model.state_dict().items() if name != PHASE}
    return Outcome(results, inputs, state)


class Package:
    def __init__(self, path: str, weights: str | None, device: str) -> None:
        self.device, self.findings = device, Findings()
        # Nothing else knows of a draft, so it stays as it is.
        self._model = load(path, device, weights=weights, host_ops=EVERY_OP, map_weights=True)

    def restart(self, seed: int = 0) -> None:
        self._model.reset_state()
        self._model.manual_seed(seed)

    def call(self, case: Case) -> Outcome:
        return call(self._model, case.entry, case.example, self.device)

    def _note(self, case: Case, name: str, reason: str) -> None:
        self.findings.not_compared.append(f"{name} of entry {case.entry.name!r} {reason}")

    def compare(self, judge: Judge, case: Case, got: Outcome, expected: Outcome) -> Comparisons:
        if len(got.results) != len(expected.results):
            raise Mismatch("the package and eager give different numbers of outputs", case, self.device)
        # What eager has not written must have kept its first value.
        weights, assigned = case.entry.subject.weights, case.entry.subject.state.stores.assigned
        first = {w.name: w.tensor for w in weights if w.name in got.state and w not in assigned}
        return judge.compare(case, got, dataclasses.replace(expected, state=first | expected.state))

    def settle(self, judge: Judge, case: Case, got: Outcome | None, found: Comparisons, *, example: bool) -> None:
        """Raises unless rounding explains what is still open. The package is left in any state."""
        if got is not None and judge.random:
            self._drop_random(case, parts(got, case.entry), found)
        verdict, findings = judge.settle(case, found), self.findings
        if verdict.problem:
            raise Mismatch(verdict.problem, case, self.device)
        for name, comparison in found.items():
            if name in verdict.doubts:
                self._note(case, name, verdict.doubts[name])
            elif example and 0 in comparison.shape and name.startswith("output"):
                self._note(case, name, f"is empty in {case.title}, so nothing was compared there")
            elif example and (comparison.largest or not name.startswith("input")):
                findings.largest = max(findings.largest or 0.0, comparison.largest)
                findings.relative = max(findings.relative or 0.0, comparison.relative)
        findings.calls.append(f"{case.entry.name}: {case.title}")

    def _drop_random(self, case: Case, got: dict[str, Any], found: Comparisons) -> None:
        """A part whose dtype or sizes are wrong stays, unless the draw decides those."""
        for seed in range(1, _SEEDS + 1):
            self.restart(seed)
            with case.entry.subject.reach.restored():
                again = parts([self.call(each) for each in (*case.earlier, case)][-1], case.entry)
            for name in list(found):
                redrawn = Comparison(again[name], got[name])
                if redrawn.is_open and (redrawn.other_form or not found[name].other_form):
                    self._note(case, name, RANDOM)
                    del found[name]
            if not any(comparison.is_open for comparison in found.values()):
                return
