"""Packages written by released versions must open, and give their results, for ever.

Each has a file beside it with its inputs and with PyTorch's results.
Never rewrite them: tests/packages/make.py adds more.
"""

import json
import re
from pathlib import Path

import pytest
import safetensors
from exporting import agree, target
from packages import command
from safetensors.torch import load_file

import ingot

FOLDER = Path(__file__).parents[1] / "packages"
NAMES = ("batching", "entries", "scalars", "steps", "targets", "tiles")
RECORDED = [FOLDER / f"version-1-{name}.ingot" for name in NAMES]


def test_the_kept_packages_have_every_kind_of_step():
    assert set(FOLDER.glob("version-*.ingot")) == {FOLDER / "version-1.ingot", *RECORDED}
    kinds = {kind for path in RECORDED for kind in re.findall(rb'"op":"(\w+)"', path.read_bytes())}
    assert kinds >= {b"launch", b"fill", b"copy", b"read", b"assert", b"branch", b"loop", b"host"}


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.stem)
def test_recorded_calls_give_their_results(path, device):
    # Later cards run sm_80's PTX.
    usable = {target(device)} | ({"sm_80"} if device == "cuda" else set())
    if not usable & set(json.loads(command("inspect", path, "--json").stdout)["targets"]):
        pytest.skip(f"the package has no plan for {target(device)}")
    assert command("verify", path).returncode == 0
    with safetensors.safe_open(path.with_suffix(".safetensors"), "pt", device) as record:

        def values(items):
            return [record.get_tensor(item["tensor"]).clone() if isinstance(item, dict) else item for item in items]

        model = ingot.load(path, device, host_ops=["aten::_linalg_eigh"])
        states = [model, model.new_state()]
        for call in json.loads(record.metadata()["calls"]):
            arguments = values(call["arguments"])
            agree(list(states[call["state"]].entry(call["entry"])(*arguments)), values(call["results"]))
            agree(arguments, values(call["after"]), 0)


def test_a_released_package_still_runs(device):
    path = FOLDER / "version-1.ingot"
    if target(device) not in ("cpu", "sm_90"):
        pytest.skip("the package holds plans for sm_90 and the CPU")
    assert command("verify", path).returncode == 0
    stored = load_file(path.with_suffix(".safetensors"), device)
    model = ingot.load(path, device)
    for call in range(3):
        results = model(stored[f"x.{call}"], stored[f"count.{call}"], 0.5 + call)
        agree(list(results), [stored[f"output{index}.{call}"] for index in range(len(results))])
