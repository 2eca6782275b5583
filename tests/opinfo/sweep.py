"""Sweeps PyTorch's OpInfo samples through Ingot. Fails if an op gives a wrong answer, crashes or runs out of time."""

import argparse
import collections
import fnmatch
import itertools
import json
import multiprocessing
import multiprocessing.connection
import os
import pathlib
import random
import sys
import time
import traceback
import warnings

import table

# From worst to best. "rejected" is an InputError at run time, and "refused" an ExportError.
STATUSES = ("wrong", "crash", "timeout", "rejected", "refused", "match")
FAULTS = STATUSES[:3]
_DTYPES = ("float32", "bfloat16", "int64", "bool")
_INPUTS = ("plain", "strided", "edges", "gradients", "errors")
_TASK = ("op", "dtype", "inputs")


def _status(verdicts):
    found = {verdict["status"] for verdict in verdicts}
    if found == {"refused", "match"}:
        return "partly"
    return min(found, key=STATUSES.index, default="no samples")


def _serve(pipe, options):
    # Only workers load PyTorch: a process that has seen the GPU cannot fork.
    import check
    import samples

    warnings.simplefilter("ignore")
    pipe.send({dtype: samples.names(dtype) for dtype in _DTYPES})
    while True:
        task = pipe.recv()
        try:
            verdicts = check.check(*task, options)
        except Exception:
            verdicts = [{"status": "crash", "detail": traceback.format_exc()}]
        pipe.send((verdicts, check.is_healthy(options.device)))


class Worker:
    """A process that first lists the ops of each dtype, and then checks one at a time."""

    def __init__(self, options):
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=_serve, args=(theirs, options), daemon=True)
        self.process.start()
        theirs.close()
        self.ops = self.task = self.began = None

    def is_ready(self, wait=0):
        if self.ops is None and self.pipe.poll(wait):
            self.ops = self.pipe.recv()
        return self.ops is not None and self.task is None

    def begin(self, task):
        self.task, self.began = task, time.monotonic()
        self.pipe.send(task)

    def outcome(self, budget):
        """The verdicts and whether the process is still usable, or None while it works."""
        if not self.pipe.poll():
            late = time.monotonic() - self.began > budget
            return ([{"status": "timeout", "detail": f"over {budget} s"}], False) if late else None
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return [{"status": "crash", "detail": f"the process ended with status {self.process.exitcode}"}], False


def _results(tasks, workers, options):
    """Replaces a worker that dies, hangs or faults its GPU context."""
    waiting = collections.deque(tasks)
    while waiting or any(worker.task for worker in workers):
        for worker in workers:
            if worker.is_ready() and waiting:
                worker.begin(waiting.popleft())
        multiprocessing.connection.wait([worker.pipe for worker in workers], timeout=1)
        for index, worker in enumerate(workers):
            if worker.task is None or (outcome := worker.outcome(options.budget)) is None:
                continue
            (verdicts, usable), seconds = outcome, round(time.monotonic() - worker.began, 1)
            yield dict(zip(_TASK, worker.task), status=_status(verdicts), seconds=seconds, samples=verdicts)
            worker.task = None
            if not usable:
                worker.process.kill()
                workers[index] = Worker(options)


def _options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("ops", nargs="*", default=["*"], help="OpInfo names, with wildcards, in the order to run (default: all)")
    add("--without", nargs="+", default=[], metavar="OP", help="names to leave out, with wildcards")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--interpret", action="store_true", help="runs the IR itself, and compiles no generated kernel")
    add("--dtypes", nargs="+", choices=_DTYPES, default=_DTYPES[:1])
    add("--inputs", nargs="+", choices=_INPUTS, default=_INPUTS[:1], help="each is run with each dtype that it suits")
    add("--jobs", type=int, default=os.cpu_count())
    add("--samples", type=int, default=10, help="the most samples of one op")
    add("--dynamic", type=int, default=200, metavar="N", help="also export N of the ops with Dim.AUTO on every axis")
    add("--seed", type=int, default=0, help="picks the samples, and the ops for --dynamic")
    add("--budget", type=float, default=300, metavar="SECONDS", help="the time for one op")
    add("--results", type=pathlib.Path, default="build/sweep.jsonl", help="gets a line of JSON as each op ends")
    add("--resume", action="store_true", help="keep what --results holds, and run only the rest")
    add("--table", type=pathlib.Path, metavar="PAGE", help="rewrite the table in this page, such as docs/ops.md")
    return parser.parse_args()


def _tasks(ops, options):
    def fits(name, patterns):
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)

    def chosen(dtype):
        names = [name for name in ops[dtype] if fits(name, options.ops) and not fits(name, options.without)]
        # Neighbours in the database are alike in cost, so shuffling evens out the workers' last minutes.
        random.Random(options.seed).shuffle(names)
        return names

    for inputs, dtype in itertools.product(options.inputs, options.dtypes):
        # An error input has dtypes of its own.
        if (inputs != "errors" or dtype == options.dtypes[0]) and (inputs != "gradients" or "float" in dtype):
            names = sorted(chosen(dtype), key=lambda name: [not fits(name, [pattern]) for pattern in options.ops])
            yield from ((name, dtype, inputs) for name in names)
    yield from ((name, options.dtypes[0], "dynamic") for name in chosen(options.dtypes[0])[: options.dynamic])


def main():
    options = _options()
    os.environ["OMP_NUM_THREADS"] = "1"
    workers = [Worker(options) for _ in range(options.jobs)]
    workers[0].is_ready(wait=None)
    if not (tasks := list(_tasks(workers[0].ops, options))):
        sys.exit(f"no OpInfo entry for {' or '.join(options.dtypes)} is named {' or '.join(options.ops)}")
    results = list(map(json.loads, options.results.read_text().splitlines())) if options.resume else []
    done = {tuple(result[key] for key in _TASK) for result in results}
    options.results.parent.mkdir(parents=True, exist_ok=True)
    with options.results.open("a" if options.resume else "w") as file:
        for result in _results([task for task in tasks if task not in done], workers, options):
            results.append(result)
            print(json.dumps(result), file=file, flush=True)
            if result["status"] != "match":
                print("{status:10} {op} ({dtype}, {inputs})".format(**result), flush=True)
    for worker in workers:
        worker.process.kill()
    for label, found in table.runs(results).items():
        counts = collections.Counter(result["status"] for result in found)
        print(f"{label}: {', '.join(f'{count} {status}' for status, count in counts.most_common())}")
    if options.table:
        table.write(options.table, results)
    sys.exit(any(result["status"] in FAULTS for result in results))


if __name__ == "__main__":
    main()
