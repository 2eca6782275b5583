"""Indices under the compiler: those that it checks, those that it finds, and writes through them."""

import math

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from against_eager import check_ir, check_package, package
from exporting import dim

import ingot

aten = torch.ops.aten
TABLE = torch.arange(12.0).view(4, 3)


@pytest.mark.parametrize(
    ("model", "bad"),
    [
        (lambda i: F.embedding(i, TABLE), -1),
        (lambda i: TABLE[i], -5),
        (lambda i: TABLE.take(i), 12),
        (lambda i: TABLE[:, 0].gather(0, i), -1),
        (lambda i: TABLE.index_select(0, i), -1),
        (lambda i: TABLE.index_add(0, i, TABLE[:2]), -1),
        (lambda i: TABLE.index_copy(0, i, TABLE[:2]), -1),
        (lambda i: TABLE[0].scatter(0, i, 5.0), -1),
        (lambda i: TABLE[0].scatter_reduce(0, i, TABLE[1], "amax"), 3),
        (lambda i: F.cross_entropy(TABLE[:2], i), -1),
        (lambda i: F.multi_margin_loss(TABLE[:2], i), -1),
        (lambda i: F.one_hot(i, 4), 4),
        (lambda i: F.one_hot(i, 4), -1),
        (lambda i: F.max_unpool1d(TABLE[:1, :2], i[None], 2), 4),
        (lambda i: TABLE[0].masked_scatter(TABLE[0] < i[1], TABLE[1, :2]), 3),
        (lambda i: F.binary_cross_entropy(i / 2, i / 4), 3),
    ],
)
def test_what_eager_refuses_is_refused(tmp_path, model, bad):
    good, bad = torch.tensor([1, 2]), torch.tensor([1, bad])
    with pytest.raises((IndexError, RuntimeError)):
        model(bad)
    run = package(model, (good,), tmp_path, "cpu")
    torch.testing.assert_close(run(good), model(good))
    with pytest.raises(ingot.Error, match=r"indexing.py:\d+: "):
        run(bad)


def test_an_index_that_selects_nothing_is_not_looked_at():
    check_ir(lambda x, i: (x[i], TABLE[i, i[:0]]), [(torch.zeros(2, 0), torch.tensor([-9]))])


def test_a_write_is_finished_before_its_mirror_image_is_read(tmp_path, device):
    def model(table, rows, new):
        table[rows] = new
        return table.add_(table.flip(0)).sum(1)

    calls = [(torch.randn(n, 8), torch.tensor([2, 0]), torch.randn(2, 8)) for n in (6, 3, 20_000)]
    check_package(model, calls, tmp_path, device, ({0: dim(low=3, high=70_000)}, None, None))


@triton.jit
def add_reversed(source, target, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(target + at, at < n) + tl.load(source + n - 1 - at, at < n), at < n)


@pytest.mark.usefixtures("opaque_kernels")
def test_a_kernel_keeps_the_copy_that_it_was_given(tmp_path, device):
    def model(x):
        add_reversed[(triton.cdiv(x.numel(), 64),)](x.clone(), x, x.numel(), BLOCK=64)
        return x * 2

    run = package(model, (torch.randn(48),), tmp_path, device, ({0: dim(low=2, high=2**21)},))
    for x in (torch.randn(n, device=device) for n in (5, 100_000)):
        torch.testing.assert_close(run(x.clone()), (x + x.flip(0)) * 2)


def test_searches_in_a_view_and_for_nan(tmp_path, device):
    def model(offsets, values):
        return torch.searchsorted(offsets[1:], values, right=True), torch.bucketize(values, offsets)

    example = torch.zeros(4), torch.zeros(11)
    real = torch.tensor([0.0, 2, 2, 9, 20]), torch.tensor([-1, 0, 2, 8.5, 20, math.inf, math.nan])
    check_package(model, [example, real], tmp_path, device, ({0: dim("b", 3, 99)}, {0: dim()}))


def test_the_first_true_wins(tmp_path, device):
    calls = [(torch.ones(4, 12, dtype=torch.bool),), *((torch.rand(size) > 0.8,) for size in ((1, 40), (9, 700)))]
    check_package(lambda ends: ends.max(1).indices, calls, tmp_path, device, ({0: dim(), 1: dim("t", 2)},))


def test_the_index_of_a_tie_or_a_nan_is_logical(tmp_path, device):
    def model(x):
        pooled = F.max_pool2d(x.T[None], 3, 2, 1, return_indices=True)
        return x.T.argmax(), x.T.argmin(1), x.T.max(0), x.T.cummax(1), pooled

    ties = torch.randint(3, (12, 17)).float()
    check_package(model, [(ties,), (ties.masked_fill(torch.rand(12, 17) < 0.2, math.nan),)], tmp_path, device)


def test_on_the_cpu_the_last_of_several_writes_stays(tmp_path):
    def model(x, rows, values):
        return x.scatter(0, rows, values), x.index_copy(0, rows[:, 0], values), x.index_put((rows[:, 1],), values)

    calls = [(torch.zeros(5, 2), torch.randint(5, (2, n)).T, torch.randn(n, 2)) for n in (10, 60_000)]
    length, threads = {0: dim(low=2, high=100_000)}, torch.get_num_threads()
    # Eager's own threads would race.
    torch.set_num_threads(1)
    try:
        check_package(model, calls, tmp_path, "cpu", (None, length, length))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_scatters_that_reduce(tmp_path, device, dtype):
    def model(x, index, source):
        kinds = (("sum", True), ("mean", False), ("amax", False), ("amin", True))
        return [x.scatter_reduce(0, index, source, how, include_self=own) for how, own in kinds]

    source = torch.randint(-9, 9, (20, 3)).to(dtype)
    source[3, 1] = math.nan if dtype.is_floating_point else -(2**40)
    calls = [(torch.randint(-9, 9, (8, 3)).to(dtype), torch.randint(7, (20, 3)), source)]
    check_package(model, calls, tmp_path, device, tolerance=1e-2)


@pytest.mark.filterwarnings("ignore:Use of masked_fill_ on expanded")
def test_a_mask_fills_an_expanded_tensor():
    check_ir(lambda x, mask: x.expand(3, 4).masked_fill_(mask, 7) + 0, [(torch.zeros(4), torch.eye(3, 4).bool())])


def test_a_loop_over_experts(tmp_path, device):
    def model(x, choices, weights):
        out, routed = torch.zeros_like(x), F.one_hot(choices, 3).permute(2, 1, 0)
        for expert in range(3):
            rank, token = torch.where(routed[expert])
            out.index_add_(0, token, F.silu(x[token] @ weights[expert]) * (rank[:, None] + 1))
        return out

    def call(tokens, experts):
        return torch.randn(tokens, 8), torch.randint(experts, (tokens, 2)), torch.randn(3, 8, 8)

    count = {0: dim(low=2, high=64)}
    check_package(model, [call(12, 3), call(40, 3), call(2, 1)], tmp_path, device, (count, count, None), 1e-4)


def test_jagged_rows_are_padded_and_packed_again():
    def model(values, offsets):
        padded = aten._jagged_to_padded_dense_forward(values, [offsets], [4], -1.0)
        return padded, aten._padded_dense_to_jagged_forward(padded * 2, [offsets], 9)

    check_ir(model, [(torch.randn(9, 2), torch.tensor(offsets)) for offsets in ([0, 2, 2, 6, 9], [0, 0, 4, 8, 9])])
