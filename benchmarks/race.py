"""Compiles contenders side by side. When a row's are ready, it pauses the rest and times them in turns."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import multiprocessing.connection
import signal
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

from contender import Contender, Place, Reference
from results import Record
from turns import Turns
from workers import Worker, WorkerError

_ROUNDS = 5
_LATE = "it ran out of time"
# A call that has not answered by then is taken to hang.
_CALL_SECONDS = 120
# An empty call takes some 10 µs. Each other process that the GPU still gives time slices to adds over 200.
_QUIET_MICROSECONDS = 60


@dataclasses.dataclass(eq=False)
class Entry:
    """One process: a contender for some of a workload's rows, or with no maker, their fp32 reference.

    A row is first timed without those that are `further` settings of the tuned peer, so a run that is cut short has it.
    """

    name: str
    maker: str | None
    rows: Sequence[str]
    settings: Sequence[str] = ()
    further: bool = False
    worker: Worker | None = None
    done: bool = False
    ready: dict[str, Any] | None = None
    failure: str | None = None

    def __str__(self) -> str:
        return " ".join([self.maker or "the reference", *([f"with {', '.join(self.settings)}"] * bool(self.settings))])

    def start(self, place: Place) -> None:
        if self.maker:
            self.worker = Worker(Contender, place, self.name, self.maker, self.rows)
            self.worker.ask("prepare", self.settings)
        else:
            self.worker = Worker(Reference, place, self.name)
            self.worker.ask("prepare")

    def collect(self, place: Place) -> None:
        self.done = True
        try:
            self.ready = self.worker.answer(0)
        except WorkerError as error:
            self.failure = str(error)
        if not self.ready or self.maker == "Ingot":
            self.end()
        # A package is served by another process than the one that exported it.
        if self.ready and not self.worker:
            self.worker = Worker(Contender, place, self.name, self.maker, self.rows)

    def end(self) -> None:
        if self.worker:
            self.worker.close()
        self.worker = None


def columns(row: str, times: list[float]) -> dict[str, float]:
    if row == "mixed":
        return {"mixed p50": statistics.median(times), "mixed p99": sorted(times)[len(times) * 99 // 100 - 1]}
    return {row: statistics.median(times)}


@contextlib.contextmanager
def _paused(entries: list[Entry], place: Place) -> Iterator[None]:
    """A call's latency is partly the host's time, so the cores must be as free as the GPU."""
    with Turns(place.lock).alone():
        began = time.monotonic()
        for entry in entries:
            entry.worker.signal(signal.SIGSTOP)
        try:
            # What they had queued on the GPU ends meanwhile.
            time.sleep(0.05)
            yield
        finally:
            place.paused.value += time.monotonic() - began
            for entry in entries:
                entry.worker.signal(signal.SIGCONT)


def _settled(machine: Worker, tries: int) -> float:
    """An empty call's latency, once it shows a quiet GPU or the tries are used up."""
    while (found := machine.call("probe")) > _QUIET_MICROSECONDS and (tries := tries - 1):
        time.sleep(0.05)
    return found


def _time(row: str, entries: list[Entry]) -> dict[str, Any]:
    failures = [f"{entry}: {entry.failure or _LATE}" for entry in entries if entry.failure or not entry.done]
    running = {label: entry for entry in entries if entry.ready for label in entry.ready["labels"]}
    times: dict[str, list[float]] = {label: [] for label in running}
    found = {}
    rounds = 1 if row == "mixed" else _ROUNDS
    for turn in range(rounds):
        for label, entry in list(running.items()):
            call = functools.partial(entry.worker.call, seconds=_CALL_SECONDS)
            try:
                if turn == 0:
                    call("begin", row)
                times[label] += call("turn", label, row)
                if turn == rounds - 1:
                    found[label] = columns(row, times[label]) | {"error": call("error", label, row)}
            except WorkerError as error:
                failures.append(f"{label}: {error}")
                del running[label]
    compiled = {str(entry): entry.ready["took"] for entry in entries if entry.ready}
    return {"figures": found, "compiled": compiled, "failures": failures}


def race(entries: list[Entry], place: Place, machine: Worker, at_once: int, patience: float) -> Iterator[Record]:
    """Starts the entries in order, and gives each row's record as soon as it exists. A later one replaces it."""
    rows: dict[tuple[str, str], list[Entry]] = {}
    for entry in entries:
        for row in entry.rows:
            rows.setdefault((entry.name, row), []).append(entry)
    began, waiting = time.monotonic(), list(entries)
    timed: set[tuple[str, str]] = set()

    def is_due(key: tuple[str, str]) -> bool:
        return all(entry.done or (entry.further and key not in timed) for entry in rows[key])

    def compiling() -> list[Entry]:
        return [entry for entry in entries if entry.worker and not entry.done]

    try:
        while rows:
            late = time.monotonic() > began + patience
            while waiting and (late or len(compiling()) < at_once):
                entry = waiting.pop(0)
                if late:
                    entry.done, entry.failure = True, _LATE
                else:
                    entry.start(place)
            pipes = [entry.worker.pipe for entry in compiling()]
            answered = multiprocessing.connection.wait(pipes, 1 if pipes and not late else 0)
            for entry in compiling():
                if late or entry.worker.pipe in answered:
                    entry.collect(place)
                    what = f"{entry.name} ({', '.join(entry.rows)}), {entry}"
                    print(f"{time.monotonic() - began:.0f} s: {what}: {entry.failure or entry.ready}", flush=True)
            ready = list(filter(is_due, rows))
            if not ready:
                continue
            with _paused(compiling(), place):
                for name, row in ready:
                    # A paused process may still hold the GPU. The row then waits for a better moment, if one can come.
                    if (before := _settled(machine, 1 if compiling() else 20)) > _QUIET_MICROSECONDS and compiling():
                        print(f"{time.monotonic() - began:.0f} s: an empty call takes {before:.0f} µs", flush=True)
                        break
                    record = {"workload": name, "measure": row} | _time(row, rows[name, row])
                    timed.add((name, row))
                    if all(entry.done for entry in rows[name, row]):
                        del rows[name, row]
                    yield record | {"empty call": [before, machine.call("probe")]}
            for entry in entries:
                if not any((entry.name, row) in rows for row in entry.rows):
                    entry.end()
    finally:
        for entry in entries:
            entry.end()
