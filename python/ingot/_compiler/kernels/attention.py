"""`scaled_dot_product_attention`, and the ops of PyTorch's back ends that it turns into."""

import math
from typing import Any

import torch
from torch import Tensor

from ingot._compiler.kernels.registry import decomposes
from ingot._compiler.kernels.sizes import Size, cdiv, known, require
from ingot._compiler.sizes.exprs import expr_of

aten = torch.ops.aten
MAX_HEAD = 256


def draw_seed(like: Tensor, dropout: float) -> Tensor | None:
    return torch.randint(2**62, (1,), device=like.device) if dropout > 0 else None


def _rank5(x: Tensor) -> Tensor:
    return x.flatten(0, -5) if x.dim() > 5 else x[(None,) * (5 - x.dim())]


def _by_formula(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, diagonal: Size, scale: float | None,
    rescored: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """For what the template does not take: float64, and heads that are very wide or of a dynamic width."""
    dtype = q.dtype
    q, k, v = (x.to(torch.promote_types(dtype, torch.float32)) for x in (q, k, v))
    if q.dim() > 2:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    score = q @ k.mT if rescored is None else rescored
    score = score * scale if scale is not None else score * q.new_full((), q.shape[-1]).clamp(min=1).rsqrt()
    if mask is not None:
        score = score.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else score + mask
    if diagonal is not None:
        last_key = torch.arange(q.shape[-2], device=q.device)[:, None] + diagonal
        score = score.masked_fill(torch.arange(k.shape[-2], device=q.device) > last_key, -math.inf)
    blind = (score == -math.inf).all(-1)
    weight = torch.dropout(score.softmax(-1).masked_fill(blind[..., None], 0), dropout, True)
    return (weight @ v).to(dtype), score.logsumexp(-1).masked_fill(blind, 0)


_library = torch.library.Library("ingot", "FRAGMENT")
# Its tensors are [outer, batch, head, position, channel]. Query i sees the keys up to i + diagonal, or all of them.
# `rescored` stands in place of q·k, and follows element by element from `scores` of that q and k, with 4 axes.
_library.define(
    "attend(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? seeds, float scale, float dropout, SymInt? diagonal,"
    " Tensor? rescored=None) -> (Tensor, Tensor)"
)
_library.define("scores(Tensor q, Tensor k) -> Tensor")


def _results(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:-1], v.shape[-1]), q.new_empty(q.shape[:-1], dtype=torch.float32)


