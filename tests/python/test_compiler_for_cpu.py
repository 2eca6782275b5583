"""A package for the CPU device alone has its weights packed at load, and reads its windows in whole lines."""

import pytest
import torch
from exporting import agree, compiled, dim, kernels, variants
from torch import nn
from torch.nn import functional

import ingot


def weight_bytes(model):
    return sum(weight.nbytes for weight in model.parameters())


class Rotated(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.gate, self.up = nn.Linear(200, 192), nn.Linear(192, 256), nn.Linear(192, 256)

    def forward(self, x):
        low, high = self.q(x).unflatten(1, (-1, 2, 32)).unbind(2)
        y = torch.cat([low - 2 * high, high + low], 2).flatten(1)
        return self.gate(y).relu() * self.up(y)


PACKED = {
    "wide": (lambda: nn.Linear(130, 1024), (130,)),
    "paired": (Rotated, (200,)),
    "convolution": (lambda: nn.Conv2d(40, 128, 3, padding=1), (40, 3, 2)),
    "groups": (lambda: nn.Conv1d(64, 256, 5, padding=2, groups=2), (64, 2)),
    "transposed": (lambda: nn.ConvTranspose1d(96, 128, 3, 2), (96, 1)),
}


@pytest.mark.parametrize("name", PACKED)
def test_packed_weights_give_pytorchs_result_before_and_after_an_update(tmp_path, name):
    make, sizes = PACKED[name]
    model = make().requires_grad_(False)
    package = compiled(model, (torch.randn(600, *sizes),), tmp_path, "cpu", [{0: dim(low=0, high=700)}], validate=False)
    assert package.stats()["weight_bytes"] > 1.9 * weight_bytes(model)
    for rows in (1, 0, 301):
        agree(package(x := torch.randn(rows, *sizes).relu()), model(x))
    other = make().requires_grad_(False)
    package.update_weights(other.state_dict())
    agree(package(x), other(x))


@pytest.mark.parametrize(("rows", "targets"), [(2, ["cpu"]), (64, ["cpu", "sm_80"])])
def test_few_rows_and_packages_for_a_gpu_too_hold_a_weight_once(tmp_path, rows, targets):
    model = nn.Linear(256, 256).requires_grad_(False)
    ingot.export(model, (torch.randn(rows, 256),), path := tmp_path / "model.ingot", targets=targets, tune=False)
    assert ingot.load(path, "cpu").stats()["weight_bytes"] == weight_bytes(model)


def test_a_weight_that_calls_write_is_read_as_it_then_is(tmp_path):
    class Learning(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", torch.randn(256, 256))

        def forward(self, x):
            y = x @ self.weight
            self.weight.mul_(0.5)
            return y

    package = compiled(model := Learning(), (x := torch.randn(32, 256),), tmp_path, "cpu")
    for _ in range(3):
        agree(package(x), model(x))


FEW_CHANNELS = {
    "stem": lambda: nn.Conv2d(3, 64, 7, 2, 3),
    "patches": lambda: nn.Conv2d(3, 8, 6, 6),
    "padded beyond its window": lambda: nn.Conv2d(5, 7, (2, 4), (1, 3), (1, 5), (2, 1)),
    "line": lambda: nn.Conv1d(2, 9, 9, 4, 1),
    "volume": lambda: nn.Conv3d(6, 5, (2, 1, 3), padding=1),
}


@pytest.mark.parametrize("name", FEW_CHANNELS)
def test_a_window_of_few_channels_is_one_line(tmp_path, name):
    layer = FEW_CHANNELS[name]().requires_grad_(False)
    rank = len(layer.kernel_size)

    def image(batch, length):
        return torch.randn(batch, *[7] * (rank - 1), length, layer.in_channels).movedim(-1, 1)

    shapes = [{0: dim("batch", 0, 9), rank + 1: dim("length", 7, 90)}]
    package = compiled(layer, (image(2, 20),), tmp_path, "cpu", shapes, validate=False)
    padding, _ = variants(tmp_path, "cpu")[0]["steps"]
    assert padding["name"].startswith(("tiled", "pointwise"))
    for batch, length in ((3, 41), (1, 7), (0, 9), (2, 90)):
        x = image(batch, length)
        x[:1, ..., -1], x[1:2, ..., 0] = torch.nan, torch.inf
        agree(package(x), layer.double()(x.double()).float())
        agree(package(x.contiguous()), package(x), 0)


def test_pooling_with_the_channels_last_takes_them_as_lines(tmp_path):
    def model(x):
        return functional.max_pool2d(x, 3, 2, 1)

    def image(height):
        return torch.randn(2, height, 9, 96).movedim(-1, 1)

    package = compiled(model, (image(6),), tmp_path, "cpu", [{2: dim(low=3, high=40)}], validate=False)
    assert kernels(tmp_path, "cpu")[0]["name"].startswith("tiled")
    for height in (3, 17):
        agree(package(x := image(height)), model(x), 0)
