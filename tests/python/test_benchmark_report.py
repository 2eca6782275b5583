"""The benchmark's tables, chart and comparisons follow its figures."""

import shutil

import compare
import pytest
import report
import results

MACHINE = {"card": "NVIDIA H100", "torch": "2.11.0", "triton": "3.6.0"}
EXPORT = {"Ingot": {"wall s": 12.0, "stages": {"validating": 3.0, "all": 12.0}}}


def record(measure, figures, failures=(), machine=MACHINE):
    rest = {"compiled": EXPORT, "failures": list(failures), "machine": machine}
    return {"workload": "decoder", "measure": measure, "figures": figures} | rest


def small(ours, theirs=150, **rest):
    return record("small", {"Ingot": {"small": ours, "error": ours}, "eager": {"small": theirs}}, **rest)


def test_the_docs_show_the_recorded_figures():
    records = results.read(results.PUBLISHED)
    assert report.manual(records) in (report.ROOT / report.MANUAL).read_text()
    assert report.readme(records) in (report.ROOT / report.README).read_text()


def test_lost_failed_and_absent_rows_are_shown(tmp_path):
    stream = {
        "Ingot": {"mixed p50": 100, "mixed p99": 500},
        "Inductor in graphs: freezing": {"mixed p50": 130, "mixed p99": 400},
        "Inductor in graphs: freezing, max_autotune": {"mixed p50": 120, "mixed p99": 450},
        "eager": {"mixed p50": 900, "mixed p99": 950},
    }
    records = [
        small(100),
        record("mixed", stream),
        record("large", {"eager": {"large": 700}}, ["Ingot: no memory"]),
        record("cold export", {"Ingot": {"export (s)": 4.0}, "AOTInductor": {"export (s)": 3.0}}),
    ]
    (tmp_path / "docs").mkdir()
    for name in (report.MANUAL, report.README):
        shutil.copy(report.ROOT / name, tmp_path / name)
    report.publish(records, tmp_path)
    manual, readme, chart = ((tmp_path / name).read_text() for name in (report.MANUAL, report.README, report.CHART))
    assert "| **1.50** | **1.20** | **0.80**, lost | not measured |" in manual
    assert "| decoder |  | max_autotune (of 2) |  |" in manual and "| decoder | 12.0 | 25% |" in manual
    assert "| decoder | 4.0 | 3.0 | **0.75**, lost |" in manual
    assert "Not measured: ranker, encoder" in manual and "(decoder, large): Ingot: no memory" in manual
    assert "| **0.80**, lost (400 / 500) | not measured | 12 s |" in readme and "## Limits" in readme
    assert all(text in chart for text in ("decoder, mixed p99", "0.80", "#c0392b"))


def test_rounding_hides_no_loss():
    assert "Ingot** | **0.99**, lost |" in report.manual([small(1000, 999)])


def test_a_new_run_replaces_a_whole_row(tmp_path):
    path, large = tmp_path / "results.json", record("large", {})
    results.add(path, [small(100), large])
    results.add(path, [again := record("small", {"Ingot": {"small": 90}})])
    assert results.read(path) == [large, again]


@pytest.mark.parametrize(
    ("new", "holds"), [(small(50), True), (small(102), True), (small(104), False), (record("small", {}), False)]
)
def test_a_slower_or_failed_row_does_not_hold(new, holds):
    assert [found for _, found in compare.changes([small(100)], [new], 0.03)] == [holds]


def test_cards_are_not_compared():
    with pytest.raises(ValueError, match=r"H100.*H200"):
        list(compare.changes([small(100)], [small(100, machine={"card": "NVIDIA H200"})], 0.03))
