"""Exports one decode step of a small language model: append to a paged cache, attend, and sample.

    python examples/paged_decoder.py paged.ingot
    build/generate_paged paged.ingot 16 40 0.9 1  5,6,7 300 12,9

The weights are random, so the tokens mean nothing. The cache is the package's state. The page table is an input, so the
program that serves it decides where each token goes.
"""

from __future__ import annotations

import argparse
import dataclasses

import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import ingot
from ingot import ops


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int = 32_000
    layers: int = 4
    heads: int = 8
    kv_heads: int = 2
    head_dim: int = 64
    pages: int = 256
    page_size: int = 16
    max_batch: int = 64
    dtype: torch.dtype = torch.bfloat16

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = (config.heads, config.kv_heads, config.kv_heads)
        self.attention_norm, self.mlp_norm = nn.RMSNorm(config.width, 1e-6), nn.RMSNorm(config.width, 1e-6)
        self.qkv = nn.Linear(config.width, sum(self.heads) * config.head_dim, bias=False)
        self.out = nn.Linear(config.width, config.width, bias=False)
        self.up = nn.Linear(config.width, 4 * config.width, bias=False)
        self.down = nn.Linear(4 * config.width, config.width, bias=False)
        self.register_buffer("cache", torch.zeros(config.pages, 2, config.page_size, config.kv_heads, config.head_dim))

    def project(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.qkv(self.attention_norm(x)).unflatten(1, (sum(self.heads), -1)).split(self.heads, 1)

    def finish(self, x: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        x = x + self.out(attended.flatten(1))
        return x + self.down(functional.silu(self.up(self.mlp_norm(x))))


class PagedDecoder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        self.position = nn.Embedding(config.pages * config.page_size, config.width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.width, 1e-6)
        self.head = nn.Linear(config.width, config.vocabulary, bias=False)
        self.to(config.dtype).requires_grad_(False)

    def forward(
        self, tokens: torch.Tensor, indptr: torch.Tensor, indices: torch.Tensor, last_page_len: torch.Tensor,
        top_k: int, top_p: float, seed: int, step: int,
    ) -> torch.Tensor:  # fmt: skip
        """Takes one token for each sequence, for which the page table already has room, and draws the next."""
        config = self.config
        attention = ops.BatchDecodeWithPagedKVCacheWrapper(tokens.new_empty(0))
        sizes = (config.heads, config.kv_heads, config.head_dim, config.page_size)
        attention.plan(indptr, indices, last_page_len, *sizes, q_data_type=config.dtype)
        sequences = torch.arange(len(tokens), dtype=torch.int32, device=tokens.device)
        positions = ops.get_seq_lens(indptr, last_page_len, config.page_size) - 1
        x = self.embedding(tokens) + self.position(positions)
        for block in self.blocks:
            q, k, v = block.project(x)
            ops.append_paged_kv_cache(k, v, sequences, positions, block.cache, indices, indptr, last_page_len)
            x = block.finish(x, attention.run(q, block.cache))
        return ops.top_k_top_p_sampling_from_logits(self.head(self.norm(x)), top_k, top_p, seed=seed, offset=step)

    def plain_logits(self, tokens: torch.Tensor) -> torch.Tensor:
        """The logits after each token of one whole sequence, with PyTorch's own attention and no cache."""
        x = self.embedding(tokens) + self.position.weight[: len(tokens)]
        for block in self.blocks:
            q, k, v = (part.transpose(0, 1) for part in block.project(x))
            attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            x = block.finish(x, attended.transpose(0, 1))
        return self.head(self.norm(x))


def export(model: PagedDecoder, path: str, targets: list[str] | None = None, *, tune: bool = True) -> ingot.Report:
    config, device = model.config, model.head.weight.device
    tensors = [torch.tensor(x, dtype=torch.int32, device=device) for x in ([5, 6], [0, 2, 3], [2, 0, 1], [1, 4])]
    batch, pages = Dim("batch", min=1, max=config.max_batch), Dim("pages", min=1, max=config.pages)
    shapes = {"tokens": {0: batch}, "indptr": {0: batch + 1}, "indices": {0: pages}, "last_page_len": {0: batch}}
    return ingot.export(model, (*tensors, 40, 0.9, 1, 0), path, shapes, targets, tune=tune)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("package")
    options = parser.parse_args()
    torch.manual_seed(0)
    print(export(PagedDecoder(Config()).to("cuda" if torch.cuda.is_available() else "cpu"), options.package))


if __name__ == "__main__":
    main()
