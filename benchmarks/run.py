"""Times Ingot against its peers on the attached GPU, and prints a table.

Every contender prepares in a process of its own, side by side. Then they are checked and timed one at a time.
"""

from __future__ import annotations

import argparse
import contextlib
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
import triton
from torch._inductor.runtime.benchmarking import benchmarker
from workloads import WORKLOADS, Request

CALLS = 300
WARM_UP = 20
# Against fp32 eager. bf16 rounding through these models gives about 0.01.
TOLERANCE = 0.05
COLUMNS = ("small", "mixed p50", "mixed p99", "large")


def _error(function: peers.Function, reference: torch.nn.Module, request: Request) -> float:
    expected = reference(*(x.float() if x.is_floating_point() else x for x in request))
    return float((function(*request).float() - expected).norm() / expected.norm())


def _latencies(function: peers.Function, requests: list[Request]) -> list[float]:
    found = []
    for request in requests:
        began = time.perf_counter()
        function(*request)
        torch.cuda.synchronize()
        found.append((time.perf_counter() - began) * 1e6)
    return sorted(found)


def _measure(
    function: peers.Function, reference: torch.nn.Module, row: str, first: Request, requests: list[Request]
) -> dict[str, float]:
    """The mixed stream counts the first sight of each size, so only the example is seen before it."""
    errors = [_error(function, reference, first)]
    _latencies(function, [first] * WARM_UP)
    times = _latencies(function, requests if row == "mixed" else [first] * CALLS)
    errors += [_error(function, reference, request) for request in requests[:10] if row == "mixed"]
    if not all(error <= TOLERANCE for error in errors):
        raise ValueError(f"wrong results: relative errors {errors}")
    if row == "mixed":
        return {"mixed p50": statistics.median(times), "mixed p99": times[len(times) * 99 // 100 - 1]}
    return {row: statistics.median(times)}


def _contender(name: str, maker: Any, rows: list[str], lock: Any, pipe: Any) -> None:

    @contextlib.contextmanager
    def alone() -> Iterator[None]:
        with lock:
            yield
            torch.cuda.synchronize()

    type(benchmarker).benchmark_gpu = alone()(type(benchmarker).benchmark_gpu)
    torch._inductor.config.compile_threads = 4 if maker is peers.tuned_inductor else 1
    # Probing the CPU takes AOTInductor a minute, and has no bearing on what runs on the GPU.
    torch._inductor.config.cpp.vec_isa_ok = False
    began = time.monotonic()
    results: dict[str, dict[str, float]] = {}
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        try:
            workload = WORKLOADS[name]()
            with alone():
                model = workload.build()
                reference = workload.reference(model)
                first = {row: workload.requests("small" if row == "mixed" else row)[0] for row in rows}
            functions = maker(model, workload, rows[0], first[rows[0]], folder, alone)
            print(f"ready: {maker.__name__} ({', '.join(rows)}) after {time.monotonic() - began:.0f} s", flush=True)
            pipe.send(None)
            pipe.recv()
            for row in rows:
                for label, function in functions.items():
                    results.setdefault(label, {}).update(
                        _measure(function, reference, row, first[row], workload.requests(row))
                    )
        except Exception:
            traceback.print_exc()
            pipe.send(f"{maker.__name__} ({', '.join(rows)}): {traceback.format_exc().strip().splitlines()[-1][:200]}")
        else:
            pipe.send(results)


def race(name: str, jobs: list[tuple[Any, list[str]]], patience: float) -> dict[str, Any]:
    context = multiprocessing.get_context("spawn")
    lock = context.RLock()
    started = []
    for job in jobs:
        ours, theirs = context.Pipe()
        started.append((context.Process(target=_contender, args=(name, *job, lock, theirs)), ours))
        started[-1][0].start()
        theirs.close()
    latency: dict[str, dict[str, float]] = {}
    failures = []
    deadline = time.monotonic() + patience

    def prepared(maker: Any, process: Any, pipe: Any) -> str | None:
        if pipe.poll(max(deadline - time.monotonic(), 0)):
            return pipe.recv()
        process.kill()
        return f"{maker.__name__}: not ready after {patience:.0f} s"

    for (process, pipe), failure in zip(started, [prepared(job[0], *pair) for job, pair in zip(jobs, started)]):
        if failure is None:
            pipe.send(None)
        result = failure or pipe.recv()
        if isinstance(result, str):
            failures.append(result)
        else:
            for label, found in result.items():
                latency.setdefault(label, {}).update(found)
        process.join()
    return {"latency_us": latency, "failures": failures}


def table(name: str, result: dict[str, Any]) -> str:
    latency = result["latency_us"]
    lines = [f"| {name}, µs | {' | '.join(COLUMNS)} |", "|---|" + "--:|" * len(COLUMNS)]
    lines += [
        f"| {label} | {' | '.join(f'{row[c]:,.0f}' if c in row else '' for c in COLUMNS)} |"
        for label, row in latency.items()
    ]
    others = [row for label, row in latency.items() if not label.startswith("Ingot")]
    ours = latency.get("Ingot", {})
    best = {c: min((row[c] for row in others if c in row), default=None) for c in COLUMNS if c in ours}
    ratios = (f"**{peer / ours[c]:.2f}**" if (peer := best.get(c)) else "" for c in COLUMNS)
    lines.append(f"| **best peer ÷ Ingot** | {' | '.join(ratios)} |")
    return "\n".join([*lines, *(f"\nCould not run: {failure}" for failure in result["failures"])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"some of {', '.join(WORKLOADS)}")
    parser.add_argument("--json", type=Path, help="write the figures here too")
    parser.add_argument("--no-peers", action="store_true", help="time Ingot alone")
    parser.add_argument("--rows", nargs="+", choices=peers.ROWS, default=peers.ROWS)
    parser.add_argument("--patience", type=float, default=1800, help="seconds that contenders get to prepare")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    results: dict[str, Any] = {
        "card": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "triton": triton.__version__,
    }
    print(", ".join(f"{key} {value}" for key, value in results.items()))
    chosen = peers.JOBS[:1] if options.no_peers else peers.JOBS
    jobs = [(maker, [row for row in rows if row in options.rows]) for maker, rows in chosen]
    for name in options.workloads:
        results[name] = race(name, [job for job in jobs if job[1]], options.patience)
        print(table(name, results[name]), flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
