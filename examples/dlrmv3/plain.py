"""The reference: the same function in plain fp32 PyTorch, one user at a time. It shares only weights with the model."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from dlrmv3.model import DLRMv3


def attend(q: Tensor, k: Tensor, v: Tensor, prefix: int, heads: int) -> Tensor:
    """One user's attention before its division by N. The rows from `prefix` on are candidates."""
    j = torch.arange(len(q), device=q.device)
    i = j[:, None]
    mask = (i == j) | ((j < i) & (j < prefix))
    parts = zip(q.chunk(heads, 1), k.chunk(heads, 1), v.chunk(heads, 1))
    return torch.cat([(functional.silu(q @ k.T / math.sqrt(q.shape[1])) * mask) @ v for q, k, v in parts], 1)


class Reference(nn.Module):
    def __init__(self, model: DLRMv3) -> None:
        super().__init__()
        self.config = model.config
        self.weights = {name.removeprefix("dense."): weight for name, weight in model.state_dict().items()}

    def weight(self, name: str) -> Tensor:
        return self.weights[name].float()

    def rows(self, name: str, ids: Tensor) -> Tensor:
        table = self.weights[name]
        return table[ids.clamp(0, len(table) - 1)].float()

    def linear(self, name: str, x: Tensor) -> Tensor:
        return x @ self.weight(f"{name}.weight").T + self.weight(f"{name}.bias")

    def norm(self, name: str, x: Tensor, eps: float = 1e-5) -> Tensor:
        return functional.layer_norm(x, x.shape[1:], self.weight(f"{name}.weight"), self.weight(f"{name}.bias"), eps)

    def gated(self, name: str, x: Tensor) -> Tensor:
        x = self.linear(f"{name}.0", x)
        return self.linear(f"{name}.2", x * self.norm(f"{name}.1", x).sigmoid())

    def mlp(self, name: str, x: Tensor) -> Tensor:
        return self.norm(f"{name}.3", self.gated(name, x))

    def embed(self, items: Tensor, categories: Tensor, actions: Tensor) -> Tensor:
        return (
            self.mlp("item_mlp", self.rows("items.weight", items))
            + self.mlp("category_mlp", self.rows("categories.weight", categories))
            + self.mlp("action_mlp", actions)
        )

    def sequence(self, user: Tensor, history: list[Tensor], candidates: list[Tensor]) -> Tensor:
        items, categories, times, actions = history
        new_items, new_categories, new_times = candidates
        slots = [(actions[:, None] & 2**k != 0) * row for k, row in enumerate(self.weight("action_table"))]
        known = len(items) + len(new_items) >= self.config.least_events
        context = self.linear("context", self.rows("users.weight", user[None]) * known)
        past = self.embed(items, categories, torch.cat(slots, 1))
        new = self.embed(new_items, new_categories, self.weight("candidate_action").repeat(len(new_items), 1))
        x = torch.cat([context, past, new])

        positions = torch.tensor([0, *range(len(items) + 1, 1, -1), *[1] * len(new_items)], device=x.device)
        times = torch.cat([times.new_zeros(1), times, new_times])
        buckets = ((times[-1] - times).double().clamp(min=1e-6) / 60).sqrt().long()
        return math.sqrt(x.shape[1]) * x + self.rows("position_table", positions) + self.rows("time_table", buckets)

    def layer(self, name: str, x: Tensor, prefix: int) -> Tensor:
        u, v, q, k = self.linear(f"{name}.uvqk", self.norm(f"{name}.input_norm", x, 1e-6)).chunk(4, 1)
        u, a = functional.silu(u), attend(q, k, v, prefix, self.config.heads) / len(x)
        y = u * self.norm(f"{name}.output_norm", a, 1e-6)
        return x + torch.cat([u, a, y], 1) @ self.weight(f"{name}.output.weight").T

    def logits(self, x: Tensor, items: Tensor, categories: Tensor, times: Tensor) -> Tensor:
        seconds = times.float().double()[:, None]
        a = 6.28 * ((seconds / 3600).floor() % 24) / 24
        b = 6.28 * ((seconds / 86400).floor() % 7) / 7
        timed = torch.cat([x, a.cos(), a.sin(), b.cos(), b.sin()], 1).float()
        user = self.norm("user_tower.1", self.linear("user_tower.0", timed))
        raw = torch.cat([self.rows("items.weight", items), self.rows("categories.weight", categories)], 1)
        return self.gated("head", user * self.mlp("item_tower", raw))

    def forward(self, users: Tensor, *features: Tensor) -> Tensor:
        history_lengths, candidate_lengths = features[0].tolist(), features[5].tolist()
        histories = zip(*(feature.split(history_lengths) for feature in features[1:5]))
        offers = zip(*(feature.split(candidate_lengths) for feature in features[6:]))
        found = []
        for user, history, candidates in zip(users, histories, offers):
            x, prefix = self.sequence(user, list(history), list(candidates)), 1 + len(history[0])
            for layer in range(self.config.layers):
                x = self.layer(f"layers.{layer}", x, prefix)
            found.append(self.logits(x[prefix:], *candidates))
        scores = torch.cat(found).T.contiguous()
        scores[: self.config.binary_tasks].sigmoid_()
        return scores


def reference(model: DLRMv3) -> Reference:
    return Reference(model)
