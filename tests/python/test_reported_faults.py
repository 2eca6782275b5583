"""Small inputs on which other tools gave wrong answers or failed."""

import os
import random
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
import vector_add
from exporting import agree, compiled, dim, target
from packages import command
from safetensors.torch import load_file, save_file
from torch import nn
from user_kernels import add_one_2d, scale

import ingot


@triton.jit
def number_kernel(x, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) + at, mask=at < n)


def number_in_memory_order(x):
    out = x.new_empty(x.numel())
    number_kernel[(1,)](x, out, x.numel(), BLOCK=64)
    return out


@pytest.mark.usefixtures("opaque_kernels")
def test_kernels_see_the_strides_of_eager(tmp_path, device):
    def model(x, w):
        turned = x.T.tanh()
        return number_in_memory_order(turned.contiguous()), number_in_memory_order(turned), add_one_2d(x @ w)

    x, w = torch.randn(3, 5, device=device), torch.randn(5, 1001, device=device)
    places = torch.arange(15, device=device)
    expected = x.T.tanh().flatten() + places, x.tanh().flatten() + places, x @ w + 1
    agree(compiled(model, (x, w), tmp_path, device)(x, w), expected)


def test_input_strides_may_differ_from_the_example(tmp_path, device):
    def model(x, image):
        return number_in_memory_order(x), image.sum(1)

    x, image = torch.randn(2, 6, 4, device=device), torch.randn(2, 3, 4, 5, device=device)
    last = image.contiguous(memory_format=torch.channels_last)
    expected = x.flatten() + torch.arange(48, device=device), image.sum(1)
    agree(compiled(model, (x, image), tmp_path, device)(x.mT.contiguous().mT, last), expected)
    agree(compiled(model, (x, last), tmp_path, device)(x, image), expected)


def test_misaligned_inputs(tmp_path, device):
    def model(x, y):
        scale(y, 2.0, out=y)
        return scale(x, 3.0)

    package = compiled(model, tuple(torch.randn(2048, device=device).half() for _ in range(2)), tmp_path, device)
    x, y = torch.randn(2, 2060, device=device).half()
    expected = torch.cat([y[:3], y[3:2051] * 2, y[2051:]])
    agree(package(x[3:2051], y[3:2051]), x[3:2051] * 3, 0)
    agree(y, expected, 0)


def test_wrong_inputs_are_refused_before_any_launch(tmp_path, device):
    def model(image):
        return image.add_(1).sum(1)

    package = compiled(model, (torch.zeros(2, 12, device=device),), tmp_path, device)
    wrong = {
        "12": torch.zeros(2, 4),
        "(axes|rank|dimensions)": torch.zeros(2, 12, 1),
        "float32": torch.zeros(2, 12).half(),
    }
    for expected, image in wrong.items():
        with pytest.raises(ingot.InputError, match=rf"(?s)image.*{expected}"):
            package(given := image.to(device))
        assert not given.any()
    agree(package(torch.ones(2, 12, device=device)), torch.full((2,), 24.0, device=device))


@triton.jit
def length_kernel(out, n):
    tl.store(out, n)


def test_integers_are_never_truncated(tmp_path, device):
    def model(rows, n):
        out = torch.zeros(1, dtype=torch.int64, device=rows.device)
        length_kernel[(1,)](out, n)
        return add_one_2d(rows), out

    package = compiled(model, (torch.zeros(5, 8, dtype=torch.uint8, device=device), 7), tmp_path, device)
    spread = torch.empty(4 * 2**29 + 8, dtype=torch.uint8, device=device).as_strided((5, 8), (2**29, 1))
    spread.copy_(torch.randint(200, (5, 8)))
    for n in (1, -5, 2**31 + 3, -(2**40)):
        rows, length = package(spread, n)
        agree(rows, spread + 1)
        assert length.item() == n


@triton.jit
def corner_kernel(out):
    if (tl.program_id(0) == tl.num_programs(0) - 1) & (tl.program_id(1) == tl.num_programs(1) - 1):
        tl.store(out, tl.program_id(1))


def test_grid_limits(tmp_path, device):
    def model(out, across, down):
        corner_kernel[across, down](out)

    out = torch.zeros(1, dtype=torch.int32, device=device)
    package = compiled(model, (out, 2, 3), tmp_path, device)
    package(out, 1, 65535)
    assert out.item() == 65534
    with pytest.raises(ingot.Error, match=r"(?s)(?=.*65535)(?=.*65536)(?=.*axis)"):
        package(out, 1, 65536)
    if device == "cuda":
        package(out, 2**17, 2**15)
        assert out.item() == 2**15 - 1


