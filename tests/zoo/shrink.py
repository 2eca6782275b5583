"""Makes a small config of any architecture of `transformers`, by the names of its fields."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

VOCABULARY = 256
# Gives the most that each field of a config may be.
Limits = Callable[[dict[str, Any]], dict[str, int]]
_LAYERS = (
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers num_blocks depth"
)
_HEADS = "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads attention_heads"
_WIDTHS = "hidden_size n_embd d_model embed_dim emb_dim dim"
_VOCABULARIES = "vocab_size vocab_size_per_layer_input decoder_vocab_size"
# Each of these fields is lowered to the number.
_LIMITS = {
    name: limit
    for limit, names in {
        1: "n_group topk_group first_k_dense_replace n_shared_experts n_groups mamba_n_groups num_dense_layers "
        "depth_coefficient",
        2: f"{_LAYERS} num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts linear_num_key_heads",
        4: f"{_HEADS} num_key_value_heads num_kv_heads num_experts num_local_experts n_routed_experts "
        "moe_num_experts linear_num_value_heads index_n_heads zero_expert_num",
        8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size mamba_n_heads "
        "mamba_num_heads num_queries",
        16: "head_dim d_kv d_head dim_head kv_channels v_head_dim kv_lora_rank q_lora_rank mamba_d_head "
        "mamba_head_dim linear_key_head_dim linear_value_head_dim index_head_dim sliding_window attention_chunk_size "
        "chunk_size mamba_chunk_size hidden_size_per_layer_input",
        32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size",
        64: f"{_WIDTHS} embedding_size embedding_dim word_embed_proj_dim "
        "lru_width attention_hidden_size projection_dim input_embedding_size output_embedding_size",
        128: "intermediate_size n_inner d_ff dff d_inner dim_ff ffn_dim encoder_ffn_dim decoder_ffn_dim "
        "ffn_hidden_size intermediate_size_mlp dense_intermediate_size mamba_d_ssm",
        224: "image_size",
        512: "context_length",
        VOCABULARY: _VOCABULARIES,
    }.items()
    for name in names.split()
}
# These have no bearing on a model's other sizes.
_FREE = {
    name: limit
    for name, limit in _LIMITS.items()
    if limit in (1, 2, 32, 128, VOCABULARY) or name.endswith(("experts", "expert_num", "queries"))
} | {"entity_vocab_size": VOCABULARY}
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


def _whole_heads(fields: dict[str, Any]) -> dict[str, int]:
    """Two heads of the width that they had, on which a rotary embedding's sections depend."""
    heads, width = (next((fields[n] for n in names.split() if n in fields), None) for names in (_HEADS, _WIDTHS))
    if type(heads) is not int or type(width) is not int:
        return _FREE
    return (
        _FREE
        | dict.fromkeys([*_HEADS.split(), "num_key_value_heads"], 2)
        | dict.fromkeys(_WIDTHS.split(), 2 * width // heads)
    )


def _fields(config: Any, limits: Limits, dropped: tuple[str, ...] = ()) -> dict[str, Any]:
    fields = {k: v for k, v in vars(config).items() if not k.startswith("_") and k not in (*_DERIVED, *dropped)}
    depth = next((fields[name] for name in _LAYERS.split() if isinstance(fields.get(name), int)), None)
    most = limits(fields)
    for name, value in fields.items():
        if hasattr(value, "sub_configs"):
            fields[name] = type(value)(**_fields(value, limits, dropped))
        elif type(value) is int and name.endswith(("token_id", "token_index", "pad_index")):
            fields[name] = value if value < most.get("vocab_size", value + 1) else 1
        elif type(value) is int and name == "max_position_embeddings":
            fields[name] = max(value, 64)
        elif type(value) in (int, float):
            fields[name] = type(value)(min(value, most.get(name, value)))
        elif "depth" in most and isinstance(value, list) and len(value) == depth and name != "depths":
            # One entry for each layer. The two that stay are of different kinds.
            fields[name] = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
        if value is None and name in _NEEDED and name in most:
            fields[name] = most[name]
    return fields


def _without(limits: dict[str, int], names: str) -> dict[str, int]:
    return {name: limit for name, limit in limits.items() if name not in names.split()}


def attempts(kind: Any) -> list[Callable[[], Any]]:
    """Functions that each make a config, the smallest first. Fields depend on each other, so not all will serve."""

    def config(limits: dict[str, int] | Limits, dropped: tuple[str, ...] = (), **given: int) -> Any:
        return kind(**_fields(kind(), limits if callable(limits) else lambda fields: limits, dropped) | given)

    return [
        functools.partial(config, _LIMITS),
        functools.partial(config, _LIMITS, ("head_dim", "layer_types")),
        functools.partial(config, _without(_LIMITS, _LAYERS)),
        *(functools.partial(config, _LIMITS, head_dim=width) for width in (8, 32)),
        functools.partial(config, _whole_heads),
        functools.partial(config, _FREE | {"image_size": _LIMITS["image_size"]}),
        functools.partial(config, _FREE),
        functools.partial(config, _without(_FREE, _LAYERS)),
        functools.partial(config, _without(_FREE, _VOCABULARIES)),
        # Among hundreds of a detector's scores, two are nearly equal.
        functools.partial(kind, num_queries=_LIMITS["num_queries"]) if hasattr(kind, "num_queries") else kind,
    ]
