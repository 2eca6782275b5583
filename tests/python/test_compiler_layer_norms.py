"""A layer norm between two matmuls of few rows has no kernel of its own, and loses no digits to a large mean."""

import copy

import pytest
import torch
from exporting import agree, as_if_tuned, compiled, dim, launch_early, target, variants
from launched import launched
from torch import nn
from torch.nn import functional

import ingot
from ingot._compiler.generate import calls, choices
from ingot._compiler.plan.tilings import Tiling
from ingot._compiler.triton import targets

WIDTH = 176
TILINGS = {
    "narrow": Tiling(16, 16, 32),
    "shares": Tiling(16, 32, 128, shares=4),
    "descriptors": Tiling(64, 32, 64, tma=True),
    "persistent": Tiling(128, 256, 64, 8, 3, tma=True, programs=2),
}


def hard_rows(count):
    """Means from none to thousands of deviations, and the rows at which sums of squares go wrong."""
    x = torch.randn(max(count, 32), WIDTH)
    x[12:32] += torch.logspace(-1, 3, 20)[:, None] * torch.tensor([[1], [-1]]).repeat(10, 1)
    x[1], x[2], x[3], x[4] = 0, 300, 255, 2.0**66
    x[3, 70], x[5, 0], x[6, :16], x[7, 9], x[8, 100] = 256, 900, 50, torch.nan, torch.inf
    x[9], x[10], x[11] = x[9] * 1e-9, x[10] * 1e17, (x[11] / 64 + 1) * 2.0**65
    return x[:count].bfloat16()


class Block(nn.Module):
    """Its first matmul changes nothing, so the reference norm sees the very same rows."""

    def __init__(self, then, **affine):
        super().__init__()
        self.then, self.norm = then, nn.LayerNorm(WIDTH, eps=1e-12, **affine)
        self.first, self.up, self.gate = nn.Linear(24, WIDTH), nn.Linear(WIDTH, 96), nn.Linear(WIDTH, 96, bias=False)
        self.down, self.small = nn.Linear(96, WIDTH), nn.RMSNorm(96, 1e-6)
        for parameter in self.norm.parameters():
            parameter.data += torch.randn(WIDTH) / 3
        nn.init.zeros_(self.first.weight), nn.init.zeros_(self.first.bias)

    def forward(self, x, other):
        return self.then(self, self.norm(self.first(other) + x))


def residual(block, y):
    return y + block.down(functional.gelu(block.up(y)))


def rotated(block, y):
    low, high = block.up(y).unflatten(-1, (-1, 2, 16)).unbind(-2)
    return torch.cat([low - high, low + high], -1), block.gate(y)


FORMS = {
    "gated": lambda block, y: functional.silu(block.gate(y)) * block.up(y),
    "rotated": rotated,
    "two widths": lambda block, y: y + block.down(block.small(block.up(y))),
    "residual in a reduction": lambda block, y: (y + block.down(block.up(y)).flip(-1)).cumsum(-1) / 8,
}


def check(package, model, x, device):
    given = x.to(device), torch.randn(*x.shape[:-1], 24, device=device).bfloat16()
    got, wanted = package(*given), copy.deepcopy(model).double()(*(each.double() for each in given))
    for ours, theirs in zip(*((each if isinstance(each, tuple) else [each]) for each in (got, wanted)), strict=True):
        agree(ours.double(), theirs, 0.04)


def exported(model, folder, device, rows=(9,), most=32):
    model.to(device, torch.bfloat16).requires_grad_(False)
    example = tuple(torch.randn(*rows, width, device=device).bfloat16() for width in (WIDTH, 24))
    shapes = None if rows == (1,) else [{0: dim(low=0, high=most)}] * 2
    return compiled(model, example, folder, device, shapes, validate=False)


def has_only_matmuls(folder, device):
    return all(name.startswith("matmul") for name in launched(folder, device))


@pytest.mark.parametrize("name", TILINGS)
def test_it_rides_in_the_matmuls_before_and_after(tmp_path, device, monkeypatch, name):
    if device == "cuda" and torch.cuda.get_device_capability() >= (9, 0):
        launch_early(monkeypatch, "tail")
    monkeypatch.setattr(choices, "default_tiling", lambda step, *args: step.fitted(TILINGS[name]))
    package = exported(model := Block(residual), tmp_path, device)
    assert has_only_matmuls(tmp_path, device)
    for rows in (32, 1, 0, 17):
        check(package, model, hard_rows(rows), device)


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("form", [residual, rotated])
def test_in_the_unrolled_matmul(tmp_path, gpu, monkeypatch, staged, form):
    if not calls.has_specialised_templates(targets.find("sm_{}{}".format(*torch.cuda.get_device_capability()))):
        pytest.skip("it needs sm_90 and Triton 3.6")
    launch_early(monkeypatch, "first")
    tiling = Tiling(16, 32, 256, 8, unrolled=True, staged=True) if staged else Tiling(32, 32, 128, unrolled=True)
    monkeypatch.setattr(choices, "default_tiling", lambda *args: tiling)
    package = exported(model := Block(form), tmp_path, gpu)
    for rows in (32, 1, 19):
        check(package, model, hard_rows(rows), gpu)


