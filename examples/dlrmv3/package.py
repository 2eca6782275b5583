"""Exports the model with both of its entries."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ingot
from dlrmv3.model import DLRMv3
from dlrmv3.requests import Lengths, dynamic_shapes, request, row_shapes

# Each request's users, events and candidates follow those of the one before.
BATCHING = ingot.Batching("users", lengths={"history_lengths": "events", "candidate_lengths": "candidates"})


def export(model: DLRMv3, path: Path, examples: Sequence[Lengths], least: int = 0, **options: Any) -> ingot.Report:
    """The entry `forward` takes ids, and `from_rows` takes the users' and items' rows."""
    config = model.config
    requests = [request(config, lengths, str(model.dense.action_table.device)) for lengths in examples]
    return ingot.export(
        {"forward": model, "from_rows": model.dense},
        {"forward": requests, "from_rows": [model.with_rows(*inputs) for inputs in requests]},
        path,
        {"forward": dynamic_shapes(config, least), "from_rows": row_shapes(config, least)},
        **({"batching": BATCHING} | options),
    )


def save_tables(model: DLRMv3, folder: Path) -> None:
    """Writes the two large tables as bare fp16 rows, for a server to map."""
    for name, table in (("users", model.users), ("items", model.items)):
        table.weight.detach().half().cpu().numpy().tofile(folder / f"{name}.f16")
