"""What runs inside the workers of compiler.py: one compiler's export of one case, and the timing of the packages."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import training
from contender import Place, latencies, synchronize, use_caches
from graphs import Request
from turns import Turns
from workloads import WORKLOADS

import ingot
import ingot.joint.plans

sys.path.append(str(Path(__file__).parents[1] / "tests" / "python"))

# Fewer layers and shorter tables leave each kernel as it is. The weights of llama still outgrow the L2 cache.
_SHRUNK: dict[str, dict[str, int]] = {
    "ranker": {},
    "decoder": {"layers": 4},
    "encoder": {"num_hidden_layers": 4},
    "resnet": {},
    "dlrmv3": {"items": 10_000, "users": 10_000, "layers": 2},
    "llama": {"num_hidden_layers": 3, "vocab_size": 32_000},
    "training": {"layers": 2},
}
_TINY: dict[str, dict[str, int]] = {
    "ranker": {"tables": 3, "rows": 40, "width": 16},
    "decoder": {"layers": 1, "width": 32, "heads": 2, "hidden": 48},
    "encoder": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16},
    "resnet": {"side": 32},
    "dlrmv3": {"items": 50, "users": 9, "width": 32, "hidden": 16, "heads": 2, "layers": 1},
    "llama": {"num_hidden_layers": 1, "vocab_size": 1000, "hidden_size": 32, "intermediate_size": 48, "head_dim": 8},
    "training": {},
}
_CHECKED, _STREAM, _CALLS, _TURN_SECONDS, _ROUNDS = 4, 100, 50, 0.04, 3


def _error(got: torch.Tensor, expected: torch.Tensor) -> float:
    return float((got.float() - expected).norm() / expected.norm())


class _Inference:
    def __init__(self, name: str, device: str, sizes: dict[str, int]) -> None:
        self._workload = WORKLOADS[name](device, **sizes)
        self._model, self._device, self.tolerance = self._workload.build(), device, self._workload.tolerance
        # The CPU only rehearses, and a large request would take it minutes.
        rows = [row for row in self._workload.rows if device != "cpu" or row != "large"]
        self.requests = {row: self._workload.requests(row, count=_STREAM if device != "cpu" else 2) for row in rows}

    def export(self, path: Path, tune: bool) -> None:
        target = "cpu" if self._device == "cpu" else "sm_{}{}".format(*torch.cuda.get_device_capability())
        example, shapes = self.requests["small"][0], self._workload.dynamic_shapes
        ingot.export(self._model, example, path, shapes, [target], tune=tune, validate=False)

    def load(self, path: Path) -> Callable[..., Any]:
        return ingot.load(path, self._device)

    def reference(self) -> Callable[..., torch.Tensor]:
        torch.backends.cudnn.allow_tf32 = False
        model = self._workload.reference(self._model)
        return lambda *inputs: model(*(x.float() if x.is_floating_point() else x for x in inputs))

    def result(self, returned: torch.Tensor) -> torch.Tensor:
        return returned


class _Training:
    def __init__(self, device: str, sizes: dict[str, int]) -> None:
        torch.manual_seed(0)
        torch.set_grad_enabled(True)
        config, self.tolerance = dataclasses.replace(training.MODELS[device], **sizes), training.TOLERANCE[device]
        with torch.device(device):
            self._model = training.Llama(config).to(torch.bfloat16 if device == "cuda" else torch.float32)
        self._parameters = list(self._model.parameters())
        self.requests = {"large": [next(training.batches(config, *max(training.SHAPES[device].values()), device))]}

    def export(self, path: Path, tune: bool) -> None:
        ingot.joint.plans.OPTIONS = dataclasses.replace(ingot.joint.plans.OPTIONS, tune=tune)
        step = ingot.joint.compile(self._model, self.requests["large"][0], passes=["ingot"])
        self._stepping(step)(*self.requests["large"][0])
        ingot.joint.save(step, path)

    def _stepping(self, step: Any) -> Callable[..., Any]:
        def run(*batch: torch.Tensor) -> None:
            for parameter in self._parameters:
                parameter.grad = None
            step(*batch).backward()

        return run

    def load(self, path: Path) -> Callable[..., Any]:
        return self._stepping(ingot.joint.load(path, self._model))

    def reference(self) -> Callable[..., Any]:
        return self._stepping(self._model)

    def result(self, returned: None) -> torch.Tensor:
        return torch.cat([parameter.grad.float().flatten() for parameter in self._parameters])


def _case(place: Place, name: str, whole: bool) -> _Inference | _Training:
    sizes = _TINY[name] if place.device == "cpu" else {} if whole else _SHRUNK[name]
    return _Training(place.device, sizes) if name == "training" else _Inference(name, place.device, sizes)


def _package(place: Place, name: str, compiler: str, tune: bool) -> Path:
    return place.files(name) / f"{compiler}-{tune}.ingot"


class Exporter:
    def __init__(self, place: Place, name: str, whole: bool, compiler: str) -> None:
        use_caches(place.files(name) / compiler)
        torch._inductor.config.compile_threads = 1
        if place.device != "cpu":
            Turns(place.lock).cover_tuners()
        self._place, self._name, self._compiler, self._case = place, name, compiler, _case(place, name, whole)

    def export(self, tune: bool) -> float:
        """Gives the seconds that it took."""
        import own_compiler

        began = time.perf_counter()
        with own_compiler.installed() if self._compiler == "own" else contextlib.nullcontext():
            self._case.export(_package(self._place, self._name, self._compiler, tune), tune)
        return time.perf_counter() - began


class Timer:
    """Serves both compilers' packages of one case, so that they can take turns."""

    def __init__(self, place: Place, name: str, whole: bool) -> None:
        use_caches(place.files(name) / "timer")
        self._place, self._name, self._case = place, name, _case(place, name, whole)
        self._functions: dict[str, Callable[..., Any]] = {}
        self._expected: dict[str, list[torch.Tensor]] = {}

    def _results(self, function: Callable[..., Any], requests: list[Request]) -> list[torch.Tensor]:
        return [self._case.result(function(*request)) for request in requests[:_CHECKED]]

    def prepare(self) -> float:
        """Gives the relative error that is allowed."""
        reference = self._case.reference()
        self._expected = {row: self._results(reference, requests) for row, requests in self._case.requests.items()}
        synchronize()
        return self._case.tolerance

    def load(self, compiler: str, tune: bool) -> dict[str, float]:
        """Gives each row's largest relative error, or NaN. A row runs often enough to get its graphs first."""
        function, found = self._case.load(_package(self._place, self._name, compiler, tune)), {}
        for row, requests in self._case.requests.items():
            latencies(function, requests[:1] * (4 if self._place.device != "cpu" else 0))
            errors = map(_error, self._results(function, requests), self._expected[row])
            found[row] = float(torch.tensor(list(errors)).max())
        self._functions[compiler] = function
        return found

    def time(self) -> dict[str, dict[str, float]]:
        """By row and compiler, the median of the microseconds from a call to its result."""
        found = {}
        for row, requests in self._case.requests.items():
            times: dict[str, list[float]] = {compiler: [] for compiler in self._functions}
            for _, (compiler, function) in itertools.product(range(_ROUNDS), self._functions.items()):
                latencies(function, requests[:1])
                if row != "mixed":
                    times[compiler] += latencies(function, requests * _CALLS, _TURN_SECONDS)
                elif not times[compiler]:
                    times[compiler] = latencies(function, requests)
            found[row] = {compiler: statistics.median(own) for compiler, own in times.items()}
        return found

    def _profile(self, run: Callable[[], Any]) -> list[dict[str, Any]]:
        activity = getattr(torch.profiler.ProfilerActivity, self._place.device.upper())
        with torch.profiler.profile(activities=[activity], acc_events=True) as profiler:
            run()
            synchronize()
        profiler.export_chrome_trace(str(path := self._place.files(self._name) / "trace.json"))
        kinds = ("kernel", "gpu_memcpy", "gpu_memset") if self._place.device == "cuda" else ("cpu_op",)
        return [event for event in json.loads(path.read_text())["traceEvents"] if event.get("cat") in kinds]

    def start_profiler(self) -> None:
        """That takes seconds the first time, and slows every later call."""
        self._profile(lambda: torch.zeros(1, device=self._place.device))

    def kernels(self) -> dict[str, dict[str, str]]:
        """By row and compiler, a table of the time in each kernel."""

        def table(function: Callable[..., Any], requests: list[Request]) -> str:
            return training.by_kernel(self._profile(lambda: latencies(function, requests * training.PROFILED_STEPS)))

        fixed = {row: requests for row, requests in self._case.requests.items() if row != "mixed"}
        return {row: {c: table(f, requests) for c, f in self._functions.items()} for row, requests in fixed.items()}
