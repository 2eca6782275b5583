"""Writes results.json into the tables of docs/benchmarks.md, the README's section and its chart. It needs no GPU."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import results
from results import NAMES, ROWS, TUNED, Record

ROOT = Path(__file__).parent.parent
README, MANUAL, CHART = "README.md", "docs/benchmarks.md", "docs/speed.svg"
COLUMNS = ("small", "mixed p50", "mixed p99", "large")
_CONTENDERS = ("Ingot", TUNED, "AOTInductor in graphs", "AOTInductor", "torch.compile", "eager")
_COSTS = ("cold export", "warm export", "start", "memory")
_MODELS = {
    "ranker": "a ranker with 26 Triton launches",
    "decoder": "a 12-block Llama-style decoder",
    "encoder": "BERT-base with a padding mask",
    "resnet": "ResNet-50",
    "dlrmv3": "DLRMv3",
    "llama": "one token of Llama-3.2-1B",
}

# Microseconds, by contender and column.
Latencies = dict[str, dict[str, float]]


def _rows(records: Sequence[Record], name: str) -> list[Record]:
    return [record for row in ROWS if (record := results.find(records, name, row))]


def latencies(records: Sequence[Record], name: str) -> Latencies:
    """The tuned peer is the fastest of its settings in each column."""
    found: Latencies = {contender: {} for contender in _CONTENDERS}
    for record in _rows(records, name):
        for label, figures in record["figures"].items():
            row = found[label.partition(":")[0]]
            row |= {column: min(time, row.get(column, time)) for column, time in figures.items() if column in COLUMNS}
    return found


def pairs(found: Latencies) -> dict[str, tuple[float, float]]:
    """The best peer's time and Ingot's, for each column that has both."""
    peers = [row for label, row in found.items() if label != "Ingot"]
    times = {column: [row[column] for row in peers if column in row] for column in COLUMNS}
    return {
        column: (min(some), found["Ingot"][column])
        for column, some in times.items()
        if some and column in found["Ingot"]
    }


def _rounded(ratio: float) -> str:
    """Rounding must not carry a loss up to 1."""
    return f"{min(ratio, 0.99) if ratio < 1 else ratio:.2f}"


def _verdict(theirs: float, ours: float) -> str:
    return f"**{_rounded(theirs / ours)}**" + ", lost" * (theirs < ours)


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.{0 if value >= 20 else 1 if value >= 2 else 2}f}"


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]], align: str = "--:") -> str:
    lines = [f"| {' | '.join(line)} |" for line in (heads, *rows)]
    return "\n".join([lines[0], "|---|" + f"{align}|" * (len(heads) - 1), *lines[1:]])


def _machines(records: Iterable[Record]) -> str:
    found = dict.fromkeys("an {card}, with PyTorch {torch} and Triton {triton}".format(**r["machine"]) for r in records)
    return "; and ".join(found)


def _failures(records: Iterable[Record]) -> list[str]:
    return [f"Could not run ({r['workload']}, {r['measure']}): {failure}" for r in records for failure in r["failures"]]


def _latency_table(records: Sequence[Record], name: str) -> str:
    found = latencies(records, name)
    best, heads = pairs(found), [column for column in COLUMNS if any(column in row for row in found.values())]
    rows = [[label, *(_number(row.get(head)) for head in heads)] for label, row in found.items() if row]
    rows.append(["**best peer ÷ Ingot**", *(_verdict(*best[h]) if h in best else "not measured" for h in heads)])
    return "\n\n".join([_table([f"{name}, µs", *heads], rows), *_failures(_rows(records, name))])


def _settings(record: Record | None) -> str:
    figures = record["figures"] if record else {}
    tried = {label: next(row[c] for c in COLUMNS if c in row) for label, row in figures.items() if ":" in label}
    best = min(tried, key=tried.__getitem__, default=None)
    return f"{best.partition('freezing, ')[2] or 'only freezing'} (of {len(tried)})" if best else ""


def _default_export(records: Sequence[Record], name: str) -> tuple[float, float] | None:
    """Its seconds, and the share of them that validation took."""
    for record in _rows(records, name):
        if took := record["compiled"].get("Ingot"):
            return took["wall s"], took["stages"]["validating"] / took["stages"]["all"]
    return None


def _cost_table(records: Sequence[Record], measure: str) -> list[str]:
    found, rows = [record for name in NAMES if (record := results.find(records, name, measure))], []
    heads = dict.fromkeys(head for record in found for row in record["figures"].values() for head in row)
    for record in found:
        ours, theirs = (next(iter(record["figures"][who].values()), None) for who in ("Ingot", "AOTInductor"))
        ratio = _verdict(theirs, ours) if ours and theirs else "not measured"
        rows.append([record["workload"], _number(ours), _number(theirs), ratio])
    if not heads:
        return _failures(found)
    notes = dict.fromkeys(record["note"] for record in found if "note" in record)
    table = _table([*heads, "Ingot", "AOTInductor", "AOTInductor ÷ Ingot"], rows)
    return [table, " ".join([f"On {_machines(found)}.", *notes]), *_failures(found)]


def manual(records: Sequence[Record]) -> str:
    names = [name for name in NAMES if _rows(records, name)]
    parts = ["### Latency", f"On {_machines(r for name in names for r in _rows(records, name))}:"]
    parts += [_latency_table(records, name) for name in names]
    if absent := [name for name in NAMES if name not in names]:
        parts.append(f"Not measured: {', '.join(absent)}.")
    chosen = [[name, *(_settings(results.find(records, name, row)) for row in ROWS)] for name in names]
    parts += ["### Inductor's fastest settings", _table(["of the sets that were raced", *ROWS], chosen, "---")]
    exports = [[name, _number(t[0]), f"{t[1]:.0%}"] for name in names if (t := _default_export(records, name))]
    parts += ["### Export, start-up and memory", _table(["the default export", "seconds", "validation"], exports)]
    return "\n\n".join(parts + [part for measure in _COSTS for part in _cost_table(records, measure)])


def readme(records: Sequence[Record]) -> str:
    rows = []
    for name in NAMES:
        best, export = pairs(latencies(records, name)), _default_export(records, name)
        cells = {c: f"{_verdict(*pair)} ({_number(pair[0])} / {_number(pair[1])})" for c, pair in best.items()}
        short = {record["measure"] for record in _rows(records, name) if record["failures"]}
        cells = {c: cell + " †" * (c.split()[0] in short) for c, cell in cells.items()}
        absent = {c: "" if name == "llama" and c != "small" else "not measured" for c in COLUMNS}
        rows.append([_MODELS[name], *(absent | cells).values(), f"{export[0]:.0f} s" if export else ""])
    heads = ["best peer ÷ Ingot (µs)", "small request", "mixed sizes, median", "mixed sizes, p99", "large request"]
    parts = [
        "One call from Python, with Ingot's default settings, against the fastest peer in each row.\n"
        "The peers include tuned Inductor and AOTInductor in CUDA graphs, with mixed requests padded to a few sizes.\n"
        "Above 1, Ingot is faster.\n"
        f"On {_machines(r for name in NAMES for r in _rows(records, name))}:",
        _table([*heads, "export"], rows),
        *["† Some peer, or some of its settings, did not run, so the true ratio may be lower."] * ("†" in str(rows)),
        f"![The best peer's time over Ingot's, for each row]({CHART})",
        f"[{MANUAL}]({MANUAL}) has every peer, the method, start-up time and memory.",
    ]
    return "\n\n".join(parts)


def draw(records: Sequence[Record], path: Path) -> None:
    """Bars start at 1, so that a lost row points the other way."""
    import matplotlib  # only the chart needs it
    from matplotlib.figure import Figure

    bars = {
        f"{name}, {column}": theirs / ours
        for name in NAMES
        for column, (theirs, ours) in pairs(latencies(records, name)).items()
    }
    figure = Figure(figsize=(7, 1.1 + 0.24 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7f62" if ratio >= 1 else "#c0392b" for ratio in bars.values()]
    drawn = axes.barh(list(bars), [ratio - 1 for ratio in bars.values()], left=1, color=colours)
    axes.bar_label(drawn, list(map(_rounded, bars.values())), padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlim=(min(1, *bars.values()) / 1.3, max(1, *bars.values()) * 1.3), xticks=[1])
    axes.set(xticklabels=["1"], xlabel="log scale", title="The best peer's time ÷ Ingot's")
    axes.minorticks_off()
    axes.margins(y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right", "left"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ingot"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def publish(records: Sequence[Record], root: Path = ROOT) -> None:
    for name, section in {MANUAL: manual(records), README: readme(records)}.items():
        before, _, after = re.split(r"<!-- /?speed -->", (root / name).read_text())
        (root / name).write_text(f"{before}<!-- speed -->\n{section}\n<!-- /speed -->{after}")
    draw(records, root / CHART)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="from --json, to add to results.json first")
    for file in parser.parse_args().files:
        results.add(results.PUBLISHED, results.read(file.resolve(strict=True)))
    publish(results.read(results.PUBLISHED))
