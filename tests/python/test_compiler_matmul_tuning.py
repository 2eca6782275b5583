"""The tuner's choice among the tilings of generated matmuls and convolutions, and the vendors' libraries."""

import dataclasses
import uuid

import pytest
import torch
from exporting import agree, compiled, dim, kernels, plan_of
from launched import launched
from torch.nn import functional

import ingot
from ingot._compiler.generate import matmul
from ingot._compiler.plan.tilings import Tiling
from ingot._compiler.sizes.exprs import value_at
from ingot._compiler.triton import targets
from ingot._compiler.triton.call import Constant
from ingot._compiler.tune import matmuls as tuner
from ingot._compiler.tune import records, templates, timing


@pytest.fixture(autouse=True)
def _nothing_on_record(monkeypatch):
    monkeypatch.setattr(records, "_CACHED", f"{uuid.uuid4()}.json")


@pytest.fixture
def libraries_win(monkeypatch):
    monkeypatch.setattr(targets, "device_for", lambda target: "cuda:0")
    monkeypatch.setattr(tuner, "_candidates", lambda *args, **options: [Tiling(32, 32, 16)])
    monkeypatch.setattr(templates.TemplateTrial, "measure", lambda self, _: [100.0, self.step.library and 1.0])


def test_the_tuner_takes_the_fastest_tiling_that_gives_the_right_result(tmp_path, device, monkeypatch):
    real, wrong = matmul.Matmul.call, Tiling(16, 32, 16, 4, 2)

    def call(step, tiling, *args, **options):
        made = real(step, tiling, *args, **options)
        args = (Constant(16) if name == "k" else leaf for name, leaf in zip(made.kernel.arg_names, made.args))
        return dataclasses.replace(made, args=tuple(args)) if tiling == wrong else made

    times = iter([1.0, 2.0, 3.0])
    monkeypatch.setattr(matmul.Matmul, "call", call)
    monkeypatch.setattr(tuner, "_candidates", lambda *args, **options: [wrong, Tiling(16, 16, 16), Tiling(32, 32, 16)])
    monkeypatch.setattr(timing, "time_calls", lambda *args: 100 * next(times))

    def model(a, b):
        return (a.flip(0) @ b).sigmoid()

    a, b = torch.randn(2, 32, 32, device=device)
    package = compiled(model, (a[:9], b), tmp_path, device, ({0: dim(low=2, high=16)}, None), tune="full", libraries=[])
    assert "ROWS=16, COLUMNS=16" in kernels(tmp_path, device)[0]["config"]
    agree(package(a[:3], b), model(a[:3], b))


def test_siblings_and_convolutions_are_measured_as_they_will_run(tmp_path, device, monkeypatch):
    measure, measured = templates.TemplateTrial.measure, []

    def watched(trial, device):
        times = measure(trial, device)
        measured.append((trial.step.name, trial.step.siblings, len(trial.chains(1)[0]), None not in times[:-1]))
        return times

    monkeypatch.setattr(tuner, "_candidates", lambda *args, **options: [Tiling(16, 16, 16), Tiling(32, 32, 16)])
    monkeypatch.setattr(tuner, "outgrows_cache", lambda program: True)
    monkeypatch.setattr(templates.TemplateTrial, "measure", watched)
    filters, weights = torch.randn(16, 16, 3, device=device).half() / 7, torch.randn(2, 8, 16, device=device).half() / 4
    first, second = (weight.clone() for weight in weights)

    def model(x):
        rows = functional.conv1d(x.mT, filters, padding=1).mT[0]
        return torch.cat([functional.linear(rows, weight) for weight in (first, second)], 1)

    x = torch.randn(1, 16, 16, device=device).half()
    package = compiled(model, (x[:, :5],), tmp_path, device, ({1: dim(low=2, high=16)},), tune="full", libraries=[])
    assert set(measured) == {("convolution", 1, 1, True), ("matmul", 2, 1, True)}
    assert len(launched(tmp_path, device)) == 2
    agree(package(x), model(x), 0.02)


