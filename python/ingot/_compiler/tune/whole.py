"""Measures how a plan as a whole is best launched: where kernels release the next early, and in how many lanes."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import os
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import torch

from ingot._compiler.eager.reference import copy_of
from ingot._compiler.pipeline import write
from ingot._compiler.pipeline.entries import Entry
from ingot._compiler.plan import pdl
from ingot._compiler.plan.emit import Contents
from ingot._compiler.plan.pdl import Releases
from ingot._compiler.triton import pdl_waits
from ingot._compiler.triton.targets import Target
from ingot._compiler.tune import timing
from ingot._compiler.tune.records import Records
from ingot._runtime.host import EVERY_OP
from ingot.model import Model, load

# The trial assembles every kernel again and writes the weights again, which only a long chain can repay.
_FEWEST_STEPS = 24
_MOST_BYTES = 2 << 30
_MARGIN = 1.01
_NOISE_MICROSECONDS = 0.5
_MOST_KINDS = 32
# Lanes cost a few microseconds to launch, which only a short call feels.
_LANES, _SHORT_MICROSECONDS = (None, 4, 2), 600
_Timer = Callable[[list[Callable[[], Any]], str], list[float]]


def _writes_what_lasts(variant: dict[str, Any]) -> bool:
    written = (o["buffer"] for step in variant["steps"] for o in step["operands"] if "w" in o["access"])
    nested = any(step["op"] in ("branch", "loop") for step in variant["steps"])
    return nested or any(variant["buffers"][index]["kind"] in ("input", "weight") for index in written)


def worth_trying(plan: dict[str, Any], target: Target, contents: Contents) -> bool:
    variants = [variant for entry in plan["entries"] for variant in entry["variants"]]
    steps = [step["op"] for variant in variants for step in variant["steps"]]
    long = any(len(variant["steps"]) >= _FEWEST_STEPS for variant in variants)
    light = sum(weight.tensor.nbytes for weight in contents.weights) <= _MOST_BYTES
    # Calling a model that writes its inputs or its state over and over could take it where no real call would.
    repeatable = "host" not in steps and "world" not in plan and not any(map(_writes_what_lasts, variants))
    repeatable &= not any(s["source"]["kind"] == "phase" for variant in variants for s in variant["symbols"])
    return target.arch >= pdl.FIRST_ARCH and long and light and repeatable


def facts(plan: dict[str, Any], entries: list[Entry]) -> Any:
    """What the verdict depends on. The kernels' code is left out, since it holds the paths of their sources."""
    leaves = [leaf for entry in entries for example in entry.arguments.examples for leaf in example.leaves]
    variants = [variant for entry in plan["entries"] for variant in entry["variants"]]
    return (
        [tuple(leaf.shape) for leaf in leaves if isinstance(leaf, torch.Tensor)],
        [(kernel["name"], kernel["config"]) for kernel in plan["kernels"]],
        [(variant["exprs"], [step["name"] for step in variant["steps"]]) for variant in variants],
    )


@dataclasses.dataclass(frozen=True)
class Way:
    """How to launch a plan. None leaves that part as it is."""

    releases: Releases | None = None
    lanes: int | None = None

    def entries(self, editor: pdl.Editor) -> list[dict[str, Any]]:
        lanes = {} if self.lanes is None else {"lanes": self.lanes}
        return [e | {"variants": [v | lanes for v in e["variants"]]} for e in editor.entries(self.releases)]

    def applied(self, plan: dict[str, Any], contents: Contents) -> dict[str, Any]:
        editor = pdl.Editor(plan, contents)
        with write.compile_pool() as pool:
            return editor.plan(self.entries(editor), pool)


