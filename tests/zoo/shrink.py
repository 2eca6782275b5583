"""Makes a small config of any architecture of `transformers`, by the names of its fields."""

from __future__ import annotations

from typing import Any

VOCABULARY = 256
_LAYERS = (
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers num_blocks depth"
)
# Each of these fields is lowered to the number.
_LIMITS = {
    name: limit
    for limit, names in {
        1: "n_group topk_group first_k_dense_replace n_shared_experts n_groups mamba_n_groups num_dense_layers",
        2: f"{_LAYERS} num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts linear_num_key_heads",
        4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
        "num_key_value_heads num_kv_heads attention_heads num_experts num_local_experts n_routed_experts "
        "moe_num_experts linear_num_value_heads index_n_heads zero_expert_num",
        8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size mamba_n_heads "
        "mamba_num_heads",
        16: "head_dim d_kv d_head dim_head kv_channels v_head_dim kv_lora_rank q_lora_rank mamba_d_head "
        "mamba_head_dim linear_key_head_dim linear_value_head_dim index_head_dim sliding_window attention_chunk_size "
        "chunk_size mamba_chunk_size hidden_size_per_layer_input",
        32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size",
        64: "hidden_size n_embd d_model embed_dim emb_dim dim embedding_size embedding_dim word_embed_proj_dim "
        "lru_width attention_hidden_size projection_dim input_embedding_size output_embedding_size",
        128: "intermediate_size n_inner d_ff dff d_inner dim_ff ffn_dim encoder_ffn_dim decoder_ffn_dim "
        "ffn_hidden_size intermediate_size_mlp dense_intermediate_size mamba_d_ssm",
        VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
    }.items()
    for name in names.split()
}
# Some configs leave these out, though their models cannot run so.
_NEEDED = (
    "num_key_value_heads",
    "head_dim",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_shared_experts",
    "n_group",
    "topk_group",
)
# A config works these out from the others.
_DERIVED = ("qk_head_dim", "model_type", "transformers_version", "ignore_keys_at_rope_validation")


def _fields(config: Any, dropped: tuple[str, ...], shallow: bool) -> dict[str, Any]:
    fields = {k: v for k, v in vars(config).items() if not k.startswith("_") and k not in (*_DERIVED, *dropped)}
    depth = next((fields[name] for name in _LAYERS.split() if isinstance(fields.get(name), int)), None)
    for name, value in fields.items():
        if hasattr(value, "sub_configs"):
            fields[name] = type(value)(**_fields(value, dropped, shallow))
        elif type(value) is int and name.endswith(("token_id", "token_index", "pad_index")):
            fields[name] = value if value < VOCABULARY else 1
        elif type(value) is int and (shallow or name not in _LAYERS.split()):
            fields[name] = min(value, _LIMITS.get(name, value))
        elif shallow and isinstance(value, list) and len(value) == depth and name != "depths":
            # One entry for each layer. The two that stay are of different kinds.
            fields[name] = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
        if value is None and name in _NEEDED:
            fields[name] = _LIMITS[name]
    return fields


def attempts(kind: Any) -> list[Any]:
    """Functions that each make a small config. Fields depend on each other in many ways, so not all will serve."""
    ways = [((), True), (("head_dim", "layer_types"), True), ((), False)]
    plain = [lambda way=way: kind(**_fields(kind(), *way)) for way in ways]
    heads = [lambda width=width: kind(**_fields(kind(), (), True) | {"head_dim": width}) for width in (8, 32)]
    return plain + heads
