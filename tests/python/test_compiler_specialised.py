"""The templates in Gluon. They compile anywhere, and run only on sm_90."""

import pytest
import torch
from exporting import agree, as_if_tuned, dim, plan_of
from torch import nn
from torch.nn import functional

import ingot
from ingot._compiler.generate import calls, choices
from ingot._compiler.plan.tilings import Tiling, of_one_row
from ingot._compiler.triton import targets
from ingot._export import packed

pytestmark = pytest.mark.skipif(
    not calls.has_specialised_templates(targets.find("sm_90")), reason="this Triton has another Gluon"
)
SPECIALISED = Tiling(128, 256, 32, 8, 6, tma=True, programs=5, specialised=True)


def exported(model, example, shapes, folder, device, constant="STAGES"):
    """How many kernels have that constant, and the package if it can run here."""
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("this GPU is no sm_90")
    path = folder / "model.ingot"
    ingot.export(model, example, path, shapes, ["sm_90"], tune=False, validate=False, libraries=[])
    count = sum(constant in kernel["config"] for kernel in plan_of(path, "sm_90")["kernels"])
    return count, ingot.load(path, device) if device == "cuda" else None


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.v, self.halves = nn.Linear(136, 320), nn.Linear(136, 64), nn.Linear(320, 512)
        self.gate, self.up, self.down = nn.Linear(256, 200), nn.Linear(256, 200), nn.Linear(200, 392)

    def forward(self, x, turn, residual):
        low, high = self.q(x).unflatten(1, (-1, 2, 32)).unbind(2)
        y = torch.cat([low - high * turn[:, None], high + low * turn[:, None]], 2).flatten(1)
        gate, up = self.halves(y).chunk(2, 1)
        y = gate.relu() * up
        return self.v(x), functional.gelu(self.down(functional.silu(self.gate(y)) * self.up(y))) + residual


def test_each_form_of_matmul(tmp_path, device, monkeypatch):
    monkeypatch.setattr(choices, "default_tiling", lambda *args: SPECIALISED)
    model = Layer().to(device, torch.bfloat16).requires_grad_(False)
    given = [torch.randn(1500, width, device=device).bfloat16() for width in (136, 32, 392)]
    count, package = exported(model, tuple(x[:9] for x in given), [{0: dim(high=1500)}] * 3, tmp_path, device)
    assert count == 4
    for rows in (1500, 1, 129, 640) if package else ():
        own = [x[:rows] for x in given]
        agree([y.float() for y in package(*own)], list(model.float()(*(x.float() for x in own))), 0.04)


def test_siblings_share_a_launch(tmp_path, device, monkeypatch):
    monkeypatch.setattr(choices, "default_tiling", lambda *args: SPECIALISED)
    three = [nn.Linear(1312, 160).to(device, torch.bfloat16).requires_grad_(False) for _ in range(3)]

    def model(x):
        return [functional.gelu(each(x)) for each in three]

    x = torch.randn(700, 1312, device=device).bfloat16()
    count, package = exported(model, (x[:9],), [{0: dim(high=700)}], tmp_path, device)
    assert (count, len(plan_of(tmp_path / "model.ingot", "sm_90")["entries"][0]["variants"][0]["steps"])) == (1, 1)
    for rows in (700, 1, 129) if package else ():
        agree(package(x[:rows]), model(x[:rows]), 0.04)


@pytest.mark.parametrize(("width", "causal"), [(64, True), (128, False), (128, True), (64, False)])
def test_long_attention(tmp_path, device, monkeypatch, width, causal):
    if device == "cpu" and causal != (width == 64):
        pytest.skip("to compile two of the four is enough where none can run")
    as_if_tuned(monkeypatch)

    def model(*given):
        heads_first = (x.transpose(1, 2) for x in given)
        return functional.scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=True)

    def example(queries, keys):
        sizes = (queries, 6), (keys, 2), (keys, 2)
        return tuple((torch.randn(2, *each, width, device=device) * 1.5).half() for each in sizes)

    shapes = [{1: dim("queries", 2)}, *[{1: dim("keys", 2)}] * 2]
    count, package = exported(model, example(5, 7), shapes, tmp_path, device)
    assert count == 1
    for sizes in ((1024, 1024), (1100, 1333), (257, 1025), (2500, 1087), (255, 1024)) if package else ():
        given = example(*sizes)
        agree(package(*given).float(), model(*(x.float() for x in given)), 0.01)


@pytest.mark.parametrize("width", [64, 128])
def test_long_attention_under_a_mask_of_padding(tmp_path, device, monkeypatch, width):
    as_if_tuned(monkeypatch)

    def model(q, k, v, shown):
        return functional.scaled_dot_product_attention(q, k, v, shown[:, None, None])

    def example(queries, keys):
        """Padded not at all, on the right, on the left, on both sides, throughout, and here and there."""
        at = torch.arange(keys, device=device)
        ends = at >= 0, at < keys // 3, at >= keys - 70, (at >= 128) & (at < 192), at < 0, at * 7 % 11 < 3
        given = (torch.randn(6, 2, count, width, device=device).half() * 1.5 for count in (queries, keys, keys))
        return *given, torch.stack(ends)

    shapes = [{2: dim("queries", 2)}, *[{2: dim("keys", 2)}] * 2, {1: dim("keys", 2)}]
    count, package = exported(model, example(5, 7), shapes, tmp_path, device)
    assert count >= 1
    for sizes in ((2048, 2048), (300, 2333), (257, 2049), (512, 2047)) if package else ():
        *given, shown = example(*sizes)
        agree(package(*given, shown).float(), model(*(x.float() for x in given), shown).nan_to_num(), 0.01)


