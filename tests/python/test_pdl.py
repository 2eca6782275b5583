"""Programmatic dependent launch: where a kernel waits, and that no kernel then runs ahead of what it needs."""

import contextlib
import copy
import re
import subprocess
from unittest import mock

import pytest
import safetensors
import torch
import triton
import triton.language as tl
from exporting import agree, compiled, dim, kernels, launch_early, plan_of
from triton.language.extra.cuda import gdc_wait

import ingot
from ingot._compiler.pipeline import write
from ingot._compiler.plan.emit import Contents
from ingot._compiler.triton import pdl_waits
from ingot._compiler.tune import launches, layers, matmuls, timing, whole

pytestmark = pytest.mark.usefixtures("opaque_kernels")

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


COPY_X, COPY_WEIGHT = (f"cp.async.cg.shared.global [ %s ], [ {name} ], 16;" for name in ("%x", "%weight"))
COMMIT, BARRIER = "cp.async.commit_group;", "bar.sync 0;"
USE, SHARE, BUMP = "add.s32 %r4, %r2, 1;", "st.shared.b32 [%s], %r2;", "add.s64 %x, %x, 4;"
# Each body, and what it becomes.
MOVES = {
    "a weight second": ([X, WEIGHT], [WEIGHT, "WAIT", X]),
    "a use of the input": ([X, USE, WEIGHT], [WEIGHT, "WAIT", X, USE]),
    "a use of the weight": ([X, WEIGHT, "neg.s32 %r4, %r1;"], [WEIGHT, "WAIT", X, "neg.s32 %r4, %r1;"]),
    "an address that then changes": ([X, BUMP, WEIGHT], [WEIGHT, "WAIT", X, BUMP]),
    "a weight that the input picks": (
        picked := [X, "mad.wide.s32 %a, %r2, 4, %weight;", VIA], ["WAIT", *picked]
    ),
    "a weight that the input masks": (
        masked := [X, "setp.ne.s32 %p1, %r2, 0;", f"@%p1 {WEIGHT}"], ["WAIT", *masked]
    ),
    "an input that is shared": ([X, SHARE, WEIGHT], ["WAIT", X, SHARE, WEIGHT]),
    "a carry": (carried := [X, "add.cc.u32 %r4, %r2, 1;", WEIGHT], ["WAIT", *carried]),
    "a label": ([X, "$L1:", WEIGHT, "@%p1 bra $L1;"], ["WAIT", X, "$L1:", WEIGHT, "@%p1 bra $L1;"]),
    "a barrier": ([X, BARRIER, WEIGHT], [BARRIER, WEIGHT, "WAIT", X, BARRIER]),
    "a barrier of some threads": (some := [X, "bar.sync 1, 64;", WEIGHT], ["WAIT", *some]),
    "a pipeline": (
        [COPY_X, COMMIT, COPY_WEIGHT, COMMIT, BARRIER, COPY_X, COMMIT, COPY_WEIGHT, COMMIT, "cp.async.wait_group 2;"],
        [COPY_WEIGHT, BARRIER, COPY_WEIGHT, "WAIT", *[COPY_X, COMMIT, COMMIT] * 2, "cp.async.wait_group 2;"],
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", MOVES)
def test_other_loads_move_behind_those_of_weights(name):
    before, after = (PTX.replace("BODY", "\n".join(lines)) for lines in MOVES[name])
    assert pdl_waits.rewritten(before, ["ptr", "ptr", "i32"], [0], "") == after.replace(
        "WAIT", "\tgriddepcontrol.wait;"
    )


@pytest.mark.parametrize(("first", "pinned"), [([], True), ([WEIGHT], False)])
def test_a_division_is_held_ahead_of_the_wait_unless_a_load_holds_it(first, pinned):
    plain = PTX.replace("BODY", "\n".join(["div.s32 %r9, %n, %r8;", *first, X]))
    assert (
        "pmevent 0;\n\tgriddepcontrol.wait;" in pdl_waits.rewritten(plain, ["ptr", "ptr", "i32"], [0], "")
    ) == pinned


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
        ("weight", "LDG ACQBULK LDG STG"),
        ("state", "ACQBULK LDG LDG STG"),
        ("forged", "ACQBULK LDG LDG STG"),
    ],
)
def test_the_machine_code_reads_only_an_unwritten_weight_before_it_waits(tmp_path, monkeypatch, kind, expected):
    launch_early(monkeypatch, "start")
    ingot.export(Scaled(kind), (torch.randn(128),), path := tmp_path / "m.ingot", targets=["sm_90"], tune=False)
    (kernel,) = [kernel for kernel in plan_of(path, "sm_90")["kernels"] if kernel["name"] == "scaled_kernel"]
    with safetensors.safe_open(path, "np") as package:
        (cubin := tmp_path / "k.cubin").write_bytes(package.get_tensor(f"__ingot__/kernel/{kernel['binary']}"))
    listing = subprocess.run([triton.knobs.nvidia.nvdisasm.path, "-c", cubin], capture_output=True, check=True).stdout
    assert kernel["pdl"] and kernel["pdl_added"] and listing.index(b"ACQBULK") < listing.index(b"PREEXIT")
    assert " ".join(re.findall(r"\b(?:LDG|STG|ACQBULK)\b", listing.decode())) == expected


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
@pytest.mark.parametrize("release", pdl_waits.RELEASES)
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
    ("full", "names", "scale", "microseconds", "expected"),
    [
        (False, "aaaab", 1, 100, whole.Way({"a at m.py:1": "start", "b at m.py:1": "tail"}, lanes=4)),
        (True, "aba", 1, 100, whole.Way({"a at m.py:1": "start", "b at m.py:1": "tail"}, lanes=4)),
        (False, "aba", 1, 100, whole.Way({"a at m.py:1": "tail", "b at m.py:1": "tail"}, lanes=4)),
        (False, "aba", 10, 1000, whole.Way({"a at m.py:1": "tail", "b at m.py:1": "tail"})),
        (True, "aba", 0.01, 100, whole.Way()),
    ],
)
def test_the_search_keeps_only_clear_gains(monkeypatch, full, names, scale, microseconds, expected):
    """The times are made up."""
    gains = {"a at m.py:1": {"start": 6, "tail": 3}, "b at m.py:1": {"start": -9, "tail": 4}}

    def times(bench, ways, timer, **_):
        bench.quickest = microseconds
        gained = [sum(gains[kind].get(release, 1) for kind, release in (way.releases or {}).items()) for way in ways]
        return [
            microseconds - scale * (gain + {None: 0, 4: 3, 2: 2, 1: -1}[way.lanes]) for way, gain in zip(ways, gained)
        ]

    monkeypatch.setattr(whole._Bench, "times", times)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1 << 30, 1 << 30))
    steps = [{"op": "launch", "name": name, "source": "m.py:1", "operands": []} for name in names]
    plan, case = {"entries": [{"name": "f", "variants": [{"steps": steps}]}]}, mock.Mock(**{"entry.name": "f"})
    assert whole.search(plan, Contents(), [case], "cuda", full) == expected


