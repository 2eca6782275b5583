"""The attention and the masks of an exported model, through the interfaces that `transformers` has for them.

The model says which keys a query sees, by a function of their positions. Where those are the last few up to the
query, or all of an encoder's, a kernel reads just that band of the cache. Any other mask is applied to all of it.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from ingot._torch.dispatch import DisableTorchFunction, disable_current_modes
from ingot.errors import ExportError
from ingot.lm._cache import Place
from ingot.ops import _attention as paged
from ingot.ops._arguments import fixed

NAME = "ingot"
_WIDEST_TEMPLATE = 256
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_SAMPLED_QUERIES = 64
# To join the parts of a row takes a launch in every step, which should cost about what reading so many keys does.
_UNSPLIT_KEYS = 1024


@dataclasses.dataclass(frozen=True)
class _Band:
    """Causal: the `window` keys that end at the query, or all up to it. Otherwise all keys, less any padding."""

    causal: bool
    window: int | None = None
    padded: bool = False


@dataclasses.dataclass
class _Call:
    place: Place
    max_length: int
    source_lengths: Tensor | None
    # By the id of each mask that the model was given: that mask, the same as booleans, and its band if it is one.
    masks: dict[int, tuple[Tensor, Tensor, _Band | None]] = dataclasses.field(default_factory=dict)


_CALL: contextvars.ContextVar[_Call] = contextvars.ContextVar("ingot.lm")


@contextlib.contextmanager
def attending(place: Place, max_length: int, source_lengths: Tensor | None) -> Iterator[None]:
    token = _CALL.set(_Call(place, max_length, source_lengths))
    try:
        yield
    finally:
        _CALL.reset(token)


def _band_of(sees: Callable[..., Tensor], length: int, *, padded: bool) -> _Band | None:
    with DisableTorchFunction(), disable_current_modes():
        key = torch.arange(length, device="cpu")[None]
        spread = torch.linspace(0, length - 1, _SAMPLED_QUERIES, dtype=torch.float64, device="cpu").long()
        query = torch.cat([key[0, :_SAMPLED_QUERIES], spread])[:, None]
        try:
            # A function that looks at the row or the head fails on these.
            seen = sees(object(), object(), query, key).expand(len(query), length)
        except (TypeError, IndexError, RuntimeError):
            return None
        if seen.all():
            return _Band(causal=False, padded=padded)
        window = int(seen[-1].sum())
        is_band = torch.equal(seen, (key <= query) & (key > query - window))
    return _Band(causal=True, window=window if window < length else None) if is_band else None


def _mask(
    batch_size: int, q_length: int, kv_length: int, mask_function: Callable[..., Tensor], dtype: torch.dtype,
    device: torch.device, q_offset: Any = 0, attention_mask: Tensor | None = None, **others: Any,
) -> Tensor:  # fmt: skip
    """It is added to the scores, as models with an attention of their own expect. A band's is never computed."""
    call = _CALL.get()
    row, query, key = (torch.arange(size, device=device) for size in (batch_size, q_length, kv_length))
    query = (query[None] + q_offset)[:, None, :, None]
    seen = mask_function(row[:, None, None, None], row.new_zeros(1, 1, 1, 1), query, key[None, None, None])
    if attention_mask is not None:
        seen = seen & attention_mask[:, None, None, :]
    seen = seen.expand(batch_size, 1, q_length, kv_length)
    added = torch.where(seen, 0.0, torch.finfo(dtype).min).to(dtype)
    call.masks[id(added)] = added, seen, _band_of(mask_function, call.max_length, padded=attention_mask is not None)
    return added


def _one_query(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, window: int | None, bias: Tensor | None, scale: float, cap: Any
) -> tuple[Tensor, Tensor]:
    """Each row's cache is one page. The grid is fixed, and the kernel reads the lengths on the device."""
    rows, heads, _, width = q.shape
    out, lse = q.new_empty(rows, heads, width), q.new_empty(rows, heads, dtype=torch.float32)
    keys = min(window or fixed(k.shape[2]), fixed(k.shape[2]))
    most = fixed(paged.spare_places(k.shape[1], keys)) if keys > _UNSPLIT_KEYS else 1
    paged.attend(
        q[:, :, 0], k.transpose(1, 2), v.transpose(1, 2), (None, None, lengths), out, lse,
        spare=rows * (most - 1) if most > 1 else 0, window=window - 1 if window else -1, scale=scale, cap=cap,
        v_scale=1.0, bias=None if bias is None else bias.expand(rows, heads, 1, k.shape[2])[:, :, 0],
    )  # fmt: skip
    return out[:, :, None], lse[:, :, None] * math.log(2)


