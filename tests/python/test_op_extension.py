"""`ingot.op` around a real pybind11 extension, whose code no tracer can see into."""

import importlib.util
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
from exporting import agree
from torch import Tensor

import ingot

SOURCE = """
#include <pybind11/pybind11.h>
#include <cmath>
#include <cstdint>
namespace py = pybind11;

enum class Rounding { down, up };
struct Counter { int calls = 0; };

float* data(const py::object& tensor) { return reinterpret_cast<float*>(tensor.attr("data_ptr")().cast<uintptr_t>()); }

PYBIND11_MODULE(rounding_extension, module) {
  py::enum_<Rounding>(module, "Rounding").value("down", Rounding::down).value("up", Rounding::up);
  py::class_<Counter>(module, "Counter").def(py::init<>()).def_readwrite("calls", &Counter::calls);
  module.def("round", [](const py::object& x, const py::object& out, Rounding how) {
    const float* from = data(x);
    float* to = data(out);
    for (int i = 0, n = x.attr("numel")().cast<int>(); i < n; ++i) {
      to[i] = how == Rounding::up ? std::ceil(from[i]) : std::floor(from[i]);
    }
  });
}
"""


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    includes = [Path(sysconfig.get_paths()["include"]), Path(torch.__file__).parent / "include"]
    if not (shutil.which("c++") and (includes[0] / "Python.h").exists() and (includes[1] / "pybind11").exists()):
        pytest.skip("building an extension needs a C++ compiler and the headers of Python and pybind11")
    library = tmp_path_factory.mktemp("extension") / "rounding_extension.so"
    command = ["c++", "-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-xc++", "-", "-o", library]
    subprocess.run([*command, *(f"-I{folder}" for folder in includes)], input=SOURCE, text=True, check=True)
    spec = importlib.util.spec_from_file_location("rounding_extension", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_an_extension_compiles_and_exports(extension, tmp_path):
    @ingot.op("test_extension::round")
    def rounded(x: Tensor, how: extension.Rounding, counter: extension.Counter | None = None) -> Tensor:
        out = torch.empty_like(x)
        extension.round(x, out, how)
        if counter is not None:
            counter.calls += 1
        return out

    def model(x, how=extension.Rounding.up, counter=None):
        return rounded(x * 3, how, counter) + x

    torch.compiler.reset()
    x = torch.randn(12, requires_grad=True)
    with pytest.raises(Exception, match=r"(?s)calls the compiled function rounding_extension\.round.*register_fake"):
        torch.compile(model, backend="eager", fullgraph=True)(x)
    rounded.register_fake(lambda x, how, counter: torch.empty_like(x))
    rounded.register_autograd(lambda ctx, grad: (grad, None, None))

    for backend in ("aot_eager", "ingot"):
        torch.compiler.reset()
        compiled, counter = torch.compile(model, backend=backend, fullgraph=True), extension.Counter()
        y = compiled(x, extension.Rounding.up, counter)
        agree((y, torch.autograd.grad(y.sum(), x)[0]), ((x * 3).ceil() + x, torch.full_like(x, 4)))
        agree(compiled(x, extension.Rounding.down, counter), (x * 3).floor() + x)
        assert counter.calls == 2

    x, path = x.detach(), tmp_path / "model.ingot"
    with pytest.raises(ingot.ExportError, match=r"test_extension::round cannot be traced.*host_ops"):
        ingot.export(lambda x: model(x), (x,), path, targets=["cpu"])
    with pytest.raises(ingot.ExportError, match="is given an object"):
        ingot.export(lambda x: model(x, counter=counter), (x,), path, targets=["cpu"], host_ops=[rounded])
    ingot.export(lambda x: model(x), (x,), path, targets=["cpu"], host_ops=[rounded])
    agree(ingot.load(path, host_ops=[rounded])(x := torch.randn(12)), (x * 3).ceil() + x)
