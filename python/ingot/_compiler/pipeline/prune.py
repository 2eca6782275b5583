"""Leaves out of a package the weights and kernels that no plan refers to, such as those of a dropped target."""

from __future__ import annotations

import copy
from collections.abc import Iterator

from ingot._compiler.capture.weights import Weight
from ingot._compiler.plan.emit import Json, every_step


def variants_of(plan: Json) -> Iterator[Json]:
    yield from (variant for entry in plan["entries"] for variant in entry["variants"])
    if plan.get("prepare"):
        yield plan["prepare"]


def _weight_buffers(plans: list[Json]) -> list[Json]:
    return [b for plan in plans for variant in variants_of(plan) for b in variant["buffers"] if b["kind"] == "weight"]


def _launches(plan: Json) -> list[Json]:
    steps = (step for variant in variants_of(plan) for step in every_step(variant["steps"]))
    return [way for step in steps for way in step.get("alternatives", ()) if "kernel" in way]


def _renumber(users: list[Json], field: str) -> list[int]:
    """Closes the gaps among the indices that `users` hold, and gives the old ones in their new order."""
    used = sorted({user[field] for user in users})
    new = {old: index for index, old in enumerate(used)}
    # One record may be in several lists.
    for user in {id(user): user for user in users}.values():
        user[field] = new[user[field]]
    return used


def used_only(plans: list[Json], weights: list[Weight]) -> tuple[list[Json], list[Weight]]:
    """The plans are copied if they must change."""
    if len({buffer["index"] for buffer in _weight_buffers(plans)}) == len(weights) and all(
        len({way["kernel"] for way in _launches(plan)}) == len(plan["kernels"]) for plan in plans
    ):
        return plans, weights
    plans = [copy.deepcopy(plan) for plan in plans]
    for plan in plans:
        plan["kernels"] = [plan["kernels"][index] for index in _renumber(_launches(plan), "kernel")]
    return plans, [weights[index] for index in _renumber(_weight_buffers(plans), "index")]
