"""The matmul template: its tilings, what rides in it, the library's share of that, and the tuner."""

import dataclasses

import pytest
import torch
from exporting import agree, compiled, dim, kernels, launch_early, plan_of
from launched import launched
from torch.nn import functional

import ingot
from ingot._compiler.generate import matmul
from ingot._compiler.plan import tilings
from ingot._compiler.plan.tilings import Tiling

TILINGS = {
    "plain": Tiling(32, 64, 32),
    "shares": Tiling(16, 16, 256, shares=4),
    "shares in one block": Tiling(16, 16, 512, 8, 2, shares=8),
    "lines": Tiling(1, 32, 256, 4, 1),
    "descriptors": Tiling(64, 32, 128, tma=True),
    "persistent": Tiling(128, 256, 64, 8, 3, tma=True, programs=2),
}


class Block(torch.nn.Module):
    """Three siblings, a bias under an activation, a residual, and operands both ways round. No tile divides a size."""

    def __init__(self):
        super().__init__()
        self.siblings = torch.nn.ModuleList(torch.nn.Linear(264, 136) for _ in range(3))
        self.up = torch.nn.Linear(136, 328)
        self.down = torch.nn.Parameter(torch.randn(328, 264) / 18)

    def forward(self, x):
        q, k, v = (layer(x) for layer in self.siblings)
        return q, k, x + functional.gelu(self.up(v)) @ self.down


@pytest.mark.parametrize("name", TILINGS)
def test_each_kind_of_tiling_gives_pytorchs_result(tmp_path, device, monkeypatch, name):
    if device == "cuda" and torch.cuda.get_device_capability() >= (9, 0):
        launch_early(monkeypatch, "start")
    monkeypatch.setattr(tilings, "default_tiling", lambda *args: TILINGS[name])
    model = Block().to(device, torch.bfloat16).requires_grad_(False)
    x = torch.randn(300, 264, device=device).bfloat16()
    package = compiled(model, (x[:40],), tmp_path, device, ({0: dim(low=0, high=300)},), libraries=[], validate=False)
    assert [found.endswith("_x3") for found in launched(tmp_path, device)] == [True, False, False]
    for rows in (40, 300, 1, 0, 129):
        agree([y.float() for y in package(x[:rows])], list(model.float()(x[:rows].float())), 0.04)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_size_of_a_batch_of_matmuls_may_vary(tmp_path, device, dtype):
    def model(a, b, c):
        return torch.baddbmm(c, a.mT, b, beta=0.5, alpha=-2).transpose(0, 2).contiguous()

    def example(batch, m, n, k):
        sizes = (batch, k, m), (batch, k, n), (m, n)
        return tuple(torch.randn(size, device=device, dtype=dtype) for size in sizes)

    batch, m, n, k = (dim(name, 0, 30 if name != "batch" else 1 + 2) for name in ("batch", "m", "n", "k"))
    shapes = {0: batch, 1: k, 2: m}, {0: batch, 1: k, 2: n}, {0: m, 1: n}
    package = compiled(model, example(2, 3, 4, 5), tmp_path, device, shapes, validate=False)
    assert len(launched(tmp_path, device)) == 1
    for sizes in ((3, 17, 29, 30), (1, 1, 1, 1), (2, 3, 4, 0), (0, 3, 4, 5), (2, 0, 4, 5)):
        agree(package(*(given := example(*sizes))), model(*given), 1e-4 if dtype == torch.float32 else 1e-12)


def test_a_weight_is_dequantised_and_a_cache_written_inside_the_matmul(tmp_path, device):
    weight, scales = torch.randint(-127, 127, (48, 70), device=device).char(), torch.rand(48, 1, device=device) / 99

    def model(x, cache, places):
        y = functional.linear(x, weight * scales).unflatten(1, (3, 16)).transpose(0, 1)
        return cache.index_copy_(1, places, y).shape[0]

    x, cache = torch.randn(2, 70, device=device), torch.randn(3, 9, 16, device=device)
    package = compiled(model, (x, cache.clone(), torch.tensor([0, 1], device=device)), tmp_path, device, validate=False)
    assert sum(name.startswith("matmul") for name in launched(tmp_path, device)) == 1
    assert {"mul", "index_copy"} <= {op for op in ("mul", "index_copy") for k in kernels(tmp_path, device)
                                     if k["name"].startswith("matmul") and op in k["name"]}  # fmt: skip
    places, expected = torch.tensor([8, 3], device=device), cache.clone()
    package(x, cache, places)
    model(x, expected, places)
    agree(cache, expected)


