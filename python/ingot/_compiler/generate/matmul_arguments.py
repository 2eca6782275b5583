"""What each form of the matmul template takes, after the generated functions and their parameters."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import triton.language as tl

from ingot._compiler.generate import libraries
from ingot._compiler.generate.calls import Placement, described, extent, index_type
from ingot._compiler.plan.tilings import Tiling
from ingot._compiler.sizes.exprs import Expr, blocks_of, expr_of
from ingot._compiler.triton.binaries import always_multiple
from ingot._compiler.triton.call import Constant, Descriptor, Leaf, Pointer

if TYPE_CHECKING:
    from ingot._compiler.generate.matmul import Matmul

_WIDEST_HALF = 128
# Such a tile has the registers to load for its epilogue before its loop, and would otherwise end by waiting for that.
# One of two sums may be twice as large, and so may one with descriptors whose pipeline leaves room for few others.
_SMALL_TILE, _DEEP = 4096, 512
_SUMS = {torch.float64: (tl.float64, "*fp64"), torch.int8: (tl.int32, "*i32")}
# The registers that a thread of an unrolled loop needs beside its operands and sums.
_OVERHEAD, _ONE_ROW_OVERHEAD = 40, 52


def _descriptor(
    placement: Placement | None, sizes: tuple[Expr, Expr], block: tuple[int, int], item: int
) -> Descriptor | None:
    """Of the matrix or its transpose, if its lines have a fixed length and stride, both multiples of 16 bytes."""
    if placement is None or not always_multiple(placement.pointer.offset):
        return None
    strides = libraries.matrix_strides(placement, *sizes)[1:]
    order = 1 if strides[1] == 1 else -1
    (lines, length), (stride, step) = sizes[::order], strides[::order]
    fixed = isinstance(length, int) and isinstance(stride, int)
    if not (fixed and step == 1 and 0 < length <= stride and length * item % 16 == stride * item % 16 == 0):
        return None
    name = f"tensordesc<{placement.pointer.type[1:]}{list(block[::order])}>"
    return Descriptor(placement.pointer, name, (lines, length), (stride, 1), False)


def _in_halves(step: Matmul, tiling: Tiling) -> bool:
    """A persistent kernel has no shared memory for both a whole tile of its result and one that it loads."""
    return tiling.programs > 0 and tiling.n > _WIDEST_HALF and step.code.heavy.loads_tiles and step.sides == 1


def descriptors(step: Matmul, tiling: Tiling) -> dict[str, Descriptor | None]:
    (_, m, n, k, _), heavy, placed = step.code.extents, step.code.heavy, step.code.placed
    result, columns, item = placed(heavy.result), tiling.n // step.sides, step.dtype.itemsize
    rights = [heavy.operands[1], *([heavy.second or heavy.operands[1]] if step.second_loader(tiling) else [])]
    rows = expr_of(blocks_of(m, tiling.m) * tiling.m) if step.slack else m
    found = {"a": _descriptor(placed(heavy.operands[0][2]), (rows, k), (tiling.m, tiling.k), item)}
    for name, (_, _, at) in zip("bc", rights):
        found[name] = _descriptor(placed(at), (k, n), (tiling.k, tiling.n // len(rights)), item)
    if result and tiling.splits == 1 and always_multiple(step.operands[result.pointer.base].offset):
        sizes, block = (m, step.extents[2] // step.sides), (tiling.m, columns >> _in_halves(step, tiling))
        found["out"] = _descriptor(result, sizes, block, step.dtypes[result.pointer.base].itemsize)
    return found


def parts_of(step: Matmul) -> Pointer:
    return Pointer(len(step.dtypes), _SUMS.get(step.dtype, (None, "*fp32"))[1], 0)


def _plain(step: Matmul, tiling: Tiling, bits: int) -> dict[str, Leaf]:
    (batch, m, n, k, taps), heavy = step.code.extents, step.code.heavy
    left, right = (step.code.placed(at) for _, _, at in heavy.operands[:2])
    maps = descriptors(step, tiling) if tiling.tma else {}
    has_room = tiling.tma and not tiling.programs and k >= _DEEP
    constants = {
        "SUM": _SUMS.get(step.dtype, (tl.float32,))[0],
        "PRECISION": "ieee" if heavy.exact else "tf32",
        "BATCHED": batch != 1,
        "TAPPED": taps != step.fields,
        "FIELDS": step.fields,
        "PTX": step.ptx and step.unpacks,
        "WHOLE_DEPTH": isinstance(k, int) and k * step.fields % tiling.k == 0,
        "WHOLE_WIDTH": isinstance(n, int) and n % (tiling.n // (2 if heavy.second else 1)) == 0,
        "TURN_A": bool(maps and left and libraries.matrix_strides(left, m, k)[2] != 1),
        "TURN_B": bool(maps and right and libraries.matrix_strides(right, k, n)[2] != 1),
        "DISTANCE": heavy.distance,
        "ROWS": tiling.m,
        "COLUMNS": tiling.n // step.sides,
        "DEPTH": tiling.k // step.fields,
        "SHARES": tiling.shares,
        "HALVES": _in_halves(step, tiling),
        "PROGRAMS": tiling.programs,
        "SPLITS": tiling.splits,
        "EARLY": tiling.m * tiling.n <= _SMALL_TILE * (2 if has_room else step.sides),
    }
    sizes = {"n": n // 2 if heavy.distance else n, "k": k, "taps": taps if step.fields == 1 else 1}
    return {
        **{name: maps.get(name) or Constant(None) for name in ("a", "b", "c", "out")},
        "parts": parts_of(step) if tiling.splits > 1 else Constant(None),
        "m": extent(m, bits, align=heavy.op == "matmul" and bool(left and left.strides[1] == 1)),
        **{name: extent(size, bits, align=name != "taps") for name, size in sizes.items()},
        "INDEX": index_type(bits),
        **{name: Constant(value) for name, value in constants.items()},
    }


def _specialised(step: Matmul, tiling: Tiling) -> dict[str, Leaf]:
    (_, m, n, k, _), heavy, half = step.code.extents, step.code.heavy, tiling.n // 2
    a, *rights = (found for name, found in descriptors(step, tiling).items() if name != "out" and found)
    period, lines = 2 * heavy.distance or n, min(heavy.distance or half, half)
    found: dict[str, Leaf] = {
        "a": described(a.pointer, a.sizes, a.strides, (tiling.m, tiling.k)),
        "c": Constant(None),
    }
    for name, right in zip("bc" if heavy.second else "b", rights):
        sizes, strides = (n // period, period, k), (period * right.strides[0], *right.strides)
        found[name] = described(right.pointer, sizes, strides, (half // lines, lines, tiling.k))
    constants = {"n": n // 2 if heavy.distance else n, "k": k, "programs": tiling.programs}
    constants |= {"DISTANCE": heavy.distance, "COLUMNS": tiling.n // step.sides, "STAGES": tiling.stages}
    return found | {"m": extent(m, 32, align=False)} | {name: Constant(value) for name, value in constants.items()}


def _unrolled(step: Matmul, tiling: Tiling) -> dict[str, Leaf]:
    """The loads ahead fill a thread's registers, most of them with weights unless those are staged."""
    (_, m, n, k, _), heavy, threads = step.code.extents, step.code.heavy, 32 * tiling.warps
    n, columns = n // 2 if heavy.distance else n, tiling.n // step.sides
    room = tiling.registers - _OVERHEAD - tiling.m * tiling.n // 32
    # A word of fields comes with about as many bytes of scales.
    left, right = (
        tiling.m * tiling.k // 2 // threads,
        tiling.n * tiling.k // threads * (4 if step.fields > 1 else 1) // 2,
    )
    blocks = 1 if tiling.staged else max(min(-(-k // tiling.k), room * 3 // 5 // right), 1)
    b, c = (
        step.code.placed(at) if tiling.staged else None
        for _, _, at in (heavy.operands[1], heavy.second or heavy.operands[1])
    )
    constants = {"n": n, "K": k, "STRIDE": b and b.strides[2], "WHOLE_WIDTH": n % columns == 0}
    constants |= {"DISTANCE": heavy.distance, "ROWS": tiling.m, "COLUMNS": columns, "DEPTH": tiling.k}
    constants |= {"SHARES": tiling.warps, "FIELDS": step.fields, "RIGHT_AHEAD": blocks * step.fields - 1}
    constants |= {"LEFT_AHEAD": max((room - blocks * right) // left - 1, 0)}
    return {
        "b": b.pointer if b else Constant(None),
        "c": c.pointer if c and step.sides > 1 else Constant(None),
        "m": extent(m, 32, align=False),
        **{name: Constant(value) for name, value in constants.items()},
    }


def _one_row(step: Matmul, tiling: Tiling) -> dict[str, Leaf]:
    """The weights ahead fill the registers that the row leaves. Words of codes come with as many bytes of scales."""
    (_, m, n, k, _), heavy, threads = step.code.extents, step.code.heavy, 32 * tiling.warps
    n, columns, depth = n // 2 if heavy.distance else n, tiling.n // step.sides, tiling.k // (heavy.word_bytes or 2)
    blocks = -(-k // depth)
    room = tiling.registers - _ONE_ROW_OVERHEAD - -(-blocks * step.fields // 8) * 4 * depth // threads
    ahead = max(min(blocks, room // (tiling.n * tiling.k * (2 if step.fields > 1 else 1) // (4 * threads))), 1)
    constants = {"n": n, "K": k, "WHOLE_WIDTH": n % columns == 0, "DISTANCE": heavy.distance, "COLUMNS": columns}
    constants |= {"DEPTH": depth, "SHARES": tiling.warps, "FIELDS": step.fields, "AHEAD": ahead * step.fields}
    return {"m": extent(m, 32, align=False), **{name: Constant(value) for name, value in constants.items()}}


def arguments(step: Matmul, tiling: Tiling, bits: int) -> dict[str, Leaf]:
    if tiling.specialised:
        return _specialised(step, tiling)
    if tiling.unrolled:
        return (_one_row if tiling.m == 1 else _unrolled)(step, tiling)
    return _plain(step, tiling, bits)
