"""A recommendation ranker: embedding bags pooled by a Triton kernel, a dense tower, and one tower for each task."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import nn
from torch.export import Dim


@dataclasses.dataclass(frozen=True)
class Config:
    tables: int = 26
    rows: int = 100_000
    width: int = 128
    dense: int = 16
    tasks: int = 4
    most_ids: int = 39
    max_batch: int = 4096


@triton.jit
def pool_kernel(table, ids, offsets, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    bag = tl.program_id(0)
    begin, end = tl.load(offsets + bag), tl.load(offsets + bag + 1)
    columns = tl.arange(0, WIDTH)
    total = tl.zeros((BLOCK, WIDTH), tl.float32)
    for start in range(begin, end, BLOCK):
        at = start + tl.arange(0, BLOCK)
        rows = tl.load(ids + at, mask=at < end, other=0)
        total += tl.load(table + rows[:, None] * WIDTH + columns[None, :], mask=(at < end)[:, None], other=0.0)
    tl.store(out + bag * WIDTH + columns, tl.sum(total, 0))


def pool(table: torch.Tensor, ids: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """For each bag i, the sum of the table's rows ids[offsets[i] : offsets[i + 1]]."""
    bags = offsets.shape[0] - 1
    out = torch.empty(bags, table.shape[1], dtype=table.dtype, device=table.device)
    pool_kernel[(bags,)](table, ids, offsets, out, WIDTH=table.shape[1], BLOCK=16)
    return out


def pool_in_pytorch(table: torch.Tensor, ids: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    used = ids[offsets[0] : offsets[-1]]
    return nn.functional.embedding_bag(used, table, offsets - offsets[0], mode="sum", include_last_offset=True)


def tower(*widths: int, last_relu: bool = True) -> nn.Sequential:
    layers = [layer for a, b in itertools.pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*(layers if last_relu else layers[:-1]))


class Ranker(nn.Module):
    pairs: torch.Tensor

    def __init__(self, config: Config, pooling: Any = pool) -> None:
        super().__init__()
        self.pooling = pooling
        self.tables = nn.ParameterList(0.1 * torch.randn(config.rows, config.width) for _ in range(config.tables))
        self.dense = tower(config.dense, 512, 256, config.width)
        features = config.tables + 1
        self.register_buffer("pairs", torch.triu_indices(features, features, 1), persistent=False)
        self.top = tower(config.width + self.pairs.shape[1], 1024, 512)
        self.tasks = nn.ModuleList(tower(512, 256, 128, 8, last_relu=False) for _ in range(config.tasks))

    def forward(self, dense: torch.Tensor, ids: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        """`ids` holds every bag's ids end to end, and row t of `offsets` bounds table t's bags there."""
        x = self.dense(dense)
        pooled = [self.pooling(table, ids, offsets[t]) for t, table in enumerate(self.tables)]
        features = torch.stack([x, *pooled], dim=1)
        dots = torch.bmm(features, features.transpose(1, 2))
        shared = self.top(torch.cat([x, dots[:, self.pairs[0], self.pairs[1]]], dim=1))
        return torch.stack([task(shared) for task in self.tasks], dim=1)


def request(config: Config, batch: int, dtype: torch.dtype, device: str = "cpu") -> tuple[torch.Tensor, ...]:
    """Random inputs, with 1 to `most_ids` ids in each bag."""
    ends = torch.randint(1, config.most_ids + 1, (config.tables * batch,)).cumsum(0)
    offsets = nn.functional.pad(ends, (1, 0)).unfold(0, batch + 1, batch).contiguous()
    ids = torch.randint(config.rows, (int(ends[-1]),))
    return torch.randn(batch, config.dense).to(device, dtype), ids.to(device), offsets.to(device)


def dynamic_shapes(config: Config) -> dict[str, Any]:
    batch = Dim("batch", min=1, max=config.max_batch)
    ids = Dim("ids", min=config.tables, max=config.tables * config.most_ids * config.max_batch)
    return {"dense": {0: batch}, "ids": {0: ids}, "offsets": {1: batch + 1}}


def reference(model: Ranker, config: Config) -> Ranker:
    """The same weights in fp32, pooled by PyTorch's own op."""
    with torch.device(model.pairs.device):
        plain = Ranker(config, pool_in_pytorch)
    plain.load_state_dict(model.state_dict())
    return plain
