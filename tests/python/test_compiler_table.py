"""The table of ops against eager, where the OpInfo sweep does not reach: other sizes, settings, overloads and ops."""

import math

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from against_eager import check_ir, check_package
from exporting import dim
from interpreting import interpreted
from torch.fx.experimental.proxy_tensor import make_fx

aten = torch.ops.aten
SIDES = ({2: dim("h", 4, 160), 3: dim("w", 4, 160)},)


def images(*sides):
    return [(torch.randn(1, 2, h, w),) for h, w in sides]


def test_resizing_finds_the_pixels_that_eager_does(tmp_path, device):
    def model(x):
        return [F.interpolate(x, scale_factor=1.2, mode=mode) for mode in ("nearest", "nearest-exact", "bilinear")]

    # A side of 4 stays 4, which some of eager's kernels take for a factor of 1.
    check_package(model, images((10, 15), (4, 10), (4, 4), (4, 150)), tmp_path, device, SIDES, 1e-4)


@pytest.mark.parametrize("sides", [(14,), (14, 13), (14, 30), (12, 13, 14), (12, 13, 30)])
@pytest.mark.parametrize("factor", [1.05, 2.05])
def test_resizing_by_a_factor_that_the_sizes_do_not_show(tmp_path, device, sides, factor):
    linear = ("linear", "bilinear", "trilinear")[len(sides) - 1]

    def resized(x):
        return torch.cat([F.interpolate(x, scale_factor=factor, mode=m) for m in ("nearest", "nearest-exact", linear)])

    x = torch.randn(1, 2, *sides, device=device)
    check_package(resized, [(x,)], tmp_path, device, None, 1e-4)
    check_package(*gradient_of(resized, x), tmp_path, device, None, 1e-4)


def test_pooling_at_any_size(tmp_path, device):
    def model(x):
        averages = F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), F.adaptive_avg_pool2d(x, (3, 7))
        return *averages, *F.adaptive_max_pool2d(x, (5, 2), return_indices=True)

    check_package(model, images((10, 15), (4, 5), (31, 14)), tmp_path, device, SIDES)


def gradient_of(function, x):
    def gradient(x, weights):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x), x, weights)

    weights = torch.randn_like(function(x))
    return make_fx(gradient)(x, weights), [(x, weights)]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool2d(x, (3, 2), (2, 1), (1, 0), (2, 1), ceil_mode=True),
        lambda x: F.avg_pool2d(x, 6, 2, 2, ceil_mode=True),
        lambda x: F.adaptive_avg_pool2d(x, (4, 13)),
        lambda x: F.adaptive_max_pool2d(x, (4, 13)),
        lambda x: F.interpolate(x, scale_factor=(2, 1.05)),
        lambda x: F.interpolate(x, (5, 14), mode="bicubic"),
        lambda x: F.pad(x, (2, -1, 0, 3), "replicate"),
        lambda x: F.cross_entropy(x, torch.arange(99).view(1, 9, 11) % 3, torch.tensor([2.0, 1.0]), ignore_index=2),
        lambda x: torch.zeros(20).masked_scatter(torch.arange(20) % 3 == 0, x),
    ],
)
def test_gradients(function):
    check_ir(*gradient_of(function, torch.randn(1, 2, 9, 11)))


@pytest.mark.parametrize("function", [torch.det, lambda x: torch.slogdet(x.mT)[1]])
def test_the_gradient_of_a_determinant(function):
    check_ir(*gradient_of(function, torch.randn(2, 3, 3) + 2 * torch.eye(3)), tolerance=1e-4)


def test_a_nan_spreads_only_to_the_samples_that_touch_it():
    def model(x, grid):
        return [F.grid_sample(x, grid, mode, align_corners=False) for mode in ("bilinear", "nearest", "bicubic")]

    x = torch.randn(1, 2, 8, 8)
    x[..., 0, 0] = math.nan
    check_ir(model, [(x, torch.rand(1, 6, 6, 2) * 3 - 1.5)])


def test_the_labels_of_a_row_end_at_minus_one():
    labels = torch.tensor([[3, 1, -1, 2], [-1, 0, 0, 0], [0, 1, 2, 2]])
    check_ir(lambda x, y: F.multilabel_margin_loss(x, y, reduction="none"), [(torch.randn(3, 4), labels)])


@pytest.mark.parametrize("optimizer", ["adam", "clip"])
def test_foreach_ops(tmp_path, device, optimizer):
    def adam(weights, gradients, moments):
        torch._foreach_lerp_(moments, gradients, 0.1)
        scales = torch._foreach_sqrt(torch._foreach_addcmul(torch._foreach_abs(moments), gradients, gradients, 0.5))
        torch._foreach_addcdiv_(weights, moments, torch._foreach_maximum(scales, 0.5), [-0.1, -0.2])
        torch._foreach_zero_(gradients)
        return scales

    def clip(weights, gradients, moments):
        norms = torch._foreach_norm(gradients)
        # On a GPU a tensor that is listed twice is a race in eager.
        torch._foreach_div_([*gradients, *gradients[: device == "cpu"]], torch.stack(norms).norm())
        torch._foreach_copy_(moments, torch._foreach_pow(2.0, weights))
        return norms

    calls = [[[torch.randn(3, 4), torch.randn(5)] for _ in range(3)]]
    check_package({"adam": adam, "clip": clip}[optimizer], calls, tmp_path, device)


