"""Follows docs/guide.md block by block. The model is small and random, unless INGOT_TEST_SIZE is "pretrained"."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from packages import COMMAND, IN_TREE, LIBRARY, ROOT

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PRETRAINED = os.environ.get("INGOT_TEST_SIZE") == "pretrained"
IDS = {"[PAD]": 0, "[UNK]": 100, "[CLS]": 101, "a": 1037, "fine": 2986, "film": 2143, ".": 1012, "[SEP]": 102}
NUMBER = r"-?\d+(?:\.\d+)?(?:e-\d+)?"


def save_stand_in():
    """`from_pretrained` prefers a folder of the model's name to a download."""
    words = {index: word for word, index in IDS.items()}
    vocabulary = {words.get(index, f"word{index}"): index for index in range(3000)}
    transformers.DistilBertTokenizer(vocab=vocabulary).save_pretrained(NAME)
    config = transformers.DistilBertConfig(
        vocab_size=3000, dim=16, hidden_dim=32, n_layers=1, n_heads=2, initializer_range=0.3
    )
    transformers.DistilBertForSequenceClassification(config).save_pretrained(NAME)


def shell(script):
    path = [str(COMMAND.parent), str(Path(sys.executable).parent), os.environ["PATH"]]
    variables = {"PATH": os.pathsep.join(path)}
    if IN_TREE:
        # Only an installed module has the headers and the library in its folder.
        variables |= {"PYTHONPATH": str(ROOT / "python"), "CPATH": str(ROOT / "include")}
        variables |= dict.fromkeys(["LIBRARY_PATH", "LD_LIBRARY_PATH"], str(LIBRARY.parent))
    done = subprocess.run(["bash", "-ec", script], env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def wording(text):
    """The lines without their figures. Which calls export finds too costly to validate depends on the model's size."""
    lines = [line for line in text.splitlines() if "not validated" not in line and line.strip() != "..."]
    return [re.sub(rf"\s|{NUMBER}|[KM]i?B", "", line) for line in lines]


def numbers(text):
    return [float(number) for number in re.findall(NUMBER, text)]


def follow(page, capsys, session):
    """Runs the blocks after the installation. Yields what each printed, and what the page shows for it."""
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert blocks.pop(0)[1].startswith("pip install")
    printed = ""
    for language, text in blocks:
        if language == "python":
            capsys.readouterr()
            exec(text, session)
            printed = capsys.readouterr().out
        elif language == "sh":
            printed = shell(text)
        elif language == "cpp":
            Path("classify.cpp").write_text(text)
        else:
            yield printed, text


def test_every_block_runs_and_prints_what_the_guide_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if not PRETRAINED:
        save_stand_in()
    model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME).eval()
    ids = [IDS[word] for word in ("[CLS]", "a", "fine", "film", ".", "[SEP]")]
    logits = pytest.approx(model(torch.tensor([ids])).logits[0].tolist(), abs=1e-4)

    routes = 0
    for printed, text in follow((ROOT / "docs/guide.md").read_text(), capsys, {}):
        assert wording(printed) == wording(text), printed
        if re.match(r"\[\[-|negative", text):
            assert numbers(printed) == logits
            assert not PRETRAINED or numbers(text) == logits
            routes += 1
    assert routes == 4, "PyTorch, Python, the command and C++"
