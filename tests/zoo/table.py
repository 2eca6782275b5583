"""Writes the zoo's results into a page, between two marks."""

from __future__ import annotations

import collections
import pathlib
import textwrap
from collections.abc import Iterator
from typing import Any

_BEGIN, _END = "<!-- results -->", "<!-- end of results -->"
STATUSES = {
    "right": "Right",
    "refused": "Refused at export",
    "rejected": "Refused at a call",
    "timeout": "Out of time",
    "crash": "Crash",
    "wrong": "Wrong",
    "skipped": "Skipped",
}
Result = dict[str, Any]


def cause(result: Result) -> str:
    lines = result["cause"].strip().splitlines()
    return textwrap.shorten(" ".join(lines[-1:] if result["status"] == "crash" else lines), 220, placeholder=" ...")


def _group(name: str) -> str:
    return name.partition("/")[0]


def _text(results: list[Result], names: list[str]) -> Iterator[str]:
    rows = [f"| Group | Models | Tried | {' | '.join(STATUSES.values())} |", "|---|" + "--:|" * (len(STATUSES) + 2)]
    results, totals = sorted(results, key=lambda result: result["model"]), collections.Counter(map(_group, names))
    groups = {group: [result for result in results if _group(result["model"]) == group] for group in totals}
    for group, found in groups.items():
        counts = collections.Counter(result["status"] for result in found)
        rows.append(f"| `{group}` | {totals[group]} | {len(found)} | {' | '.join(str(counts[s]) for s in STATUSES)} |")
    yield "\n".join(rows)
    if failed := [result for result in results if result["status"] not in ("right", "skipped")]:
        yield "### What fails"
        cells = ((r["model"], STATUSES[r["status"]], cause(r).replace("|", "\\|").replace("`", "")) for r in failed)
        yield "\n".join(
            ["| Model | Result | Cause |", "|---|---|---|", *("| `{}` | {} | `{}` |".format(*c) for c in cells)]
        )
    for status in ("right", "skipped"):
        yield f"### {STATUSES[status]}"
        lists = {
            g: [r["model"].partition("/")[2] for r in found if r["status"] == status] for g, found in groups.items()
        }
        items = (f"- **{group}**: {', '.join(found)}" for group, found in lists.items() if found)
        yield "\n".join(textwrap.fill(item, 120, subsequent_indent="  ", break_on_hyphens=False) for item in items)


def write(page: pathlib.Path, results: list[Result], names: list[str]) -> None:
    """`names` has every model of the zoo, tried or not."""
    before, _, rest = page.read_text().partition(_BEGIN)
    page.write_text("\n\n".join([before + _BEGIN, *_text(results, names), _END + rest.partition(_END)[2]]))
