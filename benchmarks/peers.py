"""Each way to run a model, at its best fair settings. A maker gives the functions to time, by name."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from workloads import Request, Workload

import ingot

Function = Callable[..., torch.Tensor]
Functions = dict[str, Function]
ROWS = ("small", "mixed", "large")
_OTHER_REQUESTS = 16


@dataclasses.dataclass
class Job:
    """`alone` is held while the GPU is in use, so that no measurement, a tuner's included, shares it."""

    workload: Workload
    model: Any
    row: str
    request: Request
    folder: Path
    alone: Callable[[], Any] = contextlib.nullcontext

    @property
    def on_gpu(self) -> bool:
        return self.workload.device != "cpu"


def package_path(folder: Path, row: str | None) -> Path:
    """Of AOTInductor's package for a row, or of Ingot's for all."""
    return folder / (f"{row}.pt2" if row else "model.ingot")


def spare_the_cpu_probe() -> None:
    """Probing the CPU takes AOTInductor a minute, and has no bearing on what runs on the GPU."""
    torch._inductor.config.cpp.vec_isa_ok = False


def favour_attention(row: str) -> None:
    """Spares the peers two defaults, each of which makes their attention many times slower than it need be."""
    # cuDNN builds a plan for each new length, which took 45 ms on an H200.
    torch.backends.cuda.enable_cudnn_sdp(row != "mixed")
    # Traced, transformers passes a mask that hides nothing, in a layout that no fused kernel takes.
    if masking := sys.modules.get("transformers.masking_utils"):
        vars(masking)["is_tracing"] = lambda *_: False


def _in_graph(function: Function, job: Job) -> Function:
    """Replays on the request's own tensors, so it is spared the copy of its inputs that real use would need."""
    graph = torch.cuda.CUDAGraph()
    with job.alone():
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                function(*job.request)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            output = function(*job.request)

    def replay(*_: torch.Tensor) -> torch.Tensor:
        graph.replay()
        return output.clone()

    return replay


def _compiled(job: Job, **options: Any) -> Function:
    favour_attention(job.row)
    if job.row == "mixed":
        for tensor, axes in zip(job.request, job.workload.dynamic_shapes.values(), strict=True):
            torch._dynamo.maybe_mark_dynamic(tensor, list(axes or ()))
    function: Function = torch.compile(job.model, **options)
    function(*job.request)
    # Some sizes, such as 1, make it compile again. Another stream has it do that before it is timed.
    for request in job.workload.requests("mixed", seed=2, count=_OTHER_REQUESTS) if job.row == "mixed" else ():
        function(*request)
    return function


@contextlib.contextmanager
def _wrapped_kernels(module: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, value in list(vars(module).items()) if module else ():
            if isinstance(value, triton.runtime.KernelInterface) and name.endswith("_kernel"):
                stack.enter_context(mock.patch.object(module, name, torch.library.wrap_triton(value)))
        yield


def eager(job: Job) -> Functions:
    return {"eager": job.model}


def compile_default(job: Job) -> Functions:
    return {"torch.compile": _compiled(job)}


def reduce_overhead(job: Job) -> Functions:
    function = _compiled(job, mode="reduce-overhead")
    # Its outputs are overwritten by the next call.
    return {"reduce-overhead": lambda *inputs: function(*inputs).clone()}


def export_with_aot_inductor(job: Job) -> str:
    favour_attention(job.row)
    declared = job.workload.dynamic_shapes.items()
    shapes = {name: dict.fromkeys(axes or (), torch.export.Dim.AUTO) for name, axes in declared}
    with _wrapped_kernels(job.workload.kernels):
        program = torch.export.export(job.model, job.request, dynamic_shapes=shapes if job.row == "mixed" else None)
    return torch._inductor.aoti_compile_and_package(program, package_path=str(package_path(job.folder, job.row)))


def aot_inductor(job: Job) -> Functions:
    path = export_with_aot_inductor(job)
    with job.alone():
        function = torch._inductor.aoti_load_package(path, run_single_threaded=True)
    if job.row == "mixed" or not job.on_gpu:
        return {"AOTInductor": function}
    return {"AOTInductor": function, "AOTInductor in a graph": _in_graph(function, job)}


def tuned_inductor(job: Job) -> Functions:
    with torch._inductor.config.patch(max_autotune=True, freezing=True, combo_kernels=True):
        return {"tuned Inductor in a graph": _in_graph(_compiled(job), job)} if job.on_gpu else {}


def export_with_ingot(job: Job, path: Path, examples: Any = None, **options: Any) -> Path:
    target = "sm_{}{}".format(*torch.cuda.get_device_capability()) if job.on_gpu else "cpu"
    report = ingot.export(job.model, examples or job.request, path, job.workload.dynamic_shapes, [target], **options)
    print(report, flush=True)
    return path


def ingot_fully_tuned(job: Job) -> Functions:
    """One package serves every row."""
    examples = [job.workload.requests(row)[0] for row in ("small", "large")]
    path = export_with_ingot(
        job, package_path(job.folder, None), examples, tune="full", libraries=["cublaslt", "cudnn"]
    )
    with job.alone():
        device = job.workload.device
        return {"Ingot": ingot.load(path, device), "Ingot, graphs off": ingot.load(path, device, graphs=False)}


def ingot_by_default(job: Job) -> Functions:
    path = export_with_ingot(job, job.folder / "default.ingot", tune=True)
    with job.alone():
        return {"Ingot, default settings": ingot.load(path, job.workload.device)}


Maker = Callable[[Job], Functions]
# Each is a maker and the rows that one preparation of it serves.
OURS: list[tuple[Maker, tuple[str, ...]]] = [(ingot_fully_tuned, ROWS), (ingot_by_default, ROWS)]
THEIRS: list[tuple[Maker, tuple[str, ...]]] = [
    (eager, ROWS),
    *((maker, (row,)) for maker in (compile_default, reduce_overhead, aot_inductor) for row in ROWS),
    *((tuned_inductor, (row,)) for row in ("small", "large")),
]
