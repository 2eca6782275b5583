"""Serving: the caller's buffers and graphs, budgets, shards, host memory, errors at run time, and the soak."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import packages
import pytest
import soak
import torch
from exporting import agree, compiled, dim
from packages import Entry
from safetensors.torch import load_file, save_file
from torch import nn

import ingot
from ingot import _core
from ingot._runtime import arrays

MIB = 1 << 20


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.ingot"


def pair(path):
    """`forward(x, y, n)` returns {"x": x, "rest": (y, n)}."""
    entry = Entry()
    entry.copy(entry.tensor("x"))
    entry.copy(entry.tensor("y", "int64"))
    entry.scalar("n", "int")
    entry.result = {"dict": [["x", 0], ["rest", {"tuple": [1, 2]}]]}
    return packages.write(path, entry)


def test_a_call_writes_into_the_callers_arrays(path, device):
    model = ingot.load(pair(path), device)
    x, y = torch.randn(8, device=device), torch.arange(3, device=device)
    wide, other = torch.zeros(16, device=device), torch.zeros_like(y)
    part, version = wide[4:12], other._version
    result = model.call_into((part, other), x, y, n=5)
    assert result["x"] is part
    assert result["rest"][0] is other
    assert wide.tolist() == [0] * 4 + x.tolist() + [0] * 4
    assert (other.tolist(), result["rest"][1]) == ([0, 1, 2], 5)
    assert other._version > version
    assert torch.equal(model.forward.call_into([None, other], x, y + 1, 0)["x"], x)
    assert other.tolist() == [1, 2, 3]
    assert model.call_into(x[:0].clone(), x[:0], y, 0)["rest"][0].tolist() == [0, 1, 2]


def test_numpy_arrays_can_be_written_into(path):
    model, out = ingot.load(packages.identity(path), "cpu"), np.zeros(4, np.float32)
    assert model.call_into(out, np.arange(4, dtype=np.float32)) is out
    assert out.tolist() == [0, 1, 2, 3]
    out.flags.writeable = False
    with pytest.raises(ingot.InputError, match=r"out\[0\].*read-only"):
        model.call_into(out, np.ones(4, np.float32))


def test_a_buffer_that_does_not_fit_is_refused_and_nothing_is_written(path, device):
    model = ingot.load(pair(path), device)
    x, y, room = (
        torch.ones(8, device=device),
        torch.ones(4, dtype=torch.int64, device=device),
        torch.zeros(32, device=device),
    )
    for out, message in [
        ([room[:8], room[16:20]], r"out\[1\]: expected int64\[4\], got float32\[4\]"),
        (room[:9], r"expected float32\[8\], got float32\[9\]"),
        (room[:16:2], "contiguous"),
        (room[1:9], "multiple of 16 bytes"),
        (x, "overlaps input 'x'"),
        ([room[:8], room[4:12].view(torch.int64)], "overlaps output 0"),
        ([None] * 4, "at most 3"),
        ("room", "expected a plain array"),
        (torch.zeros(8, device="meta"), r"out\[0\]"),
    ]:
        with pytest.raises(ingot.InputError, match=message):
            model.call_into(out, x, y, 0)
    assert not room.any()
    with pytest.raises(ingot.InputError, match=r"out\[2\]: expected None"):
        model.call_into([None, None, room], x, y, 0)
    assert model(x, y, 0)["x"].tolist() == [1] * 8


def test_calls_sit_inside_the_callers_graph(tmp_path, gpu):
    net = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16), nn.Softmax(-1)).to(gpu).requires_grad_(False)
    x, out = torch.randn(9, 16, device=gpu), torch.empty(9, 16, device=gpu)
    model = compiled(net, (x,), tmp_path, gpu, ({0: dim()},))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model.call_into(out, model(x * 2) + 1)
    for _ in range(3):
        x.normal_()
        net[0].weight.normal_()
        model.update_weights(net.state_dict())
        model(torch.randn(700, 16, device=gpu))
        graph.replay()
        agree(out, net(net(x * 2) + 1))


def hungry(path):
    """`forward(x)` returns x, by way of a temporary with a MiB for each element and the host function `visit`."""
    entry = Entry()
    x = entry.tensor("x")
    buffer = entry.add("buffers", {"kind": "temp", "bytes": entry.expr("mul", x["size"], entry.expr("int", MIB))})
    temporary = x | {"buffer": buffer}
    entry.copy(x, temporary)
    entry.host("visit", temporary)
    return packages.write(path, entry)


def test_the_budget_bounds_all_threads_and_refuses_only_what_cannot_fit_alone(path, device):
    held = []

    def visit(x):
        held.append(model.stats()["arena_bytes"])
        return x

    model = ingot.load(hungry(path), device, host_ops={"visit": visit}, max_memory=12 * MIB)
    inputs = [torch.randn(1 + i % 11, device=device) for i in range(200)]
    with ThreadPoolExecutor(6) as pool:
        assert all(map(torch.equal, pool.map(model, inputs), inputs))
    assert 11 * MIB <= max(held) <= 12 * MIB
    with pytest.raises(ingot.DeviceError, match=f"out of memory.*max_memory is {12 * MIB}"):
        model(torch.ones(13, device=device))
    assert torch.equal(model(inputs[3]), inputs[3])


def test_contexts_are_bounded_and_bad_bounds_are_refused(path):
    barrier = threading.Barrier(2, timeout=60)
    model = ingot.load(hungry(path), "cpu", host_ops={"visit": lambda x: x + 0 * barrier.wait()}, max_contexts=2)
    with ThreadPoolExecutor(6) as pool:
        assert [x.item() for x in pool.map(model, torch.arange(60.0).split(1))] == list(range(60))
    assert model.stats()["contexts"] == 2
    for name, value in ("max_memory", 0), ("max_memory", 1e9), ("max_contexts", -1), ("max_graphs", True):
        with pytest.raises(ingot.InputError, match=f"{name}: expected a positive integer"):
            ingot.load(path, **{name: value})


def test_weights_come_from_shards_by_list_or_index(path, tmp_path, device):
    shards = {"previous": tmp_path / "model-1.safetensors", "bias": tmp_path / "model-2.safetensors"}
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": {name: file.name for name, file in shards.items()}}))
    for value, (name, file) in enumerate(shards.items(), 7):
        save_file({name: torch.full([3], float(value))}, file)
    x = torch.ones(3, device=device)
    for weights in index, list(shards.values()):
        updated = ingot.load(packages.memory(path), device)
        updated.update_weights(weights)
        for model in updated, ingot.load(path, device, weights=weights):
            assert (model(x).tolist(), model.bias().tolist()) == ([7] * 3, [8] * 3)

    model = ingot.load(path, device)
    save_file({"previous": torch.ones(4)}, shards["previous"])
    with pytest.raises(ingot.InputError, match=r"'previous': expected sizes \[3\]"):
        model.update_weights(index)
    with pytest.raises(ingot.InputError, match="an empty list"):
        model.update_weights([])
    index.write_text("{}")
    with pytest.raises(ingot.PackageError, match="weight_map"):
        model.update_weights(index)
    assert model.bias().tolist() == [0, 1, 2]


def test_tensors_of_any_layout_are_written_in_pieces(path, device, monkeypatch):
    monkeypatch.setattr(arrays, "_PIECE_BYTES", 64)
    tensors = {
        "rows": torch.randn(5, 23, device=device).T,
        "wide": torch.randn(9, 40, 2, device=device).permute(2, 1, 0),
    }
    _core.write_safetensors(path, tensors)
    agree(load_file(path, device), tensors, 0)


def peak_growth(work):
    """How far the resident set rises while `work` runs."""

    def status(field):
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) << 10

    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        pytest.skip("this system cannot reset the peak of the resident set")
    before = status("VmRSS:")
    work()
    return status("VmHWM:") - before


class Table(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.register_buffer("table", table)

    def forward(self, at):
        return self.table[at]


@pytest.mark.parametrize("transposed", [False, True])
def test_export_load_and_update_hold_no_second_copy(path, transposed):
    def export(rows):
        table = torch.arange(rows * 1024, dtype=torch.int32)
        model = Table(table.view(1024, rows).T if transposed else table.view(rows, 1024))
        # Validation would load the package.
        return model, lambda: ingot.export(model, (at,), path, targets=["cpu"], tune=False, validate=False)

    at, size, loaded = torch.tensor([5, 0, 63]), 256 * MIB, []
    export(64)[1]()
    model, work = export(size // 4096)
    assert peak_growth(work) < size / 2
    assert peak_growth(lambda: loaded.append(ingot.load(path))) < size * 1.25
    assert peak_growth(lambda: loaded[0].update_weights(path)) < size * 1.5
    path.unlink()
    at = torch.tensor([5, 40000, 65535])
    assert torch.equal(loaded[0](at), model(at))


class Lookups(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(10, 4), requires_grad=False)

    def forward(self, row, column, bag, target):
        written = self.table.index_put((target,), torch.ones(4, device=row.device))
        bags = nn.functional.embedding_bag(bag[None], self.table)
        return nn.functional.embedding(row, self.table), self.table.gather(1, column[None]), bags, written


def test_an_index_out_of_range_is_an_error_and_the_cpu_goes_on(tmp_path):
    net, good = Lookups(), [torch.tensor([1, 3]) for _ in range(4)]
    model = compiled(net, tuple(good), tmp_path, "cpu")
    for position in range(4):
        for index in 10, -11, 2**40:
            with pytest.raises(ingot.Error, match=r"(?i)test_serving\.py:\d+.*(index|indices|out of bounds)"):
                model(*good[:position], torch.tensor([1, index]), *good[position + 1 :])
            agree(model(*good), net(*good))


def test_the_command_names_an_index_out_of_range_on_a_gpu(tmp_path, gpu):
    good = [torch.tensor([1, 3], device=gpu) for _ in range(4)]
    compiled(Lookups().to(gpu), tuple(good), tmp_path, gpu)
    inputs = {name: tensor + 10 for name, tensor in zip(("row", "column", "bag", "target"), good)}
    save_file(inputs, tmp_path / "in.safetensors")
    done = packages.command(
        "run", tmp_path / "model.ingot", "--inputs", tmp_path / "in.safetensors", "--outputs", tmp_path / "out"
    )
    assert done.returncode != 0
    assert "is out of range" in done.stderr
    assert "context is lost" not in done.stderr


SERVER = r"""
#include <ingot/ingot.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(call) if ((call) != INGOT_OK) { fprintf(stderr, "%s\n", ingot_last_error()); exit(1); }
static ingot_model* model;
static ingot_model_info info = {sizeof info};

