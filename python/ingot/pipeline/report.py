"""What `ingot.export` returns."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class TargetReport:
    """`kernels` names each compiled kernel. The errors are None unless the target was `executed` at export."""

    kernels: tuple[str, ...]
    variants: int
    steps: int
    executed: bool
    max_error: float | None
    relative_error: float | None


@dataclasses.dataclass(frozen=True)
class Report:
    """`sizes` gives the least and greatest value that runs, by name; None is no bound."""

    path: str
    bytes: int
    targets: dict[str, TargetReport]
    sizes: dict[str, tuple[int | None, int | None]]
    notes: tuple[str, ...]
    seconds: float

    @property
    def kernels(self) -> tuple[str, ...]:
        """The kernels of the first target."""
        return next(iter(self.targets.values())).kernels

    @property
    def max_error(self) -> float | None:
        """The largest absolute difference from eager on the examples, or None if no target was executed."""
        return max((t.max_error for t in self.targets.values() if t.max_error is not None), default=None)

    def __str__(self) -> str:
        lines = [f"{self.path}: {self.bytes / 1e6:,.2f} MB, exported in {self.seconds:.1f} s"]
        for name, target in self.targets.items():
            checked = f"largest error {target.max_error:.2g}" if target.executed else "not executed"
            counts = f"{len(target.kernels)} kernels, {target.variants} variants, {target.steps} steps in the first"
            lines.append(f"  {name}: {counts}; {checked}")
        for name, (low, high) in self.sizes.items():
            span = f"{'any' if low is None else low} to {'any' if high is None else high}"
            lines.append(f"  {name}: {'any' if low is None and high is None else span}")
        return "\n".join([*lines, *(f"  note: {note}" for note in self.notes)])
