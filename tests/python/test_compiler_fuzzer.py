"""The seeded part of the fuzzer in tests/fuzzer, and the faults that it or a review has found."""

import pathlib
import sys

import pytest
import torch
from exporting import compiled, dim

sys.path.append(str(pathlib.Path(__file__).parents[1]))

from fuzzer import compare, generate, shrink
from fuzzer.case import Case, Source

from ingot._compiler.lower import tensor


@pytest.mark.parametrize("first", range(2000, 2050, 10))
def test_random_programs_match_eager(first, device):
    assert sum(compare.check(generate.generate(seed), device) for seed in range(first, first + 10)) >= 20


def static(lines, outputs, *sources):
    return Case(list(sources), lines, outputs, {}, [{}])


def dynamic(lines, outputs, source, span, sizes):
    return Case([source], lines, outputs, {"n": span}, [{"n": n} for n in sizes])


FOUND = {
    "a scan of at most one column, read by row": dynamic(
        ["v0 = x0[1::3].cumsum(0)", "v1 = v0.T * 2 if v0.shape[0] != 1 else v0.reshape(2) * 2"],
        ["v1"], Source("x0", torch.float32, ("n", 2)), (1, 4), [3, 1, 4],
    ),
    "a guard divides by a size that may be 0": dynamic(
        ["v0 = x0[:, 1::3].repeat_interleave(2, 1)"], ["v0"], Source("x0", torch.int8, (1, "n")), (1, 99), [8, 1, 2],
    ),
    "a copy of at most one element keeps its stride, and may be empty": dynamic(
        ["v0 = x0[1::2, 1].double()", "v1 = v0 * 2"], ["v0", "v1"], Source("x0", torch.int8, ("n", 3)),
        (1, 3), [2, 1, 3],
    ),
    "a size of 1 or 2 is not always 2": dynamic(
        ["v0 = x0.reshape(x0.shape[1], 2)"], ["v0"], Source("x0", torch.int8, (2, "n")), (1, 2), [2, 1],
    ),
    "nor is the smaller of a size and 2": dynamic(
        ["v0 = x0[:2].reshape(2, -1)", "v1 = x0[:2] + x0[:1].expand(2, 4)"],
        ["v0", "v1"], Source("x0", torch.int8, ("n", 4)), (1, 9), [5, 1, 2],
    ),
    "a short matmul starts its sum from what is added to it": static(
        ["v0 = x0.mT @ x0 + x1"],
        ["v0"], Source("x0", torch.float32, (3, 20)), Source("x1", torch.float32, (20,), "wild"),
    ),
    "and so does a deeper one that is a single block": static(
        ["v0 = x0.mT @ x0 + x1"],
        ["v0"], Source("x0", torch.float32, (600, 20)), Source("x1", torch.float32, (20,), "wild"),
    ),
    "a saved part changes the natural order of a result": static(
        ["v0 = x0[0, 0].expand(4, 4).clone()", "x0[0] = 1", "v1 = (v0 + x1.T).T"],
        ["v1"], Source("x0", torch.float32, (8, 4, 4), "spread"), Source("x1", torch.float32, (4, 4), "spread"),
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", FOUND.values(), ids=FOUND)
def test_found_faults(case, device):
    assert compare.check(case, device) == len(case.calls)


def test_a_stored_bfloat16_is_the_same_in_its_own_kernel_as_in_others(tmp_path, device):
    def model(x):
        y = x * 1.01
        return y, y.float().sum(1)

    y, total = compiled(model, (x := torch.randint(64, 256, (8, 40), device=device).bfloat16(),), tmp_path, device)(x)
    assert torch.equal(y, x * 1.01)
    assert torch.equal(total, y.float().sum(1))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float64])
def test_a_cast_to_a_narrow_float_rounds_at_each_step(tmp_path, device, dtype):
    def model(x):
        half = (x / 2**20 if x.is_floating_point() else x).half()
        return x.bfloat16(), x.float().bfloat16(), half, (x.long() // 2**30 * (2**60 + 2**36 + 1)).double().float()

    # Each is a tie once it is a float32, and not before.
    x = torch.tensor([2**30 + 2**22 + 1, 2**30 + 3 * 2**22 - 1, 2**30 + 2**19 + 1], device=device).to(dtype)
    torch.testing.assert_close(compiled(model, (x,), tmp_path, device, validate=False)(x), model(x), rtol=0, atol=0)


def test_addresses_beyond_32_bits(tmp_path, device):
    def model(x):
        x[1::1_000_003] += 1
        return x[1::1_000_003] * 2

    example = torch.zeros(3_000_000, dtype=torch.uint8, device=device)
    package = compiled(model, (example,), tmp_path, device, ({0: dim(low=2_000_000, high=2**33)},), validate=False)
    for size in (5_000_000, 2**31 + 3_000_000):
        # Only the pages that are touched take memory on the CPU.
        x = torch.empty(size, dtype=torch.uint8, device=device)
        before = torch.randint_like(x[1::1_000_003], 100)
        x[1::1_000_003] = before
        assert torch.equal(package(x), (before + 1) * 2)
        assert torch.equal(x[1::1_000_003], before + 1)


def test_a_range_of_more_rows_than_a_grid_has_blocks(tmp_path, device):
    x = torch.randint(-99, 99, (7, 16), dtype=torch.int8, device=device)
    package = compiled(lambda x: x.amax(1), (x,), tmp_path, device, ({0: dim(low=2, high=2**40)},), validate=False)
    assert torch.equal(package(x[:5]), x[:5].amax(1))


def test_a_wrong_result_is_found_and_shrunk_to_its_line(monkeypatch):
    right = tensor.Tensor.scan
    monkeypatch.setattr(tensor.Tensor, "scan", lambda x, op, axis: right(x, "max", axis))
    lines = ["v0 = x0 * 2", "v1 = x1.sum()", "v2 = v0.cumsum(0)", "v3 = v2 + v1"]
    case = static(lines, ["v1", "v3"], Source("x0", torch.float32, (12,)), Source("x1", torch.float32, (5,)))
    with pytest.raises(compare.Failure, match=r"lower: .* output v3") as caught:
        compare.check(case)
    small, failure = shrink.shrink(case, caught.value)
    assert (small.lines, small.outputs, len(small.sources)) == (["v2 = x0.cumsum(0)"], ["v2"], 1)
    with pytest.raises(compare.Failure, match=r"lower: .* output v2"):
        exec(shrink.report(small, failure), {})


def test_many_corners_of_small_sizes_are_no_fixed_size():
    lines = ["v1 = x0[:, 1::3, ::2, 2:5]", "v1.copy_(v1.cumsum(2))", "v1[:, :, :, 1:] += v1[:, :, :, 1:] * 3"]
    source, calls = Source("x0", torch.float64, (2, "n", "n", "m")), [{"n": 7, "m": 8}, {"n": 2, "m": 4}]
    assert compare.check(Case([source], lines, [], {"n": (1, 76), "m": (2, 19)}, calls)) == 2
