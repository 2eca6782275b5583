import re
import subprocess

import pytest
import safetensors
import torch
import torch.nn.functional as F
import triton
from decomposing import check, check_exported, check_lowered, decomposed, exported
from exporting import plan_of
from launched import launched
from torch import special
from torch.export import Dim

import ingot


def test_int_mm():
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in [(150, 200), (200, 40)])
    check_lowered(torch._int_mm, a, b)


@pytest.mark.parametrize("by_line", [False, True])
def test_scaled_mm(by_line, device, tmp_path):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8 matmuls")
    a, b = torch.randn(150, 160).to(torch.float8_e4m3fn), torch.randn(48, 160).to(torch.float8_e5m2).t()
    scale_a, scale_b = (torch.rand(shape if by_line else ()) for shape in [(150, 1), (1, 48)])
    given = a, b, scale_a, scale_b, torch.randn(48, dtype=torch.bfloat16)

    def model(*args):
        return torch._scaled_mm(*args, out_dtype=torch.bfloat16).relu()

    expected = ((a.float() * scale_a) @ (b.float() * scale_b) + given[4]).bfloat16().relu()
    torch.testing.assert_close(exported(model, given, None, device, tmp_path)(*given), expected, rtol=0.016, atol=0.01)
    assert [name.partition("_")[0] for name in launched(tmp_path, device)] == ["matmul"]


def test_grouped_mm():
    a, b = torch.randn(200, 40), torch.randn(5, 72, 40).mT
    counts = [3, 0, 130, 64, 3]
    got = decomposed(torch._grouped_mm, a, b, torch.tensor(counts).cumsum(0).int())
    torch.testing.assert_close(got, torch.cat([rows @ w for rows, w in zip(a.split(counts), b)]), rtol=1e-4, atol=1e-4)


def test_exported_scaled_and_grouped_matmuls(device, tmp_path):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8 matmuls")

    def multiply(a, w, scale, ends):
        left, right = a.to(torch.float8_e4m3fn), w[0].to(torch.float8_e4m3fn).t()
        scaled = torch._scaled_mm(left, right, scale, torch.ones_like(w[:1, :, 0]).float(), out_dtype=torch.bfloat16)
        return scaled, torch._grouped_mm(a, w.mT, ends)

    # Small whole numbers make every sum exact.
    a, w = (torch.randint(-2, 3, shape).bfloat16() for shape in [(200, 160), (3, 144, 160)])
    inputs = a, w, torch.rand(200, 1), torch.tensor([70, 70, 200], dtype=torch.int32)
    scaled, grouped = exported(multiply, inputs, None, device, tmp_path)(*inputs)
    torch.testing.assert_close(scaled, (a.float() @ w[0].float().T * inputs[2]).bfloat16())
    torch.testing.assert_close(grouped, torch.cat([a[:70] @ w[0].T, a[70:] @ w[2].T]))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_both_halves_of_a_pair_of_eight_bit_floats_are_their_own(device, tmp_path, dtype):
    """At this size a thread converts two elements."""

    def model(x):
        return x.to(dtype).view(torch.uint8) | 3

    x = torch.randn(32_000).bfloat16() * 50
    assert torch.equal(exported(model, (x,), None, device, tmp_path)(x), model(x))
    ingot.export(model, (x,), path := tmp_path / "gpu.ingot", targets=["sm_90"], tune=False, validate=False)
    (kernel,) = plan_of(path, "sm_90")["kernels"]
    with safetensors.safe_open(path, "np") as package:
        (cubin := tmp_path / "k.cubin").write_bytes(package.get_tensor(f"__ingot__/kernel/{kernel['binary']}"))
    listing = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", cubin], text=True)
    assert re.findall(r"E\dM\d\S+MERGE_C .*, (\w+) ;", listing) == ["RZ"]


def test_recurrent_cells():
    x, h, c = torch.randn(3, 5, 4)
    lstm, gru = torch.nn.LSTMCell(4, 4).requires_grad_(False), torch.nn.GRUCell(4, 4).requires_grad_(False)

    def fused(op, cell, state):
        return decomposed(op, x @ cell.weight_ih.T, h @ cell.weight_hh.T, state, cell.bias_ih, cell.bias_hh)

    torch.testing.assert_close(fused(torch.ops.aten._thnn_fused_lstm_cell, lstm, c)[:2], lstm(x, (h, c)))
    torch.testing.assert_close(fused(torch.ops.aten._thnn_fused_gru_cell, gru, h)[0], gru(x, h))


def test_polynomials():
    x, n = torch.randn(50, 1).double(), torch.arange(-1, 9)
    for name in (name for name in dir(special) if "polynomial" in name):
        check(getattr(special, name), x, n, tolerance=1e-9)
        check(getattr(special, name), x, 3, tolerance=1e-9)


def test_bessel_k():
    x = torch.cat([torch.randn(200).double().mul(3).exp(), torch.tensor([0, -1, 1e-9, torch.inf])])
    for name in (name for name in dir(special) if "bessel_k" in name):
        check(getattr(special, name), x, tolerance=1e-10)


def test_normal_has_its_mean_and_deviation():
    full = torch.full((20000,), 3.0)
    for args in [(full, 3.0), (3.0, full), (full, full[:1]), (3.0, 3.0, full.shape)]:
        std, mean = torch.std_mean(decomposed(torch.normal, *args))
        assert abs(std - 3) < 0.1 and abs(mean - 3) < 0.1


