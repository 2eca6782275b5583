import pytest
import torch
import torch.nn.functional as F
from decomposing import check, check_exported, check_lowered, decomposed, exported
from interpreting import interpreted
from torch.export import Dim

CASES = {
    "1-d": (F.conv1d, (2, 5, 37), (7, 5, 3), {"stride": 2, "padding": 3, "dilation": 2}),
    "stem": (F.conv2d, (2, 3, 19, 17), (20, 3, 7, 7), {"stride": 2, "padding": 3}),
    "wide": (F.conv2d, (2, 40, 9, 8), (70, 40, 3, 2), {"stride": (1, 2), "padding": (1, 0)}),
    "pointwise": (F.conv2d, (3, 16, 5, 5), (8, 16, 1, 1), {}),
    "grouped": (F.conv2d, (2, 51, 7, 7), (12, 17, 3, 3), {"groups": 3, "dilation": (2, 1)}),
    "depthwise": (F.conv2d, (2, 6, 11, 9), (12, 1, 3, 3), {"groups": 6, "padding": 1, "stride": 2}),
    "3-d": (F.conv3d, (2, 4, 5, 6, 7), (6, 4, 2, 3, 2), {"padding": (1, 0, 1), "stride": (2, 1, 2)}),
    "narrow 3-d": (F.conv3d, (2, 4, 5, 6, 7), (6, 2, 2, 3, 2), {"padding": 1, "groups": 2}),
    "transposed": (F.conv_transpose2d, (2, 32, 5, 4), (32, 3, 3, 4), {"stride": 2, "output_padding": 1, "groups": 2}),
    "narrow transposed": (F.conv_transpose1d, (2, 2, 9), (2, 3, 4), {"stride": 3, "padding": 2, "dilation": 2}),
    "no batch": (F.conv2d, (0, 3, 5, 5), (8, 3, 3, 3), {}),
}


@pytest.fixture(autouse=True)
def _exact_matmuls():
    before = torch.backends.cudnn.conv.fp32_precision
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    yield
    torch.backends.cudnn.conv.fp32_precision = before


@pytest.mark.parametrize("name", CASES)
def test_convolution(name):
    function, shape, filters, options = CASES[name]
    x, w = torch.randn(shape), torch.randn(filters)
    bias = torch.randn(function(x, w, **options).shape[1])
    check_lowered(function, x, w, bias, tolerance=1e-4, **options)
    if name in ("stem", "wide", "depthwise"):
        check_lowered(function, x.contiguous(memory_format=torch.channels_last), w, tolerance=1e-4, **options)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2e-2), (torch.float64, 1e-12), (torch.int64, 0)])
def test_convolution_types(dtype, tolerance):
    x, w = (torch.randn(shape).mul(2).to(dtype) for shape in [(2, 16, 6, 12), (8, 16, 3, 3)])
    check_lowered(F.conv2d, x[..., ::2], w, tolerance=tolerance, padding=1)


def test_tf32_operands_are_rounded_to_the_nearest():
    # Within its range, float16 has the same ten bits of fraction.
    x = torch.cat([torch.randn(500).sign() * (torch.rand(500) + 0.5), torch.tensor([0, torch.inf, torch.nan])])

    def copied(x):
        ones = x.new_ones(16, 1, 1)
        return torch.ops.ingot.convolve(x[None, None], ones, None, [1, 16, len(x)], [1], [0], [1], False, 1, True)[0, 0]

    torch.testing.assert_close(interpreted(copied, (x,))(x), [x.half().float()], rtol=0, atol=0, equal_nan=True)


def test_exported_on_tensor_cores(device, tmp_path):
    def layers(x, w):
        return F.conv2d(x, w, padding=1), F.conv2d(x.half(), w.half(), stride=2).float()

    torch.backends.cudnn.conv.fp32_precision = "tf32"
    x, w = torch.rand(2, 64, 14, 14), torch.rand(96, 64, 3, 3) / 100
    got, expected = exported(layers, (x, w), None, device, tmp_path)(x, w), layers(x, w)
    torch.testing.assert_close(got, expected, rtol=2e-3, atol=0)
    assert abs((got[0] / expected[0]).mean() - 1) < 1e-4


def test_convolution_refuses_other_channels():
    with pytest.raises(RuntimeError, match="expected 3 input channels, got 4"):
        decomposed(F.conv2d, torch.randn(1, 4, 5, 5), torch.randn(8, 3, 3, 3))


def test_adaptive_pooling():
    image, volume = torch.randn(2, 3, 23, 31), torch.randint(4, (2, 3, 7, 9, 8)).float()
    check_lowered(F.adaptive_avg_pool2d, image, (3, 4))
    check_lowered(F.adaptive_avg_pool2d, image.contiguous(memory_format=torch.channels_last), (3, 4))
    check_lowered(F.adaptive_avg_pool3d, volume[0], (3, 10, 5))
    check_lowered(F.adaptive_max_pool2d, image.masked_fill(image > 2.5, torch.nan), (3, 4), return_indices=True)
    check_lowered(F.adaptive_max_pool3d, volume, (3, 2, 5), return_indices=True)


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_wide_average_pooling(ceil_mode):
    for options in [{}, {"count_include_pad": False}, {"divisor_override": 5}]:
        check_lowered(F.avg_pool2d, torch.randn(2, 3, 20, 17), (7, 6), (3, 5), (2, 3), ceil_mode, **options)
        check_lowered(F.avg_pool3d, torch.randn(2, 8, 7, 9), 3, 2, 1, ceil_mode, **options)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("align_corners", [False, True])
def test_antialiased_resize(mode, align_corners):
    for size in [{"size": (5, 30)}, {"size": (1, 4)}, {"scale_factor": 0.37}]:
        options = {"mode": mode, "align_corners": align_corners, "antialias": True}
        check(F.interpolate, torch.randn(2, 3, 23, 17), **size, **options, tolerance=2e-5)
    x = torch.randn(1, 2, 12, 9)
    x[0, 0, 5, 4], x[0, 1, 0, 0] = torch.nan, torch.inf
    for size in [{"size": (6, 18)}, {"size": (12, 3)}, {"scale_factor": (1.05, 0.5)}]:
        check_lowered(F.interpolate, x, **size, **options, tolerance=2e-5)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_sampling_a_volume(padding):
    x, grid = torch.randn(2, 3, 4, 1, 6), torch.randn(2, 5, 4, 3, 3) * 1.5
    for mode in ("bilinear", "nearest"):
        for align_corners in (False, True):
            check_lowered(F.grid_sample, x, grid, mode, padding, align_corners)


def test_exported_at_dynamic_sizes(device, tmp_path):
    def network(x, stem, wide, depthwise, up):
        x = F.conv2d(x, stem, stride=2, padding=1).relu()
        x = F.conv2d(F.conv2d(x, wide, padding=1), depthwise, padding=1, groups=16)
        return F.conv_transpose2d(x, up, stride=2), F.adaptive_avg_pool2d(x, (2, 3)), F.adaptive_max_pool2d(x, 2)

    filters = [torch.randn(shape) / 4 for shape in [(16, 3, 3, 3), (16, 16, 3, 3), (16, 1, 3, 3), (16, 4, 2, 2)]]
    inputs = [(torch.randn(n, 3, h, w), *filters) for n, h, w in [(2, 12, 16), (1, 5, 33), (3, 21, 7), (0, 8, 8)]]
    sizes = {0: Dim("batch", max=8), 2: Dim("height", min=4, max=64), 3: Dim("width", min=4, max=64)}
    check_exported(network, inputs, (sizes, None, None, None, None), device, tmp_path, tolerance=1e-4)
