"""Full tuning. Candidates really run and are compared, but the tests say which of them is the fastest."""

import json
import types
import uuid

import pytest
import torch
import triton
import triton.language as tl
from exporting import agree, compiled, dim, kernels, plan_of, target, variants
from torch.nn import functional
from user_kernels import scale_kernel

import ingot
from ingot._compiler.sizes.exprs import value_at
from ingot._compiler.triton import targets
from ingot._compiler.triton.targets import CPU
from ingot._compiler.tune import buckets, launches, matmuls, records, templates, timing, trial, whole
from ingot._compiler.tune.records import TuningFile

pytestmark = pytest.mark.usefixtures("opaque_kernels")


def autotuned(kernel, *blocks, key="n"):
    return triton.autotune([triton.Config({"BLOCK": block}) for block in blocks], [key])(kernel)


def over(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


class Clock:
    """Replaces each time by `rule(label, size)`, and notes what was measured."""

    def __init__(self, monkeypatch):
        self.rule, self.seen, self.values = lambda label, size: 1.0, [], []
        measure = trial.Trial.measure

        def ruled(one, values, *, steered):
            size = value_at(buckets.size_of(one.step, one.env), one.point)
            times = measure(one, values, steered=steered)
            assert all(time > 0 for time in times.values())
            self.seen.append((one.step.name, size, list(times)))
            self.values.append([value.clone() for value in values])
            return {label: self.rule(label, size) for label in times}

        monkeypatch.setattr(trial.Trial, "measure", ruled)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(records, "_CACHED", f"{uuid.uuid4()}.json")
    return Clock(monkeypatch)


def configs_of(folder, device, name):
    """For each alternative of the step with this name, its kernel's config."""
    (step,) = [step for step in variants(folder, device)[0]["steps"] if name in step["name"]]
    return [kernels(folder, device)[alternative["kernel"]]["config"] for alternative in step["alternatives"]]


def blocks_of(folder, device, name):
    found = [int(config.split("BLOCK=")[1].split(",")[0]) for config in configs_of(folder, device, name)]
    return [block for block, before in zip(found, [None, *found]) if block != before]


def test_a_users_configs_are_chosen_for_each_power_of_two(tmp_path, device, clock):
    tuned = autotuned(scale_kernel, 32, 16, 128)

    def rule(label, size):
        fastest = "BLOCK=16" if size <= 32 else "BLOCK=128" if size > 128 else trial.OWN
        return 0.5 if label.partition(",")[0] == fastest else 1.0

    clock.rule = rule

    def model(x):
        out = torch.empty_like(x)
        tuned[over(len(x))](x, out, 3.0, len(x))
        return out

    example = (torch.randn(60, device=device),)
    package = compiled(model, example, tmp_path, device, ({0: dim(high=500)},), tune="full")
    assert [size for _, size, _ in clock.seen] == [16, 32, 60, 128, 256, 500]
    assert all(len(labels) == 3 for _, _, labels in clock.seen)
    assert blocks_of(tmp_path, device, "scale") == [16, 32, 128]
    for n in (1, 17, 43, 44, 60, 181, 182, 500):
        x = torch.randn(n, device=device)
        agree(package(x), x * 3)
    compiled(model, example, tmp_path, device, ({0: dim(high=500)},), tune="full")
    assert len(clock.seen) == 6, "the second export finds the times on disk"


@triton.jit
def pick_kernel(table, ids, counts, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(ids + at, at < n)
    tl.store(out + at, tl.load(table + index, at < n), at < n)
    # Repeated without a fresh start, this would walk off the table.
    tl.store(ids + at, index + 40, at < n)
    tl.atomic_add(counts + index, 1, at < n)


def test_a_kernel_that_values_steer_is_measured_on_the_examples_real_values(tmp_path, device, clock):
    tuned = autotuned(pick_kernel, 16, 64)
    clock.rule = lambda label, size: 0.5 if "BLOCK=64" in label and size > 50 else 1.0

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.randn(50))
            self.register_buffer("counts", torch.zeros(50, dtype=torch.int32))

        def forward(self, x):
            ids, out = (x * 49).long(), torch.empty_like(x)
            tuned[over(len(x))](self.table, ids, self.counts, out, len(x))
            return out, ids

    model = Model().to(device)
    examples = [(torch.rand(n, device=device),) for n in (20, 200)]
    package = compiled(model, examples, tmp_path, device, ({0: dim(high=256)},), tune="full")
    picks = [(seen, values) for seen, values in zip(clock.seen, clock.values) if "pick" in seen[0]]
    assert [(size, len(labels)) for (_, size, labels), _ in picks] == [(20, 2), (200, 2)]
    for (_, values), (x,) in zip(picks, examples):
        assert any(torch.equal(value, (x * 49).long().view(torch.uint8)) for value in values)
    assert blocks_of(tmp_path, device, "pick") == [16, 64]
    assert not model.counts.any()
    x = torch.rand(99, device=device)
    ids = (x * 49).long()
    agree(package(x), (model.table[ids], ids + 40))
    agree(package.state_dict()["counts"].long(), torch.bincount(ids, minlength=50).cpu())


@triton.jit
def partial_sums_kernel(x, sums, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(x + at, at < n, 0.0)))


