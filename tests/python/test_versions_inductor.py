"""Ingot launches generated kernels as the installed Inductor would, and its patches still have something to patch."""

import contextlib
import importlib
import inspect
import re
from unittest import mock

import pytest
import torch
from exporting import agree, compiled, dim
from torch._inductor.runtime.triton_heuristics import GridExpr
from triton.backends.nvidia.compiler import CUDAOptions

import ingot
from ingot._compiler.inductor import driver, generated
from ingot._compiler.sizes import env
from ingot._compiler.sizes.exprs import value_at

COUNTS = [1, 31, 1025, 70_000, 9_000_001]
BLOCKS = {"XBLOCK": 32, "YBLOCK": 16, "ZBLOCK": 4, "R0_BLOCK": 512}


def combined(axes, default=None, least=0):
    fixed = {f"{axis}numel_0": 100 for axis in axes} | {f"{axis}numel_1": None for axis in axes}
    parts = {"num_kernels": 2, "min_blocks": least, "default_config": default, "no_x_dim_0": False, "no_x_dim_1": False}
    return {"combo_grid_meta": parts | fixed}


@pytest.mark.parametrize(
    ("kind", "names", "more"),
    [
        ("Grid1D", ["xnumel"], {}),
        ("Grid2D", ["xnumel", "ynumel"], {}),
        ("Grid3D", ["xnumel", "ynumel", "znumel"], {}),
        ("Grid2DWithYZOverflow", ["xnumel", "ynumel"], {}),
        ("SplitScanGrid", ["xnumel", "r0_numel"], {}),
        ("SequentialComboKernelGrid", ["xnumel_1"], combined("x", least=9)),
        ("RoundRobinComboKernelGrid", ["xnumel_1"], combined("x", {"XBLOCK": 1024})),
        ("SequentialComboKernelGrid", ["xnumel_1", "ynumel_1"], combined("xy")),
    ],
)
def test_grids_are_inductors(kind, names, more):
    meta = {"grid_type": kind, **more}
    blocks = BLOCKS | ({"XBLOCK": 1} if kind == "SplitScanGrid" else {})
    for shift in range(len(COUNTS)):
        counts = dict(zip(names, (COUNTS * 2)[shift:]))
        ours = tuple(value_at(extent, {}) for extent in generated._grid(meta, counts, blocks))
        theirs = GridExpr.from_meta(meta, blocks).eval_slow(dict(counts))
        if theirs[1] > 65535 and more:
            # PyTorch 2.10 asks for a grid that no GPU takes, though its kernel counts the third axis as later ones do.
            assert ours[0] == theirs[0] and ours[1] <= 65535 and 0 <= ours[1] * ours[2] - theirs[1] < ours[2]
        else:
            assert ours == theirs


@torch._inductor.config.patch(force_disable_caches=True)
def test_kernels_have_inductors_options_and_constants(tmp_path):
    def model(x, y):
        return x.softmax(1), (x + y.T).contiguous(), x.flatten().cumsum(0), torch._foreach_mul([x, y], 2.0)

    def inputs(rows):
        return torch.rand(rows, 40), torch.rand(40, rows)

    rows = dim(low=2, high=100_000)
    made, read = [], generated.call
    with mock.patch.object(generated, "call", lambda *args: made.append((args[0], read(*args))) or made[-1][1]):
        package = compiled(model, inputs(3000), tmp_path, "cpu", ({0: rows}, {1: rows}), validate=False)
    given = inputs(70)
    agree(package(*given), model(*given))

    kinds = {tuner.inductor_meta["grid_type"] for tuner, _ in made}
    assert {"Grid1D", "SplitScanGrid"} < kinds and any("Combo" in kind for kind in kinds)
    defaults = CUDAOptions().__dict__
    for tuner, call in made:
        meta = tuner._create_compile_meta(tuner.configs[0])
        options = tuner._create_compile_options(tuner.configs[0], meta)
        assert defaults | call.options == defaults | {name: options[name] for name in options.keys() & defaults}
        constants = {
            name: leaf.value for name, leaf in zip(call.kernel.arg_names, call.args) if name in meta["constants"]
        }
        assert constants.items() <= meta["constants"].items()
        assert {name for name, kind in meta["signature"].items() if kind == "constexpr"} <= constants.keys()


@pytest.mark.parametrize("module", env._LAYOUT_CODE)
def test_the_functions_that_only_work_out_layouts_still_exist(module):
    defined = set(re.findall(r"def (\w+)\(", inspect.getsource(importlib.import_module(module))))
    assert env._LAYOUT_CODE[module] <= defined


@torch._inductor.config.patch(force_disable_caches=True)
def test_float8_is_lowered_alike_where_a_gpu_is_present(tmp_path):
    def model(x, scale):
        return (x.float() * scale).to(torch.float8_e4m3fn).float()

    given = torch.randn(50).to(torch.float8_e4m3fn), torch.rand(50)
    for_target = driver.for_target

    @contextlib.contextmanager
    def with_a_gpu(target):
        with for_target(target), mock.patch.object(torch.cuda, "is_available", lambda: True):
            yield

    with mock.patch.object(driver, "for_target", with_a_gpu):
        package = compiled(model, given, tmp_path, "cpu")
    agree(package(*given), model(*given), 0)


def test_one_lowering_of_atan_serves_both_vendors(tmp_path):
    def model(x):
        return x.atan(), x.half().atan()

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
