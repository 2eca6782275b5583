"""How far a result is from the reference, and how far rounding can explain."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from ingot.capture.tape import Op, Tape

# By the bytes of the narrowest float in the model. A GPU's fp32 `tl.dot` rounds to TF32, hence the wide fp32 bound.
_TOLERANCE = {1: 0.25, 2: 0.05, 4: 0.003, 8: 1e-6}
# One element may be this many times further off than the whole.
_ELEMENT_FACTOR = 5
# Results that cancel to nearly nothing keep the rounding error of terms of about this size.
_SMALLEST_SCALE = 0.01


@dataclasses.dataclass(frozen=True)
class Difference:
    """`relative` is the norm of the difference over that of the reference. `problem` is empty when acceptable."""

    largest: float = 0.0
    relative: float = 0.0
    problem: str = ""


def tolerance(tape: Tape) -> float:
    values = [*tape.owned, *(v for record in tape.records if isinstance(record, Op) for v in record.results if v)]
    return max((_TOLERANCE[v.layout.dtype.itemsize] for v in values if v.layout.dtype.is_floating_point), default=0.0)


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"


def difference(got: Any, expected: Any, allowed: float, device: torch.device | str = "cpu") -> Difference:
    got, expected = (
        torch.as_tensor(x, dtype=torch.float64 if isinstance(x, float) else None).to(device) for x in (got, expected)
    )
    if got.dtype != expected.dtype or got.shape != expected.shape:
        return Difference(math.inf, math.inf, f"it is {_describe(got)}, where eager gives {_describe(expected)}")
    if got.numel() == 0:
        return Difference()
    if not (got.is_floating_point() or got.is_complex()):
        # An index or a comparison that comes from floats may fall the other way at a near tie.
        wrong = int((got != expected).sum())
        problem = f"{wrong} of {got.numel()} elements differ" if wrong > allowed * got.numel() else ""
        return Difference(float((got.double() - expected.double()).abs().max()), wrong / got.numel(), problem)
    got, expected = (torch.view_as_real(x).double() if x.is_complex() else x.double() for x in (got, expected))
    finite = got.isfinite() & expected.isfinite()
    if wrong := int((~finite & (got != expected) & ~(got.isnan() & expected.isnan())).sum()):
        return Difference(math.inf, math.inf, f"{wrong} of {got.numel()} elements differ in being NaN or infinite")
    error, size = (torch.where(finite, x, 0).abs() for x in (got - expected, expected))
    largest = float(error.max())
    relative = float(error.norm()) / max(float(size.norm()), _SMALLEST_SCALE * math.sqrt(got.numel()))
    if relative <= allowed and largest <= _ELEMENT_FACTOR * allowed * max(float(size.max()), _SMALLEST_SCALE):
        return Difference(largest, relative)
    return Difference(
        largest,
        relative,
        f"the largest error is {largest:.3g}, and the relative error {relative:.3g} (allowed: {allowed:g})",
    )
