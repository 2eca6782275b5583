"""What an export keeps on disk for the next process, and leaves alone in its own."""

import functools
import gc
import importlib
import re
import sys
import time

import pytest
import torch
import triton

import ingot
from ingot._export import progress
from ingot._torch import fingerprint


def test_tritons_key_comes_from_disk_until_one_of_its_files_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(triton, "__file__", str(tmp_path / "__init__.py"))
    (library := tmp_path / "_C" / "libtriton.so").parent.mkdir()
    hashed = []
    monkeypatch.setattr(fingerprint, "_hash_compiler", lambda: hashed.append(library.read_text()) or hashed[-1])

    def key_in_a_new_process():
        monkeypatch.setattr(fingerprint, "_from_disk", functools.cache(fingerprint._from_disk.__wrapped__))
        with fingerprint.remembered():
            return triton.runtime.cache.triton_key()

    for build in ("first", "second"):
        library.write_text(build)
        assert [key_in_a_new_process(), key_in_a_new_process()] == [build, build]
    assert hashed == ["first", "second"]


def test_export_leaves_the_garbage_collector_as_it_was(tmp_path):
    before = gc.get_threshold()
    with pytest.raises(ingot.ExportError, match="NumPy"):
        ingot.export(lambda x: x.numpy(), (torch.ones(2),), tmp_path / "model.ingot", targets=["cpu"])
    assert gc.get_threshold() == before


def test_a_slow_export_writes_its_stage_to_a_log(tmp_path, monkeypatch, capsys):
    def model(x):
        time.sleep(0.2)
        return x + 1

    ingot.export(model, (torch.ones(2),), tmp_path / "quick", targets=["cpu"], validate=False, tune=False)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "PERIOD", 0.05)
    ingot.export(model, (torch.ones(2),), tmp_path / "slow", targets=["cpu"], validate=False, tune=False)
    assert re.search(r"^ingot: \d+ s: cpu: tracing", capsys.readouterr().err, re.MULTILINE)


def test_what_a_librarys_late_import_runs_is_not_the_model(tmp_path, monkeypatch):
    """PyTorch imports some of its modules while it traces, and they call other packages."""
    (tmp_path / "tickets.py").write_text("import itertools\nCOUNT = itertools.count()\ndef take(): next(COUNT)\n")
    (tmp_path / "late.py").write_text("import tickets\ntickets.take()\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch, "__path__", [*torch.__path__, str(tmp_path)])
    importlib.import_module("tickets")

    def model(x):
        importlib.import_module("torch.late")
        return x + 1

    ingot.export(model, (torch.ones(2),), tmp_path / "m", targets=["cpu"], validate=False, tune=False)
    assert sys.modules.pop("torch.late") and next(sys.modules.pop("tickets").COUNT) == 1
    del torch.late
