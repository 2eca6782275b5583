"""The kernels of attention's backward ops, against autograd on the plain formula."""

import math

import pytest
import torch
from exporting import agree, compiled

import ingot
from ingot._compiler.kernels import attention, attention_backward


def formula(q, k, v, bias, diagonal, kept=1):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    score = q @ k.mT / math.sqrt(q.shape[-1]) + (0 if bias is None else bias)
    if diagonal is not None:
        score = score.masked_fill(torch.ones_like(score).tril(diagonal) == 0, -math.inf)
    return (score.softmax(-1) * kept) @ v


def tensors(device, dtype, q_len, k_len, heads, k_heads, width):
    sizes = (q_len, heads), (k_len, k_heads), (k_len, k_heads), (q_len, heads)
    return [torch.randn(2, n, h, width, device=device, dtype=dtype).transpose(1, 2) for n, h in sizes]


def expected(grad, inputs, *rest):
    wide = [x if x is None else x.double().requires_grad_() for x in inputs]
    found = torch.autograd.grad(formula(*wide, *rest), [x for x in wide if x is not None], grad.double())
    return [x.to(grad.dtype) for x in found]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-2), (torch.float64, 1e-9)])
def test_causal_grouped_heads_of_uneven_lengths(device, dtype, tolerance):
    q, k, v, grad = tensors(device, dtype, 70, 83, 4, 2, 24)
    with ingot.on_cpu():
        out, lse, *_, seed, offset, _ = attention.flash(q, k, v, 0.0, True)
        got = attention_backward.flash_backward(grad, q, k, v, out, lse, None, None, 70, 83, 0.0, True, seed, offset)
    agree(list(got), expected(grad, (q, k, v, None), 13), tolerance)


@pytest.mark.parametrize(
    ("q_len", "k_len", "causal"), [(192, 192, True), (150, 200, True), (70, 140, False), (1100, 1030, True)]
)
def test_blocks_that_need_no_mask(device, q_len, k_len, causal):
    q, k, v, grad = (x[:1] for x in tensors(device, torch.float16, q_len, k_len, 1, 1, 16))
    with ingot.on_cpu():
        out, lse, *_, seed, offset, _ = attention.cudnn(q, k, v, None, True, 0.0, causal)
        got = attention_backward.cudnn_backward(
            grad, q, k, v, out, lse, seed, offset, None, None, None, q_len, k_len, 0.0, causal
        )
    agree(list(got), expected(grad, (q, k, v, None), 0 if causal else None), 5e-3)


def test_dropout_is_drawn_again_and_a_bias_has_its_gradient(device, tmp_path):
    def step(grad, q, k, v, bias):
        out, lse, *state = torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, 0.25)
        return out, attention_backward.efficient_backward(grad, q, k, v, bias, out, lse, *state, 0.25, [True] * 4)

    q, k, v, grad = tensors(device, torch.float32, 40, 32, 2, 2, 32)
    bias = torch.randn(1, 2, 40, 32, device=device)
    package = compiled(step, (grad, q, k, v, bias), tmp_path, device, validate=False)

    def seeded(v):
        package.manual_seed(5)
        return package(grad, q, k, v, bias)

    # With the identity for values, the result is the weights themselves.
    kept = (seeded(torch.eye(32, device=device).repeat(2, 2, 1, 1))[0] != 0) / 0.75
    assert 0.2 < (kept == 0).float().mean() < 0.3
    agree(list(seeded(v)[1]), expected(grad, (q, k, v, bias), None, kept))