def _by_scores(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, cap: Any) -> tuple[Tensor, Tensor]:
    """For what the template cannot do. It holds all the scores in memory."""
    heads, count = q.shape[1:3]
    grouped = q.unflatten(1, (k.shape[1], -1)).flatten(2, 3)
    scores = (grouped @ k.mT).unflatten(2, (heads // k.shape[1], count)).flatten(1, 2)
    scores = scores.to(torch.promote_types(q.dtype, torch.float32)) * scale
    scores = scores if cap is None else torch.tanh(scores / cap) * cap
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights = scores.softmax(-1).to(q.dtype).unflatten(1, (k.shape[1], -1)).flatten(2, 3)
    return (weights @ v).unflatten(2, (heads // k.shape[1], count)).flatten(1, 2), scores.logsumexp(-1)


def _many_queries(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    band: _Band | None,
    bias: Tensor | None,
    scale: float,
    cap: Any,
) -> tuple[Tensor, Tensor]:
    place, diagonal = _CALL.get().place, None
    by_template = cap is None and q.dtype in _DTYPES and max(q.shape[3], v.shape[3]) <= _WIDEST_TEMPLATE
    if band and not band.causal and not band.padded:
        mask = None
    if band and band.causal and not place.on_device:
        first = torch.sym_max(place.start - band.window + 1, 0) if band.window else 0
        k, v = (x.narrow(2, first, place.visible - first) for x in (k, v))
        mask, bias = (None if x is None else x.narrow(3, first, place.visible - first) for x in (mask, bias))
        if by_template:
            mask, diagonal = mask if band.window else None, place.start - first
    if bias is not None and mask is not None:
        bias = torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else bias + mask
    mask = mask if bias is None else bias
    if not by_template:
        return _by_scores(q, k, v, mask, scale, cap)
    mask = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])[None]
    out, lse = torch.ops.ingot.attend(q[None], k[None], v[None], mask, None, scale, 0.0, diagonal)
    return out[0], lse[0]


def _attend(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None,
    dropout: float = 0.0, scaling: float | None = None, softcap: float | None = None, s_aux: Tensor | None = None,
    position_bias: Tensor | None = None, **others: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """Takes [row, head, position, channel], and gives the positions before the heads. `s_aux` is each head's sink."""
    if sparse := [name for name in ("indices", "block_indices") if others.get(name) is not None]:
        raise ExportError(f"{type(module).__name__} picks its keys by `{sparse[0]}`, which the loop cannot serve")
    call = _CALL.get()
    _, mask, band = call.masks.get(id(attention_mask), (None, attention_mask, None))
    scale = query.shape[3] ** -0.5 if scaling is None else float(scaling)
    fits = query.dtype == key.dtype and query.dtype in _DTYPES and query.shape[3] == value.shape[3] <= paged.MAX_HEAD
    lengths = None
    if band and fits and call.place.on_device:
        lengths = call.place.start[:, 0] + 1 if band.causal else call.source_lengths if band.padded else None
    if band and lengths is not None:
        out, lse = _one_query(query, key, value, lengths.contiguous(), band.window, position_bias, scale, softcap)
    else:
        out, lse = _many_queries(query, key, value, mask, band, position_bias, scale, softcap)
    if s_aux is not None:
        out = (out * torch.sigmoid(lse - s_aux.reshape(-1, 1))[..., None]).to(out.dtype)
    # `contiguous` would ask whether there is one query, and so cost a variant.
    return out.transpose(1, 2).clone(memory_format=torch.contiguous_format), None


transformers.AttentionInterface.register(NAME, _attend)
transformers.AttentionMaskInterface.register(NAME, _mask)
