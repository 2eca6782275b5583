"""Products on the CPU device whose operands it reads in place, and the indices that it keeps as sums."""

import itertools
import math
import random

import pytest
import torch
import triton
import triton.language as tl

import ingot


@pytest.fixture(autouse=True)
def _on_cpu():
    with ingot.on_cpu():
        yield


@triton.jit(do_not_specialize=range(7, 12))
def product_kernel(
    out, a, b, rows, terms, others, columns, a_row, a_term, b_term, b_column, other,
    M: tl.constexpr, K: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    m, k, n = tl.arange(0, M), tl.arange(0, K), tl.arange(0, N)
    row, term, column = tl.load(rows + m), tl.load(terms + k), tl.load(columns + n)
    x = tl.load(a + (m[:, None] * a_row + k[None, :] * a_term), row[:, None] & term[None, :], other)
    y = tl.load(
        b + (k[:, None] * b_term + n[None, :] * b_column), tl.load(others + k)[:, None] & column[None, :], other
    )
    place = out + (m[:, None] * N + n[None, :])
    tl.store(place, tl.dot(x, y, tl.broadcast_to(n[None, :].to(tl.float32), M, N)))


def layouts(rows, columns, dtype):
    def values(*shape):
        return torch.randint(-3, 4, shape).to(dtype)

    return values(rows, columns), values(columns, rows + 3)[:, 1:-2].T, values(rows, 2 * columns)[:, ::2]


def masks(size):
    at = torch.arange(size)
    return [at < count for count in (size, 1, 3, size - 5, size // 2 + 1, 0)] + [at % 3 != 1, at > 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sizes", [(16, 16, 64), (32, 256, 128), (512, 32, 64)], ids=str)
def test_dot_of_every_layout_and_mask(dtype, sizes):
    """Small whole numbers make every sum exact."""
    m, k, n = sizes
    draw = random.Random(0)
    for a, b, turn in itertools.product(layouts(m, k, dtype), layouts(k, n, dtype), range(24 if m * k < 10**4 else 6)):
        rows, terms, others, columns = (draw.choice(masks(size)[: 1 + 2 * turn]) for size in (m, k, k, n))
        others, other, spoilt = draw.choice([terms, others]), draw.choice([0, 0, 0, 2]), draw.choice([a, b])
        place = tuple(map(draw.randrange, spoilt.shape))
        # A masked 0 times an infinity is NaN too.
        spoilt[place] = draw.choice([1, math.inf])
        given = a, b, rows, terms, others, columns, *a.stride(), *b.stride(), other
        product_kernel[(1,)](out := torch.empty(m, n), *given, *sizes)
        x, y = a.where(rows[:, None] & terms, other), b.where(others[:, None] & columns, other)
        torch.testing.assert_close(out, x.float() @ y.float() + torch.arange(n), rtol=0, atol=0, equal_nan=True)
        spoilt[place] = 1


@triton.jit
def reordered_kernel(out, a, b, order, K: tl.constexpr):
    m, k, n = tl.arange(0, 16)[:, None], tl.load(order + tl.arange(0, K)), tl.arange(0, 64)[None, :]
    x, y = tl.load(a + (m * K + k[None, :])), tl.load(b + (tl.arange(0, K)[:, None] + n * K))
    tl.store(out + (m * 64 + n), tl.dot(x, y))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("swapped", [[], [1, 2], [17, 126], [0, 127]], ids=str)
def test_dot_of_rows_that_are_out_of_order_only_between_their_ends(dtype, swapped):
    a, b, order = torch.randint(-3, 4, (16, 128)).float(), torch.randint(-3, 4, (64, 128)).float(), torch.arange(128)
    order[swapped] = order[swapped[::-1]]
    reordered_kernel[(1,)](out := torch.empty(16, 64), a, b, order.to(dtype), 128)
    assert torch.equal(out, a[:, order] @ b.T)


def sparse_product(a, b, length):
    (m, k), n = a.shape, b.shape[1]
    rows, terms, columns = torch.arange(m) < m - 3, torch.arange(k) < length, torch.ones(n, dtype=torch.bool)
    given = a, b, rows, terms, terms, columns, *a.stride(), *b.stride(), 0
    product_kernel[(1,)](out := torch.empty(m, n), *given, m, k, n)
    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [256, 200, 70])
def test_dot_skips_only_zeros_that_add_nothing(dtype, length):
    draw = random.Random(0)
    for a, b, odd in itertools.product(layouts(32, 256, dtype), layouts(256, 128, dtype), (1, math.inf, math.nan)):
        a *= (torch.rand(a.shape) < 0.4) & (torch.rand(256) < 0.7)
        a.add_(0)[5] = 0
        a[:, (unused := draw.randrange(length))] = 0
        places = (a, (draw.randrange(29), draw.randrange(unused + 1) - 1)), (b, (unused, draw.randrange(128)))
        for spoilt, place in places:
            spoilt[place] = odd
            x = a.float().where(torch.arange(32)[:, None] < 29, 0)
            expected = (x[:, :length, None] * b[:length]).sum(1) + torch.arange(128)
            torch.testing.assert_close(sparse_product(a, b, length), expected, rtol=0, atol=0, equal_nan=True)
            spoilt[place] = 0


def test_dot_gives_a_row_the_same_bits_beside_sparse_rows_as_beside_dense_ones():
    dense, b = torch.randn(32, 256), torch.randn(256, 128)
    sparse = dense.where(torch.rand(256) < 0.5, 0)
    dense[7] = sparse[7]
    assert torch.equal(sparse_product(sparse, b, 256)[7], sparse_product(dense, b, 256)[7])


@pytest.mark.parametrize("short", ["a", "b"])
@pytest.mark.parametrize("turned", [False, True])
def test_dot_checks_the_last_element_of_each_operand(short, turned):
    a, b = (torch.ones(64 * 64 - (short == name)) for name in "ab")
    every, strides = torch.ones(64, dtype=torch.bool), (1, 64) if turned else (64, 1)
    with pytest.raises(ingot.DeviceError, match="load"):
        product_kernel[(1,)](torch.empty(64, 64), a, b, every, every, every, every, *strides, *strides, 0, 64, 64, 64)


@triton.jit(do_not_specialize=range(3, 8))
def panels_kernel(out, a, b, k, n, start, term, panel):
    rows, depth, columns = tl.arange(0, 16)[:, None], tl.arange(0, 256), tl.arange(0, 256)[None, :]
    x = tl.load(a + (rows * 256 + depth[None, :]), depth[None, :] < k, 0.0)
    places = start + depth[:, None] * term + (columns // 64 * panel + columns % 64)
    tl.store(out + (rows * 256 + columns), tl.dot(x, tl.load(b + places, (depth[:, None] < k) & (columns < n), 0.0)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("start", "term", "panel"), [(0, 64, 200 * 64), (3, 70, 20000), (60000, 64, -20000), (0, 64, 8)]
)
def test_dot_of_an_operand_that_lies_in_panels(dtype, start, term, panel):
    for k, n in ((200, 256), (129, 150), (1, 65)):
        places = start + torch.arange(k)[:, None] * term + torch.arange(n) // 64 * panel + torch.arange(n) % 64
        a, b = (torch.randint(-3, 4, shape).to(dtype) for shape in ((16, 256), (int(places.max()) + 1,)))
        panels_kernel[(1,)](out := torch.empty(16, 256), a, b, k, n, start, term, panel)
        assert torch.equal(out, torch.nn.functional.pad(a[:, :k].float() @ b[places].float(), (0, 256 - n)))
        with pytest.raises(ingot.DeviceError, match="load"):
            panels_kernel[(1,)](out, a, b[:-1].clone(), k, n, start, term, panel)


@triton.jit(do_not_specialize=range(3, 8))
def widening_kernel(out, x, codes, m, n, k, term, column, THROUGH: tl.constexpr):
    rows, depth, columns = tl.arange(0, 16)[:, None], tl.arange(0, 64), tl.arange(0, 128)[None, :]
    b = tl.load(codes + (depth[:, None] * term + columns * column), (depth[:, None] < k) & (columns < n), 0.0)
    a = tl.load(x + (rows * 64 + depth[None, :]), (rows < m) & (depth[None, :] < k), 0.0)
    tl.store(out + (rows * 128 + columns), tl.dot(a, b.to(tl.float32).to(THROUGH).to(tl.float32)))


@pytest.mark.parametrize("through", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    "dtype", [torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float16, torch.bfloat16], ids=str
)
def test_dot_of_narrow_weights_has_each_of_their_values(dtype, through):
    """A row with a single 1 picks a row of the weights. Any bits will do, but NaN and infinity would spread."""
    for m, n, k in (1, 128, 64), (3, 128, 37), (2, 100, 64), (16, 128, 64), (9, 70, 21):
        stored = torch.randint(256, (128, 128 * dtype.itemsize), dtype=torch.uint8).view(dtype)
        stored.view(torch.uint8).view(128, 128, -1)[~stored.float().to(getattr(torch, through)).isfinite()] = 0
        for codes in stored[:64], stored.T[:64], stored[::2, :], stored.T[::2, :]:
            x = torch.eye(64)[torch.randint(k, (16,))]
            widening_kernel[(1,)](out := torch.empty(16, 128), x, codes, m, n, k, *codes.stride(), getattr(tl, through))
            expected = torch.zeros(16, 128)
            expected[:m, :n] = codes.float().to(getattr(torch, through))[x[:m].argmax(1), :n]
            assert torch.equal(out, expected)


@pytest.mark.parametrize("rows", [1, 16])
def test_dot_of_narrow_weights_keeps_a_nan_and_checks_its_bounds(rows):
    codes = torch.ones(128, 64).index_put((torch.tensor(5), torch.tensor(9)), torch.tensor(math.nan))
    codes, out = codes.to(torch.float8_e4m3fn), torch.empty(16, 128)
    widening_kernel[(1,)](out, torch.ones(16, 64), codes, rows, 128, 64, 1, 64, tl.float32)
    assert torch.equal(out.isnan(), (torch.arange(128) == 5).expand(16, 128))
    with pytest.raises(ingot.DeviceError, match="load"):
        widening_kernel[(1,)](out, torch.ones(16, 64), codes.flatten()[:-1].clone(), rows, 128, 64, 1, 64, tl.float32)


@triton.jit(do_not_specialize=["m", "n", "k"])
def unpacking_kernel(out, x, codes, scales, m, n, k, FORM: tl.constexpr):
    rows, depth, columns = tl.arange(0, 16)[:, None], tl.arange(0, 32), tl.arange(0, 128)
    if FORM == "transposed":
        down, across = depth[None, :], columns[:, None]
    else:
        down, across = depth[:, None], columns[None, :]
    inside = (down < k) & (across < n)
    place = codes + (down % 16 + across * 16)
    code = tl.load(place, inside, 0) >> (down // 16 * 4) & 15
    if FORM == "overwritten":
        tl.store(place, 0, inside)
    weight = tl.where(inside, (code - 8).to(tl.float32) * tl.load(scales + (down % 3 + across * 3), inside, 0.0), 1.0)
    a = tl.load(x + (rows * 32 + depth[None, :]), rows < m, 0.0)
    tl.store(out + (rows * 128 + columns[None, :]), tl.dot(a, weight.T if FORM == "transposed" else weight))


@pytest.mark.parametrize("form", ["plain", "transposed", "overwritten"])
def test_dot_of_weights_that_it_unpacks(form):
    for m, n, k in (1, 128, 32), (3, 100, 32), (16, 128, 21), (9, 5, 16):
        x, scales = torch.randint(-3, 4, (16, 32)).float(), torch.randint(-3, 4, (n, 3)).float()
        codes, weight = torch.randint(256, (n, 16), dtype=torch.int32), torch.ones(128, 32)
        weight[:n, :k] = ((torch.cat([codes & 15, codes >> 4], 1) - 8) * scales[:, torch.arange(32) % 3])[:, :k]
        unpacking_kernel[(1,)](out := torch.empty(16, 128), x, codes, scales, m, n, k, form)
        assert torch.equal(out, x.where(torch.arange(16)[:, None] < m, 0) @ weight.T)
        with pytest.raises(ingot.DeviceError, match="load"):
            unpacking_kernel[(1,)](out, x, codes, scales.flatten()[:-1].clone(), m, n, k, form)


@triton.jit
def sharing_kernel(out, x, codes, STORES: tl.constexpr):
    rows, depth, columns = tl.arange(0, 16)[:, None], tl.arange(0, 16), tl.arange(0, 64)[None, :]
    place = codes + (depth[:, None] + columns * 16)
    words, a = tl.load(place), tl.load(x + (rows * 16 + depth[None, :]))
    total = tl.dot(a, (words & 15).to(tl.float32))
    if STORES:
        tl.store(place, words + 16)
        total = tl.dot(a, (tl.load(place) >> 4).to(tl.float32), total)
    tl.store(out + (rows * 64 + columns), tl.dot(a, (words >> 4).to(tl.float32), total))


@pytest.mark.parametrize("stores", [False, True])
def test_dot_shares_the_words_that_it_unpacks(stores):
    x, codes = torch.randint(-3, 4, (16, 16)).float(), torch.randint(256, (64, 16), dtype=torch.int32)
    sharing_kernel[(1,)](out := torch.empty(16, 64), x, codes.clone(), stores)
    assert torch.equal(out, x @ ((codes & 15) + (codes >> 4) + stores * ((codes >> 4) + 1)).float().T)


@triton.jit
def overwriting_kernel(out, x, turns):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    first, total = tl.load(x + at), tl.zeros((64, 64), tl.float32)
    for _ in range(turns):
        latest = tl.load(x + at)
        tl.store(x + at, latest + 1)
        total = tl.dot(first, latest, total)
    tl.store(out + at, total)


def test_dot_takes_what_memory_held_at_the_load():
    x = torch.randint(-3, 4, (64, 64)).float()
    overwriting_kernel[(1,)](out := torch.empty(64, 64), x.clone(), 3)
    assert torch.equal(out, x @ (3 * x + 3))


@triton.jit(do_not_specialize=["start", "back"])
def wrapping_kernel(out, x, start, back, far, PRODUCT: tl.constexpr):
    rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    index = (rows * 64 + start) + (columns - back)
    tile = tl.load(x + far + index, index < 0 if not PRODUCT else rows >= 0, 0.0)
    tl.store(out + (rows * 64 + columns), tl.dot(tile, tile) if PRODUCT else tile)


def test_an_index_wraps_as_the_sum_of_its_parts_does():
    x, out = torch.randint(-3, 4, (64, 64)).float(), torch.empty(64, 64)
    # Each part fits in 32 bits, and their sum is 2^31 or more, which wraps to the start of x.
    for product in (False, True):
        wrapping_kernel[(1,)](out, x, 2**30, -(2**30), 2**31, product)
        assert torch.equal(out, x @ x if product else x)
    # A run that crosses the end of the type breaks there.
    with pytest.raises(ingot.DeviceError, match="load"):
        wrapping_kernel[(1,)](out, x, 2**30, 7 - 2**30, 7 - 2**31, True)
