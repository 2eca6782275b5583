"""Arithmetic, conversions and maths functions on the CPU device."""

import ctypes
import math
from fractions import Fraction

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import ingot

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, math.inf, -math.inf, math.nan, 1e-40, 1e-30, 1e30, -1e30, 88.7]


@pytest.fixture(autouse=True)
def _on_cpu():
    with ingot.on_cpu():
        yield


@triton.jit
def apply_kernel(out, x, y, z, n, F: tl.constexpr, ARITY: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    a, b, c = tl.load(x + at, at < n), tl.load(y + at, at < n), tl.load(z + at, at < n)
    if ARITY == 1:
        result = F(a)
    elif ARITY == 2:
        result = F(a, b)
    else:
        result = F(a, b, c)
    tl.store(out + at, result, at < n)


def apply(function, *inputs, dtype=None):
    out = torch.empty(len(inputs[0]), dtype=dtype or inputs[0].dtype)
    apply_kernel[(triton.cdiv(len(out), 256),)](out, *(inputs * 3)[:3], len(out), function, len(inputs))
    return out


def library(name):
    return getattr(triton.language.extra.cuda.libdevice, name)


def same(actual, expected):
    if actual.dtype in FP8:
        actual, expected = actual.float(), expected.float()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def integers(dtype, n=512):
    info = torch.iinfo(dtype)
    values = torch.randint(info.min, info.max, (n,), dtype=dtype) >> torch.randint(info.bits, (n,), dtype=dtype)
    values[:4] = torch.tensor([info.min, info.max, 0, 1])
    return values


def floats(dtype, n=4096):
    wide = torch.randn(n, dtype=torch.float64) * torch.logspace(-4, 2, n, dtype=torch.float64)
    return torch.cat([torch.tensor(SPECIAL, dtype=torch.float64), wide]).to(dtype)


@triton.jit
def integer_kernel(out, x, y, N: tl.constexpr):
    at = tl.arange(0, N)
    a, b = tl.load(x + at), tl.load(y + at)
    results = (a + b, a - b, a * b, a // b, a % b, a << b, a >> b, a & b, a | b, a ^ b, tl.minimum(a, b))
    results += (tl.maximum(a, b), tl.abs(a), a < b, a <= b, a > b, a >= b, a == b, a != b, (a + b) // 3)
    for index in tl.static_range(len(results)):
        tl.store(out + index * N + at, results[index])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_and_never_trap(dtype):
    info = torch.iinfo(dtype)
    x, y = integers(dtype), integers(dtype).flip(0)
    y[0] = -1 if info.min else 0
    out = torch.empty(20, 512, dtype=dtype)
    integer_kernel[(1,)](out, x, y, 512)

    def wrap(number):
        return (number - info.min) % 2**info.bits + info.min

    def expected(a, b):
        quotient, by = math.trunc(Fraction(a, b)) if b else -1, b if 0 <= b < 64 else 64
        results = [a + b, a - b, a * b, quotient, a - quotient * b, a << by, a >> by, a & b, a | b, a ^ b, min(a, b)]
        results += [max(a, b), abs(a), a < b, a <= b, a > b, a >= b, a == b, a != b]
        return [wrap(result) for result in [*results, math.trunc(Fraction(wrap(a + b), 3))]]

    assert out.T.tolist() == [expected(a, b) for a, b in zip(x.tolist(), y.tolist())]


@triton.jit
def float_kernel(out, x, y, N: tl.constexpr):
    at = tl.arange(0, N)
    a, b = tl.load(x + at), tl.load(y + at)
    results = (a + b, a * b - a, a / b, a % b, tl.abs(a), tl.minimum(a, b), tl.maximum(a, b))
    results += (tl.minimum(a, b, tl.PropagateNan.ALL), tl.maximum(a, b, tl.PropagateNan.ALL))
    results += (tl.clamp(a, -1.0, 2.0, tl.PropagateNan.ALL), a < b, a <= b, a > b, a >= b, a == b, a != b)
    for index in tl.static_range(len(results)):
        tl.store(out + index * N + at, results[index])


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_round_after_each_operation(dtype):
    special = torch.tensor([value for value in SPECIAL if not 0 < abs(value) < 1e-20] + [3, 7], dtype=dtype)
    a = torch.cat([special.repeat(16), torch.randn(256).to(dtype)])
    b = torch.cat([special.repeat_interleave(16), torch.randn(256).to(dtype)])
    out = torch.empty(16, 512, dtype=dtype)
    float_kernel[(1,)](out, a, b, 512)
    results = [a + b, a * b - a, a / b, a.double().fmod(b.double()), a.abs(), a.fmin(b), a.fmax(b), a.minimum(b)]
    results += [a.maximum(b), a.clamp(-1, 2), a < b, a <= b, a > b, a >= b, a == b, a != b]
    same(out, torch.stack([result.to(dtype) for result in results]))


@triton.jit
def identity(x):
    return x


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, *FP8])
def test_narrow_floats_convert_exactly(dtype):
    bits = torch.arange(2 ** (8 * dtype.itemsize)).to(torch.int16 if dtype.itemsize == 2 else torch.int8)
    every = bits.view(dtype)
    same(apply(identity, every, dtype=torch.float32), every.float())
    same(apply(identity, every).view(bits.dtype), bits)

    finite = every.float()[every.float().isfinite()].sort().values
    ties = finite[:-1] / 2 + finite[1:] / 2
    x = torch.cat([floats(torch.float32), ties, ties.nextafter(finite[1:]), ties.nextafter(finite[:-1])])
    limit = torch.finfo(dtype).max if dtype in FP8 else math.inf
    same(apply(identity, x, dtype=dtype), x.clamp(-limit, limit).to(dtype))


@triton.jit
def half_toward_zero(x):
    return x.to(tl.float16, fp_downcast_rounding="rtz")


def test_narrowing_rounds_once_or_toward_zero():
    above_tie = torch.tensor([1 + 2**-11 + 2**-40], dtype=torch.float64)
    assert apply(identity, above_tie, dtype=torch.float16).item() == 1 + 2**-10
    x = floats(torch.float32)
    nearest = x.half()
    same(
        apply(half_toward_zero, x, dtype=torch.half),
        nearest.where(~(nearest.abs() > x.abs()), nearest.nextafter(torch.zeros_like(nearest))),
    )


@triton.jit
def cast_kernel(x, outs, N: tl.constexpr):
    at = tl.arange(0, N)
    for index in tl.static_range(len(outs)):
        tl.store(outs[index] + at, tl.load(x + at).to(outs[index].dtype.element_ty))


@pytest.mark.parametrize("source", [torch.bool, torch.uint32, *INTEGERS, *FLOATS])
def test_every_cast(source):
    x = (torch.rand(512) * 127).to(source) if source.is_floating_point else integers(torch.int64).to(source)
    outs = tuple(torch.empty(512, dtype=dtype) for dtype in [torch.uint32, *INTEGERS, *FLOATS])
    cast_kernel[(1,)](x, outs, 512)
    for out in outs:
        same(out, x.to(out.dtype))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_floats_saturate_as_integers(dtype):
    x = torch.tensor([math.inf, -math.inf, math.nan, 1e30, -1e30, -2.9])
    info = torch.iinfo(dtype)
    assert apply(identity, x, dtype=dtype).tolist() == [info.max, info.min, 0, info.max, info.min, -2]


@pytest.mark.parametrize("name", ["exp", "exp2", "log", "log2", "tanh", "erf"])
def test_vector_functions_are_within_three_ulps(name):
    any_bits = torch.randint(-(2**31), 2**31, (200_000,)).int().view(torch.float32)
    x = torch.cat([floats(torch.float32, 200_000), any_bits, torch.linspace(-160, 140, 100_000)])
    actual, exact = apply(library(name), x), getattr(torch, name)(x.double())
    finite = exact.float().isfinite()
    same(actual[~finite], exact.float()[~finite])
    size = exact.float().abs()
    ulps = (actual - exact).abs() / (size.nextafter(torch.tensor(math.inf)) - size)
    assert ulps[finite].max() <= 3


special = torch.special
SAME_NAMES = """sqrt rsqrt floor ceil trunc exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh
    tanh asinh acosh atanh erf erfc erfinv lgamma abs isnan isinf signbit"""
LIBRARY = {
    **{name: getattr(torch, name) for name in SAME_NAMES.split()},
    "nearbyint": torch.round,
    "erfcx": special.erfcx,
    "normcdfinv": special.ndtri,
    "cyl_bessel_i0": special.i0,
    "cyl_bessel_i1": special.i1,
    "normcdf": lambda x: torch.erfc(-x / 2**0.5) / 2,
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "exp10": lambda x: 10**x,
    "sinpi": lambda x: (x * math.pi).sin(),
    "cospi": lambda x: (x * math.pi).cos(),
    "ilogb": lambda x: x.frexp().exponent - 1,
    "round": lambda x: (x + x.sign() / 2).trunc(),
}
LIBRARY_OF_TWO = {
    **{name: getattr(torch, name) for name in ("pow", "atan2", "hypot", "fmod", "copysign")},
    "mul_rn": torch.mul,
    "fdim": lambda x, y: (x - y).relu(),
}


@triton.jit
def library_kernel(out, x, y, UNARY: tl.constexpr, BINARY: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, N)
    a, b = tl.load(x + at), tl.load(y + at)
    for index in tl.static_range(len(UNARY)):
        tl.store(out + index * N + at, UNARY[index](a))
    for index in tl.static_range(len(BINARY)):
        tl.store(out + (len(UNARY) + index) * N + at, BINARY[index](a, b))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-12)])
