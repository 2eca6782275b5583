import pytest
import torch
import torch.nn.functional as F
from decomposing import check, check_exported, check_lowered, decomposed
from exporting import agree, compiled
from torch.export import Dim

import ingot


def put(x, index, values, accumulate=False):
    return torch.ops.aten.index_put_(x.clone(), index, values, accumulate)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(mode):
    table, indices = torch.randn(9, 300), torch.randint(9, (60,))
    offsets = torch.tensor([0, 0, 1, 5, 5, 41, 60])
    check(F.embedding_bag, indices, table, offsets[:-1], mode=mode)
    check(F.embedding_bag, indices, table, offsets, mode=mode, include_last_offset=True, padding_idx=3)
    check(F.embedding_bag, indices.view(6, 10).int(), table.double().t()[:9], mode=mode)


def test_max_norm_shrinks_the_rows_that_are_used():
    def look_up(indices, table):
        table = table.clone()
        return F.embedding(indices, table, max_norm=2.0), table

    check(look_up, torch.randint(9, (2, 4)), torch.randn(9, 5))


def test_embedding_bag_weights():
    weights = torch.randn(6, 10)
    check(F.embedding_bag, torch.randint(9, (6, 10)), torch.randn(9, 5), mode="sum", per_sample_weights=weights)


@pytest.mark.parametrize("shape", [(), (0,), (50,), (4, 0, 3), (5, 6, 7)])
def test_nonzero(shape):
    x = torch.randn(shape).relu()
    check(torch.nonzero, x)
    check(torch.nonzero, torch.zeros(shape))
    check(torch.masked_select, x, x > 0.5)
    for size in (0, 4, 300) if shape else ():
        check(torch.nonzero_static, x, size=size, fill_value=-7)


def test_masks_as_indices():
    x, plane, rows = torch.randn(5, 6, 7), torch.rand(5, 6) > 0.5, torch.arange(6) % 2 == 0
    check(lambda: (x[plane], x[:, rows], x[x > 9], x[torch.tensor([4, 0, 1]), rows]))
    for accumulate in (False, True):
        for values in (torch.tensor(2.0), torch.randn(1, 7), torch.randn(int(plane.sum()), 7)):
            check(put, x, [plane], values, accumulate)
        check(put, x, [None, rows], torch.randn(7), accumulate)
        check(put, x, [None, rows], torch.randn(5, 1, 7), accumulate)
    with pytest.raises(RuntimeError, match="expected a mask as long as axis 0"):
        decomposed(lambda: x[rows])


def test_sums_of_integers():
    x, index, values = torch.randint(2**50, (5, 3)), torch.randint(5, (40,)), torch.randint(2**50, (40, 3))
    check_lowered(put, x, [index - 2], values, True)
    check_lowered(torch.index_add, x, 0, index, values, alpha=3)
    check_lowered(torch.scatter_add, x, 0, index[:, None].expand(40, 3), values)
    check_lowered(put, x % 2 == 0, [index[:3]], values[:3] % 2 == 0, True)


@pytest.mark.parametrize("reduce", ["prod", "mean", "amax", "amin"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_scatter_reductions(reduce, dtype):
    x, src = torch.randn(4, 9, 3).mul(3).to(dtype), torch.randn(4, 8, 3).mul(3).to(dtype)
    if dtype.is_floating_point:
        src[0, 0, 0] = torch.nan
    for include_self in (False, True):
        check_lowered(torch.scatter_reduce, x, 1, torch.randint(9, (3, 7, 2)), src, reduce, include_self=include_self)
        check_lowered(torch.index_reduce, x, -2, torch.randint(9, (8,)), src, reduce, include_self=include_self)


@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "max", "min"])
def test_segment_reduce(reduce):
    x, lengths = torch.randn(2, 9, 3), torch.tensor([[2, 0, 7], [4, 4, 1]])
    check(torch.segment_reduce, x, reduce, lengths=lengths, axis=1)
    check(torch.segment_reduce, x[0], reduce, offsets=torch.tensor([0, 3, 3, 9]), initial=0.5)


