"""The workloads that come from other libraries, unchanged. Each imports its library when it is built."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

PROMPT_LENGTH, CACHE_LENGTH = 300, 1024
_LLAMA_3_2_1B = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500_000.0,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}


class Encoder(nn.Module):
    """BERT-base. This only picks the one tensor that is compared."""

    def __init__(self, **sizes: int) -> None:
        import transformers

        super().__init__()
        self.bert = transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False)

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.bert(tokens, attention_mask=mask).last_hidden_state


def resnet50() -> nn.Module:
    import torchvision

    return torchvision.models.resnet50().to(memory_format=torch.channels_last)


def llama(**sizes: int) -> nn.Module:
    import transformers

    config = transformers.LlamaConfig(**_LLAMA_3_2_1B | sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


class LlamaStep(nn.Module):
    """One token's logits, after a prompt. The position is an input, so that every timed call does the same work."""

    def __init__(self, model: Any) -> None:
        import transformers

        super().__init__()
        self.model, self.cache = model, transformers.StaticCache(model.config, max_cache_len=CACHE_LENGTH)
        seeded = torch.Generator().manual_seed(0)
        prompt = torch.randint(model.config.vocab_size, (1, PROMPT_LENGTH), generator=seeded, device="cpu")
        with torch.no_grad():
            model(prompt.to(model.device), past_key_values=self.cache, logits_to_keep=1)
        # `torch.export` lets a model write only to its buffers.
        for index, layer in enumerate(self.cache.layers):
            for name in ("keys", "values", "cumulative_length"):
                self.register_buffer(f"{name}_{index}", getattr(layer, name), persistent=False)

    def forward(self, token: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        for layer in self.cache.layers:
            layer.cumulative_length.copy_(position)
        return self.model(token, past_key_values=self.cache, use_cache=True).logits
