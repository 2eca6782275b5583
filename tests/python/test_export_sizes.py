"""The whole declared range runs, and nothing leaks from the example."""

import math

import pytest
import torch
import triton
from exporting import agree, compiled, dim, kernels, target, variants
from torch.export import Dim
from user_kernels import scale, softmax

import ingot


@pytest.mark.parametrize("example", [1, 16])
@pytest.mark.usefixtures("opaque_kernels")
def test_neither_one_nor_sixteen_leaks(tmp_path, device, example):
    package = compiled(
        lambda x: scale(x.cos()).sum(1), (torch.randn(example, 3, device=device),), tmp_path, device, ({0: dim()},)
    )
    assert len(variants(tmp_path, device)) == 1
    for rows in (1, 2, 16, 17):
        x = torch.randn(rows, 3, device=device)
        agree(package(x), 2 * x.cos().sum(1))


def branching(x):
    if x.shape[0] == 0:
        return x.new_zeros(1)
    if x.shape[0] > 100:
        return scale(x)[:100]
    return (x + 1).squeeze() if x.shape[0] % 2 else x - 1


def test_host_branches_become_variants(tmp_path, device):
    package = compiled(branching, (torch.randn(4, device=device),), tmp_path, device, ({0: dim("n", 0, 500)},))
    for n in (0, 1, 2, 3, 100, 101, 500):
        x = torch.randn(n, device=device)
        expected = 2 * x[:100] if n > 100 else branching(x)
        agree(package(x), expected)


def home_made_power(n):
    n -= 1
    for shift in (1, 2, 4, 8, 16):
        n |= n >> shift
    return n + 1


@pytest.mark.parametrize(
    "power",
    [
        triton.next_power_of_2,
        home_made_power,
        lambda n: 1 << (n - 1).bit_length(),
        lambda n: 2 ** math.ceil(math.log2(n)),
    ],
)
def test_a_block_that_follows_a_size_is_an_alternative(tmp_path, device, power):
    def model(x):
        return softmax(x, max(int(power(x.shape[1])), 16))

    package = compiled(model, (torch.randn(2, 20, device=device),), tmp_path, device, ({1: dim("n", 1, 200)},))
    assert len(variants(tmp_path, device)) == 1
    for n in (1, 16, 17, 64, 129, 200):
        x = torch.randn(2, n, device=device)
        agree(package(x), x.softmax(1))


def test_independent_choices_add_up(tmp_path, device):
    def model(x, y):
        return softmax(x), softmax(y.double())

    shapes = ({1: dim("m", 1, 16)}, {1: dim("n", 1, 16)})
    package = compiled(model, tuple(torch.randn(2, 3, 5, device=device)), tmp_path, device, shapes)
    assert len({(k["config"], k["binary"]) for k in kernels(tmp_path, device)}) <= 2 * 6 + 2
    x, y = torch.randn(3, 2, device=device), torch.randn(3, 16, device=device)
    agree(package(x, y), (x.softmax(1), y.double().softmax(1)))


def test_python_arithmetic_stays_symbolic(tmp_path, device):
    def model(x):
        n = len(x)
        assert isinstance(n, int)
        return scale(x, 1 / math.sqrt(float(n)))[: min(n, 5)] * int(n / 2) + torch.tensor([n], device=x.device)

    package = compiled(model, (torch.randn(8, device=device),), tmp_path, device, ({0: dim()},))
    for n in (1, 4, 5, 333):
        x = torch.randn(n, device=device)
        agree(package(x), (x / math.sqrt(n))[:5] * (n // 2) + n)


def limited(x):
    if x.shape[0] > 64:
        raise RuntimeError("too long for this kernel")
    return scale(x)


def unrolled(x):
    return sum(x[i] for i in range(x.shape[0]))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (limited, rf"sizes.py:{limited.__code__.co_firstlineno + 2}.*n = 65.*too long"),
        (unrolled, rf"cannot be covered.*sizes.py:{unrolled.__code__.co_firstlineno + 1}.*n = "),
    ],
)
def test_a_range_that_cannot_be_covered_is_refused(tmp_path, model, message):
    with pytest.raises(ingot.ExportError, match=message):
        ingot.export(model, (torch.randn(4),), tmp_path / "m.ingot", ({0: dim("n", 1, 100)},), ["cpu"])


def test_an_open_range_covers_what_it_can(tmp_path, device):
    shapes = ({0: Dim.AUTO},)
    report = ingot.export(limited, (torch.randn(4, device=device),), tmp_path / "m.ingot", shapes, [target(device)])
    assert report.sizes == {"x.shape[0]": (0, 64)}
    assert "too long" in report.notes[0]
    package = ingot.load(tmp_path / "m.ingot", device)
    x = torch.randn(65, device=device)
    agree(package(x[:64]), x[:64] * 2)
    with pytest.raises(ingot.InputError, match="64"):
        package(x)


