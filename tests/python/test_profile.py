"""`ingot profile`, `ingot graph` and NVTX ranges."""

import itertools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from exporting import compiled, dim
from packages import COMMAND, Entry, build, command, write
from safetensors.torch import save_file

HOSTILE = 'a"]; x [label=<b>\\N &lt;\n\x1b[2J\u202e'
PLAIN = 'a"]; x [label=<b>\\N &lt;\\x0a\\x1b[2J\\u202e'

# Written against NVIDIA's header, as a profiler is.
TOOL = """
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>

static int push(const char* name) { return printf("+%s\\n", name); }
static int pop(void) { return puts("-"); }

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get) {
  const NvtxExportTableCallbacks* callbacks = get(NVTX_ETID_CALLBACKS);
  const NvtxExportTableVersionInfo* version = get(NVTX_ETID_VERSIONINFO);
  if (callbacks->struct_size != sizeof *callbacks || version->struct_size != sizeof *version) return 0;
  version->SetInjectionNvtxVersion(NVTX_VERSION);
  const unsigned sizes[] = {0, NVTX_CBID_CORE_SIZE, NVTX_CBID_CUDA_SIZE, NVTX_CBID_OPENCL_SIZE, NVTX_CBID_CUDART_SIZE,
                            NVTX_CBID_CORE2_SIZE, NVTX_CBID_SYNC_SIZE};
  NvtxFunctionTable table;
  unsigned size;
  for (int module = NVTX_CB_MODULE_SYNC; module >= NVTX_CB_MODULE_CORE; --module) {
    if (!callbacks->GetModuleFunctionTable(module, &table, &size) || size != sizes[module]) return 0;
    for (unsigned slot = 1; slot < size; ++slot) *table[slot] = NULL;
  }
  *table[NVTX_CBID_CORE_RangePushA] = (NvtxFunctionPointer)push;
  *table[NVTX_CBID_CORE_RangePop] = (NvtxFunctionPointer)pop;
  return 1;
}
"""


def given(folder, x):
    save_file({"x": x.cpu()}, folder / "in")
    return "--inputs", folder / "in"


def output(*arguments):
    done = command(*arguments)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def fork(folder, names=("a", "b", "side", "c")):
    """Three copies in a row, and a third step that waits only for the first."""
    entry = Entry()
    x = entry.tensor("x")
    a, b, c = (entry.output(x) for _ in range(3))
    for source, destination in (x, a), (a, b), (a, None), (b, c):
        entry.copy(source, destination)
    for step, name in zip(entry.variant["steps"], names, strict=True):
        step["name"] = name
    return write(folder / "model.ingot", entry)


def drawing(text):
    """Each edge as the first lines of its nodes' labels, and those edges that are on the critical path."""
    nodes = re.findall(r"^  (n\d+) \[(.*)\];$", text, re.MULTILINE)
    names = {node: (re.findall(r'label="([^"\\]*)', fields) or ["."])[0] for node, fields in nodes}
    edges = re.findall(r"^  (n\d+) -> (n\d+)(.*);$", text, re.MULTILINE)
    return [{(names[a], names[b]) for a, b, fields in edges if word in fields} for word in ("", "critical")]


def test_profile_counts_the_bytes_and_flops_of_a_product(tmp_path, device):
    weight = torch.randn(48, 40, device=device)

    def model(x):
        return (x @ weight).cumsum(0)

    compiled(model, (torch.randn(4, 48, device=device),), tmp_path, device, ({0: dim(low=2)},))
    arguments = tmp_path / "model.ingot", *given(tmp_path, torch.randn(70, 48)), "--device", device
    found = json.loads(output("profile", *arguments, "--json", "--trace", tmp_path / "trace", "--iterations", 3))
    product, *others = found["steps"]
    assert product["flops"] == 2 * 70 * 48 * 40
    assert product["bytes"] == 4 * (70 * 48 + 48 * 40 + 70 * 40)
    assert product["source"] == f"test_profile.py:{model.__code__.co_firstlineno + 1}"
    assert others
    assert all(step["flops"] is None for step in others)
    assert all(step["us"] > 0 and step["runs"] == 1 for step in found["steps"])
    assert found["steps_us"] == pytest.approx(sum(step["us"] for step in found["steps"]), abs=0.01)

    slices = [event for event in json.loads((tmp_path / "trace").read_text())["traceEvents"] if event["ph"] == "X"]
    assert [event["name"] for event in slices] == [step["name"] for step in found["steps"]]
    assert all(a["ts"] + a["dur"] == pytest.approx(b["ts"]) for a, b in itertools.pairwise(slices))
    assert re.search(rf"s +[\d.]+% +[\d.]+ .B/s +[\d.]+ .FLOP/s .*{product['source']}", output("profile", *arguments))


