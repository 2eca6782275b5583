"""The `cudagraph` pass. On the CPU a stand-in replays on the captured tensors, which tests all but CUDA itself."""

import copy

import pytest
import torch
from torch import nn
from training import Stack, With, assert_trains_alike, with_kernels

import ingot.joint
from ingot.joint import cudagraph


class StandIn:
    kind = "cpu"

    def __init__(self, device):
        pass

    def new_pool(self):
        return object()

    def warm_up(self, run):
        return run()

    def capture(self, run, pool):
        outputs = [tensor.clone() for tensor in run()]

        def replay():
            for kept, tensor in zip(outputs, run(), strict=True):
                # Like a graph, this writes behind autograd's back.
                kept.data.copy_(tensor)

        return replay, outputs


@pytest.fixture
def events(device, monkeypatch):
    """Lists each capture and replay."""
    found = []

    class Counting(StandIn if device == "cpu" else cudagraph.Cuda):
        def capture(self, run, pool):
            replay, outputs = super().capture(run, pool)
            found.append("capture")
            return lambda: (found.append("replay"), replay()), outputs

    monkeypatch.setattr(cudagraph, "Cuda", Counting)
    return found


def both(device, model=None, **options):
    model = (model or nn.Sequential(Stack(depth=1), nn.BatchNorm1d(5))).to(device)
    example = (torch.randn(4, 8, device=device),)
    passes = options.pop("passes", [])
    plain = ingot.joint.compile(model, example, passes=passes, **options)
    return ingot.joint.compile(copy.deepcopy(model), example, passes=[*passes, "cudagraph"], **options), plain


def train(model, batches, between=lambda model: None):
    """Keeps every result and gradient, uncopied, to the end."""
    kept = []
    for batch in batches:
        kept.append(result := model(batch))
        result.sin().sum().backward()
        for parameter in model.parameters():
            kept.append(parameter.grad)
            parameter.detach().sub_(parameter.grad, alpha=0.01)
        model.zero_grad()
        between(model)
    return kept, model.state_dict()


def test_replays_match_with_new_inputs_and_weights(device, events):
    graphed, plain = both(device)
    batches = torch.randn(5, 4, 8, device=device)
    given = batches.clone()
    torch.testing.assert_close(train(graphed, given), train(plain, batches), rtol=0, atol=0)
    assert events == ["capture", "replay"] * 2 + ["replay"] * 6
    assert torch.equal(given, batches)


def test_a_moved_parameter_is_captured_again_then_staged(device, events):
    old = []

    def move(model):
        old.append((weight := model.get_parameter("0.head.weight")).data)
        weight.data = old[-1] + 0.1

    graphed, plain = both(device)
    batches = torch.randn(8, 4, 8, device=device)
    torch.testing.assert_close(train(graphed, batches, move), train(plain, batches, move), rtol=0, atol=0)
    assert (events.count("capture"), events.count("replay")) == (8, 14)


def test_a_second_forward_keeps_what_the_first_saved(device, events):
    batches, found = torch.randn(6, 4, 8, device=device), []
    for model in both(device):
        train(model, batches[:2])
        model(batches[2])
        first, second = model(batches[3]), model(batches[4])
        second.sin().sum().backward()
        first.sin().sum().backward(retain_graph=True)
        third = model(batches[5])
        (first.cos() + third).sum().backward()
        found.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*found, rtol=0, atol=0)
    # Besides the second step: the dropped forward, the first one, and its two backwards.
    assert events.count("replay") == 6


def test_a_step_on_the_cpu_is_left_uncaptured():
    with pytest.warns(UserWarning, match="uncaptured: its tensors are on .'cpu'."):
        assert_trains_alike(Stack(depth=1), torch.randn(4, 8), passes=["cudagraph"], calls=3)


@pytest.mark.filterwarnings("error:cudagraph")
@pytest.mark.parametrize("passes", [[], ["full_inductor_compilation"]])
def test_kernels_attention_and_inductor_are_captured(gpu, passes):
    def forward(m, x):
        heads = [m.linear(x)[None, None]] * 3
        return with_kernels(m, nn.functional.scaled_dot_product_attention(*heads)[0, 0].detach()) + heads[0].sum()

    graphed, plain = both(gpu, With(forward), joint_passes=["inductor_decomposition"], passes=passes)
    batches = torch.randn(5, 4, 8, device=gpu)
    torch.testing.assert_close(train(graphed, batches), train(plain, batches))
