"""Decides whether two outcomes of a call agree. Eager runs again, with shadows, only while some row is in doubt."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from ingot._base.source import outside_model
from ingot._compiler.capture.arguments import Example
from ingot._compiler.eager import reference
from ingot._compiler.eager.compare import Comparison
from ingot._compiler.eager.reference import Outcome
from ingot._compiler.eager.screen import Rehearsals
from ingot._compiler.pipeline.entries import Entry
from ingot._compiler.validation.shadow import Shadows

# Before a refusal, eager runs this many times, or the fewer where the error is far too large and nothing is tied.
_RUNS, _FEW_RUNS, _HOPELESS = 18, 4, 4
# An own error above this comes from a cancellation or a tie, and says nothing of other values.
_LARGEST_USUAL = 0.1
# Eager's own error where it cannot be found, as for want of memory.
_ASSUMED = 0.05
RANDOM = "is random, so its numbers were not compared"

Comparisons = dict[str, Comparison]


@dataclasses.dataclass(eq=False)
class Case:
    """A call that follows `earlier` ones from the first state. `ops` counts the steps that eager took."""

    entry: Entry
    example: Example
    title: str
    earlier: list[Case] = dataclasses.field(default_factory=list)
    ops: int = 0

    def calls(self) -> list[reference.Call]:
        return [(case.entry.subject, case.example) for case in (*self.earlier, self)]

    def where(self, device: str = "") -> str:
        after = (
            f"after {'; '.join(f'{case.entry.name}: {case.title}' for case in self.earlier)}" if self.earlier else ""
        )
        return ", ".join(filter(None, (f"entry {self.entry.name!r}", self.title, device and f"on {device}", after)))

    def most_ops(self) -> int:
        """How many steps its calls may take on slightly other values."""
        return 4 * sum(case.ops for case in (*self.earlier, self)) + 1000


def parts(outcome: Outcome, entry: Entry) -> dict[str, Any]:
    found = {f"output {index}": leaf for index, leaf in enumerate(outcome.results)}
    inputs = zip(entry.arguments.names, outcome.inputs, strict=True)
    found |= {f"input {name!r}": leaf for name, leaf in inputs if isinstance(leaf, torch.Tensor)}
    return found | {f"state {name!r}": tensor for name, tensor in outcome.state.items()}


@dataclasses.dataclass
class Verdict:
    """`problem` says what rounding cannot explain. `doubts` says, by part, why one was not fully compared."""

    problem: str = ""
    doubts: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Judge:
    """`on_gpu` says that one of the outcomes may come from a GPU, and `random` that some entry draws numbers."""

    on_gpu: bool
    random: bool = False
    # Is told of each case for which eager runs again.
    ran: Callable[[Case], None] = lambda case: None
    # With no budget: these runs stand between a right package and its refusal.
    _rehearsals: Rehearsals = dataclasses.field(default_factory=Rehearsals)
    _usual: dict[tuple[str, Any, str], float] = dataclasses.field(default_factory=dict)

    def compare(self, case: Case, got: Outcome, expected: Outcome) -> Comparisons:
        theirs = parts(expected, case.entry)
        return {
            name: Comparison(value, theirs[name], self._usual.get((case.entry.name, case.example.inputs, name), 0.0))
            for name, value in parts(got, case.entry).items()
            if name in theirs
        }

    def settle(self, case: Case, found: Comparisons, *, blanks: bool = True) -> Verdict:
        """With `blanks`, memory that nothing writes explains a difference too."""
        verdict, met_ties = Verdict(), False
        for number in range(_RUNS):
            doubtful = {name: c for name, c in found.items() if c.is_open and name not in verdict.doubts}
            if not doubtful or (number >= _FEW_RUNS and not met_ties and _hopeless(doubtful)):
                break
            shadows = Shadows(self._rehearsals, case.most_ops(), number, on_gpu=self.on_gpu)
            if blanks and number % 2:
                shadows.blank = 0.0
            try:
                again, precise = self._run(case, shadows, number)
            except Exception as error:
                if number > 0:
                    # A tie that was turned has led to an invalid index, or the noise to a failed check.
                    continue
                reason = str(error).partition("\n")[0]
                for name, comparison in doubtful.items():
                    comparison.assume(_ASSUMED)
                    if not comparison.is_open:
                        verdict.doubts[name] = f"was only roughly compared, as eager's own error is unknown: {reason}"
                break
            met_ties |= shadows.met_ties
            for name in (name for name in doubtful if name in precise):
                comparison = doubtful[name]
                if number == 0 and not comparison.is_repeated_by(again[name], precise[name]):
                    if not self.random:
                        return Verdict(f"{name} differs from eager, which itself gives another value in each run")
                    verdict.doubts[name] = RANDOM
                    continue
                comparison.explain(precise[name])
                if number == 0 and comparison.usual <= _LARGEST_USUAL:
                    self._usual[case.entry.name, case.example.inputs, name] = comparison.usual
        for name, comparison in found.items():
            if comparison.is_open and name not in verdict.doubts:
                return Verdict(f"{name} differs from eager: {comparison.problem}")
            if comparison.excused:
                verdict.doubts[name] = "was not compared where a tie or rounding decides it, or nothing writes it"
        return verdict

    def _run(self, case: Case, shadows: Shadows, number: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """The parts as eager gives them this time, and their shadows. The first run has another seed."""
        self.ran(case)
        with outside_model(), reference.session(case.entry.subject, seed=int(number == 0)) as eager:
            for subject, example in case.calls():
                eager.advance(subject, example, shadows)
            return parts(eager.outcome(), case.entry), parts(eager.outcome(shadows.memory.value), case.entry)


def _hopeless(doubtful: Comparisons) -> bool:
    return any(comparison.excess > _HOPELESS for comparison in doubtful.values())
