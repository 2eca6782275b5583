"""A matmul whose loader unpacks a weight: bytes with a scale, and words of several fields."""

import pytest
import torch
from exporting import agree, compiled, dim, kernels
from torch import nn

from ingot._compiler.generate import choices
from ingot._compiler.plan.tilings import Tiling

TILINGS = {"lines": Tiling(1, 4, 256, 1, 1), "tiles": Tiling(16, 32, 128), "shares": Tiling(16, 16, 512, shares=4)}


class Scaled(nn.Module):
    """Each line has every value of a byte."""

    def __init__(self, dtype, along):
        super().__init__()
        codes = torch.stack([torch.randperm(512) % 256 for _ in range(70)]).to(torch.uint8).view(dtype)
        self.codes = nn.Buffer(codes.float().nan_to_num(0).to(dtype))
        self.scale = nn.Buffer(torch.randn({"columns": (70, 1), "depth": (512,), "all": ()}[along]))

    def forward(self, x):
        return x @ (self.scale * self.codes.float()).to(x.dtype).T


@pytest.mark.parametrize(
    ("dtype", "along", "tiling", "wide"),
    [
        (torch.int8, "columns", "lines", torch.bfloat16),
        (torch.uint8, "all", "lines", torch.bfloat16),
        (torch.int8, "depth", "tiles", torch.bfloat16),
        (torch.uint8, "columns", "shares", torch.bfloat16),
        (torch.int8, "columns", "tiles", torch.bfloat16),
        (torch.int8, "columns", "shares", torch.float16),
        (torch.uint8, "all", "tiles", torch.float16),
        (torch.float8_e4m3fn, "columns", "tiles", torch.bfloat16),
    ],
)
def test_each_byte_gives_its_value_times_its_scale(tmp_path, device, monkeypatch, dtype, along, tiling, wide):
    monkeypatch.setattr(choices, "default_tiling", lambda step, *args: step.fitted(TILINGS[tiling]))
    model, picks = Scaled(dtype, along).to(device), torch.eye(512, device=device, dtype=wide)
    package = compiled(model, (picks[:3],), tmp_path, device, ({0: dim(high=512)},), validate=False)
    torch.testing.assert_close(package(picks), model(picks), rtol=0, atol=0)
    x = torch.randn(5, 512, device=device, dtype=wide)
    agree(package(x).float() / 999, model(x.float()) / 999, 0.05)


class Fields(nn.Module):
    def __init__(self, fields, words):
        super().__init__()
        self.words = nn.Buffer(torch.randint(-(2**31), 2**31, (40, words), dtype=torch.int32))
        self.width = 32 // fields

    def forward(self, x):
        shifts = torch.arange(0, 32, self.width, dtype=torch.int32, device=x.device)
        return x @ (self.words[:, None] >> shifts[:, None] & 7).flatten(1).to(x.dtype).T


@pytest.mark.parametrize(("fields", "words", "tiling"), [(8, 100, "lines"), (4, 24, "tiles"), (8, 64, "shares")])
def test_the_fields_of_a_word_share_its_load(tmp_path, device, monkeypatch, fields, words, tiling):
    monkeypatch.setattr(choices, "default_tiling", lambda step, *args: step.fitted(TILINGS[tiling]))
    model, x = Fields(fields, words).to(device), torch.randint(-2, 3, (19, fields * words), device=device).half()
    package = compiled(model, (x[:3],), tmp_path, device, ({0: dim(high=19)},), validate=False)
    assert torch.equal(package(x), model(x.float()).half())
    assert all(f"FIELDS={fields}" in kernel["config"] for kernel in kernels(tmp_path, device))


class Nibbles(nn.Module):
    """Scales and offsets are few bits apart, so that only the last rounding of a weight changes it."""

    def __init__(self, start, step, dtype):
        super().__init__()
        self.words = nn.Buffer(torch.randint(-(2**31), 2**31, (40, 64), dtype=torch.int32))
        self.scale, self.offset = (nn.Buffer((torch.randint(-255, 256, (40, 64)) / 64).to(dtype)) for _ in range(2))
        self.start, self.step = start, step

    def forward(self, x):
        shifts = torch.arange(self.start, self.start + 8 * self.step, self.step, dtype=torch.int32, device=x.device)
        codes = (self.words[:, None] >> shifts[:, None] & 15).float()
        weight = torch.addcmul(self.offset[:, None].float(), codes, self.scale[:, None].float())
        return x @ weight.flatten(1).to(x.dtype).T


@pytest.mark.parametrize(
    ("start", "step", "dtype", "tiling"),
    [
        (0, 4, torch.bfloat16, "tiles"),
        (1, 4, torch.float16, "shares"),
        (3, 5, torch.bfloat16, "shares"),
        (2, 4, torch.float32, "lines"),
    ],
)
def test_a_code_may_lie_anywhere_in_its_word(tmp_path, device, monkeypatch, start, step, dtype, tiling):
    monkeypatch.setattr(choices, "default_tiling", lambda step, *args: step.fitted(TILINGS[tiling]))
    model, picks = Nibbles(start, step, dtype).to(device), torch.eye(512, device=device, dtype=dtype)
    package = compiled(model, (picks[:3],), tmp_path, device, ({0: dim(high=512)},), validate=False)
    assert torch.equal(package(picks), model(picks))
