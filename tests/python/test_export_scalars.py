"""Arithmetic on sizes that the model does in tensors."""

import json

import pytest
import torch
from exporting import agree, compiled, dim, variants
from torch import nn
from torch.nn import functional

import ingot


def reads(folder, device):
    return [json.dumps(variant["steps"]).count('"op": "read"') for variant in variants(folder, device)]


class Framed(nn.Module):
    """Pads to whole frames, as audio codecs do, and keeps its settings in tensors."""

    def __init__(self, persistent=False):
        super().__init__()
        self.register_buffer("hop", torch.tensor(6), persistent=persistent)
        self.register_buffer("lead", torch.tensor(2), persistent=False)

    def forward(self, x):
        frames = torch.ceil((len(x) - self.lead) / self.hop + 1).long()
        padded = functional.pad(x, (self.lead, (frames - 1) * self.hop + self.lead - len(x)), value=1)
        out = padded[4:].view(-1, 6).cumsum(1).flatten()
        return out[: len(x) - 2] if len(x) - 2 < len(out) else -out


def test_nothing_is_read_and_each_way_of_a_branch_gets_a_variant(tmp_path, device):
    model = Framed().to(device)
    package = compiled(model, (torch.randn(21, device=device),), tmp_path, device, ({0: dim(low=9, high=500)},))
    assert reads(tmp_path, device) == [0, 0]
    for length in (9, 13, 14, 15, 494, 500):
        agree(package(x := torch.randn(length, device=device)), model(x))
    with pytest.raises(ingot.InputError, match="no weight named 'hop'"):
        package.update_weights({"hop": torch.tensor(12)})


def test_a_setting_that_a_checkpoint_has_or_that_meets_no_size_can_be_updated(tmp_path):
    model = Framed(persistent=True)
    package = compiled(model, (torch.randn(21),), tmp_path, "cpu", ({0: dim(low=9, high=500)},))
    package.update_weights({"hop": model.hop.fill_(12)})
    agree(package(x := torch.randn(33)), model(x))

    model.forward = lambda x: x[: model.lead + 1] * 2
    package = compiled(model, (x,), tmp_path, "cpu", ({0: dim(low=9, high=500)},))
    package.update_weights({"lead": model.lead.fill_(5)})
    agree(package(x), x[:6] * 2)


def test_state_is_no_setting(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("room", torch.tensor(3), persistent=False)

        def forward(self, x):
            out = x[: len(x) - self.room] * 2
            self.room += 1
            return out

    model = Model()
    package = compiled(model, (torch.randn(20),), tmp_path, "cpu", ({0: dim(low=9, high=30)},), validate=False)
    for length in (12, 18, 25):
        agree(package(x := torch.randn(length)), model(x))
    assert package.state_dict()["room"] == 6


def scalar(value):
    return torch.tensor(value)


EXACT = [
    lambda n: (n - 20) % 7,
    lambda n: (7 - n) // 3,
    lambda n: torch.div(9 - n, 4, rounding_mode="trunc") * -n,
    lambda n: torch.div(9 - n, scalar(4), rounding_mode="floor"),
    lambda n: ((n - 20) / scalar(7)).int(),
    lambda n: ((n - 20) / scalar(49) - 3).floor().long(),
    lambda n: (n * 41 / scalar(41) + n).ceil().long(),
    lambda n: torch.maximum(-n, n.float() - 15).long(),
    lambda n: torch.sub(torch.minimum(n, scalar(9)), n, alpha=2)[None],
    lambda n: torch.arange(n).max() * 3,
]
ROUNDED = [
    lambda n: (n * 0.7).long(),
    lambda n: (n / scalar(3) * 3).ceil().long(),
    lambda n: (n / scalar(3) + n / scalar(7)).floor().long(),
    lambda n: (n / scalar(3) + 2**23).ceil().long(),
    lambda n: (n.float() + 2**24).long(),
    lambda n: (n.half() * 201).long(),
    lambda n: n.to(torch.uint8) * 20,
    lambda n: n.int() * 2**28,
    lambda n: n // -4,
    lambda n: (n * 6364136223846793005 + 1) % 1000,
    lambda n: n.float().view(torch.int32),
    lambda n: torch.arange(2 * n, dtype=torch.int32).view(torch.int64).max(),
    lambda n: (torch.arange(n) + 2**32).int().long().max(),
    lambda n: (n > 9) + (n > 5),
]


@pytest.mark.parametrize("function", [*EXACT, *ROUNDED])
def test_the_value_is_eagers(function, tmp_path):
    def model(x):
        return x * 2, function(scalar(len(x))).item()

    package = compiled(model, (torch.randn(10),), tmp_path, "cpu", ({0: dim(low=2, high=60)},), validate=False)
    assert any(reads(tmp_path, "cpu")) == (function in ROUNDED)
    for x in map(torch.zeros, range(2, 61)):
        assert package(x)[1] == model(x)[1]


def test_a_size_too_large_for_float32_is_read(tmp_path):
    def model(x):
        return x.sum(), (scalar(len(x) * 2**18 + 1) / scalar(3)).ceil().long().item()

    package = compiled(model, (torch.randn(10),), tmp_path, "cpu", ({0: dim(low=2, high=400)},), validate=False)
    assert reads(tmp_path, "cpu") == [0, 1]
    for x in map(torch.zeros, range(2, 401)):
        assert package(x)[1] == model(x)[1]


def test_an_if_on_an_integer_asks_only_whether_it_is_zero(tmp_path):
    def model(x):
        return x * 2 if (x > 0).sum() else x - 1

    package = compiled(model, (torch.ones(5),), tmp_path, "cpu")
    agree(package(x := torch.tensor([1.0, -1, 0, 2, 0])), x * 2)
    with pytest.raises(ingot.InputError, match="as at export"):
        package(-x.abs())


def test_a_guard_on_many_roundings_has_a_short_text(tmp_path):
    def model(x):
        length = len(x)
        for _ in range(40):
            length = int(length * 0.97 + 1)
        return x * 2 if length > 30 else x - 1

    package = compiled(model, (torch.randn(100),), tmp_path, "cpu", ({0: dim(low=2, high=200)},))
    for length in (2, 50, 200):
        agree(package(x := torch.randn(length)), model(x))
