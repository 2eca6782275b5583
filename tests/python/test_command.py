"""The `ingot` command, and what it and libingot are made of."""

import json
import re
import subprocess

import packages
import pytest
import torch
from exporting import agree, compiled, dim
from packages import Entry, command
from safetensors.torch import load_file, save_file

import ingot


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.ingot"


def run(path, inputs, *options):
    given, outputs = path.with_name("in.safetensors"), path.with_name("out.safetensors")
    save_file(inputs, given)
    done = command("run", path, "--inputs", given, "--outputs", outputs, *options)
    return done, load_file(outputs) if done.returncode == 0 else None


def test_run_reads_tensors_scalars_and_defaults(path, device):
    x = torch.randn(5)
    done, outputs = run(packages.scalars(path), {"x": x, "count": torch.tensor(-3)}, "--device", device)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert torch.equal(outputs.pop("output0"), x)
    found = {name: (value.dtype, value.tolist()) for name, value in outputs.items()}
    assert found == {"output1": (torch.int64, -3), "output2": (torch.float64, 0.5), "output3": (torch.bool, True)}
    inputs = {"x": x[:0], "count": torch.tensor(1).int(), "scale": torch.tensor(0.25), "flag": torch.tensor(False)}
    _, outputs = run(path, inputs, "--device", device, "--no-graphs")
    assert [outputs[f"output{i}"].tolist() for i in range(4)] == [[], 1, 0.25, False]


def test_run_agrees_with_an_exported_model(path, tmp_path, device):
    class Scorer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = torch.nn.Parameter(torch.randn(8))

        def forward(self, batch, shift=2):
            scores = batch["x"] * batch["gates"][0] + self.bias + shift
            return {"scores": scores, "total": scores.sum(), "rows": scores.shape[0]}

    def batch(rows):
        return {"x": torch.randn(rows, 8, device=device), "gates": [torch.randn(8, device=device)]}

    scorer = Scorer().to(device)
    shapes = {"batch": {"x": {0: dim(low=2)}, "gates": [None]}}
    model = compiled(scorer, (batch(4), 3), tmp_path, device, shapes)
    given = batch(17)
    done, outputs = run(path, {"batch.x": given["x"], "batch.gates.0": given["gates"][0]}, "--device", device)
    assert done.stderr == ""
    agree(model(batch=given), expected := scorer(given))
    agree(outputs, {f"output{i}": torch.as_tensor(value).cpu() for i, value in enumerate(expected.values())})
    assert "input   batch.x: float32[17, 8]" in command("inspect", path, "--sizes", "n=17").stdout


def test_run_takes_an_entry_weights_and_a_seed(path, tmp_path):
    save_file({"bias": torch.ones(3)}, weights := tmp_path / "weights.safetensors")
    assert run(packages.memory(path), {}, "--entry", "bias")[1]["output0"].tolist() == [0, 1, 2]
    assert run(path, {}, "--entry", "bias", "--weights", weights)[1]["output0"].tolist() == [1, 1, 1]
    done, outputs = run(path, {"x": torch.ones(3), "label": torch.ones(1)})
    assert outputs["output0"].tolist() == [0, 0, 0]
    assert "warning: forward(x) has no input 'label'" in done.stderr

    model = ingot.load(packages.seeds(path), "cpu")
    model.manual_seed(7)
    assert run(path, {"x": torch.ones(1)}, "--seed", 7)[1]["output0"].item() == model(torch.ones(1))


def test_run_refuses_inputs_that_do_not_fit(path):
    packages.scalars(path)
    x, count = torch.ones(2), torch.tensor(1)
    for inputs, message in [
        ({"x": x}, "needs the input 'count'"),
        ({"x": x, "count": count, "scael": torch.tensor(2.0)}, "has no input 'scael'"),
        ({"x": x.double(), "count": count}, "float64"),
        ({"x": torch.ones(65), "count": count}, "65"),
        ({"x": x, "count": count.half()}, "expected a scalar"),
    ]:
        done, _ = run(path, inputs)
        assert (done.returncode, message in done.stderr) == (4, True), done.stderr
    assert not path.with_name("out.safetensors").exists()


