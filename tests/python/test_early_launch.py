"""Programmatic dependent launch: where a kernel waits, and that no kernel then runs ahead of what it needs."""

import contextlib
import re
import subprocess

import pytest
import safetensors
import torch
import triton
import triton.language as tl
from exporting import compiled, dim, kernels, launch_early, plan_of
from triton.language.extra.cuda import gdc_wait

import ingot
from ingot._compiler.triton import pdl_waits
from ingot._compiler.tune import whole

PTX = """.visible .entry k_param_9(
.param .u64 k_param_0,
.param .u64 k_param_1,
.param .u32 k_param_2
)
{
ld.param.b64 %weight, [k_param_0];
ld.param.b64 %x, [k_param_1];
ld.param.b32 %n, [k_param_2];
BODY
ret;
}
"""
WEIGHT, X = "ld.global.b32 { %r1 }, [ %weight + 0 ];", "ld.global.b32 { %r2 }, [ %x + 0 ];"
VIA = "ld.global.b32 %r3, [%a];"
# Each `WAIT` is the last place at which every thread passes once, before any access but a load from the weight.
BODIES = {
    "a weight first": [WEIGHT, "WAIT", X],
    "a weight second": ["WAIT", X, WEIGHT],
    "a store": [WEIGHT, "WAIT", "st.global.b32 [ %weight ], %r1;"],
    "an atomic": ["WAIT", "atom.global.add.u32 %r1, [ %weight ], 1;"],
    "no access": ["add.s32 %r1, %n, 1;", "WAIT"],
    "an offset": ["mad.wide.s32 %a, %n, 4, %weight;", VIA, "WAIT", X],
    "either pointer": ["selp.b64 %a, %weight, %x, %p1;", "WAIT", VIA],
    "a difference": ["sub.s64 %d, %x, %weight;", "add.s64 %a, %weight, %d;", "WAIT", VIA],
    "no pointer": ["cvt.u64.u32 %a, %n;", "WAIT", VIA],
    "a pointer from shared memory": [
        *("st.shared.b64 [%s], %x;", "ld.shared.b64 %d, [%t];", "selp.b64 %a, %weight, %d, %p1;", "WAIT", VIA)
    ],
    "a pointer from a later pass": [
        *("mov.b64 %a, %weight;", "WAIT", "$L1:", VIA, "mov.b64 %a, %x;", "@%p1 bra $L1;"),
    ],
    "a loop on the weight": ["$L1:", WEIGHT, "@%p1 bra $L1;", "WAIT", X],
    "a branch around": [WEIGHT, "WAIT", "@%p1 bra $L1;", X, "$L1:"],
    "branches that overlap": ["WAIT", "@%p1 bra $L1;", "@%p2 bra $L2;", "$L1:", WEIGHT, X, "$L2:"],
    "a branch of the kernel's own": ["WAIT", "@%p1 bra skip;", WEIGHT, "skip:", X],
    "an early return": ["WAIT", "@%p1 ret;", WEIGHT],
    "a generic load": ["WAIT", "ld.b32 %r1, [%x];"],
    "two statements": ["WAIT", f"mov.b32 %r1, 0; {X}"],
    "a statement after a declaration": ["WAIT", f".reg .b32 own; {X}"],
    "a scope": ["WAIT", "{", WEIGHT, "}"],
    "a call": ["WAIT", "call.uni f, ();"],
}


@pytest.mark.parametrize("name", BODIES)
def test_the_wait_is_on_every_path_and_ahead_of_all_but_weights(name):
    plain = PTX.replace("BODY", "\n".join(line for line in BODIES[name] if line != "WAIT"))
    expected = PTX.replace("BODY", "\n".join(BODIES[name])).replace("WAIT", "\tgriddepcontrol.wait;")
    assert pdl_waits.rewritten(plain, ["ptr", "ptr", "i32"], [0], "") == expected


@triton.jit
def scaled_kernel(factor, x, out, FORGED: tl.constexpr):
    i = tl.arange(0, 128)
    if FORGED:
        factor = tl.where(tl.program_id(0) > 0, tl.program_id(1).to(tl.int64).to(factor.dtype), factor)
    tl.store(out + i, tl.load(factor + i) * tl.load(x + i))


@triton.jit
def waiting_kernel(out):
    gdc_wait()
    tl.store(out, 1.0)


