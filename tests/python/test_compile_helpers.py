"""Generated kernels that are compiled in other processes."""

import os
import pathlib
import sys

import pytest
import safetensors
import torch
from triton.compiler.compiler import ASTSource
from user_kernels import scale

import ingot
from ingot._compiler.generate import calls, choices
from ingot._compiler.plan.tilings import Tiling
from ingot._compiler.triton import helpers, targets

pytestmark = pytest.mark.usefixtures("opaque_kernels")


def model(x, a, b, ids):
    return x @ a, x @ b, scale(x, 3.0)[ids].softmax(-1)


def kernels_of(folder, monkeypatch):
    """Each kernel's code from an empty cache, and the names of those that this process compiled."""
    here, make_ir = set(), ASTSource.make_ir

    def counted(source, target, options, functions, *others):
        here.update([source.name] * ("ingot_report" in functions))
        return make_ir(source, target, options, functions, *others)

    folder.mkdir()
    with monkeypatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(folder))
        patch.setattr(ASTSource, "make_ir", counted)
        example = torch.ones(9, 32), torch.ones(32, 16), torch.ones(32, 16), torch.tensor([1, 2])
        ingot.export(model, example, folder / "m.ingot", targets=["sm_90"], tune=False, validate=False)
    with safetensors.safe_open(folder / "m.ingot", "np") as package:
        return {name: package.get_tensor(name).tobytes() for name in package.offset_keys() if "/kernel/" in name}, here


@pytest.mark.parametrize("broken", [False, True])
def test_helpers_give_the_same_code_and_end_with_the_export(tmp_path, monkeypatch, broken):
    expected, every = kernels_of(tmp_path / "alone", monkeypatch)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    monkeypatch.setattr(helpers, "_WITHOUT_HELP", 0)
    monkeypatch.setattr(sys, "executable", "/bin/false" if broken else sys.executable)
    found, here = kernels_of(tmp_path / "helped", monkeypatch)
    assert found == expected and len(every) == 3
    assert here == (every if broken else {"scale_kernel"})
    children = (path.read_text().split() for path in pathlib.Path("/proc/self/task").glob("*/children"))
    assert not any(
        b"helper.py" in pathlib.Path(f"/proc/{pid}/cmdline").read_bytes() for some in children for pid in some
    )


@pytest.mark.skipif(not calls.has_specialised_templates(targets.find("sm_90")), reason="this Triton has another Gluon")
def test_helpers_compile_gluon_in_silence(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    monkeypatch.setattr(helpers, "_WITHOUT_HELP", 0)
    monkeypatch.setattr(choices, "default_tiling", lambda *args: Tiling(16, 16, 128, 4, unrolled=True))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("triton.compiler.code_generator.ast_to_ttir", lambda *args, **options: pytest.fail("alone"))
    example = torch.ones(9, 128).half(), torch.ones(16, 128).half()
    ingot.export(lambda x, w: x @ w.T, example, tmp_path / "m.ingot", targets=["sm_90"], tune=False, validate=False)
    assert not capfd.readouterr().err
