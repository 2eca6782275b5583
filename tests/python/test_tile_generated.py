"""The kinds of kernel that the compiler generates for a GPU, on the CPU device."""

import torch
import torch.nn.functional as F
from exporting import agree, compiled


def pointwise(x, y, i, j):
    floats = [x.round(), x.frac(), x.sign(), x.sinc(), x.nan_to_num(), x.remainder(y), x.pow(y), x.nextafter(y)]
    special = [*x.frexp(), x.ldexp(j % 4), torch.special.i1(x), torch.special.bessel_j0(x), torch.special.bessel_y1(x)]
    integers = [i // j, i % j, i.fmod(j), i << j % 5, i.pow(3), i / j, i.to(torch.uint8) + 200, (i > 0) & (j > 0)]
    return floats, special, integers, F.softplus(x.double())


def test_pointwise(tmp_path):
    x, y = torch.randn(2, 1000) * 2
    inputs = x.clone(), y.clone(), torch.randint(-99, 99, (1000,)), torch.randint(-4, 4, (1000,)) * 2 + 1
    agree(compiled(pointwise, inputs, tmp_path, "cpu")(*inputs), pointwise(*inputs))


def across(x, long, counts):
    rows = [*x.max(1), *torch.var_mean(x, 0), x.logcumsumexp(1), *x.cummax(1), *x.sort(dim=1, stable=True)]
    split = [*torch.var_mean(long), long.log_softmax(0), long.double().cumsum(0), counts.cumsum(0)]
    return rows, split, torch.searchsorted(x[0].sort().values, x), x.index_add(0, counts[:40], x)


def test_reductions_scans_and_searches(tmp_path):
    inputs = torch.randn(40, 50), torch.randn(300_000), torch.randint(9, (300_000,))
    agree(compiled(across, inputs, tmp_path, "cpu")(*inputs), across(*inputs))
