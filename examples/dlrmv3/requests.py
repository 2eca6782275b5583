"""Synthetic requests, and the sizes that vary between them."""

from __future__ import annotations

import inspect
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import Dim

from dlrmv3.config import Config
from dlrmv3.model import Dense, DLRMv3

# For each user, the length of their history and their number of candidates.
Lengths = Sequence[tuple[int, int]]

SMALL: Lengths = ((256, 32), (97, 32), (180, 32), (41, 32))
LARGE: Lengths = ((7000, 2048),)


def mixed(sizes: random.Random) -> Lengths:
    return [(sizes.randint(2, 256), sizes.randint(2, 64)) for _ in range(sizes.randint(1, 8))]


def request(config: Config, lengths: Lengths, device: str = "cpu") -> tuple[torch.Tensor, ...]:
    """The arguments of `DLRMv3.forward`: random items, with events up to two hours apart."""
    events, offers = (torch.tensor(column) for column in zip(*lengths))
    now = torch.randint(1_700_000_000, 1_800_000_000, (len(lengths),))
    ages = torch.cat([torch.randint(7200, (count,)).cumsum(0).flip(0) for count, _ in lengths])
    history, candidates = (torch.randint(config.items, (int(counts.sum()),)) for counts in (events, offers))
    tensors = (
        torch.randint(config.users, (len(lengths),)),
        events,
        history,
        history * config.categories // config.items,
        now.repeat_interleave(events) - ages,
        torch.randint(2**config.actions, history.shape),
        offers,
        candidates,
        candidates * config.categories // config.items,
        now.repeat_interleave(offers),
    )
    return tuple(tensor.to(device) for tensor in tensors)


def _shapes(config: Config, forward: Callable[..., Any], least: int) -> dict[str, Any]:
    most = config.max_batch * config.max_length
    users = Dim("users", min=1, max=config.max_batch)
    events, candidates = Dim("events", min=least, max=most), Dim("candidates", min=max(least, 1), max=most)
    sizes = [users, users, *[events] * 4, users, *[candidates] * 3]
    return {name: {0: size} for name, size in zip(list(inspect.signature(forward).parameters)[1:], sizes)}


def dynamic_shapes(config: Config, least: int = 0) -> dict[str, Any]:
    """Every batch with a candidate. With `least=2`, export is spared the batches with under 2 events or candidates."""
    return _shapes(config, DLRMv3.forward, least)


def row_shapes(config: Config, least: int = 0) -> dict[str, Any]:
    """The same for `DLRMv3.dense`, which takes rows that were looked up already."""
    return _shapes(config, Dense.forward, least)
