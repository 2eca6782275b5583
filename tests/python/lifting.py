"""Exports a model with its kernels lifted and with them launched, and compares the two."""

import os
from unittest import mock

import torch
from against_eager import EDGES
from exporting import target
from torch.utils import _pytree as pytree

import ingot


def exported(model, example, folder, device, shapes=None, *, lift=True):
    """The report, and the package."""
    path = folder / f"lift-{lift}.ingot"
    with mock.patch.dict(os.environ, INGOT_LIFT=str(int(lift))):
        report = ingot.export(model, example, path, shapes, [target(device)], tune=False, validate=False)
    return report, ingot.load(path, device)


def with_edges(x):
    """A tenth of its elements become zeros, infinities, NaNs and the like."""
    edges = torch.tensor(EDGES, device=x.device)[torch.randint(len(EDGES), x.shape, device=x.device)]
    return torch.where(torch.rand(x.shape, device=x.device) < 0.1, edges.to(x.dtype), x)


def results(function, arguments):
    """With the arguments as the call leaves them."""
    copies = pytree.tree_map_only(torch.Tensor, torch.clone, tuple(arguments))
    return pytree.tree_leaves(function(*copies)) + [x for x in copies if isinstance(x, torch.Tensor)]


def assert_same(got, expected, tolerance=0):
    """With no tolerance, the two zeros differ."""
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    pairs = [(a, b) for a, b in zip(got, expected, strict=True) if a.is_floating_point() and not tolerance]
    assert all(torch.equal(a.signbit() | a.isnan(), b.signbit() | b.isnan()) for a, b in pairs)


def check(model, calls, folder, device, shapes=None, *, tolerance=0, plain=None):
    """The first call is the example. `plain` is the model in PyTorch's own ops. Gives the report."""
    report, lifted = exported(model, calls[0], folder, device, shapes)
    _, launched = exported(model, calls[0], folder, device, shapes, lift=False)
    for arguments in calls:
        assert_same(got := results(lifted, arguments), results(launched, arguments), tolerance)
        if plain:
            assert_same(got, results(plain, arguments), tolerance)
    return report
