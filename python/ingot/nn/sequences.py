"""Where each token lies in its sequence, worked out on the device so that new lengths need no new graph."""

from typing import NamedTuple

import torch
from torch import Tensor

FORMATS = ("sbhd", "bshd", "thd")


class Tokens(NamedTuple):
    """`lengths` has an entry for each sequence. The others are [batch, tokens], and packed tokens are a batch of 1."""

    sequence: Tensor
    position: Tensor
    real: Tensor
    lengths: Tensor


def lengths_of(offsets: Tensor) -> Tensor:
    return offsets[1:] - offsets[:-1]


def starts_of(offsets: Tensor, padded: Tensor | None, pad_between_seqs: bool | None) -> Tensor:
    return offsets if padded is None or pad_between_seqs is False else padded


def packed(count: int, starts: Tensor, lengths: Tensor) -> Tokens:
    """Sequences that lie end to end from `starts`, which has one more entry for the end of the last."""
    index = torch.arange(count, device=starts.device, dtype=starts.dtype)
    sequence = torch.searchsorted(starts[1:].contiguous(), index, right=True).clamp(max=lengths.shape[0] - 1)
    position = index - starts[sequence]
    return Tokens(sequence[None], position[None], (position < lengths[sequence])[None], lengths)


def padded(real: Tensor) -> Tokens:
    """One sequence in each row. Padding may lie anywhere, and takes up no position."""
    sequence = torch.arange(real.shape[0], device=real.device)[:, None].expand(real.shape)
    return Tokens(sequence, real.cumsum(1) - 1, real, real.sum(1))


def leading(count: int, lengths: Tensor) -> Tokens:
    """One sequence in each row, with its padding at the end."""
    return padded(torch.arange(count, device=lengths.device) < lengths[:, None])