def test_loops_add_up_and_branches_show_the_side_that_ran(tmp_path, device):
    def model(x):
        start = torch.zeros((), dtype=torch.int64, device=x.device)
        _, y = torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y.sin()), (start, x))
        return torch.cond(x.sum() > 0, torch.tanh, torch.erf, (y,))

    compiled(model, (torch.randn(5, device=device),), tmp_path, device, optimize=False)
    arguments = tmp_path / "model.ingot", *given(tmp_path, torch.ones(5)), "--device", device
    steps = json.loads(output("profile", *arguments, "--json"))["steps"]
    assert [step["runs"] for step in steps if step["op"] == "read"] == [4, 1]
    assert [[step["runs"] for step in steps if op in step["name"]] for op in ("sin", "tanh", "erf")] == [[3], [1], []]

    text = output("graph", *arguments)
    edges, critical = drawing(text)
    assert {("cond", "then"), ("cond", "else"), ("read", "body")} <= edges
    assert ("cond", "then") in critical
    assert ("cond", "else") not in critical
    assert "style=dashed" in text


def test_the_critical_path_is_the_longest(tmp_path, device):
    text = output("graph", fork(tmp_path))
    assert drawing(text) == [{("a", "b"), ("a", "side"), ("b", "c")}, {("a", "b"), ("b", "c")}]
    assert "critical path: 3 steps" in text

    arguments = *given(tmp_path, torch.ones(5)), "--device", device, "--json"
    found = json.loads(output("profile", fork(tmp_path), *arguments))
    a, b, side, c = (step["us"] for step in found["steps"])
    assert found["critical_us"] == pytest.approx(a + max(b + c, side), abs=0.01)
    assert found["critical_us"] == pytest.approx(sum(s["us"] for s in found["steps"] if s["critical"]), abs=0.01)
    assert {step["bytes"] for step in found["steps"]} == {2 * 5 * 4}


def test_a_call_that_launches_nothing_has_an_empty_profile(tmp_path, device):
    arguments = fork(tmp_path), *given(tmp_path, torch.ones(0)), "--device", device
    assert json.loads(output("profile", *arguments, "--json"))["steps"] == []
    assert "critical path: 0.0 us" in output("graph", *arguments)


def test_names_stay_plain_text(tmp_path):
    arguments = fork(tmp_path, (HOSTILE, "b", "side", "c")), *given(tmp_path, torch.ones(5))
    assert PLAIN in output("profile", *arguments, "--trace", tmp_path / "trace")
    assert json.loads(output("profile", *arguments, "--json"))["steps"][0]["name"] == PLAIN
    assert PLAIN in [event["name"] for event in json.loads((tmp_path / "trace").read_text())["traceEvents"]]
    escaped = PLAIN.replace("\\", "\\\\").replace("&", "&amp;").replace('"', "&quot;")
    assert f'label="{escaped}\\nmodel.py:1"' in output("graph", *arguments[:1])


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_graphviz_shows_names_as_they_are(tmp_path):
    text = output("graph", fork(tmp_path, (HOSTILE, "b", "side", "c")))
    drawn = json.loads(subprocess.run(["dot", "-Tjson"], input=text, capture_output=True, text=True, check=True).stdout)
    lines = [[part["text"] for part in node["_ldraw_"] if "text" in part] for node in drawn["objects"]]
    assert lines == [[name, "model.py:1"] for name in (PLAIN, "b", "side", "c")]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (("graph", "--variant", 1), 2, "expected a number below 1, got 1"),
        (("graph", "--entry", "other"), 2, "no entry 'other'"),
        (("graph", "--target", "sm_10"), 2, "no plan for 'sm_10'"),
        (("graph", "--inputs", "in", "--variant", 0), 2, "the inputs choose"),
        (("profile", "--inputs", "in", "--trace", "missing/trace"), 3, "cannot write missing/trace"),
    ],
)
def test_wrong_options_are_refused(tmp_path, monkeypatch, arguments, code, message):
    monkeypatch.chdir(tmp_path)
    given(tmp_path, torch.ones(5))
    done = command(*arguments, fork(tmp_path))
    assert (done.returncode, message in done.stderr) == (code, True), done.stderr


def test_an_nvtx_tool_sees_each_step(tmp_path, device):
    folders = [Path("/usr/local/cuda/include"), *Path(torch.__file__).parents[1].glob("nvidia/*/include")]
    headers = [folder for folder in folders if (folder / "nvtx3/nvToolsExt.h").exists()]
    if not headers:
        pytest.skip("NVTX's headers are not installed")
    tool = build(TOOL, "c", tmp_path / "tool.so", "-shared", "-fPIC", f"-I{headers[0]}")
    path = fork(tmp_path, (HOSTILE, "b", "side", "c"))
    line = [COMMAND, "run", path, *given(tmp_path, torch.ones(5)), "--outputs", tmp_path / "out", "--device", device]
    environment = os.environ | {"NVTX_INJECTION64_PATH": str(tool)}
    done = subprocess.run([*line, "--no-graphs"], env=environment, capture_output=True, text=True, check=True)
    steps = [event for name in (PLAIN, "b", "side", "c") for event in (f"+{name} (model.py:1)", "-")]
    assert done.stdout.splitlines() == ["+forward", "+segment 0", *steps, "-", "-"]
