"""Reductions, scans, products and rearrangements on the CPU device."""

import pytest
import torch
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch.testing import assert_close

import ingot

SHAPES = [(1, 1, 1), (2, 4, 2), (4, 1, 128), (32, 8, 4), (2, 64, 32)]


@pytest.fixture(autouse=True)
def _on_cpu():
    with ingot.on_cpu():
        yield


@triton.jit
def read(x, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr):
    return tl.load(x + tl.arange(0, A * B * C)).reshape(A, B, C)


@triton.jit
def write(outs, results):
    for index in tl.static_range(len(results)):
        tl.store(outs[index] + tl.arange(0, results[index].numel), tl.ravel(results[index]))


def check(kernel, arguments, expected, **tolerances):
    outs = tuple(torch.empty(values.shape, dtype=values.dtype) for values in expected)
    kernel[(1,)](outs, *arguments)
    assert_close(outs, tuple(expected), **tolerances)


@triton.jit
def reduce_kernel(outs, x, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, AXIS: tl.constexpr):
    tile = read(x, A, B, C)
    mean, m2, _ = triton_helpers.welford(tile, tl.zeros_like(tile), tl.full(tile.shape, 1, tl.float32), AXIS)
    spread = tl.broadcast_to(tl.max(tile, AXIS, keep_dims=True), tile.shape)
    results = (tl.sum(tile, AXIS), tl.min(tile, AXIS), tl.argmax(tl.floor(tile), AXIS), mean, m2)
    write(outs, results + (tl.sum(spread, AXIS), tl.sum(tile.to(tl.int64), AXIS)))  # noqa: RUF005


@pytest.mark.parametrize(("shape", "axis"), list(zip(SHAPES + SHAPES[1:], [0, 0, 2, 1, 2, 2, 1, 0, 1])))
def test_reductions(shape, axis):
    x, n = torch.randn(shape) * 2, shape[axis]
    expected = [x.sum(axis), x.amin(axis), x.floor().argmax(axis), x.mean(axis), x.var(axis, correction=0) * n]
    check(reduce_kernel, (x, *shape, axis), [*expected, x.amax(axis) * n, x.long().sum(axis)], rtol=1e-5, atol=1e-4)


