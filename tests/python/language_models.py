"""Small random models of `transformers`, and their own greedy tokens."""

import os

import pytest
import torch
import transformers as t
from exporting import target

import ingot

slow = pytest.mark.skipif(os.environ.get("INGOT_TEST_SIZE", "small") == "small", reason="needs INGOT_TEST_SIZE=full")

VOCABULARY = 200
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "initializer_range": 0.2}
_NO_TOKENS = {"eos_token_id": None, "bos_token_id": None, "pad_token_id": None}
SMALL = _SIZES | _NO_TOKENS | {"intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
_HEADS = SMALL | {"head_dim": 16}
_MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SEQUENCES = {
    "vocab_size": VOCABULARY, "d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_attention_heads": 2,
    "decoder_attention_heads": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "init_std": 0.3,
    "decoder_start_token_id": 1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip

CONFIGS = {
    "llama": lambda: t.LlamaConfig(**SMALL),
    "qwen3": lambda: t.Qwen3Config(**_HEADS),
    "gemma3": lambda: t.Gemma3TextConfig(**_HEADS, **_MIXED, tie_word_embeddings=False),
    "mistral": lambda: t.MistralConfig(**SMALL, sliding_window=6),
    "qwen3_moe": lambda: t.Qwen3MoeConfig(**_HEADS, **_EXPERTS, num_experts=4),
    "lfm2": lambda: t.Lfm2Config(**SMALL, layer_types=["conv", "full_attention"], tie_word_embeddings=False),
    "mamba": lambda: t.MambaConfig(**_SIZES, **_NO_TOKENS, state_size=8, tie_word_embeddings=False),
    "gpt2": lambda: t.GPT2Config(**_SIZES, **_NO_TOKENS, n_head=4, n_positions=64, tie_word_embeddings=False),
    "gemma2": lambda: t.Gemma2Config(**_HEADS, **_MIXED, attn_logit_softcapping=2.0, tie_word_embeddings=False),
    "gpt_oss": lambda: t.GptOssConfig(**_HEADS, **_MIXED, num_local_experts=4, num_experts_per_tok=2),
    "llama4": lambda: t.Llama4TextConfig(
        **_HEADS, attention_chunk_size=8, num_local_experts=2, intermediate_size_mlp=64, attn_temperature_tuning=False
    ),
    "deepseek_v3": lambda: t.DeepseekV3Config(
        **SMALL | {"num_key_value_heads": 4}, **_EXPERTS, n_routed_experts=4, n_group=1, topk_group=1,
        first_k_dense_replace=1, q_lora_rank=16, kv_lora_rank=16, qk_nope_head_dim=16, qk_rope_head_dim=8,
        v_head_dim=16,
    ),
    "qwen3_5": lambda: t.Qwen3_5TextConfig(
        **_HEADS, layer_types=["linear_attention", "full_attention"], linear_num_key_heads=2, linear_num_value_heads=2,
        linear_key_head_dim=16, linear_value_head_dim=16,
    ),
    "falcon_h1": lambda: t.FalconH1Config(
        **SMALL, mamba_d_ssm=64, mamba_n_heads=4, mamba_d_state=8, mamba_chunk_size=8
    ),
    "opt": lambda: t.OPTConfig(
        vocab_size=VOCABULARY, hidden_size=64, num_hidden_layers=2, ffn_dim=96, num_attention_heads=4, init_std=0.2,
        **_NO_TOKENS,
    ),
    "bloom": lambda: t.BloomConfig(**_SIZES, **_NO_TOKENS, n_head=4, tie_word_embeddings=False),
    "gptj": lambda: t.GPTJConfig(**_SIZES, **_NO_TOKENS, n_head=4, rotary_dim=8),
    "t5": lambda: t.T5Config(
        vocab_size=VOCABULARY, d_model=32, d_kv=16, d_ff=48, num_layers=2, num_heads=2, decoder_start_token_id=0,
        eos_token_id=None, initializer_factor=2.0,
    ),
    "bart": lambda: t.BartConfig(**_SEQUENCES, max_position_embeddings=64, forced_eos_token_id=None),
    "whisper": lambda: t.WhisperConfig(
        **_SEQUENCES, num_mel_bins=8, max_source_positions=10, max_target_positions=48, begin_suppress_tokens=None
    ),
}  # fmt: skip


def build(name, device="cpu"):
    torch.manual_seed(0)
    config = CONFIGS[name]()
    kind = t.AutoModelForSeq2SeqLM if config.is_encoder_decoder else t.AutoModelForCausalLM
    kind = t.AutoModelForSpeechSeq2Seq if name == "whisper" else kind
    return kind.from_config(config, attn_implementation="eager").eval().to(device)


def exported(model, folder, device="cpu", **options):
    path = folder / "m.ingot"
    ingot.lm.export(model, path, **{"max_length": 48, "targets": [target(device)], "tune": False, **options})
    return ingot.lm.load(path, device)


def ids(count, seed=0):
    return torch.randint(3, VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def greedy(model, prompt, count, source=None, **options):
    """The new tokens of the loop that `transformers` has for every model."""
    tokens = torch.tensor([prompt], device=model.device)
    given = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    if source is not None:
        given = {model.main_input_name: torch.as_tensor(source, device=model.device)[None], "decoder_input_ids": tokens}
    found = t.GenerationMixin.generate(model, **given, max_new_tokens=count, do_sample=False, **options)
    return found[0, len(prompt) :].tolist()
