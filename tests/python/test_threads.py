"""What other threads see while one of them compiles."""

import concurrent.futures
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from exporting import agree, compiled
from torch._inductor import config
from triton.runtime import cache, driver

import ingot
from ingot._compiler.compile import Compilation
from ingot._torch.dispatch import expanded_by, is_expanded_in_python
from ingot._torch.settings import configured


@triton.autotune([triton.Config({"BLOCK": 8}), triton.Config({"BLOCK": 32})], key=["n"])
@triton.jit
def halve(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) / 2, i < n)


def halved(x):
    halve[lambda chosen: (triton.cdiv(len(x), chosen["BLOCK"]),)](x, out := torch.empty_like(x), len(x))
    return out


def elsewhere(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def libraries():
    cuda = ("synchronize", "Stream", "Event", "current_stream", "device", "get_device_properties", "set_device")
    return {name: getattr(torch.cuda, name) for name in cuda} | {
        "driver": driver._active,
        "runs": (triton.JITFunction.run, triton.runtime.Autotuner.run, triton.runtime.Heuristics.run),
        "key": cache.triton_key,
    }


def test_export_changes_no_library_for_another_thread(tmp_path, monkeypatch):
    before, seen, steps_of = libraries(), [], Compilation.steps_of

    def while_lowering(*arguments):
        seen.append(elsewhere(libraries))
        return steps_of(*arguments)

    def model(x):
        assert elsewhere(libraries) == before
        return -halved(x)

    monkeypatch.setattr(Compilation, "steps_of", while_lowering)
    agree(compiled(model, (x := torch.randn(20),), tmp_path, "cpu")(x), x / -2)
    assert seen and all(found == before for found in seen) and libraries() == before


@config.patch(max_autotune=False)
def test_another_threads_settings_outlast_ours():
    def change():
        config.max_autotune = True
        return config.unroll_reductions_threshold

    usual = config.unroll_reductions_threshold
    with configured({"unroll_reductions_threshold": usual + 1}):
        assert elsewhere(change) == usual
        assert not config.max_autotune and config.unroll_reductions_threshold == usual + 1


def test_traces_that_overlap_leave_pytorchs_expansions_as_they_were():
    op = torch.ops.aten.upsample_nearest2d.default
    before, first, second = dict(op.py_kernels), expanded_by({op: None}), expanded_by({op: None})
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert op.py_kernels != before and is_expanded_in_python(op)
    second.__exit__(None, None, None)
    assert op.py_kernels == before


def test_a_trace_and_another_thread_each_keep_their_best_config(tmp_path):
    def model(x):
        out = halved(x)
        assert elsewhere(lambda: halve.best_config) is halve.configs[1]
        elsewhere(lambda: setattr(halve, "best_config", halve.configs[1]))
        return out * halve.best_config.kwargs["BLOCK"]

    halve.best_config = halve.configs[1]
    agree(compiled(model, (x := torch.randn(20),), tmp_path, "cpu")(x), x * 4)
    assert halve.best_config is halve.configs[1]


def test_on_cpu_runs_another_threads_launches_and_leaves_it_its_libraries():
    before, x = libraries(), torch.randn(50)
    with ingot.on_cpu():
        assert elsewhere(libraries) == before
        agree(elsewhere(lambda: halved(x)), x / 2)
    with pytest.raises((RuntimeError, ValueError), match=r"active driver|cpu tensor"):
        halved(x)


def test_an_export_may_follow_one_whose_thread_has_ended(tmp_path):
    script = """
import sys, threading, torch, ingot
def export():
    ingot.export(lambda x: x[1:].sin(), (torch.ones(4),), sys.argv[1], None, ["cpu"], tune=False, validate=False)
for _ in range(3):
    (thread := threading.Thread(target=export)).start()
    thread.join()
export()
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.ingot"], check=True)
    agree(ingot.load(tmp_path / "m.ingot", "cpu")(x := torch.randn(4)), x[1:].sin())
