"""Times Ingot against its peers on the attached GPU, and writes the figures, the tables and the chart."""

from __future__ import annotations

import argparse
import concurrent.futures
import contextlib
import itertools
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import costs
import floors
import peers
import race
import report
import torch
import triton
from turns import Turns
from workloads import WORKLOADS

COSTS = ("start", "memory", "export")
# Cold start is measured on a model whose only input is a matrix.
STARTED = ("decoder", "rehearsal")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(report.TARGETS), help=f"some of {', '.join(WORKLOADS)}")
    parser.add_argument("--json", type=Path, help="write the figures here, and leave the docs and the chart alone")
    parser.add_argument("--no-peers", action="store_true", help="time Ingot alone")
    parser.add_argument("--rows", nargs="*", choices=peers.ROWS, default=peers.ROWS)
    parser.add_argument("--costs", nargs="*", choices=COSTS, help="by default all, unless --rows leaves some out")
    parser.add_argument("--patience", type=float, default=1800, help="seconds that contenders get to prepare")
    parser.add_argument("--at-once", type=int, choices=(1, 2, 3, 4), default=1, help="workloads that compile together")
    parser.add_argument("--lock", type=Path, help="a file to lock while tuning, to take turns with other programs")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="the CPU is for `rehearsal`")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()!r}: expected some of {', '.join(WORKLOADS)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    options.whole = options.rows == peers.ROWS and options.costs is None
    options.costs = COSTS if options.whole else options.costs or ()
    options.whole &= options.workloads == list(report.TARGETS) and not options.no_peers and options.device == "cuda"
    return options


def _card(device: str) -> dict[str, Any]:
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    return {"card": name, "torch": str(torch.__version__), "triton": triton.__version__} | floors.limits(device)


@contextlib.contextmanager
def _meter(cost: str, turns: Turns, count: int) -> Iterator[Callable[..., dict[str, float]]]:
    """A function of the workload, the device, the contender and the folder, for `count` measurements."""
    if cost == "memory":
        with costs.memory_meter(turns, count) as meter:
            yield meter
    elif cost == "export":
        yield lambda name, device, who, _: costs.export_seconds(name, device, who)
    else:
        yield lambda name, *others: costs.cold_start(name, *others) if name in STARTED else {}


def _workloads(names: list[str], options: argparse.Namespace, results: dict[str, Any]) -> None:
    chosen = peers.OURS if options.no_peers else peers.OURS + peers.THEIRS
    jobs = [(maker, [row for row in rows if row in options.rows]) for maker, rows in chosen]

    def measure(cost: str, meter: Callable[..., dict[str, float]], name: str, who: str) -> None:
        with race.noting(results[name]["failures"], f"{who} ({cost})"):
            results[name]["costs"][who].update(meter(name, options.device, who, folders[name]))

    def keep() -> None:
        if options.json:
            options.json.write_text(json.dumps(results, indent=1) + "\n")

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        folders = {name: Path(tempfile.mkdtemp(dir=temporary)) for name in names}
        turns = Turns(options.lock or Path(temporary) / "lock")
        results |= race.race(folders, options.device, [job for job in jobs if job[1]], options.patience, turns)
        contenders = costs.CONTENDERS[: 1 if options.no_peers else None]
        for name in names:
            floor = {"floor_us": floors.floors(name, results)} if options.rows else {}
            results[name] |= floor | {"costs": {who: {} for who in contenders}}
        keep()
        for cost in options.costs:
            count = len(names) * len(contenders)
            together = count if cost == "memory" or (cost == "export" and options.at_once > 1) else 1
            with _meter(cost, turns, count) as meter, concurrent.futures.ThreadPoolExecutor(together) as pool:
                list(pool.map(lambda task: measure(*task), itertools.product([cost], [meter], names, contenders)))
            keep()
    for name in names:
        print(report.tables(name, results[name]), flush=True)


def main() -> None:
    options = _options()
    # This process stays off the GPU, so that it holds none of its memory.
    results = costs.in_new_process(_card, options.device)
    for first in range(0, len(options.workloads), options.at_once):
        _workloads(options.workloads[first : first + options.at_once], options, results)
    if options.whole and not options.json:
        report.publish([results])


if __name__ == "__main__":
    main()
