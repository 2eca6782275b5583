"""Runs each example eagerly, ahead of tracing. That lets the model's autotuners measure on real values too."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from ingot._base.source import failing_line, outside_model
from ingot._compiler.eager import reference
from ingot._compiler.eager.reference import Outcome
from ingot._compiler.eager.screen import Bounded
from ingot._compiler.pipeline.entries import Entry
from ingot._compiler.validation.judge import Case
from ingot.errors import ExportError


def expected_of(case: Case) -> Outcome:
    with outside_model(), reference.session(case.entry.subject) as eager:
        for each in (*case.earlier, case):
            eager.advance(each.entry.subject, each.example, Bounded())
        outcome = eager.outcome()
    case.ops = outcome.ops
    return outcome


@dataclasses.dataclass
class Examples:
    """`failure` says why some example has no outcome."""

    expected: dict[Case, Outcome] = dataclasses.field(default_factory=dict)
    failure: ExportError | None = None

    def cases(self, entries: list[Entry]) -> list[Case]:
        """One for each example, in their order. After `run`, each has the calls that must come before it."""
        known = {(id(case.entry), case.title): case for case in self.expected}
        found = (Case(e, x, f"example {i}") for e in entries for i, x in enumerate(e.arguments.examples))
        return [known.get((id(case.entry), case.title), case) for case in found]

    def run(self, entries: list[Entry], progress: Callable[[str], None]) -> None:
        """An entry that fails as the first call, such as decoding with no prompt, is tried after the others."""
        waiting = self.cases(entries)
        errors: dict[Case, Exception] = {}
        preludes: list[list[Case]] = [[]]
        for prelude in preludes:
            for case in list(waiting):
                if any(earlier.entry is case.entry for earlier in prelude):
                    continue
                progress(f"running {case.entry.name} eagerly")
                case.earlier = prelude
                try:
                    self.expected[case] = expected_of(case)
                except Exception as error:
                    errors.setdefault(case, error)
                else:
                    waiting.remove(case)
                    preludes.append([*prelude, case])
        if waiting:
            cause = errors[waiting[0]]
            line = failing_line(cause) or "the model"
            self.failure = ExportError(f"{line}: the model fails on its example: {type(cause).__name__}: {cause}")
            self.failure.__cause__ = cause
