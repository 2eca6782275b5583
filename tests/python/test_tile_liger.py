"""The kernels of the liger-kernel package, forward and backward, on the CPU device."""

import importlib

import pytest
import torch
import torch.nn.functional as F

import ingot

pytest.importorskip("liger_kernel")


def liger(module, name):
    return getattr(importlib.import_module(f"liger_kernel.ops.{module}"), f"Liger{name}Function").apply


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


ANGLES = torch.linspace(0, 9, 5 * 8).view(1, 5, 8).repeat(1, 1, 2)
LABELS = torch.tensor([3, 69, -100, 0, 41])
ROWS, WEIGHT = (5, 70), (70,)

# The shapes of the inputs, Liger's function, and the same in plain PyTorch.
CASES = {
    "rms_norm": (
        [ROWS, WEIGHT],
        lambda x, w: liger("rms_norm", "RMSNorm")(x, w, 1e-6, 0.0, "llama", False),
        lambda x, w: F.rms_norm(x, WEIGHT, w, 1e-6),
    ),
    "layer_norm": (
        [ROWS, WEIGHT, WEIGHT],
        lambda x, w, b: liger("layer_norm", "LayerNorm")(x, w, b, 1e-5),
        lambda x, w, b: F.layer_norm(x, WEIGHT, w, b),
    ),
    "group_norm": (
        [(2, 6, 20), (6,), (6,)],
        lambda x, w, b: liger("group_norm", "GroupNorm")(x, w, b, 6, 3, 1e-5),
        lambda x, w, b: F.group_norm(x, 3, w, b),
    ),
    "rope": (
        [(2, 3, 5, 16), (2, 3, 5, 16)],
        lambda q, k: torch.cat(liger("rope", "Rope")(q, k, ANGLES.cos(), ANGLES.sin())),
        lambda q, k: rotate(torch.cat([q, k]), ANGLES.cos(), ANGLES.sin()),
    ),
    "swiglu": ([ROWS, ROWS], lambda a, b: liger("swiglu", "SiLUMul")(a, b), lambda a, b: F.silu(a) * b),
    "geglu": (
        [ROWS, ROWS],
        lambda a, b: liger("geglu", "GELUMul")(a, b),
        lambda a, b: F.gelu(a, approximate="tanh") * b,
    ),
    "softmax": ([ROWS], lambda x: liger("softmax", "Softmax")(x), lambda x: x.softmax(-1)),
    "cross_entropy": (
        [ROWS],
        lambda x: liger("cross_entropy", "CrossEntropy")(x, LABELS, None, -100, 0.0, 0.1)[0],
        lambda x: F.cross_entropy(x, LABELS, label_smoothing=0.1),
    ),
    "kl_div": (
        [ROWS],
        lambda x: liger("kl_div", "KLDivLoss")(x, torch.full(ROWS, 0.3), "batchmean"),
        lambda x: F.kl_div(x, torch.full(ROWS, 0.3), reduction="batchmean"),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_match(name):
    shapes, ours, reference = CASES[name]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    expected = reference(*inputs)
    seed = torch.randn_like(expected)
    with ingot.on_cpu():
        # Several of the kernels work in place.
        actual = ours(*(tensor.clone() for tensor in inputs))
        gradients = torch.autograd.grad(actual, inputs, seed.clone())
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, inputs, seed), rtol=1e-4, atol=1e-5)
