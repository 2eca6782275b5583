"""The launches of a matmul or a convolution: for each range of row counts, a tiling of the template, or a library."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Collection
from typing import Any

import sympy
import torch
import triton.language as tl

from ingot._compiler.generate import libraries
from ingot._compiler.generate.calls import Placement, Source, extent, index_type
from ingot._compiler.plan import steps, tilings
from ingot._compiler.plan.tilings import Choice, Shape, Tiling, fit
from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.sizes.exprs import Expr, blocks_of, expr_of, smallest, value_at
from ingot._compiler.triton.binaries import always_multiple
from ingot._compiler.triton.call import Constant, Descriptor, KernelCall, Leaf, Pointer
from ingot._compiler.triton.targets import Target

_TMA_ARCH = 90
# Upper ends of ranges of row counts. A batch of images has many rows for each item, and needs more ranges.
_UNTUNED_BUCKETS = (32, 256, 4096)
_UNTUNED_IMAGE_BUCKETS, _IMAGE_BUCKETS = (1024, 16384, 65536), (65536, 262144)
# Untuned, the library takes over at this many multiply-adds. Opening it costs far more than a small matmul saves.
_LIBRARY_WORK = 1 << 30
# Below this depth, to pass over the result again would cost more than the library gains.
_LIBRARY_DEPTH = 2048
# Up to this depth a tile's time is mostly its epilogue's, which only a second program on the same SM can hide.
_SHALLOW = 256
_REST_BLOCK = 2048
# Where there are never more rows than this, as when a batch decodes, a single row gets a tiling of its own.
_ONE_ROW_OF = 64
_GATHERED_DEPTH, _WIDEST_HALF = 32, 128
_LIBDEVICE = re.compile(r"libdevice\.\w+|tl\.\w+_rn|logaddexp")


def _descriptor(placement: Placement | None, sizes: tuple[Expr, Expr], block: tuple[int, int]) -> Descriptor | None:
    """Of the matrix or its transpose, if its lines have a fixed length and stride, both multiples of 16 bytes."""
    if placement is None or not always_multiple(placement.pointer.offset):
        return None
    strides = libraries.matrix_strides(placement, *sizes)[1:]
    order = 1 if strides[1] == 1 else -1
    (lines, length), (stride, step) = sizes[::order], strides[::order]
    fixed = isinstance(length, int) and isinstance(stride, int)
    if not (fixed and step == 1 and 0 < length <= stride and length % 8 == stride % 8 == 0):
        return None
    name = f"tensordesc<{placement.pointer.type[1:]}{list(block[::order])}>"
    return Descriptor(placement.pointer, name, (lines, length), (stride, 1), False)


@dataclasses.dataclass(eq=False)
class Matmul(steps.Template):
    """`library` is the vendor's call, where one can and may serve."""

    code: Source
    library: steps.Library | None = None

    @property
    def dtype(self) -> torch.dtype:
        found: torch.dtype = getattr(torch, self.code.heavy.operands[0][0])
        return found

    @property
    def flops(self) -> Expr:
        return expr_of(2 * math.prod(self.code.extents))

    @functools.cached_property
    def numbers(self) -> list[Expr]:
        """All that its calls take from the sizes."""
        given = (leaf.value for leaf in self.code.parameters(64) if not isinstance(leaf, Pointer | Descriptor))
        return [*self.code.extents, *given, *(end for _, *ends in self.reaches for end in ends)]

    @functools.cached_property
    def reaches(self) -> list[tuple[int, Expr, Expr]]:
        """For each access: its pointer, and the first and the last element that it may touch. Empty if unknown."""
        found, expr = self.code.heavy.reaches, self.code.sizes.expr
        known = [(index, expr(first), expr(last)) for index, first, last in found if first and last]
        return known if len(known) == len(found) else []

    @functools.cached_property
    def _may_flush(self) -> bool:
        """Whether only `exp2`, as in GELU, could give a subnormal number. To keep it takes three more instructions."""
        return self.dtype.itemsize == 2 and set(_LIBDEVICE.findall(self.code.kernel.source)) == {"libdevice.exp2"}

    def likeness(self) -> Any:
        return self.code.kernel.source, *self.code.extents

    def _in_halves(self, tiling: Tiling) -> bool:
        """A persistent kernel has no shared memory for both a whole tile of its result and one that it loads."""
        return tiling.programs > 0 and tiling.n > _WIDEST_HALF and self.code.heavy.loads_tiles

    def _descriptors(self, tiling: Tiling) -> list[Descriptor | None]:
        (_, m, n, k, _), heavy, placed = self.code.extents, self.code.heavy, self.code.placed
        result = placed(heavy.result)
        aligned = result and always_multiple(self.operands[result.pointer.base].offset)
        return [
            _descriptor(placed(heavy.operands[0][2]), (m, k), (tiling.m, tiling.k)),
            _descriptor(placed(heavy.operands[1][2]), (k, n), (tiling.k, tiling.n)),
            _descriptor(result, (m, n), (tiling.m, tiling.n >> self._in_halves(tiling))) if aligned else None,
        ]

    def suits_tma(self, target: Target) -> bool:
        """Whether tensor descriptors can describe the operands at every size."""
        batch, _, n, k, _ = self.code.extents
        plain = self.code.heavy.op == "matmul" and self.dtype.itemsize == 2 and batch == 1
        fixed = all(isinstance(size, int) and size > 0 for size in (n, k)) and self.code.widths[0][1] == 32
        return target.arch >= _TMA_ARCH and plain and fixed and all(self._descriptors(Tiling(16, 16, 16))[:2])

    def fitted(self, tiling: Tiling) -> Tiling:
        """A block of a convolution's depth stays within one tap. One over several is short, as each element of that
        takes a register for its address.
        """
        depth, channels = self.code.extents[3], self.code.sizes.expr(self.code.heavy.operands[0][1][-1])
        k = fit(depth, tiling.k) if isinstance(depth, int) else tiling.k
        k = k if depth == channels else min(k, _GATHERED_DEPTH)
        return dataclasses.replace(tiling, k=k, shares=tiling.shares if k >= 16 * tiling.shares else 1)

    @functools.cached_property
    def _has_few_rows(self) -> bool:
        batch, m = self.code.extents[:2]
        return self.name == "matmul" and batch == 1 and self.code.sizes.env.bounds(m)[1] in range(_ONE_ROW_OF + 1)

    @property
    def _is_read_in_place(self) -> bool:
        """Whether the CPU device's product takes the right operand straight from memory."""
        return self.dtype in (torch.float32, torch.bfloat16) and self.code.heavy.operands[1][2] is not None

    def suits_lines(self, shape: Shape, target: Target) -> bool:
        """Whether it has one row, and each line of the right operand is together in memory, as in a linear layer."""
        right = self.code.placed(self.code.heavy.operands[1][2])
        one = self.code.extents[1] == 1 or (shape.m == 1 and self._has_few_rows)
        return not target.is_cpu and self.name == "matmul" and one and (right is None or right.strides[1] == 1)

    def default_tiling(self, shape: Shape, target: Target) -> Tiling:
        if self.suits_lines(shape, target):
            return tilings.of_lines(shape, 8192, 4)
        if target.is_cpu and self._is_read_in_place:
            return self.fitted(tilings.in_place(shape))
        tiling = self.fitted(tilings.default_tiling(shape, self.dtype, target))
        if tiling.m == tiling.n == 128 and shape.k <= _SHALLOW:
            tiling = dataclasses.replace(tiling, n=64)
        large = tiling.m == 128 and self.siblings == 1 and self.suits_tma(target)
        return dataclasses.replace(tiling, tma=True) if large else tiling

    def call(self, tiling: Tiling, bits: int, *, partial: bool = False) -> KernelCall:
        """With `partial`, it does only what the library does, and stands in where that is missing."""
        (batch, m, n, k, taps), heavy = self.code.extents, self.code.heavy
        left, right = (self.code.placed(at) for _, _, at in heavy.operands)
        a, b, out = self._descriptors(tiling) if tiling.tma else (None, None, None)
        constants = {
            "SUM": tl.float64 if self.dtype == torch.float64 else tl.float32,
            "PRECISION": "ieee" if heavy.exact else "tf32",
            "BATCHED": batch != 1,
            "TAPPED": taps != 1,
            "WHOLE_DEPTH": isinstance(k, int) and k % tiling.k == 0,
            "TURN_A": bool(a and left and libraries.matrix_strides(left, m, k)[2] != 1),
            "TURN_B": bool(b and right and libraries.matrix_strides(right, k, n)[2] != 1),
            "ROWS": tiling.m,
            "COLUMNS": tiling.n,
            "DEPTH": tiling.k,
            "SHARES": tiling.shares,
            "HALVES": self._in_halves(tiling),
            "PROGRAMS": tiling.programs,
        }
        more: dict[str, Leaf] = {
            **{name: found or Constant(None) for name, found in (("a", a), ("b", b), ("out", not partial and out))},
            "m": extent(m, bits, align=heavy.op == "matmul" and bool(left and left.strides[1] == 1)),
            **{name: extent(size, bits, align=name != "taps") for name, size in (("n", n), ("k", k), ("taps", taps))},
            "INDEX": index_type(bits),
            **{name: Constant(value) for name, value in constants.items()},
        }
        tiles = expr_of(batch * blocks_of(m, tiling.m) * blocks_of(n, tiling.n))
        return self.code.through(
            "matmul", f"left, right, preload, {'partial' if partial else 'finish'}",
            self.code.parameters(bits, scratch=partial), more,
            smallest(tiles, tiling.programs) if tiling.programs else tiles,
            num_warps=tiling.warps, num_stages=tiling.stages, enable_reflect_ftz=self._may_flush,
        )  # fmt: skip

    def _rest(self, bits: int) -> KernelCall:
        batch, m, n, _, _ = self.code.extents
        columns = max(math.gcd(n, 256), fit(n, 64)) if isinstance(n, int) else 128
        rows = _REST_BLOCK // columns
        more: dict[str, Leaf] = {"m": extent(m, bits, align=False), "n": extent(n, bits, align=True)}
        more |= {"INDEX": index_type(bits), "ROWS": Constant(rows), "COLUMNS": Constant(columns)}
        return self.code.through(
            "after_library", "rest", self.code.parameters(bits, scratch=True), more,
            batch * blocks_of(m, rows) * blocks_of(n, columns), f"rest_of_{self.code.kernel.name}",
            num_warps=8, num_stages=1,
        )  # fmt: skip

    def scratch(self) -> list[steps.Operand]:
        size = expr_of(math.prod(self.code.extents[:3]) * self.dtype.itemsize)
        wanted = len(self.operands) < len(self.code.dtypes)
        return [steps.Operand(steps.Buffer("temp", size), access="rw")] if wanted else []

    def launches_for(self, choices: list[tuple[Expr, Choice]], wide: Tiling | None = None) -> list[steps.Step]:
        """The matmul; and, where a library leaves some of the epilogue, a step for that.

        `wide` serves the sizes whose addresses do not fit in 32 bits.
        """
        (narrow, bits), ends = self.code.widths[0], self.code.heavy.library
        partial = bool(ends and not ends[-1] and any(choice.library for _, choice in choices))
        paths: list[steps.Path] = []
        after: list[steps.Path] = []
        for within, choice in choices:
            when = expr_of(sympy.And(narrow, within)) if wide else within
            paths += [(when, self.library)] if choice.library else []
            paths.append((when, self.call(choice.tiling, bits, partial=partial and choice.library)))
            after.append((when, self._rest(bits) if partial and choice.library else None))
        if wide:
            paths, after = [*paths, (True, self.call(wide, 64))], [*after, (True, None)]
        operands = [*self.operands, *self.scratch()] if partial else self.operands
        first = steps.Launch(self.name, self.source, operands, paths, flops=self.flops)
        if not partial:
            return [first]
        operands = [dataclasses.replace(o, access="rw") if "w" in o.access else o for o in operands]
        return [first, steps.Launch("epilogue", self.source, operands, after, follows_library=True)]

    def _choices(self, env: SizeEnv, target: Target, tuner: tilings.Tuner | None) -> list[tuple[Expr, Choice]]:
        (batch, m, n, k, taps), ends = self.code.extents, self.code.heavy.library
        rows = expr_of(m if self.code.heavy.op == "convolution" else batch * m)
        low, high = env.bounds(rows)
        images = self.name == "convolution" or sympy.sympify(rows).as_coeff_Mul()[0] > 1
        more = [
            end for end in (_IMAGE_BUCKETS if tuner else _UNTUNED_IMAGE_BUCKETS) if images and end < 4 * (high or end)
        ]
        more += [1] if self._has_few_rows and not target.is_cpu else []
        limits = sorted({*(tilings.buckets(rows, env) if tuner else _UNTUNED_BUCKETS), *more})
        found: list[tuple[Expr, Choice]] = []
        for before, bucket in zip((-1, *limits), limits):
            if (high is not None and before >= high) or (bucket < (low or 0) and bucket != limits[-1]):
                continue
            point = tilings.point_near(rows, bucket, self.numbers, env)
            shape = Shape(*(value_at(size, point) for size in (batch * self.siblings, m, n, k * taps)))
            large = bucket > tilings.FEW_ROWS and math.prod(dataclasses.astuple(shape)) >= _LIBRARY_WORK
            pays = self.name == "matmul" and large and bool(ends and (ends[-1] or shape.k >= _LIBRARY_DEPTH))
            measured = tuner(self, point, shape) if tuner and self.reaches else None
            choice = measured or Choice(self.default_tiling(shape, target), pays and self.library is not None)
            if found and found[-1][1] == choice:
                found.pop()
            found.append((sympy.Le(rows, bucket), choice))
        return [*found[:-1], (True, found[-1][1])]

    def launches(self, env: SizeEnv, target: Target, allowed: Collection[str], tuner: Any) -> list[steps.Step]:
        call = (libraries.matmul if self.name == "matmul" else libraries.convolution)(self.code) if allowed else None
        step = dataclasses.replace(self, library=call if call and call.library in allowed else None)
        choices = step._choices(env, target, tuner)
        batch, m, n, k, taps = (size if isinstance(size, int) else 1 << 16 for size in self.code.extents)
        wide = self.fitted(tilings.default_tiling(Shape(batch, m, n, k * taps), self.dtype, target))
        return step.launches_for(choices, wide if len(self.code.widths) > 1 else None)


def step_of(source: Source, operands: list[steps.Operand]) -> steps.Template:
    return Matmul(source.heavy.op, source.kernel.line, operands, source)
