"""Runs LoadGen's Offline and Server scenarios on DLRMv3, for Ingot and for eager PyTorch.

The weights and requests are synthetic, the tables are small and the runs are short: these are not MLPerf results.
It needs `pip install mlcommons-loadgen`.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import contextlib
import functools
import gc
import json
import os
import random
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlperf_loadgen as loadgen
import torch
import triton

import ingot

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import dlrmv3

Request = tuple[torch.Tensor, ...]
Function = Callable[..., torch.Tensor]

BOUND_MS = 80
SAMPLES = 64
EAGER = "dlrmv3::eager"
# While one stream computes, the other copies.
STREAMS = 2
# Against fp32 eager. bf16 rounding gives about 0.01.
TOLERANCE = 0.05


def joined(requests: list[Request], device: str) -> Request:
    return tuple(torch.cat(feature).to(device) for feature in zip(*requests))


def through_host_op(model: torch.nn.Module) -> Function:
    """The eager model as the one step of a package, so that it gets the same batcher and the same copies."""
    # Triton's autotuner serves one thread at a time.
    calling = threading.Lock()

    @torch.library.custom_op(EAGER, mutates_args=())
    def score(features: list[torch.Tensor]) -> torch.Tensor:
        with calling, contextlib.nullcontext() if features[0].is_cuda else ingot.on_cpu():
            return model(*features).contiguous()

    tasks = model.config.binary_tasks + model.config.regression_tasks
    score.register_fake(lambda features: features[0].new_empty(tasks, features[-1].shape[0], dtype=torch.float32))
    return functools.wraps(model.forward)(lambda *features: score(list(features)))


class System:
    """Serves LoadGen's queries from host memory to host memory. Each has a thread while it is in Ingot's batcher."""

    def __init__(self, package: ingot.Model, samples: list[Request], batch: int) -> None:
        self.samples, self.batch = samples, batch
        self.batcher = ingot.Batcher(package, max_batch=batch, max_tokens=sys.maxsize, streams=STREAMS)
        # Enough for a whole batch to wait behind those that run.
        self.threads = concurrent.futures.ThreadPoolExecutor((STREAMS + 1) * batch)

    def score(self, requests: list[Request]) -> list[torch.Tensor]:
        return list(self.threads.map(lambda request: self.batcher(*request), requests))

    def warm_up(self) -> None:
        for size in range(3 * self.batch, 0, -1):
            self.score(self.samples[:size])

    def issue(self, queries: list[Any]) -> None:
        for query in queries:
            self.threads.submit(self._answer, query.id, query.index)

    def _answer(self, query: int, index: int) -> None:
        try:
            scores = self.batcher(*self.samples[index])
            loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(query, scores.data_ptr(), scores.nbytes)])
        except Exception:
            # LoadGen can't be cancelled, and would wait for the answers for ever.
            traceback.print_exc()
            os._exit(1)


def run(system: System, scenario: Any, rate: float, seconds: float) -> dict[str, Any]:
    """One test. Returns the keys and values of LoadGen's detailed log."""
    settings = loadgen.TestSettings()
    settings.scenario, settings.mode = scenario, loadgen.TestMode.PerformanceOnly
    settings.min_duration_ms = int(seconds * 1000)
    settings.offline_expected_qps = settings.server_target_qps = rate
    settings.server_target_latency_ns, settings.server_target_latency_percentile = BOUND_MS * 10**6, 0.99
    # With fewer, LoadGen can't be confident of a 99th percentile.
    settings.min_query_count = 500
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        log = loadgen.LogSettings()
        log.enable_trace, log.log_output.outdir = False, folder
        under_test = loadgen.ConstructSUT(system.issue, lambda: None)
        stack.callback(loadgen.DestroySUT, under_test)
        library = loadgen.ConstructQSL(len(system.samples), len(system.samples), lambda _: None, lambda _: None)
        stack.callback(loadgen.DestroyQSL, library)
        loadgen.StartTestWithLogSettings(under_test, library, settings, log)
        lines = Path(folder, "mlperf_log_detail.txt").read_text().splitlines()
    records = (json.loads(line.removeprefix(":::MLLOG")) for line in lines)
    return {record["key"]: record["value"] for record in records}


