"""Kernels that are lifted into the IR, against the same kernels launched as written and against plain PyTorch."""

import pathlib
import sys

import interpreting
import pytest
import torch
import triton
import triton.language as tl
import user_kernels
from exporting import agree, dim
from lifting import check, exported, with_edges
from triton.language.extra import libdevice

sys.path.append(str(pathlib.Path(__file__).parents[2] / "examples"))

import decoder


def test_the_decoder_launches_none_of_its_kernels(tmp_path, device):
    config = decoder.Config(layers=1, width=64, heads=4, hidden=88, max_tokens=64)
    model, shapes = decoder.Decoder(config).to(device).eval(), ({0: dim(high=64)},)
    report, package = exported(model, (torch.randn(5, 64, device=device),), tmp_path, device, shapes)
    assert (report.lifted, report.not_lifted) == (("norm_kernel", "rope_kernel", "swiglu_kernel"), {})
    assert not set(report.lifted) & set(report.kernels)
    assert any(name.startswith("matmul") and "swiglu" in name for name in report.kernels)
    for tokens in (1, 13, 64):
        x = torch.randn(tokens, 64, device=device)
        agree(package(x), decoder.reference(model, config)(x).detach())


def layers(ops):
    def model(x, weight, heads, cos, sin):
        return ops.norm(-x, weight), ops.swiglu(-x, x.flip(1)), ops.rope(-heads, cos, sin)

    return model


def layer_inputs(tokens, dtype, device, change=lambda x: x):
    shapes = (tokens, 100), (100,), (tokens, 4, 16), (40, 8), (40, 8)
    return tuple(change(torch.randn(shape, device=device).to(dtype)) for shape in shapes)


LAYER_SHAPES = ({0: (tokens := dim(low=0, high=40))}, None, {0: tokens}, None, None)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_the_decoders_kernels_on_odd_sizes_and_edge_values(tmp_path, device, dtype, tolerance):
    calls = [layer_inputs(tokens, dtype, device) for tokens in (5, 0, 1, 11, 40)]
    *edges, cos, sin = layer_inputs(37, dtype, device, with_edges)
    # A product that overflows would show whether Triton has fused it with the sum.
    calls.append((*edges, cos.clamp(-1, 1), sin.clamp(-1, 1)))
    plain = layers(decoder.InPyTorch) if dtype == torch.float32 else None
    report = check(layers(decoder.Kernels), calls, tmp_path, device, LAYER_SHAPES, tolerance=tolerance, plain=plain)
    assert (len(report.lifted), report.not_lifted) == (3, {})


def test_the_ir_has_no_trace_of_blocks_or_masks():
    shapes = ({0: (tokens := dim(high=40))}, None, {0: tokens}, None, None)
    (compilation,) = interpreting.compilations(layers(decoder.Kernels), layer_inputs(5, torch.float32, "cpu"), shapes)
    text = str(interpreting.stages(compilation.translations[compilation.trace.tape])[0]["prune"])
    assert not any(word in text for word in ("128", "1024", "select", "pad", "step", "div(", "mod("))


