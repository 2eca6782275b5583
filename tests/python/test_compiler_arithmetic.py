"""Arithmetic under the compiler, on the values at which other compilers part from eager."""

import math

import interpreting
import pytest
import torch
import torch.nn.functional as F
from against_eager import EDGES, check_ir, check_package, package
from exporting import dim

import ingot


def pairs(values, dtype=None):
    return [grid.clone() for grid in torch.meshgrid(*[torch.tensor(values, dtype=dtype)] * 2, indexing="ij")]


def test_float_floor_division_is_exact(tmp_path, device):
    def model(a, b):
        return a // b, a % b, torch.div(a, b, rounding_mode="trunc"), a // 41, a // 0.1

    finite = [value for value in EDGES if value == 0 or 1e-30 < abs(value) < 1e30]
    check_package(model, [pairs([*finite, math.inf, math.nan])], tmp_path, device, tolerance=0)


@pytest.mark.parametrize("shapes", [None, ({0: dim(high=100_000)},)], ids=["fixed", "dynamic"])
def test_int64_positions_do_not_wrap_at_32_bits(tmp_path, device, shapes):
    def model(tokens):
        place = torch.arange(tokens.shape[0], device=tokens.device)
        return (place * 1_000_003 + tokens) % 4099, place * place % 1_000_003, place * 2654435761 // 7

    lengths = (64, 1, 50_000) if shapes else (50_000,)
    check_package(model, [(torch.randint(50_000, (n,)),) for n in lengths], tmp_path, device, shapes)


def test_a_cast_always_rounds(tmp_path, device):
    def model(x):
        return x - x.bfloat16().float(), x - x.half().float(), x.bfloat16() * 3 > 3 * x

    check_package(model, [(torch.randn(100) * 100,)], tmp_path, device, tolerance=0)


def test_a_negative_float_wraps_as_a_byte(tmp_path, device):
    check_package(lambda x: x.to(torch.uint8), [(torch.tensor([-1.0, -200.5, 0.9, 300.0]),)], tmp_path, device)


def test_any_of_bytes_is_a_byte(tmp_path, device):
    def model(mask):
        return mask.any(1), mask.any(1) * 255, mask.all(0)

    calls = [((torch.rand(n, 6) > 0.85).to(torch.uint8) * 7,) for n in (8, 1, 100)]
    check_package(model, calls, tmp_path, device, ({0: dim(high=999)},))


def test_a_running_sum_sees_a_broadcast_bias(tmp_path, device):
    calls = [(torch.randn(1, n, 16), torch.randn(16)) for n in (300, 7, 2000)]
    check_package(lambda x, bias: (x + bias).cumsum(1), calls, tmp_path, device, ({1: dim(low=2)}, None), 1e-3)


def test_integers_divide_as_in_python(tmp_path, device):
    def model(a, b):
        return a // b, a % b, a.fmod(b), torch.div(a, b, rounding_mode="trunc")

    check_package(model, [pairs([1, -1, 2, -7, 41, 2**31, 2**53 + 1, 2**63 - 1, 1 - 2**63])], tmp_path, device)


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_the_cpu_refuses_to_divide_an_integer_by_zero(tmp_path, divide):
    a, good, bad = torch.tensor([7, 8]), torch.tensor([1, 2]), torch.tensor([1, 0])
    with pytest.raises(RuntimeError, match="ZeroDivision"):
        divide(a, bad)
    model = package(lambda a, b: divide(a, b), (a, good), tmp_path, "cpu")
    with pytest.raises(ingot.Error, match=r"arithmetic.py:\d+: \w+: an integer is divided by zero"):
        model(a, bad)
    check_ir(lambda a: divide(a, 0), [(a[:0],)])


def test_a_gpu_may_mask_a_division_by_zero(tmp_path, gpu):
    calls = [(torch.tensor([7, 8]), torch.tensor([2, 0]))]
    check_package(lambda a, b: torch.where(b != 0, a // b, -1), calls, tmp_path, gpu)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_integer_powers(dtype):
    check_ir(
        lambda a, b: (a**b, 2 ** b.abs(), 3 ** b.abs(), a**5), [pairs([0, 1, -1, 2, -3, 7, 62, 63, 64, 127], dtype)]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_the_bits_of_a_float(dtype):
    def model(a, b):
        return torch.nextafter(a, b), *torch.frexp(a), torch.ldexp(*torch.frexp(a)), a.clamp(min=0).signbit() & (a == 0)

    check_ir(model, [pairs(EDGES, dtype)], tolerance=0)


def test_rounding_to_decimals_gives_the_nearest_float():
    check_ir(lambda x: (x.round(decimals=2), x.round(decimals=-1)), [(torch.randn(200) * 30,)], tolerance=0)


def test_a_write_in_place_computes_in_the_promoted_dtype():
    def model(half, wide, small, large, out):
        half.mul_(wide)
        small.floor_divide_(large)
        torch.add(small, small, out=out)
        return half * wide[0]

    small, large = torch.tensor([100, -100], dtype=torch.int8), torch.tensor([257, 1])
    check_ir(
        model, [(torch.full((2,), 1e-7).half(), torch.tensor([1e5, 1e6]), small, large, torch.zeros(2))], tolerance=0
    )


def test_a_mean_loss_does_not_overflow_in_float16(tmp_path, device):
    def model(scores, labels):
        return F.nll_loss(scores, labels)

    scores, labels = torch.full((9000, 2), -10.0, device=device).half(), torch.randint(2, (9000,), device=device)
    assert package(model, (scores, labels), tmp_path, device)(scores, labels).item() == 10


@pytest.mark.parametrize(
    ("draw", "mean", "deviation", "least"),
    [
        (lambda x: x.clone().exponential_(2), 0.5, 0.5, 1e-30),
        (lambda x: x.long().geometric_(0.25), 4, math.sqrt(12), 1),
        (lambda x: torch.randint_like(x, 3, 7), 4.5, math.sqrt(1.25), 3),
        (lambda x: torch.randint(4, x.shape, generator=None), 1.5, math.sqrt(1.25), 0),
        (lambda x: torch.bernoulli(x + 0.2), 0.2, 0.4, 0),
        (lambda x: torch.ops.aten.rrelu_with_noise_functional(x - 1, x, 0.2, 0.8, True)[0], -0.5, 0.173, -0.8),
    ],
)
def test_random_numbers_have_their_distribution(draw, mean, deviation, least):
    x = torch.zeros(4000)
    found = interpreting.interpreted(draw, (x,))(x)[0].double()
    assert found.min() >= least
    assert found.mean() == pytest.approx(mean, abs=0.08 * deviation)
    assert found.std() == pytest.approx(deviation, rel=0.1)
