"""Host ops served by libtorch, in processes that have no Python."""

import subprocess
from pathlib import Path

import pytest
import torch
from exporting import agree, compiled, dim
from packages import LIBRARY, ROOT, Entry, build, command, write
from safetensors.torch import load_file, save_file

TORCH = Path(torch.__file__).parent
LIBTORCH = TORCH / "lib/libtorch.so"
aten = torch.ops.aten
OPS = (
    "aten::sort.stable,aten::searchsorted,aten::cat.default,aten::roll,aten::cumsum_,aten::cumprod,aten::ones_like,"
    "aten::cumsum,aten::clamp,aten::pow,aten::mul,aten::sum,bridged::mix,bridged::wipe,bridged::own_stream,lib::op"
)

EXTENSION = """
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>
using namespace torch::stable;
using torch::headeronly::ScalarType;

Tensor filled(const Tensor& like, std::vector<int64_t> sizes, double value, ScalarType dtype) {
  return fill_(new_empty(like, sizes, dtype), value);
}
std::tuple<std::vector<Tensor>, std::optional<Tensor>, std::vector<Tensor>> mix(
    std::vector<Tensor> xs, std::optional<Tensor> extra, std::vector<int64_t> sizes, double scale, bool flip,
    std::string word, ScalarType dtype, Device device) {
  STD_TORCH_CHECK(device == xs[0].device(), "another device");
  return {{subtract(xs[flip], xs[!flip], scale)}, extra ? std::optional(clone(*extra)) : std::nullopt,
          {filled(xs[0], sizes, word.size(), dtype), filled(xs[0], {1}, word[1], dtype)}};
}
void wipe(Tensor x, double value) { fill_(x, value); }
Tensor own_stream(Tensor x) {
  const bool own = x.is_cuda() && accelerator::getCurrentStream(x.get_device_index()).id() != 0;
  return filled(x, {1}, own, ScalarType::Float);
}
STABLE_TORCH_LIBRARY(bridged, m) {
  m.def("mix(Tensor[] xs, Tensor? extra, SymInt[] sizes, float scale, bool flip, str word='a, (b', *, "
        "ScalarType dtype=long, Device device) -> (Tensor[], Tensor?, Tensor[])");
  m.def("wipe(Tensor(a!) x, float value) -> ()");
  m.def("own_stream(Tensor x) -> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(bridged, CompositeExplicitAutograd, m) {
  m.impl("mix", TORCH_BOX(&mix));
  m.impl("wipe", TORCH_BOX(&wipe));
  m.impl("own_stream", TORCH_BOX(&own_stream));
}
"""

CLIENT = """
#include <ingot/ingot_torch.h>
#include <stdio.h>

int main(int argc, char** argv) {
  ingot_load_options load = {sizeof load, "cpu"};
  const char* ops[] = {"aten::cumsum", "aten::pow"};
  ingot_torch_options options = {sizeof options, argv[2], NULL, 0, ops, 2};
  float x[] = {1, 2, 4};
  int64_t size = 3;
  ingot_value input = {INGOT_TENSOR, {{x, {INGOT_DEVICE_CPU, 0}, 1, {INGOT_DTYPE_FLOAT, 32, 1}, &size}}};
  ingot_model* model;
  ingot_results* results;
  if (ingot_model_load(argv[1], &load, &model) || ingot_results_create(&results)) return 1;
  printf("%d ", ingot_torch_register(model, &options));
  puts(ingot_torch_last_error());
  if (ingot_model_call(model, 0, &input, 1, NULL, results)) return 2;
  const float* y = ingot_results_values(results)->as.tensor.data;
  printf("%g %g %g\\n", y[0], y[1], y[2]);
}
"""


