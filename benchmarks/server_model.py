"""The sentence encoder that both servers run: all-MiniLM-L6-v2's architecture, with seeded random weights."""

from __future__ import annotations

import torch
import transformers

WORDS = 30522
LONGEST = 256
MOST_ROWS = 64


class Encoder(torch.nn.Module):
    def __init__(self, *, tiny: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        width, layers, heads = (32, 1, 2) if tiny else (384, 6, 12)
        config = transformers.BertConfig(
            vocab_size=WORDS,
            hidden_size=width,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            intermediate_size=4 * width,
        )
        self.bert = transformers.BertModel(config, add_pooling_layer=False)
        self.eval().requires_grad_(False)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        # Given in four axes, the mask is not looked at on the host, which a CUDA graph could not do.
        states = self.bert(ids, attention_mask=mask.bool()[:, None, None]).last_hidden_state
        return torch.nn.functional.normalize(states.float().where(mask.bool()[..., None], 0).sum(1))


def served(device: str, *, tiny: bool) -> Encoder:
    return Encoder(tiny=tiny).to(device, torch.float32 if device == "cpu" else torch.float16)


def request(rows: int, tokens: int, device: str = "cpu") -> tuple[torch.Tensor, torch.Tensor]:
    ids = torch.randint(WORDS, (rows, tokens), device=device)
    return ids, torch.ones_like(ids)
