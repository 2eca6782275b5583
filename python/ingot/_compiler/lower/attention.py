"""Attention. Each of PyTorch's ops for it is checked and broadcast at capture, and reaches the tape as one of ours."""

from __future__ import annotations

import dataclasses
import math
import struct
from typing import Any

import torch

from ingot._compiler import _ir
from ingot._compiler._ir import Index
from ingot._compiler.lower.matmul import takes_tf32
from ingot._compiler.lower.table import Call, rule
from ingot._compiler.lower.tensor import Tensor, apply, flatten, where

_FEW_QUERIES = 16
# With few queries in so few heads, the keys are split into shares, each for a program of its own.
_MOST_HEADS, _LEAST_KEYS, _MANY_KEYS = 256, 512, 8192
_SHARES, _KEYS_TOGETHER = 16, 64


def _at_most(size: Index, limit: int) -> bool:
    return _ir.is_non_negative(limit - size)


def _kept(seed: Tensor, shape: tuple[Index, ...], dropout: float) -> Tensor:
    """The factor of each weight. The backward kernels draw the same numbers, with `tl.rand`."""
    bits = apply("random", seed, seed.graph.index(shape, lambda *point: flatten(point, shape))).to(torch.int32)
    fraction = where(bits < 0, ~bits, bits).to(torch.float32) * 4.6566127342e-10
    return where(fraction >= dropout, seed.graph.full(shape, 1 / (1 - dropout) if dropout < 1 else 0, torch.float32), 0)


@dataclasses.dataclass(frozen=True)
class _Scoring:
    """How the product of a query and a key becomes a score. If `rescored`, the last operand stands in its place."""

    scale: float
    diagonal: Any
    rescored: bool


def _parts(q: Tensor, k: Tensor, v: Tensor, scores: list[Tensor], scoring: _Scoring) -> list[Tensor]:
    """The result, and each query's largest score and sum of weights, all with the heads before the queries."""
    (batch, heads, queries, _), graph = q.shape, q.graph
    diagonal = [] if scoring.diagonal is None else [scoring.diagonal]
    fields = {"at": diagonal, "axes": [4] * scoring.rescored, "exact": not takes_tf32()}
    (bits,) = struct.unpack("Q", struct.pack("d", scoring.scale))
    shapes = (batch, queries, heads, v.shape[3]), (batch, queries, heads), (batch, queries, heads)
    return [
        graph.add("attention", torch.float32, shape, q, k, v, *scores, number=number, bits=bits, **fields).permute(
            [0, 2, 1, 3][: len(shape)]
        )
        for number, shape in enumerate(shapes)
    ]


def _hiding(scores: list[Tensor], seen: Tensor) -> list[Tensor]:
    if not scores:
        return [seen]
    return [scores[0] & seen if scores[0].dtype == torch.bool else where(seen, scores[0], -math.inf), *scores[1:]]


