"""Measures the ways to run a product on the device."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch

from ingot._compiler.kernels.matmul import matmul, matmul_tma
from ingot._compiler.pipeline import write
from ingot._compiler.plan import matmul_calls, matmuls, merge
from ingot._compiler.plan.emit import Contents, PlanWriter, StepWriter
from ingot._compiler.plan.matmul_calls import Tiling
from ingot._compiler.plan.matmuls import Choice, Shape
from ingot._compiler.plan.program import Program
from ingot._compiler.plan.steps import Buffer, Operand, Product, Region, Step, Template, blocks
from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.sizes.exprs import Table, value_at
from ingot._compiler.triton.binaries import Binaries
from ingot._compiler.triton.targets import Target
from ingot._compiler.tune import timing
from ingot._compiler.tune.records import Records
from ingot._compiler.tune.templates import (
    BEYOND_CACHE,
    LONG_REPEATS,
    LONG_WORK,
    MOST_ROUNDS,
    REPEATS,
    TemplateTrial,
    weight_of,
)
from ingot._compiler.tune.trial import same

_FEW_ROWS_TILINGS = (Tiling(16, 32, 128, 4, 5), Tiling(32, 16, 128), Tiling(32, 32, 128))
_SHARED_TILINGS = (Tiling(16, 16, 256, shares=4), Tiling(16, 16, 256, 4, 6, shares=4))
_PLAIN_TILINGS = (
    Tiling(16, 16, 256),
    Tiling(64, 16, 256),
    Tiling(64, 32, 128, 4, 5),
    Tiling(64, 64, 128),
    Tiling(64, 64, 64),
    Tiling(64, 128, 64),
    Tiling(128, 64, 64),
    Tiling(128, 128, 64, 8, 3),
    Tiling(128, 256, 64, 8, 3),
)
# Where they can run, these beat the plain tilings of 64 rows or more, on an H100 by 10 to 40%.
_TMA_TILINGS = (
    Tiling(64, 16, 256, tma=True),
    Tiling(64, 32, 128, 4, 6, tma=True),
    Tiling(64, 32, 128, tma=True),
    Tiling(64, 64, 128, tma=True),
    Tiling(64, 64, 64, tma=True),
    Tiling(64, 128, 64, tma=True),
    Tiling(128, 128, 64, 4, 3, tma=True),
)
_PERSISTENT_TILINGS = (Tiling(128, 128, 64, 8, 5, tma=True), Tiling(128, 256, 64, 8, 3, tma=True))
# More siblings would not fit their descriptors into one launch.
_TMA_SIBLINGS = 4
_CANDIDATES = 6
# The library must win clearly: opening it costs a third of a second, and each new size costs a query.
_FEW_ROWS_FACTOR, _LIBRARY_MICROSECONDS = 2.0, 1.5
# Requests with up to this many rows are short, so where the count varies, the query would be much of their time.
_SHORT_ROWS, _SHORT_MICROSECONDS = 2048, 6.0
# A tiling already in use is kept when it is this close, which saves kernels and changes of kernel.
_FAMILIAR = 1.04


def _tilings(step: Any, target: Target) -> list[Tiling]:
    found = [*_FEW_ROWS_TILINGS, *(_SHARED_TILINGS if target.is_nvidia and step.dtype.itemsize == 2 else ())]
    described = matmul_calls.suits_tma(step, target) if isinstance(step, Product) else step.suits_tma(target)
    if step.siblings > _TMA_SIBLINGS or not described:
        return [*found, *_PLAIN_TILINGS]
    return [*found, *_TMA_TILINGS, *(dataclasses.replace(t, programs=target.sm_count) for t in _PERSISTENT_TILINGS)]


def _candidates(step: Any, shape: Shape, target: Target) -> list[Tiling]:
    """The tilings whose number of tiles is nearest to the number of SMs, and the default."""

    generated = isinstance(step, Template)

    def fitted(t: Tiling) -> Tiling:
        depth = matmuls.fit(shape.k, max(t.k * 2 // max(step.dtype.itemsize, 2), 16))
        m, n = t.m if t.tma else matmuls.fit(shape.m, t.m), matmuls.fit(shape.n, t.n)
        warps, shares = min(t.warps, 8 if m * n > 8192 else 4), t.shares if depth == t.k else 1
        found = Tiling(m, n, depth, warps, min(t.stages, 1 + -(-shape.k // depth)), shares, t.tma, t.programs)
        return step.fitted(found) if generated else found

    def misfit(t: Tiling) -> float:
        tiles = max(shape.batch * -(-shape.m // t.m) * -(-shape.n // t.n), 1)
        return math.inf if 2 * tiles < t.programs else abs(math.log(tiles / target.sm_count))

    nearest = sorted(dict.fromkeys(map(fitted, _tilings(step, target))), key=misfit)[:_CANDIDATES]
    default = step.default_tiling(shape, target) if generated else matmuls.default_tiling(shape, step.dtype, target)
    return [*(tiling for tiling in nearest if tiling != default), default]


def outgrows_cache(program: Program) -> bool:
    """Whether the weights of the products will have left the L2 cache by the next call."""
    found = [step for block in blocks(program.steps) for step in block]
    operands = [step.operands[1] for step in found if isinstance(step, Product)]
    operands += [s.operands[i] for s in found if isinstance(s, Template) and (i := weight_of(s)) is not None]
    weights = {operand.buffer for operand in operands if operand.buffer.kind == "weight"}
    return bool(sum(buffer.bytes for buffer in weights) > BEYOND_CACHE // 3)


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
    env: SizeEnv = dataclasses.field(default_factory=SizeEnv)

    @property
    def facts(self) -> Any:
        step = self.step
        product = (self.regions, step.dtype, step.activation, step.tf32, step.siblings, self.cold)
        return matmul.cache_key, matmul_tma.cache_key, product, tuple(self.tilings), self.library

    @functools.cached_property
    def _sizes(self) -> list[int]:
        return [_elements(region) * region.item for region in self.regions]

    @functools.cached_property
    def _rounds(self) -> int:
        return min(-(-BEYOND_CACHE // (self._sizes[1] * self.step.siblings)), MOST_ROUNDS) if self.cold else 1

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
            found += matmuls.launches(dataclasses.replace(self.step, operands=operands), [(True, choice)])
        return merge.launches(found, SizeEnv(), self.target)

    def chains(self, repeats: int) -> list[list[Step]]:
        choices = [*map(Choice, self.tilings), *([Choice(self.tilings[-1], library=True)] if self.library else [])]
        return [self._chain(choice, repeats) for choice in choices]

    def measure(self, device: str) -> list[float | None]:
        """None stands for a way that does not run, or whose result is not the default tiling's."""
        (a, _, out), dtype = self.regions[:3], self.step.dtype
        long = math.prod(out.sizes) * a.sizes[2] * self.step.siblings >= LONG_WORK
        repeats = LONG_REPEATS if long else max(REPEATS, self._rounds)
        draw = functools.partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
        inputs = [draw(buffer.bytes // dtype.itemsize, dtype=dtype) for buffer in self._buffers]
        inputs[0] /= math.sqrt(a.sizes[2])
        functions = timing.load_steps(self.chains(repeats), inputs, self.target)

        def result(function: Callable[[], Any]) -> torch.Tensor:
            inputs[2].zero_()
            function()
            return inputs[2].view(torch.uint8)

        default = functions[len(self.tilings) - 1]
        expected = default and result(default).clone()
        right = [f for f in functions if f and expected is not None and same(result(f), expected, dtype)]
        # There and back, so that a falling clock favours none.
        timed = [(f, timing.time_calls(f, device) / repeats) for f in (*right, *(right[::-1] if long else ()))]
        times = [[time for f, time in timed if f is function] for function in functions]
        return [*(round(statistics.mean(own), 3) if own else None for own in times), None][: len(self.tilings) + 1]


@dataclasses.dataclass
class ProductTuner:
    records: Records
    library: bool
    progress: Callable[[str], None]
    cold_weights: bool = False
    # Products that are alike must get one tiling, or siblings among them could not merge.
    _chosen: dict[Any, tuple[float, Tiling]] = dataclasses.field(default_factory=dict)

    @property
    def target(self) -> Target:
        return self.records.target

    def _trial(self, step: Any, point: dict[sympy.Symbol, int], shape: Shape) -> _Trial | TemplateTrial:
        if not isinstance(step, Product):
            return TemplateTrial(step, point, _candidates(step, shape, self.target), self.target, self.cold_weights)
        regions = tuple(
            Region(r.item, tuple(value_at(n, point) for n in r.sizes), tuple(value_at(n, point) for n in r.strides))
            for r in matmul_calls.regions(step)
        )
        cold = self.cold_weights and step.operands[1].buffer.kind == "weight"
        library = self.library and matmul_calls.library_call(step) is not None
        return _Trial(step, regions, _candidates(step, shape, self.target), self.target, cold, library)

    @contextlib.contextmanager
    def compiling_ahead(self) -> Iterator[matmuls.Tuner]:
        """Gives a stand-in that only starts compiling each candidate, so that all of them compile side by side."""
        seen: set[Any] = set()
        with write.compile_pool() as pool:
            plan = PlanWriter(Binaries(self.target, pool), Contents())

            def start(step: Product, point: dict[sympy.Symbol, int], shape: Shape) -> Choice:
                trial = self._trial(step, point, shape)
                if 0 not in dataclasses.astuple(shape) and not (trial.facts in seen or self.records.get(trial.facts)):
                    seen.add(trial.facts)
                    for chain in trial.chains(repeats=1):
                        StepWriter(plan, trial.env, chain, Table())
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
        used = {tiling for _, tiling in self._chosen.values()}
        best = min(zip(times, trial.tilings), key=lambda pair: pair[0] / (_FAMILIAR if pair[1] in used else 1))
        time, tiling = self._chosen.setdefault(trial.facts, best)
        rows = shape.batch * shape.m / step.siblings if point else math.inf
        factor = _FEW_ROWS_FACTOR if rows <= matmuls.FEW_ROWS else 1
        margin = _SHORT_MICROSECONDS if rows <= _SHORT_ROWS else _LIBRARY_MICROSECONDS
        return Choice(tiling, vendor * factor + margin < time)
