"""What a launch and `warmup` return, where Ingot makes the launches."""

import ctypes
import re
import subprocess

import pytest
import torch
import triton
import triton.language as tl
from exporting import agree, compiled, dim
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime import driver

import ingot
from ingot._torch import toolchain


@triton.jit
def normalize(x, out, rows, width, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0)):
        values = tl.load(x + row * width + i, i < width, 0.0)
        tl.store(out + row * width + i, values / tl.sum(tl.abs(values)), i < width)


def by_occupancy(x):
    out, (rows, width) = torch.empty_like(x), x.shape
    arguments = x, out, rows, width, triton.next_power_of_2(width)
    kernel = normalize.warmup(*arguments, num_warps=8, grid=(1,))
    kernel._init_handles()
    card = driver.active.utils.get_device_properties(0)
    resident = min(
        card["max_num_regs"] // (kernel.n_regs * 256), card["max_shared_mem"] // max(kernel.metadata.shared, 1)
    )
    kernel[min(card["multiprocessor_count"] * resident, rows), 1, 1](*arguments)
    return out


def normalized(x):
    return x / x.abs().sum(1, keepdim=True)


def test_a_launcher_that_sizes_its_grid_by_occupancy(tmp_path, device):
    shapes = ({0: dim("rows", high=2000), 1: dim("width", 100, 256)},)
    package = compiled(by_occupancy, (torch.randn(5, 200, device=device),), tmp_path, device, shapes)
    for shape in ((1, 100), (1999, 129), (32, 256)):
        agree(package(x := torch.randn(shape, device=device)), normalized(x))
    with ingot.on_cpu():
        agree(by_occupancy(x), normalized(x))


def by_triton(arch, block):
    signature = {"x": "*fp32", "out": "*fp32", "rows": "i32", "width": "i32", "BLOCK": "constexpr"}
    aligned = {(index,): [["tt.divisibility", 16]] for index in (0, 1, 3)}
    with toolchain.selected():
        return triton.compile(ASTSource(normalize, signature, {"BLOCK": block}, aligned), GPUTarget("cuda", arch, 32))


def test_the_figures_are_those_of_triton_and_the_assembler_for_each_target(tmp_path, capsys):
    def model(x):
        kernel = normalize[(3,)](x, out := torch.empty_like(x), 3, 4096, BLOCK=4096)
        assert isinstance(kernel, CompiledKernel)
        print(kernel.metadata.target.arch, kernel.metadata.shared, kernel.n_regs, kernel.n_spills, kernel.name)
        return out

    ingot.export(model, (torch.ones(3, 4096),), tmp_path / "m", None, ["sm_86", "sm_90"], tune=False, validate=False)
    seen = capsys.readouterr().out.splitlines()
    for arch, name in ((86, "sm_86"), (90, "sm_90a")):
        real = by_triton(arch, 4096)
        (tmp_path / "k.ptx").write_text(real.asm["ptx"])
        command = [toolchain.assembler(arch).path, "-v", "-arch", name, "k.ptx"]
        log = subprocess.check_output(command, cwd=tmp_path, stderr=subprocess.STDOUT, text=True)
        registers = re.search(r"Used (\d+) reg", log)[1]
        assert f"{arch} {real.metadata.shared} {registers} 0 normalize" in seen


def test_the_figures_are_the_drivers(gpu, tmp_path):
    def model(x):
        kernel = normalize[(3,)](x, torch.empty_like(x), 3, x.shape[1], BLOCK=x.shape[1], num_warps=2)
        return x + kernel.n_regs, x + kernel.n_spills, x + kernel.n_max_threads, x + kernel.metadata.shared

    # The longer rows spill.
    for width in (256, 32768):
        x = torch.ones(3, width, device=gpu)
        with toolchain.selected():
            agree(compiled(model, (x,), tmp_path, gpu)(x), model(x), 0)


@triton.jit
def fill(out, value, step, SCALE: tl.constexpr):
    tl.store(out + tl.arange(0, 4) * step, value * SCALE)


def test_what_was_compiled_in_holds_and_no_hook_runs(monkeypatch):
    out = torch.zeros(8)
    with ingot.on_cpu():
        kernel = fill.warmup(torch.float32, 0.5, 1, 3, grid=None)
        monkeypatch.setattr(fill, "pre_run_hooks", [pytest.fail])
        kernel[1, 1, 1](out, 2, 2, 100)
        assert out.tolist() == [6] * 4 + [0] * 4
        kernel.run(1, 1, 1, 0, kernel.function, kernel.packed_metadata, None, None, None, out[4:], 1.5, 1, 3)
        assert out.tolist() == [6] * 4 + [4.5] * 4
        with pytest.raises(TypeError, match="expected 4 arguments, constants included, got 3"):
            kernel[1, 1, 1](out, 2, 1)
        with pytest.raises(ingot.ExportError, match="no driver handle"):
            ctypes.c_uint64(kernel.function)


def test_a_kernel_that_was_compiled_before_the_export(tmp_path, device):
    kernel = by_triton(80, 64)

    def model(x):
        kernel[2, 1, 1](x, out := torch.empty_like(x), len(x), 48, 64)
        return out

    package = compiled(model, (torch.randn(3, 48, device=device),), tmp_path, device, ({0: dim()},))
    agree(package(x := torch.randn(17, 48, device=device)), normalized(x))


def test_looking_at_a_launch_that_varies_gives_each_size_its_own_answer(tmp_path, device):
    warps = triton.heuristics({"num_warps": lambda given: 8 if given["rows"] > 10 else 2})(normalize)

    def model(x):
        kernel = warps[(2,)](x, out := torch.empty_like(x), len(x), 32, BLOCK=32)
        return out * kernel.metadata.num_warps

    package = compiled(model, (torch.randn(3, 32, device=device),), tmp_path, device, ({0: dim(high=64)},))
    for rows, factor in ((10, 2), (11, 8)):
        agree(package(x := torch.randn(rows, 32, device=device)), normalized(x) * factor)


def test_an_autotuner_warms_up_each_config():
    tuned = triton.autotune([triton.Config({"SCALE": 1}, num_warps=n) for n in (1, 4)], key=[])(fill)
    with ingot.on_cpu():
        assert [k.metadata.num_warps for k in tuned.warmup(torch.float32, 0.5, 2, grid=(1,))] == [1, 4]
