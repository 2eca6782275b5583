"""Times forward and backward of the example's Llama under the `ingot` pass and under each mode of torch.compile.

Each contender compiles in a process of its own, side by side, with cold caches. Then another process loads the step
that Ingot saved. All are checked against eager mode, and take turns at being timed.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import gc
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from pathlib import Path

import results
import torch
from turns import Turns, share_inductors_assembler

import ingot.joint

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from train_llama import Config, Llama, batches

MODELS = {"cuda": Config(12, 1024, 16, 16, 2816, 32000), "cpu": Config(1, 16, 2, 2, 16, 16)}
# Sequences, and tokens in each.
SHAPES = {"cuda": {256: (1, 256), 8192: (4, 2048)}, "cpu": {8: (1, 8)}}
MODES = ("default", "reduce-overhead", "max-autotune")
INGOT, SAVED = "Ingot", "Ingot, saved"
# On the gradients' relative error against eager mode in the same dtype.
TOLERANCE = {"cuda": 0.05, "cpu": 1e-4}
WARM_UP, ROUNDS, STEPS = 4, 5, 10
ANSWER_SECONDS, PROFILED_STEPS, KERNELS_SHOWN = 90, 3, 32


class Contender:
    """One way to run the step. Its process answers calls of these methods."""

    def __init__(self, name, tokens, device, folder, lock):
        self.name, self.device, self.saved, self.turns = name, device, f"{folder}/{tokens}.ingot", Turns(lock)
        self.caches = tempfile.mkdtemp(dir=folder)
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{self.caches}/inductor", TRITON_CACHE_DIR=f"{self.caches}/triton")
        torch._inductor.config.compile_threads = (8 if name == "max-autotune" else 2) if device == "cuda" else 1
        torch._inductor.config.cpp.vec_isa_ok = False
        self.turns.cover_tuners()
        if name in MODES:
            share_inductors_assembler()
        torch.manual_seed(0)
        with torch.device(device):
            self.model = Llama(MODELS[device]).to(torch.bfloat16 if device == "cuda" else torch.float32)
        self.parameters, self.step = list(self.model.parameters()), self.model
        self.batch = next(batches(MODELS[device], *SHAPES[device][tokens], device))
        self.synchronize = torch.get_device_module(device).synchronize
        self.synchronize()

    def _clear(self):
        """As an optimiser does. A module's own `zero_grad` spends longer on finding the parameters."""
        for parameter in self.parameters:
            parameter.grad = None

    def _run(self, step, count=1):
        for _ in range(count):
            self._clear()
            torch.compiler.cudagraph_mark_step_begin()
            step(*self.batch).backward()

    def _stats(self):
        if self.name == SAVED:
            return self.step._obtain.model.stats()
        return next(iter(self.step._steps.values())).forward.model.stats() if self.name == INGOT else {}

    def first_result(self):
        """Waiting for a turn does not count as compiling."""
        began = time.perf_counter()
        if self.name == SAVED:
            self.step = ingot.joint.load(self.saved, self.model)
        elif self.name == INGOT:
            self.step = ingot.joint.compile(self.model, self.batch, passes=["ingot"])
        elif self.name != "eager":
            self.step = torch.compile(self.model, mode=self.name, fullgraph=True, dynamic=False)
        self._run(self.step)
        self.synchronize()
        result = {"first_result_s": time.perf_counter() - began - self.turns.waited}
        if self.name == INGOT:
            try:
                ingot.joint.save(self.step, self.saved)
            except ingot.Error:
                traceback.print_exc()
        torch.cuda.empty_cache()
        # From here on the parent takes the turns.
        self.turns.held = True
        return result

    def _error(self):
        self._run(self.model)
        expected = [parameter.grad for parameter in self.parameters]
        self._run(self.step, WARM_UP)
        wrong = sum((p.grad.float() - e.float()).square().sum() for p, e in zip(self.parameters, expected))
        return float((wrong / sum(e.float().square().sum() for e in expected)).sqrt())

    def check(self):
        """Memory is the most that PyTorch's allocator reserves over warm steps, and what Ingot's runtime holds."""
        result = {"error": self._error()}
        if not result["error"] <= TOLERANCE[self.device]:
            raise ValueError(f"wrong gradients: relative error {result['error']:.3g}")
        self._clear()
        gc.collect()
        if self.device == "cuda":
            # Or they would pin blocks that only eager mode needed.
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        self._run(self.step, STEPS)
        self.synchronize()
        result["runtime_mib"] = sum(size for name, size in self._stats().items() if name.endswith("_bytes")) / 2**20
        if self.device == "cuda":
            result["memory_mib"] = torch.cuda.max_memory_reserved() / 2**20 + result["runtime_mib"]
        return result

    def times(self):
        """The host's time is that of queueing one step while the GPU is idle."""
        self._run(self.step)
        self.synchronize()
        began = time.perf_counter()
        self._run(self.step)
        host = time.perf_counter() - began
        self.synchronize()
        began = time.perf_counter()
        self._run(self.step, STEPS)
        self.synchronize()
        return {"step_ms": (time.perf_counter() - began) / STEPS * 1e3, "host_ms": host * 1e3}

    def profile(self):
        before = self._stats()
        self._run(self.step, STEPS)
        counts = {name: (n - before[name]) / STEPS for name, n in self._stats().items() if n != before[name]}
        self.synchronize()
        activity = getattr(torch.profiler.ProfilerActivity, self.device.upper())
        with torch.profiler.profile(activities=[activity], acc_events=True) as profiler:
            self._run(self.step, PROFILED_STEPS)
            self.synchronize()
        profiler.export_chrome_trace(path := f"{self.caches}/trace.json")
        kinds = ("kernel", "gpu_memcpy", "gpu_memset") if self.device == "cuda" else ("cpu_op",)
        events = [event for event in json.loads(Path(path).read_text())["traceEvents"] if event.get("cat") in kinds]
        return by_kernel(events) + (f"\nThe runtime's counts for a step: {counts}" if counts else "")


