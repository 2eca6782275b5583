"""Page tables, and plain references for what ingot.ops does with them."""

import dataclasses
import itertools
import math

import torch


@dataclasses.dataclass
class Table:
    """Sequences of these lengths, on shuffled pages of a cache that has `pages`."""

    lengths: list
    page_size: int
    pages: int
    device: str

    def __post_init__(self):
        counts = [-(-length // self.page_size) for length in self.lengths]
        self.starts = [0, *itertools.accumulate(counts)]
        self.order = torch.randperm(self.pages)[: self.starts[-1]].tolist()
        last = [length - max(count - 1, 0) * self.page_size for length, count in zip(self.lengths, counts)]
        self.indptr, self.indices, self.last = (ints(values, self.device) for values in (self.starts, self.order, last))
        self.tensors = (self.indptr, self.indices, self.last)

    def place(self, sequence, position):
        return self.order[self.starts[sequence] + position // self.page_size], position % self.page_size

    def gather(self, cache, sequence):
        """One sequence's tokens, from a cache of [page, slot, head, channel]."""
        return cache[self.order[self.starts[sequence] : self.starts[sequence + 1]]].flatten(0, 1)[
            : self.lengths[sequence]
        ]


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def arranged(keys, values, layout, joint):
    """A copy of [page, slot, head, channel] caches in one of the four forms, and views of it in the first form."""
    turn = (lambda x: x.transpose(1, 2)) if layout == "HND" else (lambda x: x)
    pair = (turn(keys).clone(memory_format=torch.contiguous_format), turn(values).contiguous().clone())
    cache = torch.stack(pair, 1) if joint else pair
    return cache, [turn(part) for part in (cache.unbind(1) if joint else cache)]


def dense_attention(q, keys, values, table, window=-1, cap=None, scale=None):
    """The result, and the base-2 log of the sum of exponentials, in float64."""
    outs, sums, keys, values = [], [], keys.double(), values.double()
    for sequence, query in enumerate(q.double()):
        k, v = (table.gather(cache, sequence)[0 if window < 0 else -window - 1 :] for cache in (keys, values))
        k, v = (x.repeat_interleave(len(query) // x.shape[1], 1) for x in (k, v))
        scores = torch.einsum("hd,nhd->hn", query, k) * (scale or query.shape[1] ** -0.5)
        scores = cap * torch.tanh(scores / cap) if cap else scores
        outs.append(torch.einsum("hn,nhd->hd", scores.softmax(1), v))
        sums.append(scores.logsumexp(1) / math.log(2))
    return torch.stack(outs), torch.stack(sums)


def kept_tokens(probs, top_k=None, top_p=None, min_p=None, joint=False, slack=0.0):
    """Which tokens the filters keep, found by sorting. `slack` moves top-p's boundary, for rounding."""
    probs = probs.double().cpu()

    def column(value):
        return torch.as_tensor(value).cpu().expand(len(probs))[:, None]

    ordered = probs.sort(1, descending=True).values
    larger = torch.searchsorted(-ordered, -probs)
    kept = probs > 0
    if top_k is not None:
        kept &= (larger < column(top_k)) | (column(top_k) <= 0)
    if top_p is not None:
        total = (probs if joint else probs * kept).sum(1, keepdim=True)
        ahead = torch.nn.functional.pad(ordered.cumsum(1), (1, 0)).gather(1, larger)
        kept &= (ahead < (column(top_p) + slack) * total) | (larger == 0) | (column(top_p) >= 1)
    if min_p is not None:
        kept &= probs >= ordered[:, :1] * column(min_p)
    return kept
