"""The judge alone: results made with PyTorch stand for a package's, some rounded otherwise and some wrong."""

import copy
import time

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from user_kernels import softmax

import ingot
from ingot._compiler.eager import reference
from ingot._compiler.pipeline import entries
from ingot._compiler.validation.examples import expected_of
from ingot._compiler.validation.judge import Case, Judge
from ingot._compiler.validation.shadow import Shadows


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def verdict(model, inputs, *results):
    (entry,) = entries.collect(model, inputs, None, (), tune=False)
    case = Case(entry, entry.arguments.examples[0], "example 0")
    judge, expected = Judge(on_gpu=inputs[0].is_cuda), expected_of(case)
    return judge.settle(case, judge.compare(case, reference.Outcome(list(results), expected.inputs, {}), expected))


def accepts(model, inputs, *results):
    return not verdict(model, inputs, *results).problem


class Logits(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_config(config).eval()

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


def test_a_deep_16_bit_model_may_be_as_far_off_as_eager_is_but_no_row_may_be_wrong(device):
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "initializer_range": 0.3}
    config = transformers.Qwen3Config(num_hidden_layers=28, num_attention_heads=4, num_key_value_heads=2, **sizes)
    model, tokens = Logits(config).to(device, torch.bfloat16), torch.randint(256, (1, 24), device=device)
    right, eager = copy.deepcopy(model).float()(tokens).bfloat16(), model(tokens)
    assert (right - eager).float().norm() > 0.04 * eager.float().norm()
    assert accepts(model, (tokens,), right)
    right[0, 17] = 0
    assert "row 17" in verdict(model, (tokens,), right).problem


