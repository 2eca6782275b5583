"""Adds the packages that this folder lacks, each with a record of calls and of what plain PyTorch returns for them.

It never rewrites one: they stand for what earlier releases wrote.
"""

import json
from pathlib import Path

import torch
import triton
import triton.language as tl
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim

import ingot

FOLDER = Path(__file__).parent


class Record:
    def __init__(self):
        self.tensors, self.calls = {}, []

    def store(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        name = str(len(self.tensors))
        self.tensors[name] = value.detach().clone(memory_format=torch.contiguous_format)
        return {"tensor": name}

    def call(self, function, *arguments, entry="forward", state=0):
        before = list(map(self.store, arguments))
        results = list(map(self.store, function(*arguments)))
        after = list(map(self.store, arguments))
        self.calls.append({"entry": entry, "state": state, "arguments": before, "results": results, "after": after})


def scalars(path, record, names=("cpu",)):
    def model(x, count, scale, flag, mask):
        return x * scale + count, x.shape[0] * 2 + count, scale / 4, x.shape[0] > count

    shapes = ({0: Dim("n", min=1, max=64)}, None, None, None, None)
    ingot.export(model, (torch.randn(4), 3, 0.5, True, None), path, shapes, names, tune=False)
    for size, count in (1, 7), (64, -2):
        record.call(model, torch.randn(size), count, 1.25, True, None)


def targets(path, record):
    scalars(path, record, ("sm_80", "gfx942", "cpu"))


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 8), nn.Linear(8, 10, bias=False)
        self.head.weight = self.embed.weight
        self.gain = nn.Parameter(torch.randn(8))
        self.register_buffer("seen", torch.zeros(8))

    def add(self, ids):
        self.seen += (self.embed(ids) * self.gain.exp()).sum(0)
        return (self.seen * 1,)

    def guess(self):
        return (self.head(self.seen[None]),)


def entries(path, record):
    models = [Tally().requires_grad_(False) for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    ingot.export(
        {"add": models[0].add, "guess": models[0].guess},
        {"add": (torch.tensor([1, 2, 3]),), "guess": ()},
        path,
        {"add": ({0: Dim("n", min=1, max=16)},)},
        ["sm_90", "cpu"],
        tune=False,
        weights=path.with_suffix(".weights"),
    )
    for state, count in (0, 1), (1, 16), (0, 5):
        record.call(models[state].add, torch.randint(10, (count,)), entry="add", state=state)
        record.call(models[state].guess, entry="guess", state=state)


def steps(path, record):
    def model(x, limit, counts):
        counts += 1
        _, grown = torch.while_loop(lambda i, y: i < limit, lambda i, y: (i + 1, y * 1.5), (limit * 0, x))
        chosen = torch.cond(x.sum() > 0, torch.sin, torch.cos, (grown,))
        values = torch.linalg.eigvalsh(x + x.T)
        noise = torch.rand_like(x)
        return chosen, values, x[: int(counts[0])], (noise >= 0) & (noise < 1), x.cumsum(0).flatten()[x.flatten() > 0]

    example = (torch.randn(4, 4), torch.tensor(2), torch.tensor([1, 0]))
    ingot.export(model, example, path, None, ["cpu"], tune=False, host_ops=["aten::_linalg_eigh"])
    for sign, limit in (1, 0), (-1, 3):
        record.call(model, torch.randn(4, 4) + sign, torch.tensor(limit), torch.tensor([limit, 5]))


@triton.jit
def every_kind(x, ids, product, running, counts, picked, swapped, total):
    at = tl.arange(0, 16)
    square = at[:, None] * 16 + at[None, :]
    tile, index = tl.load(x + square), tl.load(ids + at)
    tl.device_assert(index >= 0, "an id is negative")
    tl.store(product + square, tl.dot(tile, tl.trans(tile)))
    tl.store(running + square, tl.cumsum(tile.to(tl.float32), 1))
    tl.store(counts + at, tl.histogram(index, 16))
    tl.store(picked + at, tl.gather(tl.max(tile, 1), index, 0))
    even, odd = tl.split(tl.reshape(index, (8, 2)))
    tl.store(swapped + at, tl.reshape(tl.join(odd, even), (16,)))
    for _ in range(tl.num_programs(0) + 1):
        tl.atomic_add(total + index, at)


def tiles(path, record):
    def plain(x, ids):
        wide, index = x.float(), ids.long()
        counts = index.bincount(minlength=16).int()
        total = torch.zeros(16, dtype=torch.int32).index_add(0, index, 2 * torch.arange(16, dtype=torch.int32))
        return wide @ wide.T, wide.cumsum(1), counts, wide.amax(1)[index], ids.view(8, 2).flip(1).flatten(), total

    def model(x, ids):
        results = [x.new_empty(16, 16, dtype=torch.float32) for _ in range(2)]
        results += [torch.empty_like(ids), x.new_empty(16, dtype=torch.float32), torch.empty_like(ids)]
        results += [torch.zeros_like(ids)]
        every_kind[(1,)](x, ids, *results)
        return tuple(results)

    def arguments():
        return torch.randn(16, 16).bfloat16(), torch.randint(16, (16,), dtype=torch.int32)

    ingot.export(model, arguments(), path, None, ["cpu"], tune=False)
    record.call(plain, *arguments())


def batching(path, record):
    table = torch.randn(8, 2)

    def forward(ids, mask):
        states = nn.functional.embedding(ids, table) * mask[..., None]
        return {"states": states, "pooled": states.sum(1)}

    def bags(items, offsets, scale=1.0):
        return (nn.functional.embedding_bag(items, table, offsets, mode="sum", include_last_offset=True) * scale,)

    rows, tokens, items = Dim("rows", min=1, max=8), Dim("tokens", min=1, max=8), Dim("items", min=1, max=32)
    jagged = torch.tensor([1, 7, 2]).int(), torch.tensor([0, 1, 3]).int(), 2.0
    ingot.export(
        {"forward": forward, "bags": bags},
        {"forward": (torch.randint(8, (2, 3)), torch.ones(2, 3).long()), "bags": jagged},
        path,
        {"forward": ((rows, tokens), (rows, tokens)), "bags": ((items,), (rows + 1,), None)},
        ["cpu"],
        tune=False,
        batching={
            "forward": ingot.Batching(rows, pad={tokens: 0}),
            "bags": ingot.Batching(rows, offsets={"offsets": items}),
        },
    )
    record.call(bags, *jagged, entry="bags")


def main():
    for make in scalars, targets, entries, steps, tiles, batching:
        path = FOLDER / f"version-1-{make.__name__}.ingot"
        if not path.exists():
            torch.manual_seed(0)
            make(path, record := Record())
            save_file(record.tensors, path.with_suffix(".safetensors"), {"calls": json.dumps(record.calls)})


if __name__ == "__main__":
    main()