class Filling(torch.nn.Module):
    """Its cache has room for three calls, and `step` needs `begin` before it."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(8))
        self.cache, self.place = torch.nn.Buffer(torch.zeros(3, 32)), torch.nn.Buffer(torch.tensor([99]))

    def begin(self, x):
        self.place.zero_()
        return x + 1

    def step(self, x):
        self.cache.index_copy_(0, self.place, x)
        self.place += 1
        for layer in self.layers:
            x = layer(x).tanh() + self.cache.sum(0)
        return x


def test_a_model_with_state_is_timed_only_on_calls_that_eager_could_make(tmp_path, device, monkeypatch):
    """A failed check is an error on the CPU device, and would cost a GPU's context."""
    model, x, searched = Filling().to(device).requires_grad_(False), torch.randn(1, 32, device=device), []
    eager, search = copy.deepcopy(model), whole.search
    monkeypatch.setattr(whole, "search", lambda *args: searched.append(search(*args)) or searched[-1])
    monkeypatch.setattr(whole, "facts", lambda plan, cases: (tmp_path, cases[0].entry.name))
    monkeypatch.setattr(matmuls, "_CANDIDATES", 0)
    if device == "cpu":
        monkeypatch.setattr(whole, "worth_trying", lambda *args: True)
        monkeypatch.setattr(whole, "_refined", lambda bench, start, kinds: start)
        monkeypatch.setattr(launches.LaunchTuner, "measure", lambda *args: None)
        monkeypatch.setattr(timing, "_ROUNDS", 1)
        stand_ins = {"device": contextlib.nullcontext, "mem_get_info": lambda _: (1 << 30,), "synchronize": id}
        for name, stand_in in stand_ins.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
    elif torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("programmatic dependent launch needs sm_90")
    examples = {"begin": (x,), "step": (x,)}
    package = compiled(
        {"begin": model.begin, "step": model.step}, examples, tmp_path, device, tune=device == "cuda" or "full"
    )
    assert len(searched) == (2 if device == "cpu" else 1)
    for name in ("begin", "step", "step", "step"):
        agree(package.entry(name)(x), getattr(eager, name)(x), 1e-2)


def test_a_large_model_is_timed_on_the_weights_of_its_first_layers(tmp_path, device, monkeypatch):
    model, x = Filling().to(device).requires_grad_(False), torch.randn(1, 32, device=device)
    monkeypatch.setattr(layers, "_ALL_BYTES", 0)
    monkeypatch.setattr(layers, "BEYOND_CACHE", 32 * 33 * 4)
    package, sizes = write.package, []

    def with_fewer(path, plans, contents, *others, **options):
        plan, size = layers.with_fewer_weights(plans[0], contents.weights)
        sizes.append(size)
        package(path, [plan], contents, *others, **options)

    monkeypatch.setattr(write, "package", with_fewer)
    model.place.zero_()
    loaded = compiled(model.step, (x,), tmp_path, device, validate=False)
    model.layers = torch.nn.ModuleList(model.layers[index % 3] for index in range(8))
    agree(loaded(x), model.step(x), 1e-2)
    assert sizes == [3 * 32 * 33 * 4 + model.cache.nbytes + model.place.nbytes]
