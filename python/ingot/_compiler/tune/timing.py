"""Times steps on the device as they will run: from a package, and on a GPU inside a graph."""

from __future__ import annotations

import functools
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Collection
from typing import Any

import sympy
import torch

from ingot._compiler.pipeline import write
from ingot._compiler.plan import pdl
from ingot._compiler.plan.emit import Contents, PlanWriter, StepWriter
from ingot._compiler.plan.steps import Step, dtype_name
from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.sizes.exprs import Expr, Table, value_at
from ingot._compiler.triton import helpers
from ingot._compiler.triton.binaries import Binaries
from ingot._compiler.triton.targets import Target
from ingot._torch.tensors import gpu_sleep
from ingot.errors import ExportError
from ingot.model import load

_TIMED_RUNS, _ROUNDS, _WAITING_SECONDS = 5, 24, 0.5
_BUSY_CYCLES = 400_000


class _AtPoint(Table):
    """Writes each size as the number that it is at one point. Kernels are still compiled as for any size."""

    def __init__(self, point: dict[sympy.Symbol, Any]) -> None:
        super().__init__()
        self._point = point

    def __call__(self, expr: Expr) -> int:
        return super().__call__(value_at(expr, self._point))


def load_steps(
    chains: list[list[Step]],
    inputs: list[torch.Tensor],
    target: Target,
    env: SizeEnv | None = None,
    point: dict[sympy.Symbol, Any] | None = None,
    weights: Collection[int] | None = None,
) -> list[Callable[[], Any] | None]:
    """For each list of steps, a function that runs it on the flat `inputs`; None where it does not compile.

    With `weights`, the numbers of the inputs that stand for such, the steps get programmatic dependent launch.
    """
    contents = Contents()
    entries: list[dict[str, Any]] = []
    names = [f"x{number}" for number in range(len(inputs))]
    parameters = [{"name": name, "kind": "positional", "tree": i, "required": True} for i, name in enumerate(names)]
    with helpers.Pool() as pool:
        plan = PlanWriter(Binaries(target, pool), contents)
        env = env or SizeEnv()
        for index, writer in enumerate([StepWriter(plan, env, chain, _AtPoint(point or {})) for chain in chains]):
            layouts = ({"sizes": [writer.table(len(x))], "strides": [writer.table(1)]} for x in inputs)
            specs = [{"kind": "tensor", "dtype": dtype_name(inputs[0].dtype), "alignment": 16} | x for x in layouts]
            try:
                variant = writer.write_alone(specs)
            except ExportError:
                continue
            entries.append(
                {"name": f"e{index}", "inputs": names, "signature": {"parameters": parameters}, "variants": [variant]}
            )
        written = {"target": target.name, "kernels": plan.kernels, "entries": entries, "prepare": None}
        if weights is not None and target.arch >= pdl.FIRST_ARCH:
            editor = pdl.Editor(written, contents, weights)
            releases = dict.fromkeys(pdl.kinds(written), "tail")
            written = editor.plan([editor.entry(entry, releases) for entry in entries], pool)
    found: list[Callable[[], Any] | None] = [None] * len(chains)
    if entries:
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "candidates.ingot")
            write.package(path, [written], contents, [])
            model = load(path, str(inputs[0].device), max_graphs=1)
        for entry in entries:
            found[int(entry["name"][1:])] = functools.partial(model.entry(entry["name"]), *inputs)
    return found


def time_calls(function: Callable[[], Any], device: str) -> float:
    """Microseconds that the device takes for one call."""
    if device == "cpu":
        return min(_time_on_host(function) for _ in range(_TIMED_RUNS))
    with torch.cuda.device(device):
        for _ in range(3):
            function()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMED_RUNS + 1)]
        # Behind a busy GPU every call is queued in time, so host delays don't count.
        gpu_sleep(_BUSY_CYCLES)
        events[0].record()
        for event in events[1:]:
            function()
            event.record()
        events[-1].synchronize()
    return 1000 * min(float(start.elapsed_time(end)) for start, end in itertools.pairwise(events))


def time_waits(
    functions: list[Callable[[], Any]], device: str, before: Callable[[], Any] = lambda: None
) -> list[float]:
    """For each, the lower quartile of the microseconds from a call to its result, which a busy host leaves alone.

    `before` runs, untimed, ahead of each call.
    """
    found: list[list[float]] = [[] for _ in functions]
    end = time.perf_counter() + _WAITING_SECONDS
    for _ in range(_ROUNDS):
        for (function, times), _ in itertools.product(zip(functions, found), range(_TIMED_RUNS)):
            before()
            torch.cuda.synchronize(device)
            began = time.perf_counter()
            function()
            torch.cuda.synchronize(device)
            times.append(1e6 * (time.perf_counter() - began))
        if time.perf_counter() > end and len(found[0]) > _TIMED_RUNS:
            break
    return [statistics.quantiles(times)[0] for times in found]


def _time_on_host(function: Callable[[], Any]) -> float:
    began = time.perf_counter()
    function()
    return 1e6 * (time.perf_counter() - began)
