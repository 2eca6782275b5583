"""Packages written by released versions must open, and give their results, for ever.

Each has a file beside it with its inputs and with PyTorch's results. Never rewrite them: add a pair for a new version.
"""

from pathlib import Path

import pytest
from exporting import agree, target
from packages import command
from safetensors.torch import load_file

import ingot

PACKAGES = sorted((Path(__file__).parents[1] / "packages").glob("*.ingot"))


def test_every_format_version_is_kept():
    assert [path.stem for path in PACKAGES] == ["version-1"]


@pytest.mark.parametrize("path", PACKAGES, ids=lambda path: path.stem)
def test_a_released_package_still_runs(path, device):
    if target(device) not in ("cpu", "sm_90"):
        pytest.skip("the package holds plans for sm_90 and the CPU")
    assert command("verify", path).returncode == 0
    stored = load_file(path.with_suffix(".safetensors"), device)
    model = ingot.load(path, device)
    for call in range(3):
        results = model(stored[f"x.{call}"], stored[f"count.{call}"], 0.5 + call)
        agree(list(results), [stored[f"output{index}.{call}"] for index in range(len(results))])