@triton.jit
def then(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


@triton.jit
def last_positive(earlier, later):
    if later > 0:
        return later
    return earlier


@triton.jit
def scan_kernel(outs, x, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, AXIS: tl.constexpr, REVERSE: tl.constexpr):
    tile = read(x, A, B, C)
    recurrence = tl.associative_scan((tl.sigmoid(tile), tile), AXIS, then, REVERSE)[1]
    held = tl.associative_scan(tile, AXIS, last_positive, REVERSE)
    write(outs, (tl.cumsum(tile, AXIS, REVERSE), recurrence, held))


@pytest.mark.parametrize(
    ("shape", "axis", "reverse"), list(zip(SHAPES, [0, 1, 2, 0, 1], [False, True, False, False, True]))
)
def test_scans_keep_their_order(shape, axis, reverse):
    x = torch.randn(shape)
    steps = x.unbind(axis)[:: -1 if reverse else 1]
    states = [(steps[0],) * 3]
    for step in steps[1:]:
        total, recurrence, held = states[-1]
        states.append((total + step, recurrence * step.sigmoid() + step, step.where(step > 0, held)))
    expected = [torch.stack(values[:: -1 if reverse else 1], axis) for values in zip(*states)]
    check(scan_kernel, (x, *shape, axis, reverse), expected)


@triton.jit
def rearrange_kernel(outs, x, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr):
    tile = read(x, A, B, C)
    first, second = tl.split(tile.reshape(A, B * C // 2, 2))
    ramp = tl.broadcast_to(tl.arange(0, B)[None, :, None], (A, B, C))
    moved = (tile.permute(2, 0, 1), first, second, tl.join(tile, ramp.to(tl.float32)), ramp.permute(1, 2, 0))
    write(outs, moved + (tl.flip(tile, 2), tl.cat(tl.ravel(first), tl.ravel(second), can_reorder=True)))  # noqa: RUF005


@pytest.mark.parametrize("shape", SHAPES[1:])
def test_rearrangements(shape):
    x, ramp = torch.randn(shape), torch.arange(shape[1])[None, :, None].expand(shape)
    first, second = x.view(-1, 2).unbind(1)
    expected = [x.permute(2, 0, 1), first, second, torch.stack([x, ramp], -1), ramp.permute(1, 2, 0), x.flip(2)]
    check(rearrange_kernel, (x, *shape), [*expected, torch.cat([first, second])])


@triton.jit
def search_kernel(outs, x, indices):
    tile, picks = read(x, 2, 16, 32), read(indices, 2, 4, 32)
    counts = tl.histogram(tl.ravel(picks), 16, tl.arange(0, 256) < 200)
    write(outs, (tl.sort(tile), tl.topk(tile, 4), tl.gather(tile, picks, 1), counts))


def test_sort_gather_and_histogram():
    x, indices = torch.randn(2, 16, 32), torch.randint(16, (2, 4, 32))
    counts = indices.flatten()[:200].bincount(minlength=16)
    check(search_kernel, (x, indices.int()), [x.sort().values, x.topk(4).values, x.gather(1, indices), counts])


@triton.jit
def dot_kernel(outs, a, b, c, BATCH: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    left, right, total = read(a, BATCH, M, K), read(b, BATCH, K, N), read(c, BATCH, M, N)
    if BATCH == 1:
        left, right, total = left.reshape(M, K), right.reshape(K, N), total.reshape(M, N)
    write(outs, (tl.dot(left, right, total, out_dtype=total.dtype), total))


@pytest.mark.parametrize(
    ("dtype", "total", "sizes"),
    [
        *((torch.float32, torch.float32, sizes) for sizes in [(1, 1, 1, 16), (1, 4, 64, 16), (2, 16, 16, 32)]),
        (torch.bfloat16, torch.float32, (1, 32, 128, 64)),
        (torch.float16, torch.float16, (4, 16, 32, 16)),
        (torch.float8_e4m3fn, torch.float32, (1, 16, 8, 32)),
        (torch.float64, torch.float64, (2, 16, 32, 16)),
        (torch.int8, torch.int32, (1, 32, 64, 32)),
    ],
)
def test_dot(dtype, total, sizes):
    batch, m, n, k = sizes
    scale = 1 if dtype.is_floating_point else 30
    a, b = (torch.randn(batch, *shape).mul(scale).to(dtype) for shape in [(m, k), (k, n)])
    c = torch.randn(batch, m, n).mul(scale).to(total)
    check(dot_kernel, (a, b, c, *sizes), [(a.double() @ b.double() + c).to(total), c])


@triton.jit
def scaled_kernel(outs, a, a_scale, b, b_scale):
    left, right = read(a, 1, 16, 32).reshape(16, 32), read(b, 1, 64, 32).reshape(64, 32)
    left_scale, right_scale = read(a_scale, 1, 16, 2).reshape(16, 2), read(b_scale, 1, 32, 2).reshape(32, 2)
    write(outs, (tl.dot_scaled(left, left_scale, "e2m1", right, right_scale, "e4m3"),))


def test_scaled_dot():
    codes, b = torch.randint(16, (16, 64)), torch.randn(64, 32).to(torch.float8_e4m3fn)
    a_scale, b_scale = torch.randint(125, 129, (16, 2)), torch.randint(125, 129, (32, 2))
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    left = torch.cat([magnitudes, -magnitudes])[codes] * 2.0 ** (a_scale - 127).repeat_interleave(32, 1)
    right = b.float() * 2.0 ** (b_scale - 127).repeat_interleave(32, 1).T
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).byte()
    check(scaled_kernel, (packed, a_scale.byte(), b, b_scale.byte()), [left @ right], rtol=1e-5, atol=1e-3)


@triton.jit
def piecewise(x):
    if x < -1:
        return -x
    if x > 1:  # noqa: SIM108
        y = x * x
    else:
        y = x + 3
    return y


@triton.jit
def map_kernel(outs, x):
    write(outs, (tl.map_elementwise(piecewise, read(x, 2, 4, 8)),))


def test_branches_of_an_elementwise_map():
    x = torch.randn(2, 4, 8) * 2
    check(map_kernel, (x,), [torch.where(x < -1, -x, torch.where(x > 1, x * x, x + 3))])


@triton.jit
def choosing_kernel(out, x, y, by_row):
    rows, columns = tl.arange(0, 16)[:, None], tl.arange(0, 64)[None, :]
    at = rows * 64 + columns
    a, b, line, condition = tl.load(x + at), tl.load(y + at), tl.load(y + columns), tl.load(by_row + rows)
    choices = (
        tl.where(a < b, a, b), tl.where(a < b, b, a), tl.where(a > 0, a, 0.0), tl.where(a < b, line, a),
        tl.where(condition, line, a), tl.where(condition, -a, 3.0), tl.where(condition, a, -b),
    )  # fmt: skip
    for k in tl.static_range(7):
        tl.store(out + k * 1024 + at, choices[k])


def test_a_choice_by_a_comparison_or_by_rows_keeps_every_bit():
    values, condition = torch.tensor([0.0, -0.0, 1, -2, torch.nan, -torch.inf]), torch.rand(16, 1) < 0.5
    a, b = values[torch.randint(6, (2, 16, 64))]
    choosing_kernel[(1,)](out := torch.empty(7, 16, 64), a, b, condition)
    choices = [(a < b, a, b), (a < b, b, a), (a > 0, a, 0.0), (a < b, b[0], a)]
    choices += [(condition, b[0], a), (condition, 0 - a, 3.0), (condition, a, 0 - b)]
    expected = torch.stack([torch.where(*choice) for choice in choices])
    assert torch.equal(out.view(torch.int32), expected.view(torch.int32))
