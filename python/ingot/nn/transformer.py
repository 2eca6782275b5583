"""A whole Transformer layer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ingot.nn import chain
from ingot.nn.arguments import OVERLAP, TENSOR_PARALLEL, WARM_UP, Device, autocast, one_of, probability, refuse
from ingot.nn.attention import DotProductAttention
from ingot.nn.base import Initializer, Layer
from ingot.nn.linear import LayerNormMLP
from ingot.nn.masks import Mask, Window
from ingot.nn.multihead import Angles, MultiheadAttention
from ingot.nn.norms import LayerNorm, RMSNorm

_OWNER = "TransformerLayer"
_UNSUPPORTED = TENSOR_PARALLEL | WARM_UP | {
    "fuse_wgrad_accumulation": False, "set_parallel_mode": False, "softmax_type": "vanilla", "softcap": 0.0,
    # The other overlap options only refine this first one.
    "ub_tp_comm_overlap": False, "ub_overlap_ag": True, "ub_overlap_rs": True, "ub_overlap_rs_dgrad": False,
    "ub_bulk_dgrad": True, "ub_bulk_wgrad": True,
}  # fmt: skip
_UNSUPPORTED_IN_CALLS = {
    "inference_params": None, "fast_zero_fill": True, "softcap": 0.0, "thd_attention_policies": None,
    "thd_attention_policy_dispatch": "auto",
}  # fmt: skip


def _refuse_cross(**options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f'{_OWNER}: {name} is only for layer_type="decoder"')


class TransformerLayer(Layer):
    """Self-attention, cross-attention in a decoder, and an MLP, each with a norm before and a residual around it."""

    def __init__(
        self, hidden_size: int, ffn_hidden_size: int, num_attention_heads: int, num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5, hidden_dropout: float = 0.1, attention_dropout: float = 0.1,
        init_method: Initializer | None = None, output_layer_init_method: Initializer | None = None,
        layer_number: int | None = None, kv_channels: int | None = None, self_attn_mask_type: str = "causal",
        window_size: Window = None, *, bottom_right_diagonal: bool | None = None,
        enc_dec_attn_mask_type: str = "no_mask", enc_dec_bottom_right_diagonal: bool | None = None,
        enc_dec_window_size: Window = None, params_dtype: torch.dtype | None = None,
        apply_residual_connection_post_layernorm: bool = False, output_layernorm: bool = False,
        parallel_attention_mlp: bool = False, layer_type: str = "encoder", drop_path_rate: float = 0.0,
        fuse_qkv_params: bool = False, rotary_pos_interleaved: bool = False, zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True, bias: bool = True, activation: str = "gelu",
        activation_params: Mapping[str, Any] | None = None, normalization: str = "LayerNorm", device: Device = None,
        attn_input_format: str = "sbhd", name: str | None = None, qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6, qk_norm_before_rope: bool = False, **unsupported: Any,
    ) -> None:  # fmt: skip
        super().__init__()
        asked = {option: value for option, value in unsupported.items() if option not in OVERLAP or value}
        refuse(_OWNER, asked, _UNSUPPORTED)
        one_of(_OWNER, "layer_type", layer_type, ("encoder", "decoder"))
        one_of(_OWNER, "attn_input_format", attn_input_format, ("sbhd", "bshd", "thd"))
        decoder, post_norm = layer_type == "decoder", apply_residual_connection_post_layernorm
        if parallel_attention_mlp and (decoder or post_norm or output_layernorm):
            raise ValueError(
                f'{_OWNER}: parallel_attention_mlp does not go with layer_type="decoder", output_layernorm or '
                "apply_residual_connection_post_layernorm"
            )
        if drop_path_rate and attn_input_format == "thd":
            raise NotImplementedError(f'{_OWNER} does not support drop_path_rate with attn_input_format="thd"')
        if kv_channels is None and hidden_size < num_attention_heads:
            raise ValueError(f"{_OWNER}: hidden_size={hidden_size} is too small for {num_attention_heads} heads")
        if not decoder:
            _refuse_cross(
                enc_dec_attn_mask_type=None if enc_dec_attn_mask_type == "no_mask" else enc_dec_attn_mask_type,
                enc_dec_window_size=enc_dec_window_size, enc_dec_bottom_right_diagonal=enc_dec_bottom_right_diagonal,
            )  # fmt: skip
        self.hidden_size, self.kv_channels = hidden_size, kv_channels or hidden_size // num_attention_heads
        self.hidden_dropout = probability(_OWNER, "hidden_dropout", hidden_dropout)
        self.drop_path_rate = probability(_OWNER, "drop_path_rate", drop_path_rate)
        self.layer_type, self.attn_input_format = layer_type, attn_input_format
        self.apply_residual_connection_post_layernorm, self.output_layernorm = post_norm, output_layernorm
        self.parallel_attention_mlp, self.layer_number, self.name = parallel_attention_mlp, layer_number, name

        where: dict[str, Any] = {"params_dtype": params_dtype, "device": device}
        shape: dict[str, Any] = {"eps": layernorm_epsilon, "zero_centered_gamma": zero_centered_gamma}
        norm: dict[str, Any] = shape | {"normalization": normalization}

        def attention(kind: str, mask_type: str, window: Window, aligned: bool | None) -> MultiheadAttention:
            core = DotProductAttention(
                num_attention_heads, self.kv_channels, num_gqa_groups, attention_dropout, attn_input_format, mask_type,
                window, bottom_right_diagonal=aligned, layer_number=layer_number, attention_type=kind,
            )  # fmt: skip
            return MultiheadAttention(
                hidden_size, core, norm=None if output_layernorm and kind == "self" else norm,
                linear=where | {"bias": bias}, init_method=init_method, output_init_method=output_layer_init_method,
                fuse_qkv_params=fuse_qkv_params, qkv_weight_interleaved=qkv_weight_interleaved,
                rotary_pos_interleaved=rotary_pos_interleaved, qk_norm_type=qk_norm_type, qk_norm_eps=qk_norm_eps,
                qk_norm_before_rope=qk_norm_before_rope,
            )  # fmt: skip

        self.self_attention = attention("self", self_attn_mask_type, window_size, bottom_right_diagonal)
        if decoder:
            self.inter_attention = attention(
                "cross", enc_dec_attn_mask_type, enc_dec_window_size, enc_dec_bottom_right_diagonal
            )
        self.layernorm_mlp = LayerNormMLP(
            hidden_size, ffn_hidden_size, init_method=init_method, output_layer_init_method=output_layer_init_method,
            bias=bias, activation=activation, activation_params=activation_params, **norm, **where,
        )  # fmt: skip
        if output_layernorm:
            self.layernorm = (LayerNorm if normalization == "LayerNorm" else RMSNorm)(hidden_size, **shape, **where)

    def _dropped(self, x: Tensor, whole_samples: bool = True) -> Tensor:
        if self.training and self.hidden_dropout > 0:
            x = torch.nn.functional.dropout(x, self.hidden_dropout)
        if self.training and whole_samples and self.drop_path_rate > 0:
            shape = (1, x.shape[1], 1) if self.attn_input_format == "sbhd" else (x.shape[0], 1, 1)
            x = x * torch.nn.functional.dropout(x.new_ones(shape), self.drop_path_rate)
        return x

    def _fusion(self, addend: Tensor | None) -> dict[str, Any]:
        """Each block's residual is added by the next block's norm."""
        post_norm = self.apply_residual_connection_post_layernorm
        return {"addend": addend, "give_stream": not post_norm, "give_normed": post_norm}

    def _residual(self, results: chain.Results) -> Tensor:
        return results.normed if self.apply_residual_connection_post_layernorm else results.stream

    def _batched(self, name: str, x: Tensor) -> Tensor:
        ranks = (2,) if self.attn_input_format == "thd" else (2, 3)
        if x.dim() not in ranks or x.shape[-1] != self.hidden_size:
            axes = ", ".join(self.attn_input_format[:-2])
            raise ValueError(f"{_OWNER}: expected {name} of shape [{axes}, {self.hidden_size}], got {list(x.shape)}")
        x = autocast(x)
        return x if x.dim() == ranks[-1] else x.unsqueeze(self.attn_input_format.index("b"))

    def forward(
        self, hidden_states: Tensor, attention_mask: Mask = None, self_attn_mask_type: str | None = None,
        window_size: Window = None, *, bottom_right_diagonal: bool | None = None, encoder_output: Tensor | None = None,
        enc_dec_attn_mask: Mask = None, enc_dec_attn_mask_type: str | None = None, enc_dec_window_size: Window = None,
        enc_dec_bottom_right_diagonal: bool | None = None, is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False, rotary_pos_emb: Angles = None,
        core_attention_bias_type: str = "no_bias", core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None, cu_seqlens_q: Tensor | None = None, cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None, cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None, max_seqlen_kv: int | None = None, pad_between_seqs: bool | None = None,
        **unsupported: Any,
    ) -> Tensor:  # fmt: skip
        """The result has the shape of `hidden_states`. Outside "thd", an input with two axes is a batch of one.

        The `_kv` arguments describe `encoder_output`. Self-attention uses the `_q` ones for its keys too.
        """
        refuse(_OWNER, unsupported, _UNSUPPORTED_IN_CALLS)
        if self.layer_type == "encoder":
            _refuse_cross(
                encoder_output=encoder_output, enc_dec_attn_mask=enc_dec_attn_mask,
                enc_dec_attn_mask_type=enc_dec_attn_mask_type, enc_dec_window_size=enc_dec_window_size,
                enc_dec_bottom_right_diagonal=enc_dec_bottom_right_diagonal,
            )  # fmt: skip
        elif encoder_output is None:
            raise ValueError(f'{_OWNER}: layer_type="decoder" needs encoder_output')
        x = self._batched("hidden_states", hidden_states)
        shared = {
            "checkpoint_core_attention": checkpoint_core_attention, "core_attention_bias": core_attention_bias,
            "core_attention_bias_type": core_attention_bias_type, "alibi_slopes": alibi_slopes,
            "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_q_padded": cu_seqlens_q_padded, "max_seqlen_q": max_seqlen_q,
            "pad_between_seqs": pad_between_seqs,
        }  # fmt: skip
        own = shared | {
            "attention_mask": attention_mask, "attn_mask_type": self_attn_mask_type, "window_size": window_size,
            "bottom_right_diagonal": bottom_right_diagonal, "cu_seqlens_kv": cu_seqlens_q,
            "cu_seqlens_kv_padded": cu_seqlens_q_padded, "max_seqlen_kv": max_seqlen_q,
        }  # fmt: skip
        results = self.self_attention(x, None, rotary_pos_emb, self._fusion(None), own)
        branch, residual = results.outputs[0], self._residual(results)
        if self.parallel_attention_mlp:
            results = self.layernorm_mlp(residual, _fusion=self._fusion(None))
            return (results.stream + self._dropped(branch + results.outputs[0])).view(hidden_states.shape)

        branch = self._dropped(branch)
        if encoder_output is not None:
            cross = shared | {
                "attention_mask": enc_dec_attn_mask, "attn_mask_type": enc_dec_attn_mask_type,
                "window_size": enc_dec_window_size, "bottom_right_diagonal": enc_dec_bottom_right_diagonal,
                "cu_seqlens_kv": cu_seqlens_kv, "cu_seqlens_kv_padded": cu_seqlens_kv_padded,
                "max_seqlen_kv": max_seqlen_kv,
            }  # fmt: skip
            memory = self._batched("encoder_output", encoder_output)
            results = self.inter_attention(branch, memory, rotary_pos_emb, self._fusion(residual), cross)
            branch, residual = self._dropped(results.outputs[0], False), self._residual(results)
        results = self.layernorm_mlp(branch, _fusion=self._fusion(residual))
        out = self._residual(results) + self._dropped(results.outputs[0])
        out = self.layernorm(out) if self.output_layernorm else out
        return out if out.dim() == hidden_states.dim() else out.view(hidden_states.shape)
