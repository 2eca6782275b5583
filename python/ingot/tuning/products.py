"""Measures the ways to run a product on the device."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch

from ingot.launch.targets import Target
from ingot.lower import products
from ingot.lower.binaries import Binaries
from ingot.lower.emit import Contents, PlanWriter, StepWriter
from ingot.lower.products import Choice, Shape, Tiling
from ingot.lower.program import Program
from ingot.lower.steps import Buffer, Operand, Product, Region, Step, blocks
from ingot.passes import merge
from ingot.pipeline import write
from ingot.sizes.env import SizeEnv
from ingot.sizes.exprs import Table, value_at
from ingot.tuning import timing
from ingot.tuning.records import Records

_TILINGS = tuple(
    Tiling(*fields)
    for fields in (
        (16, 16, 256, 2, 4),
        (16, 16, 128, 2, 5),
        (16, 32, 128, 4, 5),
        (32, 16, 256, 4, 4),
        (32, 32, 128, 4, 5),
        (64, 16, 256, 4, 4),
        (64, 32, 128, 4, 5),
        (64, 64, 128, 4, 4),
        (64, 128, 64, 4, 5),
        (128, 64, 64, 4, 5),
        (128, 128, 64, 8, 4),
        (128, 256, 64, 8, 3),
    )
)
_CANDIDATES = 5
_REPEATS = 8
_MOST_ROUNDS = 48
# Weights that are read from memory in the model must not sit in the L2 cache here.
_BEYOND_CACHE = 96 << 20
# The library must win clearly: opening it costs a third of a second, and each new size costs a query.
_LIBRARY_FACTOR, _FEW_ROWS_FACTOR, _LIBRARY_MICROSECONDS = 1.03, 2.0, 1.5
# Requests with up to this many rows are short, so where the count varies, the query would be much of their time.
_SHORT_ROWS, _SHORT_MICROSECONDS = 2048, 6.0
# A tiling already in use is kept when it is this close, which saves kernels and changes of kernel.
_FAMILIAR = 1.04


def _candidates(shape: Shape, dtype: torch.dtype, target: Target) -> list[Tiling]:
    """The tilings whose number of programs is nearest to the number of SMs, and the default."""

    def fitted(t: Tiling) -> Tiling:
        depth = products.fit(shape.k, max(t.k * 2 // max(dtype.itemsize, 2), 16))
        m, n = products.fit(shape.m, t.m), products.fit(shape.n, t.n)
        return Tiling(m, n, depth, min(t.warps, 8 if m * n > 8192 else 4), min(t.stages, 1 + -(-shape.k // depth)))

    def misfit(t: Tiling) -> float:
        return abs(math.log(max(shape.batch * -(-shape.m // t.m) * -(-shape.n // t.n), 1) / target.sm_count))

    nearest = sorted(dict.fromkeys(map(fitted, _TILINGS)), key=misfit)[:_CANDIDATES]
    default = products.default_tiling(shape, dtype, target)
    return [*(tiling for tiling in nearest if tiling != default), default]


def outgrows_cache(program: Program) -> bool:
    """Whether the weights of the products will have left the L2 cache by the next call."""
    found = (step for block in blocks(program.steps) for step in block if isinstance(step, Product))
    weights = {step.operands[1].buffer for step in found if step.operands[1].buffer.kind == "weight"}
    return bool(sum(buffer.bytes for buffer in weights) > _BEYOND_CACHE // 3)


def _elements(region: Region) -> int:
    extent = 1 + sum((size - 1) * stride for size, stride in zip(region.sizes, region.strides, strict=True))
    return int(-(-extent // 128) * 128)


@dataclasses.dataclass
class _Trial:
    """One product at fixed sizes, with its siblings. Its times are in µs: one for each tiling, then the library's."""

    step: Product
    regions: tuple[Region, ...]
    tilings: list[Tiling]
    target: Target
    cold: bool
    library: bool

    @property
    def facts(self) -> Any:
        step = self.step
        product = (self.regions, step.dtype, step.activation, step.tf32, step.siblings, self.cold)
        return products.matmul.cache_key, product, tuple(self.tilings), self.library

    @functools.cached_property
    def _sizes(self) -> list[int]:
        return [_elements(region) * region.item for region in self.regions]

    @functools.cached_property
    def _rounds(self) -> int:
        return min(-(-_BEYOND_CACHE // (self._sizes[1] * self.step.siblings)), _MOST_ROUNDS) if self.cold else 1

    @functools.cached_property
    def _buffers(self) -> list[Buffer]:
        counts = (1, self._rounds * self.step.siblings, self.step.siblings, 1)
        return [Buffer("input", size * count, index) for index, (size, count) in enumerate(zip(self._sizes, counts))]

    def _chain(self, choice: Choice, repeats: int) -> list[Step]:
        group = self.step.siblings
        found: list[Step] = []
        for repeat, member in itertools.product(range(repeats), range(group)):
            offsets = (0, (repeat % self._rounds * group + member) * self._sizes[1], member * self._sizes[2], 0)
            operands = list(map(Operand, self._buffers, offsets, ("r", "r", "w", "r"), self.regions))
            found += products.launches(dataclasses.replace(self.step, operands=operands), [(True, choice)])
        return merge.launches(found, SizeEnv(), self.target)

    def chains(self, repeats: int) -> list[list[Step]]:
        choices = [*map(Choice, self.tilings), *([Choice(self.tilings[-1], library=True)] if self.library else [])]
        return [self._chain(choice, repeats) for choice in choices]

    def measure(self, device: str) -> list[float | None]:
        """None stands for a way that does not run."""
        repeats, dtype = max(_REPEATS, self._rounds), self.step.dtype
        draw = functools.partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
        inputs = [draw(buffer.bytes // dtype.itemsize, dtype=dtype) for buffer in self._buffers]
        functions = timing.load_steps(self.chains(repeats), inputs, self.target)
        times = [None if f is None else round(timing.time_calls(f, device) / repeats, 3) for f in functions]
        return [*times, None][: len(self.tilings) + 1]


@dataclasses.dataclass
class ProductTuner:
    records: Records
    library: bool
    progress: Callable[[str], None]
    cold_weights: bool = False
    _used: set[Tiling] = dataclasses.field(default_factory=set)

    @property
    def target(self) -> Target:
        return self.records.target

    def _trial(self, step: Product, point: dict[sympy.Symbol, int], shape: Shape) -> _Trial:
        regions = tuple(
            Region(r.item, tuple(value_at(n, point) for n in r.sizes), tuple(value_at(n, point) for n in r.strides))
            for r in products.regions(step)
        )
        cold = self.cold_weights and step.operands[1].buffer.kind == "weight"
        library = self.library and products.library_call(step) is not None
        return _Trial(step, regions, _candidates(shape, step.dtype, self.target), self.target, cold, library)

    @contextlib.contextmanager
    def compiling_ahead(self) -> Iterator[products.Tuner]:
        """Gives a stand-in that only starts compiling each candidate, so that all of them compile side by side."""
        seen: set[Any] = set()
        with write.compile_pool() as pool:
            plan = PlanWriter(Binaries(self.target, pool), Contents())

            def start(step: Product, point: dict[sympy.Symbol, int], shape: Shape) -> Choice:
                trial = self._trial(step, point, shape)
                if 0 not in dataclasses.astuple(shape) and not (trial.facts in seen or self.records.get(trial.facts)):
                    seen.add(trial.facts)
                    for chain in trial.chains(repeats=1):
                        StepWriter(plan, SizeEnv(), chain, Table())
                return Choice(trial.tilings[-1])

            yield start

    def __call__(self, step: Product, point: dict[sympy.Symbol, int], shape: Shape) -> Choice | None:
        trial = self._trial(step, point, shape)
        if 0 in dataclasses.astuple(shape):
            return Choice(trial.tilings[-1])
        if (found := self.records.get(trial.facts)) is None:
            if self.records.device is None:
                return None
            self.progress(f"tuning a {shape.m} x {shape.k} x {shape.n} product")
            found = self.records.put(trial.facts, trial.measure(self.records.device))
        *times, vendor = (math.inf if time is None else time for time in found)
        time, tiling = min(zip(times, trial.tilings), key=lambda p: p[0] / (_FAMILIAR if p[1] in self._used else 1))
        self._used.add(tiling)
        rows = shape.batch * shape.m / step.siblings if point else math.inf
        factor = _FEW_ROWS_FACTOR if rows <= products.FEW_ROWS else _LIBRARY_FACTOR
        margin = _SHORT_MICROSECONDS if rows <= _SHORT_ROWS else _LIBRARY_MICROSECONDS
        return Choice(tiling, vendor * factor + margin < time)
