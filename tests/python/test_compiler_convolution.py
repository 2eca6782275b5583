"""Convolutions and their gradients, in the interpreter and as kernels, against PyTorch."""

import pytest
import torch
from exporting import agree, compiled, dim
from interpreting import interpreted
from launched import launched
from torch import nn
from torch.nn import functional

aten = torch.ops.aten

LAYERS = {
    "by tap": lambda: nn.Conv2d(18, 5, 3, padding=1),
    "few channels": lambda: nn.Conv2d(3, 7, (3, 2), stride=(2, 1), padding=(0, 2), dilation=(1, 2), bias=False),
    "groups": lambda: nn.Conv1d(32, 6, 3, stride=3, padding=2, dilation=2, groups=2),
    "volume": lambda: nn.Conv3d(4, 5, (2, 1, 3), stride=(1, 2, 1), padding=(1, 0, 1)),
    "transposed": lambda: nn.ConvTranspose2d(32, 6, 3, (2, 3), 1, (1, 2), groups=2, dilation=(2, 1)),
    "depthwise": lambda: nn.Conv2d(5, 10, (3, 4), padding=2, groups=5),
    "depthwise transposed": lambda: nn.ConvTranspose1d(3, 3, 3, 2, 1, groups=3),
    "pointwise": lambda: nn.Conv2d(9, 4, 1),
}


@pytest.fixture(autouse=True)
def _no_tf32():
    before, torch.backends.cudnn.conv.fp32_precision = torch.backends.cudnn.conv.fp32_precision, "ieee"
    yield
    torch.backends.cudnn.conv.fp32_precision = before


def image(layer, batch, length, device="cpu"):
    return torch.randn(batch, layer.in_channels, *[4] * (len(layer.kernel_size) - 1), length, device=device)


@pytest.mark.parametrize("name", LAYERS)
def test_a_convolution_gives_pytorchs_result_at_any_size(tmp_path, device, name):
    layer = LAYERS[name]().to(device).requires_grad_(False)
    shapes = ({0: dim("batch", 0, 9), len(layer.kernel_size) + 1: dim("length", 2, 40)},)
    package = compiled(layer, (image(layer, 2, 6, device),), tmp_path, device, shapes, validate=False)
    for batch, length in ((3, 19), (1, 2), (0, 5)):
        agree(package(x := image(layer, batch, length, device)), layer(x))


@pytest.mark.parametrize("name", ["few channels", "groups", "transposed"])
def test_the_interpreter_gives_pytorchs_convolution(name):
    layer = LAYERS[name]().requires_grad_(False)
    agree(interpreted(layer, (x := image(layer, 2, 5),))(x), [layer(x)])


@pytest.mark.parametrize("name", ["by tap", "groups", "transposed", "depthwise"])
def test_the_gradients_are_pytorchs(tmp_path, device, name):
    layer = LAYERS[name]().to(device).requires_grad_(False)
    options = layer.stride, layer.padding, layer.dilation, layer.transposed, layer.output_padding, layer.groups

    def gradients(grad, x):
        return aten.convolution_backward(grad, x, layer.weight, [layer.out_channels], *options, [True] * 3)

    def example(batch):
        x = image(layer, batch, 8, device)
        return torch.randn_like(layer(x)), x

    package = compiled(gradients, example(2), tmp_path, device, ({0: (n := dim(high=40))}, {0: n}), validate=False)
    for batch in (1, 17):
        agree(package(*(given := example(batch))), gradients(*given), 1e-3)


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_batch_norm_the_residual_and_relu_ride_in_the_convolution(tmp_path, device, layout):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(16, 24, 1, bias=False), nn.Conv2d(24, 16, 3, padding=1, bias=False)
            self.norms = nn.ModuleList(nn.BatchNorm2d(channels) for channels in (24, 16))
            for norm in self.norms:
                for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                    values.data.uniform_(0.5, 1.5)

        def forward(self, x):
            return functional.relu(x + self.norms[1](self.second(self.norms[0](self.first(x)).relu())))

    def example(batch):
        return torch.randn(batch, 16, 5, 7, device=device).bfloat16().contiguous(memory_format=layout)

    model = Block().eval().to(device, torch.bfloat16, memory_format=layout).requires_grad_(False)
    package = compiled(model, (example(2),), tmp_path, device, ({0: dim(high=3)},), validate=False)
    kinds = [name.partition("_")[0] for name in launched(tmp_path, device)]
    assert kinds == ["tiled"] * (layout == torch.contiguous_format) + ["matmul", "convolution"]
    agree(package(x := example(3)).float(), model.float()(x.float()), 0.03)


def test_integers_and_doubles_are_convolved_in_their_own_dtype(tmp_path):
    def model(x, w):
        return functional.conv1d(x, w, padding=1), functional.conv1d(x.double() / 2**40, w.double(), stride=2)

    x, w = torch.randint(-(2**40), 2**40, (2, 5, 9)), torch.randint(-9, 9, (4, 5, 3))
    whole, real = compiled(model, (x, w), tmp_path, "cpu", validate=False)(x, w)
    assert torch.equal(whole, model(x, w)[0])
    agree(real, model(x, w)[1], 1e-12)
