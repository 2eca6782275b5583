"""Turns the figures of run.py into the tables of docs/benchmarks.md and the README's chart. It needs no GPU."""

from __future__ import annotations

import argparse
import json
import re
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
FIGURES, MANUAL, CHART = "benchmarks/results.json", "docs/benchmarks.md", "docs/speed.svg"
COLUMNS = ("small", "mixed p50", "mixed p99", "large")
# The least that each ratio of the best peer to Ingot should be.
TARGETS = {
    "ranker": (2.0, 5.0, 1.5, 1.1),
    "decoder": (1.2, 2.5, 1.5, 1.0),
    "encoder": (1.2, 2.5, 1.5, 1.0),
    "dlrmv3": (1.2, 4.0, 2.0, 1.0),
}
COST_TARGETS = {"cold start (s)": 2.0, "export, cold (s)": 1.5, "export, warm (s)": 5.0, "peak memory (MiB)": 1.0}
_SECTION = re.compile(r"(<!-- report\.py writes from here -->\n).*(<!-- to here -->)", re.DOTALL)
_CARD = ("card", "torch", "triton")

# What was measured on one kind of card: its facts, and a result for each workload.
Run = dict[str, Any]


def ratios(latency: dict[str, dict[str, float]]) -> dict[str, float]:
    """The best peer's time over Ingot's, for each column that has both. Ingot is fully tuned, if that was timed."""
    others = [row for label, row in latency.items() if not label.startswith("Ingot")]
    best = {column: min((row[column] for row in others if column in row), default=None) for column in COLUMNS}
    ours = latency.get("Ingot") or latency.get("Ingot, default settings", {})
    return {column: peer / ours[column] for column, peer in best.items() if peer and column in ours}


def _verdict(ratio: float | None, target: float | None) -> str:
    if ratio is None:
        return "not measured"
    short_of = 1 if ratio < 1 else target if target and ratio < target else None
    # Rounding must not carry a ratio up to what it falls short of.
    shown = min(ratio, short_of - 0.01) if short_of else ratio
    return f"**{shown:.2f}**" + (", lost" if ratio < 1 else ", missed" if short_of else "")


def _table(corner: str, heads: Any, rows: dict[str, list[str]]) -> str:
    lines = [[corner, *heads], *([label, *cells] for label, cells in rows.items())]
    text = [f"| {' | '.join(line)} |" for line in lines]
    return "\n".join([text[0], "|---|" + "--:|" * len(heads), *text[1:]])


def _cells(row: dict[str, float], heads: Any) -> list[str]:
    return [f"{row[head]:,.{0 if row[head] >= 20 else 2}f}" if head in row else "" for head in heads]


def tables(name: str, result: dict[str, Any]) -> str:
    parts = []
    if latency := result["latency_us"]:
        rows = latency | ({"floor": result["floor_us"]} if "floor_us" in result else {})
        found, targets = ratios(latency), TARGETS.get(name, [None] * len(COLUMNS))
        cells = {label: _cells(row, COLUMNS) for label, row in rows.items()}
        cells["**best peer ÷ Ingot**"] = [_verdict(found.get(c), target) for c, target in zip(COLUMNS, targets)]
        cells["target"] = [str(target or "") for target in targets]
        parts.append(_table(f"{name}, µs", COLUMNS, cells))
    if heads := [head for head in COST_TARGETS if any(head in row for row in result.get("costs", {}).values())]:
        ours, theirs = (result["costs"].get(who, {}) for who in ("Ingot", "AOTInductor"))
        cells = {"Ingot": _cells(ours, heads), "AOTInductor": _cells(theirs, heads)}
        found = {head: theirs[head] / ours[head] for head in heads if ours.get(head) and head in theirs}
        cells["**AOTInductor ÷ Ingot**"] = [_verdict(found.get(head), COST_TARGETS[head]) for head in heads]
        cells["target"] = [str(COST_TARGETS[head]) for head in heads]
        parts.append(_table(name, heads, cells))
    return "\n\n".join([*parts, *(f"Could not run: {failure}" for failure in result["failures"])])


def _heading(run: Run) -> str:
    head = "On an {}, with PyTorch {} and Triton {}".format(*(run[key] for key in _CARD))
    if "bytes_per_s" not in run:
        return f"{head}:"
    rates = run["bytes_per_s"] / 1e9, run["flops_per_s"] / 1e12
    return "{}, which copied {:,.0f} GB/s and multiplied at {:,.0f} TFLOP/s:".format(head, *rates)


def section(runs: list[Run]) -> str:
    parts = []
    for run in runs:
        parts += [_heading(run), *(tables(name, run[name]) for name in TARGETS if name in run)]
    if absent := [name for name in TARGETS if not any(name in run for run in runs)]:
        parts.append(f"Not compared: {', '.join(absent)}.")
    return "\n\n".join(parts) + "\n"


def draw(runs: list[Run], path: Path) -> None:
    """Bars start at 1, so that a lost row points the other way."""
    import matplotlib  # only the chart needs it
    from matplotlib.figure import Figure

    bars = {
        f"{name}, {column} ({run['card'].removeprefix('NVIDIA ').split()[0]})": ratio
        for run in runs
        for name in TARGETS
        if name in run
        for column, ratio in ratios(run[name]["latency_us"]).items()
    }
    figure = Figure(figsize=(7, 1.1 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7f62" if ratio >= 1 else "#c0392b" for ratio in bars.values()]
    drawn = axes.barh(list(bars), [ratio - 1 for ratio in bars.values()], left=1, color=colours)
    axes.bar_label(drawn, [f"{ratio:.2f}" for ratio in bars.values()], padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlim=(min(1, *bars.values()) / 1.6, max(1, *bars.values()) * 1.8), xticks=[1])
    axes.set(xticklabels=["1"], xlabel="log scale", title="The best peer's time ÷ Ingot's")
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right", "left"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ingot"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def publish(runs: list[Run], root: Path = ROOT) -> None:
    (root / FIGURES).write_text(json.dumps(runs, indent=1) + "\n")
    text = (root / MANUAL).read_text()
    (root / MANUAL).write_text(_SECTION.sub(lambda match: match[1] + section(runs) + match[2], text))
    draw(runs, root / CHART)


def merged(files: list[Path]) -> list[Run]:
    """Joins the runs of one card: of different workloads, or of their costs alone. No ratio ever mixes two runs."""
    cards: dict[tuple[str, ...], Run] = {}
    loaded = [json.loads(file.read_text()) for file in files]
    for part in (part for found in loaded for part in (found if isinstance(found, list) else [found])):
        results = cards.setdefault(tuple(part[key] for key in _CARD), {})
        for key, value in part.items():
            if key not in results:
                results[key] = value
            elif key in TARGETS:
                known = results[key]
                heads = {head for row in value.get("costs", {}).values() for head in row}
                for who in {*known.setdefault("costs", {}), *value.get("costs", {})}:
                    kept = {head: x for head, x in known["costs"].get(who, {}).items() if head not in heads}
                    known["costs"][who] = kept | value.get("costs", {}).get(who, {})
                known["latency_us"] = value["latency_us"] or known["latency_us"]
                known["failures"] += value["failures"]
    return list(cards.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=[ROOT / FIGURES], help="from run.py --json")
    publish(merged(parser.parse_args().files))
