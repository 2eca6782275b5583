"""Unsloth's kernels, unedited, against plain PyTorch."""

import importlib
import importlib.util
import sys
import types

import pytest
import torch
from exporting import agree, compiled, dim
from torch.nn import functional

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("unsloth", "unsloth_zoo"))), reason="unsloth is not installed"
)
SIZES = ((1, 2), (3, 17), (2, 70))


@pytest.fixture
def kernels(monkeypatch, tmp_path):
    """Its packages' own code patches `transformers` for the whole process, so only the kernels' modules are run."""
    monkeypatch.setenv("UNSLOTH_ALLOW_CPU", "1")
    monkeypatch.setenv("UNSLOTH_COMPILE_LOCATION", str(tmp_path / "unsloth"))
    monkeypatch.setenv("UNSLOTH_IS_PRESENT", "1")
    for name in ("unsloth", "unsloth.kernels", "unsloth_zoo"):
        if name not in sys.modules:
            sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    sys.modules["unsloth_zoo"].DEVICE_TYPE = "cuda"
    return lambda name: importlib.import_module(f"unsloth.kernels.{name}")


def check(model, expected, make, folder, device, axes):
    shapes = tuple({0: dim("batch", high=8), axis: dim("length", 2, 512)} for axis in axes)
    package = compiled(model, make(2, 9), folder, device, shapes)
    for size in SIZES:
        given = make(*size)
        wanted = expected(*given)
        agree(package(*given), wanted)


def rotated(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos[: x.shape[2]] + torch.cat([-high, low], -1) * sin[: x.shape[2]]


def tables(device):
    angles = torch.randn(512, 8, device=device).repeat(1, 2)
    return angles.cos(), angles.sin()


def norm_of(width, device):
    return types.SimpleNamespace(
        weight=torch.randn(width, device=device), bias=torch.randn(width, device=device), eps=1e-5
    )


def test_gated_activations_and_norms(tmp_path, device, kernels):
    swiglu, geglu, rms, layer = map(kernels, ("swiglu", "geglu", "rms_layernorm", "layernorm"))
    norm = norm_of(48, device)
    layer_norm = torch.nn.LayerNorm(48, device=device).requires_grad_(False)
    layer_norm.weight.copy_(norm.weight), layer_norm.bias.copy_(norm.bias)

    def model(x, y):
        gated = (
            swiglu.swiglu_fg_kernel(x, y),
            geglu.geglu_exact_forward_kernel(x, y),
            geglu.geglu_approx_forward_kernel(x, y),
        )
        return (
            *gated,
            rms.fast_rms_layernorm(norm, x),
            rms.fast_rms_layernorm(norm, x, gemma=True),
            layer.fast_layernorm(layer_norm, x),
        )

    def expected(x, y):
        gated = functional.silu(x) * y, functional.gelu(x) * y, functional.gelu(x, approximate="tanh") * y
        return *gated, *(functional.rms_norm(x, [48], norm.weight + one, 1e-5) for one in (0, 1)), layer_norm(x)

    check(
        model,
        expected,
        lambda *size: tuple(torch.randn(*size, 48, device=device) for _ in "xy"),
        tmp_path,
        device,
        (1, 1),
    )


def test_rotary_embeddings(tmp_path, device, kernels):
    rope, fused, (cos, sin), norm = (
        kernels("rope_embedding"),
        kernels("qk_norm_rope"),
        tables(device),
        norm_of(16, device),
    )

    def model(q, k):
        plain = rope.fast_rope_embedding(q.transpose(1, 2).clone(), k.transpose(1, 2).clone(), cos, sin)
        return *plain, *fused.fast_qk_norm_rope(norm, norm, q, k, cos, sin)

    def expected(q, k):
        normed = (functional.rms_norm(x, [16], norm.weight, 1e-5) for x in (q, k))
        return tuple(rotated(x.transpose(1, 2), cos, sin) for x in (q, k, *normed))

    check(
        model,
        expected,
        lambda *size: tuple(torch.randn(*size, heads, 16, device=device) for heads in (4, 2)),
        tmp_path,
        device,
        (1, 1),
    )


def test_cross_entropy(tmp_path, device, kernels):
    loss = kernels("cross_entropy_loss").fast_cross_entropy_loss

    def make(*size):
        return torch.randn(*size, 100, device=device), torch.randint(100, size, device=device)

    def expected(logits, labels):
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    check(lambda logits, labels: loss(logits, labels), expected, make, tmp_path, device, (1, 1))