def test_exit_codes_tell_the_kinds_of_failure_apart(path, tmp_path):
    packages.identity(path)
    for arguments, code, message in [
        ([], 2, "Usage"),
        (["melt"], 2, "no command 'melt'"),
        (["export"], 2, "python -m ingot export"),
        (["doctor", path], 2, "takes only options"),
        (["inspect"], 2, "takes one package, got 0"),
        (["inspect", path, "--seed", 1], 2, "no option --seed"),
        (["inspect", path, "-xh"], 2, "no option -x"),
        (["inspect", path, "--sizes", "batch=1"], 2, "no symbol 'batch'"),
        (["inspect", path, "--sizes", "x_size=1.5"], 2, "expected a number"),
        (["inspect", path, "--target", "sm_1"], 2, "no target 'sm_1'"),
        (["run", path], 2, "needs --outputs"),
        (["bench", path, "--inputs"], 2, "--inputs needs a value"),
        (["bench", path, "--iterations", 0], 2, "whole number from 1"),
        (["bench", path, "--entry", "decode"], 2, "decode"),
        (["verify", tmp_path / "absent"], 3, "No such file"),
        (["bench", path, "--inputs", tmp_path / "absent"], 4, "No such file"),
        (["bench", path, "--device", "cuda:99"], 5, "ingot: "),
    ]:
        done = command(*arguments)
        assert (done.returncode, done.stdout, message in done.stderr) == (code, "", True), (arguments, done.stderr)
    assert command("--version").stdout == f"ingot {ingot.__version__}\n"
    assert "inspect" in command("--help").stdout
    assert "--no-graphs" in command("run", "--help").stdout


def test_bench_reports_ordered_figures(path, tmp_path, device):
    save_file({"x": torch.ones(3)}, inputs := tmp_path / "in.safetensors")
    arguments = "bench", packages.memory(path), "--inputs", inputs, "--device", device, "--iterations", 7
    report = json.loads(command(*arguments, "--json").stdout)
    assert (report["entry"], report["iterations"], report["device"].partition(":")[0]) == ("forward", 7, device)
    assert 0 < report["min_us"] <= report["median_us"] <= report["p99_us"] == report["max_us"]
    assert re.search(r"7 calls.*\n +median +[\d.]+ [um]s\n +p99", command(*arguments).stdout)


def test_verify_reads_the_weights_too(path):
    assert ": OK" in command("verify", packages.memory(path)).stdout
    path.write_bytes(path.read_bytes().replace(b"\0\0\0\x40", b"\0\0\0\x41", 1))
    assert command("inspect", path).returncode == 0
    done = command("verify", path)
    assert (done.returncode, "checksum of 'bias'" in done.stderr) == (3, True)


def test_verify_reads_tile_programs_and_load_checks_ranges(path):
    done = command("verify", tuned(path))
    assert (done.returncode, "kernel 'scale': reading a tile program" in done.stderr) == (3, True)
    entry = Entry()
    entry.copy(entry.tensor("x", size=4), entry.output(entry.tensor("y", size=3)))
    with pytest.raises(ingot.PackageError, match=r"step 'copy': expected 16 bytes at offset 0 .* which has 12"):
        ingot.load(packages.write(path, entry), "cpu")


def tuned(path, name="scale"):
    entry = Entry()
    x = entry.tensor("x")
    n, one, sixteen = x["size"], entry.expr("int", 1), entry.expr("int", 16)
    entry.add("guards", {"condition": entry.expr("ne", n, one)})
    grid = [entry.expr("floordiv", n, sixteen), one, one]
    matrix = {"operand": 0, "strides": [one] * 3}
    product = {"batch": one, "m": n, "n": one, "k": one, "dtype": "float32", "alpha": 1, "beta": 0}
    alternatives = [
        {"when": entry.expr("le", n, sixteen), "kernel": 0, "grid": [one] * 3, "args": []},
        {"library": "cublaslt", "call": "matmul", "params": product | dict.fromkeys(["a", "b", "out"], matrix)},
        {"kernel": 1, "grid": grid, "args": []},
    ]
    entry.step("launch", [(entry.output(x), "rw")], alternatives=alternatives)
    kernels = [{"name": name, "binary": f"k{i}", "params": [], "config": f"BLOCK={16 << i}"} for i in range(2)]
    return packages.write(path, entry, kernels=kernels, weights={name: torch.ones(512)})


def test_inspect_shows_the_plan(path):
    text = command("inspect", tuned(path)).stdout
    for line in [
        "entry forward(x)",
        "input   x: float32[x_size]",
        "symbol  0 <= x_size <= 64",
        "guard   x_size != 1",
        "launch launch  (model.py:1)",
        "- if x_size <= 16: scale (BLOCK=16), grid [1, 1, 1]",
        "- cublaslt matmul, float32",
        "- scale (BLOCK=32), grid [x_size // 16, 1, 1]",
        "scale: float32[512], 2.0 KiB",
    ]:
        assert line in text
    assert "+ scale (BLOCK=32), grid [3, 1, 1]" in command("inspect", path, "--sizes", "x_size=48").stdout
    assert json.loads(command("inspect", path, "--json").stdout)["bytes"]["file"] == path.stat().st_size


