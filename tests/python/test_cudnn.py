"""cuDNN as a candidate of our attention and convolution kernels."""

import math
import subprocess
import uuid

import pytest
import torch
from exporting import agree, compiled, dim, plan_of, variants
from torch.nn import functional

import ingot
from ingot._compiler.plan.steps import Library
from ingot._compiler.plan.tilings import Tiling
from ingot._compiler.sizes.exprs import symbols_of, value_at
from ingot._compiler.triton import targets
from ingot._compiler.tune import buckets, launches, matmuls, records, templates, trial

LIBRARIES = {"libraries": ["cudnn"], "tune": "full"}


def attention(packed):
    """Four query heads and two of keys and values, side by side in each row."""
    q, k, v = packed.transpose(1, 2).split([4, 2, 2], 1)
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.2, enable_gqa=True).transpose(1, 2)


def convolution(x, w, bias):
    x, w = x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2)
    return functional.conv2d(x, w, bias, stride=(2, 1), padding=(1, 0), dilation=(1, 2)).permute(0, 2, 3, 1)


CASES = {
    "attention": (attention, [(2, 70, 8, 32)]),
    "convolution": (convolution, [(2, 9, 8, 16), (24, 3, 2, 16), (24,)]),
}


@pytest.fixture(autouse=True)
def _nothing_on_record(monkeypatch):
    monkeypatch.setattr(records, "_CACHED", f"{uuid.uuid4()}.json")


def favouring_cudnn(labels):
    return {label: 1.0 if label == "cudnn" else 100.0 for label in labels}


def pretend_that_cudnn_wins(monkeypatch):
    monkeypatch.setattr(matmuls, "_candidates", lambda *args, **options: [Tiling(32, 32, 16)])
    monkeypatch.setattr(templates.TemplateTrial, "measure", lambda self, _: [100.0, self.step.library and 1.0])
    monkeypatch.setattr(targets, "device_for", lambda target: "cuda:0")
    monkeypatch.setattr(launches.LaunchTuner, "_compile", lambda *args: None)
    monkeypatch.setattr(trial.Trial, "made_up", lambda *args: [])
    monkeypatch.setattr(trial.Trial, "measure", lambda self, *args, **kwargs: favouring_cudnn(self.candidates))


@pytest.mark.parametrize("name", CASES)
def test_the_call_in_the_plan_describes_the_op(tmp_path, monkeypatch, name):
    """No GPU takes part: PyTorch does what the format says that the call means, on the buffers that it names."""
    model, shapes = CASES[name]
    inputs = [torch.randn(shape).half() for shape in shapes]
    pretend_that_cudnn_wins(monkeypatch)
    ingot.export(model, tuple(inputs), path := tmp_path / "m.ingot", targets=["sm_90"], validate=False, **LIBRARIES)
    assert f"cudnn {name}, float16" in subprocess.check_output(["ingot", "inspect", path], text=True)

    (variant,) = plan_of(path, "sm_90")["entries"][0]["variants"]
    (step,) = variant["steps"]
    library, kernel = step["alternatives"][:2]
    assert "kernel" in kernel and "when" not in library
    expected = model(*(x.float() for x in inputs))
    memory = {"input": [x.float() for x in inputs], "output": [torch.zeros(expected.shape)]}

    def number(index):
        return variant["exprs"][index][1]

    def tensor(view):
        operand = step["operands"][view["operand"]]
        buffer = variant["buffers"][operand["buffer"]]
        sizes, strides = ([number(index) for index in view[field]] for field in ("sizes", "strides"))
        return memory[buffer["kind"]][buffer["index"]].as_strided(sizes, strides, number(operand["offset"]) // 2)

    p = {field: tensor(value) if isinstance(value, dict) else value for field, value in library["params"].items()}
    if name == "attention":
        options = {"is_causal": p["causal"], "scale": p["scale"], "enable_gqa": True}
        p["out"].copy_(functional.scaled_dot_product_attention(p["q"], p["k"], p["v"], **options))
        assert number(step["flops"]) == 2 * 4 * torch.ones(70, 70).tril().sum() * 2 * (32 + 32)
    else:
        p["out"].copy_(functional.conv2d(p["x"], p["w"], None, p["stride"], p["padding"], p["dilation"]) + p["bias"])
        assert number(step["flops"]) == 2 * expected.numel() * math.prod(shapes[1][1:])
    agree(memory["output"][0], expected)


@pytest.mark.parametrize("name", CASES)
def test_cudnn_agrees_with_pytorch(tmp_path, gpu, monkeypatch, name):
    model, shapes = CASES[name]
    measure = trial.Trial.measure
    monkeypatch.setattr(trial.Trial, "measure", lambda *args, **kwargs: favouring_cudnn(measure(*args, **kwargs)))
    times = templates.TemplateTrial.measure

    def favouring_the_library(*args):
        *ours, library = times(*args)
        return [*(time and 100.0 for time in ours), library and 1.0]

    monkeypatch.setattr(templates.TemplateTrial, "measure", favouring_the_library)
    inputs = [torch.randn(shape, device=gpu).bfloat16() for shape in shapes]
    sizes = ({0: dim(high=4)}, *[None] * (len(shapes) - 1))
    package = compiled(model, tuple(inputs), tmp_path, gpu, sizes, **LIBRARIES)
    assert variants(tmp_path, gpu)[0]["steps"][0]["alternatives"][0]["library"] == "cudnn"
    for batch in (2, 2, 1, 4, 2):
        inputs[0] = torch.randn(batch, *shapes[0][1:], device=gpu).bfloat16()
        agree(package(*inputs).float(), model(*(x.float() for x in inputs)), 0.1)


def test_cudnn_compiles_attention_only_for_the_sizes_that_were_measured(tmp_path, monkeypatch):
    pretend_that_cudnn_wins(monkeypatch)
    steps, decided = [], buckets.decided
    monkeypatch.setattr(buckets, "decided", lambda *args: (steps.append(decided(*args)), steps[-1])[1])
    example, sizes = (torch.randn(1, 70, 8, 32).half(),), ({1: dim(low=17, high=256)},)
    ingot.export(attention, example, tmp_path / "m.ingot", sizes, ["sm_90"], validate=False, **LIBRARIES)
    paths = steps[-1].paths
    (length,) = symbols_of(*(when for when, _ in paths))
    taken = {n: next(call for when, call in paths if value_at(when, {length: n})) for n in range(17, 257)}
    assert [n for n, call in taken.items() if isinstance(call, Library)] == [17, 32, 70, 128, 256]


def test_cudnn_needs_full_tuning(tmp_path):
    with pytest.raises(ingot.ExportError, match="needs tune='full'"):
        ingot.export(torch.sin, (torch.ones(2),), tmp_path / "m.ingot", libraries=["cudnn"])