@pytest.fixture(scope="session")
def extension(tmp_path_factory):
    options = "-std=c++17", "-shared", "-fPIC", f"-I{TORCH}/include", f"-L{TORCH}/lib", "-ltorch_cpu"
    path = build(EXTENSION, "c++", tmp_path_factory.mktemp("extension") / "bridged.so", *options)
    torch.ops.load_library(path)

    @torch.library.register_fake("bridged::mix")
    def _(xs, extra, sizes, scale, flip, word="", *, dtype=torch.int64, device):
        filled = [xs[0].new_empty(shape, dtype=dtype) for shape in (sizes, [1])]
        return [torch.empty_like(xs[0])], None if extra is None else torch.empty_like(extra), filled

    torch.library.register_fake("bridged::wipe")(lambda x, value: None)
    torch.library.register_fake("bridged::own_stream")(lambda x: x.new_empty(1))
    return path


def run(folder, device, x, *options, libtorch=LIBTORCH, ops=OPS):
    save_file({"x": x.cpu().contiguous()}, folder / "in")
    files = "--inputs", folder / "in", "--outputs", folder / "out"
    options = "--host-ops", ops, *options
    return command("run", folder / "model.ingot", *files, "--device", device, "--libtorch", libtorch, *options)


def outputs(folder, device, x, *options):
    done = run(folder, device, x, *options)
    assert done.returncode == 0, done.stderr
    found = load_file(folder / "out", device)
    return tuple(found[f"output{i}"] for i in range(len(found)))


def test_aten_ops_match_pytorch(tmp_path, device):
    def model(x):
        y = x * 2
        values, order = torch.sort(y.t(), dim=1, descending=True, stable=True)
        found = torch.searchsorted(values[0].flip(0), y[:, 1].contiguous(), side="right")
        joined = torch.cat([y, x[:, 1:3]], 1).roll((1, 2), (0, 1))
        y[:, 2:].cumsum_(1)
        ones = torch.ones_like(x, dtype=torch.int16, memory_format=torch.contiguous_format, device=x.device)
        return values + 1, order, found, joined, y, y.cumprod(0, dtype=torch.float64), ones

    ops = [aten.sort, aten.searchsorted, aten.cat, aten.roll, aten.cumsum_, aten.cumprod, aten.ones_like]
    loaded = compiled(model, (torch.randn(5, 6, device=device),), tmp_path, device, ({0: dim(low=2)},), host_ops=ops)
    x = torch.randn(9, 6, device=device)
    agree(outputs(tmp_path, device, x), model(x))
    agree(loaded(x), model(x))
    assert command("inspect", tmp_path / "model.ingot").stdout.count("aten::") >= len(ops)


def test_custom_ops_come_from_an_extension(tmp_path, device, extension):
    ops = torch.ops.bridged

    def model(x):
        y = x.sin()
        a, b, (c, d) = ops.mix([x, y], x[:0], [x.shape[0], 2], 3, True, "word", dtype=torch.bfloat16, device=x.device)
        e, _, filled = ops.mix([x, y], None, [], 0.25, False, device=x.device)
        ops.wipe(y[1], 7.5)
        return *a, b, c, d, *e, *filled, y, ops.own_stream(x)

    named = [ops.mix, ops.wipe, ops.own_stream]
    compiled(model, (torch.randn(4, 3, device=device),), tmp_path, device, ({0: dim(low=2)},), host_ops=named)
    x = torch.randn(6, 3, device=device)
    *got, own_stream = outputs(tmp_path, device, x, "--extension", extension)
    agree(got, model(x)[:-1])
    assert own_stream.item() == (device == "cuda")

    done = run(tmp_path, device, x)
    assert done.returncode == 5
    assert "'bridged::mix.default' failed: libtorch has no such op" in done.stderr


def calling(schema, *arguments, name="forward"):
    entry = Entry(name)
    entry.host(f"{name}_op", entry.tensor("x"), *(a(entry) if callable(a) else a for a in arguments))
    entry.variant["steps"][0]["schema"] = schema
    return entry


def number(entry):
    return {"int": entry.expr("int", 0)}


