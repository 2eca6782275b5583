"""Follows docs/server-guide.md block by block. INGOT_TEST_SIZE=pretrained downloads the real model."""

import contextlib
import os
import shutil
import signal
import socket
from pathlib import Path

import pytest
import torch
import transformers
from packages import ROOT
from server import eventually
from test_guide import PRETRAINED, follow, numbers, wording

NAME = "sentence-transformers/all-MiniLM-L6-v2"
IDS = {"[PAD]": 0, "[UNK]": 100, "[CLS]": 101, "a": 1037, "cat": 4937, "sleeps": 25126, ".": 1012, "[SEP]": 102}


def save_stand_in():
    words = {index: word for word, index in IDS.items()}
    transformers.BertTokenizer(vocab={words.get(i, f"word{i}"): i for i in range(30522)}).save_pretrained(NAME)
    config = transformers.BertConfig(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    transformers.BertModel(config).save_pretrained(NAME)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Leaves no server running, whichever block fails."""
    monkeypatch.chdir(tmp_path)
    yield
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        if "stopping" not in (tmp_path / "server.log").read_text():
            os.kill(int((tmp_path / "server.pid").read_text()), signal.SIGKILL)


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_every_block_runs_and_prints_what_the_guide_shows(folder, capsys):
    if not PRETRAINED:
        save_stand_in()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        page = (ROOT / "docs/server-guide.md").read_text().replace("8000", str(probe.getsockname()[1]))
    shown = list(follow(page, capsys, session := {}))
    for printed, text in shown:
        assert "".join(wording(printed)) == "".join(wording(text)), printed
    eventually(lambda: "stopping" in Path("server.log").read_text())

    with torch.no_grad():
        eager = session["embed"](**{key: torch.tensor(x) for key, x in session["request"].items()})["embedding"]
    torch.testing.assert_close(torch.tensor(session["embeddings"]), eager, atol=1e-4, rtol=0)
    for texts, expected in ((shown[2], eager[0, :3]), (shown[4], eager[1:] @ eager[0])):
        for text in texts[: 1 + PRETRAINED]:
            assert numbers(text)[-len(expected) :] == pytest.approx(expected.tolist(), abs=1e-3)
