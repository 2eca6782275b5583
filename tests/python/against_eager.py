"""Compares a model under the compiler with eager: its results, and its arguments after each call."""

import math

import interpreting
import torch
from exporting import compiled
from torch.utils import _pytree as pytree

EDGES = (0.0, -0.0, 1.0, -1.0, 0.5, 0.1, -0.1, 2.0, 41.0, 82.0, -41.0, 1e-40, 3e38, math.inf, -math.inf, math.nan)


def _copies(arguments, device):
    return pytree.tree_map_only(torch.Tensor, lambda x: x.to(device, copy=True), tuple(arguments))


def _compare(run, model, calls, device, tolerance):
    for arguments in calls:
        ours, theirs = _copies(arguments, device), _copies(arguments, device)
        got, expected = (
            pytree.tree_leaves(f(*given)) + pytree.tree_leaves(given) for f, given in ((run, ours), (model, theirs))
        )
        for a, b in zip(got, expected, strict=True):
            b = b.resolve_conj().resolve_neg()
            bound = tolerance if b.is_floating_point() or b.is_complex() else 0
            torch.testing.assert_close(a, b, rtol=bound, atol=bound, equal_nan=True)


def package(model, example, folder, device, shapes=None):
    return compiled(model, _copies(example, device), folder, device, shapes, validate=False)


def check_package(model, calls, folder, device, shapes=None, tolerance=1e-5):
    """The first call is the example."""
    _compare(package(model, calls[0], folder, device, shapes), model, calls, device, tolerance)


def check_ir(model, calls, shapes=None, tolerance=1e-5):
    """The same through the interpreter, which compiles no kernel."""
    _compare(interpreting.interpreted(model, _copies(calls[0], "cpu"), shapes), model, calls, "cpu", tolerance)
