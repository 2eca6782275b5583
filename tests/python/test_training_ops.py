"""Ops whose tracing or decomposition in PyTorch differs from eager, in training steps and under `torch.compile`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from exporting import agree
from training import With, outcome

import ingot
import ingot.joint

LABELS = [[3, 1, -1, 2, 0, 0, 0, 0], [-1] * 8, [0, 1, 2, 2, -1, 7, 7, 7]]


def resized(y):
    """At these factors a product in float32 and one in float64 have other floors."""
    line = y.view(1, 1, -1)[..., :14]
    image = y.view(1, 1, 3, 8)
    return torch.cat(
        [
            F.interpolate(line, size=46).flatten(),
            F.interpolate(line, scale_factor=1.05, mode="nearest-exact").flatten(),
            F.interpolate(image, scale_factor=1.2).flatten(),
            F.interpolate(image, (5, 3), mode="bilinear").flatten(),
        ]
    )


def exact(m, x):
    y, labels = m.linear(x), torch.tensor(LABELS, device=x.device)
    whole = torch.arange(41.0, 1000, 41, device=x.device) // 41 + x.new_ones(()) // 0.1
    losses = F.multilabel_margin_loss(y, labels), F.multi_margin_loss(y, labels[2, :3], p=2, weight=x[0].abs())
    hot = F.one_hot(labels[2, :3], 8) * F.hardshrink(y)
    return torch.cat([resized(y), y.flatten() * whole, torch.stack(losses), hot.flatten()])


def bags(m, x):
    y, ids = m.linear(x), torch.tensor([0, 2, 1, 1, 2, 0, 0], device=x.device)
    offsets = torch.tensor([0, 2, 2, 4, 7], device=x.device)
    results = [F.embedding_bag(ids, y, offsets[:-1], mode=mode, padding_idx=1) for mode in ("mean", "max")]
    weighted = F.embedding_bag(ids, y, offsets, mode="sum", per_sample_weights=y[0, :7], include_last_offset=True)
    return torch.cat([*results, weighted])


def left_to_pytorch(m, x):
    y = m.linear(x)
    image = y.view(1, 1, 3, 8)
    results = (
        F.grid_sample(image, y.view(1, 3, 4, 2).tanh(), align_corners=False),
        F.interpolate(image, (2, 3), mode="bilinear", antialias=True),
        torch.cdist(y, y.flip(1), p=3),
        torch.pdist(y),
        torch.segment_reduce(y, "max", lengths=torch.arange(1, 3, device=x.device)),
    )
    return torch.cat([result.flatten() for result in results])


@pytest.mark.parametrize("function", [exact, bags, left_to_pytorch])
def test_a_step_gives_eagers_results_and_gradients(device, function):
    model, x = With(function).to(device), torch.randn(3, 8, device=device)
    step = ingot.joint.compile(copy.deepcopy(model), (x,), passes=["ingot"])
    agree(outcome(step, x), outcome(model, x))


def test_the_backend_gives_eagers_results_and_gradients(device):
    def model(x):
        return F.interpolate(x, size=46), F.interpolate(x[None], scale_factor=(1.2, 1.5), mode="bilinear")

    ingot.op  # noqa: B018 (a checkout that is not installed offers the backend at the first use of a name)
    torch.compiler.reset()
    ours = torch.compile(model, backend="ingot", fullgraph=True, dynamic=True, options={"tune": False})
    for rows in (4, 7):
        x = torch.randn(2, rows, 14, device=device, requires_grad=True)
        got, expected = ((*found, *torch.autograd.grad(found, x, found)) for found in (ours(x), model(x)))
        agree(got, expected)


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, bad: F.one_hot(bad, 8) * y,
        lambda y, bad: F.cross_entropy(y, bad),
        lambda y, bad: F.multi_margin_loss(y, bad),
        lambda y, bad: F.binary_cross_entropy(y.sigmoid() + bad[:, None], y.detach().sigmoid()),
    ],
    ids=["one_hot", "cross_entropy", "multi_margin_loss", "binary_cross_entropy"],
)
def test_a_step_refuses_the_values_that_eager_does(loss):
    model, x, labels = With(lambda m, x, bad: loss(m.linear(x), bad)), torch.randn(3, 8), torch.zeros(3).long()
    step = ingot.joint.compile(model, (x, labels), passes=["ingot"])
    agree(step(x, labels), model(x, labels))
    for bad in (labels + 8, labels - 1):
        with pytest.raises(ingot.DeviceError, match=r"out of range|from 0 to 1"):
            step(x, bad)
