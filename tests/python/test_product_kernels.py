"""The tilings that only tuning would pick, each forced in turn, and the tuner's choice among them."""

import uuid

import pytest
import safetensors
import torch
from exporting import agree, compiled, dim, kernels, launch_early, plan_of
from torch.nn import functional

import ingot
from ingot._compiler.plan import matmul_calls, tilings
from ingot._compiler.plan.tilings import Tiling
from ingot._compiler.triton import targets
from ingot._compiler.tune import matmuls as tuner
from ingot._compiler.tune import records, timing

TILINGS = {
    "shares": Tiling(16, 16, 256, shares=4),
    "descriptors": Tiling(64, 32, 128, tma=True),
    "persistent": Tiling(128, 128, 64, 8, 3, tma=True, programs=2),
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
        y = x + functional.gelu(self.up(q * k + v)) @ self.down
        left, right = self.down[:, :136].T, self.down[:, 128:] + x[:1].sum(0)[:136] / 16
        return y, torch.addmm(self.down[:136, :136], left, right, beta=2, alpha=0.5)


def force(monkeypatch, tiling):
    monkeypatch.setattr(tilings, "default_tiling", lambda *args: tiling)


@pytest.mark.parametrize("name", TILINGS)
def test_each_kind_of_tiling_gives_pytorchs_result(tmp_path, device, monkeypatch, name):
    if device == "cuda" and torch.cuda.get_device_capability() >= (9, 0):
        launch_early(monkeypatch, "start")
    force(monkeypatch, TILINGS[name])
    model = Block().to(device, torch.bfloat16).requires_grad_(False)
    x = torch.randn(300, 264, device=device).bfloat16()
    package = compiled(model, (x[:40],), tmp_path, device, ({0: dim(low=0, high=300)},), libraries=[])
    kernel = "matmul_tma" if TILINGS[name].tma else "matmul"
    assert {kernel, f"{kernel}_x3"} <= {found["name"] for found in kernels(tmp_path, device)}
    for rows in (40, 300, 1, 0, 129, 40, 40, 40):
        agree([y.float() for y in package(x[:rows])], list(model.float()(x[:rows].float())), 0.04)


def test_siblings_with_descriptors_merge_for_hopper(tmp_path, monkeypatch):
    force(monkeypatch, TILINGS["descriptors"])
    example = (torch.randn(40, 264).half(),)
    ingot.export(Block().half(), example, path := tmp_path / "m.ingot", targets=["sm_90"], tune=False, validate=False)
    (merged,) = (kernel for kernel in plan_of(path, "sm_90")["kernels"] if kernel["name"] == "matmul_tma_x3")
    assert merged["params"].count("tensormap") == 7


@pytest.mark.parametrize(
    ("layout", "target", "suits"),
    [
        (lambda x: x, "sm_90", True),
        (lambda x: x.T, "sm_90", True),
        (lambda x: x[8:40, 8:40], "sm_90", True),
        (lambda x: x, "sm_80", False),
        (lambda x: x.float(), "sm_90", False),
        (lambda x: x[:, 4:36], "sm_90", False),
        (lambda x: x[:, :36], "sm_90", False),
        (lambda x: x[:, ::2], "sm_90", False),
        (lambda x: x[:1].expand(64, 64), "sm_90", False),
        (lambda x: x.view(2, 32, 64), "sm_90", False),
    ],
)
def test_only_whole_aligned_lines_get_descriptors(tmp_path, monkeypatch, layout, target, suits):
    class Seen(BaseException):
        pass

    def choose(step, *args, **kwargs):
        raise Seen(matmul_calls.suits_tma(step, targets.find(target)))

    monkeypatch.setattr(tilings, "choose", choose)
    example = (torch.randn(64, 64).half(),)
    with pytest.raises(Seen, match=str(suits)):
        ingot.export(lambda x: layout(x) @ layout(x).mT, example, tmp_path / "m.ingot", targets=[target], tune=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_gelu_after_a_product_is_right_for_every_16_bit_value(tmp_path, device, dtype):
    x = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)[:, None]
    one = torch.ones(1, 1, dtype=dtype, device=device)
    package = compiled(lambda x, w: functional.gelu(x @ w), (x.nan_to_num(0, 0, 0).clamp(-9, 9), one), tmp_path, device)
    assert [kernel["name"] for kernel in kernels(tmp_path, device)] == ["matmul"]
    exact = x.double() * torch.special.erfc(x.double() * -(0.5**0.5)) / 2
    rounding = 0.51 * torch.finfo(dtype).eps
    torch.testing.assert_close(package(x, one).double(), exact, rtol=rounding, atol=4e-8, equal_nan=True)


def test_a_tiling_that_gives_another_result_is_not_taken(tmp_path, device, monkeypatch):
    real, wrong = tilings.kernel_call, Tiling(16, 32, 16, 4, 2)

    def kernel_call(step, tiling):
        return real(step, tiling).retiled({"ALPHA": 2.0} if tiling == wrong else {}, real(step, tiling).grid)

    times = iter([1.0, 2.0, 3.0])
    monkeypatch.setattr(records, "_CACHED", f"{uuid.uuid4()}.json")
    monkeypatch.setattr(tilings, "kernel_call", kernel_call)
    monkeypatch.setattr(tuner, "_candidates", lambda *args: [wrong, Tiling(16, 16, 16), Tiling(32, 32, 16)])
    monkeypatch.setattr(timing, "time_calls", lambda *args: 100 * next(times))
    a, b = torch.randn(2, 16, 16, device=device)
    package = compiled(torch.mm, (a, b), tmp_path, device, tune="full", libraries=[])
    assert "BLOCK_M=16, BLOCK_N=16" in kernels(tmp_path, device)[0]["config"]
    agree(package(a, b), a @ b)


def test_a_product_gets_one_tiling_however_often_it_is_met(tmp_path, monkeypatch):
    """At 32 rows the first sibling keeps the familiar tiling. By the second's turn, both are familiar."""
    few, many = Tiling(16, 16, 16), Tiling(32, 32, 16)
    monkeypatch.setattr(records, "_CACHED", f"{uuid.uuid4()}.json")
    monkeypatch.setattr(tuner, "_candidates", lambda *args: [few, many])
    times = {16: [1.0, 2.0, None], 32: [1.02, 1.0, None], 64: [2.0, 1.0, None]}
    monkeypatch.setattr(tuner._Trial, "measure", lambda self, device: times[self.regions[0].sizes[1]])
    x, *weights = torch.randn(4, 32, 32)
    shapes = ({0: dim(low=2, high=64)}, None, None, None)
    package = compiled(
        lambda x, a, b, c: (x @ a) * (x @ b) * (x @ c), (x, *weights), tmp_path, "cpu", shapes, tune="full"
    )
    assert {kernel["name"] for kernel in kernels(tmp_path, "cpu") if "matmul" in kernel["name"]} == {"matmul_x3"}
    agree(package(x[:9], *weights), (x[:9] @ torch.stack(weights)).prod(0), 1e-3)


@pytest.mark.parametrize(("k", "n"), [(516, 18), (34, 40), (35, 19)])
def test_lines_that_are_partly_aligned_give_pytorchs_result(tmp_path, device, k, n):
    model = torch.nn.Linear(k, n).to(device, torch.bfloat16).requires_grad_(False)
    x = torch.randn(70, k, device=device).bfloat16()
    package = compiled(model, (x,), tmp_path, device, ({0: dim(high=70)},), libraries=[])
    for rows in (70, 1, 33):
        agree(package(x[:rows]).float(), model.float()(x[:rows].float()), 0.02)


def test_lines_that_are_partly_aligned_are_loaded_in_wide_pieces(tmp_path):
    example = (torch.randn(70, 516).half(),)
    options = {"targets": ["sm_80"], "tune": False, "validate": False}
    ingot.export(torch.nn.Linear(516, 64).half(), example, path := tmp_path / "m.ingot", **options)
    (kernel,) = plan_of(path, "sm_80")["kernels"]
    with safetensors.safe_open(path, "np") as package:
        ptx = package.get_tensor(f"__ingot__/kernel/{kernel['ptx']}").tobytes()
    assert b"cp.async" in ptx and b"ld.global.b16" not in ptx


def test_products_are_measured_at_each_ranges_end_and_near_each_example(tmp_path, monkeypatch):
    measured = []
    monkeypatch.setattr(records, "_CACHED", f"{uuid.uuid4()}.json")
    monkeypatch.setattr(tuner, "_candidates", lambda *args: [Tiling(64, 16, 16)])
    monkeypatch.setattr(tuner._Trial, "measure", lambda self, _: measured.append(self.regions[0].sizes[1]) or [1, None])
    weight = torch.randn(16, 16)
    examples = [(torch.randn(rows, 16), torch.randn(9, 16)) for rows in (300, 1100)]
    shapes = ({0: dim("a", 2, 2040)}, {0: dim("b", 2, 9)})
    package = compiled(lambda a, b: torch.cat([a, b]) @ weight, examples, tmp_path, "cpu", shapes, tune="full")
    assert sorted(measured)[:-1] == [16, 32, 64, 128, 256, 384, 512, 1024, 1152, 2048]
    agree(package(*examples[1]), torch.cat(examples[1]) @ weight)
