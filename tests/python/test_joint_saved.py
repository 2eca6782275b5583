"""A saved step refuses any model whose Python would compute something else, and released files still train."""

import copy
import pathlib
import runpy
import sys
import types

import pytest
import stored_steps
import torch
import triton.language as tl
from torch import nn
from training import outcome

import ingot
import ingot.joint
from ingot._guards import guard

PACKAGES = pathlib.Path(__file__).parents[1] / "packages"
SOURCE = """
import torch, triton, triton.language as tl, ingot, saved_settings

shift, TABLE, MASK, epoch = 1.5, {"finish": lambda x: x + 2.5, "unread": 10}, torch.ones(4), 20

@triton.jit
def inner(x):
    return x * 3.5 * saved_settings.GAIN

@triton.jit
def kernel(x, out):
    tl.store(out + tl.arange(0, 4), inner(tl.load(x + tl.arange(0, 4))))

class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        kernel[(1,)](x, out := torch.empty_like(x))
        return out

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 4.5

half = 5.5

@ingot.op("edited::halve")
def halve(x: torch.Tensor) -> torch.Tensor:
    return x * half

halve.register_autograd(lambda ctx, gradient: gradient * 6.5)

@torch.enable_grad()
def helper(x):
    from saved_settings import imported
    return torch.ops.edited.halve(Scaled.apply(x)) + shift + 7.5 + imported

class Model(torch.nn.Linear):
    calls, last = 0, None

    def __init__(self):
        super().__init__(4, 4)
        self.calls, self.powers = 30, [8.5]

    def forward(self, x):
        self.calls += 1
        self.last = y = helper(super().forward(x) * MASK)
        return TABLE["finish"](y) * self.powers[0]  # 40

    def report(self):
        return 50
"""
EDITS = ("shift", r"TABLE\['finish'\]", "inner", "Scaled.backward", "half", "op edited::halve", "helper", "powers")


def test_an_edit_to_whatever_the_step_ran_or_read_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "saved_settings", settings := types.ModuleType("saved_settings"))
    settings.GAIN, settings.imported = tl.constexpr(1.0), 1.0

    def model(old="", new=""):
        (file := tmp_path / f"model{old}.py").write_text(SOURCE.replace(old, new))
        return runpy.run_path(str(file), run_name=file.stem)["Model"]()

    path, x = tmp_path / "step.ingot", torch.randn(4)
    ingot.joint.save(ingot.joint.compile(model(), (x,), passes=["ingot"]), path)
    for harmless in ("10", "20", "30", "40", "50"):
        ingot.joint.load(path, model(harmless, "60"))
    for number, name in enumerate(EDITS, 1):
        with pytest.raises(ingot.InputError, match=f"saved for another {name}"):
            ingot.joint.load(path, model(f"{number}.5", "9.0"))

    loaded = ingot.joint.load(path, trained := model())
    type(trained).forward.__globals__["MASK"].mul_(3)
    with ingot.on_cpu():
        expected = outcome(eager := copy.deepcopy(trained), x)
    # The loss magnifies the last bit of a result of some hundreds.
    torch.testing.assert_close(outcome(loaded, x), expected, rtol=1e-3, atol=1e-5)
    torch.testing.assert_close((trained.calls, trained.last), (31, eager.last))
    for name, value in (("GAIN", tl.constexpr(2.0)), ("imported", 2.0)):
        with monkeypatch.context() as patch, pytest.raises(ingot.InputError, match=name):
            patch.setattr(settings, name, value)
            loaded(x)

    # Another version of Python has other bytecode, and goes by the source.
    monkeypatch.setattr(guard, "PYTHON", "3.0")
    ingot.joint.load(path, model())
    with pytest.raises(ingot.InputError, match="helper"):
        ingot.joint.load(path, model("7.5", "9.0"))


class Lazy(nn.Linear):
    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(4.0)
        return super().forward(x) * self.table


def test_a_first_call_that_differs_is_saved_with_the_later_ones(tmp_path):
    path, x = tmp_path / "step.ingot", torch.randn(4)
    compiled = ingot.joint.compile(Lazy(4, 4), (x,), passes=["ingot"])
    with pytest.raises(ingot.ExportError, match="reads and changes 'table'"):
        ingot.joint.save(compiled, path)
    compiled(x), compiled(x)
    ingot.joint.save(compiled, path)
    loaded = ingot.joint.load(path, copy.deepcopy(model := Lazy(4, 4)))
    for _ in range(3):
        torch.testing.assert_close(outcome(loaded, x), outcome(model, x))


def test_a_hugging_face_model_is_saved_and_loaded(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 0, "num_attention_heads": 2}

    class Loss(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.LlamaForCausalLM(
                transformers.LlamaConfig(vocab_size=32, use_cache=False, **sizes)
            )

        def forward(self, tokens):
            return self.model(tokens, labels=tokens).loss

    path, tokens = tmp_path / "step.ingot", torch.randint(32, (2, 5))
    ingot.joint.save(ingot.joint.compile(Loss(), (tokens,), passes=["ingot"]), path)
    loaded = ingot.joint.load(path, copy.deepcopy(model := Loss()))
    torch.testing.assert_close(outcome(loaded, tokens), outcome(model, tokens), rtol=1e-4, atol=1e-4)


def test_a_checkpoint_is_not_overwritten_and_atens_host_steps_need_no_naming(tmp_path):
    model, x, path = nn.Conv1d(2, 3, 3), torch.randn(2, 2, 9), tmp_path / "step.ingot"
    compiled = ingot.joint.compile(model, (x,), passes=["ingot"])
    torch.save(model.state_dict(), path)
    with pytest.raises(ingot.ExportError, match="will not write"):
        ingot.joint.save(compiled, path)
    with pytest.raises(ingot.ExportError, match="is not a repro script"):
        ingot.joint.compile(model, (x,), [lambda graph: 1 / 0], repro=path)
    assert torch.load(path).keys() == {"weight", "bias"}
    path.unlink()
    ingot.joint.save(compiled, path)
    torch.testing.assert_close(outcome(ingot.joint.load(path, copy.deepcopy(model)), x), outcome(model, x))


def test_steps_of_version_1_train_and_check_their_model(monkeypatch):
    path, model = PACKAGES / "steps-1.ingot", stored_steps.Heads()
    loaded = ingot.joint.load(path, copy.deepcopy(model))
    for x in torch.randn(2, 3, 4):
        torch.testing.assert_close(outcome(loaded, x), outcome(model, x))
    loaded.gains[0] = 3.0
    with pytest.raises(ingot.InputError, match=r"gains\[0\]: expected 2.0, got 3.0"):
        loaded(x)
    monkeypatch.setattr(stored_steps, "SHIFT", 1.0)
    with pytest.raises(ingot.InputError, match="SHIFT"):
        ingot.joint.load(path, model)


def test_steps_of_version_2_train():
    model, tokens = stored_steps.Words(), torch.randint(32, (24,))
    loaded = ingot.joint.load(PACKAGES / "steps-2.ingot", copy.deepcopy(model))
    torch.testing.assert_close(outcome(loaded, tokens), outcome(model, tokens))
