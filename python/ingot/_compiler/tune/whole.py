"""Measures how each entry as a whole is best launched: where kernels release the next early, and in how many lanes."""

from __future__ import annotations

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
from ingot._compiler.plan import pdl
from ingot._compiler.plan.emit import Contents, every_step
from ingot._compiler.plan.pdl import Releases
from ingot._compiler.triton import helpers, pdl_waits
from ingot._compiler.triton.targets import Target
from ingot._compiler.tune import layers, timing
from ingot._compiler.tune.records import Records
from ingot._compiler.validation.judge import Case
from ingot.model import load

# The trial assembles every kernel again, which only a chain can repay.
_FEWEST_STEPS = 8
# It also writes the weights to a file, and loads them beside the model's own.
_MOST_BYTES = 8 << 30
_MARGIN = 1.01
_NOISE_MICROSECONDS, _NOISE_SHARE = 0.5, 0.003
_MOST_KINDS, _REPEATED_KINDS, _REPEATS = 32, 8, 4
# Lanes cost a few microseconds to launch, which only a short call feels.
_LANES, _SHORT_MICROSECONDS = (None, 4, 2, 1), 600
_Timer = Callable[[list[Callable[[], Any]], str], list[float]]


def _variants(plan: dict[str, Any]) -> list[dict[str, Any]]:
    return [variant for entry in plan["entries"] for variant in entry["variants"]]


def _writes_an_input(variant: dict[str, Any]) -> bool:
    written = (o["buffer"] for step in variant["steps"] for o in step["operands"] if "w" in o["access"])
    return any(variant["buffers"][index]["kind"] == "input" for index in written)


def worth_trying(plan: dict[str, Any], target: Target) -> bool:
    blocks = [[step["op"] for step in every_step(variant["steps"])] for variant in _variants(plan)]
    alone = "world" not in plan and not any("host" in block for block in blocks)
    return target.arch >= pdl.FIRST_ARCH and alone and max(map(len, blocks)) >= _FEWEST_STEPS


def facts(plan: dict[str, Any], cases: list[Case]) -> Any:
    """What the verdict depends on. The kernels' code is left out, since it holds the paths of their sources."""
    return (
        [tuple(leaf.shape) for case in cases for leaf in case.example.leaves if isinstance(leaf, torch.Tensor)],
        [(kernel["name"], kernel["config"]) for kernel in plan["kernels"]],
        [(variant["exprs"], [step["name"] for step in variant["steps"]]) for variant in _variants(plan)],
    )


@dataclasses.dataclass(frozen=True)
class Way:
    """How to launch an entry. None leaves that part as it is."""

    releases: Releases | None = None
    lanes: int | None = None

    def entry(self, editor: pdl.Editor, entry: dict[str, Any]) -> dict[str, Any]:
        lanes = {} if self.lanes is None else {"lanes": self.lanes}
        return entry | {"variants": [variant | lanes for variant in editor.entry(entry, self.releases)["variants"]]}


def applied(ways: list[Way], plan: dict[str, Any], contents: Contents) -> dict[str, Any]:
    """There is a way for each entry."""
    editor = pdl.Editor(plan, contents)
    with helpers.Pool() as pool:
        return editor.plan([way.entry(editor, entry) for way, entry in zip(ways, plan["entries"], strict=True)], pool)


@dataclasses.dataclass
class _Bench:
    """Times ways to launch its cases' entry. Those that are compared are in one package, and so share its weights."""

    plan: dict[str, Any]
    contents: Contents
    cases: list[Case]
    device: str
    folder: str
    quickest: float = math.inf

    def _write(self, ways: list[Way]) -> str:
        """Each entry's copy number 0 serves the calls that lead up to a case."""
        editor = pdl.Editor(self.plan, self.contents)
        copies = [
            way.entry(editor, entry) | {"name": f"{entry['name']}_{number}"}
            for entry in self.plan["entries"]
            for number, way in enumerate([Way(), *(ways if entry["name"] == self.cases[0].entry.name else [])])
        ]
        with helpers.Pool() as pool:
            plan = editor.plan(copies, pool)
        write.package(path := os.path.join(self.folder, "trial.ingot"), [plan], self.contents, [])
        return path

    def _leaves(self, case: Case) -> list[Any]:
        return [copy_of(leaf, torch.device(self.device)) for leaf in case.example.leaves]

    def _times_of(self, path: str, case: Case, count: int, timer: _Timer) -> list[float]:
        # Newly loaded, so that each way's first call builds the graph of this case's sizes.
        model = load(path, self.device, max_graphs=1)
        model.manual_seed(0)

        def call(of: Case, leaves: list[Any], number: int = 0) -> Callable[[], Any]:
            args, kwargs = of.example.arrange(leaves)
            return functools.partial(model.entry(f"{of.entry.name}_{number}"), *args, **kwargs)

        leaves, variants = self._leaves(case), _variants(self.plan)
        calls = [call(case, leaves, number) for number in range(1, count + 1)]
        phased = any(symbol["source"]["kind"] == "phase" for variant in variants for symbol in variant["symbols"])
        written = any(map(_writes_an_input, variants))
        if not (phased or written or any(weight.state for weight in self.contents.weights)):
            return timer(calls, self.device)

        # Calls that only followed one another could take the state or an input where no real call would.
        def restore() -> None:
            model.reset_state()
            for each in case.earlier:
                call(each, self._leaves(each))()
            for leaf, given in zip(leaves, case.example.leaves, strict=True):
                if written and isinstance(leaf, torch.Tensor) and 0 not in leaf.stride():
                    leaf.copy_(given)

        return timing.time_waits(calls, self.device, restore)

    def times(self, ways: list[Way], timer: _Timer, *, every_example: bool = False) -> list[float]:
        """For each way, the geometric mean over the examples, so that a long one does not drown a short one."""
        path = self._write(ways)
        cases = [case for case in self.cases if every_example or case.example is case.entry.arguments.examples[0]]
        found = [self._times_of(path, case, len(ways), timer) for case in cases]
        self.quickest = min(self.quickest, *found[0])
        return list(map(statistics.geometric_mean, zip(*found)))


