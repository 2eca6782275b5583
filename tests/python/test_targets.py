"""One package for several GPUs, and AMD's code objects. No GPU is needed; a fake HIP runtime records the launches."""

import json
import struct

import packages
import pytest
import safetensors
import torch
import triton
import triton.language as tl
from exporting import agree, dim, plan_of
from safetensors.torch import save_file
from torch import nn
from triton.language.extra.cuda import libdevice as nvidia_libdevice
from triton.tools.tensor_descriptor import TensorDescriptor
from user_kernels import scale

import ingot
from ingot import _core
from ingot._compiler.triton import targets
from ingot._compiler.triton.call import Constant, KernelCall, Pointer, specialize
from ingot._compiler.triton.compiler import compile_kernel

FAKE_HIP = packages.ROOT / "build/fake_hip"
BYTES = {"ptr": 8, "i64": 8, "i32": 4, "f32": 4, "u8": 1}


def unpack(data, at=0):
    """One value of MessagePack, and where it ends."""
    tag, at = data[at], at + 1
    if tag < 0x80 or tag in (0xC2, 0xC3):
        return tag, at
    wide = {0xCC: 1, 0xCD: 2, 0xCE: 4, 0xD9: 1, 0xDA: 2, 0xDC: 2, 0xDE: 2}.get(tag, 0)
    count = int.from_bytes(data[at : at + wide], "big") if wide else tag & (31 if tag >= 0xA0 else 15)
    at += wide
    if tag in (0xCC, 0xCD, 0xCE):
        return count, at
    if 0xA0 <= tag < 0xC0 or tag in (0xD9, 0xDA):
        return data[at : at + count].decode(), at + count
    is_map, items = tag < 0x90 or tag == 0xDE, []
    for _ in range(count * (1 + is_map)):
        item, at = unpack(data, at)
        items.append(item)
    return dict(zip(items[::2], items[1::2])) if is_map else items, at


def check_code_object(kernel, code):
    assert code[:4] == b"\x7fELF"
    metadata, _ = unpack(code, code.index(struct.pack("<I", 32) + b"AMDGPU\0\0") + 12)
    (described,) = metadata["amdhsa.kernels"]
    assert metadata["amdhsa.target"].endswith("gfx942")
    assert (described[".name"], described[".wavefront_size"]) == (kernel["name"], 64)
    assert described[".max_flat_workgroup_size"] == kernel["threads"] <= 1024
    arguments = [a for a in described[".args"] if not a[".value_kind"].startswith("hidden_")]
    assert [(a[".size"], a[".value_kind"] == "global_buffer") for a in arguments] == [
        (BYTES[param], param == "ptr") for param in kernel["params"]
    ]
    assert kernel["shared"] <= 65536


def check_plan(path):
    plan = plan_of(path, "gfx942")
    with safetensors.safe_open(path, "np") as package:
        for kernel in plan["kernels"]:
            check_code_object(kernel, package.get_tensor(f"__ingot__/kernel/{kernel['binary']}").tobytes())
            assert kernel["ptx"] is None
    assert "library" not in json.dumps(plan["entries"])
    return plan


def two_kernels(x):
    return scale(x.erf(), 0.25)


