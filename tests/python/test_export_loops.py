"""Loops over a size: Python's own, recurrent layers and scans."""

import json

import pytest
import torch
from exporting import agree, compiled, dim, variants
from torch import nn
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.scan import scan

import ingot
from ingot._compiler.capture.trace import Trace

MIX = torch.linspace(-0.5, 0.5, 16).view(4, 4)


def loops(folder, device):
    return max(json.dumps(variant["steps"]).count('"loop"') for variant in variants(folder, device))


def stacked(x):
    state, outputs = x.new_zeros(2, 4), []
    for t in range(x.shape[1]):
        row = x[:, t]
        state = torch.tanh(state @ MIX.to(x.device) + row)
        outputs.append(state * t)
    return torch.stack(outputs, dim=-1), state


def written_backwards(x):
    out, (a, b) = torch.zeros_like(x), (x[:, 0] + 1, x[:, 0] * 2)
    for t in range(x.shape[1] - 1, -1, -1):
        a, b = b * 0.5, a + x[:, t]
        out[:, t] = a - b
    return out


def in_chunks(x):
    state, total, pieces = None, x.new_zeros(2, 4), [x[:, :1]]
    for start in range(0, x.shape[1] // 3 * 3, 3):
        piece = x[:, start : start + 3]
        state = (piece.sum(1), 1) if start == 0 else (state[0] * 0.5 + piece.amax(1), 1)
        total += state[0]
        pieces.append(piece * state[0][:, None])
    return torch.cat(pieces, 1), total


@pytest.mark.parametrize("model", [stacked, written_backwards, in_chunks])
def test_a_python_loop_becomes_a_loop_in_the_plan(model, tmp_path, device):
    package = compiled(model, (torch.randn(2, 7, 4, device=device),), tmp_path, device, ({1: dim(high=500)},))
    assert loops(tmp_path, device) == 1
    assert '"op": "read"' not in json.dumps(variants(tmp_path, device))
    for length in (1, 2, 3, 8, 61):
        x = torch.randn(2, length, 4, device=device)
        agree(package(x), model(x))


def counts(x):
    total, count = x[0] * 0, 0
    for t in range(len(x)):
        count = count + 2
        total = total + x[t] * count
    return total


def alternates(x):
    total = x[0] * 0
    for t in range(len(x)):
        total = total + x[t] if t % 2 else total * 2
    return total


def treats_the_last_apart(x):
    total = x[0] * 0
    for t in range(len(x)):
        total = total * 2 if t == len(x) - 1 else total + x[t]
    return total


def breaks(x):
    total = x[0] * 0
    for t in range(len(x)):
        total = total + x[t]
        if t > 0:
            break
    return total


def measures_its_list(x):
    rows = []
    for t in range(len(x)):
        rows.append(x[t] * 2)
    return torch.stack(rows) / len(rows)


def slices_its_list(x):
    rows = []
    for t in range(len(x)):
        rows.append(x[t] * 2)
    return torch.stack(rows[-2:])


def slices_its_list_in_brackets(x):
    rows = []
    for t in range(len(x)):
        rows.append(x[t] * 2)
    return torch.stack((rows)[-2:])


def hands_its_list_on(x):
    rows = []
    for t in range(len(x)):
        rows.append(x[t] * 2)
    return (lambda join, items: join(items) / len(items))(torch.stack, rows)


def shares_its_list(x):
    rows = other = []
    for t in range(len(x)):
        rows.append(x[t] * 2)
    return torch.stack(rows) + len(other)


def stacks_as_it_goes(x):
    rows, total = [], x[0] * 0
    for t in range(len(x)):
        rows.append(x[t] * 2)
        total = total + torch.stack(rows).sum(0)
    return total


def keeps_a_table(x):
    table = {"sum": x[0] * 0}
    for t in range(len(x)):
        table["sum"] = table["sum"] + x[t]
    return table["sum"]


def advances(x):
    total, factors = x[0] * 0, iter([1.0, 2.0, 3.0] * 99)
    for t in range(len(x)):
        total = total + x[t] * next(factors)
    return total


def writes_what_it_collected(x):
    rows, state = [], x[0] * 1
    for t in range(len(x)):
        state.mul_(2)
        state = state + x[t]
        rows.append(state)
    return torch.stack(rows)


def collects_one_tensor(x):
    rows, state = [], x[0] * 1
    for t in range(len(x)):
        state += x[t]
        rows.append(state)
    return torch.stack(rows)


def writes_under_a_view(x):
    copy = x * 1
    for t in range(len(x)):
        last = copy[t]
    copy += 1
    return last


def grows(x):
    rows = x[:1]
    for t in range(len(x)):
        rows = torch.cat([rows, x[t][None]])
    return rows


def uses_the_last_number(x):
    for t in range(len(x)):
        total = x[t] * 2
    return total + t


def comprehends(x):
    return torch.stack([x[t] * k for k in (1, 2) for t in range(len(x))])


@pytest.mark.parametrize(
    "model",
    [
        *(counts, alternates, treats_the_last_apart, breaks, keeps_a_table, advances, grows, uses_the_last_number),
        *(measures_its_list, slices_its_list, shares_its_list, stacks_as_it_goes, comprehends),
        *(slices_its_list_in_brackets, hands_its_list_on),
        *(writes_what_it_collected, collects_one_tensor, writes_under_a_view),
    ],
)
def test_a_loop_whose_turns_differ_is_unrolled(model, tmp_path):
    package = compiled(model, (torch.randn(11, 4),), tmp_path, "cpu", ({0: dim(low=11, high=12)},), validate=False)
    assert loops(tmp_path, "cpu") == 0
    agree(package(x := torch.randn(12, 4)), model(x))


TICKS = [0]


def tick():
    TICKS[0] += 1
    return TICKS[0]


def rewind():
    TICKS[0] = 0


def test_a_change_by_code_that_only_later_turns_run_is_seen(tmp_path):
    def model(x):
        total = x[0] * 0
        for t in range(len(x)):
            total = total + (x[t] * tick() if t > 0 else x[t])
        rewind()
        return total

    package = compiled(model, (torch.randn(11, 4),), tmp_path, "cpu", ({0: dim(low=11, high=12)},), validate=False)
    agree(package(x := torch.randn(12, 4)), model(x))


def test_a_loop_that_cannot_be_covered_is_refused_at_once_with_the_reason(tmp_path, monkeypatch):
    traces, run = [], Trace.run
    monkeypatch.setattr(Trace, "run", lambda trace, *args: (traces.append(trace), run(trace, *args)))
    with pytest.raises(ingot.ExportError, match=r"needs n as a plain number.*loops.py:\d+ is unrolled, since 'count'"):
        compiled(counts, (torch.randn(5, 4),), tmp_path, "cpu", ({0: dim()},))
    assert len(traces) == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 6, num_layers=2, bidirectional=True, proj_size=3, batch_first=True),
        lambda: nn.GRU(4, 6, batch_first=True),
        lambda: nn.RNN(4, 6, bias=False, nonlinearity="relu", batch_first=True),
    ],
    ids=["lstm", "gru", "rnn"],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@torch.no_grad()
