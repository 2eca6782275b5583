"""Ingot replaces only its own files, checks what it reads, and needs no file after loading."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import packages
import pytest
import safetensors
import torch
from exporting import agree, target
from packages import command
from safetensors.torch import load_file, save_file
from torch import nn

import ingot
from ingot._compiler.pipeline import places

X = torch.arange(4096.0)


class Affine(nn.Module):
    def __init__(self, scale, shift=1.0, name="scale"):
        super().__init__()
        self.name = name
        self.register_parameter(name, nn.Parameter(X * 0 + scale))
        self.shift, self.head = nn.Parameter(X * 0 + shift), nn.Parameter(X + 0.25)

    def forward(self, x):
        return x * getattr(self, self.name) + self.shift


def export(path, model=None, device="cpu", **options):
    ingot.export(model or Affine(2.0), (X,), path, targets=[target(device)], tune=False, validate=False, **options)
    return path


def runs_as(path, model, **options):
    agree(ingot.load(path, "cpu", **options)(X), model(X), 0)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def spellings(file):
    (symbolic := file.with_name("symbolic")).symlink_to(file)
    (hard := file.with_name("hard")).hardlink_to(file)
    (folder := file.with_name("folder")).symlink_to(file.parent)
    return file, symbolic, hard, folder / file.name, folder / ".." / file.parent.name / file.name


@pytest.mark.parametrize(
    "save",
    [
        lambda state, path: save_file(state, path, {"format": "pt"}),
        lambda state, path: save_file({name: state[name] for name in ("scale", "shift")}, path),
        torch.save,
        lambda state, path: path.write_text("notes"),
    ],
)
def test_export_leaves_a_file_that_it_did_not_write(tmp_path, save):
    save(Affine(3.0).state_dict(), file := tmp_path / "checkpoint")
    names, before = spellings(file), contents(tmp_path)
    for name in names:
        for path, weights in (name, None), (tmp_path / "model.ingot", name):
            with pytest.raises(ingot.ExportError, match="a file that Ingot did not write"):
                export(path, weights=weights)
    assert contents(tmp_path) == before


def test_export_replaces_its_own_files_only_with_their_like(tmp_path):
    package, weights = tmp_path / "model.ingot", tmp_path / "weights"
    package.touch()
    before = contents(export(package, weights=weights).parent)
    for path, other, message in (weights, None, "Ingot's weights file"), (tmp_path / "b", package, "Ingot's package"):
        with pytest.raises(ingot.ExportError, match=message):
            export(path, weights=other)
    with pytest.raises(ingot.ExportError, match="cannot both be written"):
        ingot.export(Affine(2.0), (X,), tmp_path / "b", tuning_file=tmp_path / "b")
    assert contents(tmp_path) == before
    for file in package, weights:
        os.truncate(file, 200)
    runs_as(export(package, model := Affine(5.0), weights=weights), model)


def test_weights_that_another_program_edited_are_its_own(tmp_path):
    package = export(tmp_path / "model.ingot", weights=(weights := tmp_path / "weights"))
    with safetensors.safe_open(weights, "pt") as file:
        metadata = file.metadata()
    save_file((model := Affine(7.0)).state_dict(), weights, metadata)
    runs_as(package, model)
    with pytest.raises(ingot.ExportError, match="did not write"):
        export(package, weights=weights)


def test_a_checkpoint_that_appears_during_an_export_is_left(tmp_path, monkeypatch):
    def locked(*paths, original=places.locked):
        save_file({"trained": X}, weights)
        return original(*paths)

    weights = tmp_path / "weights"
    monkeypatch.setattr(places, "locked", locked)
    with pytest.raises(ingot.ExportError, match="did not write"):
        export(tmp_path / "model.ingot", weights=weights)
    assert (os.listdir(tmp_path), list(load_file(weights))) == (["weights"], ["trained"])


@pytest.mark.parametrize(("verb", "option"), [("run", "--outputs"), ("profile", "--trace")])
@pytest.mark.parametrize("victim", ["model.ingot", "inputs", "x.npy", "weights", "bystander"])
def test_the_command_replaces_only_an_earlier_result(tmp_path, verb, option, victim):
    package = packages.memory(tmp_path / "model.ingot")
    for name, tensors in {"inputs": {"x": X[:3]}, "weights": {"bias": X[:3]}, "bystander": {"w": X}}.items():
        save_file(tensors, tmp_path / name)
    np.save(tmp_path / "x.npy", X[:3].numpy())
    reads = package, "--inputs", tmp_path / "inputs", "--inputs", tmp_path / "x.npy", "--weights", tmp_path / "weights"
    names, before = spellings(tmp_path / victim), contents(tmp_path)
    for name in names:
        done = command(verb, *reads, "--device", "cpu", option, name)
        assert (done.returncode, "will not write over" in done.stderr) == (3, True), done.stderr
    assert contents(tmp_path) == before
    assert [command(verb, *reads, "--device", "cpu", option, tmp_path / "new").returncode for _ in range(2)] == [0, 0]


def test_run_saves_the_inputs_that_the_model_writes(tmp_path):
    ingot.export(lambda x: x.mul_(2).sum(), (X.clone(),), package := tmp_path / "m", targets=["cpu"], tune=False)
    save_file({"x": X}, tmp_path / "in")
    for _ in range(2):
        assert command("run", package, "--inputs", tmp_path / "in", "--outputs", tmp_path / "out").returncode == 0
    agree(load_file(tmp_path / "out"), {"output0": X.sum() * 2, "written.x": X * 2})


def test_packages_that_share_a_file_lose_nothing(tmp_path):
    (tmp_path / "away").mkdir()
    weights, first, second = tmp_path / "weights", Affine(2.0), Affine(3.0, name="gain")
    export(tmp_path / "away/a", first, weights=weights)
    export(tmp_path / "b", second, weights=weights)
    runs_as(tmp_path / "away/a", first, weights=weights)
    runs_as(tmp_path / "b", second)

    export(tmp_path / "c", third := Affine(3.0, 9.0, name="gain"), weights=weights)
    runs_as(tmp_path / "c", third)
    with pytest.raises(ingot.PackageError, match=r"another export has written.*\.waiting for its own") as refusal:
        ingot.load(tmp_path / "b")
    runs_as(tmp_path / "b", second, weights=str(refusal.value).split()[-4])


def test_writers_of_one_file_take_turns(tmp_path):
    path, barrier = tmp_path / "tuning.json", threading.Barrier(4, timeout=60)

    def add(number):
        barrier.wait()
        with places.replacing(path, "tuning file") as new:
            seen = json.loads(path.read_text())["seen"] if path.exists() else []
            new.write_text(json.dumps({"format": "ingot-tuning", "seen": [*seen, number]}))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(40)))
    assert (sorted(json.loads(path.read_text())["seen"]), os.listdir(tmp_path)) == (list(range(40)), [path.name])


def test_an_export_waits_while_another_moves_their_weights(tmp_path, monkeypatch):
    def replace(source, destination, original=os.replace):
        if destination == weights and not other.ident:
            other.start()
            other.join(1)
            assert other.is_alive()
        original(source, destination)

    def second():
        with places.locked(weights):
            found.append(sorted(file.name for file in tmp_path.glob("[!.]*")))

    weights, found, other = tmp_path / "weights", [], threading.Thread(target=second)
    export(tmp_path / "a", weights=weights)
    monkeypatch.setattr(os, "replace", replace)
    runs_as(export(tmp_path / "a", model := Affine(3.0), weights=weights), model)
    other.join()
    assert found == [["a", "weights"]]


def test_separate_weights_are_checked_wherever_they_are_read(tmp_path):
    package = export(tmp_path / "model.ingot", weights=(weights := tmp_path / "weights"))
    loaded = ingot.load(package)
    assert "2 separate weight(s) match" in command("verify", package).stdout
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    renamed = shutil.copy(weights, tmp_path / "renamed")
    for read in lambda: ingot.load(package), lambda: ingot.load(package, weights=renamed):
        with pytest.raises(ingot.PackageError, match="checksum of 'shift'"):
            read()
    with pytest.raises(ingot.PackageError, match="checksum of 'shift'"):
        loaded.update_weights(renamed)
    agree(loaded(X), Affine(2.0)(X), 0)
    assert command("verify", package).returncode == command("verify", package, "--weights", renamed).returncode == 3


@pytest.mark.parametrize("separate", [False, True])
def test_a_file_of_weights_must_be_complete(tmp_path, separate):
    package = export(tmp_path / "model.ingot", weights=tmp_path / "own" if separate else None)
    state = (model := Affine(4.0, 5.0)).state_dict()
    save_file({"shift": state["shift"]}, file := tmp_path / "weights")
    with pytest.raises(ingot.PackageError, match="'scale' is missing"):
        ingot.load(package, weights=file)
    assert command("verify", package, "--weights", file).returncode == 3
    save_file({name: state[name] for name in ("scale", "shift")}, file)
    runs_as(package, model, weights=file)


@pytest.mark.parametrize("separate", [False, True])
def test_a_loaded_model_needs_no_file(tmp_path, device, separate):
    def files(name, scale):
        (folder := tmp_path / name).mkdir()
        export(folder / "model.ingot", Affine(scale), device, weights=folder / "weights" if separate else None)
        return sorted(folder.iterdir())

    own, others, x = files("a", 2.0), files("b", 3.0), X.to(device)
    model = ingot.load(own[0], device)
    for change in shutil.copy, lambda _, file: os.truncate(file, 100), lambda _, file: file.unlink():
        for other, file in zip(others, own, strict=True):
            change(other, file)
        agree(model.new_state()(x), x * 2 + 1, 0)


@pytest.mark.parametrize("separate", [False, True])
def test_files_hold_no_value_that_the_model_does_not_use(tmp_path, separate):
    model, table = Affine(2.0), torch.rand(3, 4096, 2) + 1000
    model.shift.data, column, part = table[0].flatten()[:4096], table[1, :, 0], table[2].flatten()[:4096]
    function = lambda x: model(x) + column * part  # noqa: E731
    runs_as(export(tmp_path / "model.ingot", function, weights=tmp_path / "weights" if separate else None), function)
    stored = b"".join(contents(tmp_path).values())
    assert len(stored) < 4.9 * X.nbytes
    for unused in model.head.detach(), table[0, -8:], table[1, :8], table[2, -8:]:
        assert unused.numpy().tobytes() not in stored


@pytest.mark.parametrize("separate", [False, True])
def test_mapped_weights_are_checked_and_not_copied(tmp_path, separate):
    # The small weights come first by name, and must not leave the large one unaligned.
    model, x = nn.Sequential(nn.Linear(4096, 3), nn.Linear(3, 32768)), torch.rand(2, 4096)
    package, weights = tmp_path / "model.ingot", tmp_path / "weights" if separate else None
    ingot.export(model, (x,), package, targets=["cpu"], tune=False, validate=False, weights=weights)
    file, copied = weights or package, ingot.load(package, "cpu")
    assert str(file) not in Path("/proc/self/maps").read_text()
    mapped = ingot.load(package, "cpu", map_weights=True)
    assert str(file) in Path("/proc/self/maps").read_text()
    damaged = bytearray(file.read_bytes())
    damaged[damaged.index(model[1].weight.detach().numpy().tobytes()) + 100_000] ^= 1
    file.unlink()
    file.write_bytes(damaged)
    agree(mapped(x), model(x), 1e-5)
    agree(mapped(x), copied(x), 0)
    mapped.update_weights({"1.weight": model[1].weight.detach().mul_(2)})
    agree(mapped(x), model(x), 1e-5)
    with pytest.raises(ingot.PackageError, match=r"the checksum of '1\.weight' does not match"):
        ingot.load(package, "cpu", map_weights=True)
