"""What a model assumes, and what a device cannot do, is known at export."""

import warnings

import pytest
import torch
import triton
import triton.language as tl
from exporting import agree, compiled, dim
from torch.export import Dim

import ingot


class Branch(torch.nn.Module):
    def forward(self, x):
        return x * 2 / x.shape[0] if x.shape[0] > 4 else x + 5


class Quads(torch.nn.Module):
    def forward(self, x):
        return x * 2 if x.shape[0] % 4 == 0 else x + 5


class Pair(torch.nn.Module):
    def forward(self, x, y):
        return x.sum() + y.sum() / x.shape[0]


def program(model, *dims):
    return torch.export.export(model, tuple(torch.ones(8) for _ in dims), dynamic_shapes=[{0: d} for d in dims])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: program(Branch(), None), "axis 0 of input 0 = 8"),
        (lambda: program(Branch(), None).module(check_guards=False), "axis 0 of input 0 = 8"),
        (lambda: program(Branch(), dim("n", 5, 64)), "n = 4.*>= 5"),
        (lambda: program(Branch(), dim("n", 5, 64)).module(), "n = 4.*>= 5"),
        (lambda: program(Quads(), Dim.AUTO), "% 4"),
    ],
)
def test_an_exported_program_keeps_its_guards(tmp_path, make, message):
    with pytest.raises(ingot.ExportError, match=message):
        compiled(make(), (torch.ones(8),), tmp_path, "cpu", ({0: dim("n", 2, 64)},))


def test_an_exported_program_serves_the_sizes_that_it_was_made_for(tmp_path):
    shared = dim("n", 2, 64)
    example, shapes = (torch.ones(8), torch.ones(8)), ({0: Dim.AUTO}, {0: Dim.AUTO})
    package = compiled(program(Pair(), shared, shared), example, tmp_path, "cpu", shapes)
    for n in (2, 33, 64):
        x, y = torch.randn(2, n)
        agree(package(x, y), Pair()(x, y))
    for m, n in ((1, 1), (65, 65), (8, 9)):
        with pytest.raises(ingot.InputError):
            package(torch.ones(m), torch.ones(n))


def test_hooks_on_compiled_modules_run(tmp_path):
    inner = torch.nn.Linear(4, 4)
    inner.compile(backend="eager")
    inner.register_forward_hook(lambda module, args, result: result + 1)
    model = torch.compile(torch.nn.Sequential(inner), backend="eager")
    model.register_forward_pre_hook(lambda module, args: (args[0].cos(),))
    model.register_forward_hook(lambda module, args, result: result * 2)
    package = compiled(model, (torch.ones(2, 4),), tmp_path, "cpu", {"input": {0: dim()}})
    x = torch.randn(5, 4)
    agree(package(x), (x.cos() @ inner.weight.T + inner.bias + 1) * 2)
    package.update_weights({"0.bias": torch.zeros(4)})
    agree(package(x), (x.cos() @ inner.weight.T + 1) * 2)


@pytest.mark.parametrize(
    "wrap", [lambda m, x: m, lambda m, x: lambda x: m(x), lambda m, x: torch.export.export(m, (x,))]
)
def test_training_mode_gets_a_warning(tmp_path, wrap):
    model, x = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Dropout()), torch.ones(4)
    with pytest.warns(UserWarning, match=r"training mode.*eval\(\)") as caught:
        compiled(wrap(model, x), (x,), tmp_path, "cpu", validate=False)
    assert [w.filename for w in caught if "eval()" in str(w.message)] == [compiled.__code__.co_filename]
    model[1].eval()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*training mode")
        compiled(wrap(model, x), (x,), tmp_path, "cpu", validate=False)


@triton.jit
def count_down(out, n: tl.int32):
    tl.store(out + tl.program_id(1), n)


def on_second_axis(x):
    count_down[(1, len(x))](out := torch.empty_like(x), 1)
    return out


def with_narrow_argument(x):
    count_down[(1, 1)](out := torch.empty_like(x), len(x) * 50000)
    return out[:1]


def on_first_axis(x):
    count_down[(len(x) * 1024, 1)](out := torch.empty_like(x), 1)
    return out[:1]


@pytest.mark.parametrize(
    ("model", "target", "message"),
    [
        (on_second_axis, "cpu", r"guards.py:\d+: kernel count_down.*65535 blocks on grid axis 1.*n = 65536"),
        (with_narrow_argument, "sm_90", r"guards.py:\d+: kernel count_down takes an i32.* at n = 65535"),
        (on_first_axis, "gfx942", r"guards.py:\d+: kernel count_down.*16777215 blocks on grid axis 0.*n = 16384"),
    ],
)
def test_a_limit_inside_the_declared_range_fails_the_export(tmp_path, model, target, message):
    example, path = (torch.ones(4, dtype=torch.int32),), tmp_path / "m.ingot"
    with pytest.raises(ingot.ExportError, match=message):
        ingot.export(model, example, path, ({0: dim("n", 1, 100_000)},), [target], tune=False)
    assert not path.exists()
    ingot.export(model, example, path, ({0: dim("n", 1, 16_000)},), [target], tune=False)


def test_a_split_scan_gives_way_where_the_rows_exceed_a_grid(tmp_path, device):
    shapes = ({0: dim("rows", 1, 100_000), 1: dim("n", 2, 20_000)},)
    package = compiled(lambda x: x.cumsum(-1), (torch.ones(2, 20_000, device=device),), tmp_path, device, shapes)
    for shape in ((3, 9000), (65536, 2)):
        x = torch.randint(0, 3, shape, device=device).float()
        agree(package(x), x.cumsum(-1))


TABLE = torch.randn(16, 4)


@pytest.mark.parametrize(
    ("rows", "longest"),
    [
        (lambda n: torch.nn.functional.embedding(torch.arange(n)[None].expand(2, n) + 2, TABLE), 14),
        (lambda n: TABLE[torch.arange(1, n + 1, dtype=torch.int32)], 15),
        (lambda n: TABLE.T.index_select(1, torch.arange(n)), 16),
        (lambda n: TABLE[torch.arange(n).clamp_(max=15)], None),
        (lambda n: TABLE[torch.arange(n)[:3]], None),
    ],
)
def test_a_table_of_positions_limits_the_range(tmp_path, rows, longest):
    def model(x):
        return rows(x.shape[0]) * 2

    if longest:
        with pytest.raises(ingot.ExportError, match=f"n = {longest + 1}, inside the declared range.*table of 16"):
            compiled(model, (torch.ones(5),), tmp_path, "cpu", ({0: dim(low=3, high=64)},), validate=False)
    package = compiled(model, (torch.ones(5),), tmp_path, "cpu", ({0: dim(low=3, high=longest or 64)},))
    agree(package(x := torch.ones(longest or 64)), model(x))
