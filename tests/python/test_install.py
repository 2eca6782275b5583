"""Each way to install, used from outside the checkout."""

import ast
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest
from packages import ROOT
from safetensors.numpy import load_file

import ingot
from ingot import _core

PACKAGE = ROOT / "tests/packages/version-1-scalars.ingot"
CONSUMED = f"{ingot.__version__}: 10.5 11 11.5\n"

MODEL = """
import numpy, torch, triton, triton.language as tl

@triton.jit
def square(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, mask=at < n)
    tl.store(y + at, value * value, mask=at < n)

def model(x):
    y = torch.empty_like(x)
    square[(triton.cdiv(len(x), 16),)](x, y, len(x), BLOCK=16)
    return y + 1

def build():
    return model, (torch.ones(4),), ({0: torch.export.Dim("n", min=1, max=99)},)
"""

WITH_NUMPY_ALONE = """
import importlib.util, sys, numpy, ingot
assert ingot.__file__.startswith(sys.prefix) and importlib.util.find_spec("torch") is None
print(ingot.load(sys.argv[1])(numpy.float32([1, 2, 3]), 10, 0.5, True, None)[0].tolist())
"""


def shell(folder, *arguments, code=0, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(list(map(str, arguments)), cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout if code == 0 else done.stderr


class Environment:
    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "venv/bin"
        venv.create(folder / "venv", symlinks=True)
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"}))

    def install(self, *arguments):
        shell(self.folder, sys.executable, "-m", "pip", "--python", self.bin / "python", "install", *arguments)

    def python(self, *arguments, **options):
        return shell(self.folder, self.bin / "python", *arguments, **options)

    def runs_with_numpy_alone(self):
        assert self.python("-c", WITH_NUMPY_ALONE, PACKAGE) == "[10.5, 11.0, 11.5]\n"
        assert "pip install 'torch-ingot[export]'" in self.python("-m", "ingot", "export", "a:b", code=1)

    def exports_and_runs(self):
        (self.folder / "squares.py").write_text(MODEL)
        assert "n: 1 to 99" in self.python("-m", "ingot", "export", "squares:build", "--targets", "cpu", "--no-tune")
        np.save(self.folder / "x.npy", x := np.arange(37, dtype=np.float32))
        shell(self.folder, self.bin / "ingot", "run", "model.ingot", "--inputs", "x.npy", "--outputs", "y.safetensors")
        np.testing.assert_array_equal(load_file(self.folder / "y.safetensors")["output0"], x * x + 1)


def consume(prefix, folder):
    """Builds a C program against the prefix, once through CMake and once through pkg-config."""
    source = shutil.copytree(ROOT / "tests/consumer", folder / "consumer")
    shell(folder, "cmake", "-S", source, "-B", "built", f"-DCMAKE_PREFIX_PATH={prefix}")
    shell(folder, "cmake", "--build", "built")
    assert shell(folder, "built/consumer", PACKAGE) == CONSUMED
    assert "No such file" in shell(folder, "built/consumer", "absent.ingot", code=1)

    if shutil.which("pkg-config") is None:
        pytest.skip("pkg-config is not installed")
    (description,) = prefix.rglob("ingot.pc")
    found = {"PKG_CONFIG_PATH": str(description.parent)}
    assert shell(folder, "pkg-config", "--modversion", "ingot", **found).strip() == ingot.__version__
    flags = shlex.split(shell(folder, "pkg-config", "--cflags", "--libs", "ingot", **found))
    shell(folder, os.environ.get("CC", "cc"), "-std=c99", source / "main.c", *flags, "-o", "direct")
    assert shell(folder, "./direct", PACKAGE, LD_LIBRARY_PATH=str(description.parents[1])) == CONSUMED


@pytest.fixture
def wheel():
    found = list((ROOT / "build/wheel").glob("*.whl"))
    if not found:
        pytest.skip("there is no wheel in build/wheel: `make install` builds one")
    return found[0]


def test_cmake_installs_a_tree_that_can_be_moved(tmp_path):
    shell(tmp_path, "cmake", "--install", ROOT / "build", "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "second place")
    assert {folder.name.removesuffix("64") for folder in prefix.iterdir()} == {"bin", "include", "lib"}
    assert ": OK" in shell(tmp_path, prefix / "bin/ingot", "verify", PACKAGE)
    consume(prefix, tmp_path)


def test_the_wheel_runs_with_numpy_alone_then_exports_and_serves_c(tmp_path, wheel):
    new = Environment(tmp_path)
    new.install("--no-index", "--no-deps", "--no-compile", wheel)
    # The dependencies are borrowed from this environment, since downloading them would take minutes.
    ours = Path(np.__file__).parents[1]
    for name in "numpy", "numpy.libs":
        (new.packages / name).symlink_to(ours / name)
    new.runs_with_numpy_alone()
    (new.packages / "borrowed.pth").write_text(str(ours))
    new.exports_and_runs()
    consume(new.packages / "ingot", tmp_path)


def test_the_wheel_has_every_source_and_the_stubs(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    sources = ROOT / "python"
    assert {str(file.relative_to(sources)) for file in sources.rglob("*.py")} <= names
    assert {"ingot/py.typed", "ingot/_core.pyi"} <= names
    assert all(name.startswith(("ingot/", "torch_ingot-")) for name in names)


def test_the_stub_declares_what_the_module_has():
    def declared(node):
        return {item.name: item for item in node.body if isinstance(item, ast.ClassDef | ast.FunctionDef)}

    def public(names):
        return {name for name in names if not name.startswith("_")}

    stub = declared(ast.parse(Path(ingot.__file__).with_name("_core.pyi").read_text()))
    assert public(stub) == public(vars(_core))
    for name in public(stub):
        if isinstance(stub[name], ast.ClassDef):
            assert public(declared(stub[name])) == public(vars(getattr(_core, name))), name


@pytest.mark.skipif(os.environ.get("INGOT_TEST_SIZE") != "full", reason="builds anew and downloads PyTorch")
def test_pip_installs_from_a_git_url(tmp_path):
    new = Environment(tmp_path)
    new.install(f"git+{ROOT.as_uri()}")
    new.runs_with_numpy_alone()
    new.install("torch-ingot[export]")
    new.exports_and_runs()
