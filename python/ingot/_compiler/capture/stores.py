"""Gives each tensor that a traced call leaves in Python a weight, in which it waits for the next call."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from ingot._compiler.capture.reach import unrecorded
from ingot._compiler.capture.recorder import Recorder, shares_memory
from ingot._compiler.capture.tape import Layout
from ingot._compiler.capture.weights import Weight, Weights, extent, identity, memory_of, overlap, viewing
from ingot._compiler.sizes.exprs import expr_of, symbols_of
from ingot._torch.fake import FakeTensor
from ingot._torch.tensors import is_dense
from ingot.errors import ExportError


def is_fixed(*numbers: Any) -> bool:
    return not symbols_of(*map(expr_of, numbers))


def fits(place: Any, tensor: torch.Tensor) -> bool:
    """Whether `place` is a real tensor into which this one can be copied as it is."""
    if type(place) not in (torch.Tensor, torch.nn.Parameter) or place.layout != torch.strided:
        return False
    sizes = tuple(map(expr_of, tensor.shape))
    repeats = any(stride == 0 and size > 1 for size, stride in zip(place.shape, place.stride()))
    return place.dtype == tensor.dtype and tuple(place.shape) == sizes and not repeats


def real_view(recorder: Recorder, tensor: torch.Tensor) -> torch.Tensor | None:
    """The real tensor that this one is, if it is a fixed view of a weight."""
    if not isinstance(tensor, FakeTensor):
        return tensor
    weight, layout = recorder.storage(tensor).origin, Layout.of(tensor)
    if not isinstance(weight, Weight) or not is_fixed(*layout.sizes, *layout.strides, layout.offset):
        return None
    sizes, strides = tuple(map(expr_of, layout.sizes)), tuple(map(expr_of, layout.strides))
    if weight.strides != weight.tensor.stride():
        return weight.tensor if fits(weight.tensor, tensor) and strides == weight.strides else None
    start = extent(weight.tensor).start + expr_of(layout.offset) * layout.dtype.itemsize
    return viewing(weight.tensor, start, layout.dtype, sizes, strides)


class _Taken:
    """Memory that some place in Python still refers to."""

    def __init__(self) -> None:
        self._tensors: dict[int, list[torch.Tensor]] = collections.defaultdict(list)

    def add(self, tensor: torch.Tensor) -> None:
        if tensor.layout == torch.strided:
            self._tensors[memory_of(tensor)].append(tensor)

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return any(overlap(tensor, other) for other in self._tensors[memory_of(tensor)])


@dataclasses.dataclass
class Store:
    path: str
    place: torch.Tensor
    value: torch.Tensor


class Stores:
    """What all traces of a model have stored, and which of it some call reads."""

    def __init__(self) -> None:
        self.read: set[Weight] = set()
        self.assigned: set[Weight] = set()
        self._written: set[Weight] = set()
        self._made: dict[tuple[Any, ...], torch.Tensor] = {}
        self._shared: list[tuple[Weight, Weight]] = []
        # The tensors that have stood at each path where one was assigned.
        self._stood: dict[str, dict[Any, torch.Tensor]] = collections.defaultdict(dict)

    def note(self, recorder: Recorder) -> None:
        """Takes in what the model's own code has done with weights."""
        used = [storage for storage in recorder.tape.inputs if isinstance(storage.origin, Weight)]
        self.read.update(storage.origin for storage in used)
        self._written.update(storage.origin for storage in used if storage.written)

    def place(
        self,
        recorder: Recorder,
        now: dict[str, Any],
        before: dict[str, Any],
        first: dict[str, Any],
        data: dict[int, torch.Tensor],
    ) -> tuple[dict[str, torch.Tensor], list[Store]]:
        """The real tensor for each path whose tensor has changed, and the copies that must fill those.

        The dicts have the values by path: after the call, before it, and before any call. `data` has what was assigned
        to a tensor's `.data`, by the tensor's id.
        """
        taken, left = _Taken(), {}
        placed: dict[str, Any] = {}
        stores: list[Store] = []
        for path, tensor in now.items():
            if issubclass(type(tensor), torch.Tensor):
                old: Any = before.get(path)
                if id(tensor) in data and tensor is old:
                    stores += [] if old in taken else [Store(path, old, data[id(old)])]
                    self._stood[path][identity(old)] = old.detach()
                elif id(tensor) in data:
                    tensor = data[id(tensor)]
                real = old if tensor is old else real_view(recorder, tensor)
                if tensor is old or (real is not None and fits(old, real) and identity(old) == identity(real)):
                    taken.add(old)
                    placed[path] = old
                else:
                    left[path] = tensor, real
        for path, (_, real) in left.items():
            if real is not None and real in taken:
                placed[path] = real
        for path in left.keys() & placed.keys():
            taken.add(placed[path])
        for path, (tensor, real) in ((path, pair) for path, pair in left.items() if path not in placed):
            if twin := next((store for store in stores if _same_view(store.value, tensor)), None):
                placed[path] = twin.place if twin.value is tensor else twin.place.detach()
                continue
            places: Any = itertools.chain(
                (before.get(path), first.get(path)), self._new(recorder.weights, path, tensor)
            )
            placed[path] = next(place for place in places if fits(place, tensor) and place not in taken)
            taken.add(placed[path])
            stores.append(Store(path, placed[path], tensor))
            self.read.update([] if real is None else [recorder.weights.locate(real)[0]])
        for path in left:
            stood: Any = (t for t in (before.get(path), placed[path]) if issubclass(type(t), torch.Tensor))
            self._stood[path] |= {identity(tensor): tensor for tensor in stood}
        return placed, stores

    def _new(self, weights: Weights, path: str, tensor: torch.Tensor) -> Iterator[torch.Tensor]:
        sizes = tuple(map(expr_of, tensor.shape))
        for count in itertools.count():
            if (key := (path, tensor.dtype, sizes, count)) not in self._made:
                made = torch.zeros(sizes, dtype=tensor.dtype, device="cpu")
                if is_fixed(*tensor.stride()) and is_dense(tensor):
                    made = made.as_strided(sizes, tuple(map(expr_of, tensor.stride())))
                self._made[key] = weights.locate(made, path)[0].tensor
            yield self._made[key]

    def record(self, recorder: Recorder, stores: list[Store], results: list[Any]) -> set[Weight]:
        """Ends the tape with the copies. Gives the weights that were left out because no call has read them so far."""
        with unrecorded():
            weights = [recorder.weights.locate(store.place)[0] for store in stores]
            pairs = itertools.combinations(zip(stores, weights), 2)
            self._shared += [(one, other) for (a, one), (b, other) in pairs if _may_overlap(a.value, b.value)]
        self.assigned.update(weights)
        live = self.read | recorder.weights.registered
        copies = [(recorder.fake(s.place), s.value.clone()) for s, weight in zip(stores, weights) if weight in live]
        for kept, _ in copies:
            # A result that views the old tensor keeps the old values.
            results[:] = [
                r.clone() if isinstance(r, torch.Tensor) and _views(recorder, r, kept) else r for r in results
            ]
        for kept, value in copies:
            kept.copy_(value)
        return set(weights) - live

    def check_sharing(self) -> None:
        for pair in self._shared:
            if not self._written.isdisjoint(pair) and self.read.issuperset(pair):
                raise ExportError(
                    f"a call leaves {pair[0].name!r} and {pair[1].name!r} as views of one tensor, and a later call "
                    "writes into one of them; keep the whole tensor, and take the views in each call"
                )

    def by_path(self) -> dict[str, torch.Tensor]:
        """The paths at which one and the same place always stands."""
        return {path: next(iter(stood.values())) for path, stood in self._stood.items() if len(stood) == 1}


def _views(recorder: Recorder, tensor: torch.Tensor, kept: torch.Tensor) -> bool:
    return shares_memory(recorder.fake(tensor), kept)


def _same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    first, second = ((t.dtype, *map(expr_of, (t.storage_offset(), *t.shape, *t.stride()))) for t in (a, b))
    return shares_memory(a, b) and first == second


def _may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    return shares_memory(a, b) and (
        not is_fixed(*a.stride(), *b.stride(), a.storage_offset(), b.storage_offset()) or overlap(a, b)
    )
