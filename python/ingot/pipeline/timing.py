"""Times steps on the attached GPU as they will run: from a package, inside a CUDA graph."""

from __future__ import annotations

import functools
import itertools
import math
import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch

import ingot
from ingot.errors import ExportError
from ingot.launch.targets import Target
from ingot.lower.binaries import Binaries
from ingot.lower.emit import Contents, PlanWriter, StepWriter
from ingot.lower.steps import Step, dtype_name
from ingot.pipeline import write
from ingot.sizes.env import SizeEnv
from ingot.sizes.exprs import Table

_TIMED_RUNS = 5
_BUSY_CYCLES = 400_000


def time_steps(chains: list[list[Step]], inputs: list[torch.Tensor], target: Target) -> list[float]:
    """Microseconds for each list of steps, run as an entry of a package; infinite where it does not compile."""
    contents = Contents()
    entries: list[dict[str, Any]] = []
    with write.compile_pool() as pool:
        plan = PlanWriter(Binaries(target, pool), contents)
        env = SizeEnv()
        for index, writer in enumerate([StepWriter(plan, env, chain, Table()) for chain in chains]):
            layouts = ({"sizes": [writer.table(len(x))], "strides": [writer.table(1)]} for x in inputs)
            specs = [{"kind": "tensor", "dtype": dtype_name(inputs[0].dtype), "alignment": 16} | x for x in layouts]
            try:
                variant = writer.write_alone(specs)
            except ExportError:
                continue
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
