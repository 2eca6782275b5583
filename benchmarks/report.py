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


def ratios(latency: dict[str, dict[str, float]]) -> dict[str, float]:
    """The best peer's time over Ingot's, for each column that has both."""
    others = [row for label, row in latency.items() if not label.startswith("Ingot")]
    best = {column: min((row[column] for row in others if column in row), default=None) for column in COLUMNS}
    ours = latency.get("Ingot", {})
    return {column: peer / ours[column] for column, peer in best.items() if peer and column in ours}


def _verdict(ratio: float | None, target: float | None) -> str:
    if ratio is None:
        return "not measured"
    return f"**{ratio:.2f}**" + (", lost" if ratio < 1 else ", missed" if target and ratio < target else "")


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


def section(results: dict[str, Any]) -> str:
    head = "One run on an {}, with PyTorch {} and Triton {}.".format(*(results[key] for key in _CARD))
    if "bytes_per_s" in results:
        rates = results["bytes_per_s"] / 1e9, results["flops_per_s"] / 1e12
        head += " It copied {:,.0f} GB/s and multiplied at {:,.0f} TFLOP/s.".format(*rates)
    if absent := [name for name in TARGETS if name not in results]:
        head += f" It did not include: {', '.join(absent)}."
    return "\n\n".join([head, *(tables(name, results[name]) for name in TARGETS if name in results)]) + "\n"


def draw(results: dict[str, Any], path: Path) -> None:
    """Bars start at 1, so that a lost row points the other way."""
    import matplotlib  # only the chart needs it
    from matplotlib.figure import Figure

    found = {name: ratios(results[name]["latency_us"]) for name in TARGETS if name in results}
    bars = {f"{name}, {column}": ratio for name, row in found.items() for column, ratio in row.items()}
    figure = Figure(figsize=(7, 1.1 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7f62" if ratio >= 1 else "#c0392b" for ratio in bars.values()]
    drawn = axes.barh(list(bars), [ratio - 1 for ratio in bars.values()], left=1, color=colours)
    axes.bar_label(drawn, [f"{ratio:.2f}" for ratio in bars.values()], padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlim=(min(1, *bars.values()) / 1.6, max(1, *bars.values()) * 1.8), xticks=[1])
    axes.set(xticklabels=["1"], xlabel="log scale", title=f"The best peer's time ÷ Ingot's, on an {results['card']}")
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right", "left"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ingot"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def publish(results: dict[str, Any], root: Path = ROOT) -> None:
    (root / FIGURES).write_text(json.dumps(results, indent=1) + "\n")
    text = (root / MANUAL).read_text()
    (root / MANUAL).write_text(_SECTION.sub(lambda match: match[1] + section(results) + match[2], text))
    draw(results, root / CHART)


def merged(files: list[Path]) -> dict[str, Any]:
    """Runs of different workloads, or of their costs alone, on one card. No ratio ever mixes two runs."""
    results: dict[str, Any] = {}
    for file in files:
        part = json.loads(file.read_text())
        if results and any(part[key] != results[key] for key in _CARD):
            raise ValueError(f"{file} is from another card or other versions than {files[0]}")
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
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=[ROOT / FIGURES], help="from run.py --json")
    publish(merged(parser.parse_args().files))
