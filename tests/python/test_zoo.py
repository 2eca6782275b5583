"""A few models of the zoo, and the sweep that runs them all."""

import argparse
import os
import pathlib
import sys

import pytest
import torch

sys.path.insert(0, str(pathlib.Path(__file__).parent.parent))
from zoo import check, run, table


@pytest.mark.parametrize("name", ["causal/mamba", "transformers/wav2vec2", "diffusers/dit"])
def test_a_model_is_right_at_other_sizes(name):
    assert check.verdict(run.listed([name.partition("/")[0]])[name], "cpu") == ("right", "")


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def case(function):
    return lambda: check.Case(Model(function), lambda n: {"x": torch.ones(n, 2)}, {}, [(2,)])


def test_a_result_that_is_not_eagers_is_wrong():
    status, cause = check.verdict(case(lambda x: x * (1.01 if x.is_cuda else 1)), "cpu")
    assert status == "wrong" and "result 0" in cause


def spins(x):
    while x.is_cuda:
        pass
    return x


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_sweep_outlives_its_models_and_writes_their_causes(tmp_path):
    models = {
        "own/crashes": case(lambda x: os._exit(3) if x.is_cuda else x),
        "own/fails": case(lambda x: x.view(7)),
        "own/spins": case(spins),
    }
    results = list(run.results(models, argparse.Namespace(jobs=1, budget=4, device="cpu")))
    assert [result["status"] for result in results] == ["crash", "skipped", "timeout"]
    (page := tmp_path / "page.md").write_text("before\n<!-- results -->\nold\n<!-- end of results -->\nafter\n")
    table.write(page, results, [*models, "own/untried"])
    text = page.read_text()
    assert "| `own` | 4 | 3 | 0 | 0 | 0 | 1 | 1 | 0 | 1 |" in text and "ended with status 3" in text
    assert "old" not in text and text.startswith("before") and text.endswith("after\n")