def test_libdevice(dtype, tolerance):
    x = torch.cat([torch.rand(128) * 2 - 1, torch.randn(128) * 12]).to(dtype)
    y = torch.randn(256, dtype=dtype)
    out = torch.empty(len(LIBRARY) + len(LIBRARY_OF_TWO), 256, dtype=dtype)
    library_kernel[(1,)](out, x, y, tuple(map(library, LIBRARY)), tuple(map(library, LIBRARY_OF_TWO)), 256)
    expected = {name: function(x.double()) for name, function in LIBRARY.items()}
    expected |= {name: function(x.double(), y.double()) for name, function in LIBRARY_OF_TWO.items()}
    expected = {name: values.to(dtype) for name, values in expected.items()}
    torch.testing.assert_close(dict(zip(expected, out)), expected, rtol=tolerance, atol=1e-13, equal_nan=True)


@triton.jit
def bits_kernel(out, x, y, N: tl.constexpr):
    at = tl.arange(0, N)
    a, b = tl.load(x + at), tl.load(y + at)
    results = (libdevice.clz(a), libdevice.popc(a), libdevice.ffs(a), libdevice.brev(a), libdevice.mulhi(a, b))
    results += (tl.umulhi(a, b), libdevice.hadd(a, b), libdevice.rhadd(a, b), libdevice.byte_perm(a, b, 0x4170))
    results += (libdevice.int2float_rd(a), libdevice.int2float_ru(a), libdevice.float2int_ru(a / 1024))
    for index in tl.static_range(len(results)):
        tl.store(out + index * N + at, results[index])