def _in_shares(q: Tensor, k: Tensor, v: Tensor, scores: list[Tensor], scoring: _Scoring) -> list[Tensor]:
    """As `_parts`. Each share of the keys is one more item of the batch."""
    (batch, heads, queries, _), keys, graph = q.shape, k.shape[2], q.graph
    shares = _SHARES if _at_most(keys, _MANY_KEYS) else 2 * _SHARES
    share = (keys + shares * _KEYS_TOGETHER - 1) // (shares * _KEYS_TOGETHER) * _KEYS_TOGETHER

    def split(x: Tensor, axis: int) -> Tensor:
        def at(item: Index, *point: Index) -> list[Index]:
            return [item // shares, *(item % shares * share + i if a == axis else i for a, i in enumerate(point, 1))]

        return x.padded([batch * shares, *(share if a == axis else n for a, n in enumerate(x.shape[1:], 1))], at, 0)

    scores = [split(x, 3) for x in scores]
    if share * shares != keys:
        key = graph.index([batch * shares, heads, queries, share], lambda item, h, i, j: item % shares * share + j)
        scores = _hiding(scores, key < keys)
    own = q.view([batch * shares, *q.shape[1:]], lambda item, *point: [item // shares, *point])
    # The sums of each row are repeated for each channel, so that one kernel does all the rest.
    shape = batch, shares, heads, queries, v.shape[3]
    result, largest, total = (
        x.view(shape, lambda item, part, *point, x=x: [item * shares + part, *point[: x.ndim - 1]])
        for x in _parts(own, split(k, 2), split(v, 2), scores, scoring)
    )
    top = largest.reduce("max", [1], keep=True)
    weight = total * apply("exp", largest - where(top.eq(-math.inf), 0, top))
    whole = weight.reduce("add", [1])
    result = apply("quick_div", (result * weight).reduce("add", [1]), where(whole.eq(0), 1, whole))
    by_row = (x.view(whole.shape[:3], lambda *point: [*point, 0]) for x in (top.reshape(whole.shape), whole))
    return [result, *by_row]


def _for_few_queries(q: Tensor, k: Tensor, v: Tensor, scores: list[Tensor], scoring: _Scoring) -> list[Tensor]:
    """As `_parts`. The heads that share keys become rows of one block, which loads those keys once."""
    (batch, heads, queries, _), (_, own, keys, _) = q.shape, k.shape
    if scoring.diagonal is not None:
        ahead = q.graph.index([batch, heads, queries, keys], lambda item, head, i, j: j - i)
        scores, scoring = _hiding(scores, ahead <= scoring.diagonal), dataclasses.replace(scoring, diagonal=None)
    q, *scores = (x.reshape([batch * own, 1, heads // own * queries, x.shape[3]]) for x in (q, *scores))
    k, v = (x.reshape([batch * own, 1, *x.shape[2:]]) for x in (k, v))
    few = (batch * own).hint <= _MOST_HEADS and not _at_most(keys, _LEAST_KEYS)
    found = (_in_shares if few else _parts)(q, k, v, scores, scoring)
    return [x.reshape([batch, heads, queries, *x.shape[3:]]) for x in found]


@rule(torch.ops.ingot.scores)
def _scores(call: Call, q: Tensor, k: Tensor) -> Tensor:
    batch, heads, _, d = q.shape
    k = k.view([batch, heads, k.shape[2], d], lambda i, head, *point: [i, head // (heads // k.shape[1]), *point])
    return call.graph.add("scores", torch.float32, [*q.shape[:3], k.shape[2]], q, k)


@rule(torch.ops.ingot.attend)
def attend(
    call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seeds: Tensor | None, scale: float,
    dropout: float, diagonal: Any, rescored: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    # Sizes that only a guard makes equal become the same.
    (outer, batch, heads, queries, d), keys = q.shape, k.shape[3]
    alike = k.shape[2] == v.shape[2] and heads.constant is not None and k.shape[2].constant is not None
    own = k.shape[2] if alike else heads

    def four(x: Tensor, *sizes: Index) -> Tensor:
        group = sizes[0] // x.shape[2] if x.shape[2] != sizes[0] else Index(1)
        return x.view([outer * batch, *sizes], lambda i, head, *point: [i // batch, i % batch, head // group, *point])

    q, k, v = four(q, heads, queries, d), four(k, own, keys, d), four(v, own, keys, v.shape[4])
    scores = [] if mask is None else [four(mask.to(torch.float32) if mask.is_float else mask, heads, queries, keys)]
    shape = (*q.shape[:3], keys)
    everything = [call.graph.full(shape, True, torch.bool)]
    if rescored is not None:
        scores = [*(scores or everything), four(rescored, heads, queries, keys)]
    elif seeds is not None and dropout > 0:
        scores = [*(scores or everything), _kept(seeds.reshape(()), shape, dropout)]
    scoring = _Scoring(scale, diagonal, rescored is not None)
    gains = _at_most(queries, _FEW_QUERIES) and (own != heads or not _at_most(keys, _LEAST_KEYS))
    result, largest, total = (_for_few_queries if gains else _parts)(q, k, v, scores, scoring)
    return result.reshape(call.shape), where(total.eq(0), 0, largest + apply("log", total)).reshape(call.shape[:-1])
