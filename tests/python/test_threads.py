"""What other threads see while one of them compiles."""

import concurrent.futures
import os

import pytest
import torch
import triton
import triton.language as tl
from exporting import agree, compiled
from torch._inductor import config, scheduler
from torch._inductor.codegen import triton as codegen
from torch._inductor.runtime.hints import DeviceProperties
from triton.runtime import cache, driver

import ingot
from ingot._compiler.inductor import passes, settings
from ingot._compiler.triton import targets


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
        "settings": (config.fx_wrapper, config.pattern_matcher, config.triton.autotune_pointwise),
        "codegen": (codegen.constant_repr, codegen.TritonOverrides.neg, scheduler.Scheduler.codegen_extern_call),
        "gpu": (DeviceProperties.create, scheduler.has_triton),
    }


@config.patch(force_disable_caches=True)
def test_export_changes_no_library_for_another_thread(tmp_path, monkeypatch):
    before, seen, on_graph = libraries(), [], passes.on_graph

    def while_lowering(*arguments):
        seen.append(elsewhere(libraries))
        on_graph(*arguments)

    def model(x):
        assert elsewhere(libraries) == before
        return -halved(x)

    monkeypatch.setattr(passes, "on_graph", while_lowering)
    agree(compiled(model, (x := torch.randn(20),), tmp_path, "cpu")(x), x / -2)
    assert seen and all(found == before for found in seen) and libraries() == before


@config.patch(max_autotune=False)
def test_another_threads_changes_outlast_a_lowering(monkeypatch):
    monkeypatch.setenv("THEIRS", "old")

    def change():
        os.environ["THEIRS"], config.max_autotune = "new", True
        return os.environ.get("OURS"), config.unroll_reductions_threshold

    usual = config.unroll_reductions_threshold
    with settings.for_target(targets.CPU), config.patch(unroll_reductions_threshold=usual + 1):
        os.environ["OURS"] = "1"
        assert elsewhere(change) == (None, usual)
        assert not config.max_autotune and config.unroll_reductions_threshold == usual + 1
    assert os.environ["THEIRS"] == "new" and "OURS" not in os.environ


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
