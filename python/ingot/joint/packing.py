"""Chooses the saved tensors that go from forward to backward as one. Each costs the host microseconds by itself."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ingot._backend.boundary import extent
from ingot._backend.packed import PackedArguments
from ingot.joint.calling import Calling
from ingot.joint.convention import CallingConvention

# The GPU spends longer on a larger tensor than the host does, and a larger whole is harder to find room for.
LARGEST_PART, LARGEST_WHOLE = 4 << 20, 256 << 20
_PART_ALIGNMENT, _INPUT_ALIGNMENT = 256, 16


def choose(
    calling: Calling, forward: CallingConvention, roots: Sequence[torch.Tensor], same: list[bool]
) -> dict[str, PackedArguments]:
    """`roots` are the forward entry's outputs. `same` says which saved tensors backward takes as forward gives them."""
    results, saved = forward.outputs[: calling.forward_outputs], forward.outputs[calling.forward_outputs :]
    shifts = [view[2] * roots[root].itemsize if view else 0 for root, *view in saved]
    unfit = {root for root, *_ in results}
    unfit |= {root for (root, *_), shift, fits in zip(saved, shifts, same) if shift % _INPUT_ALIGNMENT or not fits}
    parts: dict[int, tuple[int, int]] = {}
    total = 0
    for root, value in enumerate(roots):
        size = int(extent(value.shape, value.stride(), 0)) * value.itemsize
        if root not in unfit and 0 < size <= min(LARGEST_PART, LARGEST_WHOLE - total):
            parts[root] = total, size
            total += -(-size // _PART_ALIGNMENT) * _PART_ALIGNMENT
    if len(parts) < 2:
        return {}
    first = len(calling.kept)
    taken = {
        index: (parts[root][0] + shift, parts[root][1] - shift)
        for index, ((root, *_), shift) in enumerate(zip(saved, shifts), first)
        if root in parts
    }
    return {
        "forward": PackedArguments("output", total, parts, len(roots) - len(parts)),
        "backward": PackedArguments("input", total, taken, first + len(saved) - len(taken)),
    }


def convention_with(plain: CallingConvention, packed: PackedArguments) -> CallingConvention:
    """The packed tensor is the last tensor that is saved."""
    if packed.kind == "input":
        spans = [[packed.number(index), length] for index, length in plain.spans if index not in packed.parts]
        return CallingConvention(spans, plain.outputs)
    outputs = [[packed.number(root), *view] for root, *view in plain.outputs if root not in packed.parts]
    return CallingConvention(plain.spans, [*outputs, [packed.place]])
