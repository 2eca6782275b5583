"""Keeps programmatic dependent launch for a plan only where the examples measure faster with it."""

from __future__ import annotations

import functools
import os
import tempfile
from typing import Any

import torch

import ingot
from ingot.launch.targets import Target
from ingot.lower.emit import Contents
from ingot.passes.early_launch import FIRST_ARCH
from ingot.pipeline import write
from ingot.pipeline.entries import Entry
from ingot.pipeline.reference import copy_of
from ingot.tuning import timing

# The trial compiles every kernel again and writes the weights twice, which only a long chain can repay.
_FEWEST_STEPS = 24
_MOST_BYTES = 2 << 30
_MARGIN = 1.02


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
    return target.arch >= FIRST_ARCH and long and light and repeatable


def facts(plan: dict[str, Any], entries: list[Entry]) -> Any:
    """What the verdict depends on. The kernels' code is left out, since it holds the paths of their sources."""
    leaves = [leaf for entry in entries for leaf in entry.arguments.examples[0].leaves]
    variants = [variant for entry in plan["entries"] for variant in entry["variants"]]
    return (
        [tuple(leaf.shape) for leaf in leaves if isinstance(leaf, torch.Tensor)],
        [(kernel["name"], kernel["config"]) for kernel in plan["kernels"]],
        [(variant["exprs"], [step["name"] for step in variant["steps"]]) for variant in variants],
    )


def _time(plan: dict[str, Any], contents: Contents, entries: list[Entry], device: str) -> float:
    with tempfile.TemporaryDirectory() as folder, torch.cuda.device(device):
        write.package(path := os.path.join(folder, "trial.ingot"), [plan], contents, [])
        model = ingot.load(path, device)
        model.manual_seed(0)
        total = 0.0
        for entry in entries:
            example = entry.arguments.examples[0]
            args, kwargs = example.arrange([copy_of(leaf, torch.device(device)) for leaf in example.leaves])
            total += timing.time_calls(functools.partial(model.entry(entry.name), *args, **kwargs), device)
        return total


def is_faster(
    early: dict[str, Any], plain: dict[str, Any], contents: Contents, entries: list[Entry], device: str
) -> bool:
    return _time(early, contents, entries, device) * _MARGIN < _time(plain, contents, entries, device)
