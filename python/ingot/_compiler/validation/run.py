"""Validates packages: on each example, and then on sequences of other calls, as far as the budget goes."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from ingot._base.source import outside_model
from ingot._compiler.eager import kernels, reference
from ingot._compiler.eager.budget import SHADOWED, Budget, Meter, Work
from ingot._compiler.eager.reference import Outcome, tensors_in
from ingot._compiler.eager.screen import Rehearsals, Stopped
from ingot._compiler.eager.values import MadeUp, Vary, example_at
from ingot._compiler.pipeline.programs import Programs
from ingot._compiler.triton.call import KernelCall
from ingot._compiler.validation import points
from ingot._compiler.validation.configs import ConfigScreen, Trials
from ingot._compiler.validation.examples import Examples, expected_of
from ingot._compiler.validation.judge import Case, Comparisons, Judge
from ingot._compiler.validation.package import Mismatch, Package
from ingot._compiler.validation.points import Point, Served, Wish, show
from ingot.errors import Error, ExportError, InputError

_VALUES = {Vary.EVERYTHING: "other values", Vary.FLOATS: "other floats", Vary.NOTHING: "the example's values"}
# A device other than the first runs a call only if that takes at most this share of what is left.
_SECOND_SHARE = 0.25


def user_launches(programs: Programs) -> list[KernelCall]:
    steps = (step for _, found in programs for program in found for step in program.trace.tape.launches())
    return [
        call
        for step in steps
        for _, call in step.paths
        if call and not kernels.is_ours(call, "ingot._compiler.kernels.")
    ]


def _has_nan(outcome: Outcome) -> bool:
    floats = (t for t in tensors_in([outcome.results, outcome.inputs]) if t.is_floating_point() and t.numel())
    return any((t.float() if t.itemsize == 1 else t).max().isnan() for t in floats)


@dataclasses.dataclass
class _Done:
    """A call that has run. Outcomes are kept only where something remains to decide."""

    case: Case
    screen: ConfigScreen
    expected: Outcome | None
    found: list[tuple[Package, Outcome | None, Comparisons]]


@dataclasses.dataclass
class _Sequence:
    """Calls from the first state. `packages` are those that have made all of them."""

    eager: reference.Session
    packages: list[Package]
    cases: list[Case] = dataclasses.field(default_factory=list)
    done: list[_Done] = dataclasses.field(default_factory=list)


class Validation:
    """`packages` has a GPU's first, and is empty where only the autotuners' configs can be compared."""

    def __init__(
        self,
        programs: Programs,
        packages: list[Package],
        examples: Examples,
        trials: Trials,
        progress: Callable[[str], None],
    ) -> None:
        self.left_out: list[str] = []
        self._packages, self._examples, self._trials, self._progress = packages, examples, trials, progress
        self._served = {entry.name: Served(list(map(Meter, found))) for entry, found in programs}
        self._subject = subject = programs[0][0].subject
        self._device = str(subject.launcher.device)
        on_gpu = any(device != "cpu" for device in (self._device, *(package.device for package in packages)))
        self._judge = Judge(on_gpu, any(p.random for _, found in programs for p in found), self._ran_with_shadows)
        self._state = {weight.name for weight in subject.weights if weight.state}
        self._stateful = bool(self._state or subject.state.memos or len(subject.state.phases) > 1)
        pointers = (pointer for call in user_launches(programs) for pointer in call.pointers())
        self._keep_repeats = any(pointer.type.lstrip("*k").startswith(("i", "u")) for pointer in pointers)
        self._budget = Budget(0.0)
        self._rehearsals = Rehearsals(self._budget)
        self._work: dict[Case, Work] = {}
        # By entry, the boldest values that may be valid.
        self._vary: dict[str, Vary] = collections.defaultdict(lambda: Vary.EVERYTHING)
        self._giving_nan: set[str] = set()
        self._seen: set[Any] = set()
        self._seeds = itertools.count()

    def run(self) -> None:
        """After the examples the entries take turns, so that each finds the state that another has left."""
        self._run_examples()
        forms = {(case.entry.name, case.example.inputs): case for case in reversed(self._examples.expected)}
        repeats = len(self._subject.state.phases) + 1 if self._stateful else 0
        lists = [points.wishes(case, self._served[name].meters, repeats) for (name, _), case in reversed(forms.items())]
        self._run([wish for turn in itertools.zip_longest(*lists) for wish in turn if wish])
        self._run([wish for found in lists for wish in points.around(found[1], self._trials.block_sizes)])
        self.left_out += self._trials.left_out()

    def _ran_with_shadows(self, case: Case) -> None:
        self._budget.left -= SHADOWED * sum(self._work[each].eager(self._device) for each in (*case.earlier, case))

    def _run_examples(self) -> None:
        """These run whatever they cost."""
        price, prices = 0.0, []
        for case, expected in self._examples.expected.items():
            served, point = self._served[case.entry.name], case.example.point
            work = self._work[case] = served.meter_for(case.example).at(point)
            price += work.eager(self._device) + sum(work.package(package.device) for package in self._packages)
            prices.append(work.eager(self._device) + sum(work.package(first.device) for first in self._packages[:1]))
            self._seen.add(points.key(case, point))
            if _has_nan(expected):
                self._giving_nan.add(case.entry.name)
            # Only tracing has given some of the state its names.
            if self._packages and (self._subject.state.stores.assigned or self._state - expected.state.keys()):
                expected = expected_of(case)
            for package in self._packages:
                self._progress(f"validating {case.where(package.device)}")
                package.restart()
                with self._subject.reach.restored():
                    got = [self._call(package, each) for each in (*case.earlier, case)][-1]
                package.settle(self._judge, case, got, package.compare(self._judge, case, got, expected), example=True)
        meters = [meter for served in self._served.values() for meter in served.meters]
        self._budget.grant(meters, price, min(prices, default=0), spent=-self._budget.left, on_gpu=self._judge.on_gpu)

    def _call(self, package: Package, case: Case) -> Outcome:
        made_up = isinstance(case.example, MadeUp)
        try:
            return package.call(case)
        except Error as error:
            if made_up and (isinstance(error, InputError) or "memory" in str(error)):
                raise Stopped(f"the package refuses it: {error}") from error
            branches = not made_up and "as at export" in str(error)
            hint = " If the examples take different branches on a value, use torch.cond." if branches else ""
            where = case.where(package.device)
            raise ExportError(f"validation could not run the package ({where}): {error}{hint}") from error

    def _run(self, wishes: list[Wish]) -> None:
        pending = collections.deque(wishes)
        while pending:
            for done in self._sequence(pending):
                self._settle(done)

    def _affordable(self, wish: Wish) -> tuple[Point, Work] | None:
        """The served sizes nearest to the wish that the budget allows, unless they have been run."""
        devices = [package.device for package in self._packages[:1]]
        name, found, cut = wish.case.entry.name, None, []
        for point, meter in self._served[name].near(wish.case.example, wish.point):
            if not wish.again and points.key(wish.case, point) in self._seen:
                break
            work = meter.at(point)
            price = work.eager(self._device) + sum(map(work.package, devices))
            if price <= self._budget.left * wish.share and all(map(work.fits, {self._device, *devices})):
                found = {dimension: point[dimension] for dimension in wish.point}, work
                break
            cut.append(f"{name}: {show(point) or 'other values'}, over the budget")
            if wish.instead and wish.instead != wish.point:
                self.left_out += cut
                return self._affordable(dataclasses.replace(wish, point=wish.instead))
        self.left_out += cut[:1]
        return found

    def _sequence(self, pending: collections.deque[Wish]) -> list[_Done]:
        """Runs calls from the first state until one is invalid or has no defined result, and so may leave any state."""
        for package in self._packages:
            package.restart()
        with outside_model(), reference.session(self._subject) as eager:
            sequence = _Sequence(eager, list(self._packages))
            while pending:
                if (found := self._affordable(wish := pending.popleft())) is None:
                    continue
                (point, work), name = found, wish.case.entry.name
                vary = max(wish.vary, self._vary[name])
                wish = Wish(wish.case, point, again=True, vary=vary)
                try:
                    self._prelude(sequence, wish.case)
                    sequence.done.append(self._one(sequence, wish, work))
                except Stopped as reason:
                    if self._stateful and sequence.done:
                        pending.appendleft(wish)
                    elif vary < Vary.NOTHING:
                        pending.appendleft(dataclasses.replace(wish, vary=Vary(vary + 1)))
                    else:
                        self.left_out.append(f"{name}: {show(point) or 'another call'}, since {reason}")
                    break
                self._vary[name] = min(vary, Vary.FLOATS)
                self._seen.add(points.key(wish.case, point))
                if self._stateful and sequence.done[-1].screen.unspecified:
                    break
        return sequence.done

    def _prelude(self, sequence: _Sequence, case: Case) -> None:
        """Runs the examples that this one needs before it, unless their entries have run."""
        for earlier in case.earlier:
            if all(other.entry is not earlier.entry for other in sequence.cases):
                screen = ConfigScreen(
                    self._rehearsals, earlier.most_ops(), resized=False, suspicious=bool(sequence.cases)
                )
                self._eagerly(sequence, earlier, screen)
                with sequence.eager.watched():
                    for package in sequence.packages:
                        self._call(package, earlier)

    def _eagerly(self, sequence: _Sequence, case: Case, screen: ConfigScreen) -> None:
        self._budget.left -= self._work[case].eager(self._device)
        try:
            sequence.eager.advance(case.entry.subject, case.example, screen)
        except Exception as error:
            screen.refuse_faults(case)
            reason = str(error).partition("\n")[0]
            raise Stopped(reason if isinstance(error, Stopped) else f"eager refuses it: {reason}") from error
        screen.refuse_faults(case)
        sequence.cases.append(case)

    def _one(self, sequence: _Sequence, wish: Wish, work: Work) -> _Done:
        entry, example = wish.case.entry, wish.case.example
        given = example, wish.point, wish.vary, next(self._seeds)
        made = example_at(*given, keep_repeats=self._keep_repeats)
        if self._served[entry.name].meter(made) is None:
            made = example_at(*given, keep_repeats=self._keep_repeats, keep_scalars=True)
        title = " at ".join(filter(None, (_VALUES[wish.vary], show(wish.point))))
        case = Case(entry, made, title, list(sequence.cases) if self._stateful else [])
        self._progress(f"validating {entry.name} on {title}")
        self._work[case] = work
        moved = [dimension for dimension, n in made.point.items() if n != example.point[dimension]]
        promised = all(dimension.promised for dimension in moved)
        most = wish.case.most_ops()
        screen = ConfigScreen(
            self._rehearsals, most, bool(moved), promised, made.stretched, made.repeated, trials=self._trials
        )
        self._eagerly(sequence, case, screen)
        expected = sequence.eager.outcome()
        case.ops = expected.ops
        # NaN would hide every other difference, unless a config has made it.
        avoidable = wish.vary < Vary.NOTHING and entry.name not in self._giving_nan and not screen.suspects
        if avoidable and _has_nan(expected):
            raise Stopped("eager gives NaN")
        found = []
        for package in list(sequence.packages):
            price = work.package(package.device)
            cheap = price <= _SECOND_SHARE * self._budget.left and work.fits(package.device)
            if package is not self._packages[0] and not cheap:
                package.findings.left_out.append(f"{entry.name}: {title}, over the budget")
                if self._stateful:
                    sequence.packages.remove(package)
                continue
            self._budget.left -= price
            with sequence.eager.watched():
                got = self._call(package, case)
            found.append(
                (package, got if self._judge.random else None, package.compare(self._judge, case, got, expected))
            )
        return _Done(case, screen, expected if screen.suspects else None, found)

    def _settle(self, done: _Done) -> None:
        case, unspecified = done.case, done.screen.unspecified
        if done.expected is not None and not unspecified:
            self.left_out += done.screen.try_suspects(self._judge, case, done.expected)
        for package, got, found in done.found:
            try:
                package.settle(self._judge, case, got, found, example=False)
            except Mismatch:
                if not unspecified:
                    raise
                package.findings.left_out.append(f"{case.entry.name}: {case.title}, since {unspecified}")
