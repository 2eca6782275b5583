"""What depends only on weights is computed at load, and follows the weights."""

import pytest
import torch
from exporting import agree, compiled, dim, variants
from torch import nn
from user_kernels import scale


class Derived(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.gain = nn.Parameter(torch.randn(8, 6)), nn.Parameter(torch.rand(8) + 1)
        self.low, self.high = nn.Parameter(torch.randn(8, 2)), nn.Parameter(torch.randn(2, 6))

    def forward(self, x):
        weight = (self.weight + self.low @ self.high).T / self.gain
        scratch = self.gain.cumsum(0).sqrt()
        return x @ weight + x @ weight.sin(), scale(scratch, x.sum().item(), out=scratch), self.gain * 2


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.usefixtures("opaque_kernels")
def test_folded_weights_follow_updates(tmp_path, device, separate):
    model, x = Derived().to(device).requires_grad_(False), torch.randn(3, 6, device=device)

    def expected(model):
        weight = (model.weight + model.low @ model.high).T / model.gain
        return x @ (weight + weight.sin()), model.gain.cumsum(0).sqrt() * x.sum(), model.gain * 2

    options = {"weights": tmp_path / "w.safetensors"} if separate else {}
    package = compiled(model, (x,), tmp_path, device, ({0: dim("n", 0)},), **options)
    assert not any("sin" in step["name"] or "cumsum" in step["name"] for step in variants(tmp_path, device)[0]["steps"])
    for _ in range(2):
        agree(package(x), expected(model))
    model.gain.add_(1)
    package.update_weights({"gain": model.gain})
    agree(package(x), expected(model))
    other = Derived().to(device).requires_grad_(False)
    package.update_weights(other.state_dict())
    agree(package(x), expected(other))


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(4))

    def read(self, x):
        return x * self.total.sqrt()

    def add(self, x):
        self.total.add_(x)


def test_what_another_entry_writes_is_not_folded(tmp_path, device):
    model, x = Tally().to(device), torch.rand(4, device=device)
    package = compiled({"read": model.read, "add": model.add}, {"read": (x,), "add": (x,)}, tmp_path, device)
    package.add(x)
    agree(package.read(x), x * (1 + x).sqrt())


def test_lstm(tmp_path, device):
    model = nn.LSTM(4, 6).to(device).requires_grad_(False)
    with torch.backends.cudnn.flags(enabled=False):
        package = compiled(model, (torch.randn(3, 5, 4, device=device),), tmp_path, device, ({1: dim()},))
        for batch in (1, 7):
            x = torch.randn(3, batch, 4, device=device)
            agree(package(x), model(x))
