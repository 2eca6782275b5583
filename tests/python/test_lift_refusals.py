"""Kernels whose IR does not prove that lifting keeps their results, and launches that it would not speed up."""

import re

import interpreting
import pytest
import torch
import triton
import triton.language as tl
import user_kernels
from exporting import agree, dim
from lifting import exported
from packages import command

import ingot


@triton.jit
def flawed_kernel(x, index, out, n, FLAW: tl.constexpr):
    at = tl.program_id(0) * 8 + tl.arange(0, 8)
    inside = at < n
    value = tl.load(x + at, inside)
    if FLAW == "none":
        tl.store(out + at, value, inside)
    elif FLAW == "a store repeats in each program":
        tl.store(out + tl.arange(0, 8), value, tl.arange(0, 8) < n)
    elif FLAW == "programs overlap":
        tl.store(out + tl.program_id(0) * 4 + tl.arange(0, 8), value, inside)
    elif FLAW == "lanes collide":
        tl.store(out + at // 2, value, inside)
    elif FLAW == "stores overlap":
        tl.store(out + at, value, inside)
        tl.store(out + at + 1, -value, at + 1 < n)
    elif FLAW == "a neighbour is read in place":
        tl.store(x + at, tl.load(x + at + 1, at + 1 < n, 0.0), inside)
    elif FLAW == "the first is read in place":
        tl.store(x + at, value - tl.load(x), inside)
    elif FLAW == "a store is read back":
        tl.store(out + at, value, inside)
        tl.store(x + at, tl.load(out + (n - 1 - at), inside), inside)
    elif FLAW == "a store has no mask":
        tl.store(out + at, value)
    elif FLAW == "a mask is one too long":
        tl.store(out + at, tl.load(x + at, at <= n, 0.0), inside)
    elif FLAW == "a load is before the start":
        tl.store(out + at, tl.load(x + at - 1, inside), inside)
    elif FLAW == "an address overflows":
        tl.store(out + at, tl.load(x + at * 2**24 // 2**24, inside), inside)
    elif FLAW == "values choose addresses":
        tl.store(out + tl.load(index + at, inside), value, inside)
    elif FLAW == "values choose a mask":
        tl.store(out + at, value, inside & (value > 0))
    elif FLAW == "masked lanes are used":
        tl.store(out + at, tl.load(x + at, at < n - 1), inside)
    elif FLAW == "blocks are reduced":
        tl.store(out + at, value - tl.sum(tl.where(inside, value, 0.0)), inside)
    elif FLAW == "a sum is narrow":
        tl.store(out + tl.program_id(0), tl.sum(tl.where(inside, value, 0.0).to(tl.float16)))
    elif FLAW == "a quotient becomes an integer":
        tl.store(out + at, (value / 0.3).to(tl.int32), inside)
    elif FLAW == "what may be one fma is compared":
        tl.store(out + at, value * value - 0.1 > 0, inside)
    elif FLAW == "an atomic":
        tl.atomic_add(out + at, value, inside)
    elif FLAW == "a volatile load":
        tl.store(out + at, tl.load(x + at, inside, volatile=True), inside)
    elif FLAW == "other widths":
        tl.store(out.to(tl.pointer_type(tl.int8)) + at, value.to(tl.int32), inside)
    elif FLAW == "a cast rounds once":
        tl.store(out + at, (value.to(tl.float64) * 0.1).to(tl.float16), inside)


def flawed(flaw):
    def model(x, index):
        y, out = x * 2, torch.zeros_like(x)
        flawed_kernel[(triton.cdiv(len(x), 8),)](y, index, out, len(x), FLAW=flaw)
        return y + out

    return model


REASONS = {
    "none": "",
    "a store repeats in each program": "may write an element twice",
    "programs overlap": "a store may",
    "lanes collide": "may write an element twice",
    "stores overlap": "two stores may overlap",
    "a neighbour is read in place": "one program may load what another stores",
    "the first is read in place": "one program may load what another stores",
    "a store is read back": "a load may follow a store",
    "a store has no mask": "a store may be out of bounds",
    "a mask is one too long": "a load may be out of bounds",
    "a load is before the start": "a load may be out of bounds",
    "an address overflows": "may overflow",
    "values choose addresses": "depends on loaded values",
    "values choose a mask": "mask is not a box",
    "masked lanes are used": "no `other`",
    "blocks are reduced": "not rows",
    "a sum is narrow": "fewer than 32 bits",
    "a quotient becomes an integer": "how a GPU rounds",
    "what may be one fma is compared": "how a GPU rounds",
    "an atomic": "an atomic",
    "a volatile load": "volatile",
    "other widths": "another width",
    "a cast rounds once": "arith.truncf of f64",
}


def reasons(model, example, shapes=None):
    return [each.reason for made in interpreting.compilations(model, example, shapes) for each in made.liftings]


@pytest.mark.parametrize("flaw", REASONS)
def test_what_is_not_proved_stays_opaque(flaw):
    (reason,) = reasons(flawed(flaw), (torch.randn(20), torch.arange(20)), ({0: dim()}, {0: dim()}))
    assert REASONS[flaw] in reason
    assert ("test_lift_refusals.py:" in reason) == (flaw != "none")


def test_an_access_out_of_bounds_still_fails_on_the_cpu_device(tmp_path):
    example = torch.randn(16), torch.arange(16)
    _, package = exported(flawed("a store has no mask"), example, tmp_path, "cpu", ({0: dim()}, {0: dim()}))
    agree(package(*example), example[0] * 4)
    with pytest.raises(ingot.Error, match="flawed_kernel"):
        package(torch.randn(13), torch.arange(13))


def test_a_proof_must_hold_over_the_whole_range():
    def model(x):
        return user_kernels.scale(-x, out=torch.zeros(50))

    def reason(size):
        return reasons(model, (torch.randn(20),), ({0: size},))[0]

    assert reason(dim(high=50)) == ""
    assert "out of bounds" in reason(dim(high=51))
    assert "give each size a maximum" in reason(torch.export.Dim("n", min=1))


def test_paths_that_compute_different_things_are_not_lifted():
    @triton.heuristics({"ADDED": lambda args: 1 if args["n"] < 32 else 2})
    @triton.jit
    def kernel(x, out, n, ADDED: tl.constexpr):
        at = tl.program_id(0) * 8 + tl.arange(0, 8)
        tl.store(out + at, tl.load(x + at, at < n) + ADDED, at < n)

    def model(x):
        kernel[(triton.cdiv(len(x), 8),)](-x, out := torch.empty_like(x), len(x))
        return out

    assert reasons(model, (torch.randn(20),), ({0: dim(high=31)},)) == [""]
    assert reasons(model, (torch.randn(20),), ({0: dim(high=32)},)) == ["what it computes differs between sizes"]


def test_a_kernel_is_left_as_written_where_lifting_gains_nothing():
    tuned = triton.autotune([triton.Config({}, num_warps=n) for n in (1, 2)], key=[])(user_kernels.softmax_kernel)

    def softmax(x):
        tuned[(len(x),)](-x, out := torch.empty_like(x), x.shape[1], BLOCK=8)
        return out

    x = torch.randn(4, 8)
    assert reasons(user_kernels.scale, (x,)) == ["it has nothing to fuse with"]
    assert reasons(softmax, (x,)) == ["it is an autotuned reduction"]
    assert reasons(lambda x: user_kernels.add_one_2d(-x), (x,))[0].startswith("it has a loop (user_kernels.py:")
    assert reasons(lambda x: user_kernels.scale(user_kernels.scale(x)), (x,)) == ["", ""]


def test_inspect_says_what_was_lifted_and_why_not_the_rest(tmp_path):
    report, _ = exported(
        lambda x: user_kernels.add_one_2d(user_kernels.scale(-x)), (torch.randn(3, 8),), tmp_path, "cpu"
    )
    text = command("inspect", report.path).stdout
    assert re.search(r"\n  lifted: scale_kernel \(user_kernels.py:\d+\)\n", text)
    assert re.search(r"not lifted: copy_2d_kernel \(user_kernels.py:\d+\), since it has a loop", text)


def test_lifting_can_be_turned_off(tmp_path):
    report, _ = exported(lambda x: user_kernels.scale(-x), (torch.randn(8),), tmp_path, "cpu", lift=False)
    assert "scale_kernel" in report.kernels
    assert "not lifted: scale_kernel, since INGOT_LIFT is off" in str(report)
