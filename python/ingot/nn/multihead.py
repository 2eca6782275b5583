"""The attention block of a `TransformerLayer`, with the parameter names and layouts of Transformer Engine's."""

from typing import Any

import torch
from torch import Tensor

from ingot.nn import chain, sequences
from ingot.nn.arguments import one_of
from ingot.nn.attention import DotProductAttention
from ingot.nn.base import Initializer, Layer
from ingot.nn.linear import LayerNormLinear, Linear
from ingot.nn.norms import LayerNorm, RMSNorm
from ingot.nn.rotary import apply_rotary_pos_emb

Angles = Tensor | tuple[Tensor, Tensor] | None


class _UnitLength(torch.nn.Module):
    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) + self.eps)).to(x.dtype)


def _head_norm(kind: str | None, width: int, eps: float, where: dict[str, Any]) -> torch.nn.Module | None:
    one_of("TransformerLayer", "qk_norm_type", kind, (None, "L2Normalization", "RMSNorm", "LayerNorm"))
    if kind is None or kind == "L2Normalization":
        return None if kind is None else _UnitLength(eps)
    return (RMSNorm if kind == "RMSNorm" else LayerNorm)(width, eps, **where)


class MultiheadAttention(Layer):
    """`norm` holds the options of the norm before it, if it has one, and `linear` those of every matmul."""

    def __init__(
        self, hidden_size: int, core: DotProductAttention, *, norm: dict[str, Any] | None, linear: dict[str, Any],
        init_method: Initializer | None, output_init_method: Initializer | None, fuse_qkv_params: bool,
        qkv_weight_interleaved: bool, rotary_pos_interleaved: bool, qk_norm_type: str | None, qk_norm_eps: float,
        qk_norm_before_rope: bool,
    ) -> None:  # fmt: skip
        super().__init__()
        self.heads, self.groups, self.width = core.num_attention_heads, core.num_gqa_groups, core.kv_channels[0]
        self.cross, self.input_layernorm = core.attention_type == "cross", norm is not None
        self.qkv_weight_interleaved = fuse_qkv_params and qkv_weight_interleaved
        self.rotary_pos_interleaved, self.qk_norm_before_rope = rotary_pos_interleaved, qk_norm_before_rope
        where = {"device": linear["device"], "params_dtype": linear["params_dtype"]}
        self.q_norm = _head_norm(qk_norm_type, self.width, qk_norm_eps, where)
        self.k_norm = _head_norm(qk_norm_type, self.width, qk_norm_eps, where)
        sizes = {"query": self.heads * self.width, "key": self.groups * self.width, "value": self.groups * self.width}

        def projection(names: tuple[str, ...], before: dict[str, Any] | None) -> torch.nn.Module:
            parts = {name: sizes[name] for name in names}
            options = dict(linear)
            options.update(init_method=init_method, parameters_split=None if fuse_qkv_params else parts)
            if before is None:
                return Linear(hidden_size, sum(parts.values()), **options)
            return LayerNormLinear(hidden_size, sum(parts.values()), **options, **before)

        if self.cross:
            self.layernorm_query = projection(("query",), norm)
            self.key_value = projection(("key", "value"), None)
        elif norm is None:
            self.qkv = projection(("query", "key", "value"), None)
        else:
            self.layernorm_qkv = projection(("query", "key", "value"), norm)
        self.core_attention = core
        self.proj = Linear(sizes["query"], hidden_size, init_method=output_init_method, **linear)

    def _by_head(self, mixed: list[Tensor], counts: list[int]) -> list[Tensor]:
        """Tensors of `counts` heads each, from as many tensors or from one that holds them all."""
        if len(mixed) == len(counts):
            return [x.unflatten(-1, (count, self.width)) for x, count in zip(mixed, counts)]
        if not self.qkv_weight_interleaved:
            return list(mixed[0].unflatten(-1, (sum(counts), self.width)).split(counts, -2))
        # Each group's queries, key and value lie together.
        shares = [count // self.groups for count in counts]
        grouped = mixed[0].unflatten(-1, (self.groups, sum(shares), self.width))
        return [part.flatten(-3, -2) for part in grouped.split(shares, -2)]

    def _rotated(self, x: Tensor, angles: Tensor, side: str, options: dict[str, Any]) -> Tensor:
        layout, starts = self.core_attention.qkv_format, None
        if layout == "thd":
            name = f"cu_seqlens_{side}"
            starts = sequences.starts_of(options[name], options[f"{name}_padded"], options["pad_between_seqs"])
        # The fused kernel has no gradient for angles that are being learned.
        fused = not (angles.requires_grad and torch.is_grad_enabled())
        return apply_rotary_pos_emb(x, angles, layout, None, self.rotary_pos_interleaved, fused, starts)

    def forward(
        self, x: Tensor, memory: Tensor | None, angles: Angles, fusion: dict[str, Any], options: dict[str, Any]
    ) -> chain.Results:
        """`fusion` goes to the norm's chain, and `options` to the core attention."""
        if self.cross:
            mixed, stream, normed = self.layernorm_query(x, _fusion=fusion)
            (q,) = self._by_head(mixed, [self.heads])
            k, v = self._by_head([self.key_value(memory)], [self.groups, self.groups])
        else:
            if self.input_layernorm:
                mixed, stream, normed = self.layernorm_qkv(x, _fusion=fusion)
            else:
                mixed, stream, normed = [self.qkv(x)], x, x
            q, k, v = self._by_head(mixed, [self.heads, self.groups, self.groups])
        if self.q_norm is not None and self.k_norm is not None and self.qk_norm_before_rope:
            q, k = self.q_norm(q), self.k_norm(k)
        if angles is not None:
            query_angles, key_angles = (angles, angles) if isinstance(angles, Tensor) else angles
            q, k = self._rotated(q, query_angles, "q", options), self._rotated(k, key_angles, "kv", options)
        if self.q_norm is not None and self.k_norm is not None and not self.qk_norm_before_rope:
            q, k = self.q_norm(q), self.k_norm(k)
        return chain.Results([self.proj(self.core_attention(q, k, v, **options))], stream, normed)
