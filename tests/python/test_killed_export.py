"""An export that is killed at any moment leaves the old model or the new one."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import packages
import pytest
import torch
from exporting import agree
from packages import command

import ingot


class Affine(torch.nn.Module):
    def __init__(self, weight, shift):
        super().__init__()
        self.weight, self.shift = torch.nn.Parameter(torch.full([4], weight)), shift

    def forward(self, x):
        return x * self.weight + self.shift


def export(folder, weight, shift, *, separate=True):
    weights = folder / "weights.safetensors" if separate else None
    ingot.export(
        Affine(weight, shift), (torch.ones(4),), folder / "model.ingot", None, ["cpu"], tune=False, weights=weights
    )


def result(folder, **options):
    return ingot.load(folder / "model.ingot", "cpu", **options)(torch.ones(4))[0].item()


def moments(folder, monkeypatch, action):
    """Copies of the folder as a kill would leave it, before and after each change to its files."""
    found = []

    def copy():
        found.append(folder.with_name(f"{folder.name}-{len(found)}"))
        shutil.copytree(folder, found[-1])

    def watched(change):
        def call(path, *arguments, **options):
            inside = str(path).startswith(str(folder))
            if inside:
                copy()
            change(path, *arguments, **options)
            if inside:
                copy()

        return call

    with monkeypatch.context() as patch:
        for name in "replace", "rename", "unlink", "remove":
            patch.setattr(os, name, watched(getattr(os, name)))
        action()
    return found


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "models").mkdir()
    return folder


# The package holds the shift and the weights file the weight, so a mixed pair gives a third result.
@pytest.mark.parametrize(("shift", "separate"), [(20.0, True), (10.0, True), (20.0, False)])
def test_every_moment_has_the_old_model_or_the_new(folder, monkeypatch, shift, separate):
    export(folder, 1.0, 10.0, separate=separate)
    files = sorted(folder.iterdir())
    for file in files:
        file.chmod(0o600)
    left = moments(folder, monkeypatch, lambda: export(folder, 2.0, shift, separate=separate))
    results = [result(copy) for copy in left]
    assert results == sorted(results)
    assert set(results) == {11, 2 + shift}
    for copy, expected in zip(left, results, strict=True):
        assert command("verify", copy / "model.ingot").returncode == 0
        assert result(copy, weights=copy / "weights.safetensors" if separate else None) == expected
    assert [(file, file.stat().st_mode & 0o777) for file in sorted(folder.iterdir())] == [(f, 0o600) for f in files]


def test_the_next_export_tidies_waiting_weights_and_may_be_killed_too(folder, monkeypatch):
    export(folder, 1.0, 10.0)
    left = moments(folder, monkeypatch, lambda: export(folder, 2.0, 20.0))
    torn = next(copy for copy in reversed(left) if not (copy / "weights.safetensors").exists())
    assert {result(copy) for copy in moments(torn, monkeypatch, lambda: export(torn, 3.0, 10.0))} == {22, 13}
    assert sorted(file.name for file in torn.iterdir() if file.is_file()) == ["model.ingot", "weights.safetensors"]


def test_a_package_that_cannot_take_its_place_leaves_the_old_pair(folder, monkeypatch):
    def replace(source, destination, original=os.replace):
        if destination == folder / "model.ingot":
            raise PermissionError("the package is another user's")
        original(source, destination)

    export(folder, 1.0, 10.0)
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(PermissionError):
        export(folder, 2.0, 20.0)
    assert (result(folder), len(list(folder.iterdir()))) == (11, 2)


def test_the_weights_cannot_overwrite_the_package(folder):
    with pytest.raises(ingot.ExportError, match="cannot both be written"):
        ingot.export(Affine(1.0, 1.0), (torch.ones(4),), folder / "model.ingot", weights=folder / "." / "model.ingot")


WRITER = """
import itertools, sys, numpy, packages
for value in itertools.count():
    entry = packages.Entry()
    entry.copy(entry.weight(0, 1 << 18))
    packages.write(sys.argv[1], entry, weights={"w": numpy.full(1 << 18, value, numpy.float32)})
    if value == 0:
        print(flush=True)
"""


def test_a_writer_that_is_really_killed_leaves_a_whole_file(folder):
    path = folder / "model.ingot"
    for delay in 0.001, 0.007, 0.02:
        arguments = [sys.executable, "-c", WRITER, path]
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, cwd=packages.ROOT / "tests/python") as writer:
            writer.stdout.readline()
            time.sleep(delay)
            writer.kill()
        assert writer.returncode == -signal.SIGKILL
        assert command("verify", path).returncode == 0
        values = ingot.load(path, "cpu")()
        agree(np.asarray(values), np.full(1 << 18, values[0], np.float32), 0)


def test_a_package_that_the_disk_does_not_take_leaves_the_old_one(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    export(tmp_path, 2.0, 1, separate=False)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(ingot.PackageError, match=r"cannot write .*model\.ingot.*Input/output error"):
        export(tmp_path, 5.0, 1, separate=False)
    assert result(tmp_path) == 3 and os.listdir(tmp_path) == ["model.ingot"]
