"""What Ingot and AOTInductor cost beside latency: export time, start-up and memory. Each figure has a new process."""

from __future__ import annotations

import concurrent.futures
import contextlib
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import peers
import race
import safetensors.torch
import torch
from torch.utils import cpp_extension
from turns import Turns
from workloads import WORKLOADS

import ingot

CONTENDERS = ("Ingot", "AOTInductor")
STARTS = 5

# AOTInductor's counterpart of `ingot run`. Its arguments are the package, the device, and the rows and columns of x.
_AOT_INDUCTOR_PROGRAM = """
#include <ATen/ops/zeros.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

int main(int, char** argv) {
  torch::inductor::AOTIModelPackageLoader model(argv[1], "model", true);
  const at::Tensor x = at::zeros({std::stol(argv[3]), std::stol(argv[4])}, at::kBFloat16);
  return model.run({x.to(at::Device(argv[2]))})[0].to(at::kCPU).numel() == 0;
}
"""


def _new_process() -> concurrent.futures.Executor:
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with _new_process() as process:
        return process.submit(function, *args).result()


def _export(name: str, device: str, contender: str, folder: Path) -> float:
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "TRITON_CACHE_DIR": str(folder / "triton")}
    peers.spare_the_cpu_probe()
    workload = WORKLOADS[name](device)
    job = peers.Job(workload, workload.build(), "mixed", workload.requests("small")[0], folder)
    began = time.perf_counter()
    with torch.no_grad():
        if contender == "Ingot":
            peers.export_with_ingot(job, peers.package_path(folder, None), tune=False)
        else:
            peers.export_with_aot_inductor(job)
    return time.perf_counter() - began


def export_seconds(name: str, device: str, contender: str) -> dict[str, float]:
    """With dynamic sizes and no tuning: on empty caches, and again on what that left in them."""
    with tempfile.TemporaryDirectory() as folder:
        return {
            f"export, {caches} (s)": in_new_process(_export, name, device, contender, Path(folder))
            for caches in ("cold", "warm")
        }


def _bytes_in_use(device: str) -> int:
    if device == "cpu":
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free


def _memory(name: str, device: str, contender: str, folder: Path) -> float:
    peers.spare_the_cpu_probe()
    request = WORKLOADS[name](device).requests("large")[0]
    before = _bytes_in_use(device)
    if contender == "Ingot":
        model = ingot.load(peers.package_path(folder, None), device)
    else:
        model = torch._inductor.aoti_load_package(str(peers.package_path(folder, "large")), run_single_threaded=True)
    race.latencies(model, [request] * 8)
    return (_bytes_in_use(device) - before) / 2**20


def _memory_in_turn(turns: Turns, *arguments: Any) -> float:
    with turns.alone():
        return _memory(*arguments)


@contextlib.contextmanager
def memory_meter(turns: Turns, count: int) -> Iterator[Callable[..., dict[str, float]]]:
    """Measures all that loading and the large request add to the device. Both keep what they allocate: it is the peak.

    The `count` processes start together and end together, since one that ends would free memory under another's meter.
    """
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(_new_process()) for _ in range(count)]
        yield lambda *arguments: {
            "peak memory (MiB)": processes.pop().submit(_memory_in_turn, turns, *arguments).result()
        }


def _aot_inductor_program(folder: Path, device: str) -> Path:
    (source := folder / "aot_inductor.cpp").write_text(_AOT_INDUCTOR_PROGRAM)
    (libraries,) = cpp_extension.library_paths()
    flags = [f"-I{path}" for path in cpp_extension.include_paths()] + [f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
    names = ["torch", "torch_cpu", "c10", *(["torch_cuda"] if device != "cpu" else [])]
    command = ["g++", "-std=c++20", "-O1", source, "-o", program := folder / "aot_inductor", *flags]
    subprocess.run([*command, "-Wl,--no-as-needed", *(f"-l{name}" for name in names)], check=True)
    return program


def cold_start(name: str, device: str, contender: str, folder: Path) -> dict[str, float]:
    """A C++ program starts, runs the small request, which is one matrix, and exits. Files are in the page cache."""
    workload = WORKLOADS[name]("cpu")
    (x,) = workload.requests("small")[0]
    command: list[Any]
    if contender == "Ingot":
        safetensors.torch.save_file({next(iter(workload.dynamic_shapes)): x}, inputs := folder / "inputs.safetensors")
        files = ["--inputs", inputs, "--outputs", folder / "outputs.safetensors"]
        program = shutil.which("ingot", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        command = [program or "ingot", "run", peers.package_path(folder, None), *files, "--device", device]
    else:
        command = [_aot_inductor_program(folder, device), peers.package_path(folder, "small"), device, *x.shape]

    def run() -> None:
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)

    return {"cold start (s)": statistics.median(race.latencies(run, [()] * (1 + STARTS))[1:]) / 1e6}
