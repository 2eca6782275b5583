"""`ingot.joint.compile` on one rank: the module that it gives, against the eager model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from training import Stack, Watch, With, assert_trains_alike, count, outcome, with_kernels, without_kernels

import ingot
import ingot.joint
import ingot.nn


@pytest.mark.parametrize("optimiser", [torch.optim.AdamW, torch.optim.Adagrad])
def test_ten_steps_are_bit_equal(device, optimiser):
    model = Stack().to(device)
    compiled = ingot.joint.compile(copy.deepcopy(model), (torch.randn(4, 8, device=device),))
    batches, histories = torch.randn(10, 4, 8, device=device), []
    for each in (model, compiled):
        stepper, history = optimiser(each.parameters(), lr=0.01), []
        for batch in batches:
            (loss := each(batch).square().mean()).backward()
            history.append((loss.item(), nn.utils.clip_grad_norm_(each.parameters(), 0.5).item()))
            stepper.step()
            stepper.zero_grad()
        histories.append(history)
    assert histories[0] == histories[1]


def test_state_is_the_models():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    model.register_buffer("scratch", torch.ones(1), persistent=False)
    model.config, x = "large", torch.randn(4, 8)
    compiled = ingot.joint.compile(model, (x,))
    assert model[1].num_batches_tracked == 0
    assert list(compiled.state_dict()) == list(model.state_dict())
    assert list(nn.Sequential(compiled).state_dict()) == list(nn.Sequential(model).state_dict())
    assert dict(compiled.named_parameters()).keys() == dict(model.named_parameters()).keys()
    assert compiled.config == "large"
    other = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval()
    compiled.load_state_dict(other.state_dict(), assign=True)
    assert torch.equal(compiled.eval()(x), other(x))
    assert not model.training
    assert torch.equal(copy.deepcopy(compiled)(x), other(x))


def test_other_calls_compile_again():
    model, watch, x = (
        With(lambda m, x, gain=1: F.dropout(m.linear(x), 0.5, m.training) * gain),
        Watch(),
        torch.randn(4, 8),
    )
    compiled = ingot.joint.compile(model, [(x,), (x[:2],)], [watch])

    def check(traces, *args, **kwargs):
        torch.manual_seed(2)
        got = compiled(*args, **kwargs)
        torch.manual_seed(2)
        want = model(*args, **kwargs)
        torch.testing.assert_close(got, want, rtol=0, atol=0)
        assert (got.requires_grad, len(watch.graphs)) == (want.requires_grad, traces)

    check(2, x + 1)
    check(2, x[2:])
    check(3, torch.randn(3, 8))
    check(4, torch.randn(8, 4).t())
    check(5, x, gain=2)
    check(6, x, gain=3)
    with torch.no_grad():
        check(7, x)
    with torch.autocast("cpu", torch.bfloat16):
        check(8, x)
    model.eval()
    check(9, x)
    model.linear = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).eval()
    check(10, x)
    model.requires_grad_(False)
    check(11, x)
    model.double()
    check(12, x.double())


def test_compiling_without_end_is_refused():
    compiled = ingot.joint.compile(lambda x, step: x * step, [])
    with pytest.raises(ingot.InputError, match=r"argument\[1\]: expected 31, got 32.*as tensors"):
        for step in range(40):
            compiled(torch.ones(1), step)


def _in_place(m, x):
    x[:, :2] += 1
    return m.linear(x).relu_()


def _running_mean(m, x):
    y = m.linear(x) * m.mean
    m.mean = 0.9 * m.mean + 0.1 * x.mean(0)
    return y


def _results(m, x):
    y = m.linear(x)
    return {"y": y, "again": y, "view": y[1:].t(), "fixed": y.detach(), "index": y.argmax(), "none": None, "n": 3}


class _CountsBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, largest):
        ctx.largest = largest
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        ctx.largest.add_(gradient.abs().max())
        return gradient * 2, None


def _tied():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    return model


MODELS = {
    "batch norm": lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)),
    "dropout": lambda: nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8), nn.Dropout()),
    "tied": _tied,
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
    "written argument": lambda: With(_in_place),
    "replaced buffer": lambda: With(_running_mean, mean=torch.ones(8)),
    "results": lambda: With(_results),
    "unused parameter": lambda: With(lambda m, x: x @ m.linear.weight * torch.tensor([2.0] * 8)),
    "written in backward": lambda: With(lambda m, x: _CountsBackward.apply(m.linear(x), m.top), top=torch.zeros(())),
    "short cut": lambda: With(lambda m, x: x if not torch.compiler.is_compiling() and x.isnan().all() else m.linear(x)),
    "attention": lambda: With(lambda m, x: F.scaled_dot_product_attention(*[m.linear(x)[None, None]] * 3)),
}


@pytest.mark.parametrize("name", MODELS)
def test_matches_eager(name):
    assert_trains_alike(MODELS[name](), torch.randn(4, 8))


def test_a_recurrent_layer():
    assert_trains_alike(nn.LSTM(8, 8), torch.randn(2, 3, 8), tolerance=1e-5)


def test_a_hugging_face_model():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, use_cache=False, **sizes))
    compiled, tokens = ingot.joint.compile(copy.deepcopy(model), []), torch.randint(32, (2, 5))
    torch.testing.assert_close(*(outcome(each, input_ids=tokens, labels=tokens) for each in (compiled, model)))


def test_autograd_rules_hold():
    x = torch.randn(4, 8, requires_grad=True)
    compiled = assert_trains_alike(model := With(lambda m, x: (m.linear(x).exp(), m.linear(x * 2))), x)
    first, second = compiled(x)[0], compiled(x + 1)[0]
    (got,) = torch.autograd.grad(first.sum(), x, retain_graph=True)
    assert torch.equal(got, torch.autograd.grad(model(x)[0].sum(), x)[0])
    assert torch.equal(got, torch.autograd.grad(first.sum(), x, retain_graph=True)[0])
    with pytest.raises(ingot.InputError, match="second derivative"):
        torch.autograd.grad(first.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        first.add_(1).sum().backward()
    compiled.linear.weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        second.sum().backward()


def test_a_tensor_attribute_is_state_in_a_copy_too():
    model, x = With(lambda m, x: m.linear(x) * m.gain), torch.randn(4, 8)
    model.gain = torch.ones(8)
    compiled = ingot.joint.compile(model, (x,))
    copied = copy.deepcopy(compiled)
    assert torch.equal(copied(x), before := model(x))
    model.gain = torch.full((8,), 2.0)
    copied.gain.mul_(4)
    assert torch.equal(compiled(x), 2 * before) and torch.equal(copied(x), 4 * before)


def test_a_compiled_part_joins_a_larger_step():
    x = torch.randn(4, 8)
    assert_trains_alike(nn.Sequential(ingot.joint.compile(nn.Linear(8, 8), (x,)), nn.Tanh()), x)


def test_gradients_share_no_memory():
    a, b = (torch.randn(3, requires_grad=True) for _ in range(2))
    ingot.joint.compile(lambda a, b: (a + b.view(3)) * 2, (a, b))(a, b).sum().backward()
    a.grad.zero_()
    assert b.grad.tolist() == [2, 2, 2]


def test_generator_arguments_advance():
    model = With(lambda m, x, g: m.linear(x) * torch.randn(8, generator=g) + torch.rand(8, generator=g))
    x, example = torch.randn(4, 8), torch.Generator().manual_seed(3)
    compiled, before = ingot.joint.compile(model, (x, example)), example.get_state()
    ours, theirs = (torch.Generator().manual_seed(4) for _ in range(2))
    for _ in range(2):
        assert torch.equal(compiled(x, ours), model(x, theirs))
    assert torch.equal(ours.get_state(), theirs.get_state())
    assert torch.equal(example.get_state(), before)


def _keep_matmuls(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.addmm.default else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize(
    ("options", "repeated"),
    [
        ({"use_reentrant": False}, 1),
        ({"use_reentrant": True}, 1),
        ({"use_reentrant": False, "context_fn": lambda: create_selective_checkpoint_contexts(_keep_matmuls)}, 0),
    ],
)
def test_checkpoints_recompute_with_the_same_dropout(options, repeated):
    model = With(lambda m, x: checkpoint(lambda x: F.dropout(m.linear(x).sin()).cos(), x, **options))
    assert_trains_alike(model, torch.randn(4, 8, requires_grad=True), passes=[watch := Watch()])
    assert count(watch.graphs[1], "addmm") == repeated


def test_custom_kernels_are_in_the_graph(device):
    model, x, watch = With(with_kernels).to(device), torch.randn(4, 8, device=device), Watch()
    compiled = ingot.joint.compile(copy.deepcopy(model), (x,), [watch])
    assert watch.graphs[0].code.count("triton_launch") == 5
    assert count(watch.graphs[0], "joint_test.halve") == 2
    model.function = without_kernels
    torch.testing.assert_close(outcome(compiled, x), outcome(model, x))


def _in_fp8(m, x):
    with ingot.nn.fp8_autocast():
        return m.linear(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: m.linear(x) if x.sum() > 0 else x, r"test_joint.py:\d+: the model reads a tensor's values"),
        (lambda m, x: [torch.manual_seed(1), F.dropout(x)][1], r"test_joint.py:\d+: .*sets the random state"),
        (_in_fp8, "cannot run under fp8_autocast"),
        (lambda m, x: m.linear(x.t()), r"test_joint.py:\d+: tracing failed"),
        (lambda m, x: torch.distributions.Normal(m.linear(x), 1.0, validate_args=False), "not a Normal"),
    ],
)
def test_what_is_no_graph_is_refused(function, message):
    model = With(function)
    with pytest.raises(ingot.Error, match=message):
        ingot.joint.compile(model, (torch.randn(4, 8),))
    assert type(model.linear.weight) is nn.Parameter


@pytest.mark.parametrize(
    "write",
    [
        lambda t: t.add_(1),
        lambda t: t.mul_(2),
        lambda t: t.zero_(),
        lambda t: t[1:].add_(1),
        lambda t: torch.add(t, 1, out=t),
        lambda t: torch._foreach_add_([t], 1),
    ],
)
def test_a_write_to_an_outside_tensor_is_made_by_each_call_alone(write):
    outside, x = torch.randn(3), torch.randn(4, 8)
    expected = outside.clone()
    compiled = ingot.joint.compile(With(lambda m, x: [write(outside), m.linear(x)][1]), (x,))
    for _ in range(2):
        assert torch.equal(outside, expected)
        compiled(x)
        write(expected)


def test_a_function_trains_the_modules_that_it_refers_to():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), torch.randn(4, 8)
    reference = copy.deepcopy(model)
    compiled = ingot.joint.compile(lambda x: model(x).sin().sum(), (x,))
    for mode in (True, False):
        model.train(mode)
        compiled(x).backward()
        reference.train(mode)(x).sin().sum().backward()
        torch.testing.assert_close(model.state_dict(), reference.state_dict())
        torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, reference)))


def test_written_arguments_must_not_overlap():
    compiled, x = ingot.joint.compile(lambda a, b: a.add_(1) * b, (torch.ones(2), torch.ones(2))), torch.ones(4)
    assert compiled(x[2:], x[:2]).tolist() == [2, 2]
    assert x.tolist() == [1, 1, 2, 2]
    with pytest.raises(ingot.InputError, match=r"writes to argument\[0\], which shares memory with argument\[1\]"):
        compiled(x[:2], x[1:3])
