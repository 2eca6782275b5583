"""Times one workload's contenders. Each prepares in a process of its own, side by side, and is then timed alone."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peers
import torch
from torch._inductor.runtime.benchmarking import benchmarker
from workloads import WORKLOADS, Request

CALLS = 300
WARM_UP = 20
# Against fp32 eager. bf16 rounding through these models gives about 0.01.
TOLERANCE = 0.05


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _error(function: peers.Function, reference: torch.nn.Module, request: Request) -> float:
    expected = reference(*(x.float() if x.is_floating_point() else x for x in request))
    return float((function(*request).float() - expected).norm() / expected.norm())


def latencies(function: peers.Function, requests: list[Request]) -> list[float]:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    found = []
    for request in requests:
        began = time.perf_counter()
        function(*request)
        wait()
        found.append((time.perf_counter() - began) * 1e6)
    return found


def columns(row: str, times: list[float]) -> dict[str, float]:
    if row == "mixed":
        return {"mixed p50": statistics.median(times), "mixed p99": sorted(times)[len(times) * 99 // 100 - 1]}
    return {row: statistics.median(times)}


def _measure(
    function: peers.Function, reference: torch.nn.Module, row: str, first: Request, requests: list[Request]
) -> dict[str, Any]:
    """The mixed stream counts the first sight of each size, so only the example is seen before it."""
    errors = [_error(function, reference, first)]
    latencies(function, [first] * WARM_UP)
    times = latencies(function, requests if row == "mixed" else [first] * CALLS)
    errors += [_error(function, reference, request) for request in requests[:10] if row == "mixed"]
    if not all(error <= TOLERANCE for error in errors):
        raise ValueError(f"wrong results: relative errors {errors}")
    slowest = sorted(enumerate(map(round, times)), key=lambda call: -call[1])[:6]
    return columns(row, times) | ({"slowest mixed calls": slowest} if row == "mixed" else {})


def _contender(name: str, device: str, folder: Path, maker: peers.Maker, rows: list[str], lock: Any, pipe: Any) -> None:
    """Sends its first results when it is ready, which are none or a failure, and the rest when it has been timed."""

    @contextlib.contextmanager
    def alone() -> Iterator[None]:
        with lock:
            yield
            synchronize()

    def attempt(what: str) -> contextlib.AbstractContextManager[None]:
        return noting(failures, f"{what} ({', '.join(rows)})")

    type(benchmarker).benchmark_gpu = alone()(type(benchmarker).benchmark_gpu)
    torch._inductor.config.compile_threads = 4 if maker is peers.tuned_inductor else 1
    peers.spare_the_cpu_probe()
    began = time.monotonic()
    results: dict[str, dict[str, Any]] = {}
    failures: list[str] = []
    functions: peers.Functions = {}
    with tempfile.TemporaryDirectory() as cache, torch.no_grad():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        with attempt(maker.__name__):
            workload = WORKLOADS[name](device)
            with alone():
                model = workload.build()
                reference = workload.reference(model)
                first = {row: workload.requests("small" if row == "mixed" else row)[0] for row in peers.ROWS}
            functions = maker(peers.Job(workload, model, rows[0], first[rows[0]], folder, alone))
            print(f"ready: {maker.__name__} ({', '.join(rows)}) after {time.monotonic() - began:.0f} s", flush=True)
        pipe.send(None)
        pipe.recv()
        for row, (label, function) in ((row, pair) for row in rows for pair in functions.items()):
            with noting(failures, f"{label} ({row})"):
                found = _measure(function, reference, row, first[row], workload.requests(row))
                results.setdefault(label, {}).update(found)
        pipe.send((results, failures))


@contextlib.contextmanager
def noting(failures: list[str], what: str) -> Iterator[None]:
    """One contender's failure is a line of the report, and does not end the run."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        failures.append(f"{what}: {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}")


def race(name: str, device: str, folder: Path, jobs: list[tuple[Any, list[str]]], patience: float) -> dict[str, Any]:
    """The packages that the contenders export stay in `folder`."""
    context = multiprocessing.get_context("spawn")
    lock = context.RLock()
    started = []
    for job in jobs:
        ours, theirs = context.Pipe()
        process = context.Process(target=_contender, args=(name, device, folder, *job, lock, theirs))
        process.start()
        theirs.close()
        started.append((f"{job[0].__name__} ({', '.join(job[1])})", process, ours))
    latency: dict[str, dict[str, float]] = {}
    failures: list[str] = []
    deadline = time.monotonic() + patience
    ready = []
    for what, process, pipe in started:
        with noting(failures, what):
            if not pipe.poll(max(deadline - time.monotonic(), 0)):
                process.kill()
                raise TimeoutError(f"not ready after {patience:.0f} s")
            pipe.recv()
            ready.append((what, process, pipe))
    for what, process, pipe in ready:
        with noting(failures, what):
            pipe.send(None)
            results, failed = pipe.recv()
            failures += failed
            for label, found in results.items():
                latency.setdefault(label, {}).update(found)
        process.join()
    return {"latency_us": latency, "failures": failures}
