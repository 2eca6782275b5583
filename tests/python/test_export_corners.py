"""One case of each kind of fault that the sweep of PyTorch's OpInfo samples has found."""

import numpy as np
import pytest
import torch
from exporting import agree, compiled, dim
from torch.cuda import jiterator
from torch.export import Dim
from torch.nn import functional

import ingot


def test_results_may_be_empty_behind_their_first_axis(tmp_path, device):
    def model(x, start):
        return x.new_ones(2, 0), x[:, :0].flip(0), x @ x.new_ones(5, 0), x.narrow(1, start, 0)

    inputs = torch.randn(3, 5, device=device), torch.tensor(2)
    agree(compiled(model, inputs, tmp_path, device)(*inputs), model(*inputs))


def test_a_model_may_hold_no_tensor_op(tmp_path, device):
    assert compiled(lambda n: 2 * n + 1, (3,), tmp_path, device)(20) == 41


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_the_mean_of_nothing_is_nan(tmp_path, device):
    def model(x):
        return torch.var_mean(x[x > 0]), torch.std_mean(x[:0])

    x = torch.randn(20, device=device)
    package = compiled(model, (x,), tmp_path, device)
    for given in (x, -x.abs()):
        agree(package(given), model(given))


def test_slices_of_an_open_size_run(tmp_path, device):
    x = torch.randn(5, device=device)
    package = compiled(lambda y: torch.trapezoid(y), (x,), tmp_path, device, ({0: Dim.AUTO(min=3)},))
    agree(package(x), torch.trapezoid(x))


def test_masks_made_from_positions_can_be_compared(tmp_path, device):
    def model(x):
        at = torch.arange(x.shape[0], device=x.device)
        return x * ((at > 2) == (at % 2 == 0))

    x = torch.randn(8, device=device)
    agree(compiled(model, (x,), tmp_path, device)(x), model(x))


def test_rare_arguments_of_common_ops(tmp_path, device):
    def model(x, index, cuts):
        rows = functional.embedding(index, x, sparse=True)
        return x.take(index), rows, x.tensor_split(cuts), functional.binary_cross_entropy(x, 1 - x, weight=x)

    def inputs(rows, index, cuts):
        return torch.rand(rows, 3, device=device), torch.tensor(index, device=device), torch.tensor(cuts)

    package = compiled(model, inputs(6, 2, [1, 3]), tmp_path, device, ({0: dim(low=2)}, None, None))
    other = inputs(9, 7, [4, 6])
    agree(package(*other), model(*other))


def test_windows(tmp_path, device):
    def model(x):
        windows = torch.hann_window, torch.hamming_window
        return [
            x * window(n, periodic, device=x.device) for window in windows for n in (1, 6) for periodic in (False, True)
        ]

    x = torch.randn(6, device=device)
    agree(compiled(model, (x,), tmp_path, device)(x), model(x))


def test_as_strided_stays_inside_its_tensor(tmp_path, device):
    def model(x):
        return x.as_strided((2, 2), (1, 2), 3) * 2

    x = torch.randn(20, device=device)
    for view in (x[5:15], x[::2]):
        with pytest.raises(ingot.ExportError, match=r"corners.py:\d+: as_strided depends on where an input lies"):
            compiled(model, (view,), tmp_path, device, validate=False)
    package = compiled(model, (x,), tmp_path, device, ({0: Dim.AUTO},))
    agree(package(x[:7]), model(x[:7]))
    with pytest.raises(ingot.InputError):
        package(x[:6].clone())


def test_as_strided_may_follow_an_inputs_own_layout(tmp_path, device):
    def model(x):
        return x.as_strided((3, 2), (x.stride(0), x.stride(0)), x.storage_offset() + x.stride(0)) * 2

    x = torch.randn(20, device=device)[3::2]
    agree(compiled(model, (x,), tmp_path, device)(x), model(x))