class Scaled(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.factor = kind, torch.nn.Buffer(torch.randn(128))

    def forward(self, x):
        if self.kind == "state":
            self.factor += 1
        out = torch.empty_like(x)
        scaled_kernel[(1,)](self.factor, x, out, FORGED=self.kind == "forged")
        return out


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("weight", "LDG ACQBULK PREEXIT LDG STG"),
        ("state", "ACQBULK PREEXIT LDG LDG STG"),
        ("forged", "ACQBULK PREEXIT LDG LDG STG"),
    ],
)
def test_the_machine_code_reads_only_an_unwritten_weight_before_it_waits(tmp_path, monkeypatch, kind, expected):
    launch_early(monkeypatch, "start")
    ingot.export(Scaled(kind), (torch.randn(128),), path := tmp_path / "m.ingot", targets=["sm_90"], tune=False)
    (kernel,) = [kernel for kernel in plan_of(path, "sm_90")["kernels"] if kernel["name"] == "scaled_kernel"]
    with safetensors.safe_open(path, "np") as package:
        (cubin := tmp_path / "k.cubin").write_bytes(package.get_tensor(f"__ingot__/kernel/{kernel['binary']}"))
    listing = subprocess.run([triton.knobs.nvidia.nvdisasm.path, "-c", cubin], capture_output=True, check=True).stdout
    assert kernel["pdl"] and kernel["pdl_added"]
    assert " ".join(re.findall(r"\b(?:LDG|STG|ACQBULK|PREEXIT)\b", listing.decode())) == expected


@triton.jit
def slow_kernel(weight, x, out, n, spins):
    """Reads late and writes late, so a kernel that did not wait would get ahead of both."""
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    step, noise = tl.load(weight + i % 128), i
    for _ in range(spins):
        noise = (noise * noise + 7) % 1021
    tl.store(out + i, 3 * tl.load(x + (n - 1 - i + noise // 1021), i < n) + step, i < n)


class Chain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Buffer(torch.randint(9, (128,)))

    def forward(self, x):
        n = x.shape[0]
        for spins in (3000, 2, 3000, 3000, 2, 2) * 2:
            out = torch.empty_like(x)
            slow_kernel[(triton.cdiv(n, 128),)](self.weight, x, out, n, spins)
            x = out
        return x


@pytest.mark.parametrize("graphs", [True, False])
@pytest.mark.parametrize("release", ["", "start", "tail"])
def test_a_quick_kernel_waits_for_a_slow_one(tmp_path, gpu, monkeypatch, release, graphs):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("programmatic dependent launch needs sm_90")
    launch_early(monkeypatch, release)
    model = Chain().to(gpu)
    compiled(model, (torch.arange(300, device=gpu),), tmp_path, gpu, ({0: dim(low=2)},), validate=False)
    assert all(kernel["pdl"] for kernel in kernels(tmp_path, gpu))
    package = ingot.load(tmp_path / "model.ingot", gpu, graphs=graphs)
    inputs = [torch.randint(99, (n,), device=gpu) for n in (300, 4096, 2, 129) * 8]
    for x, got in [(x, package(x)) for x in inputs]:
        for _ in range(12):
            x = 3 * x.flip(0) + model.weight[torch.arange(len(x)) % 128]
        assert torch.equal(got, x)


@pytest.mark.parametrize(
    ("full", "scale", "microseconds", "expected"),
    [
        (True, 1, 100, whole.Way({"a at m.py:1": "start", "b at m.py:1": "tail"}, lanes=4)),
        (False, 1, 100, whole.Way({"a at m.py:1": "tail", "b at m.py:1": "tail"}, lanes=4)),
        (False, 10, 1000, whole.Way({"a at m.py:1": "tail", "b at m.py:1": "tail"})),
        (True, 0.01, 100, whole.Way()),
    ],
)
def test_the_search_keeps_only_clear_gains(monkeypatch, full, scale, microseconds, expected):
    """The times are made up."""
    gains = {"a at m.py:1": {"": 1, "start": 6, "tail": 3}, "b at m.py:1": {"": 1, "start": -9, "tail": 4}}

    def times(bench, ways, timer, **_):
        bench.quickest = microseconds
        gained = [sum(gains[kind][release] for kind, release in (way.releases or {}).items()) for way in ways]
        return [microseconds - scale * (gain + {None: 0, 4: 3, 2: 2}[way.lanes]) for way, gain in zip(ways, gained)]

    monkeypatch.setattr(whole._Bench, "times", times)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    steps = [{"op": "launch", "name": name, "source": "m.py:1"} for name in "aba"]
    assert whole.search({"entries": [{"variants": [{"steps": steps}]}]}, None, [], "cuda", full) == expected
