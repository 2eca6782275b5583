"""Checks and times Ingot's own compiler against its path through Inductor, on each workload and the training step.

Each compiler exports each case untuned, and then with default settings, all side by side. Near the end of the time
allowed, the last pair of packages of each case is checked against fp32 eager, timed in turns, and profiled by kernel.
It fails if a result is wrong, a case is missing, or a row is more than 3% slower. On the CPU it only rehearses.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing.connection
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import compiler_cases
import results
from contender import Place
from workers import Worker, WorkerError

CASES = (*results.NAMES, "training")
COMPILERS = ("inductor", "own")
_SLOWER = 1.03
# The share of the time that is left for checking, timing and profiling.
_MEASURING = 0.3


class _Run:
    def __init__(self, place: Place, names: list[str], whole: bool, seconds: float) -> None:
        self._end, self._seconds = time.monotonic() + seconds, seconds
        self.found: dict[str, dict[str, Any]] = {name: {"export (s)": {}, "failures": []} for name in names}
        self._exporters = {
            (name, compiler): Worker(compiler_cases.Exporter, place, name, whole, compiler)
            for name in names
            for compiler in COMPILERS
        }
        self._timers = {name: Worker(compiler_cases.Timer, place, name, whole) for name in names}

    def _answer(self, name: str, worker: Worker, what: str) -> Any:
        try:
            return worker.answer(max(self._end - time.monotonic(), 0))
        except WorkerError as error:
            self.found[name]["failures"].append(f"{what}: {error}")
            print(f"{name}: {what}: {error}", flush=True)
            return None

    def _each(self, method: str, arguments: Callable[[str], Any] = lambda name: (), *, alone: bool = False) -> Any:
        """Yields each case's answer. A case whose arguments are None is left out."""
        asked = {name: timer for name, timer in self._timers.items() if arguments(name) is not None}
        for name, timer in asked.items() if not alone else ():
            timer.ask(method, *arguments(name))
        for name, timer in asked.items():
            if alone:
                timer.ask(method, *arguments(name))
            if (answer := self._answer(name, timer, method)) is not None:
                yield name, answer

    def export(self, settings: list[bool]) -> None:
        left = {key: list(settings) for key in self._exporters}
        for worker in self._exporters.values():
            worker.ask("export", settings[0])
        for timer in self._timers.values():
            timer.ask("prepare")
        while (busy := {self._exporters[key].pipe: key for key, tunes in left.items() if tunes}) and (
            ready := multiprocessing.connection.wait(busy, self._end - _MEASURING * self._seconds - time.monotonic())
        ):
            for name, compiler in (busy[pipe] for pipe in ready):
                worker, tunes = self._exporters[name, compiler], left[name, compiler]
                label = f"{compiler}, {'tuned' if tunes.pop(0) else 'untuned'}"
                if (seconds := self._answer(name, worker, f"export by {label}")) is None:
                    tunes.clear()
                    continue
                self.found[name]["export (s)"][label] = round(seconds, 1)
                if tunes:
                    worker.ask("export", tunes[0])
        for worker in self._exporters.values():
            worker.close()
        for name, timer in self._timers.items():
            self.found[name]["tolerance"] = self._answer(name, timer, "the reference")

    def measure(self) -> None:
        for found in self.found.values():
            both = [
                kind for kind in ("untuned", "tuned") if all(f"{c}, {kind}" in found["export (s)"] for c in COMPILERS)
            ]
            found |= {"compared": both[-1] if both and found["tolerance"] else None, "errors": {}}
        for compiler in COMPILERS:

            def package(name: str, compiler: str = compiler) -> Any:
                return (kind := self.found[name]["compared"]) and (compiler, kind == "tuned")

            for name, errors in self._each("load", package):
                self.found[name]["errors"][compiler] = errors

        def loaded(name: str) -> Any:
            return () if len(self.found[name]["errors"]) == len(COMPILERS) else None

        for name, times in self._each("time", loaded, alone=True):
            self.found[name]["µs"] = times
            print(*(line for line, _ in lines_of(name, self.found[name])), sep="\n", flush=True)
        list(self._each("start_profiler", loaded))
        for name, tables in self._each("kernels", loaded, alone=True):
            self.found[name]["kernels"] = tables

    def close(self) -> None:
        for worker in (*self._exporters.values(), *self._timers.values()):
            worker.close()


def lines_of(name: str, found: dict[str, Any]) -> list[tuple[str, bool]]:
    """A line for each row, and whether that row holds."""
    lines = []
    for row, times in found.get("µs", {}).items():
        old, new = (times[compiler] for compiler in COMPILERS)
        errors = [found["errors"][compiler][row] for compiler in COMPILERS]
        verdict = "WRONG" if not errors[1] <= found["tolerance"] else "SLOWER" if new > _SLOWER * old else ""
        figures = f"{old:9,.0f} -> {new:9,.0f} µs  x{old / new:.2f}  error {errors[0]:.1e} -> {errors[1]:.1e}"
        lines.append((f"{name:9} {row:6} {found['compared']:8} {figures}  {verdict}".rstrip(), not verdict))
    return lines or [(f"{name:9} MISSING", False)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"some of {', '.join(CASES)} (default: all)")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seconds", type=float, default=100, help="the time allowed (default: %(default)s)")
    parser.add_argument("--whole", action="store_true", help="keep all of each model's layers")
    parser.add_argument("--untuned", action="store_true", help="leave out the exports with default settings")
    parser.add_argument("--out", type=Path, help="a folder for compiler.json, and for kernels.txt")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as folder:
        place = Place(options.device, Path(folder), Path(folder, "turns"))
        run = _Run(place, options.cases or list(CASES), options.whole, options.seconds)
        try:
            run.export([False] if options.untuned else [False, True])
            run.measure()
        finally:
            run.close()
    tables = [
        f"{name} {row}, {compiler}: {table}\n"
        for name, found in run.found.items()
        for row, both in found.pop("kernels", {}).items()
        for compiler, table in both.items()
    ]
    for name, found in run.found.items():
        print(f"{name:9} export (s): {found['export (s)']}{'' if 'µs' in found else '  MISSING'}")
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "compiler.json").write_text(json.dumps(run.found, indent=1, ensure_ascii=False) + "\n")
        (options.out / "kernels.txt").write_text("\n".join(tables))
    else:
        print("", *tables, sep="\n")
    return 0 if all(holds for item in run.found.items() for _, holds in lines_of(*item)) else 1


if __name__ == "__main__":
    sys.exit(main())
