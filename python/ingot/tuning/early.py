"""Measures whether a plan gains by programmatic dependent launch, and where its kernels should release the next."""

from __future__ import annotations

import collections
import dataclasses
import functools
import os
import statistics
import tempfile
from typing import Any

import torch

import ingot
from ingot.launch import handover
from ingot.launch.targets import Target
from ingot.lower.emit import Contents
from ingot.passes import early_launch
from ingot.passes.early_launch import Releases
from ingot.pipeline import write
from ingot.pipeline.entries import Entry
from ingot.pipeline.reference import copy_of
from ingot.tuning import timing
from ingot.tuning.records import Records

# The trial assembles every kernel again and writes the weights again, which only a long chain can repay.
_FEWEST_STEPS = 24
_MOST_BYTES = 2 << 30
_MARGIN = 1.01
_NOISE_MICROSECONDS = 0.5
_MOST_KINDS = 32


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
    return target.arch >= early_launch.FIRST_ARCH and long and light and repeatable


def facts(plan: dict[str, Any], entries: list[Entry]) -> Any:
    """What the verdict depends on. The kernels' code is left out, since it holds the paths of their sources."""
    leaves = [leaf for entry in entries for example in entry.arguments.examples for leaf in example.leaves]
    variants = [variant for entry in plan["entries"] for variant in entry["variants"]]
    return (
        [tuple(leaf.shape) for leaf in leaves if isinstance(leaf, torch.Tensor)],
        [(kernel["name"], kernel["config"]) for kernel in plan["kernels"]],
        [(variant["exprs"], [step["name"] for step in variant["steps"]]) for variant in variants],
    )


@dataclasses.dataclass
class _Bench:
    """Times ways to launch a plan. Those that are compared are entries of one package, and so share its weights."""

    plan: dict[str, Any]
    contents: Contents
    entries: list[Entry]
    device: str
    folder: str

    def _load(self, trials: list[Releases | None]) -> ingot.Model:
        rewriter = early_launch.Rewriter(self.plan, self.contents)
        copies = [
            entry | {"name": f"{entry['name']}_{number}"}
            for number, releases in enumerate(trials)
            for entry in rewriter.entries(releases)
        ]
        with write.compile_pool() as pool:
            plan = rewriter.plan(copies, pool)
        write.package(path := os.path.join(self.folder, "trial.ingot"), [plan], self.contents, [])
        return ingot.load(path, self.device)

    def times(self, trials: list[Releases | None], *, every_example: bool) -> list[float]:
        """For each trial, the geometric mean over the examples, so that a long one does not drown a short one."""
        model = self._load(trials)
        model.manual_seed(0)
        found: list[list[float]] = [[] for _ in trials]
        for entry in self.entries:
            for example in entry.arguments.examples[: None if every_example else 1]:
                args, kwargs = example.arrange([copy_of(leaf, torch.device(self.device)) for leaf in example.leaves])
                calls = [model.entry(f"{entry.name}_{number}") for number in range(len(trials))]
                # There and back, so that a falling clock favours none.
                for call, times in [*(pairs := list(zip(calls, found))), *reversed(pairs)]:
                    times.append(timing.time_calls(functools.partial(call, *args, **kwargs), self.device))
        return list(map(statistics.geometric_mean, found))


def _refined(bench: _Bench, start: Releases, kinds: list[str]) -> Releases:
    """With every change, of one of these kinds of step, that is a gain by itself."""
    changes = [(kind, other) for kind in kinds for other in handover.RELEASES if other != start[kind]]
    before, *times = bench.times([start, *(start | dict([change]) for change in changes)], every_example=False)
    gains = sorted((time, change) for time, change in zip(times, changes) if time < before - _NOISE_MICROSECONDS)
    return start | dict(change for _, change in reversed(gains))


def search(plan: dict[str, Any], contents: Contents, entries: list[Entry], device: str, full: bool) -> Releases | None:
    variants = [variant for entry in plan["entries"] for variant in entry["variants"]]
    steps = [step for variant in variants for step in early_launch.launches(variant["steps"])]
    kinds = collections.Counter(map(early_launch.kind_of, steps))
    trials = [dict.fromkeys(kinds, release) for release in handover.RELEASES]
    with tempfile.TemporaryDirectory() as folder, torch.cuda.device(device):
        bench = _Bench(plan, contents, entries, device, folder)
        if full:
            times = bench.times([*trials], every_example=False)
            common = [kind for kind, _ in kinds.most_common(_MOST_KINDS)]
            trials.append(_refined(bench, trials[times.index(min(times))], common))
        plain, *times = bench.times([None, *trials], every_example=True)
    return trials[times.index(min(times))] if min(times) * _MARGIN < plain else None


def applied(plan: dict[str, Any], contents: Contents, releases: Releases) -> dict[str, Any]:
    rewriter = early_launch.Rewriter(plan, contents)
    with write.compile_pool() as pool:
        return rewriter.plan(rewriter.entries(releases), pool)


def tuned(
    plan: dict[str, Any], records: Records, contents: Contents, entries: list[Entry], *, full: bool
) -> dict[str, Any]:
    """`full` lets each kind of step have a release of its own."""
    if not worth_trying(plan, records.target, contents):
        return plan
    key = facts(plan, entries), full
    if (found := records.get(key)) is None and records.device is not None:
        found = records.put(key, {"releases": search(plan, contents, entries, records.device, full)})
    return plan if found is None or found["releases"] is None else applied(plan, contents, found["releases"])
