"""What Ingot and AOTInductor cost beside latency: start-up, memory and export time. Each figure has a new process."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import peers
import safetensors.torch
import torch
from contender import Place, latencies, use_caches
from results import Record
from torch.utils import cpp_extension
from workers import Worker, WorkerError
from workloads import WORKLOADS

import ingot

_CONTENDERS = ("Ingot", "AOTInductor")
_STARTS = 5
# Cold start is measured on a model whose only input is a matrix.
_STARTED = ("decoder", "rehearsal")

# AOTInductor's counterpart of `ingot run`. Its arguments are the package, the device, and the rows and columns of x.
_AOT_INDUCTOR_PROGRAM = """
#include <cstdlib>
#include <ATen/ops/zeros.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

int main(int, char** argv) {
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 0); // As `ingot run` does. The driver then starts sooner.
  torch::inductor::AOTIModelPackageLoader model(argv[1], "model", true);
  const at::Tensor x = at::zeros({std::stol(argv[3]), std::stol(argv[4])}, at::kBFloat16);
  return model.run({x.to(at::Device(argv[2]))})[0].to(at::kCPU).numel() == 0;
}
"""


def _aot_inductor_program(folder: Path, device: str) -> Path:
    (source := folder / "aot_inductor.cpp").write_text(_AOT_INDUCTOR_PROGRAM)
    (libraries,) = cpp_extension.library_paths()
    flags = [f"-I{path}" for path in cpp_extension.include_paths()] + [f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
    names = ["torch", "torch_cpu", "c10", *(["torch_cuda"] if device != "cpu" else [])]
    command = ["g++", "-std=c++20", "-O1", source, "-o", program := folder / "aot_inductor", *flags]
    subprocess.run([*command, "-Wl,--no-as-needed", *(f"-l{name}" for name in names)], check=True)
    return program


def _bytes_in_use(device: str) -> int:
    if device == "cpu":
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free


class _Meter:
    """Start-up and memory are those of the packages that the race left."""

    def __init__(self, place: Place, name: str, contender: str) -> None:
        self._device, self._folder, self._ours = place.device, place.files(name), contender == "Ingot"
        self._workload = WORKLOADS[name](place.device)

    def _package(self, row: str) -> Path:
        path = peers.package_path(self._folder, None if self._ours else row)
        if not path.exists():
            raise FileNotFoundError(f"this run made no package for the {row} row")
        return path

    def start(self) -> dict[str, float]:
        """A C++ program starts, runs the small request and exits. Files are in the page cache."""
        (x,), folder, package = self._workload.requests("small")[0], self._folder, self._package("small")
        command: list[Any]
        if self._ours:
            inputs = folder / "inputs.safetensors"
            safetensors.torch.save_file({next(iter(self._workload.dynamic_shapes)): x.cpu()}, inputs)
            program = shutil.which("ingot", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}") or "ingot"
            files = ["--inputs", inputs, "--outputs", folder / "outputs.safetensors"]
            command = [program, "run", package, *files, "--device", self._device]
        else:
            command = [_aot_inductor_program(folder, self._device), package, self._device, *x.shape]

        def run() -> None:
            subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)

        return {"cold start (s)": statistics.median(latencies(run, [()] * (1 + _STARTS))[1:]) / 1e6}

    def memory(self) -> dict[str, float]:
        """All that loading and the largest request add to the device. Both keep what they allocate: it is the peak."""
        row = list(self._workload.rows)[-1]
        (request,), package = self._workload.requests(row), self._package(row)
        use_caches(self._folder)
        before = _bytes_in_use(self._device)
        if self._ours:
            model = ingot.load(package, self._device)
        else:
            model = torch._inductor.aoti_load_package(str(package), run_single_threaded=True)
        latencies(model, [request] * 8)
        return {"peak memory (MiB)": (_bytes_in_use(self._device) - before) / 2**20}

    def export(self, column: str, folder: Path) -> dict[str, float]:
        """For the GPU alone, with dynamic sizes and no tuning."""
        use_caches(folder)
        job = peers.Job(self._workload, "mixed" if self._workload.padding else "small", folder)
        target = "sm_{}{}".format(*torch.cuda.get_device_capability()) if self._device == "cuda" else "cpu"
        example, began = job.example, time.perf_counter()
        if self._ours:
            path = peers.package_path(folder, None)
            ingot.export(job.model, example, path, self._workload.dynamic_shapes, [target], tune=False)
        else:
            peers.export_with_aot_inductor(job)
        return {column: time.perf_counter() - began}


def _record(place: Place, name: str, calls: Callable[[str], Sequence[tuple[Any, ...]]], at_once: int = 1) -> Record:
    """`calls` gives a contender's calls of `_Meter`, each of which is made in a new process."""
    figures: dict[str, dict[str, float]] = {contender: {} for contender in _CONTENDERS}
    failures = []

    def measure(contender: str) -> None:
        try:
            for call in calls(contender):
                with contextlib.closing(Worker(_Meter, place, name, contender)) as worker:
                    figures[contender] |= worker.call(*call)
        except WorkerError as error:
            failures.append(f"{contender}: {error}")

    with concurrent.futures.ThreadPoolExecutor(at_once) as pool:
        list(pool.map(measure, _CONTENDERS))
    return {"workload": name, "figures": figures, "failures": failures}


def _start(place: Place, names: Sequence[str], _: int) -> Iterator[Record]:
    return (_record(place, name, lambda _: [("start",)]) for name in names if name in _STARTED)


def _memory(place: Place, names: Sequence[str], _: int) -> Iterator[Record]:
    return (_record(place, name, lambda _: [("memory",)]) for name in names)


def _export(caches: str, place: Place, names: Sequence[str], jobs: int) -> Iterator[Record]:
    """A warm export finds the caches that the cold one left."""

    def record(name: str) -> Record:
        def calls(contender: str) -> list[tuple[Any, ...]]:
            return [("export", f"untuned export, {caches} (s)", place.files(f"{name}-export-{contender}"))]

        return _record(place, name, calls, min(jobs, 2))

    with concurrent.futures.ThreadPoolExecutor(max(jobs // 2, 1)) as pool:
        futures = [pool.submit(record, name) for name in names]
        yield from (future.result() for future in concurrent.futures.as_completed(futures))


MEASURES = {
    "start": _start,
    "memory": _memory,
    "cold export": functools.partial(_export, "cold"),
    "warm export": functools.partial(_export, "warm"),
}
