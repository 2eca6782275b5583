"""Measures the candidates for each matmul and convolution on the device, and chooses one."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import sympy

from ingot._compiler.generate import choices
from ingot._compiler.generate.matmul import Matmul
from ingot._compiler.plan import tilings
from ingot._compiler.plan.emit import Contents, PlanWriter, StepWriter
from ingot._compiler.plan.program import Program
from ingot._compiler.plan.steps import Template, blocks
from ingot._compiler.plan.tilings import Choice, Shape, Tiling
from ingot._compiler.sizes.exprs import Table, symbols_of
from ingot._compiler.triton import helpers
from ingot._compiler.triton.binaries import Binaries
from ingot._compiler.triton.targets import Target
from ingot._compiler.tune.records import Records
from ingot._compiler.tune.templates import BEYOND_CACHE, TemplateTrial, large_weights

_FEW_ROWS_TILINGS = (Tiling(16, 32, 128, 4, 5), Tiling(32, 16, 128), Tiling(32, 32, 128))
# Where they can run, these are faster still.
_SHARED_TILINGS = (
    Tiling(16, 16, 256, 4, 6, shares=4),
    Tiling(16, 16, 1024, 8, 2, shares=8),
    Tiling(32, 32, 256, 4, 5, shares=4),
)
# The elements of a tile, and its warps. Unpacking is bound by instructions, so each thread then takes more elements.
_OF_LINES = ((16384, 8), (16384, 4), (32768, 8))
_OF_PACKED_LINES = ((8192, 2), (32768, 4), (8192, 1))
# The columns of each sum, and the warps.
_OF_ONE_ROW = ((16, 8), (16, 4), (32, 8))
_UNROLLED_TILINGS = (
    *(Tiling(m, n, 256, 8, unrolled=True, staged=True) for m, n in ((16, 16), (16, 32), (16, 64), (32, 32))),
    *(Tiling(16, n, 256, 8, unrolled=True) for n in (16, 32)),
    *(Tiling(m, n, 128, 4, unrolled=True) for m, n in ((32, 32), (16, 64))),
)
_UNROLLED_ROWS, _UNROLLED_STEPS, _STAGED_BYTES = 64, 32, 192 << 10
_PLAIN_TILINGS = (
    Tiling(16, 16, 256),
    Tiling(64, 16, 256),
    Tiling(64, 32, 128, 4, 5),
    Tiling(64, 64, 128),
    Tiling(64, 64, 64),
    Tiling(64, 64, 64, 4, 7),
    Tiling(64, 128, 64),
    Tiling(128, 64, 64),
    Tiling(128, 128, 64, 8, 3),
    Tiling(128, 256, 64, 8, 3),
)
# Where they can run, these beat the plain tilings of 64 rows or more, on an H100 by 10 to 40%.
_TMA_TILINGS = (
    Tiling(64, 16, 256, tma=True),
    Tiling(64, 32, 128, 4, 6, tma=True),
    Tiling(64, 32, 256, tma=True),
    Tiling(64, 64, 128, tma=True),
    Tiling(64, 64, 64, tma=True),
    Tiling(64, 64, 64, 4, 7, tma=True),
    Tiling(64, 128, 64, tma=True),
    Tiling(64, 128, 128, tma=True),
    Tiling(128, 128, 64, 4, 3, tma=True),
)
_PERSISTENT_TILINGS = (Tiling(128, 128, 64, 8, 5, tma=True), Tiling(128, 256, 64, 8, 3, tma=True))
# More siblings would not fit their descriptors into one launch.
_TMA_SIBLINGS = 4
_CANDIDATES = 4
# Only a program with a second tile has an epilogue to hide.
_SPECIALISED, _OVERLAPPED = Tiling(128, 256, 32, 8, 6, tma=True, specialised=True), 2 * 128 * 256
_SPLIT_TILING, _SPLIT_DEPTH = Tiling(64, 64, 64, 4, 6), 2048
# The library must win clearly, since opening it costs a third of a second. Where sizes vary, a dozen layers must make
# up for its query at each new one, which takes up to 200 µs.
_LIBRARY_MICROSECONDS, _VARYING_MICROSECONDS = 1.5, 15.0
# A tiling already in use is kept when it is this close, which saves kernels and changes of kernel.
_FAMILIAR = 1.04
# In a model, staged weights come while other kernels run, if each tile has an SM; else they keep those kernels waiting.
# A trial's chain of one kernel shows neither.
_STAGED_ALONE, _STAGED_CROWDED = 0.85, 1.05


def _tilings(step: Matmul, target: Target) -> list[Tiling]:
    found = _SHARED_TILINGS if target.is_nvidia and step.dtype.itemsize == 2 else _FEW_ROWS_TILINGS
    if step.siblings > _TMA_SIBLINGS or not step.suits_tma(target):
        return [*found, *_PLAIN_TILINGS]
    return [*found, *_TMA_TILINGS, *(dataclasses.replace(t, programs=target.sm_count) for t in _PERSISTENT_TILINGS)]


def _with_default(step: Matmul, shape: Shape, target: Target, found: list[Tiling]) -> list[Tiling]:
    default = choices.default_tiling(step, shape, target)
    return [*(tiling for tiling in dict.fromkeys(found) if tiling != default), default]


def _can_unroll(step: Matmul, tiling: Tiling, shape: Shape, target: Target) -> bool:
    if shape.m > _UNROLLED_ROWS or tiling.m > tilings.fit(shape.m, tiling.m):
        return False
    depth = -(-shape.k // step.fields // tiling.k) * tiling.k * step.fields
    fits = not tiling.staged or 2 * depth * tiling.n <= _STAGED_BYTES
    return (
        fits
        and depth <= min(2 * shape.k, _UNROLLED_STEPS * tiling.k)
        and step.suits_unrolled(target, staged=tiling.staged)
    )


def _for_one_row(step: Matmul, shape: Shape, target: Target) -> list[Tiling]:
    lines = [step.fitted(tilings.of_lines(shape, *each)) for each in (_OF_PACKED_LINES if step.unpacks else _OF_LINES)]
    unrolled = [tilings.of_one_row(columns * step.sides, warps) for columns, warps in _OF_ONE_ROW]
    line = shape.k // step.fields * step.code.heavy.word_bytes
    return [t for t in unrolled if step.suits_one_row(target) and t.k <= 2 * line <= 2 * _UNROLLED_STEPS * t.k] + lines


def _candidates(step: Matmul, shape: Shape, target: Target, *, splits: bool) -> list[Tiling]:
    """The tilings that waste least, in idle rows and in a number of tiles unlike that of the SMs; and the default."""

    def fitted(t: Tiling) -> Tiling:
        depth = tilings.fit(shape.k, max(min(t.k * 2 // step.dtype.itemsize, max(t.k, 256)), 16))
        m, n = t.m if t.tma else tilings.fit(shape.m, t.m), tilings.fit(shape.n, t.n)
        shares = t.shares if depth == t.k else 1
        warps = min(t.warps, 8 if m * n > 8192 or shares > 4 else 4)
        found = Tiling(m, n, depth, warps, min(t.stages, 1 + -(-shape.k // depth)), shares, t.tma, t.programs)
        return step.fitted(found)

    def misfit(t: Tiling) -> float:
        tiles = tilings.tiles(t, shape)
        idle = math.log(t.m / tilings.fit(shape.m, t.m))
        # A deep pipeline gets an SM to itself. That pays only where each tile can have one.
        alone = (t.m + t.n) * t.k * t.stages * step.dtype.itemsize > target.shared_memory // 2
        if 2 * tiles < t.programs or (t.tma and alone and not t.programs and tiles > target.sm_count):
            return math.inf
        return abs(math.log(tiles / target.sm_count)) + idle

    nearest = sorted(dict.fromkeys(map(fitted, _tilings(step, target))), key=misfit)[:_CANDIDATES]
    if step.suits_lines(shape, target):
        return _with_default(step, shape, target, _for_one_row(step, shape, target)[:_CANDIDATES])
    if unrolled := [t for t in _UNROLLED_TILINGS if _can_unroll(step, t, shape, target)]:
        # They ask less of the L2 cache in fewer, wider tiles.
        unrolled.sort(key=lambda t: misfit(dataclasses.replace(t, n=t.n * 3 // 4)))
        nearest = [*unrolled[: _CANDIDATES - 1], *nearest[: 1 if shape.m <= 32 else 3]]
    if splits and shape.k >= _SPLIT_DEPTH and not target.is_cpu:
        coarse = fitted(dataclasses.replace(_SPLIT_TILING, tma=step.suits_tma(target)))
        nearest += {tilings.split(coarse, shape, target)} - {coarse}
    large = math.prod(dataclasses.astuple(shape)[:3]) >= _OVERLAPPED * target.sm_count
    if large and step.siblings <= _TMA_SIBLINGS and step.suits_specialised(target):
        nearest.append(dataclasses.replace(_SPECIALISED, programs=target.sm_count))
    return _with_default(step, shape, target, nearest)


def outgrows_cache(program: Program) -> bool:
    """Whether the weights of the matmuls will have left the L2 cache by the next call."""
    found = [step for block in blocks(program.steps) for step in block]
    operands = [s.operands[i] for s in found if isinstance(s, Template) for i in large_weights(s)]
    return bool(sum({o.buffer.origin: o.buffer.bytes for o in operands}.values()) > BEYOND_CACHE // 3)


@dataclasses.dataclass
class MatmulTuner:
    records: Records
    progress: Callable[[str], None]
    cold_weights: bool = False
    # Matmuls that are alike must get one tiling, or siblings among them could not merge.
    _chosen: dict[Any, tuple[float, Tiling]] = dataclasses.field(default_factory=dict)

    @property
    def target(self) -> Target:
        return self.records.target

    def _trial(self, step: Matmul, point: dict[sympy.Symbol, int], shape: Shape, splits: bool) -> TemplateTrial:
        return TemplateTrial(
            step, point, _candidates(step, shape, self.target, splits=splits), self.target, self.cold_weights
        )

    @contextlib.contextmanager
    def compiling_ahead(self) -> Iterator[tilings.Tuner]:
        """Gives a stand-in that only starts compiling each candidate, so that all of them compile side by side."""
        seen: set[Any] = set()
        with helpers.Pool() as pool:
            plan = PlanWriter(Binaries(self.target, pool), Contents())

            def start(step: Matmul, point: dict[sympy.Symbol, int], shape: Shape, splits: bool) -> Choice:
                trial = self._trial(step, point, shape, splits)
                if 0 not in dataclasses.astuple(shape) and not (trial.facts in seen or self.records.get(trial.facts)):
                    seen.add(trial.facts)
                    for chain in trial.chains(repeats=1):
                        StepWriter(plan, trial.env, chain, Table())
                return Choice(trial.tilings[-1])

            yield start

    def __call__(self, step: Matmul, point: dict[sympy.Symbol, int], shape: Shape, splits: bool) -> Choice | None:
        trial = self._trial(step, point, shape, splits)
        if 0 in dataclasses.astuple(shape):
            return Choice(trial.tilings[-1])
        if (found := self.records.get(trial.facts)) is None:
            if self.records.device is None:
                return None
            self.progress(f"tuning a {shape.m} x {shape.k} x {shape.n} matmul")
            found = self.records.put(trial.facts, trial.measure(self.records.device))
        *times, vendor = (math.inf if time is None else time for time in found)
        used = {tiling for _, tiling in self._chosen.values()}

        def cost(pair: tuple[float, Tiling]) -> float:
            time, tiling = pair
            if tiling.staged:
                time *= _STAGED_ALONE if tilings.tiles(tiling, shape) <= self.target.sm_count else _STAGED_CROWDED
            return time / (_FAMILIAR if tiling in used else 1)

        best = min(zip(times, trial.tilings), key=cost)
        time, tiling = self._chosen.setdefault(trial.facts, best)
        if vendor + (_VARYING_MICROSECONDS if symbols_of(*step.extents) else _LIBRARY_MICROSECONDS) >= time:
            return Choice(tiling, took=time)
        # What stands in for a missing library must be able to stop where that does.
        return Choice(
            trial.tilings[-1] if tiling.splits > 1 or tiling.language == "gluon" else tiling, library=True, took=vendor
        )