@pytest.fixture(scope="module")
def fat(tmp_path_factory):
    path = tmp_path_factory.mktemp("fat") / "model.ingot"
    names = ["gfx942", "sm_80", "sm_90", "sm_100", "cpu"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INGOT_LIFT", "0")
        report = ingot.export(two_kernels, (torch.randn(100),), path, ({0: dim()},), names, tune=False)
    assert list(report.targets) == names
    assert not report.targets["gfx942"].executed
    return path


def test_one_package_holds_every_target(fat):
    assert len(check_plan(fat)["kernels"]) >= 2
    for name in "sm_80", "sm_90", "sm_100":
        assert {kernel["ptx"] is not None for kernel in plan_of(fat, name)["kernels"]} == {name == "sm_80"}
    model, x = ingot.load(fat), torch.randn(77)
    agree(model(x.to(model.device)).cpu(), x.erf() / 4)
    assert packages.command("verify", fat).returncode == 0


@pytest.mark.skipif(bool(_core.devices()), reason="needs a machine with no GPU")
@pytest.mark.parametrize(("name", "reason"), [("cuda", "NVIDIA|driver"), ("hip", "AMD|driver")])
def test_a_gpu_that_was_asked_for_is_never_the_cpu(fat, name, reason):
    with pytest.raises(ingot.DeviceError, match=f"{name}:0 is not available: .*({reason})"):
        ingot.load(fat, name)


@pytest.mark.skipif(not FAKE_HIP.is_dir(), reason="needs the fake HIP runtime, which the C++ tests build")
def test_hip_gets_the_arguments_that_the_code_takes(fat, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(FAKE_HIP), prepend=":")
    monkeypatch.setenv("INGOT_FAKE_HIP_LOG", str(tmp_path / "log"))
    save_file({"x": torch.randn(333)}, tmp_path / "in")
    done = packages.command("run", fat, "--device", "hip:1", "--inputs", tmp_path / "in", "--outputs", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    fused, scaled = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert (scaled["name"], scaled["grid"], scaled["threads"]) == ("scale_kernel", [6, 1, 1], 2 * 64)
    (quarter,) = struct.unpack("<I", struct.pack("<f", 0.25))
    assert [argument["value"] for argument in scaled["args"][2:]] == [quarter, 333, 0, 0]
    assert [argument["value"] for argument in fused["args"][2:]] == [333, 0, 0]
    assert all(argument["on_device"] for launch in (fused, scaled) for argument in launch["args"][:2])
    assert fused["args"][1] == scaled["args"][0] != scaled["args"][1]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 1024)
        self.project = nn.Linear(1024, 1024)

    def forward(self, ids):
        x = self.project(nn.functional.layer_norm(self.table(ids), (1024,))).tanh()
        heads = x.view(1, -1, 16, 64).transpose(1, 2)
        return nn.functional.scaled_dot_product_attention(heads, heads, heads)


def test_products_attention_and_checked_lookups_build_for_amd(tmp_path):
    path = tmp_path / "model.ingot"
    ingot.export(Block().half(), (torch.zeros(1024, dtype=torch.int64),), path, targets=["gfx942"])
    assert {"matmul", "attention"} < {kernel["name"].partition("_")[0] for kernel in check_plan(path)["kernels"]}


@triton.jit
def block_kernel(source, out, ROWS: tl.constexpr):
    tl.store(out + tl.arange(0, ROWS)[:, None] * 16 + tl.arange(0, 16)[None, :], source.load([0, 0]))


def test_launchers_see_an_amd_gpu_and_nvidias_options_are_dropped(tmp_path):
    def model(x):
        gpu, size = triton.runtime.driver.active.get_current_target(), torch.cuda.get_device_properties(0).warp_size
        assert (gpu.backend, gpu.arch, gpu.warp_size, size) == ("hip", "gfx942", 64, 64)
        out = torch.empty_like(x)
        block_kernel[(1,)](TensorDescriptor.from_tensor(x, [8, 16]), out, 8, num_warps=32, maxnreg=64, waves_per_eu=2)
        return out

    ingot.export(model, (torch.randn(8, 16),), tmp_path / "model.ingot", targets=["gfx942"])
    (kernel,) = check_plan(tmp_path / "model.ingot")["kernels"]
    assert kernel["threads"] == 1024


@triton.jit
def counting_kernel(out):
    tl.store(out, tl.extra.cuda.num_warps())


def test_a_kernel_that_reads_its_number_of_warps_never_gets_fewer():
    def built(warps):
        call = KernelCall(counting_kernel, (Pointer(0, "*i32"),), {"num_warps": warps}, (1, 1, 1))
        return compile_kernel(specialize(call), targets.find("gfx942"))

    assert built(16).fields["threads"] == 1024
    with pytest.raises(triton.OutOfResources, match="threads, Required: 2048"):
        built(32)


@triton.jit
def nvidia_kernel(x, PTX: tl.constexpr):
    if PTX:
        tl.store(x, tl.inline_asm_elementwise("ex2.approx.f32 $0, $1;", "=f,f", [tl.load(x)], tl.float32, True, 1))
    else:
        tl.store(x, nvidia_libdevice.cbrt(tl.load(x)))


@pytest.mark.parametrize(("ptx", "message"), [(True, "inline PTX"), (False, "__nv_cbrtf")])
def test_what_only_nvidia_has_is_named(ptx, message):
    call = KernelCall(nvidia_kernel, (Pointer(0, "*fp32"), Constant(ptx)), {}, (1, 1, 1))
    with pytest.raises(ingot.ExportError, match=f"nvidia_kernel uses .*{message}"):
        compile_kernel(specialize(call), targets.find("gfx942"))