def test_repeats_and_unique_values():
    x = torch.randint(3, (40, 2))
    check(torch.repeat_interleave, x[:, 0].int())
    check(torch.repeat_interleave, x, x[:, 1], dim=0, output_size=int(x[:, 1].sum()))
    for function in (torch.unique, torch.unique_consecutive):
        for values, dim in [(x.float(), None), (x[:0], None), (x, 0), (x, 1)]:
            got = decomposed(function, values, dim=dim, return_inverse=True, return_counts=True)
            torch.testing.assert_close(got, function(values, dim=dim, return_inverse=True, return_counts=True))


def test_isin():
    x = torch.randint(300, (9, 20)).float()
    x[0, 0] = torch.nan
    for count in (0, 10, 150):
        tests = x.flatten()[:count]
        check(torch.isin, x, tests)
        check(torch.isin, x, tests.nan_to_num().long(), invert=True)


def test_histograms():
    x, real = torch.randint(20, (700,)), torch.randn(700)
    check(torch.bincount, x)
    check(torch.bincount, x, real, minlength=30)
    check(torch.bincount, x[:0], minlength=2)
    for values in (real, torch.ones(5), real[:0]):
        check(torch.histc, values, 7)
        check(torch.histc, values, 7, -1, 1)
    with pytest.raises(RuntimeError, match="not negative"):
        decomposed(torch.bincount, x - 1)


def test_an_index_out_of_range_is_a_fault():
    x = torch.randn(4, 3)
    with pytest.raises(ingot.DeviceError, match="index is out of range"):
        decomposed(F.embedding_bag, torch.tensor([[0, 2]]), x[:2])
    with pytest.raises(ingot.DeviceError, match="offsets are out of order"):
        decomposed(F.embedding_bag, torch.tensor([0, 1]), x, torch.tensor([0, 2, 1]))


@pytest.mark.parametrize("reduce", ["amax", "prod"])
def test_a_reduction_at_an_index_out_of_range_is_a_fault(tmp_path, reduce):
    x, index = torch.randn(4, 3), torch.tensor([[0]])
    package = compiled(lambda x, index: x.scatter_reduce(1, index, x, reduce), (x, index), tmp_path, "cpu")
    with pytest.raises(ingot.DeviceError, match="index is out of range"):
        package(x, index + 3)


def test_exported_at_dynamic_sizes(device, tmp_path):
    def select(x, ids, table):
        changed = x.clone()
        changed[x > 0] = x[x > 0] * 2
        return [
            changed,
            x.nonzero(),
            x[ids > 2],
            x.repeat_interleave(ids, dim=0),
            *torch.unique(ids, return_inverse=True, return_counts=True),
            torch.bincount(ids),
            table.scatter_reduce(0, ids[:, None].expand(-1, 4), x, "amax"),
            F.embedding_bag(ids, table, ids.new_zeros(2)),
            x[ids > 2].sort(dim=0).values,
        ]

    inputs = [(torch.randn(n, 4).relu(), torch.randint(6, (n,)), torch.randn(6, 4)) for n in (20, 0, 1, 1000)]
    inputs.append((torch.zeros(3, 4), torch.zeros(3, dtype=torch.int64), torch.randn(6, 4)))
    n = Dim("n", max=1024)
    check_exported(select, inputs, ({0: n}, {0: n}, None), device, tmp_path)


def test_fbgemms_complete_cumsum_exports(device, tmp_path):
    def offsets(lengths):
        return F.pad(lengths.cumsum(0, dtype=lengths.dtype), [1, 0])

    with torch.library._scoped_library("fbgemm", "FRAGMENT") as library:
        if not hasattr(torch.ops.fbgemm, "asynchronous_complete_cumsum"):
            library.define("asynchronous_complete_cumsum(Tensor t_in) -> Tensor")
            library.impl("asynchronous_complete_cumsum", offsets, "CompositeExplicitAutograd")
        lengths = torch.randint(9, (20_000,), dtype=torch.int32, device=device)
        op = torch.ops.fbgemm.asynchronous_complete_cumsum
        package = compiled(lambda x: op(x), (lengths[:5],), tmp_path, device, ({0: Dim("n", max=20_000)},))
    for count in (0, 1, 20_000):
        agree(package(lengths[:count]), offsets(lengths[:count]))