def test_exports_that_share_a_tuning_file_keep_each_others_results(tmp_path):
    (path := tmp_path / "tuning.json").touch()
    files = [TuningFile(path), TuningFile(path)]
    for number, file in enumerate(files):
        file.records(CPU, "cpu").put(("facts", number), [number])
    for file in files:
        file.save()
    kept = TuningFile(path).records(CPU, None)
    assert [kept.get(("facts", number)) for number in range(2)] == [[0], [1]]


def test_a_config_that_gives_another_result_is_not_taken(tmp_path, device, clock):
    tuned = autotuned(partial_sums_kernel, 16, 32)
    clock.rule = lambda label, size: 0.5 if label else 1.0

    def model(x):
        sums = x.new_zeros(4)
        tuned[over(64)](x, sums, 64)
        return sums

    x = torch.randn(64, device=device)
    agree(compiled(model, (x,), tmp_path, device, tune="full", validate=False)(x), x.view(4, 16).sum(1))
    assert [labels for name, _, labels in clock.seen if "partial" in name] == [[trial.OWN]]
    with pytest.raises(ingot.ExportError, match="configs of kernel partial_sums_kernel disagree"):
        compiled(model, (x,), tmp_path, device, tune="full")


@pytest.mark.parametrize("tune", [True, "full"])
@pytest.mark.parametrize("way", ["best_config", "grid"])
def test_host_code_that_learns_the_config_sees_the_one_that_runs(tmp_path, device, clock, way, tune):
    def prune(configs, arguments, **_):
        return configs[:1] if arguments["n"] <= 40 else configs[1:]

    configs = [triton.Config({"BLOCK": block}) for block in (16, 64, 128)]
    tuned = triton.autotune(configs, ["n"], prune_configs_by={"early_config_prune": prune})(partial_sums_kernel)
    clock.rule = lambda label, size: 0.5 if label else 1.0

    def model(x):
        sums, block = x.new_full((8,), 100.0), None

        def noting(meta):
            nonlocal block
            block = meta["BLOCK"]
            return (triton.cdiv(len(x), block),)

        tuned[noting if way == "grid" else over(len(x))](x, sums, len(x))
        block = block or tuned.best_config.kwargs["BLOCK"]
        return (sums * (torch.arange(8, device=x.device) * block < len(x))).sum()

    package = compiled(
        model, (torch.randn(50, device=device),), tmp_path, device, ({0: dim(low=2, high=128)},), tune=tune
    )
    for n in (2, 33, 40, 41, 100, 128):
        x = torch.randn(n, device=device)
        agree(package(x), x.sum())
    assert isinstance(tuned.best_config, triton.Config)


def test_generated_candidates_and_merged_launches(tmp_path, device, clock):
    tuned = autotuned(scale_kernel, 32, 64)
    clock.rule = lambda label, size: 1.0 if not label else 0.5

    def model(x, y):
        a, b = torch.empty_like(x), torch.empty_like(y)
        tuned[over(x.numel())](x, a, 2.0, x.numel())
        tuned[over(y.numel())](y, b, 3.0, y.numel())
        return (a.sin() * b).sum(1)

    shapes = ({0: (rows := dim(low=2, high=32))}, {0: rows})
    example = tuple(torch.randn(2, 16, 300, device=device).clone().unbind())
    package = compiled(model, tuple(x.clone() for x in example), tmp_path, device, shapes, tune="full")
    assert blocks_of(tmp_path, device, "scale_kernel x2") == [64]
    assert any("sum" in name and len(labels) > 1 for name, _, labels in clock.seen)
    for rows in (2, 21, 32):
        x, y = torch.randn(rows, 300, device=device), torch.randn(rows, 300, device=device)
        agree(package(x, y), ((2 * x).sin() * 3 * y).sum(1), 1e-3)


