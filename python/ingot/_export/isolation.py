"""Validates a declaration of batching: a request's result is the same alone and in a batch, whatever its company.

The requests go through the runtime's own batcher. Alone, a request may run other kernels, so it need only agree within
rounding. When only the other requests' values change, the kernels stay the same, and no bit of its result may change.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ingot._compiler.capture.arguments import Example
from ingot._compiler.capture.shapes import Dimension
from ingot._compiler.eager.values import Vary, example_at
from ingot._compiler.pipeline.programs import Programs
from ingot._compiler.plan import steps
from ingot._compiler.plan.program import Program
from ingot._compiler.triton import targets
from ingot._compiler.triton.targets import Target
from ingot._export.batching import Declaration
from ingot._runtime.host import EVERY_OP
from ingot.errors import Error
from ingot.model import Batcher, load

Leaves = list[Any]
Point = dict[Dimension, int]
_MOST_REQUESTS = 4
# Times that a batch is repeated to find out whether its bits change by themselves, as sums of atomics do.
_REPEATS = 8


def _error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """Relative, in the norm; for integers, the share that differs."""
    if not (got.is_floating_point() or got.is_complex()):
        return float((got != expected).sum()) / max(got.numel(), 1)
    a, b = (torch.view_as_real(x).double() if x.is_complex() else x.double() for x in (got, expected))
    difference = (a - b).where((a != b) & ~(a.isnan() & b.isnan()), 0).nan_to_num(math.inf, math.inf).norm()
    return float(difference / b.nan_to_num(0, 0, 0).norm()) if difference else 0.0


def _errors(got: Leaves, expected: Leaves) -> list[float]:
    return [_error(a, b) for a, b in zip(got, expected, strict=True)]


def _rounding(programs: list[Program], device: str) -> float:
    """The relative error that other kernels may make, going by the narrowest floats that the entry computes with."""
    dtypes = {value.layout.dtype for program in programs for value in program.trace.tape.storages}
    if any(dtype.is_floating_point and dtype.itemsize < 4 for dtype in dtypes):
        return 3e-2
    return 2e-4 if device == "cpu" else 5e-3


class _Trials:
    def __init__(self, declared: Declaration, programs: list[Program], batcher: Batcher, device: str) -> None:
        self._declared, self._programs, self._batcher = declared, programs, batcher
        self._random, self._generator = random.Random(0), torch.Generator().manual_seed(0)
        self._tolerance = _rounding(programs, device)
        # Values read from tensors may choose the kernels.
        every = (step for program in programs for block in steps.blocks(program.steps) for step in block)
        self._exact = not any(isinstance(step, steps.Read) for step in every)
        # A GPU does not survive a user's kernel that made-up integers lead astray.
        self._bold = device == "cpu"

    def run(self) -> int:
        """Returns how many batches were validated."""
        count, failure = 0, None
        for example, totals in self._points():
            try:
                made = self._requests(example, totals)
            except Error as error:
                failure = error
                continue
            count += len(made) > 1 and self._compare(example, *map(list, zip(*made, strict=True)))
        if not count:
            reason = (
                f"the model refuses requests made from the examples: {failure}" if failure else "no two requests fit"
            )
            self._declared.refuse(f"no batch could be validated, as {reason}")
        return count

    def _points(self) -> Iterator[tuple[Example, Point]]:
        """The sizes of whole batches: near each example, and where each variant was traced."""
        declared = self._declared
        for example in declared.entry.arguments.examples:
            for parts, stretch in ((_MOST_REQUESTS, 1), (2, 2)):
                grown = {d: max(example.point[d], parts * (max(d.low or 0, 1) + 1)) for d in declared.joined}
                grown |= {declared.batch: max(declared.batch.low or 0, 1) * parts + parts // _MOST_REQUESTS}
                grown |= {d: max(stretch * example.point[d], (d.low or 0) + 8) for d in declared.padded}
                yield example, example.point | {d: min(size, d.high or size) for d, size in grown.items()}
        for trace in (program.trace for program in self._programs):
            yield trace.example, {d: int(trace.env.point[symbol]) for d, symbol in trace.symbols.items()}

    def _parts(self, total: int, count: int, least: int) -> list[int]:
        cuts = sorted(self._random.randint(0, total - count * least) for _ in range(count - 1))
        return [least + b - a for a, b in zip([0, *cuts], [*cuts, total - count * least], strict=True)]

    def _requests(self, example: Example, totals: Point) -> list[tuple[Leaves, Leaves]]:
        """Requests that make a batch of those sizes, each with its result alone."""
        declared, totals = self._declared, example.point | totals
        least = {d: max(d.low or 0, int(d == declared.batch)) for d in declared.joined}
        count = min(_MOST_REQUESTS, *(totals[d] // low for d, low in least.items() if low))
        if count < 2:
            return []
        sizes = {d: self._parts(totals[d], count, low) for d, low in least.items()}
        for d in declared.padded:
            shortest = min(max(d.low or 0, 2), totals[d])
            sizes[d] = [shortest, totals[d], *(self._random.randint(shortest, totals[d]) for _ in range(count - 2))]
        made: list[tuple[Leaves, Leaves]] = []
        for index in range(count):
            point = totals | {d: parts[index] for d, parts in sizes.items()}
            made.append(self._request(example, point, made[0][0] if made else None))
        return made

    def _request(self, example: Example, point: Point, first: Leaves | None) -> tuple[Leaves, Leaves]:
        kinds = [Vary.EVERYTHING] * self._bold + [Vary.FLOATS, Vary.NOTHING]
        while True:
            made = example_at(example, point, kinds.pop(0), self._random.randrange(1 << 12), keep_scalars=True)
            leaves = [leaf.cpu() if isinstance(leaf, torch.Tensor) else leaf for leaf in made.leaves]
            for index, rule in enumerate(self._declared.inputs):
                if rule is None and first is not None:
                    leaves[index] = first[index]
                elif rule and "describes" in rule:
                    leaves[index] = self._bounds(rule, leaves[index], leaves)
            try:
                return leaves, self._batcher._together([leaves])[0]
            except Error:
                if not kinds:
                    raise

    def _bounds(self, rule: Mapping[str, Any], like: torch.Tensor, leaves: Leaves) -> torch.Tensor:
        described = self._declared.inputs[rule["described"]]
        assert described is not None
        total, rows = leaves[rule["described"]].shape[described["axis"]], len(like) - (rule["describes"] == "offsets")
        lengths = torch.tensor([0, *self._parts(total, rows, int(total >= rows))] if rows else [0], device="cpu")
        return (lengths[1:] if rule["describes"] == "lengths" else lengths.cumsum(0)[: len(like)]).to(like.dtype)

    def _changed(self, example: Example, request: Leaves, wildness: int) -> Leaves:
        """Other values in the same sizes: the example's, then far larger floats, then NaN and new flags."""
        changed = list(request)
        for index, rule in enumerate(self._declared.inputs):
            leaf, known = request[index], example.leaves[index]
            if rule is None or "describes" in rule or leaf is None or not known.numel():
                continue
            picks = torch.randint(known.numel(), leaf.shape, generator=self._generator, device="cpu")
            values = known.detach().cpu().flatten()[picks]
            if leaf.is_floating_point() or leaf.is_complex():
                wide = values if leaf.itemsize > 1 else values.float()
                values = (wide, 64 * wide + 8, wide * math.nan)[wildness]
            elif wildness == 2 and self._bold and (values == leaf).all():
                values = torch.where(leaf.long() > 0, leaf.long() - 1, 1)
            changed[index] = values.to(leaf.dtype)
        return changed

    def _compare(self, example: Example, requests: list[Leaves], alone: list[Leaves]) -> bool:
        refuse, names = self._declared.refuse, self._declared.entry.arguments.names

        def where(position: int) -> str:
            pairs = zip(names, requests[position], strict=True)
            shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in pairs if isinstance(x, torch.Tensor))
            return f"request {position + 1} of {len(requests)} ({shapes})"

        try:
            batched = self._batcher._together(requests)
        except Error as failure:
            refuse(f"{len(requests)} requests that run alone fail together: {failure}")
        tested = False
        for wildness, parity in ((wildness, parity) for wildness in range(3) for parity in range(2)):
            others = [r if i % 2 == parity else self._changed(example, r, wildness) for i, r in enumerate(requests)]
            try:
                again = self._batcher._together(others)
            except Error:
                continue
            tested = True
            for position in range(parity, len(requests), 2):
                for output, error in enumerate(_errors(again[position], batched[position])):
                    if error > self._tolerance or (error and self._is_repeatable(requests, batched)):
                        refuse(
                            f"output {output} of {where(position)} changes by {error:.2g} of its size when the other "
                            f"requests' values {'are NaN or differ' if wildness == 2 else 'differ'}, so requests would "
                            "see each other's data. Keep every operation within a row, or leave batching out"
                        )
        for position, (got, expected) in enumerate(zip(batched, alone, strict=True)):
            for output, error in enumerate(_errors(got, expected)):
                if error > self._tolerance:
                    refuse(
                        f"output {output} of {where(position)} differs by {error:.2g} of its size between the batch "
                        "and a call alone. The result must not depend on padding, or on the batch's sizes"
                    )
        return tested

    def _is_repeatable(self, requests: list[Leaves], batched: list[Leaves]) -> bool:
        repeats = (self._batcher._together(requests) for _ in range(_REPEATS))
        self._exact = self._exact and not any(any(_errors(*pair)) for again in repeats for pair in zip(again, batched))
        return self._exact


def validate(
    path: str,
    weights: str | None,
    declarations: list[Declaration],
    programs: Mapping[Target, Programs],
    progress: Callable[[str], None],
) -> list[str]:
    """Raises `ExportError`, or returns notes for the report. It runs on a GPU if there is one, else on the CPU."""
    if not declarations:
        return []
    target, device = next((t, d) for t in sorted(programs, key=lambda t: t.is_cpu) if (d := targets.device_for(t)))
    model, notes = load(path, device, weights=weights, host_ops=EVERY_OP, map_weights=True), []
    for declared in declarations:
        name = declared.entry.name
        progress(f"validating batches of {name}")
        count = _Trials(declared, declared.programs_in(programs[target]), Batcher(model, name), device).run()
        notes.append(f"the requests of {name!r} combine; {count} batches were validated on {device}")
    return notes