def test_derived_and_tied_sizes_are_checked(tmp_path, device):
    n = dim()
    example = torch.randn(3, device=device), torch.randn(7, device=device)
    package = compiled(lambda x, y: x + y[1::2], example, tmp_path, device, ({0: n}, {0: 2 * n + 1}))
    x, y = torch.randn(10, device=device), torch.randn(21, device=device)
    agree(package(x, y), x + y[1::2])
    with pytest.raises(ingot.InputError, match=r"y.*n = 10.*20"):
        package(x, y[:20])


def test_values_set_grids_allocations_and_scalars(tmp_path, device):
    def model(x, lengths):
        longest = int(lengths.max())
        first, second = lengths[:2].tolist()
        padded = torch.zeros(longest, device=x.device)
        padded[:first] = x[:first]
        return scale(padded, x.sum().item()), x[second], x[x > 0], x[: lengths[0]]

    x = torch.randn(50, device=device)
    package = compiled(model, (x, torch.tensor([3, 9, 4], device=device)), tmp_path, device)
    for lengths in ([1, 0, 2], [40, 7, 300], [0, 0, 0]):
        x = torch.randn(50, device=device)
        padded = torch.nn.functional.pad(x[: lengths[0]], (0, max(lengths) - lengths[0]))
        expected = padded * x.sum(), x[lengths[1]], x[x > 0], x[: lengths[0]]
        agree(package(x, torch.tensor(lengths, device=device)), expected)


def test_a_branch_on_a_value_is_checked_at_run_time(tmp_path, device):
    def model(x):
        return x * 2 if scale(x).sum() > 0 else x - 1

    x = torch.rand(5, device=device)
    package = compiled(model, (x,), tmp_path, device)
    with pytest.raises(ingot.InputError, match=r"test_export_sizes.py:\d+"):
        package(-x)
    agree(package(x + 1), (x + 1) * 2)
    with pytest.raises(ingot.ExportError, match=r"torch\.cond"):
        compiled(model, [(x,), (-x,)], tmp_path, device)


@pytest.mark.usefixtures("opaque_kernels")
def test_cond_and_while_loop(tmp_path, device):
    weight = torch.randn(3, 3, device=device)

    def model(x, limit, double=scale):
        y = torch.cond(x.sum() > 0, lambda x: double(x) @ weight, lambda x: x.cos(), (x,))
        start = (torch.zeros((), dtype=torch.int64, device=x.device), y, x)
        return torch.while_loop(lambda i, a, b: i < limit, lambda i, a, b: (i + 1, b.clone(), a + b / 2), start)

    def reference(x, limit):
        a, b = (x * 2) @ weight if x.sum() > 0 else x.cos(), x
        for _ in range(limit):
            a, b = b, a + b / 2
        return limit, a, b

    example = torch.rand(4, 3, device=device), torch.tensor(2, device=device)
    package = compiled(model, example, tmp_path, device, ({0: dim()}, None))
    for rows, sign, limit in ((1, 1, 0), (7, -1, 3), (2, 1, 5)):
        given = sign * torch.rand(rows, 3, device=device), torch.tensor(limit, device=device)
        agree(package(*given), reference(*given))


@pytest.mark.parametrize("same_at_one", [lambda x: x.T.contiguous(), lambda x: x[:, :2].reshape(-1)])
def test_a_copy_that_is_a_view_at_size_one(tmp_path, device, same_at_one):
    def model(x):
        same_at_one(x).add_(1)
        return x * 2

    package = compiled(model, (torch.randn(5, 3, device=device),), tmp_path, device, ({0: dim()},))
    for rows in (1, 2):
        x = torch.randn(rows, 3, device=device)
        agree(package(x.clone()), model(x.clone()))


@torch.jit.script
def scripted(x, notes: list[int]):
    notes.append(1)
    return x / x.size(-1) ** 0.5


def through_script(x):
    notes = [2]
    return scripted(x, notes) * len(notes)


@pytest.mark.parametrize(
    "model",
    [
        through_script,
        lambda x: torch.nn.functional.max_pool1d(x, 3, 2, 1, ceil_mode=True) + torch.max_pool1d(x[0], [2]).sum(),
        lambda x: x.take_along_dim(x[:1, :2].argsort(1), 1).sum(1, True) + x.take_along_dim(x.argmax(2, True), -1),
        lambda x: x.take_along_dim(x.argmin()[None]),
        lambda x: torch.kron(x[0, :2, :3], x),
        lambda x: x * torch.randint(3, 4, x.shape, generator=None, device=x.device),
    ],
    ids=["script", "max_pool1d", "take_along_dim", "flat take", "kron", "no generator"],
)
def test_functions_whose_own_code_would_fix_a_size(tmp_path, device, model):
    def example(length):
        return torch.randn(2, 4, length, device=device)

    package = compiled(model, (example(9),), tmp_path, device, ({2: dim(low=4, high=99)},), validate=False)
    for x in map(example, (4, 31, 98)):
        agree(package(x), model(x))
