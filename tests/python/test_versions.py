"""The range of PyTorch and Triton that Ingot accepts, and what happens outside it."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import triton
from packaging.requirements import Requirement

import ingot
from ingot._torch import versions

ROOT = Path(__file__).parents[2]
VERSIONS = [f"{major}.{minor}.1" for major in range(1, 5) for minor in range(30)]


@pytest.mark.parametrize("library", versions.SUPPORTED)
def test_the_extra_installs_exactly_the_versions_that_are_accepted(library):
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["export"]
    (wanted,) = (requirement.specifier for requirement in map(Requirement, extra) if requirement.name == library)
    assert [v for v in VERSIONS if versions.complaint(library, v) is None] == list(wanted.filter(VERSIONS))


@pytest.mark.parametrize("version", ["2.10.0+cpu", "2.14.0a0+git1234abc", "2.12.0.dev20260301+cu130"])
def test_other_builds_of_a_release_are_accepted(version):
    assert versions.complaint("torch", version) is None


@pytest.mark.parametrize(
    ("library", "version"), [(torch, "2.9.1"), (torch, "2.100.0"), (torch, "3.10.0"), (torch, "?"), (triton, "3.5.1")]
)
def test_export_names_the_range_and_the_version(tmp_path, monkeypatch, library, version):
    export = ingot.export
    monkeypatch.setattr(library, "__version__", version)
    with pytest.raises(ingot.ExportError, match=r"needs (PyTorch 2\.10|Triton 3\.6) to \d\.\d+, but ") as raised:
        export(torch.relu, (torch.zeros(2),), tmp_path / "m.ingot")
    assert f"{version} is installed" in str(raised.value)
    assert not any(tmp_path.iterdir())


# It has every public name and no private one, so the import of a private one ahead of the check would show.
OLD_TORCH = """
__version__ = "2.9.1"

def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return type(name, (), {})
"""
ON_AN_OLD_RELEASE = """
import importlib, pathlib, sys
import numpy, safetensors.numpy
import ingot

package = pathlib.Path(sys.argv[1])
stored = safetensors.numpy.load_file(package.with_suffix(".safetensors"))
result = ingot.load(package, "cpu")(stored["x.0"], stored["count.0"], 0.5)
numpy.testing.assert_allclose(result[0], stored["output0.0"], rtol=1e-4, atol=1e-4)

for name in [*ingot._LAZY, *sys.argv[2:]]:
    try:
        importlib.import_module(name) if "." in name else getattr(ingot, name)
    except ImportError as error:
        assert isinstance(error, ingot.ExportError) and "but 2.9.1 is installed" in str(error), (name, error)
    else:
        sys.exit(f"{name} was not refused")
"""
MODULES = [
    "ingot.aot_tensor.api.lowering",
    "ingot._backend.entry",
    "ingot.dist",
    "ingot.joint",
    "ingot.nn",
    "ingot.ops",
]


def test_an_old_release_loads_packages_and_is_refused_everywhere_else(tmp_path):
    (tmp_path / "torch.py").write_text(OLD_TORCH)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    arguments = [sys.executable, "-c", ON_AN_OLD_RELEASE, ROOT / "tests/packages/version-1.ingot", *MODULES]
    subprocess.run(arguments, env=os.environ | {"PYTHONPATH": path}, check=True)
