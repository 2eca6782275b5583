"""Makes a large model cheap to time as a whole: its numbered layers take turns with the weights of the first few."""

from __future__ import annotations

import collections
import json
import re

from ingot._compiler.capture.weights import Weight
from ingot._compiler.pipeline.prune import variants_of
from ingot._compiler.plan.emit import Json, every_step
from ingot._compiler.sizes.exprs import Table
from ingot._compiler.tune.templates import BEYOND_CACHE

# Up to here, the weights are quick to write and to load.
_ALL_BYTES = 1 << 30


def _stand_ins(weights: list[Weight]) -> dict[int, int]:
    """Enough layers stay for each to have left the L2 cache by its next turn."""
    alike = collections.defaultdict(list)
    for index, weight in enumerate(weights):
        if not (weight.state or weight.derived):
            role = re.sub(r"\.\d+\b", "", weight.name, count=1)
            alike[role, weight.tensor.shape, weight.strides, weight.tensor.dtype].append(index)
    repeated = [indices for indices in alike.values() if len(indices) > 1]
    kept = 1 + 2 * BEYOND_CACHE // max(sum(weights[indices[0]].tensor.nbytes for indices in repeated), 1)
    return {index: indices[place % kept] for indices in repeated for place, index in enumerate(indices)}


def _redirect(variant: Json, moved: dict[int, int]) -> None:
    """A weight may have only one buffer, so any other that would stand for it becomes an empty temporary."""
    owners: dict[int, int] = {}
    targets = list(range(len(variant["buffers"])))
    for place, buffer in enumerate(variant["buffers"]):
        if buffer["kind"] == "weight":
            buffer["index"] = moved.get(buffer["index"], buffer["index"])
            targets[place] = owners.setdefault(buffer["index"], place)
            if targets[place] != place:
                variant["buffers"][place] = {"kind": "temp", "bytes": len(variant["exprs"])}
    (zero := Table())(0)
    variant["exprs"] += zero.nodes
    for operand in (operand for step in every_step(variant["steps"]) for operand in step["operands"]):
        operand["buffer"] = targets[operand["buffer"]]


def with_fewer_weights(plan: Json, weights: list[Weight]) -> tuple[Json, int]:
    """The plan or a copy of it, and the bytes of the weights that it needs."""
    moved = _stand_ins(weights) if sum(weight.tensor.nbytes for weight in weights) > _ALL_BYTES else {}
    if moved:
        plan = json.loads(json.dumps(plan))
        for variant in variants_of(plan):
            _redirect(variant, moved)
    return plan, sum(weight.tensor.nbytes for index, weight in enumerate(weights) if moved.get(index, index) == index)
