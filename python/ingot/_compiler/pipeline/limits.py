"""Finds the declared sizes at which a written plan would pass a limit of the runtime or of the device."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import sympy
import torch

from ingot import _core
from ingot._compiler.capture.shapes import Dimension
from ingot._compiler.pipeline.programs import Programs
from ingot._compiler.plan.emit import NESTED, Json
from ingot._compiler.sizes.space import Range, Space
from ingot._compiler.triton.targets import Target
from ingot.errors import ExportError

_MOST_BLOCKS = (2**31 - 1, 65535, 65535)
_MOST_AMD_THREADS = 2**32 - 1
_MOST_MAPPED = 2**32
# No device holds a larger tensor, so sizes that need one fail for want of memory, whatever the limits are.
_MOST_BYTES = 2**38
_POINTS = 2048
_NARROW = {f"{sign[0]}{bits}": np.iinfo(f"{sign}{bits}") for sign in ("int", "uint") for bits in (8, 16, 32)}

# The points at which something fails, what it is, and the expression whose value shows it.
Failure = tuple[Any, str, int | None]


class _Variant:
    def __init__(self, variant: Json, kernels: list[Json], target: Target, points: dict[str, np.ndarray]) -> None:
        self._variant, self._kernels, self._target = variant, kernels, target
        known = [
            points.get(s["name"]) if s["source"]["kind"] in ("size", "scalar") else None for s in variant["symbols"]
        ]
        results = _core.evaluate(variant["exprs"], known, range(len(variant["exprs"])))
        # A value is None if it needs one that only the run knows.
        self.values = [value for value, _ in results]
        self._valid = [np.asarray(valid) for _, valid in results]

    def _holds(self, index: int | None) -> Any:
        """Where a condition holds. One that needs a value of the run may hold anywhere."""
        value = None if index is None else self.values[index]
        return np.True_ if value is None else np.not_equal(value, 0)

    def _outside(self, index: int, low: int, high: int) -> Any:
        value = self.values[index]
        return np.False_ if value is None else (value < low) | (value > high)

    def _overflows(self, where: Any, source: str, indices: list[int]) -> Iterator[Failure]:
        for index in indices:
            yield where & ~self._valid[index], f"{source or 'the model'}: a number does not fit 64 bits", None

    def _fits_memory(self) -> Any:
        variant = self._variant
        fits: Any = np.True_
        tensors = [item for item in (*variant["inputs"], *variant["outputs"]) if item["kind"] == "tensor"]
        products = [(t["sizes"], getattr(torch, t["dtype"], torch.uint8).itemsize) for t in tensors]
        for factors, item in [*products, *(([b["bytes"]], 1) for b in variant["buffers"] if b["kind"] == "temp")]:
            values = [value for index in factors if (value := self.values[index]) is not None]
            fits &= functools.reduce(np.multiply, values, np.float64(item)) <= _MOST_BYTES
            fits &= functools.reduce(np.logical_and, (self._valid[index] for index in factors), np.True_)
        return fits

    def failures(self) -> Iterator[Failure]:
        where = self._fits_memory()
        for guard in self._variant["guards"]:
            yield from self._overflows(where, guard["source"], [guard["condition"]])
            where = where & self._holds(guard["condition"])
        yield from self._block(self._variant["steps"], where)
        yield from self._overflows(where, "", [item["value"] for item in self._variant["outputs"] if "value" in item])

    def _block(self, steps: list[Json], where: Any) -> Iterator[Failure]:
        for step in steps:
            decided = step["op"] == "branch" and self.values[step["condition"]] is not None
            for field in (field for field in NESTED if field in step):
                taken = self._holds(step["condition"]) == (field == "then") if decided else True
                yield from self._block(step[field], where & taken)
            if step["op"] == "launch":
                yield from self._launch(step, where)

    def _launch(self, step: Json, left: Any) -> Iterator[Failure]:
        label = f"{step['source'] or 'the model'}: kernel {step['name']}"
        for alternative in step["alternatives"]:
            where = left & self._holds(alternative.get("when"))
            if "kernel" in alternative:
                yield from self._kernel(alternative, where, label)
            left = left & ~where
        yield left, f"{label} has no specialization that compiles", None

    def _kernel(self, launch: Json, where: Any, label: str) -> Iterator[Failure]:
        kernel, limits = self._kernels[launch["kernel"]], list(_MOST_BLOCKS)
        limits[0] //= kernel.get("cluster", 1)
        if self._target.name.startswith("gfx"):
            limits[0] = min(limits[0], _MOST_AMD_THREADS // int(np.ravel(kernel["threads"])[0]))
        yield from self._overflows(where, label, launch["grid"])
        for index in launch["grid"]:
            where = where & self._holds(index)
        for axis, (index, limit) in enumerate(zip(launch["grid"], limits, strict=True)):
            yield (
                where & self._outside(index, 0, limit),
                f"{label} may have 0 to {limit} blocks on grid axis {axis}",
                index,
            )
        for number, (argument, kind) in enumerate(zip(launch["args"], kernel["params"], strict=True)):
            for index in (argument or {}).get("sizes", ()):
                yield where & self._outside(index, 0, _MOST_MAPPED), f"{label} may describe sizes up to 2**32", index
            if (index := (argument or {}).get("value")) is not None:
                yield from self._overflows(where, label, [index])
                if kind in _NARROW:
                    outside = self._outside(index, _NARROW[kind].min, _NARROW[kind].max)
                    yield where & outside, f"{label} takes an {kind} as argument {number}", index


def _points(variant: Json, examples: dict[Dimension, int]) -> dict[str, np.ndarray]:
    """Sizes with both bounds declared go over their ranges. The others stay near an example."""
    ranges, hint = {}, {}
    for symbol in variant["symbols"]:
        for dimension in (d for d in examples if d.name == symbol["name"] and "min" in symbol):
            low, high, name = symbol["min"], symbol["max"], sympy.Symbol(dimension.name)
            value = examples[dimension] if low is None else max(examples[dimension], low)
            hint[name] = value = value if high is None else min(value, high)
            ranges[name] = Range(low, high) if dimension.promised else Range(value, value)
    if all(span.low == span.high for span in ranges.values()):
        return {}
    return {symbol.name: column for symbol, column in Space(ranges, hint, sweep=_POINTS).columns().items()}


def check(plan: Json, programs: Programs, target: Target) -> None:
    for written, (_, found) in zip(plan["entries"], programs, strict=True):
        traces = [program.trace for program in reversed(found)]
        examples = {dimension: t.env.point[symbol] for t in traces for dimension, symbol in t.symbols.items()}
        for variant in written["variants"]:
            if not (points := _points(variant, examples)):
                continue
            checked = _Variant(variant, plan["kernels"], target, points)
            for where, reason, index in checked.failures():
                if where.any():
                    raise ExportError(
                        _explained(reason, points, where, None if index is None else checked.values[index])
                    )


def _explained(reason: str, points: dict[str, np.ndarray], where: Any, values: Any) -> str:
    """Names the smallest sizes that were seen to fail."""
    volumes = sum(np.log2(np.abs(column) + 1.0) for column in points.values())
    at = int(np.argmin(np.where(where, volumes, np.inf)))
    sizes = ", ".join(f"{name} = {column[at]}" for name, column in points.items())
    needed = "" if values is None else f", but needs {np.broadcast_to(values, np.shape(volumes))[at]}"
    return f"{reason}{needed} at {sizes}, inside the declared range. Narrow the range, or change that line."