SHORT_MASKS = {
    "none": lambda shown, bias: {},
    "causal": lambda shown, bias: {"is_causal": True},
    "padding": lambda shown, bias: {"attn_mask": shown},
    "added padding": lambda shown, bias: {"attn_mask": ~shown * bias.new_full((), torch.finfo(bias.dtype).min)},
    "by row": lambda shown, bias: {"attn_mask": shown & (bias > -1)},
    "added by row": lambda shown, bias: {"attn_mask": bias.where(shown, -torch.inf)},
}


@pytest.mark.parametrize(
    ("name", "width", "values", "dtype"),
    [
        ("none", 64, 64, torch.bfloat16),
        ("causal", 128, 128, torch.float16),
        ("causal", 24, 40, torch.bfloat16),
        ("padding", 64, 64, torch.bfloat16),
        ("added padding", 80, 80, torch.bfloat16),
        ("by row", 16, 16, torch.float16),
        ("added by row", 64, 32, torch.float16),
    ],
)
def test_short_attention(tmp_path, device, monkeypatch, name, width, values, dtype):
    if device == "cpu" and name not in ("padding", "added by row"):
        pytest.skip("to compile two is enough where none can run")
    as_if_tuned(monkeypatch)

    def model(q, k, v, shown, bias):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        masks = SHORT_MASKS[name](shown[:, None, None], bias)
        return functional.scaled_dot_product_attention(*heads_first, enable_gqa=True, **masks) * 2

    def example(queries, keys):
        """Padded not at all, on the right, on the left, here and there, and throughout."""
        at = torch.arange(keys, device=device)
        shown = torch.stack([at >= 0, at <= keys // 3, at >= keys - 5, at * 7 % 11 < 3, at < 0])
        sizes = (5, queries, 4, width), (5, keys, 2, width), (5, keys, 2, values), (queries, keys)
        *given, bias = ((torch.randn(each, device=device) * 1.5).to(dtype) for each in sizes)
        return *given, shown, bias

    queries, keys = dim("queries", 1, 300), dim("keys", 1, 300)
    shapes = [{1: queries}, {1: keys}, {1: keys}, {1: keys}, {0: queries, 1: keys}]
    count, package = exported(model, example(5, 7), shapes, tmp_path, device, "ADDED")
    assert count >= 3
    every = (1, 1), (32, 32), (65, 33), (7, 64), (128, 65), (100, 128), (200, 129), (300, 2)
    for sizes in every if package else ():
        given = example(*sizes)
        wanted = model(*(x.double() if x.is_floating_point() else x for x in given)).nan_to_num()
        agree(package(*given).double(), wanted, 0.06 if dtype == torch.bfloat16 else 0.01)


class Normed(Layer):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(136, 136 * 8), nn.RMSNorm(136 * 8)
        self.three = nn.ModuleList(nn.Linear(136 * 8, 136) for _ in range(3))

    def forward(self, x, turn, residual):
        y = self.norm(self.first(x))
        return super().forward(torch.stack([each(y) for each in self.three]).amax(0), turn, residual)


@pytest.mark.parametrize(
    ("tiling", "weights"),
    [
        (Tiling(16, 32, 256, 8, unrolled=True, staged=True), None),
        (Tiling(32, 32, 128, 4, unrolled=True), None),
        (Tiling(16, 16, 256, 8, unrolled=True), "int8"),
        (Tiling(16, 64, 128, 4, unrolled=True), "int4"),
    ],
    ids=["staged", "registers", "int8", "int4"],
)
def test_few_rows(tmp_path, device, monkeypatch, tiling, weights):
    if device == "cpu" and weights != "int8" and not tiling.staged:
        pytest.skip("to compile two of the four is enough where none can run")
    monkeypatch.setattr(choices, "default_tiling", lambda *args: tiling)
    model = packed.prepare(Normed().to(device, torch.bfloat16).requires_grad_(False), weights, finer=[]).model
    given = [torch.randn(60, width, device=device).bfloat16() for width in (136, 32, 392)]
    count, package = exported(
        model, tuple(x[:9] for x in given), [{0: dim(high=60)}] * 3, tmp_path, device, "RIGHT_AHEAD"
    )
    assert count >= 6
    for rows in (60, 1, 16, 33) if package else ():
        own = [x[:rows] for x in given]
        agree([y.float() for y in package(*own)], [y.float() for y in model(*own)], 0.04)


@pytest.mark.parametrize(
    ("weights", "dtype", "columns", "warps"),
    [
        ("int4", torch.bfloat16, 16, 8),
        ("int8", torch.bfloat16, 32, 4),
        ("fp8", torch.bfloat16, 16, 2),
        ("int4", torch.float16, 32, 2),
    ],
)
def test_one_row(tmp_path, device, monkeypatch, weights, dtype, columns, warps):
    if device == "cpu" and warps == 2:
        pytest.skip("to compile two of the four is enough where none can run")
    monkeypatch.setattr(choices, "default_tiling", lambda step, *args: of_one_row(columns * step.sides, warps))
    model = packed.prepare(Normed().to(device, dtype).requires_grad_(False), weights, finer=[]).model
    given = [torch.randn(4, 1, width, device=device, dtype=dtype) for width in (136, 32, 392)]
    count, package = exported(model, tuple(x[0] for x in given), None, tmp_path, device, "AHEAD")
    assert count >= 6
    for own in zip(*given) if package else ():
        agree([y.float() for y in package(*own)], [y.float() for y in model(*own)], 0.04)
