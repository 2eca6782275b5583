"""How the matmul template loads its operands: through descriptors, or in pieces as wide as their alignment allows."""

import pytest
import safetensors
import torch
from exporting import agree, compiled, dim, plan_of
from test_compiler_matmul import TILINGS, Block

import ingot
from ingot._compiler.generate.matmul import Matmul
from ingot._compiler.plan import tilings


def test_siblings_with_descriptors_merge_for_hopper(tmp_path, monkeypatch):
    monkeypatch.setattr(tilings, "default_tiling", lambda *args: TILINGS["descriptors"])
    example = (torch.randn(40, 264).half(),)
    ingot.export(Block().half(), example, path := tmp_path / "m.ingot", targets=["sm_90"], tune=False, validate=False)
    (merged,) = (kernel for kernel in plan_of(path, "sm_90")["kernels"] if kernel["name"].endswith("_x3"))
    assert merged["params"].count("tensormap") == 7


@pytest.mark.parametrize(
    ("layout", "target", "suits"),
    [
        (lambda x: x, "sm_90", True),
        (lambda x: x.T, "sm_90", True),
        (lambda x: x[8:40, 8:40], "sm_90", True),
        (lambda x: x, "sm_80", False),
        (lambda x: x.float(), "sm_90", False),
        (lambda x: x[:, 4:36], "sm_90", False),
        (lambda x: x[:, :36], "sm_90", False),
        (lambda x: x[:, ::2], "sm_90", False),
        (lambda x: x[:1].expand(64, 64), "sm_90", False),
        (lambda x: x.view(2, 32, 64), "sm_90", False),
    ],
)
def test_only_whole_aligned_lines_get_descriptors(tmp_path, monkeypatch, layout, target, suits):
    class Seen(BaseException):
        pass

    def launches(step, env, target, *others):
        raise Seen(step.suits_tma(target))

    monkeypatch.setattr(Matmul, "launches", launches)
    example = (torch.randn(64, 64).half(),)
    with pytest.raises(Seen, match=str(suits)):
        ingot.export(lambda x: layout(x) @ layout(x).mT, example, tmp_path / "m.ingot", targets=[target], tune=False)


@pytest.mark.parametrize(("k", "n"), [(516, 18), (34, 40), (35, 19)])
def test_lines_that_are_partly_aligned_give_pytorchs_result(tmp_path, device, k, n):
    model = torch.nn.Linear(k, n).to(device, torch.bfloat16).requires_grad_(False)
    x = torch.randn(70, k, device=device).bfloat16()
    package = compiled(model, (x,), tmp_path, device, ({0: dim(high=70)},), libraries=[])
    for rows in (70, 1, 33):
        agree(package(x[:rows]).float(), model.float()(x[:rows].float()), 0.02)


def test_lines_that_are_partly_aligned_are_loaded_in_wide_pieces(tmp_path):
    example = (torch.randn(70, 516).half(),)
    options = {"targets": ["sm_80"], "tune": False, "validate": False}
    ingot.export(torch.nn.Linear(516, 64).half(), example, path := tmp_path / "m.ingot", **options)
    (kernel,) = plan_of(path, "sm_80")["kernels"]
    with safetensors.safe_open(path, "np") as package:
        ptx = package.get_tensor(f"__ingot__/kernel/{kernel['ptx']}").tobytes()
    assert b"cp.async" in ptx and b"ld.global.b16" not in ptx
