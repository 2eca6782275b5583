"""The default tuner chooses the warps of a user's kernel, where they cannot show in its results."""

import pathlib
import sys
import uuid

import pytest
import torch
import triton
import triton.language as tl
import user_kernels
from exporting import agree, compiled, kernels, variants

from ingot._compiler.pipeline import entries
from ingot._compiler.pipeline.programs import build_programs
from ingot._compiler.sizes.exprs import value_at
from ingot._compiler.triton import targets
from ingot._compiler.tune import records, trial, warps
from ingot._export import export

sys.path.append(str(pathlib.Path(__file__).parents[2] / "examples"))

import ranker


def test_a_gathering_kernel_is_timed_on_the_example_and_under_load(tmp_path, device, monkeypatch):
    measure, find, repeats = trial.Trial.measure, export._records, []

    def ruled(one, values, *, steered):
        repeats.append(value_at(one.call.grid[1], one.point))
        times = measure(one, values, steered=steered)
        assert len(times) == 4
        return {name: 1.0 if f"num_warps={8 if repeats[-1] == 1 else 1}" in name else 2.0 for name in times}

    monkeypatch.setattr(trial.Trial, "measure", ruled)
    monkeypatch.setattr(records, "_CACHED", f"{uuid.uuid4()}.json")
    # The CPU device then stands in for a GPU.
    monkeypatch.setattr(export, "_records", lambda target, tuning, cpu: find(target, tuning, cpu=True))
    monkeypatch.setattr(warps, "have_effect", lambda target: True)
    config = ranker.Config(tables=2, rows=50, width=16, most_ids=20, max_batch=64)
    tables = torch.randn(2, 50, 16, device=device)

    def pooled(pool):
        return lambda _, ids, offsets: torch.stack([pool(tables[t], ids, offsets[t]) for t in range(2)]).sum(2)

    def request(batch):
        return ranker.request(config, batch, torch.float32, device)

    shapes = tuple(ranker.dynamic_shapes(config).values())
    package = compiled(pooled(ranker.pool), request(4), tmp_path, device, shapes, tune=True, validate=False)
    assert len(repeats) == 2
    assert repeats[0] == 1 < repeats[1]
    (step,) = [step for step in variants(tmp_path, device)[0]["steps"] if step["name"] == "pool_kernel x2"]
    configs = [kernels(tmp_path, device)[way["kernel"]]["config"] for way in step["alternatives"]]
    assert (configs[0][-11:], configs[-1][-11:]) == ("num_warps=8", "num_warps=1")
    for arguments in map(request, (1, 5, 64)):
        agree(package(*arguments), pooled(ranker.pool_in_pytorch)(*arguments))


@triton.jit
def _last(a, b):
    return b


@triton.jit
def kernel(x, out, WAY: tl.constexpr):
    at = tl.arange(0, 256)
    value = tl.load(x + at)
    if WAY == "a sum":
        value += tl.sum(value)
    elif WAY == "a combiner":
        value += tl.reduce(value, 0, _last)
    elif WAY == "a narrow sum":
        value += tl.sum(value.to(tl.float16))
    elif WAY == "a free order":
        value = tl.reshape(tl.reshape(value, (16, 16)) + tl.arange(0, 16), (256,), can_reorder=True)
    elif WAY == "assembly":
        value += tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r,r", [at], tl.int32, is_pure=True, pack=1)
    elif WAY == "asking":
        value += tl.extra.cuda.num_warps() == 8
    elif WAY == "two stores":
        tl.store(out + 255 - at, value)
    tl.store(out + at, value)


def is_offered(launch):
    def model(x):
        launch(x, out := torch.empty_like(x))
        return out

    target, found = targets.find("sm_90"), entries.collect(model, (torch.randn(256),), None, (), tune=False)
    ((_, (program,)),) = warps.offered(build_programs(found, target, {}, True, lambda text: None, []), target)
    return any(getattr(step, "free_warps", False) for step in program.steps)


@pytest.mark.parametrize(
    "way", ["a sum", "a combiner", "a narrow sum", "a free order", "assembly", "asking", "two stores"]
)
def test_warps_stay_where_they_could_show(way):
    assert is_offered(lambda x, out: kernel[(1,)](x, out, way)) == (way == "a sum")


def test_warps_stay_where_the_user_chose_them_or_lanes_could_meet_in_memory():
    assert not is_offered(lambda x, out: kernel[(1,)](x, out, "a sum", num_warps=4))
    assert not is_offered(lambda x, out: kernel[(1,)](x, x, "a sum"))
    assert not is_offered(lambda x, out: user_kernels.add_one_2d(x[None], out[None]))
