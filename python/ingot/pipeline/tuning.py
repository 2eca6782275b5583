"""Measures the ways to run a product on the attached GPU, inside a CUDA graph, as they will run in the package."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
import json
import math
import os
import pathlib
import tempfile
from collections.abc import Callable
from typing import Any

import sympy
import torch
from triton.runtime.cache import get_cache_manager

import ingot
from ingot.errors import ExportError
from ingot.launch.targets import Target
from ingot.lower import products
from ingot.lower.binaries import Binaries
from ingot.lower.emit import Contents, PlanWriter, StepWriter
from ingot.lower.products import Choice, Shape, Tiling
from ingot.lower.program import Program
from ingot.lower.steps import Buffer, Operand, Product, Region, Step, blocks, dtype_name
from ingot.passes import merge
from ingot.pipeline import write
from ingot.sizes.env import SizeEnv
from ingot.sizes.exprs import Table, value_at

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
_CANDIDATES = 6
_REPEATS = 12
_TIMED_RUNS = 5
_BUSY_CYCLES = 400_000
# Weights that are read from memory in the model must not sit in the L2 cache here.
_BEYOND_CACHE = 96 << 20
# The library must win clearly: opening it costs a third of a second, and each new size costs a query.
_LIBRARY_FACTOR, _FEW_ROWS_FACTOR, _LIBRARY_MICROSECONDS = 1.03, 2.0, 1.5
# A tiling already in use is kept when it is this close, which saves kernels and changes of kernel.
_FAMILIAR = 1.04


def _candidates(shape: Shape, dtype: torch.dtype, target: Target) -> list[Tiling]:
    """The tilings whose number of programs is nearest to the number of SMs, and the default."""

    def fitted(t: Tiling) -> Tiling:
        depth = products.fit(shape.k, max(t.k * 2 // max(dtype.itemsize, 2), 16))
        m, n = products.fit(shape.m, t.m), products.fit(shape.n, t.n)
        return Tiling(m, n, depth, min(t.warps, 8 if m * n > 8192 else 4), min(t.stages, 1 + -(-shape.k // depth)))

    def misfit(t: Tiling) -> float:
        return abs(math.log(shape.batch * -(-shape.m // t.m) * -(-shape.n // t.n) / target.sm_count))

    nearest = sorted(dict.fromkeys(map(fitted, _TILINGS)), key=misfit)[:_CANDIDATES]
    return list(dict.fromkeys([*nearest, products.default_tiling(shape, dtype, target)]))


def outgrows_cache(program: Program) -> bool:
    """Whether the weights of the products will have left the L2 cache by the next call."""
    found = (step for block in blocks(program.steps) for step in block if isinstance(step, Product))
    weights = {step.operands[1].buffer for step in found if step.operands[1].buffer.kind == "weight"}
    return bool(sum(buffer.bytes for buffer in weights) > _BEYOND_CACHE // 3)


def _elements(region: Region) -> int:
    extent = 1 + sum((size - 1) * stride for size, stride in zip(region.sizes, region.strides, strict=True))
    return int(-(-extent // 128) * 128)


@dataclasses.dataclass
class ProductTuner:
    target: Target
    device: str
    library: bool
    progress: Callable[[str], None]
    cold_weights: bool = False
    _used: set[Tiling] = dataclasses.field(default_factory=set)

    def __call__(self, step: Product, point: dict[sympy.Symbol, int], shape: Shape) -> Choice:
        regions = [
            Region(r.item, *(tuple(value_at(n, point) for n in numbers) for numbers in (r.sizes, r.strides)))
            for r in products.regions(step)
        ]
        tilings = _candidates(shape, step.dtype, self.target)
        if 0 in dataclasses.astuple(shape):
            return Choice(products.default_tiling(shape, step.dtype, self.target))
        cold = self.cold_weights and step.operands[1].buffer.kind == "weight"
        product = (regions, step.dtype, step.activation, step.tf32, step.siblings, cold)
        facts = (self.target, products.matmul.cache_key, product, tilings, self.library)
        cache = get_cache_manager(hashlib.sha256(repr(facts).encode()).hexdigest())
        if path := cache.get_file("ingot-times.json"):
            *times, vendor = json.loads(pathlib.Path(path).read_text())
        else:
            self.progress(f"tuning a {shape.m} x {shape.k} x {shape.n} product")
            *times, vendor = self._measure(step, regions, tilings, cold=cold)
            cache.put(json.dumps([*times, vendor]), "ingot-times.json", binary=False)
        time, tiling = min(
            zip(times, tilings, strict=True), key=lambda p: p[0] / (_FAMILIAR if p[1] in self._used else 1)
        )
        self._used.add(tiling)
        factor = _FEW_ROWS_FACTOR if shape.batch * shape.m <= products.FEW_ROWS * step.siblings else _LIBRARY_FACTOR
        return Choice(tiling, vendor * factor + _LIBRARY_MICROSECONDS < time)

    def _measure(self, step: Product, regions: list[Region], tilings: list[Tiling], *, cold: bool) -> list[float]:
        """Microseconds for each tiling, and then for the library. Siblings are timed together."""
        sizes = [_elements(region) * region.item for region in regions]
        group = step.siblings
        rounds = min(-(-_BEYOND_CACHE // (sizes[1] * group)), 48) if cold else 1
        counts = (1, rounds * group, group, 1)
        buffers = [Buffer("input", size * count, index) for index, (size, count) in enumerate(zip(sizes, counts))]
        repeats = max(_REPEATS, rounds)

        def chain(tiling: Tiling, *, library: bool) -> list[Step]:
            found: list[Step] = []
            for repeat, member in itertools.product(range(repeats), range(group)):
                offsets = (0, (repeat % rounds * group + member) * sizes[1], member * sizes[2], 0)
                operands = list(map(Operand, buffers, offsets, ("r", "r", "w", "r"), regions))
                placed = dataclasses.replace(step, operands=operands)
                found += products.launches(placed, [(True, Choice(tiling, library))])
            return merge.launches(found, SizeEnv(), self.target)

        chains = [chain(tiling, library=False) for tiling in tilings]
        if self.library and products.library_call(step) is not None:
            chains.append(chain(tilings[-1], library=True))
        with torch.cuda.device(self.device), torch.random.fork_rng([self.device]):
            inputs = [
                torch.randn(b.bytes // step.dtype.itemsize, device=self.device, dtype=step.dtype) for b in buffers
            ]
            times = time_steps(chains, inputs, self.target)
        return [*(time / repeats for time in times), math.inf][: len(tilings) + 1]


def time_steps(chains: list[list[Step]], inputs: list[torch.Tensor], target: Target) -> list[float]:
    """Microseconds for each list of steps, run as an entry of a package; infinite where it does not compile."""
    contents = Contents()
    entries: list[dict[str, Any]] = []
    with write.compile_pool() as pool:
        plan = PlanWriter(Binaries(target, pool), contents)
        env = SizeEnv()
        for index, writer in enumerate([StepWriter(plan, env, chain, Table()) for chain in chains]):
            try:
                steps, table = writer.write([], {}), writer.table
            except ExportError:
                continue
            specs = [
                {
                    "kind": "tensor",
                    "dtype": dtype_name(x.dtype),
                    "sizes": [table(len(x))],
                    "strides": [table(1)],
                    "alignment": 16,
                }
                for x in inputs
            ]
            variant = {"symbols": [], "exprs": table.nodes, "guards": [], "inputs": specs, "buffers": writer.buffers}
            variant |= {"steps": steps, "outputs": [], "result": {"const": None}}
            names = [f"x{number}" for number in range(len(inputs))]
            parameters = [{"name": n, "kind": "positional", "tree": i, "required": True} for i, n in enumerate(names)]
            entries.append(
                {"name": f"e{index}", "inputs": names, "signature": {"parameters": parameters}, "variants": [variant]}
            )
    times = [math.inf] * len(chains)
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "candidates.ingot")
        write.package(path, [{"target": target.name, "kernels": plan.kernels, "entries": entries}], contents, [])
        model = ingot.load(path, str(inputs[0].device))
        for entry in entries:
            times[int(entry["name"][1:])] = time_calls(functools.partial(model.entry(entry["name"]), *inputs))
    return times


def time_calls(function: Callable[[], Any]) -> float:
    """Microseconds that the GPU takes for one call."""
    for _ in range(3):
        function()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMED_RUNS + 1)]
    # Behind a busy GPU every call is queued in time, so host delays don't count.
    torch.cuda._sleep(_BUSY_CYCLES)
    events[0].record()
    for event in events[1:]:
        function()
        event.record()
    events[-1].synchronize()
    return 1000 * min(float(start.elapsed_time(end)) for start, end in itertools.pairwise(events))