def test_a_float_scalar_is_fp32(tmp_path, device):
    x = torch.randn(500, device=device).bfloat16()
    package = compiled(lambda x, factor: scale(x, factor), (x, 0.25), tmp_path, device)
    for factor in (0.25, 0.3, 1.0, float("-inf")):
        agree(package(x, factor), (x.float() * torch.tensor(factor, dtype=torch.float32)).bfloat16(), 0)
        if device == "cuda":
            agree(package(x, factor), scale(x, factor), 0)


class Quantised(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(64, 64), requires_grad=False)

    def forward(self, x):
        step = self.weight.abs().max() / 448
        return x @ ((self.weight / step).to(torch.float8_e4m3fn).float() * step).T


def test_what_derives_from_a_weight_follows_it(tmp_path, device):
    model, x = Quantised().to(device), torch.randn(4, 64, device=device)
    package = compiled(model, (x,), tmp_path, device)
    first = package(x)
    agree([package(x), package(x)], [first, first], 0)
    model.weight *= 50
    package.update_weights(model.state_dict())
    agree(package(x) / 50, model(x) / 50, 1e-3)


def test_every_length_keeps_memory_bounded(tmp_path, device):
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8)).to(device).requires_grad_(False)
    x = torch.randn(1500, 16, device=device)
    package = compiled(model, (x[:4],), tmp_path, device, ({0: dim()},))
    expected = model(x)
    for length in random.Random(0).sample(range(1, 1501), 1500) * 2:
        assert (package(x[:length]) - expected[:length]).abs().max() < 1e-4
    stats = package.stats()
    assert stats["arena_bytes"] < 16 << 20
    assert stats["graph_builds"] <= 32


def test_waits_for_a_producer_on_the_callers_stream(tmp_path, gpu):
    x = torch.zeros(1000, device=gpu)
    package = compiled(lambda x: scale(x + 1).cos(), (x,), tmp_path, gpu)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in range(5):
            torch.cuda._sleep(20_000_000)
            x.fill_(value)
            agree(package(x), ((x + 1) * 2).cos())


@torch.library.custom_op("ingot_tests::on_default_stream", mutates_args=())
def on_default_stream(x: torch.Tensor) -> torch.Tensor:
    with torch.cuda.stream(torch.cuda.default_stream()):
        return add_one_2d(scale(x))


def test_a_custom_op_runs_without_python_whatever_its_stream(tmp_path, device):
    package = compiled(lambda x: on_default_stream(x) * 3, (torch.randn(4, 6, device=device),), tmp_path, device)
    for _ in range(4):
        x = torch.randn(4, 6, device=device)
        agree(package(x), (x * 2 + 1) * 3)
    save_file({"x": x}, tmp_path / "in.safetensors")
    command(
        "run",
        tmp_path / "model.ingot",
        "--inputs",
        tmp_path / "in.safetensors",
        "--outputs",
        tmp_path / "out.safetensors",
    )
    agree(load_file(tmp_path / "out.safetensors")["output0"], ((x * 2 + 1) * 3).cpu())


def test_export_needs_no_toolchain(tmp_path):
    environment = {
        "PATH": str(tmp_path),
        "HOME": str(tmp_path),
        "CC": "absent",
        "CXX": "absent",
        "PYTHONPATH": ":".join(sys.path),
    }
    done = subprocess.run(
        [sys.executable, vector_add.__file__], env=environment | loader_path(), capture_output=True, text=True
    )
    assert "matches PyTorch: True" in done.stdout, done.stderr


def loader_path():
    return {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}


class Huge(nn.Module):
    def __init__(self, marks):
        super().__init__()
        self.register_buffer("table", torch.zeros(4_500_000_000, dtype=torch.uint8))
        self.register_buffer("z_bias", torch.randint(50, (len(marks),), dtype=torch.uint8))
        self.table[marks] = torch.arange(1, len(marks) + 1, dtype=torch.uint8)

    def forward(self, at):
        return self.table[at], self.z_bias + 1


def test_weights_beyond_4_gb(tmp_path, device):
    marks = torch.tensor([2**31 - 1, 2**31, 2**31 + 1, 2**32 - 1, 2**32, 2**32 + 1, 4_499_999_999])
    model = Huge(marks)
    package = compiled(model, (marks * 0,), tmp_path, device, validate=False)
    (tmp_path / "model.ingot").unlink()
    found, bias = package(marks.to(device))
    assert found.tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert bias.tolist() == (model.z_bias + 1).tolist()


