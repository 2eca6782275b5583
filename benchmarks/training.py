"""Times forward and backward of the example's Llama under the `ingot` pass and under each mode of torch.compile.

Each contender compiles in a process of its own, side by side, with cold caches. Then they are checked against eager
mode and measured one at a time. Last, a new process loads the step that Ingot saved.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

import torch
from torch._inductor.runtime.benchmarking import benchmarker
from torch.utils.checkpoint import CheckpointPolicy

import ingot.joint
from ingot.tuning import timing

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from train_llama import Config, Llama, batches

MODELS = {"cuda": Config(12, 1024, 16, 16, 2816, 32000), "cpu": Config(1, 16, 2, 2, 16, 16)}
# Sequences, and tokens in each.
SHAPES = {"cuda": {256: (1, 256), 8192: (4, 2048)}, "cpu": {8: (1, 8)}}
MODES = ("default", "reduce-overhead", "max-autotune")
INGOT, LEAN, SAVED = "Ingot", "Ingot, repeating norms and gates", "Ingot, saved"
# On the gradients' relative error against eager mode in the same dtype.
TOLERANCE = {"cuda": 0.05, "cpu": 1e-4}
WARM_UP, ROUNDS, STEPS = 4, 5, 10


def repeat_norms_and_gates(joint):
    """A joint pass that saves less, at the cost of three cheap kernels a layer."""
    for node in joint.graph.nodes:
        if node.target in (torch.ops.ingot.norm.default, torch.ops.ingot.activation.default):
            for each in (node, *node.users) if node.target is torch.ops.ingot.norm.default else (node,):
                each.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE


def _prepared(name, model, batch, saved):
    if name == SAVED:
        return ingot.joint.load(saved, model)
    if name in (INGOT, LEAN):
        return ingot.joint.compile(model, batch, [repeat_norms_and_gates] if name == LEAN else [], ["ingot"])
    return model if name == "eager" else torch.compile(model, mode=name, fullgraph=True, dynamic=False)


def _step(model, step, batch):
    model.zero_grad()
    torch.compiler.cudagraph_mark_step_begin()
    step(*batch).backward()


def _measure(model, step, batch, device):
    def gradients(function):
        _step(model, function, batch)
        return torch.cat([parameter.grad.flatten().cpu() for parameter in model.parameters()]).float()

    expected = gradients(model)
    model.zero_grad()
    if device == "cuda":
        torch.cuda.empty_cache()
    for _ in range(WARM_UP):
        _step(model, step, batch)
    # Not `norm`, which loses accuracy over so many elements.
    error = float(((gradients(step) - expected).square().sum() / expected.square().sum()).sqrt())
    if not error <= TOLERANCE[device]:
        raise ValueError(f"wrong gradients: relative error {error:.3g}")
    times = []
    for _ in range(ROUNDS):
        torch.get_device_module(device).synchronize()
        began = time.perf_counter()
        for _ in range(STEPS):
            _step(model, step, batch)
        torch.get_device_module(device).synchronize()
        times.append((time.perf_counter() - began) / STEPS * 1e3)
    return {"step_ms": statistics.median(times), "error": error}


def _contender(name, tokens, device, folder, lock, pipe):
    waits = []

    @contextlib.contextmanager
    def alone():
        """No tuner's measurement shares the GPU with another's. The wait for it does not count as compiling."""
        asked = time.perf_counter()
        with lock:
            waits.append(time.perf_counter() - asked)
            yield
            torch.get_device_module(device).synchronize()

    try:
        caches = tempfile.mkdtemp(dir=folder)
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor", TRITON_CACHE_DIR=f"{caches}/triton")
        torch._inductor.config.compile_threads = 4 if device == "cuda" else 1
        torch._inductor.config.cpp.vec_isa_ok = False
        type(benchmarker).benchmark_gpu = alone()(type(benchmarker).benchmark_gpu)
        torch.manual_seed(0)
        with torch.device(device):
            model = Llama(MODELS[device]).to(torch.bfloat16 if device == "cuda" else torch.float32)
        batch, saved = next(batches(MODELS[device], *SHAPES[device][tokens], device)), f"{folder}/{tokens}.ingot"
        torch.get_device_module(device).synchronize()
        began = time.perf_counter()
        with mock.patch.object(timing, "time_calls", alone()(timing.time_calls)):
            _step(model, step := _prepared(name, model, batch, saved), batch)
            torch.get_device_module(device).synchronize()
            result = {"first_result_s": time.perf_counter() - began - sum(waits)}
            if name == INGOT:
                ingot.joint.save(step, saved)
        pipe.send(None)
        pipe.recv()
        pipe.send(result | _measure(model, step, batch, device))
        pipe.recv()
    except Exception as error:
        traceback.print_exc()
        pipe.send(f"{type(error).__name__}: {error}"[:300])


def _free_memory():
    time.sleep(0.5)
    return torch.cuda.mem_get_info()[0]


def race(jobs, device, folder, patience):
    """A contender's memory is what the GPU gets back when its process ends, so it counts every pool and arena."""
    context = multiprocessing.get_context("spawn")
    lock, started, results = context.RLock(), {}, {}
    for job in jobs:
        ours, theirs = context.Pipe()
        started[job] = context.Process(target=_contender, args=(*job, device, folder, lock, theirs)), ours
        started[job][0].start()
        theirs.close()
    deadline = time.monotonic() + patience

    def answer(pipe, seconds):
        try:
            return pipe.recv() if pipe.poll(max(seconds, 0)) else "no answer in time"
        except EOFError:
            return "its process died"

    for job, (_, pipe) in started.items():
        results[job] = answer(pipe, deadline - time.monotonic())
    for job, (process, _) in started.items():
        if results[job] is not None:
            process.kill()
            process.join()
    for job, (process, pipe) in started.items():
        if results[job] is None:
            pipe.send(None)
            results[job] = answer(pipe, patience)
            before = _free_memory() if device == "cuda" else 0
            process.kill()
            process.join()
            if device == "cuda" and isinstance(results[job], dict):
                results[job]["memory_mib"] = (_free_memory() - before) / 2**20
        print(*job, results[job], flush=True)
    return results


