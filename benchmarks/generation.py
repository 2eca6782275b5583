"""Times the generation of tokens against Inductor in a CUDA graph, and saves each row as soon as it is measured."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import itertools
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import paged_ops
import race
import results
import settings
import torch
from contender import Machine, Place
from generators import FIRST, GREEDY, LOOPS, MEASURES, MODELS, SAMPLED, Case, Generator
from results import Record
from rows import copies
from workers import Worker

PAGE = Path(__file__).parent.parent / "docs" / "generation.md"
_WEIGHTS = ("bf16", "int8", "fp8", "int4")
_PREFIX = "generate "
# Only with this does Inductor unpack a weight inside the matmul of one row.
_TORCHAO_SETTINGS = ["coordinate_descent_tuning"]


class _Machine(Machine):
    def bandwidth(self) -> float:
        """Bytes a second that a copy reads and writes."""
        source = torch.randn(1 << (27 if self._device == "cuda" else 20), device=self._device)
        return max(2 * source.nbytes / paged_ops.seconds(copy, self._device) for copy in copies(source) * 2)


@dataclasses.dataclass(eq=False, kw_only=True)
class _Entry(race.Entry):
    case: Case

    def start(self, place: Place) -> None:
        self.worker = Worker(Generator, place, self.case)
        self.worker.ask("prepare")


def _entries(options: argparse.Namespace) -> Iterator[race.Entry]:
    """The peers compile for much longer, so a row is first timed without them."""
    measures = [measure for measure in MEASURES if measure in options.measures]
    contenders = [name for name in LOOPS if name in options.contenders]
    for name, model, batch, weights in itertools.product(contenders, options.models, options.batches, options.weights):
        usual = settings.candidates("llama", "small", search=False, twin=False)[0]
        usual = usual if weights == "bf16" else _TORCHAO_SETTINGS
        chosen = [] if name == "Ingot" else usual if options.settings is None else options.settings
        case = Case(model, name, weights, batch, measures, chosen, options.profile)
        rows = [f"{measure}, batch {batch}" for measure in measures]
        yield _Entry(_PREFIX + model, case.label, rows, further=name != contenders[0], case=case)


def _lines(records: Sequence[Record], batch: int) -> Iterator[str]:
    """`records` are one model's, and a contender has a line."""
    found = {
        measure: results.find(records, records[0]["workload"], f"{measure}, batch {batch}") for measure in MEASURES
    }

    def time_of(measure: str, label: str) -> float | None:
        record = found[measure]
        return record and record["figures"].get(label, {}).get(record["measure"])

    for label in dict.fromkeys(label for record in found.values() if record for label in record["figures"]):
        greedy, sampled, first = (time_of(measure, label) for measure in (GREEDY, SAMPLED, FIRST))
        read = greedy and found[GREEDY]["compiled"][label]["step bytes"] / found[GREEDY]["copy bytes/s"]
        cells = (
            greedy and f"{greedy:,.0f}",
            sampled and f"{sampled:,.0f}",
            greedy and f"{batch * 1e6 / greedy:,.0f}",
            greedy and f"{read * 1e6 / greedy:.0%}",
            first and f"{first / 1e3:,.1f}",
        )
        yield f"| {label} | {batch} | {' | '.join(cell or 'not measured' for cell in cells)} |"


def tables(records: Sequence[Record]) -> str:
    parts = []
    for model in MODELS:
        if not (own := [record for record in records if record["workload"] == _PREFIX + model]):
            continue
        form = "an {card}, with PyTorch {torch} and Triton {triton}"
        machines = " and on ".join(sorted({form.format(**record["machine"]) for record in own}))
        heads = "Greedy step, µs | Sampled step, µs | Tokens a second | Of a copy's bandwidth | First token, ms"
        batches = sorted({int(record["measure"].split()[-1]) for record in own})
        if lines := [line for batch in batches for line in _lines(own, batch)]:
            table = [f"| {model} | Batch | {heads} |", "|---|" + "--:|" * 6, *lines]
            parts += [f"On {machines}:", "\n".join(table)]
        failures = (f"({model}, {r['measure'].partition(', ')[2]}): {each}" for r in own for each in r["failures"])
        parts += [f"Could not run {failure}" for failure in dict.fromkeys(failures)]
    return "\n\n".join(parts) or "Not measured on a GPU."


def published(page: str, records: Sequence[Record]) -> str:
    return re.sub(
        r"(?<=<!-- speed -->\n).*(?=<!-- /speed -->)", lambda _: tables(records) + "\n", page, flags=re.DOTALL
    )


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=["llama-1b", "llama-8b"], help=f"some of {', '.join(MODELS)}")
    add("--weights", nargs="+", choices=_WEIGHTS, default=_WEIGHTS)
    add("--batches", nargs="+", type=int, default=[1, 16])
    add("--contenders", nargs="+", choices=LOOPS, default=list(LOOPS))
    add("--measures", nargs="+", choices=MEASURES, default=MEASURES)
    add("--settings", nargs="*", help="switches of Inductor's config to turn on, in place of the usual ones")
    add("--profile", action="store_true", help="print a greedy step's kernels, which may slow any later row")
    add("--json", type=Path, default=results.PUBLISHED, help="the file that each result is added to")
    add("--publish", action="store_true", help=f"measure nothing, and write the file's tables into docs/{PAGE.name}")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="how many contenders compile side by side")
    add("--patience", type=float, default=7200, help="seconds after which compiling is given up")
    add("--caches", type=Path, help="a folder that keeps Inductor's and Triton's caches between runs")
    add("--lock", type=Path, help="a file to lock while measuring, to take turns with other programs")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="the CPU is for `rehearsal`")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"unknown model {unknown.pop()!r}: expected some of {', '.join(MODELS)}")
    if options.device == "cuda" and not options.publish and not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    rehearsal = options.device == "cpu" or "rehearsal" in options.models
    if rehearsal and options.json.resolve() == results.PUBLISHED.resolve():
        parser.error("a rehearsal is not published: name a file with --json")
    return options


def main() -> None:
    options = _options()
    if options.publish:
        PAGE.write_text(published(PAGE.read_text(), results.read(options.json)))
        return
    entries, rows = list(_entries(options)), {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        place = Place(options.device, Path(folder), options.lock or Path(folder) / "lock", options.caches)
        with contextlib.closing(Worker(_Machine, place)) as machine:
            facts = {"machine": machine.call("describe"), "copy bytes/s": machine.call("bandwidth")}
            for record in race.race(entries, place, machine, options.jobs, options.patience):
                print(record, flush=True)
                rows[record["workload"], record["measure"]] = record | facts
                results.add(options.json, rows.values())
    print(tables(list(rows.values())))
    sys.exit(any(record["failures"] for record in rows.values()))


if __name__ == "__main__":
    main()
