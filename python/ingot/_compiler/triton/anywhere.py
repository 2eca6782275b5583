"""Launches a Triton kernel wherever its tensors are."""

from __future__ import annotations

from typing import Any

import torch

from ingot._compiler.triton import intercept, repeat
from ingot._compiler.triton.eager import CPU_LAUNCHER
from ingot._torch.fake import FakeTensor
from ingot._torch.tensors import current_gpu


def _first_tensor(values: Any) -> torch.Tensor | None:
    for value in values:
        if isinstance(value, torch.Tensor):
            return value
        if isinstance(value, tuple):
            if (found := _first_tensor(value)) is not None:
                return found
        elif isinstance(base := getattr(value, "base", None), torch.Tensor):
            return base
    return None


def launch(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> None:
    """`kernel[grid](*args, **kwargs)`: through Triton on the tensors' GPU, and on the CPU device for CPU tensors.

    While Ingot traces, the launch is recorded. On other fake tensors, and on meta tensors, it does nothing.
    """
    if torch.compiler.is_dynamo_compiling() or intercept.is_taken_over(CPU_LAUNCHER):
        kernel[grid](*args, **kwargs)
        return
    tensor = _first_tensor(args)
    if tensor is None and (tensor := _first_tensor(kwargs.values())) is None:
        raise TypeError("a launch needs a tensor among its arguments, to tell the device")
    if isinstance(tensor, FakeTensor) or tensor.is_meta:
        return
    if tensor.is_cpu:
        intercept.run_on(CPU_LAUNCHER, kernel, grid, args, kwargs)
    elif (device := tensor.get_device()) == current_gpu():
        repeat.launch(kernel, grid, args, kwargs, device)
    else:
        with torch.cuda.device(device):
            repeat.launch(kernel, grid, args, kwargs, device)