def _on_device(calls: list[Callable[[], Any]], device: str) -> list[float]:
    """There and back, so that a falling clock favours none."""
    there, back = ([timing.time_calls(call, device) for call in order] for order in (calls, calls[::-1]))
    return list(map(statistics.mean, zip(there, back[::-1])))


def _best(ways: list[Way], times: list[float]) -> Way:
    """The first that no other clearly beats."""
    return next(way for way, time in zip(ways, times) if time <= min(times) * _MARGIN)


def _refined(bench: _Bench, start: Releases, kinds: list[str]) -> Releases:
    """With every change, of one of these kinds of step, that is a gain by itself."""
    changes = [(kind, other) for kind in kinds for other in pdl_waits.RELEASES if other != start[kind]]
    before, *times = bench.times([Way(start), *(Way(start | dict([change])) for change in changes)], _on_device)
    noise = max(_NOISE_MICROSECONDS, _NOISE_SHARE * before)
    gains = sorted((time, change) for time, change in zip(times, changes) if time < before - noise)
    return start | dict(change for _, change in reversed(gains))


def search(plan: dict[str, Any], contents: Contents, cases: list[Case], device: str, full: bool) -> Way:
    room = min(_MOST_BYTES, torch.cuda.mem_get_info(device)[0] // 2)
    plan, size = layers.with_fewer_weights(plan, contents.weights)
    if size > room:
        # No block then starts before the last kernel's have ended, so none can crowd onto the wrong SM.
        return Way({})
    kinds = pdl.kinds(plan | {"entries": [e for e in plan["entries"] if e["name"] == cases[0].entry.name]})
    repeated = [kind for kind, count in kinds.most_common(_REPEATED_KINDS) if count >= _REPEATS]
    # Of those that tie at the examples' sizes, the earliest release tends to be fastest at others.
    releases = [dict.fromkeys(kinds, release) for release in reversed(pdl_waits.RELEASES)]
    with tempfile.TemporaryDirectory() as folder, torch.cuda.device(device):
        bench = _Bench(plan, contents, cases, device, folder)
        if common := [kind for kind, _ in kinds.most_common(_MOST_KINDS)] if full else repeated:
            times = bench.times(list(map(Way, releases)), _on_device)
            releases.append(_refined(bench, releases[times.index(min(times))], common))
        # A kernel at which lanes join cannot start early, so one lane may be best.
        ways = [Way(), *(Way(release, lanes) for lanes in (None, 1) for release in releases)]
        way = _best(ways, bench.times(ways, _on_device, every_example=True))
        if bench.quickest > _SHORT_MICROSECONDS:
            return way
        ways = [Way(way.releases, lanes) for lanes in dict.fromkeys((way.lanes, *_LANES))]
        return _best(ways, bench.times(ways, timing.time_waits))


def tuned(
    plan: dict[str, Any], records: Records, contents: Contents, cases: list[Case], *, full: bool
) -> dict[str, Any]:
    """The kinds of step that are repeated most get releases of their own; with `full`, the others too."""

    def way_of(entry: dict[str, Any]) -> Way:
        own, alone = [case for case in cases if case.entry.name == entry["name"]], plan | {"entries": [entry]}
        if not (own and worth_trying(alone, records.target)):
            return Way()
        key = facts(alone, own), full
        if (found := records.get(key)) is None and records.device is not None:
            found = records.put(key, dataclasses.asdict(search(plan, contents, own, records.device, full)))
        return Way(**found or {})

    ways = list(map(way_of, plan["entries"]))
    return plan if all(way == Way() for way in ways) else applied(ways, plan, contents)
