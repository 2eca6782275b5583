"""Exports Hugging Face's GPT-2 with a KV cache as state, for examples/generate.cpp to generate text from.

python examples/gpt2.py gpt2.ingot
build/generate gpt2.ingot gpt2.vocab "The meaning of life is" 20
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

import ingot


class _Slots:
    """What the model asks of a cache: it hands over new keys and values, and gets all of them back."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, start: int) -> None:
        self.keys, self.values, self.start = keys, values, start

    def get_seq_length(self, layer: int = 0) -> int:
        return self.start

    def update(self, key: torch.Tensor, value: torch.Tensor, layer: int, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
        places = torch.arange(key.shape[2], device=key.device) + self.start
        self.keys[layer].index_copy_(2, places, key)
        self.values[layer].index_copy_(2, places, value)
        return self.keys[layer], self.values[layer]


class Generator(nn.Module):
    """Both entries give the most likely next token, and the scores of all tokens."""

    def __init__(self, model: Any, length: int) -> None:
        super().__init__()
        self.model = model
        config = model.config
        shape = (1, config.n_head, length, config.n_embd // config.n_head)
        like = {"dtype": model.dtype, "device": model.device}
        self.keys, self.values = (
            nn.ParameterList(torch.zeros(shape, **like) for _ in range(config.n_layer)) for _ in "kv"
        )
        self.length = length
        self.requires_grad_(False)

    def prefill(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.decode(tokens, 0)

    def decode(self, tokens: torch.Tensor, position: int) -> tuple[torch.Tensor, torch.Tensor]:
        places = torch.arange(tokens.shape[1], device=tokens.device) + position
        visible = torch.arange(self.length, device=tokens.device) <= places[:, None]
        cache = _Slots(self.keys, self.values, position)
        result = self.model(
            tokens, cache, attention_mask=visible[None, None], position_ids=places[None], logits_to_keep=1
        )
        return result.logits.argmax(-1), result.logits[0, 0]


def export(model: Any, path: Path, length: int, **options: Any) -> ingot.Report:
    generator = Generator(model.eval(), length)
    tokens = torch.tensor([[1, 2, 3]], device=model.device)
    return ingot.export(
        {"prefill": generator.prefill, "decode": generator.decode},
        {"prefill": (tokens,), "decode": (tokens[:, :1], 0)},
        path,
        {
            "prefill": ({1: torch.export.Dim("tokens", min=1, max=length)},),
            "decode": (None, torch.export.Dim("position", min=0, max=length - 1)),
        },
        **options,
    )


def write_vocabulary(tokenizer: Any, path: Path) -> None:
    """One line for each token: its bytes in hexadecimal. GPT-2 spells unprintable bytes as characters from 256 up."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = (byte for byte in range(256) if byte not in printable)
    bytes_of = {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    path.write_text("".join(bytes(bytes_of[letter] for letter in token).hex() + "\n" for token in tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--length", type=int, default=256, help="how many tokens the cache holds")
    options = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    print(export(model.to("cuda" if torch.cuda.is_available() else "cpu"), options.package, options.length))
    write_vocabulary(transformers.AutoTokenizer.from_pretrained(options.model), options.package.with_suffix(".vocab"))


if __name__ == "__main__":
    main()
