"""Traces a bare Triton launch as one opaque op, which makes the same launch again, autotuner and hooks included."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from ingot._compiler.triton import anywhere, targets
from ingot._compiler.triton.call import KernelCall, rebuild, specialize
from ingot._compiler.triton.compiler import UNFIT, accesses
from ingot._compiler.triton.intercept import Launcher
from ingot._torch import training


@dataclasses.dataclass(frozen=True)
class Operand:
    """Stands for the op's tensor of that number, counting those that it reads first."""

    index: int


def map_tensors(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Reaches into tuples, and into descriptors and reinterpreted tensors, which hold theirs as `base`."""
    if isinstance(value, torch.Tensor | Operand):
        return convert(value)
    if isinstance(value, tuple):
        return rebuild(value, [map_tensors(item, convert) for item in value])
    if isinstance(value, dict):
        return {key: map_tensors(item, convert) for key, item in value.items()}
    if isinstance(getattr(value, "base", None), torch.Tensor | Operand):
        value = copy.copy(value)
        value.base = convert(value.base)
        vars(value).pop("data", None)
    return value


@dataclasses.dataclass
class Recorded:
    """`grids` has the grid for each choice of the `tuned` parameters, since the caller's function may not last."""

    kernel: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tuned: list[str]
    grids: dict[tuple[Any, ...], tuple[int, ...]]
    # What it came to under the first config.
    first: KernelCall | None = None

    def grid(self, values: dict[str, Any]) -> tuple[int, ...]:
        return self.grids[_choice(self.tuned, values)]


def _choice(tuned: list[str], values: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(getattr(values.get(name), "value", values.get(name)) for name in tuned)


RECORDED: list[Recorded] = []


@torch.library.custom_op("ingot::launch_again", mutates_args=("writes",), tags=(torch.Tag.needs_exact_strides,))
def launch_again(index: int, reads: list[torch.Tensor], writes: list[torch.Tensor]) -> None:
    recorded, tensors = RECORDED[index], [*reads, *writes]
    args, kwargs = map_tensors((recorded.args, recorded.kwargs), lambda operand: tensors[operand.index])
    anywhere.launch(recorded.kernel, recorded.grid, *args, **kwargs)


LAUNCH = torch.ops.ingot.launch_again.default


def record(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """Enters a launch with no choices, as a repro script does, and gives its number."""
    RECORDED.append(Recorded(kernel, args, kwargs, [], {(): grid}))
    return len(RECORDED) - 1


def _tuned_names(kernel: Any) -> list[str]:
    names: set[str] = set()
    while hasattr(kernel, "fn"):
        names.update(name for config in getattr(kernel, "configs", ()) for name in config.all_kwargs())
        kernel = kernel.fn
    return sorted(names)


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return training.memory_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class Launches(Launcher):
    def __init__(self) -> None:
        self._calls: list[KernelCall] = []

    def take(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        kwargs = dict(kwargs)
        grid, warmup = kwargs.pop("grid"), kwargs.pop("warmup")
        # The graph may put another launch before it than eager mode did.
        kwargs.pop("launch_pdl", None)
        tensors: dict[tuple[Any, ...], torch.Tensor] = {}
        map_tensors((args, kwargs), lambda tensor: tensors.setdefault(_place(tensor), tensor))
        # An op's fake implementation may run its body, on tensors that are no part of the trace.
        if warmup or not any(map(training.is_traced, tensors.values())):
            return True
        if odd := [tensor for tensor in tensors.values() if training.local(tensor) is not tensor]:
            raise TypeError(f"a Triton kernel takes plain tensors, not a {type(odd[0]).__name__}: use to_local()")
        recorded = Recorded(kernel, args, kwargs, _tuned_names(kernel), {})
        written = self._rehearse(recorded, grid, tensors)
        # A view that is only read must still see what the kernel writes to its memory.
        writes = [place for place in tensors if place[0] in written]
        reads = [place for place in tensors if place[0] not in written]
        order = [*reads, *writes]
        recorded.args, recorded.kwargs = map_tensors((args, kwargs), lambda t: Operand(order.index(_place(t))))
        RECORDED.append(recorded)
        # Autograd knows nothing of a launch in eager either.
        with training.below_autograd():
            launch_again(len(RECORDED) - 1, [tensors[place] for place in reads], [tensors[place] for place in writes])
        return True

    def _rehearse(self, recorded: Recorded, grid: Any, tensors: dict[tuple[Any, ...], torch.Tensor]) -> set[int]:
        """Runs the launch's Python on stand-ins under every config. Fills in the grids; gives the memory written."""

        def noting(values: dict[str, Any]) -> Any:
            extents = grid(values) if callable(grid) else grid
            extents = tuple(int(getattr(extent, "value", extent)) for extent in extents)
            recorded.grids[_choice(recorded.tuned, values)] = extents
            return extents

        self._calls = []
        with training.untraced():
            doubles = {
                place: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device)
                for place, t in tensors.items()
            }
            args, kwargs = map_tensors((recorded.args, recorded.kwargs), lambda tensor: doubles[_place(tensor)])
            recorded.kernel.run(*args, grid=noting, warmup=False, **kwargs)
        recorded.first = self._calls[-1] if self._calls else None
        # A hook may write a tensor that the kernel only reads.
        written = {id(double) for double in doubles.values() if training.was_written(double)}
        failures = []
        for call in self._calls:
            try:
                found = accesses(specialize(call), targets.CPU)
            except UNFIT as error:
                failures.append(error)
                continue
            written |= {id(pointer.base) for pointer, access in zip(call.pointers(), found) if "w" in access}
        if failures and len(failures) == len(self._calls):
            raise failures[0]
        return {place[0] for place, double in doubles.items() if id(double) in written}

    def choose(
        self, tuner: Any, key: tuple[Any, ...], configs: list[Any], calls: Callable[[Any], list[KernelCall]]
    ) -> Any:
        self._calls += [call for config in configs[1:] for call in calls(config)]
        return configs[0]

    def launch(self, call: KernelCall) -> None:
        self._calls.append(call)
