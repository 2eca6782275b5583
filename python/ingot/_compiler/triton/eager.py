"""Runs bare Triton launches at once on one of Ingot's devices: `ingot.on_cpu()`, and validation's reference."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ingot import _core
from ingot._compiler.triton import fake_device, targets
from ingot._compiler.triton.call import KernelCall, Pointer, Request, Scalar, specialize
from ingot._compiler.triton.compiler import UNFIT, Argument, Binary, Scratch, TensorMap, accesses, compile_kernel
from ingot._compiler.triton.intercept import Launcher, has_hooks, intercept, is_taken_over
from ingot._compiler.triton.targets import Target
from ingot._torch import pytree
from ingot._torch.dispatch import DisableTorchDispatch, DisableTorchFunction
from ingot._torch.tensors import gpu_sleep

# For each autotuner, the config that measured fastest under each key.
Winners = dict[Any, dict[tuple[Any, ...], Any]]

_TIMED_RUNS = 5
_BUSY_CYCLES = 1_000_000


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _is_multiple(leaf: Scalar | Pointer) -> bool:
    return bool((leaf.base.data_ptr() if isinstance(leaf, Pointer) else leaf.value) % 16 == 0)


class EagerLauncher(Launcher):
    def __init__(self, target: Target, device: str, *, tune: bool = False, defer: bool = False) -> None:
        """With `defer`, the autotuners that have no hooks are left for export to measure inside the plan."""
        self.target = target
        self.device = torch.device(device)
        self.tune = tune
        self.defer = defer
        self.winners: Winners = {}
        self._loaded: dict[str, tuple[Binary, Any]] = {}

    def launch(self, call: KernelCall) -> None:
        with DisableTorchFunction(), DisableTorchDispatch():
            self._prepare(call)()

    def written(self, call: KernelCall) -> list[torch.Tensor]:
        pairs = zip(call.pointers(), accesses(specialize(call), self.target), strict=True)
        return [pointer.base for pointer, access in pairs if "w" in access]

    def choose(
        self, tuner: Any, key: tuple[Any, ...], configs: list[Any], calls: Callable[[Any], list[KernelCall]]
    ) -> Any:
        known = self.winners.setdefault(tuner, {})
        if key not in known:
            if self.tune and (has_hooks(tuner) or not self.defer):
                times = {i: self._measure(found) for i, c in enumerate(configs) if self.fits(found := calls(c))}
                best = min(times, key=times.__getitem__, default=0)
            else:
                best = next((i for i, config in enumerate(configs) if self.fits(calls(config))), 0)
            # When no config fits, launching the first raises the reason.
            known[key] = configs[best]
        return known[key]

    def fits(self, calls: list[KernelCall]) -> bool:
        """Whether the kernels compile, within the device's limits."""
        with DisableTorchFunction(), DisableTorchDispatch(), contextlib.suppress(*UNFIT):
            for call in calls:
                self._prepare(call)
            return True
        return False

    def has_compiled(self, call: KernelCall) -> bool:
        return self._request(call).key in self._loaded

    def _measure(self, calls: list[KernelCall]) -> float:
        """Times the launches on their real operands, and puts back what they write."""
        with DisableTorchFunction(), DisableTorchDispatch(), torch.no_grad():
            launches = [self._prepare(call) for call in calls]
            written = [bytes_of(tensor) for call in calls for tensor in self.written(call)]
            saved = [tensor.clone() for tensor in written]
            times = []
            for _ in range(_TIMED_RUNS):
                times.append(sum(self._time(launch) for launch in launches))
                for tensor, copy in zip(written, saved, strict=True):
                    tensor.copy_(copy)
            return min(times)

    def _time(self, launch: Callable[[], None]) -> float:
        if self.target.is_cpu:
            began = time.perf_counter()
            launch()
            return time.perf_counter() - began
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # Behind a busy GPU the events and the launch are all queued in time, so host delays don't count.
        gpu_sleep(_BUSY_CYCLES)
        start.record()
        launch()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    def _request(self, call: KernelCall) -> Request:
        return specialize(call) if self.target.is_cpu else specialize(call, _is_multiple)

    def _load(self, request: Request) -> tuple[Binary, Any]:
        key = request.key
        if key not in self._loaded:
            binary = compile_kernel(request, self.target)
            if self.target.is_cpu:
                self._loaded[key] = binary, _core.TileProgram(binary.code)
            else:
                record = json.dumps(binary.fields | {"binary": ""})
                self._loaded[key] = binary, _core.GpuKernel(self.device.index, record, binary.code)
        return self._loaded[key]

    def _prepare(self, call: KernelCall) -> Callable[[], None]:
        for pointer in call.pointers():
            if pointer.base.device != self.device:
                raise ValueError(f"kernel {call.name} runs on {self.device} but got a tensor on {pointer.base.device}")
        request = self._request(call)
        binary, kernel = self._load(request)
        x, y, z = map(int, call.grid)
        arguments = [
            Pointer(torch.empty(a.size * x * y * z, dtype=torch.uint8, device=self.device), "*u8")
            if isinstance(a, Scratch)
            else a
            for a in binary.arguments(request)
        ]
        if self.target.is_cpu:
            return lambda: kernel.run((x, y, z), [self._value(a) for a in arguments])
        stream = torch.cuda.current_stream(self.device).cuda_stream
        return lambda: kernel.launch((x, y, z), [self._value(a) for a in arguments], stream)

    def _value(self, argument: Argument) -> Any:
        if isinstance(argument, Scalar):
            return float(argument.value) if argument.type.startswith(("fp", "bf")) else int(argument.value)
        if isinstance(argument, TensorMap):
            fields = {f.name: getattr(argument.descriptor, f.name) for f in dataclasses.fields(argument.descriptor)}
            address = fields.pop("pointer").base.data_ptr()
            return fields | argument.layout | {"address": address}
        if not isinstance(argument, Pointer):
            return 0
        if not self.target.is_cpu:
            return argument.base.data_ptr()
        storage = argument.base.untyped_storage()
        begin = storage.data_ptr()
        return begin + argument.base.storage_offset() * argument.base.element_size(), begin, begin + storage.nbytes()


class _CpuLauncher(EagerLauncher):
    def accepts(self, arguments: list[Any]) -> bool:
        tensors = [getattr(value, "base", value) for value in pytree.tree_leaves(arguments)]
        return all(tensor.is_cpu for tensor in tensors if isinstance(tensor, torch.Tensor))


CPU_LAUNCHER = _CpuLauncher(targets.CPU, "cpu")


@contextlib.contextmanager
def on_cpu() -> Iterator[None]:
    """Inside, `kernel[grid](...)` on CPU tensors runs on Ingot's CPU device. Launches on GPU tensors are unchanged.

    An autotuner takes its first config that compiles. On a machine without a GPU, `torch.cuda`'s queries of the
    architecture and the SM count are answered too.
    """
    with contextlib.ExitStack() as stack:
        if not torch.cuda.is_available():
            stack.enter_context(fake_device.answers(targets.CPU))
        # A model that is being traced has fake tensors, on which no kernel can run.
        if not is_taken_over(CPU_LAUNCHER):
            stack.enter_context(intercept(CPU_LAUNCHER, all_threads=True))
        yield
