"""Backward from only some of a step's results gives eager mode's gradients, and None where it gives None."""

import copy
import itertools

import pytest
import torch
from torch import nn
from training import quick_inductor

import ingot
import ingot.joint


class Penalised(torch.autograd.Function):
    """Ignores its gradient, as the scaler of an auxiliary loss does, and counts its backward passes."""

    @staticmethod
    def forward(ctx, x, passes):
        ctx.shape, ctx.passes = x.shape, passes
        return x.sum()

    @staticmethod
    def backward(ctx, gradient):
        ctx.passes.add_(1)
        return torch.full(ctx.shape, 0.25, device=gradient.device), None


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.left, self.right, self.idle = (nn.Parameter(torch.randn(5)) for _ in range(4))
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, x):
        shared = x * self.trunk
        logits = shared * self.left
        # Its derivative is infinite at the zero in x.
        root = (shared * self.right).abs().sqrt()
        return logits.square().sum(), logits, root, Penalised.apply(shared, self.passes)


def gradients(model, x, chosen):
    model.zero_grad()
    results = model(x)
    sum(results[index].sum() for index in chosen).backward()
    return [parameter.grad for parameter in model.parameters()], model.passes.item()


def assert_alike_for_every_choice(compiled, model, x):
    for chosen in (each for count in (1, 2, 4) for each in itertools.combinations(range(4), count)):
        torch.testing.assert_close(gradients(compiled, x, chosen), gradients(model, x, chosen), equal_nan=True)


@pytest.mark.parametrize(
    ("joint_passes", "passes"),
    [([], []), (["apply_sac"], ["autobucketing_reordering"]), ([], ["cudagraph"]), ([], ["ingot"])],
)
@pytest.mark.filterwarnings("ignore:cudagraph leaves")
def test_each_choice_of_results(device, tmp_path, joint_passes, passes):
    model, x = Heads().to(device), torch.arange(15.0, device=device).view(3, 5)
    compiled = ingot.joint.compile(copy.deepcopy(model), (x,), joint_passes, passes)
    assert_alike_for_every_choice(compiled, model, x)
    assert [each is None for each in gradients(compiled, x, [0])[0]] == [False, False, True, True]
    if passes == ["ingot"]:
        ingot.joint.save(compiled, path := tmp_path / "step.ingot")
        assert_alike_for_every_choice(ingot.joint.load(path, copy.deepcopy(model)), model, x)


@pytest.mark.filterwarnings("ignore:full_inductor_compilation")
def test_each_choice_of_results_under_inductor():
    model, x = Heads(), torch.arange(15.0).view(3, 5)
    with quick_inductor():
        passes = ["inductor_decomposition"], ["full_inductor_compilation"]
        assert_alike_for_every_choice(ingot.joint.compile(copy.deepcopy(model), (x,), *passes), model, x)


def test_an_optimiser_and_hooks_skip_an_unused_parameter():
    model, x, seen = Heads(), torch.ones(2, 5), []
    compiled, before = ingot.joint.compile(model, (x,)), model.right.detach().clone()
    model.right.register_hook(lambda gradient: seen.append(gradient.shape))
    compiled(x)[0].backward()
    torch.optim.AdamW(model.parameters(), weight_decay=0.5).step()
    assert torch.equal(model.right, before) and not seen
    compiled(x)[2].sum().backward()
    assert seen == [(5,)]


def test_a_hook_that_would_miss_part_of_a_gradient_is_refused():
    compiled = ingot.joint.compile(Heads(), (x := torch.ones(2, 5),))
    for observe in (torch.Tensor.retain_grad, lambda logits: logits.register_hook(torch.neg)):
        loss, logits, *_ = compiled(x)
        observe(logits)
        logits.sum().backward(retain_graph=True)
        with pytest.raises(ingot.InputError, match=r"result 1 .* has a hook"):
            loss.backward()
