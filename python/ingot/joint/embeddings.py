"""The gradients of embeddings and of their bags, as decompositions for the `ingot` pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ingot._compiler.kernels.sizes import accumulator

aten = torch.ops.aten
_MEAN, _MAX = 1, 2


def _embedding_gradient(gradient: Tensor, indices: Tensor, count: int, padding: int, by_frequency: bool) -> Any:
    """Sums only the rows that were looked up. PyTorch's clears and converts a whole table in float32."""
    if by_frequency or gradient.itemsize >= 4 or not 0 < 2 * indices.numel() <= count:
        return NotImplemented
    rows, width = indices.reshape(-1).long(), gradient.shape[-1]
    terms = torch.where((rows != padding)[:, None], gradient.reshape(len(rows), width).float(), 0)
    # Of the lookups of one row, any one may win here. All then add to its sum, and all store the same total.
    leaders = rows.new_zeros(count).index_put([rows], torch.arange(len(rows), device=rows.device))[rows]
    sums = terms.new_zeros(terms.shape).index_put([leaders], terms, accumulate=True)
    return gradient.new_zeros(count, width).index_put([rows], sums[leaders].to(gradient.dtype))


def _bags(gradient: Tensor, indices: Tensor, offsets: Tensor, padding: int) -> tuple[Tensor, Tensor]:
    """The bag of each index, and whether it counts. What else the forward op gives differs from device to device."""
    places = torch.arange(len(indices), device=indices.device, dtype=offsets.dtype)
    bags = torch.searchsorted(offsets.contiguous(), places, right=True) - 1
    counted = (bags < len(gradient)) & (indices != padding)
    return torch.where(counted, bags, 0), counted


def _table_gradient(
    gradient: Tensor, indices: Tensor, offsets: Tensor, bags: Tensor, sizes: Tensor, winners: Tensor, count: int,
    by_frequency: bool, mode: int, sparse: bool, weights: Tensor | None, padding: int = -1,
) -> Any:  # fmt: skip
    if by_frequency or sparse or not len(gradient):
        return NotImplemented
    (bags, counted), wide = _bags(gradient, indices, offsets, padding), gradient.to(accumulator(gradient.dtype))
    sizes = bags.new_zeros(len(gradient)).index_add(0, bags, counted.long())[:, None]
    total = wide.new_zeros(count, wide.shape[1])
    if mode == _MAX:
        return total.scatter_add(0, winners.long(), torch.where(sizes > 0, wide, 0)).to(gradient.dtype)
    terms = (wide / sizes if mode == _MEAN else wide)[bags]
    terms = terms if weights is None else terms * weights[:, None]
    return total.index_add(0, indices, torch.where(counted[:, None], terms, 0)).to(gradient.dtype)


def _weights_gradient(
    gradient: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, bags: Tensor, mode: int, padding: int = -1
) -> Any:
    if not len(gradient):
        return NotImplemented
    bags, counted = _bags(gradient, indices, offsets, padding)
    sums = (gradient[bags].to(accumulator(gradient.dtype)) * table[indices]).sum(1)
    return torch.where(counted, sums, 0).to(gradient.dtype)


GRADIENTS = {
    aten.embedding_dense_backward.default: _embedding_gradient,
    aten._embedding_bag_backward.default: _table_gradient,
    aten._embedding_bag_per_sample_weights_backward.default: _weights_gradient,
}
