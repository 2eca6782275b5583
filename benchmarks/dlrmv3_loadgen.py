"""Runs LoadGen's Offline and Server scenarios on DLRMv3, for Ingot and for eager PyTorch.

The weights and requests are synthetic, the tables are small and the runs are short: these are not MLPerf results.
It needs `pip install mlcommons-loadgen`.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import json
import os
import queue
import random
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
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
CANDIDATES = 2048
# While one stream computes, the other copies.
STREAMS = 2
# Against fp32 eager. bf16 rounding gives about 0.01.
TOLERANCE = 0.05


def joined(requests: list[Request]) -> Request:
    """One batch on the GPU, copied there in the order of the current stream."""
    features = list(zip(*requests))
    sizes = [sum(len(part) for part in feature) for feature in features]
    # One copy for all, with each feature at a multiple of 16 bytes.
    rooms = [size + size % 2 for size in sizes]
    staged = torch.empty(sum(rooms), dtype=torch.int64, pin_memory=True)
    for feature, room, size in zip(features, staged.split(rooms), sizes):
        torch.cat(feature, out=room[:size])
    return tuple(room[:size] for room, size in zip(staged.to("cuda", non_blocking=True).split(rooms), sizes))


class System:
    """Serves LoadGen's queries from host memory to host memory. A free stream takes all that waits, up to a batch."""

    def __init__(self, function: Function, samples: list[Request], batch: int) -> None:
        self.function, self.samples, self.batch = function, samples, batch
        self.streams = [torch.cuda.Stream() for _ in range(STREAMS)]
        self.waiting: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # Triton's autotuner serves one thread at a time.
        self.calling = threading.Lock()

    def score(self, requests: list[Request]) -> torch.Tensor:
        inputs = joined(requests)
        with self.calling:
            scores = self.function(*inputs)
        return scores.cpu()

    def warm_up(self) -> None:
        for stream in self.streams:
            with torch.cuda.stream(stream):
                for size in range(self.batch, 0, -1):
                    self.score(self.samples[:size])

    def issue(self, queries: list[Any]) -> None:
        for query in queries:
            self.waiting.put((query.id, query.index))

    def _take(self) -> list[Any]:
        taken = [self.waiting.get()]
        with contextlib.suppress(queue.Empty):
            while len(taken) < self.batch and taken[-1] is not None:
                taken.append(self.waiting.get_nowait())
        return taken

    def _work(self, stream: torch.cuda.Stream) -> None:
        try:
            with torch.cuda.stream(stream):
                while (taken := self._take())[-1] is not None:
                    scores = self.score([self.samples[index] for _, index in taken]).view(len(taken), -1)
                    loadgen.QuerySamplesComplete(
                        [loadgen.QuerySampleResponse(q, s.data_ptr(), s.nbytes) for (q, _), s in zip(taken, scores)]
                    )
        except Exception:
            # LoadGen can't be cancelled, and would wait for the answers for ever.
            traceback.print_exc()
            os._exit(1)

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        workers = [threading.Thread(target=self._work, args=(stream,)) for stream in self.streams]
        for worker in workers:
            worker.start()
        try:
            yield
        finally:
            for _ in workers:
                self.waiting.put(None)
            for worker in workers:
                worker.join()


def run(system: System, scenario: Any, rate: float, seconds: float) -> dict[str, Any]:
    """One test. Returns the keys and values of LoadGen's detailed log."""
    settings = loadgen.TestSettings()
    settings.scenario, settings.mode = scenario, loadgen.TestMode.PerformanceOnly
    settings.min_duration_ms = int(seconds * 1000)
    settings.offline_expected_qps = settings.server_target_qps = rate
    settings.server_target_latency_ns, settings.server_target_latency_percentile = BOUND_MS * 10**6, 0.99
    # With fewer, LoadGen can't be confident of a 99th percentile.
    settings.min_query_count = 500
    with tempfile.TemporaryDirectory() as folder, system.serving(), contextlib.ExitStack() as stack:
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


def check(system: System, reference: torch.nn.Module) -> None:
    requests = system.samples[:2]
    expected = reference(*joined(requests)).cpu()
    error = float((system.score(requests) - expected).norm() / expected.norm())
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
    parser.add_argument("--json", type=Path, help="write the figures here too")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    if not 2 <= options.batch <= SAMPLES:
        parser.error(f"--batch must be from 2 to {SAMPLES}")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    config = dlrmv3.Config(items=options.items, max_batch=options.batch)
    with torch.device("cuda"):
        model = dlrmv3.DLRMv3(config).eval().requires_grad_(False)
    model.dense.bfloat16()
    sizes = random.Random(0)
    samples = [dlrmv3.request(config, [(sizes.randint(6400, 7000), CANDIDATES)]) for _ in range(SAMPLES)]
    with tempfile.TemporaryDirectory() as folder:
        path, target = Path(folder, "dlrmv3.ingot"), "sm_{}{}".format(*torch.cuda.get_device_capability())
        shapes = dlrmv3.dynamic_shapes(config, least=2)
        print(ingot.export(model, joined(samples[:2]), path, shapes, [target], tune=not options.no_tune))
        package = ingot.load(path, "cuda")

    results = {}
    for name, function in (("Ingot", package), ("eager", model)):
        print(name, flush=True)
        system = System(function, samples, options.batch)
        check(system, dlrmv3.reference(model))
        results[name] = measure(system, options.seconds, options.searches)
    versions = {"card": torch.cuda.get_device_name(), "torch": torch.__version__, "triton": triton.__version__}
    print(", ".join(f"{key} {value}" for key, value in versions.items()))
    print(f"| Requests a second | Offline | Server, p99 within {BOUND_MS} ms | Its p99, ms |\n|---|--:|--:|--:|")
    for name, found in results.items():
        print(f"| {name} | {found['offline']:.0f} | {found['server']:.0f} | {found['p99_ms']:.1f} |")
    print("These are not MLPerf results.")
    if options.json:
        options.json.write_text(json.dumps(versions | results, indent=1))


if __name__ == "__main__":
    main()
