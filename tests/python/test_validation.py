"""Faults are planted where only the trace sees them, and export must find each."""

import contextlib
import sys

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from exporting import agree, compiled, dim, target
from torch import nn
from user_kernels import row_sum_kernel, scale_kernel

import ingot


def planted(x, fault):
    return x if type(x) is torch.Tensor else fault(x)


def export(model, examples, folder, device, shapes=None, **options):
    return ingot.export(model, examples, folder / "model.ingot", shapes, [target(device)], tune=False, **options)


def positions(x):
    return torch.arange(x.shape[0], device=x.device)[:, None]


ELSEWHERE = {
    "other values": lambda x: x.abs().clamp(max=1),
    "other values at n = 9": lambda x: x * (positions(x) < x.shape[0] // 2 * 2),
    "at n = 1,": lambda x: x * (positions(x).amax() > 0),
    "at n = 500": lambda x: x * (positions(x) < 499),
}


@pytest.mark.parametrize("where", ELSEWHERE)
def test_a_fault_that_the_example_does_not_show(tmp_path, device, where):
    x = torch.ones(8, 4, device=device)
    with pytest.raises(ingot.ExportError, match=f"output 0 differs from eager.*{where}"):
        export(lambda x: planted(x + 0, ELSEWHERE[where]), (x,), tmp_path, device, ({0: dim(high=500)},))
    assert not list(tmp_path.iterdir())


def test_a_mask_that_is_ignored_where_the_example_masks_nothing(tmp_path, device):
    x, mask = torch.randn(4, 9, device=device), torch.ones(4, 9, dtype=torch.long, device=device)
    with pytest.raises(ingot.ExportError, match="other values"):
        export(lambda x, mask: x * planted(mask + 0, torch.ones_like), (x, mask), tmp_path, device)


class Ring(nn.Module):
    def __init__(self, fault=lambda at: at):
        super().__init__()
        self.register_buffer("slots", torch.zeros(8, 4))
        self.register_buffer("at", torch.zeros(1, dtype=torch.long))
        self.fault = fault

    def forward(self, x):
        self.slots.index_copy_(0, planted(self.at % 8, self.fault), x)
        self.at += 1
        return x * 2


def test_a_fault_in_state_that_only_a_third_call_shows(tmp_path, device):
    x = torch.randn(1, 4, device=device)
    with pytest.raises(ingot.ExportError, match=r"state 'slots' differs.*after forward: .*; forward"):
        export(Ring(lambda at: at % 2).to(device), (x,), tmp_path, device)


def test_validation_leaves_the_model_the_example_and_the_generators_alone(tmp_path, device):
    model, x = Ring().to(device), torch.randn(1, 4, device=device)
    seen, given, generator, profile = [], x.clone(), torch.get_rng_state(), sys.getprofile()
    model.register_forward_hook(lambda module, args, result: seen.append(1))
    report = export(model, (x,), tmp_path, device)
    assert len(report.targets[target(device)].calls) > 3
    assert not seen and not model.slots.any() and model.at == 0
    assert torch.equal(x, given) and torch.equal(torch.get_rng_state(), generator) and sys.getprofile() is profile


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = None

    def prefill(self, x):
        self.memory = x.sum(0)
        return x + 1

    def decode(self, y):
        return planted(self.memory * y, self.fault)


def test_an_entry_that_needs_another_is_validated_after_it(tmp_path, device):
    model = Decoder()
    entries = {"decode": model.decode, "prefill": model.prefill}
    examples = {"decode": (torch.ones(4, device=device),), "prefill": (torch.rand(3, 4, device=device),)}
    model.fault = lambda y: y
    calls = export(entries, examples, tmp_path, device).targets[target(device)].calls
    assert {"decode: example 0", "decode: other values"} <= set(calls)
    model.fault = torch.abs
    with pytest.raises(ingot.ExportError, match=r"entry 'decode', other values.*after prefill"):
        export(entries, examples, tmp_path, device)


def test_values_that_would_be_invalid_are_not_held_against_the_package(tmp_path, device):
    table = torch.randn(5, 4, device=device)

    def model(ids, offsets, where, p):
        torch._assert_async((p > 0).all(), "p is positive")
        return F.embedding_bag(ids, table, offsets), table[where * 4] + p.log()

    given = torch.tensor([0, 4, 2, 2, 1, 3]), torch.tensor([0, 2, 5]), torch.tensor([1]), torch.ones(4)
    shapes = {0: dim("ids", 3, 64)}, None, None, None
    report = export(model, tuple(t.to(device) for t in given), tmp_path, device, shapes)
    assert "forward: other floats at ids = 64" in report.targets[target(device)].calls
    assert any("p is positive" in check for check in report.checks)


def test_an_end_that_is_beyond_the_budget_is_approached_and_reported(tmp_path, device):
    report = export(lambda x: x + x.T, (torch.randn(4, 4, device=device),), tmp_path, device, ([dim(high=2**20)] * 2,))
    found = report.targets[target(device)]
    assert found.left_out[0] == "forward: n = 1048576, over the budget"
    assert max(int(call.rpartition("= ")[2]) for call in found.calls[1:]) > 200
    assert "not validated: forward: n = 1048576" in str(report)


def test_a_small_odd_size_stands_in_for_one_beyond_the_budget(tmp_path):
    weight = torch.randn(2048, 2048)
    shapes = ({0: dim("b", high=4), 1: dim(high=200)},)
    report = export(lambda x: x @ weight, (torch.randn(1, 128, 2048),), tmp_path, "cpu", shapes)
    assert "forward: b = 3, n = 129, over the budget" in report.targets["cpu"].left_out
    assert "forward: other values at b = 3, n = 3" in report.targets["cpu"].calls


@pytest.mark.parametrize("named", [False, True])
def test_beside_a_gpu_a_dear_cpu_target_runs_only_if_it_is_named(tmp_path, gpu, monkeypatch, named):
    monkeypatch.setattr("ingot._compiler.validation.stage._DEAREST_ON_CPU", 0)
    wanted = [target(gpu), "cpu"] if named else None
    report = ingot.export(torch.sin, (torch.ones(4, device=gpu),), tmp_path / "m", targets=wanted, tune=False)
    assert report.targets[target(gpu)].executed
    assert (report.targets["cpu"].executed, "every call, over the budget" not in str(report)) == (named, named)


def test_an_output_that_was_not_compared_is_reported(tmp_path, device):
    x = torch.randn(16, device=device)
    report = export(lambda x: x + torch.rand_like(x), (x,), tmp_path, device)
    assert report.max_error is None
    assert "output 0 of entry 'forward' is random, so its numbers were not compared" in str(report)
    with pytest.raises(ingot.ExportError, match="output 1 differs"):
        export(lambda x: (torch.rand_like(x), planted(x + 0, torch.neg)), (x,), tmp_path, device)


def asserting(x):
    torch._assert_async((x >= 0).all())
    return x * 2


@pytest.mark.parametrize(
    "model", [asserting, lambda x: torch.distributions.Normal(0 * x, x, validate_args=True).log_prob(x)]
)
def test_a_check_that_the_report_lists_is_made(tmp_path, model):
    assert export(model, (torch.ones(4),), tmp_path, "cpu").checks
    package, x = ingot.load(tmp_path / "model.ingot", "cpu"), torch.rand(4) + 1
    torch.testing.assert_close(package(x), model(x))
    with pytest.raises(ingot.Error):
        package(-x)


def branching(x, scale, flag):
    if x.sum() > -1000:
        x = x * 2
    return x * scale if scale > 0 and flag else x


def test_the_report_lists_the_checks_on_values(tmp_path, device):
    report = export(branching, (x := torch.ones(4, device=device), 2.0, True), tmp_path, device)
    line = branching.__code__.co_firstlineno
    assert len(report.checks) == 3
    for text in (f"test_validation.py:{line + 1}", f"test_validation.py:{line + 3}: 0 < scale", "flag is True"):
        assert any(text in check and check in str(report) for check in report.checks), text
    package = ingot.load(tmp_path / "model.ingot", device)
    for refused in ((x * -1000, 2.0, True), (x, -2.0, True), (x, 2.0, False)):
        with pytest.raises(ingot.InputError):
            package(*refused)


def attends(x):
    q = x.view(2, 6, 2, 16).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(q, q, q, is_causal=True)
    y = mixed.transpose(1, 2).reshape(2, 6, 32).sin()
    return y * (2 if type(y) is torch.Tensor else 3)


def test_the_line_that_is_blamed_is_not_an_attention_before_it(tmp_path, device):
    line = attends.__code__.co_firstlineno + 4
    with pytest.raises(ingot.ExportError, match=f"first step that differs is aten.mul.* at test_validation.py:{line}"):
        export(attends, (torch.randn(2, 6, 32, device=device),), tmp_path, device)


@triton.jit
def one_block_sum_kernel(x, out, columns, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out, tl.sum(tl.load(x + at, at < columns, other=0.0)))


def summing(kernel, *blocks, **options):
    tuned = triton.autotune([triton.Config({"BLOCK": block}) for block in blocks], ["columns"], **options)(kernel)

    def model(x):
        tuned[(1,)](x, out := x.new_empty(1), x.shape[0])
        return out

    return model


@pytest.mark.parametrize("blocks", [(16, 256), (256, 16)])
def test_configs_that_disagree_inside_the_range_are_refused(tmp_path, device, blocks):
    model, x = summing(one_block_sum_kernel, *blocks), torch.ones(8, device=device)
    with pytest.raises(ingot.ExportError, match=r"configs of kernel one_block_sum_kernel disagree.*BLOCK=16"):
        export(model, (x,), tmp_path, device, ({0: dim(high=256)},))
    agree(compiled(model, (x,), tmp_path, device, ({0: dim(high=16)},))(x[:5]), x[:5].sum(0, keepdim=True))


def test_configs_are_compared_for_a_target_whose_device_is_absent(tmp_path):
    with pytest.raises(ingot.ExportError, match="disagree"):
        model = summing(one_block_sum_kernel, 16, 256)
        ingot.export(model, (torch.ones(8),), tmp_path / "m", ({0: dim(high=256)},), ["sm_86"])


def test_configs_that_are_pruned_or_only_round_otherwise_are_accepted(tmp_path, device):
    def prune(configs, arguments, **keywords):
        return [config for config in configs if config.kwargs["BLOCK"] >= arguments["columns"]]

    pruned = summing(one_block_sum_kernel, 16, 256, prune_configs_by={"early_config_prune": prune})
    x = torch.randn(200, device=device)
    for model in (pruned, summing(row_sum_kernel, 16, 256)):
        agree(compiled(model, (x[:8],), tmp_path, device, ({0: dim(high=256)},))(x), x.sum(0, keepdim=True))


def test_a_grid_that_fits_only_one_config_is_refused_at_a_fixed_size(tmp_path, device):
    tuned = triton.autotune([triton.Config({"BLOCK": block}) for block in (64, 16)], ["n"])(scale_kernel)

    def model(x):
        tuned[(2,)](x, out := torch.empty_like(x), 2.0, x.shape[0])
        return out

    with pytest.raises(ingot.ExportError, match="disagree"):
        export(model, (torch.randn(128, device=device),), tmp_path, device)


with pytest.warns(UserWarning) if not torch.cuda.is_available() else contextlib.nullcontext():
    MADE_EARLIER = torch.autocast("cuda", torch.bfloat16)

    @torch.autocast("cuda", torch.bfloat16)
    def narrow(x):
        return x @ x, wide(x)


@torch.autocast("cuda", enabled=False)
def wide(x):
    return x @ x


@torch.autocast("cpu", torch.bfloat16)
def narrow_on_the_cpu(x):
    return x @ x


def test_an_autocast_that_decorates_the_model_applies(tmp_path, device):
    x = torch.randn(8, 8, device=device)
    low, full, by_home = compiled(lambda x: (*narrow(x), narrow_on_the_cpu(x)), (x,), tmp_path, device)(x)
    agree(low, x.bfloat16() @ x.bfloat16(), 0.02)
    agree(full, x @ x)
    assert by_home.dtype == (torch.bfloat16 if device == "cpu" else torch.float32)


@pytest.mark.filterwarnings("ignore:CUDA is not available")
@pytest.mark.parametrize("on", [True, False])
def test_a_cuda_autocast_around_export_applies_with_or_without_a_gpu(tmp_path, on):
    x = torch.randn(8, 8)
    with torch.autocast("cuda", torch.bfloat16, enabled=on):
        package = compiled(lambda x: x @ x, (x,), tmp_path, "cpu")
    agree(package(x), x.bfloat16() @ x.bfloat16() if on else x @ x, 0.02)


@pytest.mark.skipif(torch.cuda.is_available(), reason="PyTorch disables an autocast only where there is no GPU")
def test_a_disabled_autocast_whose_source_is_not_at_hand_is_refused(tmp_path):
    def model(x):
        with MADE_EARLIER:
            return x @ x

    with pytest.raises(ingot.ExportError, match="PyTorch disables"):
        compiled(model, (torch.randn(8, 8),), tmp_path, "cpu")
    with MADE_EARLIER, pytest.raises(ingot.ExportError, match="PyTorch disables"):
        compiled(torch.sin, (torch.randn(8, 8),), tmp_path, "cpu")