@triton.jit
def numbers_kernel(x, y, out, n, scale, flag, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a, b = tl.load(x + at, at < n), tl.load(y + at, at < n)
    half, wide = a.to(tl.float16), a.to(tl.float64)
    values = (
        tl.maximum(a, b) + 0.0,
        tl.minimum(a, b, tl.PropagateNan.ALL) + 0.0,
        tl.clamp(a, -0.5, 0.75),  # Between equal bounds, the sign that a NaN gives depends on the GPU.
        tl.where(a != b, -a, tl.abs(b)),
        tl.where((a >= b) | (a < 0.1), a, float("-inf")),
        (half * b.to(tl.float16)).to(tl.float32),
        (a.to(tl.bfloat16) + b.to(tl.bfloat16)).to(tl.float32),
        (wide * 0.1).to(tl.float32),
        tl.div_rn(a, b),
        tl.floor(a * scale),
        libdevice.rint(b),
        tl.where(flag, a, b),
        (a.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True),
    )
    for i in tl.static_range(13):
        tl.store(out + at * 13 + i, values[i], at < n)


def test_floats_round_and_treat_nan_as_the_kernel_does(tmp_path, device):
    def model(x, y, scale, flag):
        out = x.new_empty(len(x), 13)
        numbers_kernel[(triton.cdiv(len(x), 32),)](x.flip(0), y, out, len(x), scale, flag, BLOCK=32)
        return out

    def inputs(n, scale):
        return *with_edges(torch.randn(2, n, device=device)), scale, True

    calls = [inputs(*call) for call in ((40, 0.1), (1, 3.0), (3001, 41.1))]
    assert check(model, calls, tmp_path, device, ({0: dim()}, {0: dim()}, None, None)).lifted


@triton.jit
def integers_kernel(x, signs, out, positive, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a = tl.load(x + at, at < n)
    bits = a.to(tl.uint32)
    values = (
        at * 1103515245 + 12345,
        (at - 7) // 3 + (at - 7) % 3 * 1000,
        at % BLOCK * tl.program_id(0) + tl.num_programs(0),
        (bits >> 3).to(tl.int32) + (a >> 3),
        (bits // 7 + bits % 7 + tl.maximum(bits, 9)).to(tl.int32),
        (bits < 5).to(tl.int32) + a.to(tl.int8) + a.to(tl.uint8).to(tl.int32),
        ((at * 3).to(tl.int8) < 0).to(tl.int32),
        tl.where(tl.load(signs + at, at < n), a // 5, (a.to(tl.int64) * a >> 32).to(tl.int32)),
        (bits.to(tl.float32) * 0.25).to(tl.int32),
    )
    for i in tl.static_range(9):
        tl.store(out + at * 9 + i, values[i], at < n)
    tl.store(positive + at, a > 0, at < n)


def test_integers_wrap_and_truncate_as_the_kernel_does(tmp_path, device):
    def model(x):
        out, positive = x.new_empty(len(x), 9), x.new_empty(len(x), dtype=torch.bool)
        integers_kernel[(triton.cdiv(len(x), 32),)](x, x < 0, out, positive, len(x), BLOCK=32)
        return out, ~positive

    calls = [(torch.randint(-(2**31), 2**31, (n,), device=device).int() >> k,) for n, k in ((40, 0), (1, 0), (301, 28))]
    assert check(model, calls, tmp_path, device, ({0: dim()},)).lifted


@triton.jit
def statistics_kernel(x, out, rows, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    inside = (row < rows)[:, None] & (column < width)[None, :]
    tile = tl.load(x + row[:, None] * width + column[None, :], inside, other=3.0)
    tl.store(out + row * 4, tl.sum(tile, 1), row < rows)
    tl.store(out + row * 4 + 1, tl.max(tile, 1), row < rows)
    tl.store(out + row * 4 + 2, tl.min(tile, 1), row < rows)
    tl.store(out + row * 4 + 3, tl.sum(tile * column[None, :], 1), row < rows)


def test_the_lanes_beyond_a_row_count_in_its_reductions(tmp_path, device):
    def model(x):
        out = x.new_empty(len(x), 4)
        statistics_kernel[(triton.cdiv(len(x), 4),)](-x, out, *x.shape, ROWS=4, BLOCK=16)
        return out

    def plain(x):
        tile = torch.nn.functional.pad(-x, (0, 16 - x.shape[1]), value=3.0)
        low, high = (torch.where(tile.isnan().all(1), torch.nan, f(tile.nan_to_num(n), 1)) for f, n in ends)
        return torch.stack([tile.sum(1), high, low, (tile * torch.arange(16, device=device)).sum(1)], 1)

    ends = (torch.amin, 99), (torch.amax, -99)
    calls = [(torch.randint(1, 9, size, device=device) - 5.5,) for size in ((5, 7), (1, 1), (9, 15), (6, 16))]
    calls[-1][0][0], calls[-1][0][1, 2], calls[-2][0][0] = torch.nan, torch.nan, torch.nan
    assert check(model, calls, tmp_path, device, ({0: dim(), 1: dim("m", 1, 16)},), plain=plain).lifted


def test_softmax_of_a_row_that_is_all_masked_is_still_nan(tmp_path, device):
    calls = [(torch.randn(rows, 20, device=device),) for rows in (3, 9)]
    calls[1][0][2], calls[1][0][3, :5] = torch.inf, torch.inf
    given = tmp_path, device, ({0: dim()},)
    report = check(lambda x: user_kernels.softmax(-x), calls, *given, tolerance=1e-6, plain=lambda x: (-x).softmax(1))
    assert report.lifted


@triton.jit
def transposing_kernel(x, out, rows, columns, x_row, x_column, BLOCK: tl.constexpr):
    i, j = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tile = tl.load(x + i[:, None] * x_row + j[None, :] * x_column, (i < rows)[:, None] & (j < columns)[None, :])
    tl.store(out + j[:, None] * rows + i[None, :], tl.trans(tile), (j < columns)[:, None] & (i < rows)[None, :])


@triton.jit
def difference_kernel(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    before = tl.load(x + at - 1, (at >= 1) & (at < n), other=-2.0)
    tl.store(out + at, tl.load(x + at, at < n) - before, at < n)


@triton.jit
def swapping_kernel(x, PAIRS: tl.constexpr):
    at = x + tl.program_id(0) * 2 * PAIRS + tl.arange(0, 2 * PAIRS)
    even, odd = tl.split(tl.reshape(tl.load(at), (PAIRS, 2)))
    tl.store(at, tl.reshape(tl.join(odd, even), (2 * PAIRS,)))


def test_strides_offsets_partial_writes_and_writes_in_place(tmp_path, device):
    def model(x, cache):
        view, transposed = (y := x * 2)[:, 1::3], x.new_empty(3, len(x))
        transposing_kernel[(1, triton.cdiv(len(x), 4))](view, transposed, *view.shape, *view.stride(), BLOCK=4)
        differences = torch.ones_like(x)
        difference_kernel[(triton.cdiv(x.numel(), 16),)](y, differences, x.numel() - 3, BLOCK=16)
        user_kernels.scale(y, 3.0, cache[5:])
        swapping_kernel[(len(x),)](y, PAIRS=4)
        return transposed, differences + 1, y

    def plain(x, cache):
        flat, differences = (y := x * 2).flatten(), torch.ones_like(x)
        differences.view(-1)[:-3] = flat.diff(prepend=flat.new_full((1,), -2))[:-3]
        cache[5 : 5 + len(flat)] = flat * 3
        return y[:, 1::3].T, differences + 1, y.unflatten(1, (4, 2)).flip(2).flatten(1)

    calls = [(torch.randn(rows, 8, device=device), torch.randn(200, device=device)) for rows in (5, 1, 2, 24)]
    report = check(model, calls, tmp_path, device, ({0: dim(high=24)}, None), plain=plain)
    assert (len(report.lifted), report.not_lifted) == (4, {})
