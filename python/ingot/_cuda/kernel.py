"""`ingot.cuda_kernel`, and the op through which each of its launches goes."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from ingot import _core
from ingot._compiler.triton import intercept, targets
from ingot._compiler.triton.call import KernelCall, Pointer, Scalar
from ingot._compiler.triton.eager import CPU_LAUNCHER
from ingot._cuda.function import Function
from ingot._custom.op import op
from ingot._torch import dynamo_ops
from ingot._torch.dispatch import DisableTorchFunction
from ingot.errors import ExportError, InputError

_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 1024
_INTEGERS = (int, torch.SymInt, torch.SymBool)

Extent = int | Sequence[int]
_kernels: dict[str, CudaKernel] = {}


def _refuse(message: str) -> None:
    if torch.compiler.is_dynamo_compiling():
        dynamo_ops.refuse(message)
    raise InputError(message)


def _three(name: str, what: str, extent: Any) -> list[int]:
    sizes = list(extent) if isinstance(extent, (tuple, list)) else [extent]
    if not 1 <= len(sizes) <= 3 or not all(isinstance(size, _INTEGERS) for size in sizes):
        _refuse(f"CUDA kernel {name}: expected the {what} to be one to three integers")
    return [*sizes, 1, 1][:3]


class CudaKernel:
    """`kernel[grid, block](*arguments)` launches it; `kernel[grid, block, shared_bytes]` adds dynamic shared memory."""

    def __init__(self, function: Function, reference: Callable[..., Any] | None) -> None:
        self._function, self._reference = function, reference
        self._name = function.__name__
        # Which of the op's lists each argument travels in.
        self._groups = tuple(
            ("writes" if index in function.written else "reads") if p.is_pointer else "reals" if p.is_real else "ints"
            for index, p in enumerate(function.parameters)
        )
        self._loaded: dict[tuple[Any, ...], _core.GpuKernel] = {}
        self._key = f"{self._name} {function.cache_key[:16]}"
        while _kernels.setdefault(self._key, self) is not self:
            self._key += "+"

    def __repr__(self) -> str:
        return f"<ingot CUDA kernel {self._name}>"

    def __getitem__(self, shape: tuple[Extent, Extent] | tuple[Extent, Extent, int]) -> Callable[..., None]:
        if not isinstance(shape, tuple) or len(shape) not in (2, 3):
            _refuse(f"CUDA kernel {self._name}: expected [grid, block] or [grid, block, shared_bytes]")
        geometry = _three(self._name, "grid", shape[0]) + _three(self._name, "block", shape[1]) + [*shape[2:], 0][:1]

        def launch(*arguments: Any) -> None:
            self._send(geometry, arguments)

        return launch

    def _send(self, geometry: list[Any], arguments: tuple[Any, ...]) -> None:
        if len(arguments) != len(self._groups):
            _refuse(f"CUDA kernel {self._name}: expected {len(self._groups)} arguments, got {len(arguments)}")
        lists: dict[str, list[Any]] = {"reads": [], "writes": [], "ints": [], "reals": [], "nulls": []}
        for index, (group, value) in enumerate(zip(self._groups, arguments)):
            if group in ("reads", "writes"):
                if value is not None and not isinstance(value, torch.Tensor):
                    _refuse(f"CUDA kernel {self._name}: expected argument {index} to be a tensor or None")
                lists["nulls" if value is None else group].append(index if value is None else value)
            elif group == "reals" and isinstance(value, (*_INTEGERS, float, torch.SymFloat)):
                lists[group].append(torch.sym_float(value))
            elif isinstance(value, bool):
                lists[group].append(1 if value else 0)
            elif isinstance(value, _INTEGERS):
                lists[group].append(torch.sym_ite(value, 1, 0) if isinstance(value, torch.SymBool) else value)
            else:
                wanted = "a number" if group == "reals" else "an integer"
                _refuse(f"CUDA kernel {self._name}: expected argument {index} to be {wanted}")
        _launch(self._key, geometry, lists["reads"], lists["writes"], lists["ints"], lists["reals"], lists["nulls"])

    def _arguments(self, nulls: list[int], **lists: list[Any]) -> list[Any]:
        rest = {group: iter(values) for group, values in lists.items()}
        found = [None if index in nulls else next(rest[group]) for index, group in enumerate(self._groups)]
        for index, (parameter, value) in enumerate(zip(self._function.parameters, found)):
            if isinstance(value, torch.Tensor) and not parameter.takes(value.dtype):
                raise InputError(
                    f"CUDA kernel {self._name}: expected argument {index} to suit {parameter.spelled}*, "
                    f"got a tensor of {value.dtype}"
                )
        return found

    def _block(self, geometry: list[Any]) -> tuple[tuple[int, ...], int]:
        """These are fixed when the kernel is loaded, so sizes that vary are read here."""
        *block, shared = map(int, geometry[3:])
        if not all(1 <= size <= most for size, most in zip(block, _MAX_BLOCK)) or math.prod(block) > _MAX_THREADS:
            raise InputError(
                f"CUDA kernel {self._name}: expected a block within {_MAX_BLOCK} and of at most {_MAX_THREADS} "
                f"threads, got {tuple(block)}"
            )
        if shared < 0:
            raise InputError(f"CUDA kernel {self._name}: expected 0 or more bytes of shared memory, got {shared}")
        return tuple(block), shared

    def _call(self, geometry: list[Any], arguments: list[Any]) -> KernelCall:
        block, shared = self._block(geometry)
        leaves = tuple(
            Pointer(value, "*i8", 0, False)
            if isinstance(value, torch.Tensor)
            else Scalar(0 if value is None else value, "u64" if value is None else parameter.type, False, False)
            for parameter, value in zip(self._function.parameters, arguments)
        )
        return KernelCall(self._function, leaves, {"block": block, "shared": shared}, tuple(geometry[:3]))

    def _by_reference(self, arguments: list[Any], error: type[Exception]) -> None:
        if self._reference is None:
            raise error(f"CUDA kernel {self._name} cannot run on the CPU, since it was given no reference")
        pairs = zip(self._function.parameters, arguments)
        with torch.no_grad():
            self._reference(*(value != 0 if p.type == "u1" and not p.is_pointer else value for p, value in pairs))

    def _run(self, geometry: list[Any], arguments: list[Any]) -> None:
        launcher = intercept.taken_over_by(CPU_LAUNCHER)
        if launcher is not None and (target := launcher.records_for()) is not None:
            if target.is_cpu:
                self._by_reference(arguments, ExportError)
            else:
                launcher.enclose(lambda: launcher.launch(self._call(geometry, arguments)))
            return
        # Validation tells the model that CPU tensors are on a GPU.
        with DisableTorchFunction():
            devices = {value.device for value in arguments if isinstance(value, torch.Tensor)}
        if len(devices) != 1:
            raise InputError(
                f"CUDA kernel {self._name}: expected tensors on one device, got {sorted(map(str, devices))}"
            )
        if (device := devices.pop()).type == "cpu":
            self._block(geometry)
            self._by_reference(arguments, InputError)
        elif launcher is not None:
            launcher.launch(self._call(geometry, arguments))
        elif device.type != "meta":
            values = [value.data_ptr() if isinstance(value, torch.Tensor) else value for value in arguments]
            kernel = self._loaded.get((device, *geometry[3:])) or self._load(device, geometry)
            kernel.launch(
                (geometry[0], geometry[1], geometry[2]), values, torch.cuda.current_stream(device).cuda_stream
            )

    def _load(self, device: torch.device, geometry: list[Any]) -> _core.GpuKernel:
        if (target := targets.attached().get(str(device))) is None:
            raise InputError(f"CUDA kernel {self._name}: expected tensors on an NVIDIA GPU or the CPU, got {device}")
        binary = self._function.binary(*self._block(geometry), target)
        kernel = _core.GpuKernel(device.index, json.dumps(binary.fields | {"binary": ""}), binary.code)
        return self._loaded.setdefault((device, *geometry[3:]), kernel)


@op("ingot::cuda_launch", mutates=("writes",))
def _launch(
    key: str,
    geometry: list[int],
    reads: list[torch.Tensor],
    writes: list[torch.Tensor],
    ints: list[int],
    reals: list[float],
    nulls: list[int],
) -> None:
    kernel = _kernels[key]
    kernel._run(geometry, kernel._arguments(nulls, reads=reads, writes=writes, ints=ints, reals=reals))


@_launch.register_fake
def _check(key: str, geometry: Any, reads: Any, writes: Any, ints: Any, reals: Any, nulls: Any) -> None:
    _kernels[key]._arguments(nulls, reads=reads, writes=writes, ints=ints, reals=reals)


def cuda_kernel(
    source: str,
    name: str,
    *,
    reference: Callable[..., Any] | None = None,
    writes: Collection[int] | None = None,
    options: Sequence[str] = (),
) -> CudaKernel:
    """Compiles a CUDA C++ kernel, to be launched as `kernel[grid, block](*arguments)`.

    Args:
        source: The text of a .cu file with no host code.
        name: The `__global__` function, with any namespace and template arguments, such as "ops::scale<float>".
        reference: A PyTorch function with the kernel's parameters, which writes the same tensors. It serves the CPU.
        writes: The positions of the pointers that the kernel writes. By default, all that do not point to const.
            Any other that its compiled code may write is added.
        options: More flags for NVRTC, such as "-DWIDTH=4".
    """
    if not isinstance(source, str) or not isinstance(name, str) or isinstance(options, str):
        raise TypeError("ingot.cuda_kernel: expected the source and the name as strings, and options as a list of them")
    return CudaKernel(Function(source, name, options, writes), reference)