def by_kernel(events):
    """Kernels that overlap count once in the busy time, and each in full in its row."""
    rows, busy, end = collections.defaultdict(list), 0.0, 0.0
    for event in sorted(events, key=lambda event: event["ts"]):
        rows[f"{event['name'][:72]} {event['args'].get('grid', '')}"].append(event["dur"])
        busy += max(event["ts"] + event["dur"] - max(end, event["ts"]), 0)
        end = max(end, event["ts"] + event["dur"])
    total = sum(map(sum, rows.values())) / PROFILED_STEPS
    lines = [f"{len(events) // PROFILED_STEPS} launches a step, {total:,.0f} µs, busy for {busy / PROFILED_STEPS:,.0f}"]
    for name, times in sorted(rows.items(), key=lambda row: -sum(row[1]))[:KERNELS_SHOWN]:
        count, each = len(times) / PROFILED_STEPS, statistics.mean(times)
        lines.append(f"{count * each:9,.0f} µs = {count:3.0f} x {each:7.1f}  {name}")
    return "\n".join(lines)


def _serve(arguments, pipe):
    try:
        contender = Contender(*arguments)
        while True:
            pipe.send((getattr(contender, pipe.recv())(), None))
    except EOFError:
        pass
    except Exception as error:
        traceback.print_exc()
        pipe.send((None, f"{type(error).__name__}: {error}"[:300]))


class Remote(contextlib.AbstractContextManager):
    """A contender's process. After a `failure` every answer is None."""

    def __init__(self, name, *arguments):
        context = multiprocessing.get_context("spawn")
        self.name, self.failure, (self.pipe, theirs) = name, None, context.Pipe()
        self.process = context.Process(target=_serve, args=((name, *arguments), theirs))
        self.process.start()
        theirs.close()

    def __exit__(self, *error):
        self.process.kill()
        self.process.join()

    def start(self, method):
        with contextlib.suppress(OSError):
            self.pipe.send(method)

    def answer(self, seconds):
        if self.failure:
            return None
        try:
            result, self.failure = self.pipe.recv() if self.pipe.poll(max(seconds, 0)) else (None, "no answer in time")
        except (EOFError, OSError):
            result, self.failure = None, "its process died"
        if self.failure:
            self.__exit__()
        return result

    def ask(self, method):
        self.start(method)
        return self.answer(ANSWER_SECONDS)