@pytest.mark.parametrize(
    ("model", "named"),
    [
        (lambda x: torch.complex(x, x).sqrt(), r"aten.sqrt.default \(on torch.complex64\)"),
        (lambda x: torch.geqrf(x), "aten.geqrf.default cannot be packaged"),
        (lambda x: jiterator._create_jit_fn("template <typename T> T same(T x) { return x; }")(x), "a jiterator"),
    ],
)
def test_a_refusal_names_the_op_and_its_line(tmp_path, model, named):
    with pytest.raises(ingot.ExportError, match=rf"corners.py:\d+: {named}"):
        compiled(model, (torch.randn(3, 4),), tmp_path, "cpu")


def _written(c, p):
    c[0, p] = -1
    return c + 0


@pytest.mark.parametrize(
    "model",
    [lambda c, p: c[0, p] * 2, _written, lambda c, p: torch.select_scatter(c, c.new_zeros(3), 1, p)],
    ids=["read", "write", "scatter"],
)
def test_an_int_index_is_checked_against_its_own_axis(tmp_path, device, model):
    c = torch.randn(3, 4, device=device)
    package = compiled(model, (c.clone(), 1), tmp_path, device)
    agree(package(c.clone(), 3), model(c.clone(), 3))
    for outside in (4, 5, -5):
        with pytest.raises(ingot.InputError):
            package(kept := c.clone(), outside)
        agree(kept, c, 0)


@pytest.mark.parametrize(
    "model",
    [lambda t, x: t[0, x.shape[0]] + x, lambda t, x: torch.select(x, 0, 1) + t],
    ids=["by a size", "into a size"],
)
def test_an_index_that_a_size_puts_out_of_range_is_refused(tmp_path, device, model):
    t, x = torch.randn(3, 4, device=device), torch.randn(3, device=device)
    package = compiled(model, (t, x), tmp_path, device, (None, {0: Dim.AUTO}))
    for n in range(1, 7):
        x = torch.randn(n, device=device)
        try:
            expected = model(t, x)
        except IndexError:
            with pytest.raises(ingot.InputError):
                package(t, x)
        else:
            agree(package(t, x), expected)


def test_a_constant_may_come_from_numpy(tmp_path, device):
    def model(x):
        return x * torch.from_numpy(np.arange(3, dtype="f4")).to(x.device)

    x = torch.randn(3, device=device)
    agree(compiled(model, (x,), tmp_path, device)(x), model(x))


def test_weights_in_another_folder_are_not_taken_from_beside_the_package(tmp_path):
    (other := tmp_path / "other").mkdir()
    first, second, x = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.randn(2)
    ingot.export(first, (x,), path := tmp_path / "m.ingot", targets=["cpu"], weights=tmp_path / "w.safetensors")
    ingot.export(second, (x,), path, targets=["cpu"], weights=other / "w.safetensors")
    with pytest.raises(ingot.PackageError, match="name it when loading"):
        ingot.load(path)
    agree(ingot.load(path, weights=other / "w.safetensors")(x), second(x))


def test_one_lowering_of_atan_and_round_serves_both_vendors(tmp_path):
    def model(x):
        return x.atan(), x.half().atan(), (torch.arange(-9, 9) / 2 + x[:18] * 0).round(), x.double().round()

    x = torch.randn(50) * 3
    report = ingot.export(model, (x,), tmp_path / "m.ingot", targets=["cpu", "gfx942"])
    assert list(report.targets) == ["cpu", "gfx942"]
    agree(ingot.load(tmp_path / "m.ingot", "cpu")(x), model(x), 1e-3)


def test_a_slice_whose_bounds_are_read_can_be_written(tmp_path, device):
    def model(x, bounds):
        first, last = bounds.tolist()
        out = x * 2
        out[first:last] = x[first:last] + 1
        out[:first] = 5
        out[last:] *= 3
        return out

    x = torch.randn(20, 3, device=device)
    package = compiled(model, (x, torch.tensor([3, 9], device=device)), tmp_path, device, ({0: dim()}, None))
    for pair in ([3, 9], [0, 20], [7, 7], [12, 40], [25, 30]):
        bounds = torch.tensor(pair, device=device)
        agree(package(x, bounds), model(x, bounds))
