"""Times workloads' contenders. Each prepares in a process of its own, side by side, and is then timed alone."""

from __future__ import annotations

import contextlib
import itertools
import json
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
from turns import Turns, share_inductors_assembler
from workloads import WORKLOADS, Request, Workload

CALLS = 200
WARM_UP = 20
# Against fp32 eager. bf16 rounding through these models gives about 0.01.
TOLERANCE = 0.05


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _checked(workload: Workload, row: str) -> list[Request]:
    """The requests whose results are checked. The first is the one that the row's contenders are prepared on."""
    return workload.requests("small") + workload.requests(row, count=10) if row == "mixed" else workload.requests(row)


def _write_expected(name: str, device: str, folder: Path, turns: Turns) -> None:
    workload = WORKLOADS[name](device)
    requests = {row: _checked(workload, row) for row in peers.ROWS}
    with turns.alone(), torch.no_grad():
        reference = workload.reference(workload.build())
        expected = {
            row: [reference(*(x.float() if x.is_floating_point() else x for x in request)).cpu() for request in found]
            for row, found in requests.items()
        }
    torch.save(expected, folder / "expected.pt")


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
    function: peers.Function, row: str, requests: list[Request], checks: list[tuple[Request, torch.Tensor]]
) -> dict[str, Any]:
    """The mixed stream counts the first sight of each size, so only the example is seen before it."""
    latencies(function, [checks[0][0]] * WARM_UP)
    times = latencies(function, requests if row == "mixed" else [checks[0][0]] * CALLS)
    errors = [float((function(*request).float() - wanted).norm() / wanted.norm()) for request, wanted in checks]
    if not all(error <= TOLERANCE for error in errors):
        raise ValueError(f"wrong results: relative errors {errors}")
    slowest = sorted(enumerate(map(round, times)), key=lambda call: -call[1])[:6]
    return columns(row, times) | ({"slowest mixed calls": slowest} if row == "mixed" else {})


def _contender(
    name: str, device: str, folder: Path, maker: peers.Maker, rows: list[str], turns: Turns, pipe: Any
) -> None:
    """Sends its first results when it is ready, which are none or a failure, and the rest when it has been timed."""

    @contextlib.contextmanager
    def alone() -> Iterator[None]:
        with turns.alone():
            yield
            synchronize()

    def attempt(what: str) -> contextlib.AbstractContextManager[None]:
        return noting(failures, f"{what} ({', '.join(rows)})")

    turns.cover_tuners()
    torch._inductor.config.compile_threads = 6 if maker is peers.tuned_inductor else 1
    peers.spare_the_cpu_probe()
    if maker is peers.tuned_inductor:
        share_inductors_assembler()
    # Those that tune take longest.
    os.nice(0 if maker in (peers.tuned_inductor, peers.ingot_fully_tuned) else 5)
    began = time.monotonic()
    results: dict[str, dict[str, Any]] = {}
    failures: list[str] = []
    functions: peers.Functions = {}
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)
    torch.set_grad_enabled(False)
    workload = WORKLOADS[name](device)
    checked = {row: _checked(workload, row) for row in rows}
    requests = {row: workload.requests(row) for row in rows}
    with attempt(maker.__name__):
        with alone():
            model = workload.build()
            torch.cuda.empty_cache()
        functions = maker(peers.Job(workload, model, rows[0], checked[rows[0]][0], folder, alone))
        print(f"ready: {name}, {maker.__name__} ({', '.join(rows)}) after {time.monotonic() - began:.0f} s", flush=True)
    torch.cuda.empty_cache()
    pipe.send(None)
    pipe.recv()
    expected = torch.load(folder / "expected.pt", map_location=device)
    for row, (label, function) in ((row, pair) for row in rows for pair in functions.items()):
        with noting(failures, f"{label} ({row})"):
            peers.favour_attention(row)
            found = _measure(function, row, requests[row], list(zip(checked[row], expected[row], strict=True)))
            results.setdefault(label, {}).update(found)
            print(f"timed: {name}, {label}: {json.dumps(found)}", flush=True)
    pipe.send((results, failures))
    # It waits to be killed: exiting takes a while, and would disturb the next one.
    pipe.recv()


@contextlib.contextmanager
def noting(failures: list[str], what: str) -> Iterator[None]:
    """One contender's failure is a line of the report, and does not end the run."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        failures.append(f"{what}: {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}")


def race(
    folders: dict[str, Path], device: str, jobs: list[tuple[Any, list[str]]], patience: float, turns: Turns
) -> dict[str, dict[str, Any]]:
    """Results for each workload in `folders`, where the packages that its contenders export stay."""
    context = multiprocessing.get_context("spawn")
    results: dict[str, dict[str, Any]] = {name: {"latency_us": {}, "failures": []} for name in folders}
    references = [
        context.Process(target=_write_expected, args=(name, device, folder, turns))
        for name, folder in folders.items()
        if jobs
    ]
    for reference in references:
        reference.start()
    started = []
    for (name, folder), job in itertools.product(folders.items(), jobs):
        ours, theirs = context.Pipe()
        process = context.Process(target=_contender, args=(name, device, folder, *job, turns, theirs))
        process.start()
        theirs.close()
        started.append((results[name], f"{job[0].__name__} ({', '.join(job[1])})", process, ours))
    deadline = time.monotonic() + patience
    for reference in references:
        reference.join()
    ready = []
    for result, what, process, pipe in started:
        with noting(result["failures"], what):
            if not pipe.poll(max(deadline - time.monotonic(), 0)):
                process.kill()
                raise TimeoutError(f"not ready after {patience:.0f} s")
            pipe.recv()
            ready.append((result, what, pipe))
    for result, what, pipe in ready:
        with noting(result["failures"], what):
            pipe.send(None)
            timed, failed = pipe.recv()
            result["failures"] += failed
            for label, found in timed.items():
                result["latency_us"].setdefault(label, {}).update(found)
    for *_, process, _ in started:
        process.kill()
    for *_, process, _ in started:
        process.join()
    return results
