"""Integers that a model counts in Python, and objects that it is given and changes: both follow eager."""

import copy
import math

import pytest
import torch
import transformers
from exporting import agree, compiled, dim, variants
from torch import nn

import ingot

SMALL = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "initializer_range": 0.3}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


class Counting(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.calls, self.rows = step, 0, [0, 0]

    def forward(self, x):
        return self.step(self, x)


def late(m, x):
    m.calls += 1
    return x * (2 if m.calls > 18 else 1) + math.sqrt(m.calls)


def rows_so_far(m, x):
    m.rows = [n + x.shape[0] for n in m.rows]
    m.calls -= 3 * x.shape[0]
    return x + torch.arange(m.rows[0] - x.shape[0], m.rows[1], device=x.device) + m.calls // 7


def last_size(m, x):
    previous, m.calls = m.calls, x.shape[0]
    return x[:previous] * 2 if previous < x.shape[0] else x + previous


@pytest.mark.parametrize("step", [late, rows_so_far, last_size])
def test_a_count_follows_eager(tmp_path, device, step):
    model, eager = Counting(step), Counting(step)
    package = compiled(model, (torch.randn(3, device=device),), tmp_path, device, ({0: dim(high=64)},))
    assert (model.calls, model.rows) == (0, [0, 0])
    for size in (3, 1, 64, 5, 5, 2) * 4:
        x = torch.randn(size, device=device)
        agree(package(x), eager(x))
    assert all(step["op"] != "read" for variant in variants(tmp_path, device) for step in variant["steps"])
    resumed = ingot.load(tmp_path / "model.ingot", device)
    resumed.update_weights(package.state_dict())
    agree(resumed(x), eager(x))
    package.reset_state()
    agree(package(x), Counting(step)(x))


def test_a_call_that_is_refused_does_not_count(tmp_path, device):
    def bounded(m, x):
        m.calls += x.shape[0]
        if m.calls > 10:
            raise ValueError("there is no room left")
        return x * m.calls

    x = torch.ones(8, device=device)
    package = compiled(Counting(bounded), (x[:2],), tmp_path, device, ({0: dim(high=8)},))
    package(x[:7])
    with pytest.raises(ingot.InputError, match="calls = 7"):
        package(x[:4])
    agree(package(x[:3]), x[:3] * 10)


def test_a_count_that_must_be_a_plain_number_is_named(tmp_path):
    def digits(m, x):
        m.calls += 1
        return x * len(str(m.calls))

    with pytest.raises(ingot.ExportError, match=r"count in Python \('calls'\).*test_export_counts.py:\d+"):
        compiled(Counting(digits), (torch.ones(3),), tmp_path, "cpu", validate=False)


def test_a_sliding_window_cache_fills_and_then_slides(tmp_path, device):
    model = transformers.MistralForCausalLM(transformers.MistralConfig(**SMALL, sliding_window=6)).eval().to(device)
    cache, ids = transformers.StaticCache(model.config, max_cache_len=32), torch.randint(50, (1, 20), device=device)
    package = compiled(lambda ids: model(ids, past_key_values=cache).logits, (ids[:, :2],), tmp_path, device)
    agree(torch.cat([package(part) for part in ids.split(2, 1)], 1), model(ids).logits, 1e-3)


def test_dynamic_rope_serves_short_calls_after_long_ones(tmp_path, device):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    config = transformers.LlamaConfig(**SMALL, max_position_embeddings=8, rope_parameters=rope)
    model = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config).to(device)
    eager = copy.deepcopy(model)

    def table(rotary):
        return lambda x: rotary(x, torch.arange(x.shape[0], device=device)[None])

    package = compiled(table(model), (torch.ones(5, device=device),), tmp_path, device, ({0: dim(high=32)},))
    for size in (5, 20, 12, 20, 8, 30, 3, 12, 1, 8, 32, 32):
        x = torch.ones(size, device=device)
        agree(package(x), table(eager)(x))


def test_a_dynamic_cache_is_an_argument_that_calls_extend(tmp_path, device):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)).eval().to(device)
    ids = torch.randint(50, (1, 12), device=device)
    cache, example = transformers.DynamicCache(config=model.config), model(ids[:, :5]).past_key_values
    past = {2: dim("past", high=64)}
    package = compiled(
        {"prefill": model, "decode": model},
        {
            "prefill": {"input_ids": ids[:, :3], "past_key_values": cache},
            "decode": {"input_ids": ids[:, 5:6], "past_key_values": example},
        },
        tmp_path,
        device,
        {"decode": {"past_key_values": {"layers": [{"keys": past, "values": past}]}}},
    )
    assert (cache.get_seq_length(), example.get_seq_length()) == (0, 5)
    results = [package.prefill(input_ids=ids[:, :3], past_key_values=cache)]
    results += [package.decode(input_ids=token, past_key_values=cache) for token in ids[:, 3:-1].split(1, 1)]
    assert all(result.past_key_values is cache for result in results)
    results.append(model(ids[:, -1:], past_key_values=cache))
    agree(torch.cat([result.logits for result in results], 1), model(ids).logits, 1e-3)


class Box:
    def __init__(self, total):
        self.total, self.count, self.dtype = total, 0, torch.float32


class OtherBox(Box):
    pass


def add_to(x, a, b):
    a.total, a.count = a.total + x, a.count + 1
    b.total.mul_(2)
    return (a.total * a.count + b.total).to(a.dtype)


def test_an_object_gets_what_the_model_assigns_and_is_checked(tmp_path, device):
    x = torch.randn(3, device=device)
    package = compiled(add_to, (x, Box(x + 1), Box(x + 2)), tmp_path, device)
    ours, theirs = ([Box(x * 3), Box(x * 4)] for _ in range(2))
    for _ in range(3):
        agree(package(x, *ours), add_to(x, *theirs))
    agree([(box.total, box.count) for box in ours], [(box.total, box.count) for box in theirs])
    halved, marked = Box(x + 1), Box(x + 1)
    halved.dtype, marked.mark = torch.float16, 1
    for first, complaint in (
        (OtherBox(x + 1), "expected a .*:Box, got a .*:OtherBox"),
        (halved, "'a.dtype' was fixed at export"),
        (marked, "expected the attributes"),
        (ours[1], "also another argument"),
    ):
        with pytest.raises(ingot.InputError, match=complaint):
            package(x, first, ours[1])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda box: delattr(box, "count"), "deletes 'count'"),
        (lambda box: setattr(box, "inner", Box(box.total)), "is a Box"),
        (lambda box: setattr(box, "__class__", OtherBox), "changes the item '__class__'"),
    ],
)
def test_a_change_that_cannot_reach_the_callers_object_is_refused(tmp_path, change, cause):
    with pytest.raises(ingot.ExportError, match=cause):
        compiled(lambda box: change(box) or box.total + 1, (Box(torch.ones(3)),), tmp_path, "cpu", validate=False)
