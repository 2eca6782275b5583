"""A stack of Llama-style blocks whose norm, rotary embedding and activation are Triton kernels."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
import triton
import triton.language as tl
from torch import nn
from torch.nn import functional


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int = 12
    width: int = 1024
    heads: int = 16
    hidden: int = 2816
    max_tokens: int = 4096


@triton.jit
def norm_kernel(x, weight, out, width, eps, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * width + at, mask=at < width, other=0.0).to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row) / width + eps)
    tl.store(out + tl.program_id(0) * width + at, row * tl.load(weight + at, mask=at < width), mask=at < width)


@triton.jit
def rope_kernel(x, cos, sin, out, HEADS: tl.constexpr, HALF: tl.constexpr):
    token = tl.program_id(0)
    pair = tl.arange(0, HALF)[None, :]
    at = (token * HEADS + tl.arange(0, HEADS)[:, None]) * 2 * HALF + pair
    c, s = tl.load(cos + token * HALF + pair).to(tl.float32), tl.load(sin + token * HALF + pair).to(tl.float32)
    low, high = tl.load(x + at).to(tl.float32), tl.load(x + at + HALF).to(tl.float32)
    tl.store(out + at, low * c - high * s)
    tl.store(out + at + HALF, high * c + low * s)


@triton.jit
def swiglu_kernel(gate, up, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + at, mask=at < n).to(tl.float32)
    tl.store(out + at, g * tl.sigmoid(g) * tl.load(up + at, mask=at < n), mask=at < n)


class Kernels:
    @staticmethod
    def norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        norm_kernel[(x.shape[0],)](x, weight, out, x.shape[1], 1e-6, BLOCK=triton.next_power_of_2(x.shape[1]))
        return out

    @staticmethod
    def rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        rope_kernel[(x.shape[0],)](x, cos, sin, out, HEADS=x.shape[1], HALF=x.shape[2] // 2)
        return out

    @staticmethod
    def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(gate)
        swiglu_kernel[(triton.cdiv(gate.numel(), 1024),)](gate, up, out, gate.numel(), BLOCK=1024)
        return out


class InPyTorch:
    @staticmethod
    def norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, weight.shape, weight, 1e-6)

    @staticmethod
    def rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        (low, high), cos, sin = x.chunk(2, -1), cos[: len(x), None], sin[: len(x), None]
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    @staticmethod
    def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return functional.silu(gate) * up


class Block(nn.Module):
    def __init__(self, config: Config, ops: Any) -> None:
        super().__init__()
        self.ops, self.heads = ops, config.heads
        self.attention_norm, self.mlp_norm = (nn.Parameter(1 + 0.1 * torch.randn(config.width)) for _ in range(2))
        self.q, self.k, self.v, self.o = (nn.Linear(config.width, config.width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(config.width, config.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(config.hidden, config.width, bias=False)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        h = self.ops.norm(x, self.attention_norm)
        q, k, v = (layer(h).unflatten(1, (self.heads, -1)) for layer in (self.q, self.k, self.v))
        q, k = self.ops.rope(q, cos, sin), self.ops.rope(k, cos, sin)
        mixed = functional.scaled_dot_product_attention(*(t.transpose(0, 1)[None] for t in (q, k, v)), is_causal=True)
        x = x + self.o(mixed[0].transpose(0, 1).flatten(1))
        h = self.ops.norm(x, self.mlp_norm)
        return x + self.down(self.ops.swiglu(self.gate(h), self.up(h)))


class Decoder(nn.Module):
    def __init__(self, config: Config, ops: Any = Kernels) -> None:
        super().__init__()
        half = config.width // config.heads // 2
        angles = torch.arange(config.max_tokens)[:, None] * 10_000 ** (-torch.arange(half) / half)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())
        self.blocks = nn.ModuleList(Block(config, ops) for _ in range(config.layers))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """`x` is one sequence: tokens by width."""
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return x


def reference(model: Decoder, config: Config) -> Decoder:
    """The same weights in fp32, with PyTorch's own ops."""
    with torch.device(next(model.parameters()).device):
        plain = Decoder(config, InPyTorch)
    plain.load_state_dict(model.state_dict())
    return plain