def _eagerly(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seeds: Any,
    scale: float, dropout: float, diagonal: int | None, rescored: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return _by_formula(q, k, v, mask, dropout, diagonal, scale, rescored)


def products(q: Tensor, k: Tensor) -> Tensor:
    return q.float() @ k.float().repeat_interleave(q.shape[1] // k.shape[1], 1).mT


_library.impl("scores", products, "CompositeExplicitAutograd")
torch.library.register_fake(
    "ingot::scores", lambda q, k: q.new_empty(*q.shape[:3], k.shape[2], dtype=torch.float32), lib=_library
)
_library.impl("attend", _eagerly, "CompositeExplicitAutograd")
torch.library.register_fake("ingot::attend", _results, lib=_library)


def fits_template(q: Tensor, v: Tensor) -> bool:
    return q.dtype != torch.float64 and all(
        isinstance(n, int) and 0 < n <= MAX_HEAD for n in (q.shape[-1], v.shape[-1])
    )


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, diagonal: Size, scale: float | None,
    *, grouped: bool = True, heads_inside: bool | None = None, seeds: Tensor | None = None,
    rescored: Tensor | None = None,
) -> tuple[Tensor, Any]:  # fmt: skip
    """The result and each row's log-sum-exp. The result's layout follows `q` unless `heads_inside` says."""
    require(q.dtype == k.dtype == v.dtype, f"attention: expected one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    require(q.shape[-1] == k.shape[-1], "attention: expected queries and keys of the same width")
    require(k.shape[-2] == v.shape[-2], "attention: expected as many values as keys")
    own = 3 if grouped else 2
    if len({tuple(map(expr_of, x.shape[:-own])) for x in (q, k, v)}) > 1:
        lead = torch.broadcast_shapes(*(x.shape[:-own] for x in (q, k, v)))
        q, k, v = (x.expand(*lead, *x.shape[-own:]) for x in (q, k, v))
    if grouped:
        for x in (k, v):
            require(
                q.shape[-3] % x.shape[-3] == 0, "attention: expected a whole number of query heads for each key head"
            )
    if mask is not None:
        mask = mask.expand(*q.shape[:-1], k.shape[-2])

    if heads_inside is None:
        heads_inside = q.dim() == 4 and known(q.stride(2) > q.stride(1)) and known(q.stride(1) > 0)
    if heads_inside:
        out = q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[-1]).transpose(1, 2)
    else:
        out = q.new_empty(*q.shape[:-1], v.shape[-1])
    if known(math.prod(q.shape[:-1]) == 0):
        return out, q.new_empty(q.shape[:-1], dtype=torch.float32)
    if not fits_template(q, v):
        result, sums = _by_formula(q, k, v, mask, dropout, diagonal, scale)
        return out.copy_(result), sums

    attended, sums = torch.ops.ingot.attend(
        _rank5(q), _rank5(k), _rank5(v), None if mask is None else _rank5(mask),
        draw_seed(q, dropout) if seeds is None else seeds, q.shape[-1] ** -0.5 if scale is None else scale * 1.0,
        float(dropout), diagonal, None if rescored is None else _rank5(rescored),
    )  # fmt: skip
    return out.copy_(attended.reshape(out.shape)), sums.reshape(q.shape[:-1])


@decomposes(aten.scaled_dot_product_attention.default)
def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    return attention(query, key, value, attn_mask, dropout_p, 0 if is_causal else None, scale, grouped=enable_gqa)[0]


@decomposes(aten._scaled_dot_product_flash_attention_for_cpu.default)
def flash_for_cpu(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0.0, is_causal: bool = False,
    *, attn_mask: Tensor | None = None, scale: float | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    out, lse = attention(query, key, value, attn_mask, dropout_p, 0 if is_causal else None, scale)
    return out, lse.transpose(1, 2).contiguous().transpose(1, 2)


def _unused(like: Tensor, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
    """Stands for a result that only the back end's own backward pass could read."""
    return like.new_zeros(shape, dtype=dtype)


def _state(like: Tensor, seeds: Tensor | None, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
    """In place of the back end's random state, the seed, from which our backward kernels draw the same numbers."""
    return _unused(like, *shape, dtype=dtype) if seeds is None else seeds[0].expand(shape).contiguous().view(dtype)


@decomposes(aten._scaled_dot_product_flash_attention.default)
def flash(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0.0, is_causal: bool = False,
    return_debug_mask: bool = False, *, scale: float | None = None,
) -> Any:  # fmt: skip
    if return_debug_mask:
        return NotImplemented
    # Alone among the back ends, this one aligns the causal mask with the last key.
    diagonal = key.shape[2] - query.shape[2] if is_causal else None
    seeds = draw_seed(query, dropout_p)
    out, lse = attention(query, key, value, None, dropout_p, diagonal, scale, seeds=seeds)
    state = _state(query, seeds, 2, dtype=torch.uint64), _unused(query, dtype=torch.uint64)
    return out, lse, None, None, query.shape[2], key.shape[2], *state, query.new_empty(0)


@decomposes(aten._scaled_dot_product_efficient_attention.default)
def efficient(
    query: Tensor, key: Tensor, value: Tensor, attn_bias: Tensor | None, compute_log_sumexp: bool,
    dropout_p: float = 0.0, is_causal: bool = False, *, scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    diagonal, seeds = 0 if is_causal else None, draw_seed(query, dropout_p)
    out, lse = attention(
        query, key, value, attn_bias, dropout_p, diagonal, scale,
        heads_inside=True, seeds=seeds,
    )  # fmt: skip
    if compute_log_sumexp:
        lse = torch.constant_pad_nd(lse, [0, cdiv(query.shape[2], 32) * 32 - query.shape[2]], math.inf)
    else:
        lse = query.new_empty(*query.shape[:2], 0, dtype=torch.float32)
    return out, lse, _state(query, seeds), _unused(query)


@decomposes(aten._scaled_dot_product_cudnn_attention.default)
def cudnn(
    query: Tensor, key: Tensor, value: Tensor, attn_bias: Tensor | None, compute_log_sumexp: bool,
    dropout_p: float = 0.0, is_causal: bool = False, return_debug_mask: bool = False, *, scale: float | None = None,
) -> Any:  # fmt: skip
    if return_debug_mask:
        return NotImplemented
    diagonal, seeds = 0 if is_causal else None, draw_seed(query, dropout_p)
    out, lse = attention(query, key, value, attn_bias, dropout_p, diagonal, scale, seeds=seeds)
    lse = lse[..., None] if compute_log_sumexp else _unused(query, *query.shape[:3], 1, dtype=torch.float32)
    return out, lse, None, None, query.shape[2], key.shape[2], _state(query, seeds), _unused(query), None
