"""The models of tests/packages/steps-*.ingot. Those files hold a digest of each `forward`, so leave its text alone."""

import torch
import torch.nn.functional as F
from torch import nn

SHIFT = 0.5


class Heads(nn.Module):
    """Saved as version 1, for an argument of float32 [3, 4]."""

    def __init__(self):
        super().__init__()
        self.linear, self.gains = nn.Linear(4, 4), [2.0]
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        y = torch.tanh(self.linear(x) + SHIFT) * self.gains[0]
        return y.square().sum(), y


class Words(nn.Module):
    """Saved as version 2, with its backward in pieces, for an argument of int64 [24]."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, 8), nn.Linear(8, 32, bias=False)

    def forward(self, tokens):
        return F.cross_entropy(self.head(self.embed(tokens).tanh()), tokens.roll(1))
