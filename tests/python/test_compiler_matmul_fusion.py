"""What a matmul takes in beyond elementwise work: a second matmul, pairs of columns, siblings, and a row's norm."""

import pytest
import torch
from exporting import agree, as_if_tuned, compiled, dim, launch_early, variants
from launched import launched
from torch import nn
from torch.nn import functional

from ingot._compiler.generate import choices
from ingot._compiler.plan.tilings import Tiling

TILINGS = {
    "narrow": Tiling(16, 16, 32),
    "wide": Tiling(32, 128, 32),
    "shares": Tiling(16, 32, 128, shares=4),
    "narrow descriptors": Tiling(64, 16, 64, tma=True),
    "persistent": Tiling(128, 256, 64, 8, 3, tma=True, programs=2),
}


def norm(x, gain):
    wide = x.float()
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class Layer(nn.Module):
    """A decoder's layer without the attention itself. The keys go into a cache, and have fewer heads."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(144, 160), nn.Linear(144, 32), nn.Linear(144, 96, bias=False)
        self.gate, self.up, self.down = nn.Linear(144, 136), nn.Linear(144, 136), nn.Linear(136, 144)
        self.gains = nn.Parameter(1 + torch.randn(2, 144) / 4)

    def forward(self, x, turn, cache, places):
        def rotated(y):
            y = y.unflatten(1, (-1, 32))
            return y * turn[:, :1] + torch.cat([-y[..., 16:], y[..., :16]], -1) * turn[:, 1:]

        h = norm(x, self.gains[0])
        x = x + self.down(functional.silu(self.gate(h)) * self.up(h))
        h = functional.rms_norm(x, (144,), self.gains[1], 1e-6)
        cache.index_copy_(0, places, rotated(self.k(h)))
        return rotated(self.q(h)), self.v(h), x


def for_layer(rows, device, dtype=torch.bfloat16):
    x = torch.randn(rows, 144) * torch.logspace(-3, 6, rows)[:, None]
    x[1:2] = 0
    floats = x, torch.rand(rows, 2, 32), torch.randn(400, 1, 32)
    return *(each.to(device, dtype) for each in floats), torch.randperm(400, device=device)[:rows]


def check_layer(package, model, rows, device):
    given = for_layer(rows, device)
    wide = [each.float() if each.is_floating_point() else each for each in given]
    *got, x = package(*given)
    *expected, wanted = model.float()(*wide)
    agree([each.float() for each in (*got, given[2])], [*expected, wide[2]], 0.05)
    agree(x.float(), wanted, 0.03)


def layer_shapes(high):
    return {0: (rows := dim(low=0, high=high))}, {0: rows}, None, {0: rows}


def matmuls_of(folder, device):
    return [name for name in launched(folder, device) if name.startswith("matmul")]


@pytest.mark.parametrize("name", TILINGS)
def test_norms_gates_rotations_and_cache_writes_ride_in_three_matmuls(tmp_path, device, monkeypatch, name):
    if device == "cuda" and torch.cuda.get_device_capability() >= (9, 0):
        launch_early(monkeypatch, "start")
    monkeypatch.setattr(choices, "default_tiling", lambda step, *args: step.fitted(TILINGS[name]))
    model = Layer().to(device, torch.bfloat16).requires_grad_(False)
    package = compiled(model, for_layer(9, device), tmp_path, device, layer_shapes(200), validate=False)
    # The others are the first norm, which follows no matmul, and the check of the places.
    assert len(matmuls_of(tmp_path, device)) == 3 and len(launched(tmp_path, device)) <= 5
    for rows in (9, 200, 1, 0, 65):
        check_layer(package, model, rows, device)


@pytest.mark.parametrize("columns", [2, 64])
def test_one_row_sums_its_squares_in_each_tile(tmp_path, device, monkeypatch, columns):
    monkeypatch.setattr(choices, "default_tiling", lambda step, *args: Tiling(1, columns, 128, 4, 1))
    model = Layer().to(device, torch.bfloat16).requires_grad_(False)
    package = compiled(model, for_layer(1, device), tmp_path, device, validate=False)
    assert not any(name.startswith("reduction") for name in launched(tmp_path, device))
    check_layer(package, model, 1, device)


def test_a_tuned_plan_has_a_variant_for_few_rows(tmp_path, device, monkeypatch):
    as_if_tuned(monkeypatch)
    model = Layer().to(device, torch.bfloat16).requires_grad_(False)
    package = compiled(model, for_layer(9, device), tmp_path, device, layer_shapes(300), libraries=[])
    few, many = (len(variant["steps"]) for variant in variants(tmp_path, device) if variant["steps"])
    assert few == many - 1
    for rows in (256, 257):
        check_layer(package, model, rows, device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_norm_is_deferred_only_where_its_input_cannot_overflow(tmp_path, device, dtype):
    gain, weight = torch.full((48,), 8.0, device=device, dtype=dtype), torch.randn(48, 20, device=device).to(dtype) / 50

    def model(x):
        wide = x.float()
        return ((wide / (wide * wide).mean(1, keepdim=True).sqrt()).to(x.dtype) * gain) @ weight

    x = (torch.rand(7, 48, device=device) * 6e4).to(dtype)
    x[2], x[3, 5], x[4, 1] = 0, torch.inf, torch.nan
    package = compiled(model, (x[:2],), tmp_path, device, ({0: dim(high=9)},), validate=False)
    agree(package(x), model(x), 5e-3 if dtype == torch.float16 else 1e-4)


@pytest.mark.parametrize(("half", "kernels"), [(8, 1), (128, 1), (384, 1), (24, 2), (1, 1), (2, 1)])
def test_a_gate_over_the_halves_of_one_matmul(tmp_path, device, half, kernels):
    weight = torch.randn(40, 768, device=device) / 6

    def model(x):
        gate, up = (x @ weight).unflatten(1, (-1, 2, half)).unbind(2)
        return gate.sigmoid() * up

    x = torch.randn(70, 40, device=device)
    package = compiled(model, (x[:5],), tmp_path, device, ({0: dim(high=99)},), validate=False)
    assert len(launched(tmp_path, device)) == kernels
    agree(package(x), model(x))


def test_matmuls_stay_apart_where_one_needs_the_other_or_is_kept(tmp_path, device):
    def model(x, a, b):
        first, kept = x @ a, x @ b
        return (x @ first.tanh()) * first, kept * (x @ a.T), kept

    given = tuple(torch.randn(3, 20, 20, device=device) / 4)
    package = compiled(model, tuple(each.clone() for each in given), tmp_path, device, validate=False)
    agree(package(*given), model(*given))


@pytest.mark.parametrize("tiling", [Tiling(16, 32, 32, splits=4), Tiling(64, 64, 64, tma=True, splits=8)], ids=str)
def test_a_split_depth_gives_the_same_bits_in_each_call(tmp_path, device, monkeypatch, tiling):
    monkeypatch.setattr(choices, "default_tiling", lambda *args: tiling)
    layer = nn.Linear(328, 72).to(device, torch.bfloat16).requires_grad_(False)

    def model(x, other):
        return layer(x).relu() + other

    x, other = torch.randn(30, 328, device=device).bfloat16(), torch.randn(30, 72, device=device).bfloat16()
    shapes = [{0: dim(low=0, high=30)}] * 2
    package = compiled(model, (x[:4], other[:4]), tmp_path, device, shapes, libraries=[], validate=False)
    assert [name.partition("_")[0] for name in launched(tmp_path, device)] == ["matmul", "rest"]
    for rows in (30, 1, 0, 17):
        got = package(x[:rows], other[:rows])
        agree(got, model(x[:rows], other[:rows]), 0.02)
        assert torch.equal(got, package(x[:rows], other[:rows]))


def test_the_rows_that_a_descriptor_reads_beyond_a_temporary_reach_nothing(tmp_path, device, monkeypatch):
    monkeypatch.setattr(choices, "default_tiling", lambda *args: Tiling(64, 32, 64, tma=True))
    first, second = (torch.randn(2, 72, 72, device=device) / 8).bfloat16()

    def model(x):
        return ((x @ first).tanh() @ second).sum(0)

    x = torch.randn(200, 72, device=device).bfloat16()
    package = compiled(model, (x[:5],), tmp_path, device, ({0: dim(high=200)},), libraries=[], validate=False)
    for rows in (1, 64, 65, 135):
        assert package(x * torch.nan).isnan().all()
        agree(package(x[:rows]), model(x[:rows]), 0.1)


def test_a_deep_convolution_of_few_results_splits_its_taps(tmp_path, device, monkeypatch):
    monkeypatch.setattr(choices, "default_tiling", lambda *args: Tiling(16, 16, 16, splits=4))
    x, weight = torch.randn(2, 36, 4, 5, device=device), torch.randn(10, 18, 3, 3, device=device) / 12

    def model(x):
        return functional.conv2d(x, weight, padding=1, groups=2).tanh()

    agree(compiled(model, (x,), tmp_path, device, validate=False)(x), model(x), 2e-3)
