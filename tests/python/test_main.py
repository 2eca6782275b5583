"""`python -m ingot export`. test_install.py runs it in a process of its own."""

import sys

import pytest
import torch
from exporting import agree

import ingot
from ingot.__main__ import main

SOURCE = """
import torch

layer = torch.nn.Linear(3, 2)
number = 3

def triple():
    return layer, (torch.ones(2, 3),), ({0: torch.export.Dim("batch", min=1, max=8)},)

class Recipes:
    @staticmethod
    def keywords():
        return {"model": layer, "examples": (torch.ones(2, 3),), "path": "named.ingot", "targets": ["sm_1"]}

def bare():
    return layer

def misspelt():
    return {"model": layer, "examples": (), "target": "cpu"}

def needy(size):
    pass

def broken():
    import absent_dependency
"""


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/shell_recipes.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in "models", "models.shell_recipes", "shell_recipes":
        sys.modules.pop(name, None)


def test_a_factory_gives_the_model_and_options_override_it(tmp_path, capsys):
    x = torch.randn(5, 3)
    assert main(["export", "models.shell_recipes:triple", "--targets", "cpu", "--no-tune"]) == 0
    assert "batch: 1 to 8" in capsys.readouterr().out
    agree(ingot.load("model.ingot", "cpu")(x), sys.modules["models.shell_recipes"].layer(x))

    options = ["--targets=cpu", "--weights", "w.safetensors", "--no-validate", "--libraries", "", "--no-optimize"]
    assert main(["export", "models/shell_recipes.py:Recipes.keywords", *options]) == 0
    assert "not executed" in capsys.readouterr().out
    assert (tmp_path / "w.safetensors").exists()
    agree(ingot.load("named.ingot", "cpu")(x[:2]), sys.modules["shell_recipes"].layer(x[:2]))


@pytest.mark.parametrize(
    ("factory", "code", "message"),
    [
        ("models.shell_recipes", 2, "expected MODULE:FACTORY"),
        ("models.absent:triple", 2, "there is no module 'models.absent'"),
        ("absent.py:triple", 2, "there is no file absent.py"),
        ("models.shell_recipes:absent", 2, "shell_recipes.py has no 'absent'"),
        ("models.shell_recipes:layer", 2, "expected a function with no arguments"),
        ("models.shell_recipes:number", 2, "expected a function with no arguments"),
        ("models.shell_recipes:needy", 2, "expected a function with no arguments"),
        ("models.shell_recipes:bare", 2, "it returned a Linear"),
        ("models.shell_recipes:misspelt", 2, "'target', which is not an argument"),
        ("models.shell_recipes:Recipes.keywords", 1, "sm_1"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(tmp_path, capsys, factory, code, message):
    assert main(["export", factory]) == code
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("*.ingot"))


def test_a_fault_in_the_factory_keeps_its_traceback():
    with pytest.raises(ModuleNotFoundError, match="absent_dependency"):
        main(["export", "models.shell_recipes:broken"])
