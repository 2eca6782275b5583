"""`ingot doctor`, on libraries that only know their versions and on the tests' fake drivers."""

import json
import shutil
import subprocess

import packages
import pytest
import torch
from packages import command

import ingot

VERSIONS = """
int cuDriverGetVersion(int* version) { *version = 12020; return 0; }
int hipRuntimeGetVersion(int* version) { *version = 60443482; return 0; }
int cublasLtGetProperty(int part, int* value) { *value = 13 + part; return 0; }
int cudnnGetProperty(int part, int* value) { *value = 9 * (part + 1); return 0; }
int ncclGetVersion(int* version) { *version = 22809; return 0; }
int nvrtcVersion(int* major, int* minor) { *major = 13; *minor = 1; return 0; }
"""
FILES = {
    "CUDA driver": ("libcuda.so.1", "12.2"),
    "HIP": ("libamdhip64.so.7", "6.4.43482"),
    "cuBLASLt": ("libcublasLt.so.13", "13.14.15"),
    "cuDNN": ("libcudnn.so.9", "9.18.27"),
    "NCCL": ("libnccl.so.2", "2.28.9"),
    "NVRTC": ("libnvrtc.so.13", "13.1"),
}


def report():
    done = command("doctor", "--json")
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def test_it_lists_this_machines_devices():
    found = report()
    assert (found["version"], list(found["libraries"])) == (ingot.__version__, list(FILES))
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    assert [device["name"] for device in found["devices"]] == [*gpus, "cpu"]
    text = command("doctor").stdout
    assert text.count("not found") == sum(library["path"] is None for library in found["libraries"].values())


def test_it_gives_each_librarys_path_and_version_and_why_a_driver_will_not_do(tmp_path, monkeypatch):
    code = packages.build(VERSIONS, "c", tmp_path / "versions.so", "-shared", "-fPIC").read_bytes()
    for file, _ in FILES.values():
        (tmp_path / file).write_bytes(code)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    found, text = report(), command("doctor").stdout
    for name, (file, version) in FILES.items():
        library = found["libraries"][name]
        assert (library["path"], library["version"]) == (str(tmp_path / file), version)
        assert ("is too old" in (library["problem"] or "")) == (name in ("CUDA driver", "HIP"))
        assert f"{name:13}{version}, {tmp_path / file}\n" in text
    assert "cannot be used: the NVIDIA driver is too old" in text
    assert [device["name"] for device in found["devices"]] == ["cpu"]


def test_the_command_finds_the_wheels_of_its_environment(tmp_path, monkeypatch):
    # An empty file on the loader's path hides the system's own NCCL.
    (tmp_path / "libnccl.so.2").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    for folder in "bin", (wheel := "lib/python3.11/site-packages/nvidia/nccl/lib"):
        (tmp_path / folder).mkdir(parents=True)
    library = packages.build(VERSIONS, "c", tmp_path / wheel / "libnccl.so.2", "-shared", "-fPIC")
    printed = subprocess.check_output([shutil.copy(packages.COMMAND, tmp_path / "bin"), "doctor", "--json"])
    assert json.loads(printed)["libraries"]["NCCL"]["path"] == str(library)


def test_it_lists_a_drivers_gpus(monkeypatch):
    folder = packages.ROOT / "build/fake_cuda"
    if not (folder / "libcuda.so.1").exists():
        pytest.skip("the fake driver is built with the C++ tests")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
    found = report()
    assert found["libraries"]["CUDA driver"]["problem"] is None
    assert (found["devices"][0]["name"], found["devices"][0]["target"]) == ("cuda:0", "sm_90")
    assert "target sm_90" in command("doctor").stdout
