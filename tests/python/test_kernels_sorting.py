import exporting
import pytest
import torch
from decomposing import check, check_exported, check_lowered, decomposed, decomposed_as_on_cpu
from torch.export import Dim

import ingot


def awkward(*shape):
    """Floats with many ties, zeros of both signs, infinities and NaNs of both signs."""
    odd = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, -torch.nan])
    return torch.where(torch.rand(shape) < 0.1, odd[torch.randint(6, shape)], torch.randn(shape).round(decimals=1))


@pytest.mark.parametrize("length", [0, 1, 31, 32, 33, 256, 257, 1025, 20011])
def test_sort_is_stable_at_any_length(length):
    for descending in (False, True):
        check(torch.sort, awkward(3, length), stable=True, descending=descending)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64])
def test_sort_types_axes_and_layouts(dtype):
    x = (torch.randn(3, 70, 4, dtype=torch.float64) * (2**60 if dtype == torch.int64 else 2)).to(dtype)
    for dim in range(3):
        check(torch.sort, x.permute(2, 0, 1), dim=dim, stable=True, descending=dim == 1)
    check(torch.argsort, x[:, ::2], dim=1, stable=True)
    check(torch.sort, x[0, 0, 0])


@pytest.mark.parametrize("k", [0, 1, 5, 50, 700, 3000])
def test_topk(k):
    x = torch.randperm(6000).view(3000, 2).float()
    x[7] = torch.nan
    check(torch.topk, x, k, dim=0)
    check(torch.topk, x.t(), k, largest=False)


def test_order_statistics():
    x = torch.randperm(1200).view(4, 300).float()
    x[1, 17] = torch.nan
    for dim, keepdim in [(0, True), (1, False)]:
        check(torch.kthvalue, x, 3, dim, keepdim)
        check(torch.median, x, dim, keepdim)
        check(torch.nanmedian, x, dim, keepdim)
    for whole in (x, x[0], x[0].long(), x[:0], x[1, 17]):
        check(torch.median, whole)
        check(torch.nanmedian, whole)


def test_mode_points_at_the_smallest_most_frequent_value():
    x = torch.randint(9, (5, 1500)).float()
    for dim in (0, 1):
        values, index = decomposed(torch.mode, x, dim, True)
        assert torch.equal(values, torch.mode(x, dim, True).values)
        assert torch.equal(x.gather(dim, index), values)


def assert_ties_as_in_eager(x, ranks):
    calls = [(torch.mode, ())] if not x.isnan().any() else []
    calls += [(torch.sort, ()), (torch.sort, (0, True)), (torch.argsort, (-1, True))]
    calls += [(function, (1,)) for function in (torch.median, torch.nanmedian)]
    for k in ranks:
        calls += [(torch.kthvalue, (k,)), (torch.topk, (k,)), (torch.topk, (k, -1, False, False))]
    for function, args in calls:
        torch.testing.assert_close(
            decomposed_as_on_cpu(function, x, *args), function(x, *args), rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("length", [1, 2, 4, 17, 70, 700])
def test_ties_go_as_in_eager_on_the_cpu(length):
    ranks = {1, min(3, length), max(length // 64, 1), length // 64 + 1, (length + 1) // 2, length}
    for x in (torch.zeros(1, length), torch.randint(4, (9, length)).bfloat16(), awkward(length, 9).t()):
        assert_ties_as_in_eager(x, ranks)


def test_ties_go_as_in_eager_where_quicksort_gives_way_to_a_heap():
    x = torch.randint(20, 24, (8, 48))
    # Each median of three is then the second smallest of what is left.
    x[:, 1:20:2], x[:, 24:34] = torch.arange(1, 20, 2), torch.arange(0, 20, 2)
    assert_ties_as_in_eager(x, [41])


def test_ties_among_integers_go_as_in_eager_on_both_sides_of_its_radix_sort(tmp_path):
    ids = torch.randint(5, (32768,))
    assert torch.equal(decomposed_as_on_cpu(torch.argsort, ids), ids.argsort())
    shape = {0: Dim("ids", min=1, max=2**16)}
    ingot.export(lambda x: x.argsort(), (ids[:9],), tmp_path / "m.ingot", (shape,), ["cpu"], tune=False, validate=False)
    for x in (ids[:40], ids[1:], ids):
        assert torch.equal(ingot.load(tmp_path / "m.ingot", "cpu")(x), x.argsort())


def route(scores):
    return scores.topk(3).indices, scores.argsort(descending=True), scores.max(1).indices, scores.argmin()


def test_a_router_with_tied_scores_picks_the_experts_that_eager_does(tmp_path):
    shape = {0: Dim("tokens", max=64), 1: Dim("experts", min=3, max=512)}
    ingot.export(route, (torch.randn(5, 6),), tmp_path / "model.ingot", (shape,), ["sm_90", "cpu"], tune=False)
    model = ingot.load(tmp_path / "model.ingot", "cpu")
    for scores in (torch.full((2, 8), 0.5), torch.randint(3, (7, 40)).float(), torch.randint(9, (3, 500)).float()):
        exporting.agree(model(scores), route(scores))
    assert "select_top" not in str(exporting.plan_of(tmp_path / "model.ingot", "sm_90")["kernels"])


def test_a_router_with_tied_scores_picks_the_experts_that_eager_does_on_a_gpu(gpu, tmp_path):
    def experts(scores):
        return scores.topk(3).indices.sort().values

    scores = torch.randint(3, (7, 40), device="cuda").float()
    exporting.agree(exporting.compiled(experts, (scores,), tmp_path, "cuda")(scores), experts(scores))


def test_running_extremes():
    rising = torch.randint(50, (2, 2500)) + torch.arange(2500) // 30
    for x in (awkward(30, 20), rising, -rising.double(), torch.zeros(2, 0)):
        for dim in (0, 1):
            check_lowered(torch.cummax, x, dim)
            check_lowered(torch.cummin, x, dim)


def test_exported_at_dynamic_sizes(device, tmp_path):
    def rank(x, distinct):
        return [
            *torch.sort(x, stable=True, descending=True),
            *torch.cummax(x, 1),
            *torch.topk(distinct, 2),
            *torch.median(distinct, 1),
            torch.kthvalue(distinct, 1).values,
            torch.mode(x.nan_to_num(), 1).values,
        ]

    sizes = [(2, 40), (1, 2), (3, 300), (1, 5000), (0, 9)]
    inputs = [(awkward(rows, n), torch.randperm(rows * n).view(rows, n).float()) for rows, n in sizes]
    shape = {0: Dim("rows", max=8), 1: Dim("n", min=2, max=8192)}
    check_exported(rank, inputs, (shape, shape), device, tmp_path)