static void* work(void* sum) {
  ingot_call_options options = {sizeof options};
  ingot_buffer buffer = {NULL, 12};
  ingot_results* results;
  void* pinned;
  size_t entry;
  CHECK(ingot_model_find_entry(model, "bias", &entry));
  CHECK(ingot_results_create(&results));
  CHECK(ingot_stream_create(info.device, &options.stream));
  CHECK(ingot_memory_allocate(info.device, 12, &buffer.data));
  CHECK(ingot_pinned_allocate(info.device, 12, &pinned));
  options.buffers = &buffer;
  options.buffer_count = 1;
  for (int i = 0; i < 100; ++i) {
    CHECK(ingot_model_call(model, entry, NULL, 0, &options, results));
    CHECK(ingot_memory_copy_async(info.device, pinned, buffer.data, 12, options.stream));
    CHECK(ingot_stream_synchronize(info.device, options.stream));
    *(float*)sum += ((float*)pinned)[2];
  }
  ingot_pinned_free(info.device, pinned);
  ingot_memory_free(info.device, buffer.data);
  ingot_stream_destroy(info.device, options.stream);
  ingot_results_destroy(results);
  return NULL;
}

int main(int count, const char** words) {
  ingot_load_options options = {sizeof options, words[2], .weight_shards = words + 3, .weight_shard_count = count - 3};
  pthread_t threads[3];
  float sums[3] = {0};
  CHECK(ingot_model_load(words[1], &options, &model));
  CHECK(ingot_model_describe(model, &info));
  for (int i = 0; i < 3; ++i) pthread_create(&threads[i], NULL, work, &sums[i]);
  for (int i = 0; i < 3; ++i) pthread_join(threads[i], NULL), printf("%g ", sums[i]);
  ingot_model_destroy(model);
}
"""


def test_a_c_program_serves_from_threads_with_shards_and_pinned_memory(path, tmp_path, device):
    folder = packages.LIBRARY.parent
    options = "-std=c11", "-pthread", f"-I{packages.ROOT}/include", f"-L{folder}", f"-Wl,-rpath,{folder}", "-lingot"
    server = packages.build(SERVER, "c", tmp_path / "server", *options)
    for name in "previous", "bias":
        save_file({name: torch.tensor([1.0, 2.0, 7.0])}, tmp_path / name)
    line = [server, packages.memory(path), device, tmp_path / "previous", tmp_path / "bias"]
    done = subprocess.run(line, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["700"] * 3, done.stderr


def test_the_soak_notices_an_update_that_is_not_whole(monkeypatch):
    update = ingot.Model.update_weights
    monkeypatch.setattr(ingot.Model, "update_weights", lambda model, _: update(model, {"gate": torch.zeros(16)}))
    report = soak.run("cpu", calls=1200, threads=2, width=16, rows=256, max_memory=None)
    assert report["wrong"] > 0
    assert not report["passed"]


def test_a_short_soak(device):
    report = soak.run(device, calls=2400, threads=8, width=16, rows=256, max_memory=None)
    assert (report["wrong"], report["calls"]) == (0, 2400)
    assert report["swaps"] > 0
    assert report["contexts"] <= 8