def measure(system: System, seconds: float, searches: int) -> dict[str, float]:
    """Offline's rate, and the highest that LoadGen finds valid for Server, by bisection below the former."""
    system.warm_up()
    # A full collection of all that PyTorch has imported would take longer than the bound.
    gc.collect()
    gc.freeze()
    guess = run(system, loadgen.TestScenario.Offline, 1, 0)["result_samples_per_second"]
    offline = run(system, loadgen.TestScenario.Offline, guess, seconds)["result_samples_per_second"]
    found = {"offline": offline, "server": 0.0, "p99_ms": float("nan")}
    low, high = 0.0, offline
    for search in range(searches):
        rate = (low + high) / 2 if search else 0.8 * high
        log = run(system, loadgen.TestScenario.Server, rate, seconds)
        p99 = log["result_99.00_percentile_latency_ns"] / 1e6
        print(f"  Server at {rate:.0f} a second: p99 {p99:.1f} ms, {log['result_validity']}", flush=True)
        if log["result_validity"] == "VALID":
            low = rate
            found |= {"server": log["result_completed_samples_per_sec"], "p99_ms": p99}
        else:
            high = rate
    return found


def check(system: System, reference: torch.nn.Module, device: str) -> None:
    requests = system.samples[:3]
    expected = reference(*joined(requests, device)).cpu()
    error = float((torch.cat(system.score(requests), 1) - expected).norm() / expected.norm())
    if not error <= TOLERANCE:
        raise ValueError(f"wrong results: relative error {error}")
    print(f"  relative error {error:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="the least length of each run")
    parser.add_argument("--searches", type=int, default=5, help="Server runs for each contender")
    parser.add_argument("--batch", type=int, default=4, help="the most requests in a batch")
    parser.add_argument("--items", type=int, default=dlrmv3.Config.items, help="rows of the item table")
    parser.add_argument("--no-tune", action="store_true", help="export sooner, with default configs")
    parser.add_argument("--rehearse", action="store_true", help="a tiny model on the CPU device")
    parser.add_argument("--json", type=Path, help="write the figures here too")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("this benchmark needs a CUDA GPU")
    if not 2 <= options.batch <= SAMPLES:
        parser.error(f"--batch must be from 2 to {SAMPLES}")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    config, device, (events, candidates) = (
        dlrmv3.Config(items=options.items, max_batch=options.batch),
        "cuda",
        (7000, 2048),
    )
    if options.rehearse:
        config = dlrmv3.Config(items=300, users=20, width=32, hidden=16, heads=2, layers=1, max_batch=options.batch)
        device, events, candidates = "cpu", 20, 4
    with torch.device(device):
        model = dlrmv3.DLRMv3(config).eval().requires_grad_(False)
    model.dense.bfloat16()
    sizes = random.Random(0)
    samples = [dlrmv3.request(config, [(sizes.randint(events * 32 // 35, events), candidates)]) for _ in range(SAMPLES)]
    target = "cpu" if options.rehearse else "sm_{}{}".format(*torch.cuda.get_device_capability())
    given, shapes = joined(samples[:2], device), dlrmv3.dynamic_shapes(config, least=2)

    results = {}
    for name, function in (("Ingot", model), ("eager", through_host_op(model))):
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "dlrmv3.ingot")
            settings = {"tune": not options.no_tune, "host_ops": [EAGER], "batching": dlrmv3.BATCHING}
            print(ingot.export(function, given, path, shapes, [target], **settings))
            system = System(ingot.load(path, device, host_ops=[EAGER]), samples, options.batch)
        check(system, dlrmv3.reference(model), device)
        results[name] = measure(system, options.seconds, options.searches)
    card = "the CPU device" if options.rehearse else torch.cuda.get_device_name()
    versions = {"card": card, "torch": torch.__version__, "triton": triton.__version__}
    print(", ".join(f"{key} {value}" for key, value in versions.items()))
    print(f"| Requests a second | Offline | Server, p99 within {BOUND_MS} ms | Its p99, ms |\n|---|--:|--:|--:|")
    for name, found in results.items():
        print(f"| {name} | {found['offline']:.0f} | {found['server']:.0f} | {found['p99_ms']:.1f} |")
    print("These are not MLPerf results.")
    if options.json:
        options.json.write_text(json.dumps(versions | results, indent=1))


if __name__ == "__main__":
    main()
