"""Runs the text of a kernel's body: as a Triton kernel, or in PyTorch with all its programs at once.

The body sees the matrices `a`, `b` and `out`; `rows` and `columns`, which are the sizes of `out`; and `row` and
`column`, the coordinates of its program's tile. It may use the functions here.
"""

import collections
import types

import numpy as np
import torch
import triton
import triton.language as tl

from fuzzer.referee import Undefined
from ingot._compiler.triton.written import kernel_from

_KERNEL = """
def fuzzed(a, b, out, rows, columns, R: tl.constexpr, C: tl.constexpr, AXIS: tl.constexpr):
    row = tl.program_id(AXIS) * R + tl.arange(0, R)[:, None]
    column = tl.program_id(1 - AXIS) * C + tl.arange(0, C)[None, :]
"""


@triton.jit
def load(x, row, column, mask, other):
    at, mask = tl.broadcast(x[0] + row * x[1] + column * x[2], mask)
    return tl.load(at, mask, other)


@triton.jit
def store(x, row, column, value, mask):
    at, mask = tl.broadcast(x[0] + row * x[1] + column * x[2], mask)
    tl.store(at, value, mask)


@triton.jit
def quotient(a, b):
    return a // b


def _grid(out, tile, whole_rows):
    return triton.cdiv(out.shape[0], tile[0]), 1 if whole_rows else triton.cdiv(out.shape[1], tile[1])


def in_triton(body, tile, axis, whole_rows, a, b, out=None):
    """`axis` is the grid's axis for the rows. With `whole_rows` one program takes a row, or as much as its tile has."""
    out = a.new_empty(a.shape) if out is None else out
    kernel = kernel_from(_KERNEL + "".join(f"    {line}\n" for line in body), "fuzzed", __name__)
    grid = _grid(out, tile, whole_rows)[:: 1 - 2 * axis]
    kernel[grid](*((x, *x.stride()) for x in (a, b, out)), *out.shape, *tile, axis, num_warps=1, enable_fp_fusion=False)
    return out


class _Memory:
    """Raises `Undefined` for an access out of bounds, for a read of what `empty` does not hold yet, and where two lanes
    touch an element and one of them writes.
    """

    def __init__(self, programs, empty):
        self._programs, self._empty, self._touches = programs, empty, collections.defaultdict(list)

    def _touch(self, x, row, column, mask, writes):
        row, column, mask = np.broadcast_arrays(row.numpy(), column.numpy(), mask.numpy(), self._programs)[:3]
        lanes = np.arange(mask.size).reshape(mask.shape) * 4 + (mask.shape[-2] > 1) * 2 + (mask.shape[-1] > 1)
        at = row[mask].astype(np.int64), column[mask].astype(np.int64)
        if not all(((i >= 0) & (i < size)).all() for i, size in zip(at, x.shape)):
            raise Undefined("an access is out of bounds")
        places = x.storage_offset() + at[0] * x.stride(0) + at[1] * x.stride(1)
        if x is self._empty and not writes and not np.isin(places, self.written(x)).all():
            raise Undefined("an element is read before it is written")
        self._touches[x.untyped_storage()._cdata].append((places, lanes[mask], writes, x.itemsize))
        return torch.from_numpy(mask.copy()), tuple(map(torch.from_numpy, at))

    def load(self, x, row, column, mask, other):
        mask, at = self._touch(x, row, column, mask, False)
        return torch.full(mask.shape, other or 0, dtype=x.dtype).masked_scatter(mask, x[at])

    def store(self, x, row, column, value, mask):
        mask, at = self._touch(x, row, column, mask, True)
        x[at] = value.expand(mask.shape).masked_select(mask).to(x.dtype)

    def written(self, x):
        found = [places for places, _, writes, _ in self._touches[x.untyped_storage()._cdata] if writes]
        return np.unique(np.concatenate([np.zeros(0, np.int64), *found]))

    def check(self, out):
        touches, written = self._touches[out.untyped_storage()._cdata], self.written(out)
        places, lanes = (np.concatenate([touch[i] for touch in touches]) for i in (0, 1))
        pairs = np.unique(np.stack([places, lanes])[:, np.isin(places, written)], axis=1)
        if pairs.shape[1] != len(written) or len({touch[3] for touch in touches}) > 1:
            raise Undefined("lanes race")


def _extreme(name, loser):
    """Triton's passes over a NaN."""

    def reduce(x, axis, keep_dims):
        if not x.is_floating_point():
            return getattr(x, name)(axis - 2, True)
        found = getattr(x.masked_fill(x != x, loser), name)(axis - 2, True)
        return found.masked_fill((x != x).all(axis - 2, True), torch.nan)

    return reduce


_LANGUAGE = types.SimpleNamespace(
    **{name: getattr(torch, name) for name in ("where", "abs", "float16", "bfloat16", "float32", "int32", "int64")},
    sum=lambda x, axis, keep_dims: x.sum(axis - 2, True, dtype=x.dtype),
    max=_extreme("amax", -torch.inf),
    min=_extreme("amin", torch.inf),
    maximum=torch.fmax,
)


def in_pytorch(body, tile, axis, whole_rows, a, b, out=None):
    fresh, out = out is None, a.new_zeros(a.shape) if out is None else out
    down, across = _grid(out, tile, whole_rows)
    memory = _Memory(np.zeros((down, across, 1, 1)), out if fresh else None)
    names = {"a": a, "b": b, "out": out, "rows": out.shape[0], "columns": out.shape[1], "R": tile[0], "C": tile[1]}
    names["row"] = torch.arange(down * tile[0], dtype=torch.int32).view(down, 1, tile[0], 1)
    names["column"] = torch.arange(across * tile[1], dtype=torch.int32).view(1, across, 1, tile[1])
    names |= {"tl": _LANGUAGE, "load": memory.load, "store": memory.store}
    exec("\n".join(body), names | {"quotient": lambda x, y: x.div(y, rounding_mode="trunc")})
    memory.check(out)
    if fresh and len(memory.written(out)) != out.numel():
        raise Undefined("a part of the result is not written")
    return out