def test_every_tiling_of_attention_gives_the_same_result(tmp_path, device, clock):
    def model(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    clock.rule = lambda label, size: 0.5 if "ROWS=16" in label else 1.0
    example = tuple(torch.randn(2, 2, 70, 16, device=device).half() for _ in range(3))
    package = compiled(model, example, tmp_path, device, tune="full")
    assert max(len(labels) for step, _, labels in clock.seen if step == "attention") >= 4
    assert "ROWS=16" in configs_of(tmp_path, device, "attention")[0]
    agree(package(*example).float(), model(*(x.float() for x in example)), 0.02)


class Layer(torch.nn.Linear):
    tuned = autotuned(scale_kernel, 32, 64)

    def forward(self, x):
        y = super().forward(x)
        out = torch.empty_like(y)
        self.tuned[over(y.numel())](y, out, 2.0, y.numel())
        return out


def test_a_tuning_file_gives_the_same_plan_where_nothing_can_be_measured(tmp_path, device, clock, monkeypatch):
    clock.rule = lambda label, size: 0.5 if label and size > 16 else 1.0
    model, file = Layer(16, 48).to(device), tmp_path / "tuning.json"
    arguments = ((torch.randn(8, 16, device=device),), tmp_path, device, ({0: dim(high=32)},))
    package = compiled(model, *arguments, tune=True, tuning_file=file)
    x = torch.randn(30, 16, device=device)
    agree(package(x), 2 * functional.linear(x, model.weight, model.bias))
    measured, written = plan_of(tmp_path / "model.ingot", target(device)), file.read_bytes()
    assert blocks_of(tmp_path, device, "scale") == [32, 64]

    monkeypatch.setattr(targets, "device_for", lambda target: None)
    monkeypatch.setattr(timing, "load_steps", None)
    path = tmp_path / "elsewhere.ingot"
    report = ingot.export(model, arguments[0], path, arguments[3], [target(device)], tuning_file=file)
    assert plan_of(path, target(device)) == measured
    assert not report.notes
    assert file.read_bytes() == written
    other = ingot.export(Layer(16, 32).to(device), arguments[0], path, arguments[3], [target(device)], tuning_file=file)
    assert any("not in the tuning file" in note for note in other.notes)


SETTINGS = types.ModuleType("settings")


@triton.jit
def gain_kernel(x, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, tl.load(x + i, i < n) * SETTINGS.GAIN, i < n)


@pytest.mark.parametrize("earlier", [False, True], ids=["a changed constant", "a file with Triton's keys"])
def test_a_tuning_file_serves_only_the_kernel_that_was_measured(tmp_path, clock, monkeypatch, earlier):
    clock.rule, tuned = lambda label, size: 0.5 if label else 1.0, autotuned(gain_kernel, 32, 64)

    def block(gain):
        SETTINGS.GAIN = tl.constexpr(gain)
        options = {"tune": True, "tuning_file": tmp_path / "tuning.json", "validate": False}
        compiled(lambda x: tuned[over(99)](x, 99) and None, (torch.ones(99),), tmp_path, "cpu", **options)
        return blocks_of(tmp_path, "cpu", "gain")

    with monkeypatch.context() as patch:
        if earlier:
            patch.setattr(launches._Subject, "facts", property(lambda s: s._facts(lambda request: request.tritons_key)))
        assert block(2.0) == [64]
    monkeypatch.setattr(targets, "device_for", lambda target: None)
    assert block(2.0) == [64]
    assert earlier or block(3.0) == [32]


def test_a_file_tuned_on_another_card_decides_the_library_and_early_launch(tmp_path, monkeypatch, clock):
    """The card is a stand-in whose times are made up. This shows what the file carries, and nothing of a GPU."""
    card = targets.Target("sm_90", 90, 114, 227 << 10, "NVIDIA H100 PCIe")
    arguments = (torch.nn.Linear(16, 16).half(), (torch.randn(300, 16).half(),))
    options = {"targets": ["sm_90"], "validate": False, "tuning_file": tmp_path / "tuning.json"}
    monkeypatch.setattr(whole, "worth_trying", lambda *args: True)
    monkeypatch.setattr(matmuls, "_CANDIDATES", 1)
    with monkeypatch.context() as there:
        there.setattr(targets, "find", lambda name: card)
        there.setattr(targets, "device_for", lambda target: "cuda:0")
        there.setattr(templates.TemplateTrial, "measure", lambda self, device: [50.0] * len(self.tilings) + [5.0])
        there.setattr(whole, "search", lambda *args: whole.Way({}, lanes=2))
        ingot.export(*arguments, tmp_path / "there.ingot", **options)
    monkeypatch.setattr(targets, "attached", dict)
    report = ingot.export(*arguments, tmp_path / "here.ingot", **options)
    plan = plan_of(tmp_path / "here.ingot", "sm_90")
    assert plan == plan_of(tmp_path / "there.ingot", "sm_90")
    assert "cublaslt" in json.dumps(plan) and all(kernel["pdl"] for kernel in plan["kernels"])
    assert plan["entries"][0]["variants"][0]["lanes"] == 2
    assert not any("tuning file" in note for note in report.notes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"{", "cannot read the tuning file"),
        (b"\xff\xfe\x00", "cannot read the tuning file"),
        (b"[1]", "is not a tuning file"),
        (b'{"format": "ingot-tuning", "version": 2}', "version 2: expected version 1"),
        (b'{"format": "ingot-tuning", "version": 1, "targets": {"sm_90": {"results": {}}}}', "damaged or was edited"),
    ],
)
def test_a_bad_tuning_file_is_named_and_left_alone(tmp_path, content, message):
    (file := tmp_path / "tuning.json").write_bytes(content)
    with pytest.raises(ingot.ExportError, match=message):
        ingot.export(torch.sin, (torch.ones(2),), tmp_path / "m.ingot", tuning_file=file)
    assert file.read_bytes() == content


def test_tune_takes_only_its_own_values(tmp_path):
    for options in ({"tune": "max"}, {"tune": False, "tuning_file": tmp_path / "t.json"}):
        with pytest.raises(ingot.ExportError, match="expected True, 'full'"):
            ingot.export(torch.sin, (torch.ones(2),), tmp_path / "m.ingot", **options)
