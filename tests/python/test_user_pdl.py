"""A kernel that the user launches early may overlap only the launch that came directly before it in eager."""

import pytest
import torch
import triton
import triton.language as tl
from exporting import compiled, launch_early, plan_of, target
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

import ingot

pytestmark = pytest.mark.usefixtures("opaque_kernels")


@triton.jit
def slow(x, out, rounds):
    gdc_launch_dependents()
    i = tl.arange(0, 64)
    noise = i
    for _ in range(rounds):
        noise = noise * 22695477 + 1
    tl.store(out + i, tl.load(x + i) + (noise == 7).to(tl.float32))


@triton.jit
def early(before, after, out):
    i = tl.arange(0, 64)
    first = tl.load(before + i, volatile=True)
    gdc_wait()
    tl.store(out + i, first + tl.load(after + i))


def with_between(between):
    def model(x):
        slow[(1,)](x, a := torch.empty_like(x), 300_000)
        more = between(x)
        early[(1,)](a.view(8, 8), a, out := torch.empty_like(x), launch_pdl=True)
        return out, more

    return model


def other_launch(x):
    slow[(1,)](x, out := torch.empty_like(x), 1, num_warps=1)
    return out


BETWEEN = {
    "nothing": (lambda x: None, True),
    "a launch": (other_launch, True),
    "an op": (torch.sin, False),
    "an op that is dropped": (lambda x: x.sin() is None, False),
    "a synchronisation": (lambda x: torch.cuda.synchronize(), False),
    "a synchronisation of the accelerator": (lambda x: torch.accelerator.synchronize(), False),
    "a wait for a stream": (lambda x: torch.cuda.current_stream().wait_stream(torch.cuda.Stream()) and None, False),
}


@pytest.mark.parametrize("between", BETWEEN)
def test_it_starts_early_only_behind_the_same_launch(tmp_path, monkeypatch, between):
    launch_early(monkeypatch, "start")
    work, kept = BETWEEN[between]
    ingot.export(with_between(work), (torch.ones(64),), tmp_path / "m", None, ["sm_90"], tune=False, validate=False)
    kernels = plan_of(tmp_path / "m", "sm_90")["kernels"]
    assert [kernel["name"] for kernel in kernels if kernel.get("pdl_follows")] == ["early"] * kept
    # Beside it, Ingot starts no kernel early. As an ordinary launch, it is a kernel like any other.
    assert all(kernel["pdl"] == (kernel["name"] == "early") if kept else kernel["pdl_added"] for kernel in kernels)


@triton.jit
def doubled(x, out):
    tl.store(out + tl.arange(0, 64), 2 * tl.load(x + tl.arange(0, 64)))


def test_it_does_not_start_early_behind_launches_that_were_merged(tmp_path):
    def model(x):
        a, b, out = (torch.empty_like(x) for _ in range(3))
        doubled[(1,)](x, a)
        doubled[(1,)](x, b)
        early[(1,)](a, b, out, launch_pdl=True)
        return out

    for optimize, expected in (
        (True, {"doubled_x2": False, "early": False}),
        (False, {"doubled": False, "early": True}),
    ):
        options = {"tune": False, "validate": False, "optimize": optimize}
        ingot.export(model, (torch.ones(64),), tmp_path / "m", None, ["sm_90"], **options)
        assert {kernel["name"]: kernel["pdl"] for kernel in plan_of(tmp_path / "m", "sm_90")["kernels"]} == expected


@pytest.mark.parametrize("between", ["a launch", "an op", "an op that is dropped", "a synchronisation"])
def test_it_reads_what_eager_would_let_it(tmp_path, gpu, between):
    if int(target(gpu)[3:]) < 90:
        pytest.skip("early launch needs sm_90")
    package = compiled(with_between(BETWEEN[between][0]), (torch.ones(64, device=gpu),), tmp_path, gpu)
    for value in range(2, 12):
        x = torch.full((64,), float(value), device=gpu)
        assert torch.equal(package(x)[0], 2 * x)