def test_a_package_is_not_tied_to_the_build_gpu(tmp_path, gpu):
    x = torch.randn(100)
    for targets in (["sm_80", target(gpu)], ["sm_80"]):
        ingot.export(scale, (x,), tmp_path / "m.ingot", targets=targets)
        agree(ingot.load(tmp_path / "m.ingot", gpu)(x.to(gpu)), x.to(gpu) * 2)
    other = "sm_100" if target(gpu) != "sm_100" else "sm_120"
    ingot.export(scale, (x,), tmp_path / "m.ingot", targets=[other])
    with pytest.raises(ingot.Error, match=other):
        ingot.load(tmp_path / "m.ingot", gpu)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_every_gpu_works(tmp_path):
    x = torch.randn(100)
    ingot.export(lambda x: scale(x).cos(), (x,), tmp_path / "m.ingot", targets=[target("cuda")])
    packages = {name: ingot.load(tmp_path / "m.ingot", name) for name in ("cuda:0", "cuda:1")}
    for name, package in [*packages.items()] * 2:
        agree(package(x.to(name)), (x * 2).cos().to(name))
        assert torch.cuda.current_device() == 0
    with pytest.raises(ingot.InputError, match="cuda:1"):
        packages["cuda:1"](x.to("cuda:0"))


def test_a_package_refuses_the_weights_that_another_export_left_in_its_file(tmp_path):
    first, second, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(3, 4)
    shared = tmp_path / "weights.safetensors"

    def export(model, name, example=x):
        ingot.export(model, (example,), tmp_path / name, targets=["cpu"], tune=False, weights=shared)

    export(first, "first.ingot")
    export(first, "same_weights.ingot", x[:2])
    agree(ingot.load(tmp_path / "first.ingot", "cpu")(x), first(x))
    second.weight = first.weight
    export(second, "second.ingot")
    agree(ingot.load(tmp_path / "second.ingot", "cpu")(x), second(x))
    with pytest.raises(ingot.PackageError, match=r"another export has written this file, and its 'bias'.*first.ingot"):
        ingot.load(tmp_path / "first.ingot", "cpu")

    package = ingot.load(tmp_path / "first.ingot", "cpu", weights=shared)
    agree(package(x), second(x))
    third = nn.Linear(4, 4)
    export(third, "third.ingot")
    package.update_weights(shared)
    agree(package(x), third(x))
    save_file(second.state_dict(), tmp_path / "checkpoint.safetensors")
    os.replace(tmp_path / "checkpoint.safetensors", shared)
    agree(ingot.load(tmp_path / "first.ingot", "cpu")(x), second(x))


@triton.jit
def times_kernel(x, out, factor, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at) * factor)


def test_zero_keeps_its_sign(tmp_path, device):
    def plain(x):
        return [
            *(torch.full_like(x, zero, dtype=t) for zero in (0.0, -0.0) for t in (x.dtype, torch.half, torch.double)),
            *(x * zero for zero in (0.0, -0.0)),
            x + 0.0,
            x + -0.0,
            x.copysign(-0.0),
            1 / torch.where(x > 0, -0.0, 0.0),
            torch.atan2(torch.tensor(-0.0, device=x.device), x - 5),
            x.masked_fill(x > 0, -0.0),
            nn.functional.pad(x, (1, 2), value=-0.0),
            nn.functional.pad(x.sin(), (2, 1), value=-0.0),
            *(-x.to(t) for t in (x.dtype, torch.bfloat16, torch.double, torch.int32)),
            -torch.zeros_like(x),
            -torch.arange(4, device=x.device).float(),
            torch.arange(4, device=x.device).float() * -2,
        ]

    def model(x):
        products = [torch.empty_like(x), torch.empty_like(x)]
        for out, zero in zip(products, (0.0, -0.0)):
            times_kernel[(1,)](x, out, zero, BLOCK=4)
        return *plain(x), *products

    x = torch.tensor([0.0, -0.0, 1.5, -2.0], device=device)
    results = compiled(model, (x,), tmp_path, device, validate=False)(x)
    expected = *plain(x), x * 0.0, x * -0.0
    agree(results, expected)
    agree([result.signbit() for result in results], [tensor.signbit() for tensor in expected], 0)


def test_autocast_around_export_applies_to_the_model(tmp_path, device):
    class Model(nn.Linear):
        def forward(self, x):
            with torch.autocast(x.device.type, enabled=False):
                exact = x @ self.weight
            return super().forward(x), exact

    model, x = Model(16, 16, device=device), torch.randn(5, 16, device=device)
    with torch.autocast(device, torch.bfloat16):
        package = compiled(model, (x,), tmp_path, device, ({0: dim(high=16)},))
        x = torch.randn(9, 16, device=device)
        expected = model(x)
    assert [tensor.dtype for tensor in expected] == [torch.bfloat16, torch.float32]
    agree(package(x), expected, 0.02)


def test_a_dtype_that_differs_between_autocast_rules_is_explained(tmp_path):
    with torch.autocast("cpu"), pytest.raises(ingot.ExportError, match="a package follows the GPU's rules"):
        compiled(lambda x: (x @ x).softmax(0), (torch.randn(4, 4),), tmp_path, "cpu")