def layers(x, w, bias, other):
    """Each needs the library to do another share of its epilogue."""
    return (
        (functional.linear(x, w, bias) + other).maximum(x.new_zeros(())),
        functional.gelu(functional.linear(-x, w, bias)),
        torch.addmm(other, x * 2, w.T, beta=0.5, alpha=3),
        (functional.linear(x + 1, w) * other).float(),
        (kept := functional.linear(x - 1, w)),
        kept.tanh(),
    )


def for_layers(rows, device="cpu"):
    sizes = (rows, 40), (24, 40), (24,), (rows, 24)
    return tuple((torch.randn(size, device=device) / 2).bfloat16() for size in sizes)


def test_what_the_library_leaves_of_an_epilogue_is_done_after_it(tmp_path, device, monkeypatch):
    """The CPU device has no library, so there the kernel that stands in for a missing one runs."""
    plain = matmul.Matmul.launches_for

    def launches_for(step, choices, wide=None):
        library = matmul.libraries.matmul(step.code)
        found = plain(dataclasses.replace(step, library=library), [(True, tilings.Choice(choices[0][1].tiling, True))])
        found[0].paths = found[0].paths[device == "cpu" :]
        shares.append(
            {key: value for key, value in library.params.items() if key in names and value} | {"steps": len(found)}
        )
        return found

    shares, names = [], ("alpha", "beta", "bias", "activation")
    monkeypatch.setattr(matmul.Matmul, "launches_for", launches_for)
    shapes = ({0: (rows := dim(high=99))}, None, None, {0: rows})
    package = compiled(layers, for_layers(5, device), tmp_path, device, shapes, validate=False)
    assert [(s["alpha"], s.get("beta"), "bias" in s, s.get("activation"), s["steps"]) for s in shares] == [
        (1, 1, True, "relu", 1),
        (1, None, True, None, 2),
        (3, 0.5, False, None, 1),
        (1, None, False, None, 2),
        (1, None, False, None, 2),
    ]
    for count in (1, 77):
        given = for_layers(count, device)
        agree([y.float() for y in package(*given)], list(layers(*(x.float() for x in given))), 0.08)


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_the_templates_compile_for_each_kind_of_gpu(tmp_path, target):
    def model(x, w, ids):
        y = functional.conv1d(x[ids], w, padding=1).relu().mT @ w[:, :, 0].contiguous()
        return functional.scaled_dot_product_attention(*[y[None]] * 3, is_causal=True)

    example = torch.randn(2, 32, 16).half(), torch.randn(32, 32, 3).half(), torch.tensor([1, 0])
    ingot.export(model, example, path := tmp_path / "m.ingot", targets=[target], tune=False, validate=False)
    kinds = {kernel["name"].partition("_")[0] for kernel in plan_of(path, target)["kernels"]}
    assert {"convolution", "matmul", "attention"} < kinds


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_gelu_after_a_matmul_is_right_for_every_16_bit_value(tmp_path, device, dtype):
    x = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)[:, None]
    # A depth of 1 would be no matmul.
    x, one = functional.pad(x, (0, 1)), torch.ones(2, 1, dtype=dtype, device=device)
    package = compiled(lambda x, w: functional.gelu(x @ w), (x.nan_to_num(0, 0, 0).clamp(-9, 9), one), tmp_path, device)
    assert [name.partition("_")[0] for name in launched(tmp_path, device)] == ["matmul"]
    exact = x[:, :1].double() * torch.special.erfc(x[:, :1].double() * -(0.5**0.5)) / 2
    rounding = 0.51 * torch.finfo(dtype).eps
    torch.testing.assert_close(package(x, one).double(), exact, rtol=rounding, atol=4e-8, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8], ids=str)
def test_a_large_matmul_of_bytes_loads_through_descriptors(tmp_path, device, dtype):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("this GPU is no sm_90")

    def model(a, b):
        one = torch.ones((), device=device)
        return (
            torch._int_mm(a, b.T) if dtype == torch.int8 else torch._scaled_mm(a, b.T, one, one, out_dtype=torch.half)
        )

    a, b = (torch.randint(-2, 3, (rows, 400), device=device).to(dtype) for rows in (2100, 1040))
    ingot.export(model, (a, b), path := tmp_path / "m.ingot", targets=["sm_90"], tune=False, validate=False)
    assert "tensormap" in plan_of(path, "sm_90")["kernels"][0]["params"]
    if device == "cuda":
        agree(ingot.load(path, device)(a, b).double(), a.double() @ b.double().T, 0)
