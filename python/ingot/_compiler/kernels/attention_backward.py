"""The backward ops of PyTorch's attention back ends. They read the seed that our forward ops give, not PyTorch's."""

import math
from typing import Any

import torch
from torch import Tensor

from ingot._compiler.kernels.attention import MAX_HEAD
from ingot._compiler.kernels.flash_backward import run_flash_backward
from ingot._compiler.kernels.registry import decomposes
from ingot._compiler.kernels.sizes import Size, accumulator, require

aten = torch.ops.aten


def _by_formula(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, lse: Tensor, delta: Tensor,
    scale: float, diagonal: Size,
) -> list[Tensor]:  # fmt: skip
    dtype, heads = q.dtype, k.shape[1]
    grad, q, k, v = (x.to(delta.dtype) for x in (grad, q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // heads, 1) for x in (k, v))
    weight = (q @ k.mT * scale + (0 if mask is None else mask) - lse[..., None]).exp()
    weight = weight if diagonal is None else weight.tril(diagonal)
    change = weight * (grad @ v.mT - delta[..., None])
    dk, dv = (x.unflatten(1, (heads, -1)).sum(2) for x in (change.mT @ q * scale, weight.mT @ grad))
    return [x.to(dtype) for x in (change @ k * scale, dk, dv, change)]


def _gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor, lse: Tensor,
    dropout: float, seed: Tensor | None, diagonal: Size, scale: float | None, *, of_mask: bool = False,
) -> Any:  # fmt: skip
    """Those of the queries, the keys, the values and, if asked, the mask."""
    wide = accumulator(q.dtype)
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale * 1.0
    if mask is not None:
        mask = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
        mask = mask.expand(*q.shape[:-1], k.shape[2])
    if wide == torch.float64 or not all(isinstance(n, int) and 0 < n <= MAX_HEAD for n in (q.shape[3], v.shape[3])):
        require(dropout == 0, f"attention's gradient with dropout needs heads of at most {MAX_HEAD}, and no float64")
        delta = (out.to(wide) * grad.to(wide)).sum(-1)
        return _by_formula(grad, q, k, v, mask, lse.to(wide), delta, scale, diagonal)
    seeds = None if seed is None or dropout == 0 else seed.view(torch.int64).reshape(-1)[:1]
    return run_flash_backward(
        grad, q, k, v, mask, out, lse,
        scale=scale, dropout=float(dropout), seeds=seeds, diagonal=diagonal, of_mask=of_mask,
    )  # fmt: skip


@decomposes(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def flash_for_cpu_backward(
    grad_out: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, logsumexp: Tensor, dropout_p: float,
    is_causal: bool, *, attn_mask: Tensor | None = None, scale: float | None = None,
) -> Any:  # fmt: skip
    require(dropout_p == 0, "attention: the CPU's back end has no dropout")
    diagonal = 0 if is_causal else None
    return tuple(_gradients(grad_out, query, key, value, attn_mask, out, logsumexp, 0, None, diagonal, scale)[:3])


@decomposes(aten._scaled_dot_product_flash_attention_backward.default)
def flash_backward(
    grad_out: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, logsumexp: Tensor, cum_seq_q: Any,
    cum_seq_k: Any, max_q: Size, max_k: Size, dropout_p: float, is_causal: bool, philox_seed: Tensor,
    philox_offset: Tensor, *, scale: float | None = None,
) -> Any:  # fmt: skip
    diagonal = key.shape[2] - query.shape[2] if is_causal else None
    found = _gradients(grad_out, query, key, value, None, out, logsumexp, dropout_p, philox_seed, diagonal, scale)
    return tuple(found[:3])


@decomposes(aten._scaled_dot_product_efficient_attention_backward.default)
def efficient_backward(
    grad_out_: Tensor, query: Tensor, key: Tensor, value: Tensor, attn_bias: Tensor | None, out: Tensor,
    logsumexp: Tensor, philox_seed: Tensor, philox_offset: Tensor, dropout_p: float, grad_input_mask: list[bool],
    is_causal: bool = False, *, scale: float | None = None,
) -> Any:  # fmt: skip
    of_mask = attn_bias is not None and grad_input_mask[3]
    lse, diagonal = logsumexp[..., : query.shape[2]], 0 if is_causal else None
    found = _gradients(
        grad_out_, query, key, value, attn_bias, out, lse, dropout_p, philox_seed, diagonal, scale, of_mask=of_mask
    )
    return *found[:3], found[3].sum_to_size(attn_bias.shape) if attn_bias is not None and of_mask else None


@decomposes(aten._scaled_dot_product_cudnn_attention_backward.default)
def cudnn_backward(
    grad_out: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, logsumexp: Tensor, philox_seed: Tensor,
    philox_offset: Tensor, attn_bias: Tensor | None, cum_seq_q: Any, cum_seq_k: Any, max_q: Size, max_k: Size,
    dropout_p: float, is_causal: bool, *, scale: float | None = None,
) -> Any:  # fmt: skip
    lse, diagonal = logsumexp.reshape(query.shape[:3]), 0 if is_causal else None
    found = _gradients(grad_out, query, key, value, attn_bias, out, lse, dropout_p, philox_seed, diagonal, scale)
    return tuple(found[:3])
