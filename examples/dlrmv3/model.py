"""The model. Every per-event feature is jagged: one flat tensor for the batch, and a length for each user."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from dlrmv3 import kernels
from dlrmv3.config import Config


class Gate(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(super().forward(x))


def mlp(inputs: int, hidden: int, outputs: int, gain: float = 1.0) -> nn.Sequential:
    norm = nn.LayerNorm(outputs)
    nn.init.constant_(norm.weight, gain)
    return nn.Sequential(nn.Linear(inputs, hidden), Gate(hidden), nn.Linear(hidden, outputs), norm)


def look_up(table: nn.Embedding, ids: Tensor) -> Tensor:
    return table(ids.clamp(0, table.num_embeddings - 1))


def offsets_of(lengths: Tensor, total: int) -> Tensor:
    """Clamped, so that wrong lengths can't lead a kernel out of its tensors."""
    return nn.functional.pad(lengths.clamp(0, total).cumsum(0).clamp(max=total), (1, 0))


def adds_up(lengths: Tensor, total: int) -> Tensor:
    return (lengths.sum() == total) & ((lengths >= 0) & (lengths <= total)).all()


def clock_features(times: Tensor) -> Tensor:
    """The hour of the day and the day of the week, as points on circles."""
    # MLPerf's model rounds timestamps to fp32, and takes a turn to be 6.28.
    seconds = times.float().long()
    hour, day = (seconds // 3600 % 24) * (6.28 / 24), (seconds // 86400 % 7) * (6.28 / 7)
    return torch.stack([hour.cos(), hour.sin(), day.cos(), day.sin()], dim=1)


class Layer(nn.Module):
    """A sequential transduction unit."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.input_norm = nn.LayerNorm(config.width, eps=1e-6)
        self.uvqk = nn.Linear(config.width, 4 * config.width)
        self.output_norm = nn.LayerNorm(config.width, eps=1e-6)
        self.output = nn.Linear(3 * config.width, config.width, bias=False)

    def forward(self, x: Tensor, scale: Tensor, offsets: kernels.Offsets) -> Tensor:
        uvqk = self.uvqk(self.input_norm(x))
        attended = kernels.attention(uvqk, scale, offsets, self.heads)
        return x + self.output(kernels.gated_norm(uvqk, attended, self.output_norm))


class Dense(nn.Module):
    """All but the user and item tables. It takes their rows, in any float type, in place of ids."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        width, actions = config.width, config.actions * config.action_width
        self.categories = nn.Embedding(config.categories, width)
        self.action_table = nn.Parameter(torch.randn(config.actions, config.action_width))
        self.candidate_action = nn.Parameter(torch.randn(actions))
        # The position encoder multiplies by sqrt(width). Starting this small, its result does not drown the layers.
        gain = 1 / width
        self.item_mlp = mlp(width, config.hidden, width, gain)
        self.category_mlp = mlp(width, config.hidden, width, gain)
        self.action_mlp = mlp(actions, config.hidden, width, gain)
        self.context = nn.Linear(width, width)
        self.position_table = nn.Parameter(0.1 * torch.randn(config.positions, width))
        self.time_table = nn.Parameter(0.1 * torch.randn(config.time_buckets, width))
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.user_tower = nn.Sequential(nn.Linear(width + 4, width), nn.LayerNorm(width))
        self.item_tower = mlp(2 * width, width, width)
        tasks = config.binary_tasks + config.regression_tasks
        self.head = nn.Sequential(nn.Linear(width, width), Gate(width), nn.Linear(width, tasks))
        nn.init.normal_(self.head[2].weight, std=4 * width**-0.5)

    def forward(
        self,
        user_rows: Tensor,
        history_lengths: Tensor,
        history_rows: Tensor,
        history_categories: Tensor,
        history_times: Tensor,
        history_actions: Tensor,
        candidate_lengths: Tensor,
        candidate_rows: Tensor,
        candidate_categories: Tensor,
        candidate_times: Tensor,
    ) -> Tensor:
        config, dtype = self.config, self.action_table.dtype
        events, candidates = history_rows.shape[0], candidate_rows.shape[0]
        offsets = kernels.Offsets(offsets_of(history_lengths, events), offsets_of(candidate_lengths, candidates))

        items = torch.cat([history_rows, candidate_rows]).to(dtype)
        categories = look_up(self.categories, torch.cat([history_categories, candidate_categories]))
        bits = (history_actions[:, None] >> torch.arange(config.actions, device=items.device)) & 1
        taken = (bits[:, :, None] * self.action_table).flatten(1)
        actions = torch.cat([taken, self.candidate_action.expand(candidates, -1)])
        rows = self.item_mlp(items) + self.category_mlp(categories) + self.action_mlp(actions)
        known = history_lengths + candidate_lengths >= config.least_events
        context = self.context(user_rows.to(dtype) * known[:, None])

        x = kernels.concat(context, rows[:events], rows[events:], offsets)
        never = torch.zeros_like(history_lengths)
        times = kernels.concat(never[:, None], history_times[:, None], candidate_times[:, None], offsets)
        x = kernels.encode_positions(x, times, self.position_table, self.time_table, offsets)
        # MLPerf's model takes the batch's longest lengths, which would let one request change another's scores.
        scale = 1 / (1 + history_lengths + candidate_lengths).float()
        for layer in self.layers:
            x = layer(x, scale, offsets)
        x = kernels.split_candidates(x, offsets, candidates)

        user = self.user_tower(torch.cat([x, clock_features(candidate_times).to(dtype)], dim=1))
        item = self.item_tower(torch.cat([items[events:], categories[events:]], dim=1))
        logits = self.head(user * item).float().T
        scores = torch.cat([logits[: config.binary_tasks].sigmoid(), logits[config.binary_tasks :]])
        # Raising an error would make the host wait for the device.
        return scores.where(adds_up(history_lengths, events) & adds_up(candidate_lengths, candidates), torch.nan)


class DLRMv3(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.users = nn.Embedding(config.users, config.width, dtype=torch.float16)
        self.items = nn.Embedding(config.items, config.width, dtype=torch.float16)
        self.dense = Dense(config)

    def with_rows(self, *request: Tensor) -> tuple[Tensor, ...]:
        """Turns the arguments of `forward` into those of `dense`."""
        users, history_lengths, history, *features, candidates, candidate_categories, candidate_times = request
        return (
            look_up(self.users, users),
            history_lengths,
            look_up(self.items, history),
            *features,
            look_up(self.items, candidates),
            candidate_categories,
            candidate_times,
        )

    def forward(
        self,
        user_ids: Tensor,
        history_lengths: Tensor,
        history_items: Tensor,
        history_categories: Tensor,
        history_times: Tensor,
        history_actions: Tensor,
        candidate_lengths: Tensor,
        candidate_items: Tensor,
        candidate_categories: Tensor,
        candidate_times: Tensor,
    ) -> Tensor:
        """Scores [tasks, candidates] in fp32, from int64 inputs. They are NaN if the lengths do not add up."""
        history = history_lengths, history_items, history_categories, history_times, history_actions
        candidates = candidate_lengths, candidate_items, candidate_categories, candidate_times
        return self.dense(*self.with_rows(user_ids, *history, *candidates))
