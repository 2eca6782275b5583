"""Measures the ways to run a generated matmul or convolution, each with its whole epilogue."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import sympy
import torch

from ingot._compiler.plan import merge
from ingot._compiler.plan.steps import Buffer, Operand, Region, Step
from ingot._compiler.plan.tilings import Choice, Tiling
from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.sizes.exprs import value_at
from ingot._compiler.triton.targets import Target
from ingot._compiler.tune import timing
from ingot._compiler.tune.trial import same

if TYPE_CHECKING:
    from ingot._compiler.generate.matmul import Matmul

REPEATS = 8
MOST_ROUNDS = 48
# Past this many multiply-adds a few repeats do, and the card's clock falls as they heat it.
LONG_WORK, LONG_REPEATS = 1 << 33, 2
# Weights that are read from memory in the model must not sit in the L2 cache here.
BEYOND_CACHE = 96 << 20
_ALIGNMENT, _SMALL_WEIGHT = 256, 16


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _weights(step: Step) -> list[int]:
    return [i for i, operand in enumerate(step.operands) if operand.buffer.kind == "weight" and operand.access == "r"]


def large_weights(step: Step) -> list[int]:
    """The indices of the operands that are weights, but for those that are far smaller than the largest."""
    sizes = {index: step.operands[index].buffer.bytes for index in _weights(step)}
    return [index for index, size in sizes.items() if size * _SMALL_WEIGHT > max(sizes.values())]


@dataclasses.dataclass
class TemplateTrial:
    """One step at fixed sizes, with its siblings. Its times are in µs: one for each tiling, then the library's.

    Its kernels are the very ones that the plan would get. They have no checks, and mask each index that they load, so
    they are safe on any values.
    """

    step: Matmul
    point: dict[sympy.Symbol, int]
    tilings: list[Tiling]
    target: Target
    cold: bool

    @property
    def env(self) -> SizeEnv:
        return self.step.code.sizes.env

    @functools.cached_property
    def facts(self) -> Any:
        step, code = self.step, self.step.call(self.tilings[-1], 32).code().digest
        numbers = tuple(value_at(number, self.point) for number in step.numbers)
        return code, numbers, tuple(step.dtypes), step.siblings, self.cold, tuple(self.tilings), bool(step.library)

    @functools.cached_property
    def _spans(self) -> list[tuple[int, int]]:
        """For each pointer, the bytes that the kernel may touch before it, and in all."""
        step, found = self.step, []
        ends = [(index, value_at(first, self.point), value_at(last, self.point)) for index, first, last in step.reaches]
        ends.append((len(step.operands), 0, value_at(math.prod(step.extents[:3]), self.point)))
        for index, dtype in enumerate(step.dtypes):
            own = [end for pointer, first, last in ends if pointer == index for end in (first, last)]
            before = _aligned(-min([0, *own]) * dtype.itemsize)
            slack = step.slack if step.slack and index == step.left else 0
            found.append((before, before + _aligned((max([0, *own]) + 1) * dtype.itemsize + slack)))
        return found

    @functools.cached_property
    def _accesses(self) -> list[str]:
        return [operand.access for operand in (*self.step.operands, *self.step.scratch())]

    @functools.cached_property
    def _copies(self) -> list[int]:
        """Siblings have their own weights and results, and cold weights change from one repeat to the next."""
        weights, group = large_weights(self.step), self.step.siblings
        copies = [group if "w" in access or index in weights else 1 for index, access in enumerate(self._accesses)]
        for index in weights if self.cold else ():
            copies[index] *= min(-(-BEYOND_CACHE // (sum(self._spans[i][1] for i in weights) * group)), MOST_ROUNDS)
        return copies

    def _chain(self, choice: Choice, repeats: int) -> list[Step]:
        group, found = self.step.siblings, []
        buffers = [Buffer("input", self._spans[index][1] * count, index) for index, count in enumerate(self._copies)]
        regions = [Region(1, (size - before,), (1,)) for before, size in self._spans]
        for number in range(repeats * group):
            offsets = (before + number % count * size for (before, size), count in zip(self._spans, self._copies))
            operands = list(map(Operand, buffers, offsets, self._accesses, regions))
            found += dataclasses.replace(self.step, operands=operands).launches_for([(True, choice)])
        return merge.launches(found, self.env, self.target)

    def chains(self, repeats: int) -> list[list[Step]]:
        results = value_at(math.prod(self.step.extents[:3]), self.point)
        own = (Choice(t, parts=results * t.splits if t.splits > 1 else 0, took=0) for t in self.tilings)
        choices = [*own, *([Choice(self.tilings[-1], library=True)] if self.step.library else [])]
        return [self._chain(choice, repeats) for choice in choices]

    def _made_up(self, device: str) -> list[torch.Tensor]:
        """Sums come to about 1. Float32 may be sums of squares. Wide integers may be indices, and count from 0."""
        step, random, found = self.step, torch.Generator(device).manual_seed(0), []
        left, depth = step.code.heavy.operands[0][2], value_at(math.prod(step.code.extents[3:]), self.point)
        for index, (dtype, (_, size), count) in enumerate(zip(step.dtypes, self._spans, self._copies)):
            if dtype.is_floating_point:
                drawn = dtype if dtype.itemsize > 1 else torch.float16
                values = torch.randn(size * count // dtype.itemsize, generator=random, device=device, dtype=drawn)
                values = values.abs_() if dtype == torch.float32 != step.dtype else values
                values = (values.div_(math.sqrt(depth)) if left and index == left[0] else values).to(dtype)
            elif dtype.itemsize > 1:
                values = torch.arange(size * count // dtype.itemsize, device=device).to(dtype)
            else:
                values = torch.randint(2, (size * count,), generator=random, device=device, dtype=torch.uint8)
            found.append(values.view(torch.uint8))
        return found

    def measure(self, device: str) -> list[float | None]:
        """None stands for a way that does not run, or whose floats are not the default tiling's."""
        step = self.step
        long = value_at(math.prod(step.extents), self.point) * step.siblings >= LONG_WORK
        repeats = LONG_REPEATS if long else max(REPEATS, max(self._copies) // step.siblings)
        inputs, dtypes = self._made_up(device), step.dtypes
        functions = timing.load_steps(self.chains(repeats), inputs, self.target, self.env, self.point, _weights(step))
        written = [
            i for i, operand in enumerate(step.operands) if "w" in operand.access and dtypes[i].is_floating_point
        ]

        def results(function: Callable[[], Any]) -> list[torch.Tensor]:
            for index in written:
                inputs[index].zero_()
            function()
            return [inputs[index] for index in written]

        default = functions[len(self.tilings) - 1]
        expected = [result.clone() for result in results(default)] if default else []
        kinds = [dtypes[index] for index in written]
        right = [f for f in functions if f and default and all(map(same, results(f), expected, kinds))]
        # There and back, so that a falling clock favours none.
        timed = [(f, timing.time_calls(f, device) / repeats) for f in itertools.chain(right, right[::-1] * long)]
        times = [[time for f, time in timed if f is function] for function in functions]
        return [*(round(statistics.mean(own), 3) if own else None for own in times), None][: len(self.tilings) + 1]
