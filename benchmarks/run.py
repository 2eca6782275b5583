"""Times Ingot against its peers on the attached GPU, and saves each row as soon as it is measured."""

from __future__ import annotations

import argparse
import contextlib
import os
import tempfile
from pathlib import Path

import costs
import peers
import race
import results
import settings
import torch
from contender import Machine, Place
from workers import Worker
from workloads import WORKLOADS

# A row's further settings start this many workloads later, so that they are the first to be left out if time is short.
_LAG = 3


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, cores = parser.add_argument, len(os.sched_getaffinity(0))
    add("workloads", nargs="*", default=results.NAMES[::-1], help=f"some of {', '.join(WORKLOADS)}")
    add("--rows", nargs="*", choices=results.ROWS, default=results.ROWS)
    add("--contenders", nargs="+", choices=peers.MAKERS, default=list(peers.MAKERS))
    add("--costs", nargs="*", choices=costs.MEASURES, default=list(costs.MEASURES))
    add("--search", action="store_true", help="also race the tuned peer with each setting turned on or off")
    add("--json", type=Path, default=results.PUBLISHED, help="the file that each result is added to")
    add("--jobs", type=int, default=cores, help="how many contenders compile side by side")
    add("--patience", type=float, default=7200, help="seconds after which compiling is given up")
    add("--caches", type=Path, help="a folder that keeps the tuned peer's caches between runs")
    add("--lock", type=Path, help="a file to lock while measuring, to take turns with other programs")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="the CPU is for `rehearsal`")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()!r}: expected some of {', '.join(WORKLOADS)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    partial = options.device == "cpu" or "rehearsal" in options.workloads or set(peers.MAKERS) - {*options.contenders}
    if partial and options.json.resolve() == results.PUBLISHED.resolve():
        parser.error("a rehearsal, or a row that leaves out a contender, is not published: name a file with --json")
    return options


def _entries(options: argparse.Namespace) -> list[race.Entry]:
    """In the order of their start. Ingot and the padded Inductor, which takes longest, are first."""
    entries: list[tuple[int, race.Entry]] = []
    for place, name in enumerate(options.workloads):
        workload = WORKLOADS[name]("cpu")
        rows = [row for row in workload.rows if row in options.rows]
        entries += [(-2, race.Entry(name, maker, rows)) for maker in (None, *{"Ingot"} & {*options.contenders}) if rows]
        for row in rows:
            found = settings.candidates(name, row, search=options.search, twin=workload.twin is not None)
            for rank, chosen in enumerate(found if "Inductor" in options.contenders else []):
                start = place + _LAG if rank else -1 if row == "mixed" else place
                entries.append((start, race.Entry(name, "Inductor", [row], chosen, further=rank > 0)))
            makers = [maker for maker in options.contenders if maker not in ("Ingot", "Inductor")]
            entries += [(place, race.Entry(name, maker, [row])) for maker in makers]
    return [entry for _, entry in sorted(entries, key=lambda pair: pair[0])]


def main() -> None:
    options = _options()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        place = Place(options.device, Path(folder), options.lock or Path(folder) / "lock", options.caches)
        with contextlib.closing(Worker(Machine, place)) as machine:
            facts = {"machine": machine.call("describe"), "jobs": options.jobs}

            def save(record: results.Record) -> None:
                print(record, flush=True)
                results.add(options.json, [record | facts])

            for record in race.race(_entries(options), place, machine, options.jobs, options.patience):
                save(record)
        for measure in options.costs:
            for record in costs.MEASURES[measure](place, options.workloads, options.jobs):
                save(record | {"measure": measure})


if __name__ == "__main__":
    main()
