"""Compares Ingot's figures in a new file of results with a baseline's. Fails if one is worse by more than a margin."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import results
from results import Record

# Recorded beside the figures, but no time or memory of Ingot's to hold.
_IGNORED = ("error", "host_ms", "runtime_mib", "first_result_s")


def _best_peer(record: Record, column: str) -> float | None:
    peers = (row for label, row in record["figures"].items() if not label.startswith("Ingot"))
    return min((row[column] for row in peers if column in row), default=None)


def changes(baseline: Sequence[Record], new: Sequence[Record], margin: float) -> Iterator[tuple[str, bool]]:
    """A line for each figure of the records that both have, and whether it holds."""
    for old in baseline:
        if not (record := results.find(new, old["workload"], old["measure"])):
            continue
        cards = old["machine"]["card"], record["machine"]["card"]
        if cards[0] != cards[1]:
            raise ValueError("the baseline is from an {}, and the new figures are from an {}".format(*cards))
        for column, before in old["figures"].get("Ingot", {}).items():
            if column in _IGNORED:
                continue
            what, after = (
                f"{old['workload']}, {old['measure']}: {column}",
                record["figures"].get("Ingot", {}).get(column),
            )
            if after is None:
                yield f"{what} could not be measured", False
                continue
            line = f"{what} went from {before:,.1f} to {after:,.1f} ({after / before - 1:+.1%})"
            # The peer's own change shows how much is the machine's doing.
            if (was := _best_peer(old, column)) and (now := _best_peer(record, column)):
                line += f"; the best peer's {now / was - 1:+.1%}; best peer ÷ Ingot is {now / after:.2f}"
            yield line, after <= before * (1 + margin)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("new", type=Path, help="from --json of run.py or training.py")
    parser.add_argument("--baseline", type=Path, default=results.PUBLISHED)
    parser.add_argument("--margin", type=float, default=0.03)
    options = parser.parse_args()
    try:
        found = list(changes(results.read(options.baseline), results.read(options.new), options.margin))
    except ValueError as error:
        parser.error(str(error))
    if not found:
        parser.error(f"{options.new} and {options.baseline} have no figure in common")
    print("\n".join(f"{'' if holds else 'WORSE':5} {line}" for line, holds in found))
    sys.exit(not all(holds for _, holds in found))


if __name__ == "__main__":
    main()
