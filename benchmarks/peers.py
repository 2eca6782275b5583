"""Each way to run a model, at its best fair settings. A maker gives the functions to time, by name."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import triton
from workloads import Request, Workload

import ingot
from ingot.tuning import timing

Function = Callable[..., torch.Tensor]
# Held while the GPU is in use, so that no measurement, a tuner's included, shares it.
Alone = Callable[[], Any]


def _in_graph(function: Function, request: Request, alone: Alone) -> Function:
    """Replays on the request's own tensors, so it is spared the copy of its inputs that real use would need."""
    graph = torch.cuda.CUDAGraph()
    with alone():
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                function(*request)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            output = function(*request)

    def replay(*_: torch.Tensor) -> torch.Tensor:
        graph.replay()
        return output.clone()

    return replay


def _compiled(model: torch.nn.Module, workload: Workload, row: str, request: Request, **options: Any) -> Function:
    if row == "mixed":
        for tensor, axes in zip(request, workload.dynamic_shapes.values(), strict=True):
            torch._dynamo.maybe_mark_dynamic(tensor, list(axes or ()))
    function: Function = torch.compile(model, **options)
    function(*request)
    return function


@contextlib.contextmanager
def _wrapped_kernels(module: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, value in list(vars(module).items()) if module else ():
            if isinstance(value, triton.runtime.KernelInterface) and name.endswith("_kernel"):
                stack.enter_context(mock.patch.object(module, name, torch.library.wrap_triton(value)))
        yield


def eager(model: Any, workload: Workload, row: str, request: Request, folder: str, alone: Alone) -> dict[str, Function]:
    return {"eager": model}


def compile_default(
    model: Any, workload: Workload, row: str, request: Request, folder: str, alone: Alone
) -> dict[str, Function]:
    return {"torch.compile": _compiled(model, workload, row, request)}


def reduce_overhead(
    model: Any, workload: Workload, row: str, request: Request, folder: str, alone: Alone
) -> dict[str, Function]:
    function = _compiled(model, workload, row, request, mode="reduce-overhead")
    # Its outputs are overwritten by the next call.
    return {"reduce-overhead": lambda *inputs: function(*inputs).clone()}


def aot_inductor(
    model: Any, workload: Workload, row: str, request: Request, folder: str, alone: Alone
) -> dict[str, Function]:
    shapes = {name: dict.fromkeys(axes or (), torch.export.Dim.AUTO) for name, axes in workload.dynamic_shapes.items()}
    with _wrapped_kernels(workload.kernels):
        program = torch.export.export(model, request, dynamic_shapes=shapes if row == "mixed" else None)
    path = torch._inductor.aoti_compile_and_package(program, package_path=os.path.join(folder, "model.pt2"))
    with alone():
        function = torch._inductor.aoti_load_package(path, run_single_threaded=True)
    if row == "mixed":
        return {"AOTInductor": function}
    return {"AOTInductor": function, "AOTInductor in a graph": _in_graph(function, request, alone)}


def tuned_inductor(
    model: Any, workload: Workload, row: str, request: Request, folder: str, alone: Alone
) -> dict[str, Function]:
    with torch._inductor.config.patch(max_autotune=True, freezing=True, combo_kernels=True):
        return {"tuned Inductor in a graph": _in_graph(_compiled(model, workload, row, request), request, alone)}


def ingot_package(
    model: Any, workload: Workload, row: str, request: Request, folder: str, alone: Alone
) -> dict[str, Function]:
    """One package serves every row."""
    path = os.path.join(folder, "model.ingot")
    with mock.patch.object(timing, "time_calls", alone()(timing.time_calls)):
        print(ingot.export(model, request, path, workload.dynamic_shapes, [ingot_target()]), flush=True)
    with alone():
        return {"Ingot": ingot.load(path, "cuda"), "Ingot, graphs off": ingot.load(path, "cuda", graphs=False)}


def ingot_target() -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability())


ROWS = ("small", "mixed", "large")
# Each job is a maker and the rows that one preparation of it serves.
JOBS: list[tuple[Callable[..., dict[str, Function]], tuple[str, ...]]] = [
    (ingot_package, ROWS),
    (eager, ROWS),
    *((maker, (row,)) for maker in (compile_default, reduce_overhead, aot_inductor) for row in ROWS),
    *((tuned_inductor, (row,)) for row in ("small", "large")),
]