def test_inspect_shows_what_runs_at_given_sizes(path):
    def variant(size):
        done = command("inspect", path, "--json", "--target", "cpu", "--sizes", f"x_size={size}")
        return json.loads(done.stdout)["plans"][0]["entries"][0]["variants"][0]

    def choices(size):
        return [alternative.get("choice") for alternative in variant(size)["steps"][0]["alternatives"]]

    tuned(path)
    assert choices(16) == ["taken", None, None]
    assert choices(17) == [None, "taken", "fallback"]
    assert [variant(size)["needs"] for size in (1, 2, 65)] == ["x_size != 1", None, "0 <= x_size <= 64"]


def test_names_from_a_package_cannot_steer_the_terminal(path):
    name = "a\x1b[2J\r\n\x9b\u202eb"
    text = command("inspect", tuned(path, name)).stdout
    assert r"a\x1b[2J\x0d\x0a\x9b\u202eb" in text
    as_json = command("inspect", path, "--json").stdout
    assert json.loads(as_json)["weights"][0]["name"] == name
    error = command("inspect", path, "--entry", name).stderr
    assert all(line.isprintable() for line in (text + as_json + error).split("\n"))


def test_every_field_of_a_package_stays_plain_in_every_command(path, tmp_path):
    odd = "\x1b]0;x\x07\r\x85\u202e"
    entry = Entry(f"entry{odd}")
    x = entry.tensor(f"x{odd}")
    entry.add("guards", {"condition": x["size"], "text": odd, "source": odd})
    entry.copy(x)
    entry.step("assert", [], condition=entry.expr("ne", x["size"], entry.expr("int", 2)), text=odd)
    for step in entry.variant["steps"]:
        step |= {"name": odd, "source": odd}
    path = packages.write(path.with_stem(odd), entry, weights={odd: torch.ones(1)})
    inputs, trace = tmp_path / "in.safetensors", tmp_path / "trace.json"
    timed = "--inputs", inputs, "--iterations", 1, "--warmup", 0
    printed = [command(*arguments, path) for arguments in (["inspect"], ["inspect", "--json"], ["graph"], ["verify"])]
    # The last three sizes break the assert, the guard and the range.
    for size in 3, 2, 0, 65:
        save_file({f"x{odd}": torch.ones(size), odd: torch.ones(1)}, inputs)
        for arguments in (
            ["bench"],
            ["bench", "--json"],
            ["profile", "--trace", trace],
            ["profile", "--json"],
            ["graph"],
        ):
            printed.append(command(*arguments, path, *timed))
            assert printed[-1].returncode == (0 if size == 3 else 4), printed[-1].stderr
    texts = [done.stdout + done.stderr for done in printed] + [trace.read_text()]
    with pytest.raises(ingot.InputError) as caught:
        ingot.load(path, "cpu")(torch.ones(2))
    for text in *texts, str(caught.value), repr(ingot.load(path, "cpu")):
        assert "x1b" in text or "u001b" in text
        assert all(line.isprintable() for line in text.split("\n")), text


def tool(*arguments):
    return subprocess.run(arguments, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("binary", [packages.LIBRARY, packages.COMMAND], ids=["library", "command"])
def test_only_the_c_and_cpp_runtimes_are_linked(binary):
    needed = set(re.findall(r"\(NEEDED\).*\[([\w+]+)", tool("readelf", "--dynamic", binary)))
    assert {"libc"} <= needed <= {"libc", "libm", "libdl", "libpthread", "libstdc++", "libgcc_s", "ld"}


def test_libingot_is_small_and_exports_exactly_the_c_api(tmp_path):
    tool("strip", "-o", tmp_path / "stripped.so", packages.LIBRARY)
    assert (tmp_path / "stripped.so").stat().st_size <= 3_000_000
    exported = {line.split()[-1] for line in tool("nm", "--dynamic", "--defined-only", packages.LIBRARY).splitlines()}
    header = "".join(path.read_text() for path in packages.ROOT.glob("include/ingot/*.h") if "torch" not in path.name)
    assert exported == set(re.findall(r"^INGOT_API[^(]*\b(ingot_\w+)\(", header, re.MULTILINE))
