"""Attention in Transformer Engine's layouts and masks, on PyTorch's fastest kernel for each."""

from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from ingot._torch.tensors import assert_async
from ingot.nn import masks, sequences
from ingot.nn.arguments import TENSOR_PARALLEL, autocast, one_of, probability, refuse
from ingot.nn.base import Layer
from ingot.nn.masks import OWNER, Mask, Pattern, Window
from ingot.nn.sequences import Tokens

_UNSUPPORTED = TENSOR_PARALLEL | {
    "cp_group": None, "cp_global_ranks": None, "cp_stream": None, "cp_comm_type": "p2p", "softmax_type": "vanilla",
    "return_max_logit": False, "softcap": 0.0,
}  # fmt: skip
_UNSUPPORTED_IN_CALLS = {
    "inference_params": None, "fast_zero_fill": True, "fp8_output": False, "bf16_backward": False, "num_splits": 1,
    "softcap": 0.0, "score_mod": None, "score_mod_bprop": None, "score_mod_tensors": None,
    "score_mod_bprop_tensors": None,
}  # fmt: skip


def _unpacked(separate: tuple[Any, Any, Any], qkv: Tensor | None, kv: Tensor | None, dim: int) -> tuple[Tensor, ...]:
    one_of(OWNER, "qkv_interleave_dim", dim, (-3, -2))
    given = [tensor is not None for tensor in (*separate, qkv, kv)]
    if given == [True, True, True, False, False]:
        return separate
    packed, kept = (kv, separate[:1]) if qkv is None else (qkv, ())
    if packed is None or given not in ([False, False, False, True, False], [True, False, False, False, True]):
        raise ValueError(f"{OWNER} takes query, key and value layers; or qkv_layer alone; or query_layer and kv_layer")
    if packed.dim() < 4 or packed.shape[dim] != 3 - len(kept):
        name = "kv_layer" if kept else "qkv_layer"
        raise ValueError(f"{OWNER}: expected {name} with {3 - len(kept)} at axis {dim}, got {list(packed.shape)}")
    return *kept, *packed.unbind(dim)


def _padding(x: Tensor, mask: Tensor | None, offsets: Tensor | None) -> Tokens:
    """The tokens of `x`, which is [batch, heads, length, width]."""
    batch, length = x.shape[0], x.shape[2]
    if offsets is not None:
        if offsets.shape[0] != batch + 1:
            raise ValueError(f"{OWNER}: expected cu_seqlens of {batch + 1} entries, got {offsets.shape[0]}")
        return sequences.leading(length, sequences.lengths_of(offsets))
    if mask is None:
        raise ValueError(f"{OWNER}: a padding mask type needs attention_mask, or cu_seqlens_q and cu_seqlens_kv")
    if tuple(mask.shape) != (batch, 1, 1, length):
        raise ValueError(f"{OWNER}: expected attention_mask of shape {[batch, 1, 1, length]}, got {list(mask.shape)}")
    return sequences.padded(~mask[:, 0, 0])


def _spread(x: Tensor, starts: Tensor, longest: int) -> Tensor:
    """Packed sequences as rows of `longest` tokens. A short row runs on into its neighbours, which count as padding."""
    return x[(starts[:-1, None] + torch.arange(longest, device=x.device)) % x.shape[0]].transpose(1, 2)


def _bounded(side: str, longest: int, lengths: Tensor) -> Tokens:
    """Fails on a sequence longer than the caller promised. Only the CPU can say how long without a wait."""
    if lengths.is_cuda:
        assert_async((lengths <= longest).all(), f"{OWNER}: a sequence is longer than max_seqlen_{side}")
    try:
        # The look-up changes nothing, but no compiler drops its check.
        return sequences.leading(longest, torch.arange(longest + 1, device=lengths.device)[lengths])
    except IndexError:
        raise IndexError(
            f"{OWNER}: expected max_seqlen_{side} of at least {int(lengths.max())}, the longest sequence in "
            f"cu_seqlens_{side}, got {longest}"
        ) from None


