"""The file of figures: a list of records, each of one workload and one measure, from one run on one machine."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

PUBLISHED = Path(__file__).parent / "results.json"
NAMES = ("ranker", "decoder", "encoder", "resnet", "dlrmv3", "llama")
ROWS = ("small", "mixed", "large")
# The labels of the tuned peer start with this, and go on with its settings.
TUNED = "Inductor in graphs"

Record = dict[str, Any]


def read(path: Path) -> list[Record]:
    return json.loads(path.read_text()) if path.exists() else []


def find(records: Iterable[Record], name: str, measure: str) -> Record | None:
    return next((record for record in records if (record["workload"], record["measure"]) == (name, measure)), None)


def add(path: Path, new: Iterable[Record]) -> None:
    """A record replaces the whole of an earlier one of its workload and measure, so that no ratio mixes two runs."""
    records = {(record["workload"], record["measure"]): record for record in (*read(path), *new)}
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps([records[key] for key in sorted(records)], indent=1) + "\n")
    draft.replace(path)