def race(everyone, patience, turns):
    """`everyone` has the contenders for each size, the saved step last. Gives each one's figures, or its failure."""
    began, found, rows = time.monotonic(), {}, {}
    compiling = [(tokens, remote) for tokens, remotes in everyone.items() for remote in remotes[:-1]]
    for _, remote in compiling:
        remote.start("first_result")
    for tokens, remote in compiling:
        found[remote] = remote.answer(began + patience - time.monotonic())
        print(f"{time.monotonic() - began:.0f} s:", remote.name, tokens, found[remote] or remote.failure, flush=True)
    for tokens, remotes in everyone.items():
        with turns.alone():
            found[remotes[-1]] = remotes[-1].ask("first_result")
            checks = [remote.ask("check") for remote in remotes]
            rounds = [[remote.ask("times") for remote in remotes] for _ in range(ROUNDS)]
        rows[tokens] = {}
        for remote, check, times in zip(remotes, checks, zip(*rounds)):
            medians = {} if remote.failure else {key: statistics.median(t[key] for t in times) for key in times[0]}
            rows[tokens][remote.name] = remote.failure or found[remote] | check | medians
            print(f"{time.monotonic() - began:.0f} s:", remote.name, tokens, rows[tokens][remote.name], flush=True)
    return rows


def table(tokens, rows):
    columns = {"step_ms": "step, ms", "host_ms": "host, ms", "memory_mib": "GPU memory, MiB"}
    columns["first_result_s"] = "first result, s"
    lines = [f"| {tokens:,} tokens | {' | '.join(columns.values())} |", "|---|--:|--:|--:|--:|"]
    ran = {name: row for name, row in rows.items() if isinstance(row, dict)}
    for name, row in ran.items():
        lines.append(f"| {name} | {' | '.join(f'{row[c]:,.2f}' if c in row else '' for c in columns)} |")
    lines += ["", *(f"Could not run {name}: {row}" for name, row in rows.items() if name not in ran)]
    best = min((name for name in ran if name in MODES), key=lambda name: ran[name]["step_ms"], default=None)
    for column in ("step_ms", "memory_mib") if best and INGOT in ran else ():
        if column in ran[INGOT]:
            lines.append(f"{best} ÷ {INGOT}, {columns[column]}: {ran[best][column] / ran[INGOT][column]:.2f}")
    if SAVED in ran and "default" in ran:
        ratio = ran["default"]["first_result_s"] / ran[SAVED]["first_result_s"]
        lines.append(f"default ÷ {SAVED}, first result: {ratio:.1f}")
    return "\n".join(lines)


def record(tokens: int, rows: dict[str, dict[str, float] | str], card: str) -> results.Record:
    return {
        "workload": "training",
        "measure": f"{tokens} tokens",
        "figures": {name: row for name, row in rows.items() if isinstance(row, dict)},
        "failures": [f"{name}: {row}" for name, row in rows.items() if isinstance(row, str)],
        "machine": {"card": card, "torch": str(torch.__version__)},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(MODELS), default="cuda", help="cpu runs a tiny model, as a check")
    parser.add_argument("--tokens", type=int, nargs="+", help="256 and 8192 by default")
    parser.add_argument("--modes", nargs="*", choices=("eager", *MODES), default=["eager", *MODES])
    parser.add_argument("--patience", type=float, default=420, help="seconds that contenders get to compile")
    parser.add_argument("--profile", action="store_true", help="print each contender's GPU time by kernel")
    parser.add_argument("--lock", type=Path, help="a file to lock while timing, to take turns with other programs")
    parser.add_argument("--json", type=Path, help="a file of results to add the figures to")
    options = parser.parse_args()
    sizes = options.tokens or list(SHAPES[options.device])
    if not set(sizes) <= set(SHAPES[options.device]):
        parser.error(f"--tokens takes some of {list(SHAPES[options.device])}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("no CUDA GPU is attached; try --device cpu")
    card = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{card}, PyTorch {torch.__version__}, {MODELS[options.device]}", flush=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.ExitStack() as stack:
        place = options.device, folder, options.lock or f"{folder}/lock"
        names = INGOT, *options.modes, SAVED
        everyone = {size: [stack.enter_context(Remote(name, size, *place)) for name in names] for size in sizes}
        rows = race(everyone, options.patience, Turns(place[2]))
        for tokens in sizes:
            print(f"\n{table(tokens, rows[tokens])}", flush=True)
        if options.json:
            results.add(options.json, [record(tokens, rows[tokens], card) for tokens in sizes])
        # Last, since the profiler slows a process for good.
        for tokens, remotes in everyone.items() if options.profile else ():
            for remote in (remote for remote in remotes[:-1] if not remote.failure):
                with Turns(place[2]).alone():
                    print(f"\n{remote.name}, {tokens:,} tokens: {remote.ask('profile') or remote.failure}", flush=True)


if __name__ == "__main__":
    main()