def test_complex_numbers():
    def model(z, w, x):
        z[0].conj().mul_(2 + 1j)
        moved = torch.cat([z, x]).flip(0).index_select(1, torch.tensor([3, 0])), torch.where(x > 0, z, 1j), z.sum(0)
        return z / w, (x * 1j).exp(), z * w.conj(), w.conj().imag, w.conj(), 1 - z, z.norm(dim=-1), *moved

    check_ir(model, [(*torch.randn(2, 3, 4, dtype=torch.complex64), torch.randn(3, 4))])


def test_results_that_go_into_a_given_tensor():
    def model(x, wide, order):
        grown, values = x.new_empty(0), x.new_empty(0)
        torch.cat([x, x], out=grown)
        torch.sort(x, out=(values, order))
        torch.logspace(0, 1, 5, out=wide[0])
        return grown, values, torch.arange(5, out=wide[1]) / 3, aten.resize(x, [2, 2]), torch.slice_copy(x, 0, 1)

    check_ir(model, [(torch.randn(6), torch.zeros(2, 5).double(), torch.zeros(6).long())], tolerance=1e-12)


def test_values_that_are_quantised():
    def model(x, scales, zeros):
        ops, kind = torch.ops.quantized_decomposed, (-128, 127, torch.int8)
        whole, rows = ops.quantize_per_tensor(x, 0.25, 3, *kind), ops.quantize_per_channel(x, scales, zeros, 0, *kind)
        return (
            whole,
            rows,
            ops.dequantize_per_tensor(whole, 0.25, 3, *kind),
            ops.dequantize_per_channel(rows, scales, zeros, 0, *kind),
        )

    check_ir(model, [(torch.randint(-400, 400, (3, 20)) / 8, torch.rand(3) + 0.1, torch.tensor([0, -4, 9]))])


def batch_norm_backward(x, g):
    weight, mean, inverse = x[0].abs(), x.mean(0), x.var(0, correction=0).rsqrt()
    return aten.native_batch_norm_backward(g, x, weight, None, None, mean, inverse, True, 0.0, [True] * 3)


@pytest.mark.parametrize(
    "model",
    [
        lambda x, g: (aten.silu_backward(g, x), aten.mish_backward(g, x), aten.softshrink(x, 0.5)),
        lambda x, g: aten.binary_cross_entropy_backward(g, x.clamp(0, 1), g.sigmoid(), None, 0),
        lambda x, g: aten.soft_margin_loss_backward(g, x, g.sign(), 0),
        lambda x, g: aten.reflection_pad1d_backward(g, x[:, :4], [3, -1]),
        lambda x, g: aten._euclidean_dist(x, g),
        lambda x, g: F.affine_grid(x.view(4, 2, 3), [4, 1, 3, 5], align_corners=False),
        lambda x, g: aten._native_batch_norm_legit_functional(x, g[0], g[1], g[2], g[3].abs(), True, 0.1, 1e-5),
        lambda x, g: F.batch_norm(x, g[0], g[1].abs(), g[2], g[3]),
        lambda x, g: aten._batch_norm_no_update(x[..., None], g[0], g[1], g[2], g[3].abs(), 0.1, 1e-5)[0],
        lambda x, g: aten._batch_norm_with_update(x[..., None], g[0], g[1], g[2], g[3], 0.1, 1e-5)[0],
        lambda x, g: (torch._weight_norm(x, g[:, :1], 0), torch.isin(x, 1.0), torch.isin(3.0, x, invert=True)),
        batch_norm_backward,
    ],
)
def test_ops_that_opinfo_lacks(model):
    x = torch.tensor([0.0, -0.0, 1, -1, 0.5, -0.5, 3, -3, 20, -20, 90, -90]).repeat(2)[torch.randperm(24)].view(4, 6)
    check_ir(model, [(x, torch.randn(4, 6))], tolerance=1e-4)


def test_the_gradient_of_rms_norm():
    def fused(x, weight, g):
        inverse = (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        return aten._fused_rms_norm_backward(g, x, [6], inverse, weight, [True, True])

    x, weight, g = torch.randn(4, 6), torch.randn(6), torch.randn(4, 6)
    expected = torch.func.vjp(lambda x, weight: F.rms_norm(x, [6], weight, 1e-5), x, weight)[1](g)
    torch.testing.assert_close(interpreted(fused, (x, weight, g))(x, weight, g), list(expected))


def test_the_parameters_of_a_quantisation_and_packed_rows():
    def model(x, packed):
        chosen = torch.ops.quantized_decomposed.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8)
        return *chosen, torch.ops.quantized.embedding_bag_byte_unpack(packed)

    packed = torch.ops.quantized.embedding_bag_byte_prepack(torch.randn(5, 7))
    check_ir(model, [(x, packed) for x in (torch.randn(3, 9), torch.rand(3, 9), torch.zeros(3, 9))])