@dataclasses.dataclass
class _Bench:
    """Times ways to launch a plan. Those that are compared are entries of one package, and so share its weights."""

    plan: dict[str, Any]
    contents: Contents
    entries: list[Entry]
    device: str
    folder: str
    quickest: float = math.inf

    def _load(self, ways: list[Way]) -> Model:
        editor = pdl.Editor(self.plan, self.contents)
        copies = [e | {"name": f"{e['name']}_{n}"} for n, way in enumerate(ways) for e in way.entries(editor)]
        with write.compile_pool() as pool:
            plan = editor.plan(copies, pool)
        write.package(path := os.path.join(self.folder, "trial.ingot"), [plan], self.contents, [])
        return load(path, self.device, host_ops=EVERY_OP)

    def times(self, ways: list[Way], timer: _Timer, *, every_example: bool = False) -> list[float]:
        """For each way, the geometric mean over the examples, so that a long one does not drown a short one."""
        model = self._load(ways)
        model.manual_seed(0)
        found = []
        for entry in self.entries:
            for example in entry.arguments.examples[: None if every_example else 1]:
                args, kwargs = example.arrange([copy_of(leaf, torch.device(self.device)) for leaf in example.leaves])
                names = (f"{entry.name}_{number}" for number in range(len(ways)))
                found.append(timer([functools.partial(model.entry(n), *args, **kwargs) for n in names], self.device))
        self.quickest = min(self.quickest, *found[0])
        return list(map(statistics.geometric_mean, zip(*found)))


def _on_device(calls: list[Callable[[], Any]], device: str) -> list[float]:
    """There and back, so that a falling clock favours none."""
    there, back = ([timing.time_calls(call, device) for call in order] for order in (calls, calls[::-1]))
    return list(map(statistics.mean, zip(there, back[::-1])))


def _best(ways: list[Way], times: list[float]) -> Way:
    """The first, unless another is clearly faster."""
    return ways[times.index(min(times))] if min(times) * _MARGIN < times[0] else ways[0]


def _refined(bench: _Bench, start: Releases, kinds: list[str]) -> Releases:
    """With every change, of one of these kinds of step, that is a gain by itself."""
    changes = [(kind, other) for kind in kinds for other in pdl_waits.RELEASES if other != start[kind]]
    before, *times = bench.times([Way(start), *(Way(start | dict([change])) for change in changes)], _on_device)
    gains = sorted((time, change) for time, change in zip(times, changes) if time < before - _NOISE_MICROSECONDS)
    return start | dict(change for _, change in reversed(gains))


def search(plan: dict[str, Any], contents: Contents, entries: list[Entry], device: str, full: bool) -> Way:
    variants = [variant for entry in plan["entries"] for variant in entry["variants"]]
    steps = [step for variant in variants for step in pdl.launches(variant["steps"])]
    kinds = collections.Counter(map(pdl.kind_of, steps))
    releases = [dict.fromkeys(kinds, release) for release in pdl_waits.RELEASES]
    with tempfile.TemporaryDirectory() as folder, torch.cuda.device(device):
        bench = _Bench(plan, contents, entries, device, folder)
        if full:
            times = bench.times(list(map(Way, releases)), _on_device)
            common = [kind for kind, _ in kinds.most_common(_MOST_KINDS)]
            releases.append(_refined(bench, releases[times.index(min(times))], common))
        ways = [Way(), *map(Way, releases)]
        way = _best(ways, bench.times(ways, _on_device, every_example=True))
        if bench.quickest > _SHORT_MICROSECONDS:
            return way
        ways = [Way(way.releases, lanes) for lanes in _LANES]
        return _best(ways, bench.times(ways, timing.time_waits))


def tuned(
    plan: dict[str, Any], records: Records, contents: Contents, entries: list[Entry], *, full: bool
) -> dict[str, Any]:
    """`full` lets each kind of step have a release of its own."""
    if not worth_trying(plan, records.target, contents):
        return plan
    key = facts(plan, entries), full
    if (found := records.get(key)) is None and records.device is not None:
        found = records.put(key, dataclasses.asdict(search(plan, contents, entries, records.device, full)))
    return plan if found is None else Way(**found).applied(plan, contents)
