"""What `ingot.export` returns."""

from __future__ import annotations

import dataclasses


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


@dataclasses.dataclass(frozen=True)
class TargetReport:
    """`kernels` names each compiled kernel. The errors are those on the examples, or None if nothing was compared.

    `calls` describes each call that was validated, `left_out` each that was not, and `not_compared` each output or
    state that was not compared in full.
    """

    kernels: tuple[str, ...]
    variants: int
    steps: int
    executed: bool
    max_error: float | None
    relative_error: float | None
    calls: tuple[str, ...]
    left_out: tuple[str, ...]
    not_compared: tuple[str, ...]

    def _validated(self) -> str:
        if not self.executed:
            return "not executed"
        error = "not compared" if self.max_error is None else f"largest error {self.max_error:.2g}"
        return f"{error}; {_counted(len(self.calls), 'call')} validated"


@dataclasses.dataclass(frozen=True)
class Report:
    """`sizes` gives the least and greatest value that runs, by name; None is no bound.

    `checks` has each condition on values that can refuse a later call. `stages` has the seconds that each took.
    `lifted` names the model's own kernels that were compiled with the ops around them, and `not_lifted` says of each
    other why it was not. A kernel with several launches may be in both.
    """

    path: str
    bytes: int
    targets: dict[str, TargetReport]
    sizes: dict[str, tuple[int | None, int | None]]
    notes: tuple[str, ...]
    seconds: float
    checks: tuple[str, ...]
    stages: dict[str, float]
    lifted: tuple[str, ...]
    not_lifted: dict[str, str]

    @property
    def kernels(self) -> tuple[str, ...]:
        """The kernels of the first target."""
        return next(iter(self.targets.values())).kernels

    @property
    def max_error(self) -> float | None:
        """The largest absolute difference from eager on the examples, or None if nothing was compared."""
        return max((t.max_error for t in self.targets.values() if t.max_error is not None), default=None)

    def __str__(self) -> str:
        lines = [f"{self.path}: {self.bytes / 1e6:,.2f} MB, exported in {self.seconds:.1f} s"]
        for name, target in self.targets.items():
            counts = (len(target.kernels), "kernel"), (target.variants, "variant"), (target.steps, "step")
            lines.append(
                f"  {name}: {', '.join(_counted(*count) for count in counts)} in the first; {target._validated()}"
            )
            lines += [f"    not validated: {text}" for text in target.left_out]
        for name, (low, high) in self.sizes.items():
            span = f"{'any' if low is None else low} to {'any' if high is None else high}"
            lines.append(f"  {name}: {'any' if low is None and high is None else span}")
        lines += [f"  lifted: {', '.join(self.lifted)}"] if self.lifted else []
        lines += [f"  not lifted: {name}, since {reason}" for name, reason in self.not_lifted.items()]
        lines += [f"  each call checks: {check}" for check in self.checks]
        return "\n".join([*lines, *(f"  note: {note}" for note in self.notes)])
