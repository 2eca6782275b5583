"""Exports public models with dynamic sizes, and compares them with eager. Fails on a wrong answer or a crash."""

from __future__ import annotations

import argparse
import collections
import fnmatch
import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import pathlib
import resource
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

sys.path.insert(0, str(pathlib.Path(__file__).parent.parent))

from zoo import check, table

# Each group's module, and its function that lists the models.
GROUPS = {
    "causal": ("hugging_face", "causal"),
    "transformers": ("hugging_face", "others"),
    "torchvision": ("vision", "of_torchvision"),
    "timm": ("vision", "of_timm"),
    "diffusers": ("diffusion", "models"),
    "fla": ("linear_attention", "layers"),
}
# A process that waits uses no processor time, so it is ended after this many budgets on the clock.
_PATIENCE = 10
# To find a config that runs in eager may take this part of the budget.
_EAGER_SHARE = 4
Make = Callable[[], check.Case]


def _work(pipe: Any, make: Make, options: argparse.Namespace) -> None:
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (options.budget // _EAGER_SHARE, options.budget + 1))
    signal.alarm(_PATIENCE * options.budget)

    def began() -> None:
        resource.setrlimit(resource.RLIMIT_CPU, (options.budget, options.budget + 1))
        pipe.send(None)

    try:
        torch.set_num_threads(1)
        found = check.verdict(make, options.device, began)
    except Exception:
        found = "crash", traceback.format_exc()
    pipe.send((found[0], found[1][-2000:] if found[0] == "crash" else found[1][:2000], round(time.process_time(), 1)))


class _Job:
    """One model in a process of its own, which is forked so that it need not import PyTorch again."""

    def __init__(self, name: str, make: Make, options: argparse.Namespace) -> None:
        self.name, self.ran_in_eager = name, False
        self.pipe, theirs = multiprocessing.Pipe(duplex=False)
        self.process = multiprocessing.get_context("fork").Process(target=_work, args=(theirs, make, options))
        self.process.start()
        theirs.close()

    def outcome(self) -> tuple[str, str, float | None] | None:
        """The status, its cause and the processor's seconds; or None while the job goes on."""
        try:
            found: tuple[str, str, float] | None = self.pipe.recv()
        except EOFError:
            self.process.join()
            late = self.process.exitcode in (-signal.SIGXCPU, -signal.SIGALRM)
            cause = "out of time" if late else f"the process ended with status {self.process.exitcode}"
            return ("skipped" if not self.ran_in_eager else "timeout" if late else "crash"), cause, None
        if found is None:
            self.ran_in_eager = True
        else:
            self.process.join()
        return found


def results(models: dict[str, Make], options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    waiting, jobs = collections.deque(models.items()), dict[Any, _Job]()
    while waiting or jobs:
        while waiting and len(jobs) < options.jobs:
            job = _Job(*waiting.popleft(), options)
            jobs[job.pipe] = job
        for pipe in multiprocessing.connection.wait(list(jobs)):
            if found := jobs[pipe].outcome():
                yield dict(zip(("model", "status", "cause", "seconds"), (jobs.pop(pipe).name, *found)))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=["*/*"], help=f"group/name, with wildcards. The groups: {', '.join(GROUPS)}")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--jobs", type=int, default=os.cpu_count())
    add("--budget", type=int, default=300, metavar="SECONDS", help="the processor time for one model")
    add("--results", type=pathlib.Path, default="build/zoo.jsonl", help="gets a line of JSON as each model ends")
    add("--resume", action="store_true", help="keep what --results holds, and run only the rest")
    add("--again", nargs="+", default=[], choices=table.STATUSES, help="with --resume, also run those that ended so")
    add("--table", type=pathlib.Path, metavar="PAGE", help="rewrite the table in this page, such as docs/models.md")
    return parser.parse_args()


def listed(groups: list[str]) -> dict[str, Make]:
    found = {group: getattr(importlib.import_module(f"zoo.{GROUPS[group][0]}"), GROUPS[group][1])() for group in groups}
    return {f"{group}/{name}": models[name] for group, models in found.items() for name in sorted(models)}


def main() -> None:
    # Some configs would fetch that of a backbone.
    os.environ["HF_HUB_OFFLINE"] = "1"
    options = _options()
    lines = options.results.read_text().splitlines() if options.resume and options.results.exists() else []
    known = {result["model"]: result for result in map(json.loads, lines)}
    groups = [g for g in GROUPS if any(fnmatch.fnmatchcase(g, p.partition("/")[0]) for p in options.models)]
    every = listed(groups)
    if not (chosen := [name for pattern in options.models for name in fnmatch.filter(every, pattern)]):
        sys.exit(f"no model is named {' or '.join(options.models)}; a name is like causal/llama")
    todo = {name: every[name] for name in chosen if name not in known or known[name]["status"] in options.again}
    # What every export needs is imported once, here.
    importlib.import_module("ingot._export.export")
    options.results.parent.mkdir(parents=True, exist_ok=True)
    with options.results.open("a" if options.resume else "w") as file:
        for result in results(todo, options):
            known[result["model"]] = result
            print(json.dumps(result), file=file, flush=True)
            print(f"{result['status']:9} {result['model']}  {table.cause(result)}", flush=True)
    counts = collections.Counter(result["status"] for result in known.values())
    print(", ".join(f"{count} {status}" for status, count in counts.most_common()))
    if options.table:
        table.write(options.table, list(known.values()), list(listed(list(GROUPS))))
    sys.exit(any(status in counts for status in ("wrong", "crash")))


if __name__ == "__main__":
    main()
