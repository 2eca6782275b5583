"""Scans that Inductor cannot split over long rows, and fbgemm's prefix sum."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ingot._compiler.kernels.ordering import sort_keys
from ingot._compiler.kernels.signature import Int, Ptr, Tile
from ingot._compiler.kernels.sizes import block_for, dense
from ingot._compiler.kernels.table import form

aten = torch.ops.aten


@triton.jit
def _larger(a: Tile, b: Tile) -> Tile:
    return tl.maximum(a, b)


@triton.jit(do_not_specialize=["length"])
def scan_max_index(keys: Ptr, out: Ptr, length: Int, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) * length
    best = tl.load(keys + row, length > 0, 0)
    best_at = tl.zeros([], tl.int64)
    for start in range(0, length, BLOCK):
        at = start + tl.arange(0, BLOCK).to(tl.int64)
        key = tl.load(keys + row + at, at < length, 0)
        running = tl.maximum(tl.associative_scan(key, 0, _larger), best)
        running_at = tl.associative_scan(tl.where(key == running, at, best_at), 0, _larger)
        tl.store(out + row + at, running_at, at < length)
        best, best_at = tl.max(running, 0), tl.max(running_at, 0)


def running_max_index(keys: Tensor) -> Tensor:
    """For each place on the last axis of these integers, the latest index of the maximum up to there."""
    out = keys.new_empty(keys.shape, dtype=torch.int64)
    length = keys.shape[-1]
    scan_max_index[(math.prod(keys.shape[:-1]),)](dense(keys), out, length, BLOCK=block_for(length, 32, 1024))
    return out


def _running_extreme(x: Tensor, dim: int, smallest: bool) -> tuple[Tensor, Tensor]:
    if x.dim() == 0:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    # Negating a float keeps NaN on top, where it must stay for a minimum too.
    keys = sort_keys(-x) if smallest and x.is_floating_point() else sort_keys(x, smallest)
    index = dense(running_max_index(keys.movedim(dim, -1)).movedim(-1, dim))
    return dense(x.gather(dim, index)), index


@form(aten.cummax.default)
def cummax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _running_extreme(x, dim, smallest=False)


@form(aten.cummin.default)
def cummin(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _running_extreme(x, dim, smallest=True)


@triton.jit(do_not_specialize=["length"])
def scan_offsets(lengths: Ptr, out: Ptr, length: Int, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    out += row * (length + 1)
    total = tl.zeros([], out.dtype.element_ty)
    tl.store(out, total)
    for start in range(0, length, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(lengths + row * length + at, at < length, 0)
        tl.store(out + 1 + at, total + tl.cumsum(values, 0), at < length)
        total += tl.sum(values, 0)


@form("fbgemm::asynchronous_complete_cumsum")
def complete_cumsum(t_in: Tensor) -> Tensor:
    """A zero, then the running sums of the last axis. Its rows are batches' lengths: short enough for one program."""
    *lead, length = t_in.shape
    out = t_in.new_empty([*lead, length + 1])
    scan_offsets[(math.prod(lead),)](dense(t_in), out, length, BLOCK=block_for(length, 32, 2048))
    return out
