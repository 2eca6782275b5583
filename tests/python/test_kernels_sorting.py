import pytest
import torch
from forms import by_forms, check, check_exported
from torch.export import Dim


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
        values, index = by_forms(torch.mode, x, dim, True)
        assert torch.equal(values, torch.mode(x, dim, True).values)
        assert torch.equal(x.gather(dim, index), values)


def test_running_extremes():
    rising = torch.randint(50, (2, 2500)) + torch.arange(2500) // 30
    for x in (awkward(30, 20), rising, -rising.double(), torch.zeros(2, 0)):
        for dim in (0, 1):
            check(torch.cummax, x, dim)
            check(torch.cummin, x, dim)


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
