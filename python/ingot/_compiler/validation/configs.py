"""Finds autotuners whose configs give different results, since a package runs a config where it was never measured.

Each launch is tried with other configs, on copies. Those may differ and both be right, as with partial sums that
the model adds up. So a difference only makes a suspect, and the whole model then runs with that config.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ingot._base.source import outside_model, user_line
from ingot._compiler.capture.weights import memory_of
from ingot._compiler.eager import kernels, reference
from ingot._compiler.eager.budget import launch_price
from ingot._compiler.eager.compare import Comparison
from ingot._compiler.eager.reference import Outcome, unseen
from ingot._compiler.eager.screen import Rehearsals, Screen, Stopped, signature
from ingot._compiler.triton.call import KernelCall, specialize
from ingot._compiler.triton.compiler import is_steered
from ingot._compiler.triton.eager import EagerLauncher
from ingot._compiler.validation.judge import Case, Judge
from ingot.errors import DeviceError, ExportError

# Besides those in the package, so many configs of one launch are tried.
_OTHERS = 4
# Two configs whose results are within this many units in the last place are no suspects.
_ROUNDING = 4


def describe(config: Any) -> str:
    return ", ".join(f"{name}={value}" for name, value in config.kwargs.items())


def block_sizes(config: Any) -> list[int]:
    return [value for value in config.kwargs.values() if type(value) is int and value > 1]


class Disagreement(ExportError):
    def __init__(self, suspect: Suspect, where: str, problem: str) -> None:
        super().__init__(
            f"{suspect.source}: the autotuner's configs of kernel {suspect.kernel} disagree ({where}). With "
            f"{describe(suspect.config)} in place of {describe(suspect.usual)}, {problem}. A package runs a config at "
            "sizes where it was not measured, so each must be right at every size. Drop the wrong one there with "
            "early_config_prune, or narrow the range."
        )


@dataclasses.dataclass(frozen=True)
class Suspect:
    """`fault` is set where one of the two configs reaches out of bounds and the other does not."""

    tuner: Any
    kernel: str
    source: str
    usual: Any
    config: Any
    fault: str = ""


@dataclasses.dataclass
class Trials:
    """What the calls of one export have found. `packaged` has the constants of each kernel in the package."""

    packaged: list[tuple[str, set[str]]]
    tried: set[Any] = dataclasses.field(default_factory=set)
    block_sizes: set[int] = dataclasses.field(default_factory=set)
    # By kernel, the configs that were compared somewhere, and all of them.
    compared: dict[str, set[str]] = dataclasses.field(default_factory=dict)
    offered: dict[str, set[str]] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(plans: Iterable[dict[str, Any]]) -> Trials:
        found = (kernel for plan in plans for kernel in plan["kernels"])
        return Trials([(kernel["name"], set(kernel.get("config", "").split(", "))) for kernel in found])

    def is_packaged(self, kernel: str, config: Any) -> bool:
        wanted = {f"{name}={value}" for name, value in config.kwargs.items()}
        return any(kernel in name and wanted <= constants for name, constants in self.packaged)

    def candidates(self, kernel: str, usual: Any, configs: list[Any]) -> list[Any]:
        """Those in the package, and then those with the largest and the smallest value of each constant."""
        distinct = list({describe(c): c for c in reversed(configs) if c.kwargs != usual.kwargs}.values())
        distinct.sort(key=lambda config: -math.prod(block_sizes(config)))
        names = dict.fromkeys(n for config in distinct for n, value in config.kwargs.items() if type(value) is int)
        ends = [pick(distinct, key=lambda c: c.kwargs.get(name, 0)) for pick in (max, min) for name in names]
        others = list({id(config): config for config in (*ends, *distinct)}.values())
        return [c for rank, c in enumerate(others) if rank < _OTHERS or self.is_packaged(kernel, c)]

    def left_out(self) -> list[str]:
        counts = {name: len(every - self.compared.get(name, set())) for name, every in self.offered.items()}
        return [f"{missed} configs of kernel {name}" for name, missed in counts.items() if missed]


@dataclasses.dataclass
class ConfigScreen(Screen):
    """Notes its `suspects`. With `forced`, it runs that suspect's config instead, wherever that is not pruned."""

    trials: Trials | None = None
    forced: Suspect | None = None
    suspects: dict[tuple[int, int], Suspect] = dataclasses.field(default_factory=dict)

    def choose(
        self, launcher: EagerLauncher, tuner: Any, key: Any, configs: list[Any], calls: Callable[[Any], Any]
    ) -> Any:
        forced = self.forced
        if forced and forced.tuner is tuner and forced.config in configs and launcher.fits(calls(forced.config)):
            return forced.config
        usual = super().choose(launcher, tuner, key, configs, calls)
        if self.trials is not None and len(configs) > 1:
            self._try(self.trials, launcher, tuner, usual, configs, calls)
        return usual

    def _try(
        self,
        trials: Trials,
        launcher: EagerLauncher,
        tuner: Any,
        usual: Any,
        configs: list[Any],
        calls: Callable[[Any], Any],
    ) -> None:
        call, budget = calls(usual)[-1], self.rehearsals.budget
        trials.block_sizes.update(size for config in configs for size in block_sizes(config))
        trials.offered.setdefault(call.name, set()).update(describe(c) for c in configs if c.kwargs != usual.kwargs)
        with unseen():
            candidates, seen = trials.candidates(call.name, usual, configs), signature(call)
            if not candidates or seen in trials.tried or launch_price(call, launcher.device.type) > budget.left:
                return
            self.check_loops(call)
            # There the other configs compile quickly, and an access that is out of bounds does no harm.
            on_cpu = not launcher.target.is_cpu and self.rehearsals.can_take(call)
            expected = self._written(launcher, call, on_cpu)
            if expected is None and on_cpu:
                expected = self._written(launcher, call, on_cpu := False)
        trials.tried.add(seen)
        for config in candidates if expected is not None else ():
            candidate = calls(config)[-1]
            with unseen():
                quick = on_cpu or launcher.target.is_cpu or launcher.has_compiled(candidate)
                if not quick or (got := self._written(launcher, candidate, on_cpu)) is None:
                    continue
                trials.compared.setdefault(call.name, set()).update(map(describe, (usual, config)))
                fault = ""
                if isinstance(got, str) or isinstance(expected, str):
                    faulty, text = (config, got) if isinstance(got, str) else (usual, expected)
                    # Where values steer the kernel, it is they that may be at fault.
                    alone = type(got) is not type(expected) and not is_steered(specialize(call))
                    if not (alone and trials.is_packaged(call.name, faulty)):
                        continue
                    fault = f"{describe(faulty)} fails: {text}"
                elif _agree(got, expected):
                    continue
            self.suspects[id(tuner), id(config)] = Suspect(tuner, call.name, user_line(), usual, config, fault)

    def refuse_faults(self, case: Case) -> None:
        for suspect in self.suspects.values():
            if suspect.fault:
                raise Disagreement(suspect, case.where(), suspect.fault)

    def try_suspects(self, judge: Judge, case: Case, expected: Outcome) -> list[str]:
        """Runs the whole model with each, and raises if it gives another result. Says which could not be run."""
        left_out = []
        for suspect in self.suspects.values():
            # The budget may not excuse a suspect.
            screen = ConfigScreen(Rehearsals(), case.most_ops(), self.resized, self.promised)
            try:
                with outside_model(), reference.session(case.entry.subject) as eager:
                    for subject, example in case.calls():
                        screen.forced = suspect if example is case.example else None
                        eager.advance(subject, example, screen)
                    got = eager.outcome()
            except (Stopped, torch.OutOfMemoryError) as reason:
                left_out.append(f"a config of kernel {suspect.kernel} that may differ, since {reason}")
                continue
            except Exception as error:
                raise Disagreement(suspect, case.where(), f"the model fails: {error}") from error
            if problem := judge.settle(case, judge.compare(case, got, expected), blanks=False).problem:
                raise Disagreement(suspect, case.where(), problem)
        return left_out

    def _written(self, launcher: EagerLauncher, call: KernelCall, on_cpu: bool) -> Any:
        """What the call leaves in each memory that it may write, or its fault. None if it cannot run here."""
        try:
            keys = {memory_of(tensor): tensor for tensor in launcher.written(call)}
            if on_cpu:
                return {key: copy for key, copy in self.rehearsals.run(call).items() if key in keys}
            if not launcher.target.is_cpu:
                self.check_bounds(call)
            self.rehearsals.budget.left -= launch_price(call, launcher.device.type)
            copies = {key: kernels.whole(tensor).clone() for key, tensor in keys.items()}
            launcher.launch(kernels.redirected(call, copies))
        except DeviceError as error:
            return str(error)
        except Exception:
            return None
        return copies


def _agree(got: dict[int, torch.Tensor], expected: dict[int, torch.Tensor]) -> bool:
    def near(a: torch.Tensor, b: torch.Tensor) -> bool:
        return not Comparison(a, b, _ROUNDING * torch.finfo(b.dtype).eps / 8 if b.is_floating_point() else 0).is_open

    return got.keys() == expected.keys() and all(near(got[key], expected[key]) for key in got)