FAULTS = {
    "a zeroed row": lambda y: y[300].zero_(),
    "a zeroed row of small values": lambda y: y[0].zero_(),
    "a repeated row": lambda y: y[-1].copy_(y[-2]),
    "a scaled row": lambda y: y[77].mul_(1.1),
    "a lost last column": lambda y: y[:, -1].zero_(),
    "one wrong sign": lambda y: y[5, y[5].abs().argmax()].neg_(),
    "one NaN": lambda y: y[9, 3].fill_(torch.nan),
    "one infinity": lambda y: y[9, 3].fill_(torch.inf),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_faults_that_are_small_beside_the_whole_output(device, dtype):
    x, w = torch.randn(2000, 32, device=device), torch.randn(32, 64, device=device).to(dtype)
    x[0] *= 0.01
    x = x.to(dtype)

    def model(x):
        return F.silu(x @ w) * 3 - x @ w

    right = (F.silu(x.double() @ w.double()) * 3 - x.double() @ w.double()).to(dtype)
    assert accepts(model, (x,), right)
    for name, plant in FAULTS.items():
        plant(wrong := right.clone())
        assert not accepts(model, (x,), wrong), name


def test_each_output_has_its_own_precision(device):
    def model(x, h):
        return x.sin(), h.sin()

    x, h = torch.randn(64, device=device), torch.randn(64, device=device).bfloat16()
    assert accepts(model, (x, h), x.double().sin().float(), h.float().sin().bfloat16())
    assert "output 0" in verdict(model, (x, h), x.bfloat16().sin().float(), h.sin()).problem


def test_a_mask_of_huge_values_hides_nothing(device):
    def model(x):
        return x.exp().masked_fill(x < 0, -1e9)

    x = torch.randn(8, 16, device=device).bfloat16()
    assert not accepts(model, (x,), (x.exp() * 2).masked_fill(x < 0, -1e9))


def test_a_sum_that_cancels_may_keep_the_error_of_its_terms(device):
    x = torch.randn(6, 4000, device=device) * 100
    x -= x.mean(-1, keepdim=True)
    assert accepts(lambda x: x.sum(-1), (x,), x.flip(-1).view(6, 40, 100).sum(1).sum(-1))
    assert not accepts(lambda x: x.sum(-1), (x,), x[:, 1:].sum(-1))


DECISIONS = {
    "argmax": lambda y: y.argmax(-1),
    "topk": lambda y: y.topk(3).indices,
    "threshold": lambda y: y > 1,
    "cast": lambda y: y.long(),
    "routing": lambda y: F.one_hot(y.topk(2).indices, y.shape[-1]).sum(1).to(y.dtype) * y,
}


@pytest.mark.parametrize("name", DECISIONS)
def test_a_decision_may_differ_at_a_tie_and_nowhere_else(device, name):
    x, w = (torch.randn(*shape, device=device).bfloat16() for shape in ((600, 32), (32, 48)))
    decide = DECISIONS[name]

    def model(x):
        return decide((x @ w) * 0.3 + 0.1)

    scores, eager = (x.float() @ w.float()) * 0.3 + 0.1, model(x)
    right = decide(scores).to(eager.dtype)
    assert ((right == 0) != (eager == 0)).any() or not torch.equal(right, eager)
    assert accepts(model, (x,), right)
    clearest = scores.topk(3).values.diff().amax(-1).argmin()
    right[clearest] = decide(-scores)[clearest]
    assert not accepts(model, (x,), right)


def test_one_integer_that_no_float_decides_must_be_exact(device):
    def model(i, h):
        return i * 3 // 7, h * 2

    i, h = torch.arange(5000, device=device), torch.ones(1, device=device).bfloat16()
    wrong = i * 3 // 7 + (i == 4321)
    assert "1 of 5000 elements differ, and no tie explains it" in verdict(model, (i, h), wrong, h * 2).problem


def test_a_seeded_draw_may_differ_where_its_logits_round_otherwise(device):
    x, w = (torch.randn(*shape, device=device).bfloat16() for shape in ((256, 32), (32, 64)))

    def draw(logits):
        return ingot.ops.sampling_from_probs(logits.float().softmax(-1), seed=7, offset=0)

    def model(x):
        return draw((x @ w) * 0.3 + 1.7)

    with ingot.on_cpu():
        right, eager = draw((x.float() @ w.float()) * 0.3 + 1.7), model(x)
    assert not torch.equal(right, eager)
    assert "not compared" in verdict(model, (x,), right).doubts["output 0"]
    assert not accepts(model, (x,), right.roll(1))


def test_an_error_is_carried_through_the_models_own_kernel(device):
    x, w = (torch.randn(*shape, device=device).bfloat16() for shape in ((16, 64), (64, 32)))
    right = (x.float() @ w.float()).softmax(-1)
    assert accepts(lambda x: softmax((x @ w).float()), (x,), right)
    assert not accepts(lambda x: softmax((x @ w).float()), (x,), right.roll(1, 0))


def test_attention_with_a_mask_of_an_odd_length(device):
    q, k, v = torch.randn(3, 2, 4, 13, 16, device=device).bfloat16() * 3
    mask = (torch.arange(13) < torch.tensor([[13], [6]])).to(device)[:, None, None]

    def model(q, k, v):
        return F.scaled_dot_product_attention(q * 1.1, k, v, mask)

    right = model(q.float(), k.float(), v.float()).bfloat16()
    found = verdict(model, (q, k, v), right)
    assert (found.problem, found.doubts) == ("", {})
    assert not accepts(model, (q, k, v), F.scaled_dot_product_attention(q * 1.1, k, v))


def test_what_nothing_writes_is_reported_and_the_rest_is_compared(device):
    def model(x):
        out = torch.empty(2, 8, device=x.device)
        out[0] = x
        return out

    x = torch.randn(8, device=device)
    assert "nothing writes" in verdict(model, (x,), torch.stack([x, x + 99])).doubts["output 0"]
    assert not accepts(model, (x,), torch.stack([x + 1, x + 99]))


def test_a_model_that_never_repeats_itself_explains_nothing():
    def model(x):
        return x * (time.perf_counter_ns() % 1_000_003)

    assert "another value in each run" in verdict(model, (torch.ones(4),), model(torch.ones(4))).problem


def test_without_memory_for_a_higher_precision_a_gross_fault_is_still_found(monkeypatch):
    def apply(*args):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(Shadows, "apply", apply)
    x = torch.randn(4, 32)
    assert "only roughly compared" in verdict(torch.sin, (x,), x.sin() * 1.01).doubts["output 0"]
    assert not accepts(torch.sin, (x,), x.cos())
