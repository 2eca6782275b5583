"""Each way to run a model. A maker compiles it, and gives the functions to time, by name."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from graphs import Function, Padded, Request, Size, in_graph
from results import TUNED
from settings import EVERY_SIZE, NO_CUDNN_ATTENTION, TUNE_TWO_SIZES, TWIN, switches
from workloads import Workload

import ingot

Functions = dict[str, Function]


@dataclasses.dataclass
class Job:
    """`alone` is held for what measures the GPU, so that no other measurement shares it."""

    workload: Workload
    row: str
    folder: Path
    settings: Sequence[str] = ()
    alone: Callable[[], Any] = contextlib.nullcontext
    # Seconds for each stage of the compilation, where the compiler reports them.
    stages: dict[str, float] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.model = self.workload.build(twin=TWIN in self.settings)

    @functools.cached_property
    def median_size(self) -> Size:
        """What the stream's median request is padded to."""
        padding = self.workload.padding
        sizes = [padding.padded_size(padding.size_of(request)) for request in self.workload.requests("mixed")]
        return sorted(sizes, key=padding.sizes.index)[len(sizes) // 2]

    @functools.cached_property
    def example(self) -> Request:
        """For the stream, a typical request. A size of 1 or a multiple of 8 would be built into the compiled code."""
        requests, padding = self.workload.requests(self.row), self.workload.padding
        if self.row != "mixed":
            return requests[0]
        typical = (request for request in requests if padding.padded_size(padding.size_of(request)) == self.median_size)
        return next(request for request in typical if all(size > 1 and size % 8 for size in padding.size_of(request)))

    def choose_convolutions(self, *requests: Request) -> None:
        """cuDNN's benchmark mode times its algorithms at the first sight of a size. Later calls reuse that."""
        if any(isinstance(module, torch.nn.Conv2d) for module in self.model.modules()):
            torch.backends.cudnn.benchmark = True
            with self.alone():
                for request in requests:
                    self.model(*request)
        # On a stream that is not padded, the search would be repeated inside requests.
        torch.backends.cudnn.benchmark = self.row != "mixed"


def package_path(folder: Path, row: str | None) -> Path:
    """Of AOTInductor's package for a row, or of Ingot's for all."""
    return folder / (f"{row}.pt2" if row else "model.ingot")


def _mark_dynamic(job: Job, request: Request, like: Sequence[Request] = ()) -> None:
    """Marks the axes that the workload declares, or those that differ between the requests in `like`."""
    for index, (tensor, axes) in enumerate(zip(request, job.workload.dynamic_shapes.values(), strict=True)):
        varying = [axis for axis in axes if not like or len({other[index].shape[axis] for other in like}) > 1]
        torch._dynamo.maybe_mark_dynamic(tensor, varying)


def _choose_attention(job: Job, *, padded: bool = False) -> None:
    # cuDNN builds a plan for each new length, which takes tens of milliseconds.
    fixed_sizes = padded or job.row != "mixed"
    torch.backends.cuda.enable_cudnn_sdp(fixed_sizes and NO_CUDNN_ATTENTION not in job.settings)


def eager_and_compiled(job: Job) -> Functions:
    _choose_attention(job)
    job.choose_convolutions(job.example)
    function = torch.compile(job.model)
    if job.row == "mixed":
        _mark_dynamic(job, job.example)
    # Some sizes, such as 1, make it compile again, and eager compile and tune kernels. That is done untimed.
    others = job.workload.requests("mixed", seed=2, count=32) if job.row == "mixed" else []
    for request in (job.example, *others):
        function(*request)
        job.model(*request)
    return {"eager": job.model, "torch.compile": function}


@contextlib.contextmanager
def _wrapped_kernels(module: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, value in list(vars(module).items()) if module else ():
            if isinstance(value, triton.runtime.KernelInterface) and name.endswith("_kernel"):
                stack.enter_context(mock.patch.object(module, name, torch.library.wrap_triton(value)))
        yield


def export_with_aot_inductor(job: Job) -> str:
    _choose_attention(job)
    shapes, serving = None, contextlib.nullcontext()
    if job.row == "mixed":
        declared, serving = job.workload.dynamic_shapes.items(), job.workload.serving()
        shapes = {name: dict.fromkeys(axes, torch.export.Dim.AUTO) for name, axes in declared}
    # Only strict tracing sees that a cache's tensors are the module's buffers.
    strict = hasattr(job.model, "cache")
    with _wrapped_kernels(job.workload.kernels), serving:
        program = torch.export.export(job.model, job.example, dynamic_shapes=shapes, strict=strict)
    return torch._inductor.aoti_compile_and_package(program, package_path=str(package_path(job.folder, job.row)))


def aot_inductor(job: Job) -> Functions:
    padding = job.workload.padding
    job.choose_convolutions(*(map(padding.example, padding.sizes) if job.row == "mixed" else [job.example]))
    function = torch._inductor.aoti_load_package(export_with_aot_inductor(job), run_single_threaded=True)
    graphed = Padded(padding, lambda *_: function) if job.row == "mixed" else in_graph(function, job.example)
    return {"AOTInductor in graphs": graphed, "AOTInductor": function}


def _padded_inductor(job: Job) -> Function:
    """The two sizes that set the median and the tail are compiled for. The rest share a compilation, or get theirs."""
    padding = job.workload.padding
    examples = [padding.example(size) for size in padding.sizes]
    job.choose_convolutions(*examples)
    torch.backends.cudnn.benchmark = True
    options = {"max_autotune": True} if TUNE_TWO_SIZES in job.settings else None
    general, exact = torch.compile(job.model), torch.compile(job.model, dynamic=False, options=options)
    own = padding.sizes if EVERY_SIZE in job.settings else (job.median_size, padding.sizes[-1])
    if EVERY_SIZE not in job.settings:
        typical = padding.example(job.median_size)
        _mark_dynamic(job, typical, examples)
        general(*typical)

    def function_for(size: Size, inputs: Request) -> Function:
        if size in own:
            return exact
        _mark_dynamic(job, inputs, examples)
        return general

    return Padded(padding, function_for)


def tuned_inductor(job: Job) -> Functions:
    _choose_attention(job, padded=True)
    label = f"{TUNED}: {', '.join(['freezing', *job.settings])}"
    with torch._inductor.config.patch(switches(job.settings)):
        if job.row == "mixed":
            with job.workload.serving():
                return {label: _padded_inductor(job)}
        job.choose_convolutions(job.example)
        return {label: in_graph(torch.compile(job.model, dynamic=False), job.example)}


def load_ingot(folder: Path, device: str) -> Functions:
    return {"Ingot": ingot.load(package_path(folder, None), device)}


def default_ingot(job: Job) -> Functions:
    """One package, exported on the small request, serves every row."""
    path, (example,) = package_path(job.folder, None), job.workload.requests("small")
    report = ingot.export(job.model, example, path, job.workload.dynamic_shapes)
    print(report, flush=True)
    job.stages |= report.stages | {"all": report.seconds}
    return load_ingot(job.folder, job.workload.device)


MAKERS: dict[str, Callable[[Job], Functions]] = {
    "Ingot": default_ingot,
    "Inductor": tuned_inductor,
    "AOTInductor": aot_inductor,
    "torch.compile": eager_and_compiled,
}
