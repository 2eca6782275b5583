"""Compares random programs with eager PyTorch, and prints each one that fails, shrunk. A seed names one program."""

import argparse
import collections
import faulthandler
import gc
import itertools
import multiprocessing
import multiprocessing.connection
import os
import pathlib
import sys
import tempfile
import time
import traceback
import warnings

_TESTS = pathlib.Path(__file__).resolve().parent.parent
# A worker is replaced after so many programs, since Triton and SymPy keep all that they have seen.
_WORKER_LIFE = 500
_HUNG_SECONDS = 600


def _serve(pipe, options):
    # Only workers load PyTorch: a process that has seen the GPU cannot fork.
    import torch._dynamo

    from fuzzer import compare, generate, referee, shrink

    faulthandler.enable()
    gc.freeze()
    torch.set_num_threads(1)
    # Few ops of a program repeat, and to fill this cache takes a third of its time.
    torch._dynamo.config.fake_tensor_cache_enabled = False
    warnings.simplefilter("ignore")
    where = options.device, options.target
    while True:
        seed = pipe.recv()
        try:
            pipe.send(("match", compare.check(case := generate.generate(seed), *where)))
        except compare.Failure as failure:
            pipe.send(("shrinking", shrink.report(case, failure, *where)))
            found = shrink.shrink(case, failure, *where, seconds=options.shrink)
            pipe.send((f"wrong in {failure.stage}", shrink.report(*found, *where)))
        except referee.Undefined:
            pipe.send(("invalid", 0))
        except Exception:
            pipe.send(("crash", "".join(f"# {line}\n" for line in traceback.format_exc().splitlines())))


class Worker:
    def __init__(self, options):
        self._cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        # With one thread the CPU device runs a grid in order, so a failure repeats.
        os.environ.update(TRITON_CACHE_DIR=self._cache.name, INGOT_NUM_THREADS="1")
        self.pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(target=_serve, args=(theirs, options), daemon=True)
        self._process.start()
        theirs.close()
        self.seed, self.served, self.unshrunk = None, 0, None

    def begin(self, seed):
        self.seed, self.served, self.unshrunk, self._began = seed, self.served + 1, None, time.monotonic()
        self.pipe.send(seed)

    def outcome(self):
        """A status with the number of calls or a report, or None while it works."""
        if not self.pipe.poll():
            return ("timeout", self.unshrunk or "") if time.monotonic() - self._began > _HUNG_SECONDS else None
        try:
            status, detail = self.pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            return "crash", f"# the process ended with status {self._process.exitcode}\n{self.unshrunk or ''}"
        if status == "shrinking":
            self.unshrunk = detail
            return None
        return status, detail

    def stop(self):
        self._process.kill()
        self._process.join()
        self._cache.cleanup()


def _served(workers, options):
    deadline, seeds = time.monotonic() + options.seconds, itertools.count(options.seed)
    left = options.count
    while time.monotonic() < deadline:
        for worker in workers:
            if worker.seed is None and left > 0:
                worker.begin(next(seeds))
                left -= 1
        if not (busy := [worker for worker in workers if worker.seed is not None]):
            break
        multiprocessing.connection.wait([worker.pipe for worker in busy], timeout=1)
        for worker in busy:
            if outcome := worker.outcome():
                seed, worker.seed = worker.seed, None
                if outcome[0] == "invalid":
                    left += 1
                else:
                    yield seed, *outcome
                # A failure may have cost it its GPU.
                if outcome[0] in ("crash", "timeout", "wrong in cuda") or worker.served == _WORKER_LIFE:
                    worker.stop()
                    workers[workers.index(worker)] = Worker(options)
    yield from ((w.seed, "wrong, and not shrunk", w.unshrunk) for w in workers if w.seed is not None and w.unshrunk)


def outcomes(options):
    """Each program's seed, status and detail. One that is wrong in eager, or still runs at the deadline, has none."""
    workers = [Worker(options) for _ in range(options.jobs)]
    try:
        yield from _served(workers, options)
    finally:
        for worker in workers:
            worker.stop()


def options_from(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--count", type=int, default=1000, help="how many programs")
    add("--seed", type=int, default=0, help="that of the first program; the others follow it")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="cuda runs each program on both")
    add("--target", help="also compile for this GPU, such as sm_90, which need not be here")
    add("--jobs", type=int, default=os.cpu_count())
    add("--seconds", type=float, default=float("inf"), help="stop after so long")
    add("--shrink", type=float, default=120, metavar="SECONDS", help="the most time to shrink one failure")
    add("--failures", type=int, default=20, help="stop after so many")
    add("--out", type=pathlib.Path, help="write each failure into this folder, and print only its first line")
    return parser.parse_args(arguments)


def main():
    options, began = options_from(sys.argv[1:]), time.monotonic()
    sys.path[:1] = map(str, [_TESTS, _TESTS / "python"])
    counts, calls = collections.Counter(), 0
    for seed, status, detail in outcomes(options):
        counts[status] += 1
        if status == "match":
            calls += detail
            continue
        if options.out:
            options.out.mkdir(parents=True, exist_ok=True)
            (options.out / f"seed_{seed}.py").write_text(detail)
            detail = detail.partition("\n")[0][:200]
        print(f"# seed {seed}: {status}\n{detail}", flush=True)
        if counts.total() - counts["match"] >= options.failures:
            break
    found = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    print(f"{counts.total()} programs from seed {options.seed} on {options.device}: {found}.", end=" ")
    print(f"{calls} calls matched, in {time.monotonic() - began:.0f} s ({sum(os.times()[:4]):.0f} s of CPU).")
    sys.exit(counts["match"] < max(counts.total(), 1))


if __name__ == "__main__":
    main()
