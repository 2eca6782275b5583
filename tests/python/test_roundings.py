"""A tuned kernel rounds to bfloat16 and widens again in one instruction, with the same bits."""

import torch
from exporting import compiled, launch_early

from ingot._compiler.triton import roundings

NARROW, WIDEN = "cvt.rn.bf16.f32 %rs1, %r1;", "cvt.f32.bf16 %r2, %rs1;"


def function(*lines):
    return "\n".join([".reg .b16 %rs<12>;", *lines, ""])


def test_only_a_number_with_no_other_use_is_changed():
    alone = function(NARROW, WIDEN, "mov.b16 %rs10, %rs11;")
    stored = function(NARROW, WIDEN, "st.global.b16 [%rd1], %rs1;")
    assigned = function(NARROW, WIDEN, "@%p1 mov.b16 %rs1, %rs2;")
    changed = roundings.shortened(alone)
    assert "cvt.rn.bf16x2.f32 %wide1, %r1, 0f00000000;\n\tmov.b32 %r2, %wide1;" in changed
    assert roundings.shortened(stored + alone + assigned) == stored + changed + assigned


def test_every_tie_and_special_value_rounds_as_in_eager(tmp_path, gpu, monkeypatch):
    launch_early(monkeypatch, "start")

    def model(x):
        return x.bfloat16().float() * 2

    high = torch.arange(-(1 << 15), 1 << 15, device=gpu, dtype=torch.int32)[:, None] << 16
    x = (high | torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], device=gpu, dtype=torch.int32)).view(torch.float32)
    got, wanted = compiled(model, (x,), tmp_path, gpu)(x), model(x)
    assert torch.equal(got.view(torch.int32).where(got == got, 1), wanted.view(torch.int32).where(wanted == wanted, 1))