def table(tokens, rows):
    columns = {"step_ms": "step, ms", "memory_mib": "GPU memory, MiB", "first_result_s": "first result, s"}
    lines = [f"| {tokens:,} tokens | {' | '.join(columns.values())} |", "|---|--:|--:|--:|"]
    ran = {name: row for name, row in rows.items() if isinstance(row, dict)}
    for name, row in ran.items():
        lines.append(f"| {name} | {' | '.join(f'{row[c]:,.2f}' if c in row else '' for c in columns)} |")
    lines += ["", *(f"Could not run {name}: {row}" for name, row in rows.items() if name not in ran)]
    best = min((name for name in ran if name in MODES), key=lambda name: ran[name]["step_ms"], default=None)
    for ours in (name for name in (INGOT, LEAN) if best and name in ran):
        for column in (column for column in ("step_ms", "memory_mib") if column in ran[ours]):
            lines.append(f"{best} ÷ {ours}, {columns[column]}: {ran[best][column] / ran[ours][column]:.2f}")
    if SAVED in ran and "default" in ran:
        ratio = ran["default"]["first_result_s"] / ran[SAVED]["first_result_s"]
        lines.append(f"default ÷ {SAVED}, first result: {ratio:.1f}")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(MODELS), default="cuda", help="cpu runs a tiny model, as a check")
    parser.add_argument("--tokens", type=int, nargs="+", help="256 and 8192 by default")
    parser.add_argument("--modes", nargs="*", choices=("eager", *MODES), default=["eager", *MODES])
    parser.add_argument("--patience", type=float, default=420, help="seconds that contenders get to compile")
    parser.add_argument("--json", type=Path, help="write the figures here too")
    options = parser.parse_args()
    sizes = options.tokens or list(SHAPES[options.device])
    if not set(sizes) <= set(SHAPES[options.device]):
        parser.error(f"--tokens takes some of {list(SHAPES[options.device])}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("no CUDA GPU is attached; try --device cpu")
    card = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{card}, PyTorch {torch.__version__}, {MODELS[options.device]}", flush=True)
    jobs = [(name, tokens) for tokens in sizes for name in (INGOT, *options.modes)]
    jobs += [(LEAN, tokens) for tokens in sizes if tokens != 256]
    with tempfile.TemporaryDirectory() as folder:
        results = race(jobs, options.device, folder, options.patience)
        results |= race([(SAVED, tokens) for tokens in sizes], options.device, folder, options.patience)
    rows = {size: {name: row for (name, tokens), row in results.items() if tokens == size} for size in sizes}
    for tokens in sizes:
        print(f"\n{table(tokens, rows[tokens])}")
    if options.json:
        options.json.write_text(json.dumps({"card": card, "torch": torch.__version__, "tokens": rows}, indent=1))


if __name__ == "__main__":
    main()
