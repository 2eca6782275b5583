"""Small models whose requests combine, for the tests of the batcher and of both servers."""

import functools
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from exporting import dim, target
from torch import nn

import ingot

WORDS = 50
BATCH, TOKENS, ITEMS = dim("batch", 1, 16), dim("tokens", 1, 64), dim("items", 1, 512)


class Encoder(nn.Module):
    """Attention over the tokens that the mask keeps."""

    def __init__(self, seed=0):
        super().__init__()
        self.table = nn.Parameter(torch.randn(WORDS, 8, generator=torch.Generator().manual_seed(seed)), False)

    def forward(self, ids, mask):
        x = F.embedding(ids, self.table)
        x = (x @ x.mT / 8).masked_fill(mask[:, None] == 0, -torch.inf).softmax(-1) @ x
        return {"states": x, "pooled": (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)}

    def bags(self, items, offsets, scale=1.0):
        """A sum for each row, and a number for each item with the jagged axis last."""
        sums = F.embedding_bag(items, self.table, offsets, mode="sum", include_last_offset=True)
        return sums * scale, F.embedding(items, self.table)[:, :2].T

    def positives(self, x):
        """Its sizes depend on values, so its requests run apart."""
        return x[x > 0], x.shape[0]


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, ids):
        return self.total.add_(F.embedding(ids, torch.eye(2, device=ids.device)).sum(0)).clone()


def sentences(rows, tokens):
    mask = (torch.arange(tokens) < torch.randint(1, tokens + 1, (rows, 1))).long()
    return {"ids": torch.randint(WORDS, (rows, tokens)), "mask": mask}


def bags(*lengths):
    offsets = torch.tensor([0, *lengths]).cumsum(0).int()
    return {"items": torch.randint(WORDS, (sum(lengths),), dtype=torch.int32), "offsets": offsets}


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


def encoder_package(device="cpu"):
    """encoder.ingot, with its weights beside it. Exported once in a process, so leave the files as they are."""
    return _encoder_package(device)


@functools.cache
def _encoder_package(device):
    model, path = Encoder().to(device), Path(_folder().name, device, "encoder.ingot")
    path.parent.mkdir()
    examples = {"forward": sentences(3, 7), "bags": bags(2, 0, 5), "positives": {"x": torch.randn(6)}}
    examples = {entry: {name: x.to(device) for name, x in given.items()} for entry, given in examples.items()}
    examples["bags"]["scale"] = 2.0
    ingot.export(
        {"forward": model, "bags": model.bags, "positives": model.positives},
        examples,
        path,
        {
            "forward": {"ids": (BATCH, TOKENS), "mask": (BATCH, TOKENS)},
            "bags": {"items": (ITEMS,), "offsets": (BATCH + 1,)},
            "positives": {"x": (dim("n", 0, 1 << 22),)},
        },
        [target(device)],
        tune=False,
        validate=False,
        weights=path.with_suffix(".safetensors"),
        batching={
            "forward": ingot.Batching(BATCH, pad={TOKENS: 0}),
            "bags": ingot.Batching(BATCH, offsets={"offsets": ITEMS}),
        },
    )
    return path


@functools.cache
def total_package():
    path = Path(_folder().name, "total.ingot")
    ingot.export(Total(), (torch.tensor([0, 1, 1]),), path, ({0: dim()},), ["cpu"], tune=False, validate=False)
    return path