def test_libdevice_on_integers():
    x, y = integers(torch.int32), integers(torch.int32).flip(0)
    out = torch.empty(12, 512, dtype=torch.int64)
    bits_kernel[(1,)](out, x, y, 512)

    def expected(a, b):
        u, v = a % 2**32, b % 2**32
        picked = bytes((u | v << 32).to_bytes(8, "little")[at] for at in (0, 7, 1, 4))
        results = [32 - u.bit_length(), u.bit_count(), (u & -u).bit_length(), int(f"{u:032b}"[::-1], 2), a * b >> 32]
        results += [u * v >> 32, (a + b) >> 1, (a + b + 1) >> 1, int.from_bytes(picked, "little")]
        unit = 2 ** max(abs(a).bit_length() - 24, 0)
        rounded = [a // unit * unit, -(-a // unit) * unit, math.ceil(ctypes.c_float(a).value / 1024)]
        return [ctypes.c_int32(result).value for result in results] + rounded

    assert out.T.tolist() == [expected(a, b) for a, b in zip(x.tolist(), y.tolist())]


@pytest.mark.parametrize("name", ["add", "mul", "div"])
def test_directed_rounding_brackets_the_exact_result(name):
    x, y = torch.randn(2, 256)
    exact = getattr(torch, name)(x.double(), y.double())
    down, up, inward = (apply(library(f"{name}_{mode}"), x, y) for mode in ("rd", "ru", "rz"))
    assert (down <= exact).all() and (exact <= up).all() and (up <= down.nextafter(up)).all()
    same(inward, down.where(exact > 0, up))


@triton.jit
def inline_kernel(out, x, ASM: tl.constexpr, PACK: tl.constexpr):
    at = tl.arange(0, 64)
    a = tl.load(x + at)
    tl.store(out + at, tl.inline_asm_elementwise(ASM, "=r,r,r", [a, a + 1], a.dtype, True, PACK))


@pytest.mark.parametrize(
    ("text", "dtype", "reference"),
    [
        ("tanh.approx.f32 $0, $1;", torch.float32, torch.tanh),
        ("{\n ex2.approx.ftz.f32 $0, $1; // fast\n}", torch.float32, torch.exp2),
        ("div.full.f32 $0, $2, $1;", torch.float32, lambda x: (x + 1) / x),
        ("tanh.approx.bf16x2 $0, $1;", torch.bfloat16, torch.tanh),
        (
            "{ .reg .f32 t; .reg .pred p, q; mul.f32 t, $1, -1.5; setp.gt.f32 p, t, 0f3F000000; selp.f32 $0, t, $2, p;"
            "setp.le.f32 q, $1, 1.; @!q add.f32 $0, $0, $0; @p neg.f32 $0, $0; }",
            torch.float32,
            lambda x: torch.where(-1.5 * x > 0.5, 1.5 * x, (x + 1) * (1 + (x > 1))),
        ),
        (
            "{ .reg .f32 t; .reg .pred p; sqrt.rn.f32 t, $1; setp.ne.f32 p, t, 9.0;"
            "@p mov.f32 $0, t; @!p mov.f32 $0, $2; }",
            torch.float32,
            lambda x: torch.where(x >= 0, x.sqrt(), x + 1),
        ),
    ],
)
def test_inline_ptx(text, dtype, reference):
    x, out = torch.randn(2, 64, dtype=dtype)
    inline_kernel[(1,)](out, x, text, 4 // dtype.itemsize)
    torch.testing.assert_close(out, reference(x))


@triton.jit
def philox_kernel(out, uniform, seed):
    zero = tl.zeros((1,), tl.uint32)
    words = tl.philox(seed, zero, zero, zero, zero)
    for index in tl.static_range(4):
        tl.store(out + index + tl.arange(0, 1), words[index])
    tl.store(uniform + tl.arange(0, 4096), tl.rand(seed, tl.arange(0, 4096)))


def test_philox_gives_its_published_answer():
    words, uniform = torch.empty(4, dtype=torch.int64), torch.empty(4096)
    philox_kernel[(1,)](words, uniform, 0)
    assert words.tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert (uniform.sort().values - torch.linspace(0, 1, 4096)).abs().max() < 0.03