def test_each_tiling_of_a_bundle_reads_the_same_left_operand_in_its_trial(tmp_path, device, monkeypatch):
    """One that differed from the default tiling's result would be dropped unseen."""
    measure, measured = templates.TemplateTrial.measure, []

    def watched(trial, device):
        times = measure(trial, device)
        measured.append((len(getattr(trial.step, "members", ())), None not in times[:-1]))
        return times

    tilings = [Tiling(64, 16, 32, tma=True), Tiling(16, 16, 32)]
    monkeypatch.setattr(tuner, "_candidates", lambda *args, **options: tilings)
    monkeypatch.setattr(templates.TemplateTrial, "measure", watched)
    narrow, wide = (torch.randn(columns, 32, device=device).half() / 6 for columns in (16, 48))

    def model(x):
        return functional.linear(y := x.tanh(), narrow), functional.linear(y, wide).relu()

    x = torch.randn(13, 32, device=device).half()
    package = compiled(model, (x[:5],), tmp_path, device, ({0: dim(low=2, high=16)},), tune="full", libraries=[])
    assert measured == [(2, True)]
    agree(package(x), model(x), 0.02)


@pytest.mark.parametrize("rows", [1, 5])
def test_the_call_of_cublaslt_describes_the_op(tmp_path, libraries_win, rows):
    """No GPU takes part: PyTorch does what the format says that the call means, on the buffers that it names."""

    def model(x, w, bias, other):
        return (functional.linear(x[:, 8:], w, bias[8:]) + other[:, :24]).maximum(x.new_zeros(()))

    inputs = [torch.randn(sizes).half() for sizes in ((rows, 40), (24, 32), (32,), (rows, 48))]
    ingot.export(model, tuple(inputs), path := tmp_path / "m.ingot", targets=["sm_90"], validate=False)
    (variant,) = plan_of(path, "sm_90")["entries"][0]["variants"]
    (step,) = variant["steps"]
    p = step["alternatives"][0]["params"]
    memory = {"input": [x.float() for x in inputs], "output": [torch.zeros(rows, 24)]}
    batch, m, n, k = (variant["exprs"][p[name]][1] for name in ("batch", "m", "n", "k"))

    def tensor(index, sizes, strides):
        operand = step["operands"][index]
        buffer = variant["buffers"][operand["buffer"]]
        return memory[buffer["kind"]][buffer["index"]].as_strided(
            sizes, strides, variant["exprs"][operand["offset"]][1] // 2
        )

    a, b, c, out = (
        tensor(p[name]["operand"], (batch, *sizes), [variant["exprs"][index][1] for index in p[name]["strides"]])
        for name, sizes in (("a", (m, k)), ("b", (k, n)), ("c", (m, n)), ("out", (m, n)))
    )
    assert p["activation"] == "relu"
    out.copy_((p["alpha"] * a @ b + p["beta"] * c + tensor(p["bias"], [n], [1])).relu())
    agree(memory["output"][0], model(*memory["input"]))


def rows_of(trial):
    return value_at(trial.step.code.extents[1], trial.point)


def test_a_matmul_gets_one_tiling_however_often_it_is_met(tmp_path, monkeypatch):
    """At 32 rows the first sibling keeps the familiar tiling. By the second's turn, both are familiar."""
    few, many = Tiling(16, 16, 16), Tiling(32, 32, 16)
    monkeypatch.setattr(tuner, "_candidates", lambda *args, **options: [few, many])
    times = {16: [1.0, 2.0, None], 32: [1.02, 1.0, None], 64: [2.0, 1.0, None]}
    monkeypatch.setattr(templates.TemplateTrial, "measure", lambda self, device: times[rows_of(self)])
    x, *weights = torch.randn(4, 32, 32)
    shapes = ({0: dim(low=2, high=64)}, None, None, None)
    package = compiled(lambda x, a, b, c: (x @ a, x @ b, x @ c), (x, *weights), tmp_path, "cpu", shapes, tune="full")
    assert all(kernel["name"].endswith("_x3") for kernel in kernels(tmp_path, "cpu"))
    agree(torch.stack(package(x[:9], *weights)), x[:9] @ torch.stack(weights), 1e-3)


def test_matmuls_are_measured_at_each_ranges_end_and_near_each_example(tmp_path, monkeypatch):
    measured = []
    monkeypatch.setattr(tuner, "_candidates", lambda *args, **options: [Tiling(64, 16, 16)])
    monkeypatch.setattr(templates.TemplateTrial, "measure", lambda self, _: measured.append(rows_of(self)) or [1, None])
    weight = torch.randn(16, 16)
    examples = [(torch.randn(rows, 16), torch.randn(9, 16)) for rows in (300, 1100)]
    shapes = ({0: dim("a", 2, 2040)}, {0: dim("b", 2, 9)})
    package = compiled(lambda a, b: torch.cat([a, b]) @ weight, examples, tmp_path, "cpu", shapes, tune="full")
    assert sorted(measured)[:-1] == [16, 32, 64, 128, 256, 384, 512, 1024, 1152, 2048]
    agree(package(*examples[1]), torch.cat(examples[1]) @ weight)
