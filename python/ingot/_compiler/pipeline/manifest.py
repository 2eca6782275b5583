"""What a package's manifest says about its weights."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from ingot._compiler.capture.weights import Weight, memory_of

# The runtime reads and sets a state's phase and counts under this name, so that a copy of the state includes them.
PHASE = "ingot.phase"


def phase_weights(plans: list[dict[str, Any]]) -> list[Weight]:
    variants = (variant for plan in plans for entry in plan["entries"] for variant in entry["variants"])
    sources = (symbol["source"] for variant in variants for symbol in variant.get("symbols", ()))
    if not (counts := [len(source.get("counts", ())) for source in sources if source["kind"] == "phase"]):
        return []
    sizes = (1 + max(counts),) if any(counts) else ()
    return [Weight(PHASE, torch.zeros(sizes, dtype=torch.int64, device="cpu"), named=False, state=True)]


def record(weight: Weight, *, external: bool) -> dict[str, Any]:
    tensor = weight.tensor
    found = {
        "name": weight.name,
        "aliases": weight.aliases,
        "dtype": str(tensor.dtype)[6:],
        "sizes": list(tensor.shape),
    }
    strides = {} if weight.strides == torch.empty(tensor.shape, device="meta").stride() else {"strides": weight.strides}
    flags = {"state": weight.state, "derived": weight.derived, "named": weight.named}
    return found | strides | flags | {"external": external and weight.named}


def _share_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    """For two views of one storage. Columns of one matrix span the same memory, and share none of it."""

    def span(view: torch.Tensor) -> tuple[int, int]:
        last = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        first = int(view.storage_offset())
        return first * view.itemsize, (first + last + 1) * view.itemsize

    (a_start, a_stop), (b_start, b_stop) = span(a), span(b)
    if not (a.numel() and b.numel()) or max(a_start, b_start) >= min(a_stop, b_stop):
        return False
    unit, start = min(a.itemsize, b.itemsize), min(a_start, b_start)
    taken = torch.zeros((max(a_stop, b_stop) - start) // unit, dtype=torch.bool, device="cpu")

    def within(view: torch.Tensor, first: int) -> torch.Tensor:
        width = view.itemsize // unit
        strides = [stride * width for stride in view.stride()]
        return taken.as_strided((*view.shape, width), (*strides, 1), (first - start) // unit)

    within(a, a_start).fill_(True)
    return bool(within(b, b_start).any())


def _sources(every: list[Weight]) -> Iterator[tuple[Weight, str]]:
    """Each weight with the name of a copy of it. Parameters that share memory are stored apart, so they count too."""
    by_memory = collections.defaultdict(list)
    for weight in every:
        yield from ((weight, copy) for copy in weight.copies)
        if weight.named and not weight.derived:
            by_memory[memory_of(weight.tensor)].append(weight)
    for a, b in (pair for group in by_memory.values() for pair in itertools.combinations(group, 2)):
        if _share_elements(a.tensor, b.tensor):
            yield from ((a, b.name), (b, a.name))


def copies(every: list[Weight], kept: set[Weight]) -> list[dict[str, str]]:
    """The manifest lists each name of an unused weight by itself, so there each needs a record."""
    names = {name for weight in kept for name in (weight.name, *weight.aliases)}
    return [
        {"weight": name, "copy": copy}
        for weight, copy in _sources(every)
        if copy in names and (weight in kept or weight.named)
        for name in (weight.name, *(() if weight in kept else weight.aliases))
    ]
