"""The benchmark's tables and chart follow its figures."""

import json
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "benchmarks"))

import report  # noqa: E402

CARD = {"card": "NVIDIA H100", "torch": "2.11.0", "triton": "3.6.0"}
DECODER = {
    "latency_us": {
        "Ingot": {"small": 100, "mixed p50": 100, "large": 500},
        "Ingot, graphs off": {"small": 1, "large": 1},
        "eager": {"small": 900, "mixed p50": 200, "mixed p99": 300, "large": 400},
        "AOTInductor": {"small": 150},
    },
    "failures": ["tuned_inductor (large): no memory"],
}
COSTS = {"Ingot": {"export, cold (s)": 4.0}, "AOTInductor": {"export, cold (s)": 3.0}}


def test_the_manual_shows_the_recorded_figures():
    assert report.section(json.loads((ROOT / report.FIGURES).read_text())) in (ROOT / report.MANUAL).read_text()


def test_lost_missed_and_absent_rows_are_shown(tmp_path):
    parts = [DECODER, {"latency_us": {}, "failures": [], "costs": COSTS}]
    files = [tmp_path / f"{index}.json" for index in range(2)]
    for file, part in zip(files, parts):
        file.write_text(json.dumps(CARD | {"decoder": part}))
    for folder in ("docs", "benchmarks"):
        (tmp_path / folder).mkdir()
    shutil.copy(ROOT / report.MANUAL, tmp_path / report.MANUAL)
    report.publish(report.merged(files), tmp_path)
    manual, chart = (tmp_path / report.MANUAL).read_text(), (tmp_path / report.CHART).read_text()
    assert "| **1.50** | **2.00**, missed | not measured | **0.80**, lost |" in manual
    assert "| **AOTInductor ÷ Ingot** | **0.75**, lost |" in manual
    assert "Not compared: ranker, encoder, dlrmv3" in manual and "Could not run: tuned_inductor" in manual
    assert all(text in chart for text in ("decoder, large", "0.80", "#c0392b"))


@pytest.mark.parametrize(
    ("ratio", "shown"), [(1.199, "**1.19**, missed"), (0.999, "**0.99**, lost"), (1.2, "**1.20**")]
)
def test_rounding_hides_no_miss(ratio, shown):
    latency = {"Ingot": {"small": 1.0}, "eager": {"small": ratio}}
    assert f"Ingot** | {shown} |" in report.tables("decoder", {"latency_us": latency, "failures": []})


def test_cards_are_kept_apart(tmp_path):
    alone = {"latency_us": {"Ingot, default settings": {"small": 50}, "eager": {"small": 200}}, "failures": []}
    files = [tmp_path / f"{index}.json" for index in range(2)]
    files[0].write_text(json.dumps([CARD | {"decoder": DECODER}]))
    files[1].write_text(json.dumps(CARD | {"card": "NVIDIA H200", "decoder": alone}))
    first, second = report.section(report.merged(files)).split("On an NVIDIA H200")
    assert "| **1.50** |" in first and "| **4.00** |" in second