CUMSUM = "aten::cumsum(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor"
CLAMP = "aten::clamp(Tensor self, Scalar? min=None, Scalar? max=None) -> Tensor"
POWER = "aten::pow.Tensor_Scalar(Tensor self, Scalar exponent) -> Tensor"
SUM = "aten::sum(Tensor self, *, ScalarType? dtype=None) -> Tensor"


@pytest.mark.parametrize(
    ("call", "code", "message"),
    [
        ((POWER, number), 3, "forward_op: PyTorch's stable ABI can't pass the argument 'exponent' of type Scalar"),
        ((CLAMP, number, None), 5, "can't pass an int as the argument 'min' of type Scalar"),
        (("aten::mul.Tensor(Tensor self, Tensor other) -> Tensor", number), 5, "an int as the argument 'other'"),
        (("lib::op(Tensor x) -> (Tensor, Tensor?)",), 3, "can't return this mix"),
        (("",), 3, "expected the op's schema"),
        ((CUMSUM, number), 5, "expected 3 arguments, got 2"),
        ((CUMSUM, number, {"string": "float99"}), 5, "no dtype 'float99'"),
        ((CUMSUM, number, {"string": "float64"}), 5, "expected result 0 to be float32 [3], got float64 [3]"),
        ((SUM, None), 5, "expected result 0 to be float32 [3], got float32 []"),
    ],
)
def test_what_cannot_be_served_is_named(tmp_path, call, code, message):
    write(tmp_path / "model.ingot", calling(*call))
    done = run(tmp_path, "cpu", torch.ones(3), libtorch=TORCH / "lib/libtorch_cpu.so")
    assert (done.returncode, message in done.stderr) == (code, True), done.stderr


@pytest.mark.parametrize(
    "schema",
    [
        "bridged::wipe(Tensor(a!) x, int value) -> ()",
        "bridged::wipe(Tensor x, float value) -> ()",
        "bridged::wipe(Tensor(a!) x, float scale) -> ()",
        "bridged::wipe(Tensor(a!) x, float? value) -> ()",
        "bridged::wipe(Tensor(a!) x, float value) -> Tensor",
    ],
)
def test_an_op_that_has_changed_since_export_is_not_called(tmp_path, extension, schema):
    write(tmp_path / "model.ingot", calling(schema, number))
    done = run(tmp_path, "cpu", torch.ones(3), "--extension", extension, libtorch=TORCH / "lib/libtorch_cpu.so")
    assert done.returncode == 5
    assert "it is now bridged::wipe(Tensor(a!) x, float value) -> ()" in done.stderr


@pytest.mark.parametrize("ops", ["aten::cumsum_", "aten::cumsum.out", "aten::cum", "forward_op"])
def test_only_named_ops_are_served(tmp_path, ops):
    write(tmp_path / "model.ingot", calling(CUMSUM, number, None))
    done = run(tmp_path, "cpu", torch.ones(3), ops=ops)
    assert (done.returncode, "options: aten::cumsum.default" in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("library", "message"), [("missing.so", "cannot open libtorch"), (LIBRARY, "2.10 or later")])
def test_a_wrong_libtorch_is_refused(tmp_path, library, message):
    write(tmp_path / "model.ingot", calling(CUMSUM, number, None))
    done = run(tmp_path, "cpu", torch.ones(3), libtorch=tmp_path / library)
    assert (done.returncode, message in done.stderr) == (5, True), done.stderr


def test_a_c_program_gets_every_op_that_can_be_served(tmp_path):
    folder = LIBRARY.parent
    options = f"-I{ROOT}/include", f"-L{folder}", f"-Wl,-rpath,{folder}", "-lingot_torch", "-lingot"
    client = build(CLIENT, "c", tmp_path / "client", *options)
    path = write(tmp_path / "model.ingot", calling(CUMSUM, number, None), calling(POWER, number, name="another"))
    done = subprocess.run([client, path, LIBTORCH], capture_output=True, text=True, check=True)
    refusal, result = done.stdout.splitlines()
    assert refusal.startswith("1 libtorch can't serve another_op: ")
    assert result == "1 3 7"
