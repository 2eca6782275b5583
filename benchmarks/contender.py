"""What runs inside a worker: one contender's compilation, its timed calls, and the check of its results."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import importlib.metadata
import itertools
import os
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import peers
import torch
import workers
from graphs import Function, Request
from turns import Turns, share_inductors_assembler
from workloads import WORKLOADS

_CHECKED_REQUESTS = 32
# A turn is this many calls, or fewer if they take longer than this.
_CALLS, _TURN_SECONDS = 40, 0.05
_COMPILERS = 5
_PROBES = 100


@dataclasses.dataclass(frozen=True)
class Place:
    """What the processes of one run share. `paused` holds the seconds for which compilers have been paused so far."""

    device: str
    folder: Path
    lock: Path
    # Where the tuned peer keeps its caches from one run to the next, if it does.
    caches: Path | None = None
    paused: Any = dataclasses.field(default_factory=lambda: workers.CONTEXT.RawValue("d"))

    def clock(self) -> float:
        return time.monotonic() - self.paused.value

    def files(self, name: str) -> Path:
        (folder := self.folder / name).mkdir(exist_ok=True)
        return folder


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def latencies(function: Function, requests: Iterable[Request], seconds: float = float("inf")) -> list[float]:
    """Microseconds for each call and a synchronise, until the requests or the seconds are used up."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    found, end = [], time.perf_counter() + seconds
    for request in requests:
        began = time.perf_counter()
        function(*request)
        wait()
        found.append(((now := time.perf_counter()) - began) * 1e6)
        if now > end:
            break
    return found


def use_caches(folder: Path) -> None:
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "TRITON_CACHE_DIR": str(folder / "triton")}
    # Probing the CPU takes AOTInductor a minute, and has no bearing on what runs on the GPU.
    torch._inductor.config.cpp.vec_isa_ok = False
    torch.set_grad_enabled(False)


class Machine:
    def __init__(self, place: Place) -> None:
        self._device = place.device

    def describe(self) -> dict[str, Any]:
        card = torch.cuda.get_device_name() if self._device == "cuda" else "CPU"
        versions = {name: importlib.metadata.version(name) for name in ("triton", "transformers", "torchvision")}
        versions["torch"] = str(torch.__version__)
        return {"card": card, "cores": len(os.sched_getaffinity(0))} | versions

    def probe(self) -> float:
        """The upper quartile of the latency of a kernel that does next to nothing."""
        counter = torch.zeros(1, device=self._device)
        return statistics.quantiles(latencies(counter.neg_, [()] * _PROBES))[-1]


class Reference:
    def __init__(self, place: Place, name: str) -> None:
        self._folder, self._workload = place.files(name), WORKLOADS[name](place.device)

    @torch.no_grad()
    def prepare(self) -> None:
        """Saves fp32 eager's results for the requests that are checked."""
        torch.backends.cudnn.allow_tf32 = False
        model = self._workload.reference(self._workload.build())
        for row in self._workload.rows:
            requests = self._workload.requests(row, count=_CHECKED_REQUESTS)
            results = [model(*(x.float() if x.is_floating_point() else x for x in inputs)) for inputs in requests]
            torch.save([result.cpu() for result in results], self._folder / f"{row}.expected")


class Contender:
    """One of `peers.MAKERS`, on caches of its own."""

    def __init__(self, place: Place, name: str, maker: str, rows: Sequence[str]) -> None:
        self._place, self._name, self._maker, self._rows = place, name, maker, rows
        self._workload, self._turns = WORKLOADS[name](place.device), Turns(place.lock, clock=place.clock)
        self._functions: peers.Functions = {}
        self._turns.cover_tuners()
        # The settings that are tried for one row share their caches.
        use_caches(((maker == "Inductor" and place.caches) or place.folder) / "-".join([name, maker, *rows]))
        if maker == "Inductor":
            share_inductors_assembler()
        torch._inductor.config.compile_threads = _COMPILERS if maker == "Inductor" else 1
        # It would otherwise run the model eagerly, with only a warning.
        torch._dynamo.config.fail_on_recompile_limit_hit = True
        torch._dynamo.config.recompile_limit = 32
        # Ingot's time is published, and the padded Inductor takes longest, so they get the cores first.
        os.nice(0 if maker == "Ingot" else 6 if (maker, *rows) == ("Inductor", "mixed") else 12)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        with self._turns.alone():
            yield
            synchronize()

    def prepare(self, settings: Sequence[str]) -> dict[str, Any]:
        """Compiles. Gives the names of the functions, and what that took, less pauses and waits for the GPU."""
        job = peers.Job(self._workload, self._rows[0], self._place.files(self._name), settings, self._alone)
        began, cpu = self._place.clock(), workers.cpu_seconds()
        self._functions = peers.MAKERS[self._maker](job)
        took = {"wall s": self._place.clock() - began - self._turns.waited, "CPU s": workers.cpu_seconds() - cpu}
        took |= {"stages": job.stages} if job.stages else {}
        del job
        gc.collect()
        torch.cuda.empty_cache()
        synchronize()
        return {"labels": list(self._functions), "took": took}

    def begin(self, row: str) -> None:
        """Ingot starts each row newly loaded, so that it gains nothing from the sizes of another row."""
        # From now on the race holds the GPU's lock for this process, where a kernel's autotuner may still run.
        self._turns.held = True
        if self._maker == "Ingot":
            self._functions.clear()
            self._functions = peers.load_ingot(self._place.files(self._name), self._place.device)
        self._requests = self._workload.requests(row)

    def turn(self, label: str, row: str) -> list[float]:
        """Some calls of a fixed request, or the whole stream. Only the small request warms up for that."""
        function, requests = self._functions[label], self._requests
        first = self._workload.requests("small")[0] if row == "mixed" else requests[0]
        gc.disable()
        try:
            latencies(function, [first] * 2)
            latencies(function, [first] * _CALLS, _TURN_SECONDS / 4)
            if row == "mixed":
                return latencies(function, requests)
            return latencies(function, itertools.repeat(first, _CALLS), _TURN_SECONDS)
        finally:
            gc.enable()

    def error(self, label: str, row: str) -> float:
        """The largest relative error against fp32 eager. One over the workload's tolerance is a failure."""
        expected = torch.load(self._place.files(self._name) / f"{row}.expected", map_location=self._place.device)
        # All are kept before any is compared, which catches an output that a later call overwrites.
        results = [self._functions[label](*request) for request in self._requests[: len(expected)]]
        errors = [float((result.float() - wanted).norm() / wanted.norm()) for result, wanted in zip(results, expected)]
        if wrong := [error for error in errors if not error <= self._workload.tolerance]:
            raise ValueError(
                f"wrong results: {len(wrong)} of {len(errors)}, with relative errors such as {wrong[0]:.3g}"
            )
        return max(errors)
