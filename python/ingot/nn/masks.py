"""Which keys each query may see, and what is added to its scores."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ingot.nn.arguments import check_device, check_indices, one_of
from ingot.nn.sequences import Tokens

OWNER = "DotProductAttention"
Mask = Tensor | tuple[Tensor, Tensor] | None
Window = tuple[int, int] | None
_TYPES = (
    "no_mask", "padding", "causal", "padding_causal", "causal_bottom_right", "padding_causal_bottom_right", "arbitrary",
)  # fmt: skip


class Pattern(NamedTuple):
    """A query sees keys from `left` before its diagonal to `right` after it, where -1 is no limit."""

    name: str
    left: int
    right: int
    bottom_right: bool


def pattern(name: str, window: Window, bottom_right: bool | None) -> Pattern:
    name = name.replace(",", "_").replace("causal_padding", "padding_causal")
    one_of(OWNER, "attn_mask_type", name, _TYPES)
    causal = "causal" in name
    if window is not None and (isinstance(window, int) or len(window) != 2):
        raise TypeError(f"{OWNER}: expected window_size to be a pair (left, right), got {window!r}")
    left, right = (-1, -1) if window is None else window
    if left < -1 or right < -1 or (causal and right > 0) or (not causal and (left, right) == (-1, 0)):
        raise ValueError(f"{OWNER}: window_size {window} does not suit attn_mask_type={name!r}")
    aligned = "bottom_right" in name if causal else bottom_right is None or bottom_right
    if bottom_right is not None and bottom_right != aligned:
        raise ValueError(f"{OWNER}: bottom_right_diagonal={bottom_right} does not suit attn_mask_type={name!r}")
    return Pattern(name, left, 0 if causal else right, aligned)


def checked(
    q: Tensor, layout: str, seen: Pattern, mask: Mask, offsets: tuple[Tensor | None, ...]
) -> tuple[Tensor | None, Tensor | None]:
    """Refuses a mask or an offset that would have no effect. Gives the masks of the queries and of the keys."""
    names = "cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_q_padded", "cu_seqlens_kv_padded"
    for name, tensor in zip(names, offsets):
        if tensor is None:
            continue
        check_indices(OWNER, name, tensor, q)
        if layout != "thd" and ("padding" not in seen.name or "padded" in name):
            raise ValueError(f"{OWNER}: {name} has no use in {layout} with attn_mask_type={seen.name!r}")
        if offsets[0] is not None and (tensor.shape != offsets[0].shape or tensor.shape[0] < 2):
            expected = max(2, offsets[0].shape[0])
            raise ValueError(f"{OWNER}: expected {name} of {expected} entries, got {tensor.shape[0]}")
    if layout == "thd" and (offsets[0] is None or offsets[1] is None):
        raise ValueError(f'{OWNER}: qkv_format="thd" needs cu_seqlens_q and cu_seqlens_kv')
    if mask is None:
        if seen.name == "arbitrary":
            raise ValueError(f'{OWNER}: attn_mask_type="arbitrary" needs attention_mask')
        return None, None
    if layout == "thd" or not ("padding" in seen.name or seen.name == "arbitrary"):
        raise ValueError(f"{OWNER}: attention_mask has no use in {layout} with attn_mask_type={seen.name!r}")
    if offsets[0] is not None and offsets[1] is not None:
        raise ValueError(f"{OWNER} takes attention_mask or cu_seqlens, not both")
    pair = (mask, mask) if isinstance(mask, Tensor) else tuple(mask)
    if len(pair) != 2 or (seen.name == "arbitrary" and not isinstance(mask, Tensor)):
        raise ValueError(f"{OWNER}: expected attention_mask to be one tensor, or a pair of padding masks")
    for tensor in pair:
        check_device(OWNER, "attention_mask", tensor, q)
        if tensor.dtype != torch.bool:
            raise TypeError(f"{OWNER}: expected attention_mask of bool, got {tensor.dtype}")
    return pair[0], pair[1]


def given_bias(layout: str, kind: str, bias: Tensor | None, slopes: Tensor | None, scale: float) -> Tensor | None:
    """What the caller adds to the scaled scores."""
    one_of(OWNER, "core_attention_bias_type", kind, ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi"))
    if (bias is not None) != kind.endswith("scale_bias"):
        verb = "needs" if bias is None else "has no use for"
        raise ValueError(f"{OWNER}: core_attention_bias_type={kind!r} {verb} core_attention_bias")
    if slopes is not None and kind != "alibi":
        raise ValueError(f"{OWNER}: core_attention_bias_type={kind!r} has no use for alibi_slopes")
    if layout == "thd" and (bias is not None or (slopes is not None and slopes.dim() > 1)):
        name = "core_attention_bias" if slopes is None else "alibi_slopes for each sequence"
        raise NotImplementedError(f'{OWNER} does not support {name} with qkv_format="thd"')
    return bias * scale if bias is not None and kind == "pre_scale_bias" else bias


def distances(q: Tensor, k: Tensor, queries: Tokens | None, keys: Tokens | None, bottom_right: bool) -> Tensor:
    """How far each key lies after each query's diagonal, as [batch or 1, 1, queries, keys]."""
    if queries is None or keys is None:
        diagonal = torch.arange(q.shape[2], device=q.device) + (k.shape[2] - q.shape[2] if bottom_right else 0)
        return (torch.arange(k.shape[2], device=q.device) - diagonal[:, None])[None, None]
    diagonal = queries.position
    if bottom_right:
        diagonal = diagonal + (keys.lengths - queries.lengths)[queries.sequence]
    return keys.position[:, None, None, :] - diagonal[:, None, :, None]


def visible(
    seen: Pattern, distance: Tensor, queries: Tokens | None, keys: Tokens | None, hidden: Tensor | None
) -> Tensor | None:
    conditions = [] if hidden is None else [~hidden]
    if seen.left >= 0:
        conditions.append(distance >= -seen.left)
    if seen.right >= 0:
        conditions.append(distance <= seen.right)
    if queries is not None and keys is not None:
        own = queries.sequence.where(queries.real, -1)[:, None, :, None]
        conditions.append(own == keys.sequence.where(keys.real, -2)[:, None, None, :])
    if not conditions:
        return None
    allowed = conditions[0]
    for condition in conditions[1:]:
        allowed = allowed & condition
    return allowed


def alibi(distance: Tensor, slopes: Tensor | None, heads: int) -> Tensor:
    """By default the slopes fall geometrically. Heads past a power of two take every other slope of the next one."""
    if slopes is None:
        whole = 2 ** math.floor(math.log2(heads))
        head = torch.arange(heads, device=distance.device)
        slopes = torch.exp2(-8 / whole * torch.where(head < whole, head + 1.0, head - whole + 0.5))
    elif slopes.dim() not in (1, 2) or slopes.shape[-1] != heads:
        raise ValueError(f"{OWNER}: expected alibi_slopes of [{heads}] or [batch, {heads}], got {list(slopes.shape)}")
    return -slopes.float()[..., None, None] * distance.abs()