def test_rrelu_draws_a_slope_for_each_negative_value():
    x = torch.randn(4000)
    check(F.rrelu, x)
    slopes = decomposed(F.rrelu, x, 0.2, 0.4, training=True) / x
    assert (slopes[x > 0] == 1).all()
    torch.testing.assert_close(
        slopes[x < 0].quantile(torch.tensor([0, 0.5, 1])), torch.tensor([0.2, 0.3, 0.4]), rtol=0, atol=0.01
    )


def test_small_matmuls():
    check(torch.addbmm, torch.randn(5), torch.randn(3, 4, 6), torch.randn(3, 6, 5), beta=0.5, alpha=2)
    check(torch._addmm_activation, torch.randn(5), torch.randn(4, 6), torch.randn(6, 5))
    check(F.bilinear, torch.randn(7, 3), torch.randn(7, 4), torch.randn(5, 3, 4), torch.randn(5))


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, torch.inf])
def test_distances(p):
    check(torch.cdist, torch.randn(2, 1, 5, 3), torch.randn(3, 4, 3), p)
    for rows in (1, 2, 37):
        check(torch.pdist, torch.randn(rows, 3), p)


@pytest.mark.parametrize(
    "function", [torch.angle, torch.digamma, special.i0e, special.i1e, special.spherical_bessel_j0]
)
def test_special_functions(function):
    edges = torch.tensor([0.0, -0.0, 1, -3, 499, 501, -4000.5, torch.nan])
    check(function, torch.cat([torch.randn(300).double() * 9, edges]), tolerance=1e-10)


def test_inverse_normal_and_zeta():
    tails = torch.tensor([0, 1, 0.5, -1, 2, 1e-30, 1e-300], dtype=torch.float64)
    check(special.ndtri, torch.cat([torch.rand(300).double(), tails]), tolerance=1e-12)
    x = torch.randn(300).double() * 5
    for n in range(4):
        check(torch.polygamma, n, x, tolerance=1e-7)
    edges = torch.tensor([0.0, -1, -100, 0.5, -2.5, 1, 3, torch.inf, -torch.inf, torch.nan])
    for n in range(4):
        check(torch.polygamma, n, edges, tolerance=1e-4)
    check(special.zeta, edges[:, None], edges, tolerance=1e-4)
    check(
        special.zeta,
        torch.tensor([0.5, 1, 2, 2.5, 3, 20]).double()[:, None],
        F.pad(x, [0, 1], value=-2),
        tolerance=1e-9,
    )


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_integer_functions(dtype):
    a, b = torch.randint(-11, 12, (40, 1), dtype=dtype), torch.randint(-11, 12, (30,), dtype=dtype)
    for function in (torch.gcd, torch.lcm):
        check(function, a, b)
    check_lowered(torch.pow, a, b)
    check_lowered(torch.pow, 3, b.abs())


@pytest.mark.parametrize(("count", "replacement"), [(1, False), (2, False), (3, True)])
def test_multinomial_follows_the_weights(count, replacement):
    weights = torch.tensor([0, 1, 0, 3, 6.0, 0])
    draws = decomposed(torch.multinomial, weights.expand(5000, 6), count, replacement)
    assert draws.shape == (5000, count)
    assert (weights[draws] > 0).all()
    torch.testing.assert_close(torch.bincount(draws[:, 0], minlength=6) / 5000, weights / 10, rtol=0, atol=0.03)
    assert count == 1 or bool((draws[:, 0] == draws[:, 1]).any()) == replacement


def test_exported_random_ops_draw_afresh(device, tmp_path):
    def draw(x):
        return (
            torch.randperm(x.shape[0], device=x.device),
            torch.multinomial(x, 2),
            torch.multinomial(x, 5, replacement=True),
            torch.empty_like(x).uniform_(2, 3),
        )

    weights = torch.tensor([0, 1, 3.0]).repeat(2000, 1)
    model = exported(draw, (weights[:9],), ({0: Dim("n", min=1, max=2048)},), device, tmp_path)
    order, pairs, repeated, uniform = first = model(weights)
    assert not any(map(torch.equal, first, model(weights)))
    assert torch.equal(order.sort().values, torch.arange(2000))
    assert (pairs.sum(1) == 3).all()
    assert abs(repeated.float().mean() - 1.75) < 0.03
    assert 2 <= uniform.min() < 2.01 and 2.99 < uniform.max() < 3


def test_exported_at_dynamic_sizes(device, tmp_path):
    def compute(x, a, b):
        return (
            torch.pdist(x),
            x[:, :1].norm(dim=-1),
            torch.digamma(x),
            special.ndtri(x.sigmoid()),
            torch._int_mm(a, b),
            torch.gcd(a, b[:, 0]),
        )

    def small(*shape):
        return torch.randint(-99, 99, shape, dtype=torch.int8)

    inputs = [(torch.randn(n, 3), small(n, 32), small(32, 16)) for n in (20, 3, 150)]
    n = Dim("n", min=3, max=256)
    check_exported(compute, inputs, ({0: n}, {0: n}, None), device, tmp_path, tolerance=1e-4)
