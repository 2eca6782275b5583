"""The layers of ingot.nn as plain formulas over named parameters, and a comparison of values and gradients."""

import math
import os

import torch
from torch.nn import functional

FULL = os.environ.get("INGOT_TEST_SIZE") == "full"


def randomized(module):
    """Biases start at 0 and norms at 1, which would hide their misuse."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_(0, parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 0.5)
    return module


def leaves(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def with_gradients(function, inputs, parameters=()):
    """The results, then the gradients of a fixed random sum of them."""
    results = leaves(function(*inputs))
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(result.shape, generator=generator).bfloat16().to(result) for result in results]
    wanted = [x for x in (*inputs, *parameters) if isinstance(x, torch.Tensor) and x.requires_grad]
    loss = sum((result * weight).sum() for result, weight in zip(results, weights))
    return [*results, *torch.autograd.grad(loss, wanted)]


def near(got, expected, tolerance=2e-5):
    """The tolerance is relative to each tensor's largest value."""
    assert len(got) == len(expected)
    for index, (a, b) in enumerate(zip(got, expected)):
        scale = max(b.abs().max().item(), 1.0) if b.numel() else 1.0
        torch.testing.assert_close(
            a.double(), b.double(), rtol=0, atol=tolerance * scale, msg=lambda text, i=index: f"tensor {i}: {text}"
        )


def widened(x):
    if not (isinstance(x, torch.Tensor) and x.is_floating_point()):
        return x
    return x.detach().double().requires_grad_(x.requires_grad)


def follows(function, formula, inputs, module=None, tolerance=2e-5):
    """Compares `function(*inputs)` with `formula(parameters, *inputs)` in float64, gradients included.

    At full size it does so for the function as one graph too, with fixed sizes and with dynamic ones.
    """
    module = function if module is None and isinstance(function, torch.nn.Module) else module
    named = {} if module is None else dict(module.named_parameters())
    wide = {name: widened(parameter) for name, parameter in named.items()}
    expected = with_gradients(lambda *args: formula(wide, *args), [widened(x) for x in inputs], wide.values())
    near(with_gradients(function, inputs, named.values()), expected, tolerance)
    for dynamic in (False, True) if FULL else ():
        torch.compiler.reset()
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=dynamic)
        near(with_gradients(compiled, inputs, named.values()), expected, tolerance)


def norm(x, weight, bias=None, eps=1e-5, zero_centered=False):
    x = x if bias is None else x - x.mean(-1, keepdim=True)
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (weight + zero_centered) + (
        0 if bias is None else bias
    )


def _gated(curve):
    return lambda x: curve(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


def gelu(x):
    return functional.gelu(x, approximate="tanh")


def _quick(x):
    return x * torch.sigmoid(1.702 * x)


def clamped_swiglu(x, limit=7.0, alpha=1.702):
    a, b = x.chunk(2, -1)
    return a.clamp(max=limit) * torch.sigmoid(alpha * a.clamp(max=limit)) * (b.clamp(-limit, limit) + 1)


ACTIVATIONS = {
    "gelu": gelu,
    "geglu": _gated(gelu),
    "glu": _gated(torch.sigmoid),
    "qgelu": _quick,
    "qgeglu": _gated(_quick),
    "relu": torch.relu,
    "reglu": _gated(torch.relu),
    "srelu": lambda x: x.relu().square(),
    "sreglu": _gated(lambda x: x.relu().square()),
    "silu": functional.silu,
    "swiglu": _gated(functional.silu),
    "clamped_swiglu": clamped_swiglu,
}


def within(parameters, prefix):
    return {name.removeprefix(prefix + "."): p for name, p in parameters.items() if name.startswith(prefix + ".")}


def first_norm(p, x, **options):
    return norm(x, p["layer_norm_weight"], p.get("layer_norm_bias"), **options)


def mlp(p, normed, activation=gelu):
    inner = activation(functional.linear(normed, p["fc1_weight"], p.get("fc1_bias")))
    return functional.linear(inner, p["fc2_weight"], p.get("fc2_bias"))


def rotated(x, angles, interleaved=False):
    """`x` is [tokens, heads, width], and `angles` has a row for each token. Each channel has its own angle."""
    width = angles.shape[-1]
    channel = torch.arange(width, device=x.device)
    partner = channel ^ 1 if interleaved else (channel + width // 2) % width
    angles = angles.reshape(-1, 1, width).double()
    turned = x[..., partner] * torch.where(partner > channel, -1, 1)
    return torch.cat([x[..., :width] * angles.cos() + turned * angles.sin(), x[..., width:]], -1)


def attended(q, k, v, window=(-1, -1), bottom_right=False, scale=None, bias=0, hidden=None, slopes=None):
    """One sequence, as [tokens, heads, width]."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[-1] ** -0.5) + bias
    seen = torch.ones(scores.shape, dtype=torch.bool, device=q.device)
    shift = len(k) - len(q) if bottom_right else 0
    seen = seen if window[0] < 0 else seen.triu(shift - window[0])
    seen = seen if window[1] < 0 else seen.tril(shift + window[1])
    seen = seen if hidden is None else seen & ~hidden
    if slopes is not None:
        gaps = torch.tensor([[abs(i + shift - j) for j in range(len(k))] for i in range(len(q))], device=q.device)
        scores = scores - slopes[:, None, None] * gaps
    weights = scores.exp() * seen
    weights = weights / weights.sum(-1, keepdim=True).clamp(min=math.ulp(1.0) ** 4)
    return torch.einsum("hqk,khd->qhd", weights, v).flatten(1)
