"""A matmul or a convolution as calls of the template: one for each tiling."""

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

from ingot._compiler.generate import choices, libraries
from ingot._compiler.generate.calls import Placement, Source, described, extent, has_specialised_templates, index_type
from ingot._compiler.plan import steps, tilings
from ingot._compiler.plan.tilings import Choice, Shape, Tiling, fit
from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.sizes.exprs import Expr, blocks_of, expr_of, smallest
from ingot._compiler.triton.binaries import always_multiple
from ingot._compiler.triton.call import Constant, Descriptor, KernelCall, Leaf, Pointer
from ingot._compiler.triton.targets import Target

_TMA_ARCH = 90
_REST_BLOCK, _PARTS_BLOCK = 2048, 512
# Where there are never more rows than this, as when a batch decodes, a single row gets a tiling of its own.
_ONE_ROW_OF = 64
_GATHERED_DEPTH, _WIDEST_HALF = 32, 128
_LIBDEVICE = re.compile(r"libdevice\.\w+|tl\.\w+_rn|logaddexp")
_SUMS = {torch.float64: (tl.float64, "*fp64"), torch.int8: (tl.int32, "*i32")}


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
    def dtypes(self) -> list[torch.dtype]:
        return self.code.dtypes

    @property
    def widths(self) -> list[tuple[Expr, int]]:
        return self.code.widths

    @property
    def sides(self) -> int:
        """How many sums a thread has."""
        return 2 if self.code.heavy.second or self.code.heavy.distance else 1

    @property
    def extents(self) -> list[Expr]:
        """The batch, rows, columns, depth and taps of all its sums."""
        batch, m, n, k, taps = self.code.extents
        return [batch, m, 2 * n if self.code.heavy.second else n, k, taps]

    @property
    def flops(self) -> Expr:
        return expr_of(2 * math.prod(self.extents))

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
    def may_flush(self) -> bool:
        """Whether only `exp2`, as in GELU, could give a subnormal number. To keep it takes three more instructions."""
        return self.dtype.itemsize == 2 and set(_LIBDEVICE.findall(self.code.kernel.source)) == {"libdevice.exp2"}

    def likeness(self) -> Any:
        return self.code.kernel.source, *self.code.extents

    def _in_halves(self, tiling: Tiling) -> bool:
        """A persistent kernel has no shared memory for both a whole tile of its result and one that it loads."""
        return tiling.programs > 0 and tiling.n > _WIDEST_HALF and self.code.heavy.loads_tiles and self.sides == 1

    def _second_loader(self, tiling: Tiling) -> str | None:
        """The function that loads for the second sum, unless one tile of the right operand serves both."""
        return "other" if self.code.heavy.second else "right" if tiling.n < 2 * self.code.heavy.distance else None

    def _descriptors(self, tiling: Tiling) -> dict[str, Descriptor | None]:
        (_, m, n, k, _), heavy, placed = self.code.extents, self.code.heavy, self.code.placed
        result, columns, item = placed(heavy.result), tiling.n // self.sides, self.dtype.itemsize
        rights = [heavy.operands[1], *([heavy.second or heavy.operands[1]] if self._second_loader(tiling) else [])]
        found = {"a": _descriptor(placed(heavy.operands[0][2]), (m, k), (tiling.m, tiling.k), item)}
        for name, (_, _, at) in zip("bc", rights):
            found[name] = _descriptor(placed(at), (k, n), (tiling.k, tiling.n // len(rights)), item)
        if result and tiling.splits == 1 and always_multiple(self.operands[result.pointer.base].offset):
            sizes, block = (m, self.extents[2] // self.sides), (tiling.m, columns >> self._in_halves(tiling))
            found["out"] = _descriptor(result, sizes, block, self.dtypes[result.pointer.base].itemsize)
        return found

    @property
    def _has_depth_innermost(self) -> bool:
        left, right = (at and at[2] for _, _, at in self.code.heavy.operands[:2])
        return bool(left and right and left[2] == right[1] == 1)

    def suits_tma(self, target: Target) -> bool:
        """Whether tensor descriptors can describe the operands at every size."""
        (batch, _, n, k, _), heavy = self.code.extents, self.code.heavy
        plain = heavy.op == "matmul" and self.dtype.itemsize <= 2 and batch == 1
        fixed = all(isinstance(size, int) and size > 0 for size in (n, k)) and self.widths[0][1] == 32
        if not (target.arch >= _TMA_ARCH and plain and fixed):
            return False
        a, b, *c = (found for name, found in self._descriptors(Tiling(16, 16, 32)).items() if name != "out")
        # The tensor cores take bytes only with the depth innermost.
        turned = self.dtype.itemsize == 1 and not self._has_depth_innermost
        return bool(
            a and b and not turned and all(other and (other.type, other.sizes) == (b.type, b.sizes) for other in c)
        )

    def suits_specialised(self, target: Target) -> bool:
        heavy = self.code.heavy
        return (
            has_specialised_templates(target) and heavy.rounds and self.suits_tma(target) and self._has_depth_innermost
        )

    def fitted(self, tiling: Tiling) -> Tiling:
        """A block of a convolution's depth stays within one tap. One over several is short, as each element of that
        takes a register for its address. In Triton's persistent loop, two sums would take turns on the tensor cores.
        """
        depth, channels = self.code.extents[3], self.code.sizes.expr(self.code.heavy.operands[0][1][-1])
        k = fit(depth, tiling.k) if isinstance(depth, int) else tiling.k
        k = max(k if depth == channels else min(k, _GATHERED_DEPTH), 32 // self.dtype.itemsize)
        shares = tiling.shares if k >= 16 * tiling.shares else 1
        programs = tiling.programs if tiling.specialised or not self._second_loader(tiling) else 0
        return dataclasses.replace(tiling, n=max(tiling.n, self.sides), k=k, shares=shares, programs=programs)

    @functools.cached_property
    def has_few_rows(self) -> bool:
        batch, m = self.code.extents[:2]
        return self.name == "matmul" and batch == 1 and self.code.sizes.env.bounds(m)[1] in range(_ONE_ROW_OF + 1)

    @property
    def unpacks(self) -> bool:
        """Whether its loader computes the right operand."""
        return self.code.heavy.operands[1][2] is None

    @property
    def can_split(self) -> bool:
        return self.sides == self.siblings == 1

    def suits_lines(self, shape: Shape, target: Target) -> bool:
        """Whether it has one row, and each line of the right operand is together in memory, as in a linear layer."""
        right = self.code.placed(self.code.heavy.operands[1][2])
        one = self.code.extents[1] == 1 or (shape.m == 1 and self.has_few_rows and not self.code.heavy.sums_runs)
        return not target.is_cpu and self.name == "matmul" and one and (right is None or right.strides[1] == 1)

    def arguments(self, tiling: Tiling, bits: int) -> dict[str, Leaf]:
        """The template's, after the generated functions and their parameters."""
        (batch, m, n, k, taps), heavy = self.code.extents, self.code.heavy
        left, right = (self.code.placed(at) for _, _, at in heavy.operands[:2])
        if tiling.specialised:
            return self._specialised(tiling)
        maps = self._descriptors(tiling) if tiling.tma else {}
        constants = {
            "SUM": _SUMS.get(self.dtype, (tl.float32,))[0],
            "PRECISION": "ieee" if heavy.exact else "tf32",
            "BATCHED": batch != 1,
            "TAPPED": taps != 1,
            "WHOLE_DEPTH": isinstance(k, int) and k % tiling.k == 0,
            "WHOLE_WIDTH": isinstance(n, int) and n % (tiling.n // (2 if heavy.second else 1)) == 0,
            "TURN_A": bool(maps and left and libraries.matrix_strides(left, m, k)[2] != 1),
            "TURN_B": bool(maps and right and libraries.matrix_strides(right, k, n)[2] != 1),
            "DISTANCE": heavy.distance,
            "ROWS": tiling.m,
            "COLUMNS": tiling.n // self.sides,
            "DEPTH": tiling.k,
            "SHARES": tiling.shares,
            "HALVES": self._in_halves(tiling),
            "PROGRAMS": tiling.programs,
            "SPLITS": tiling.splits,
        }
        sizes = {"n": n // 2 if heavy.distance else n, "k": k, "taps": taps}
        return {
            **{name: maps.get(name) or Constant(None) for name in ("a", "b", "c", "out")},
            "parts": self._parts() if tiling.splits > 1 else Constant(None),
            "m": extent(m, bits, align=heavy.op == "matmul" and bool(left and left.strides[1] == 1)),
            **{name: extent(size, bits, align=name != "taps") for name, size in sizes.items()},
            "INDEX": index_type(bits),
            **{name: Constant(value) for name, value in constants.items()},
        }

    def _specialised(self, tiling: Tiling) -> dict[str, Leaf]:
        (_, m, n, k, _), heavy, half = self.code.extents, self.code.heavy, tiling.n // 2
        a, *rights = (found for name, found in self._descriptors(tiling).items() if name != "out" and found)
        period, lines = 2 * heavy.distance or n, min(heavy.distance or half, half)
        found: dict[str, Leaf] = {
            "a": described(a.pointer, a.sizes, a.strides, (tiling.m, tiling.k)),
            "c": Constant(None),
        }
        for name, right in zip("bc" if heavy.second else "b", rights):
            sizes, strides = (n // period, period, k), (period * right.strides[0], *right.strides)
            found[name] = described(right.pointer, sizes, strides, (half // lines, lines, tiling.k))
        constants = {"n": n // 2 if heavy.distance else n, "k": k, "programs": tiling.programs}
        constants |= {"DISTANCE": heavy.distance, "COLUMNS": tiling.n // self.sides, "STAGES": tiling.stages}
        return found | {"m": extent(m, 32, align=False)} | {name: Constant(value) for name, value in constants.items()}

    def functions(self, tiling: Tiling) -> list[str | None]:
        """The generated ones that the template takes."""
        if tiling.specialised:
            return ["rounded", "finish_rounded"]
        return ["left", "right", self._second_loader(tiling), "preload", "finish"]

    def options(self, tiling: Tiling) -> dict[str, Any]:
        """The specialised template's sixteen warps share out the registers."""
        own = {"maxnreg": 128} if tiling.specialised else {"num_stages": tiling.stages}
        return own | {"num_warps": tiling.warps, "enable_reflect_ftz": self.may_flush}

    def _parts(self) -> Pointer:
        return Pointer(len(self.dtypes), _SUMS.get(self.dtype, (None, "*fp32"))[1], 0)

    def programs(self, tiling: Tiling) -> Expr:
        batch, m, n, _, _ = self.extents
        tiles = expr_of(batch * blocks_of(m, tiling.m) * blocks_of(n, tiling.n) * tiling.splits)
        return smallest(tiles, tiling.programs) if tiling.programs else tiles

    def call(self, tiling: Tiling, bits: int, *, partial: bool = False) -> KernelCall:
        """With `partial`, it does only what the library does, and stands in where that is missing."""
        functions = [*self.functions(tiling)[:-1], "partial"] if partial else self.functions(tiling)
        return self.code.through(
            "matmul", ", ".join(map(str, functions)),
            self.code.parameters(bits, scratch=partial),
            self.arguments(tiling, bits) | ({"out": Constant(None)} if partial else {}), self.programs(tiling),
            language=tiling.language, **self.options(tiling),
        )  # fmt: skip

    def _rest(self, bits: int, splits: int) -> KernelCall:
        """It follows so many programs for each tile, or else the library."""
        batch, m, n, _, _ = self.code.extents
        columns = max(math.gcd(n, 256), fit(n, 64)) if isinstance(n, int) else 128
        rows = (_REST_BLOCK if splits == 1 else _PARTS_BLOCK) // columns
        more: dict[str, Leaf] = {"m": extent(m, bits, align=False), "n": extent(n, bits, align=True)}
        more |= {"INDEX": index_type(bits), "ROWS": Constant(rows), "COLUMNS": Constant(columns)}
        more |= {"parts": self._parts(), "SPLITS": Constant(splits)} if splits > 1 else {}
        return self.code.through(
            *(("after_library", "rest") if splits == 1 else ("after_splits", "preload, finish")),
            self.code.parameters(bits, scratch=splits == 1), more,
            batch * blocks_of(m, rows) * blocks_of(n, columns), f"rest_of_{self.code.kernel.name}",
            num_warps=8 if splits == 1 else 4, num_stages=1,
        )  # fmt: skip

    def scratch(self, *, wanted: bool = True) -> list[steps.Operand]:
        size = expr_of(math.prod(self.extents[:3]) * self.dtype.itemsize) if wanted else 0
        return [steps.Operand(steps.Buffer("temp", size), access="rw")] * (len(self.dtypes) - len(self.operands))

    def launches_for(self, chosen: list[tuple[Expr, Choice]], wide: Tiling | None = None) -> list[steps.Step]:
        """The matmul; and a step for what a library leaves of the epilogue, or for all of it after a split.

        `wide` serves the sizes whose addresses do not fit in 32 bits.
        """
        (narrow, bits), ends = self.widths[0], self.code.heavy.library
        partial = bool(ends and not ends[-1] and any(choice.library for _, choice in chosen))
        paths: list[steps.Path] = []
        after: list[steps.Path] = []
        for within, choice in chosen:
            when, splits = expr_of(sympy.And(narrow, within)) if wide else within, choice.tiling.splits
            paths += [(when, self.library)] if choice.library else []
            paths.append((when, self.call(choice.tiling, bits, partial=partial and choice.library)))
            after.append((when, self._rest(bits, splits) if splits > 1 or (partial and choice.library) else None))
        if wide:
            paths, after = [*paths, (True, self.call(wide, 64))], [*after, (True, None)]
        operands = [*self.operands, *self.scratch()] if partial else self.operands
        if elements := max(choice.parts for _, choice in chosen):
            parts = steps.Operand(steps.Buffer("temp", elements * max(self.dtype.itemsize, 4)), access="rw")
            operands = [*operands, *([] if partial else self.scratch(wanted=False)), parts]
        first = steps.Launch(self.name, self.source, operands, paths, flops=self.flops)
        if not (partial or elements):
            return [first]
        operands = [dataclasses.replace(o, access="rw") if "w" in o.access else o for o in operands]
        return [first, steps.Launch("epilogue", self.source, operands, after, follows_library=not elements)]

    def launches(self, env: SizeEnv, target: Target, allowed: Collection[str], tuner: Any) -> list[steps.Step]:
        call = (libraries.matmul if self.name == "matmul" else libraries.convolution)(self.code) if allowed else None
        step = dataclasses.replace(self, library=call if call and call.library in allowed else None)
        batch, m, n, k, taps = (size if isinstance(size, int) else 1 << 16 for size in self.extents)
        wide = self.fitted(tilings.default_tiling(Shape(batch, m, n, k * taps), self.dtype, target))
        return step.launches_for(choices.by_rows(step, env, target, tuner), wide if len(self.widths) > 1 else None)


def step_of(source: Source, operands: list[steps.Operand]) -> steps.Template:
    return Matmul(source.heavy.op, source.kernel.line, operands, source)
