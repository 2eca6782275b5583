"""The tuner's choice among the tilings of generated matmuls and convolutions, and the vendors' libraries."""

import dataclasses
import uuid

import pytest
import torch
from exporting import agree, as_if_tuned, compiled, dim, kernels, plan_of, target, variants
from launched import launched
from torch.nn import functional

import ingot
from ingot._compiler.generate import calls, matmul
from ingot._compiler.plan.tilings import Choice, Tiling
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


def test_members_that_read_different_parts_of_one_tensor_stay_inside_their_trial(tmp_path, device, monkeypatch):
    monkeypatch.setattr(tuner, "_candidates", lambda *args, **options: [Tiling(16, 32, 32), Tiling(16, 16, 32)])
    narrow, wide = (torch.randn(columns, 32, device=device).half() / 6 for columns in (16, 400))

    def model(x, shared):
        return functional.linear(x, narrow) * shared[:, :16], functional.linear(x, wide).relu() + shared[:, 300:]

    x, shared = (torch.randn(13, width, device=device).half() for width in (32, 700))
    shapes = [{0: dim(low=2, high=16)}] * 2
    package = compiled(model, (x[:5], shared[:5]), tmp_path, device, shapes, tune="full", libraries=[])
    assert len(launched(tmp_path, device)) == 1
    agree(package(x, shared), model(x, shared), 0.02)


def alternatives(path):
    variant = plan_of(path, "sm_90")["entries"][0]["variants"][-1]
    return variant, variant["steps"][0]["alternatives"]


@pytest.mark.parametrize(("ours", "varies", "chosen"), [(13, False, True), (13, True, False), (40, True, True)])
def test_where_sizes_vary_cublaslt_must_repay_its_queries(tmp_path, libraries_win, monkeypatch, ours, varies, chosen):
    monkeypatch.setattr(templates.TemplateTrial, "measure", lambda self, _: [ours, 10.0])
    given, shapes = (torch.randn(9, 32).half(), torch.randn(24, 32).half()), ({0: dim(high=16)}, None)
    ingot.export(
        functional.linear, given, path := tmp_path / "m.ingot", shapes if varies else None, ["sm_90"], validate=False
    )
    assert any("library" in each for each in alternatives(path)[1]) == chosen


@pytest.mark.parametrize(("later", "end"), [(9.0, 192), (6.2, 128)])
def test_a_faster_tiling_goes_on_while_no_sm_gets_another_tile(tmp_path, libraries_win, monkeypatch, later, end):
    """44 tiles across, on 132 SMs."""
    monkeypatch.setattr(
        tuner, "_candidates", lambda step, shape, *args, **options: [Tiling(64, 128, 16 << (shape.m > 128))]
    )
    monkeypatch.setattr(
        templates.TemplateTrial, "measure", lambda self, _: [6.0 if self.tilings[0].k == 16 else later, None]
    )
    given, shapes = (torch.randn(99, 32).half(), torch.randn(44 * 128, 32).half()), ({0: dim(low=65, high=256)}, None)
    ingot.export(
        functional.linear, given, path := tmp_path / "m.ingot", shapes, ["sm_90"], validate=False, libraries=[]
    )
    variant, (first, _) = alternatives(path)
    op, _, limit = variant["exprs"][first["when"]]
    assert (op, variant["exprs"][limit]) == ("le", ["int", end])


@pytest.mark.parametrize("form", ["plain", "gated", "in place"])
def test_smaller_tiles_take_the_rows_of_a_last_turn(tmp_path, device, monkeypatch, form):
    persistent = Tiling(128, 256, 64, 8, 3, tma=True, programs=12, specialised=form == "gated" and device == "cuda")
    if persistent.specialised and not calls.has_specialised_templates(targets.find(target(device))):
        pytest.skip("this GPU has no specialised template")
    tiling = dataclasses.replace(persistent, k=32, stages=6) if persistent.specialised else persistent
    as_if_tuned(monkeypatch, lambda step, *args: Choice(step.fitted(tiling), took=1))
    up, gate = (torch.randn(200 if form == "gated" else 264, 72, device=device).bfloat16() / 8 for _ in range(2))

    def model(x, other):
        y = functional.linear(x.tanh(), up)
        if form == "gated":
            return y * functional.linear(x.tanh(), gate).relu()
        return other.add_(y) if form == "in place" else y.relu()

    x, other = (torch.randn(2000, width, device=device).bfloat16() for width in (72, 264))
    package = compiled(model, (x[:9], other[:9].clone()), tmp_path, device, [{0: dim(high=2000)}] * 2, validate=False)
    if form != "gated" or device == "cuda":
        assert [step["name"] for step in variants(tmp_path, device)[0]["steps"]][-2:] == ["matmul", "epilogue"]
    # A turn is 768 rows. The smallest tiles take up to 128 more, and the next up to 512.
    for rows in (1, 768, 769, 896, 897, 1280, 1281, 1537, 2000):
        agree(package(x[:rows], other[:rows].clone()), model(x[:rows], other[:rows].clone()), 0.04)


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
