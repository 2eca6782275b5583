"""Traces each bare Triton launch as a node of `ingot::triton_launch`."""

from __future__ import annotations

from typing import Any

import torch

from ingot._custom.launch_op import TRITON_LAUNCH, BareLaunch, map_operands, op_arguments, unwrapped
from ingot._custom.writes import EveryConfig
from ingot._torch import training


def _tuned_names(kernel: Any) -> set[str]:
    names: set[str] = set()
    while hasattr(kernel, "fn"):
        names.update(name for config in getattr(kernel, "configs", ()) for name in config.all_kwargs())
        kernel = kernel.fn
    return names


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return training.memory_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class LaunchTracer(EveryConfig):
    def take(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        kwargs = dict(kwargs)
        grid, warmup = kwargs.pop("grid"), kwargs.pop("warmup")
        tensors: dict[tuple[Any, ...], torch.Tensor] = {}
        args, kwargs = map_operands((args, kwargs), lambda tensor: tensors.setdefault(_place(tensor), tensor))
        # An op's fake implementation may run its body, on tensors that are no part of the trace.
        if warmup or not any(map(training.is_traced, tensors.values())):
            return True
        if odd := [tensor for tensor in tensors.values() if training.local(tensor) is not tensor]:
            raise TypeError(f"a Triton kernel takes plain tensors, not a {type(odd[0]).__name__}: use to_local()")
        launch = BareLaunch(kernel, args, kwargs, [], guarded=True)
        written = self._rehearse(launch, grid, tensors)
        given = op_arguments(launch, lambda tensor: "writes" if training.memory_of(tensor) in written else "reads")
        # Autograd knows nothing of a launch in eager either.
        with training.below_autograd():
            TRITON_LAUNCH(*given)
        return True

    def _rehearse(self, launch: BareLaunch, grid: Any, tensors: dict[tuple[Any, ...], torch.Tensor]) -> set[int]:
        """Runs the launch's Python on stand-ins under every config. Fills in the grids; gives the memory written."""
        tuned = _tuned_names(launch.kernel)

        def noting(values: dict[str, Any]) -> Any:
            extents = tuple(int(unwrapped(extent)) for extent in (grid(values) if callable(grid) else grid))
            launch.grids.append(({name: value for name, value in values.items() if name in tuned}, extents))
            return extents

        self.calls = []
        with training.untraced():
            doubles = {
                place: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device)
                for place, t in tensors.items()
            }
            args, kwargs = launch.arguments(lambda tensor: doubles[_place(tensor)])
            launch.kernel.run(*args, grid=noting, warmup=False, **kwargs)
        launch.first = self.calls[-1] if self.calls else None
        # A hook may write a tensor that the kernel only reads.
        written = {id(tensor) for tensor in (*filter(training.was_written, doubles.values()), *self.written())}
        return {place[0] for place, double in doubles.items() if id(double) in written}