class DotProductAttention(Layer):
    """`softmax(q @ k.T * softmax_scale + bias) @ v`, with the heads joined into one axis. A true mask entry hides."""

    def __init__(
        self, num_attention_heads: int, kv_channels: int | tuple[int, int], num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0, qkv_format: str = "sbhd", attn_mask_type: str = "causal",
        window_size: Window = None, *, bottom_right_diagonal: bool | None = None, layer_number: int | None = None,
        attention_type: str = "self", softmax_scale: float | None = None, name: str | None = None, **unsupported: Any,
    ) -> None:  # fmt: skip
        super().__init__()
        refuse(OWNER, unsupported, _UNSUPPORTED)
        one_of(OWNER, "qkv_format", qkv_format, sequences.FORMATS)
        one_of(OWNER, "attention_type", attention_type, ("self", "cross"))
        masks.pattern(attn_mask_type, window_size, bottom_right_diagonal)
        groups = num_attention_heads if num_gqa_groups is None else num_gqa_groups
        if groups <= 0 or num_attention_heads % groups:
            raise ValueError(f"{OWNER}: expected num_gqa_groups to divide {num_attention_heads} heads, got {groups}")
        self.num_attention_heads, self.num_gqa_groups = num_attention_heads, groups
        self.kv_channels = (kv_channels, kv_channels) if isinstance(kv_channels, int) else tuple(kv_channels)
        self.attention_dropout = probability(OWNER, "attention_dropout", attention_dropout)
        self.qkv_format, self.attn_mask_type, self.attention_type = qkv_format, attn_mask_type, attention_type
        self.window_size, self.bottom_right_diagonal = window_size, bottom_right_diagonal
        self.softmax_scale = self.kv_channels[0] ** -0.5 if softmax_scale is None else softmax_scale
        self.layer_number, self.name = layer_number, name

    def _check(self, q: Tensor, k: Tensor, v: Tensor, layout: str) -> None:
        one_of(OWNER, "qkv_format", layout, sequences.FORMATS)
        width, value_width = self.kv_channels
        fits = q.dim() == k.dim() == v.dim() == len(layout) and k.shape[:-1] == v.shape[:-1]
        fits = fits and (q.shape[-1], k.shape[-1], v.shape[-1]) == (width, width, value_width)
        # Tensor parallelism may hand a rank its share of the heads.
        fits = fits and q.shape[-2] * self.num_gqa_groups == k.shape[-2] * self.num_attention_heads
        fits = fits and q.shape[-2] > 0 and self.num_attention_heads % q.shape[-2] == 0
        if not (fits and (layout == "thd" or q.shape[layout.index("b")] == k.shape[layout.index("b")])):
            raise ValueError(
                f"{OWNER}: expected {layout} tensors with {self.num_attention_heads} query heads and "
                f"{self.num_gqa_groups} key heads of width {width}, and values of width {value_width}; "
                f"got shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
            )

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, seen: Pattern, queries: Tokens | None, keys: Tokens | None,
        hidden: Tensor | None, bias: Tensor | None, alibi: bool, slopes: Tensor | None, padded_at_end: bool,
    ) -> Tensor:  # fmt: skip
        """On [batch, heads, length, width]. A query that sees no key gives 0."""
        attend = torch.nn.functional.scaled_dot_product_attention
        dropout, repeats = self.attention_dropout if self.training else 0.0, q.shape[1] // k.shape[1]
        causal = seen.right == 0
        simple = hidden is None and bias is None and not alibi and seen.left < 0 and seen.right <= 0
        if queries is None:
            simple = simple and not (causal and seen.bottom_right and q.shape[2] != k.shape[2])
        else:
            # No real query looks far enough ahead to see the padding.
            simple = simple and causal and padded_at_end
        if simple:
            grouped = self.num_gqa_groups != self.num_attention_heads
            out = attend(q, k, v, None, dropout, causal, scale=self.softmax_scale, enable_gqa=grouped)
            return out if queries is None else out.masked_fill(~queries.real[:, None, :, None], 0)

        distance = masks.distances(q, k, queries, keys, seen.bottom_right)
        if alibi:
            bias = masks.alibi(distance, slopes, q.shape[1])
        mask = bias = None if bias is None else bias.to(q.dtype)
        allowed, blind = masks.visible(seen, distance, queries, keys, hidden), None
        if allowed is not None:
            # Some kernels answer a row without keys with NaN, so it sees all and is cleared afterwards.
            blind = ~allowed.any(-1, keepdim=True)
            mask = allowed | blind if bias is None else bias.where(allowed | blind, -torch.inf)
        if repeats > 1:
            # The GPU's kernel for masks does not share keys between heads.
            k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
        out = attend(q, k, v, mask, dropout, scale=self.softmax_scale)
        return out if blind is None else out.masked_fill(blind, 0)

    def forward(
        self, query_layer: Tensor | None = None, key_layer: Tensor | None = None, value_layer: Tensor | None = None,
        attention_mask: Mask = None, qkv_format: str | None = None, cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None, cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None, max_seqlen_q: int | None = None, max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None, window_size: Window = None, *, bottom_right_diagonal: bool | None = None,
        checkpoint_core_attention: bool = False, core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None, alibi_slopes: Tensor | None = None,
        pad_between_seqs: bool | None = None, qkv_layer: Tensor | None = None, kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3, **unsupported: Any,
    ) -> Tensor:  # fmt: skip
        refuse(OWNER, unsupported, _UNSUPPORTED_IN_CALLS)
        layout = self.qkv_format if qkv_format is None else qkv_format
        given = _unpacked((query_layer, key_layer, value_layer), qkv_layer, kv_layer, qkv_interleave_dim)
        q, k, v = [autocast(tensor) for tensor in given]
        self._check(q, k, v, layout)
        seen = masks.pattern(
            self.attn_mask_type if attn_mask_type is None else attn_mask_type,
            self.window_size if window_size is None else window_size,
            self.bottom_right_diagonal if bottom_right_diagonal is None else bottom_right_diagonal,
        )
        offsets = cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded
        pair = masks.checked(q, layout, seen, attention_mask, offsets)
        bias = masks.given_bias(layout, core_attention_bias_type, core_attention_bias, alibi_slopes, self.softmax_scale)
        hidden = pair[0] if seen.name == "arbitrary" else None
        same = cu_seqlens_q is not None and cu_seqlens_q is cu_seqlens_kv

        queries = keys = places = None
        if layout == "thd":
            assert cu_seqlens_q is not None and cu_seqlens_kv is not None
            lengths, key_lengths = sequences.lengths_of(cu_seqlens_q), sequences.lengths_of(cu_seqlens_kv)
            starts = sequences.starts_of(cu_seqlens_q, cu_seqlens_q_padded, pad_between_seqs)
            key_starts = sequences.starts_of(cu_seqlens_kv, cu_seqlens_kv_padded, pad_between_seqs)
            queries = sequences.packed(q.shape[0], starts, lengths)
            if max_seqlen_q is None or max_seqlen_kv is None:
                keys, same = sequences.packed(k.shape[0], key_starts, key_lengths), False
                q, k, v = [x[None].transpose(1, 2) for x in (q, k, v)]
            else:
                places, queries = queries, _bounded("q", max_seqlen_q, lengths)
                keys = _bounded("kv", max_seqlen_kv, key_lengths)
                q = _spread(q, starts, max_seqlen_q)
                k, v = _spread(k, key_starts, max_seqlen_kv), _spread(v, key_starts, max_seqlen_kv)
        else:
            q, k, v = [x.permute(1, 2, 0, 3) if layout == "sbhd" else x.transpose(1, 2) for x in (q, k, v)]
            for name, longest, x in (("max_seqlen_q", max_seqlen_q, q), ("max_seqlen_kv", max_seqlen_kv, k)):
                if longest is not None and longest > x.shape[2]:
                    raise ValueError(f"{OWNER}: expected {name} of at most {x.shape[2]} in {layout}, got {longest}")
            if "padding" in seen.name:
                queries, keys = _padding(q, pair[0], cu_seqlens_q), _padding(k, pair[1], cu_seqlens_kv)

        alibi = core_attention_bias_type == "alibi"
        arguments = q, k, v, seen, queries, keys, hidden, bias, alibi, alibi_slopes, same
        if checkpoint_core_attention and torch.is_grad_enabled():
            out = torch.utils.checkpoint.checkpoint(self._attend, *arguments, use_reentrant=False)
        else:
            out = self._attend(*arguments)
        out = out.permute(2, 0, 1, 3) if layout == "sbhd" else out.transpose(1, 2)
        if places is not None:
            real = places.real[0]
            out = out[places.sequence[0], places.position[0].where(real, 0)].where(real[:, None, None], 0)
        elif layout == "thd":
            out = out[0]
        return out.flatten(-2)