@pytest.mark.parametrize("name", FORMS)
def test_what_may_follow(tmp_path, device, name):
    affine = {"gated": {"bias": False}, "rotated": {"elementwise_affine": False}}.get(name, {})
    package = exported(model := Block(FORMS[name], **affine), tmp_path, device, (3, 2), 16)
    assert has_only_matmuls(tmp_path, device) or name == "residual in a reduction"
    check(package, model, hard_rows(32).unflatten(0, (16, 2)), device)


def test_one_row(tmp_path, device):
    package = exported(model := Block(residual), tmp_path, device, (1,))
    assert has_only_matmuls(tmp_path, device)
    for row in hard_rows(32):
        check(package, model, row[None], device)


def test_tiny_rows_are_right_without_an_epsilon(tmp_path, device):
    model = Block(residual)
    model.norm.eps = 0
    check(exported(model, tmp_path, device), model, (torch.randn(5, WIDTH) * 1e-19).bfloat16(), device)


def test_a_tuned_plan_defers_it_in_its_variant_for_few_rows(tmp_path, device, monkeypatch):
    as_if_tuned(monkeypatch)
    package = exported(model := Block(residual), tmp_path, device, most=300)
    assert [len(variant["steps"]) for variant in variants(tmp_path, device) if variant["steps"]] == [3, 4]
    for rows in (32, 33):
        check(package, model, hard_rows(rows), device)


@pytest.mark.parametrize(("batch", "steps"), [(1, [3, 4]), (2, [4])])
def test_the_examples_own_rows_decide_on_that_variant(tmp_path, device, monkeypatch, batch, steps):
    as_if_tuned(monkeypatch)
    model = Block(residual).to(device, torch.bfloat16).requires_grad_(False)
    example = tuple(torch.randn(batch, 32, width, device=device).bfloat16() for width in (WIDTH, 24))
    shapes = [{0: dim("batch", high=8), 1: dim("length", low=2, high=64)}] * 2
    check(compiled(model, example, tmp_path, device, shapes, validate=False), model, hard_rows(32)[None], device)
    assert [len(variant["steps"]) for variant in variants(tmp_path, device)] == steps


@pytest.mark.parametrize("most", [32, 300])
def test_a_weight_that_another_entry_writes_is_not_summed_at_load(tmp_path, device, monkeypatch, most):
    class Learner(Block):
        def learn(self, step):
            self.up.weight.add_(step)
            return step + 1

    as_if_tuned(monkeypatch)
    model = Learner(residual).to(device, torch.bfloat16).requires_grad_(False)
    example = tuple(torch.randn(9, width, device=device).bfloat16() for width in (WIDTH, 24))
    step, path = torch.randn_like(model.up.weight) / 16, tmp_path / "model.ingot"
    examples, shapes = {"forward": example, "learn": (step,)}, {"forward": [{0: dim(high=most)}] * 2}
    entries = {"forward": model, "learn": model.learn}
    ingot.export(entries, examples, path, shapes, [target(device)], tune=False, validate=False)
    package = ingot.load(path, device)
    package.learn(step), model.learn(step)
    check(package, model, hard_rows(32), device)


def test_new_weights_reach_the_sums_that_were_made_at_load(tmp_path, device):
    package, other = exported(Block(residual), tmp_path, device), Block(residual).to(device, torch.bfloat16)
    names = [name for name in other.state_dict() if not name.startswith(("gate", "small"))]
    package.update_weights({name: other.state_dict()[name] for name in names})
    check(package, other.requires_grad_(False), hard_rows(32), device)


@pytest.mark.parametrize("then", [lambda block, y: (y, block.up(y)), lambda block, y: y @ (y.mT / 64)])
def test_it_keeps_its_kernel_where_more_needs_it(tmp_path, device, then):
    package = exported(model := Block(then), tmp_path, device)
    assert not has_only_matmuls(tmp_path, device)
    check(package, model, torch.randn(5, WIDTH).bfloat16() + 9, device)