def test_a_recurrent_layer_runs_at_any_length(make, tmp_path, device):
    model, shapes = make().to(device).eval(), ({0: dim("batch", 2, 8), 1: dim(low=2)},)
    package = compiled(model, (torch.randn(2, 7, 4, device=device),), tmp_path, device, shapes, validate=False)
    for size in ((3, 2), (5, 70)):
        agree(package(x := torch.randn(*size, 4, device=device)), model(x), 1e-4 if device == "cpu" else 2e-3)


def scans(x):
    def cell(state, row):
        state = torch.tanh(state @ MIX.to(x.device) + row)
        return state, {"twice": state * 2, "sum": row.sum()}

    return scan(cell, x[0] * 0, x, reverse=True)


def scans_by_halves(x):
    def combine(early, late):
        return early[0] * late[0], late[0] * early[1] + late[1]

    return associative_scan(combine, (x.sigmoid(), x), 0, combine_mode="generic")


def scanned_by_hand(x):
    states = [x[0] * 0]
    for row in x.flip(0):
        states.insert(0, torch.tanh(states[0] @ MIX.to(x.device) + row))
    return states[0], {"twice": torch.stack(states[:-1]) * 2, "sum": x.sum((1, 2))}


@pytest.mark.parametrize(("model", "expected"), [(scans, scanned_by_hand), (scans_by_halves, scans_by_halves)])
def test_a_scan_runs_at_any_length(model, expected, tmp_path, device):
    package = compiled(model, (torch.randn(5, 3, 4, device=device),), tmp_path, device, ({0: dim(high=500)},))
    for length in (1, 2, 16, 17):
        x = torch.randn(length, 3, 4, device=device)
        agree(package(x), expected(x))


def test_loops_compile_for_a_gpu(tmp_path):
    def model(x):
        return stacked(x), scans_by_halves(x[0])

    report = ingot.export(model, (torch.randn(2, 7, 4),), tmp_path / "m", ({1: dim(low=2)},), ["sm_90"], tune=False)
    assert report.sizes["n"] == (2, 4096) and not report.checks


def test_a_step_that_is_a_size_fixes_only_the_number_of_turns(tmp_path):
    def model(x):
        half = (len(x) + 1) // 2
        return [x[start : start + half].sum(0) for start in range(0, len(x), half)][::-1]

    package = compiled(model, (torch.randn(7, 4),), tmp_path, "cpu", ({0: dim(low=2, high=500)},))
    for length in (2, 3, 100, 333):
        agree(package(x := torch.randn(length, 4)), model(x))
