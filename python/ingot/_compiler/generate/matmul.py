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

from ingot._compiler.generate import choices, libraries
from ingot._compiler.generate.calls import Source, extent, has_specialised_templates, index_type
from ingot._compiler.generate.matmul_arguments import arguments, descriptors, parts_of
from ingot._compiler.plan import steps, tilings
from ingot._compiler.plan.tilings import Choice, Shape, Tiling, fit
from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.sizes.exprs import Expr, blocks_of, expr_of, quotient, smallest, symbols_of
from ingot._compiler.triton.call import Constant, Descriptor, KernelCall, Leaf, Pointer
from ingot._compiler.triton.targets import Target

_TMA_ARCH = 90
_REST_BLOCK, _PARTS_BLOCK = 2048, 512
# Where there are never more rows than this, as when a batch decodes, a single row gets a tiling of its own.
_ONE_ROW_OF = 64
_GATHERED_DEPTH = 32
# For the rows that a persistent kernel leaves: each tiling, and the most of its tiles that an SM gets.
_TAILS = (Tiling(64, 64, 128, tma=True), 1), (Tiling(64, 128, 64, tma=True), 2)
_MOST_SLACK = 8 << 20
_LIBDEVICE = re.compile(r"libdevice\.\w+|tl\.\w+_rn|logaddexp")


@dataclasses.dataclass(eq=False)
class Matmul(steps.Template):
    """`library` is the vendor's call, where one can and may serve. `ptx` says that the target is NVIDIA's.

    With `slack`, so many bytes follow the left operand, and its descriptor has whole tiles. One that ends within a tile
    makes that tile's loads much slower.
    """

    code: Source
    library: steps.Library | None = None
    ptx: bool = False
    slack: int = 0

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
    def left(self) -> int:
        """Which of its operands the left one lies in, if that is in memory."""
        at = self.code.heavy.operands[0][2]
        assert at is not None
        return int(at[0])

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

    def second_loader(self, tiling: Tiling) -> str | None:
        """The function that loads for the second sum, unless one tile of the right operand serves both."""
        apart = self.code.heavy.distance and (tiling.unrolled or tiling.n < 2 * self.code.heavy.distance)
        return "other" if self.code.heavy.second else "right" if apart else None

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
        a, b, *c = (found for name, found in descriptors(self, Tiling(16, 16, 32)).items() if name != "out")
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

    def suits_unrolled(self, target: Target, *, staged: bool) -> bool:
        """Whether a thread's neighbours in depth are so in memory too. To be staged, weights must need no unpacking."""
        (batch, m, n, k, _), heavy = self.code.extents, self.code.heavy
        plain = heavy.op == "matmul" and self.dtype.itemsize == 2 and batch == 1 and m != 1 and self.widths[0][1] == 32
        left, *rights = (self.code.placed(each[2]) for each in (*heavy.operands[:2], heavy.second) if each)
        if not (has_specialised_templates(target) and plain and isinstance(n, int) and isinstance(k, int) and left):
            return False
        lines = {right and right.strides[1:] for right in rights}
        whole = len(lines) == 1 and all(each and isinstance(each[1], int) and each[1] % 8 == 0 for each in lines)
        return left.strides[2] == 1 and all(not each or each[0] == 1 for each in lines) and (whole or not staged)

    def suits_one_row(self, target: Target) -> bool:
        """For a matmul that suits lines."""
        (batch, _, n, k, _), plain = self.code.extents, self.dtype.itemsize == 2 and self.widths[0][1] == 32
        fixed = batch == 1 and isinstance(n, int) and isinstance(k, int)
        return has_specialised_templates(target) and plain and fixed and self.code.heavy.word_bytes > 0

    def fitted(self, tiling: Tiling) -> Tiling:
        """A block of a convolution's depth stays within one tap. One over several is short, as each element of that
        takes a register for its address. In Triton's persistent loop, two sums would take turns on the tensor cores.
        """
        if tiling.unrolled:
            return tiling
        depth, channels = self.code.extents[3], self.code.sizes.expr(self.code.heavy.operands[0][1][-1])
        k = tiling.k // self.fields
        k = fit(depth, k) if isinstance(depth, int) else k
        k = max(k if depth * self.fields == channels else min(k, _GATHERED_DEPTH), 32 // self.dtype.itemsize)
        shares = tiling.shares if k >= 16 * tiling.shares else 1
        programs = tiling.programs if tiling.specialised or not self.second_loader(tiling) else 0
        n = max(tiling.n, self.sides)
        return dataclasses.replace(tiling, n=n, k=k * self.fields, shares=shares, programs=programs)

    @functools.cached_property
    def has_few_rows(self) -> bool:
        batch, m = self.code.extents[:2]
        return self.name == "matmul" and batch == 1 and self.code.sizes.env.bounds(m)[1] in range(_ONE_ROW_OF + 1)

    @property
    def unpacks(self) -> bool:
        """Whether its loader computes the right operand."""
        return self.code.heavy.operands[1][2] is None

    @property
    def fields(self) -> int:
        """How many elements of the right operand, far apart in depth, its loader takes from one word."""
        return int(self.code.extents[4]) if self.name == "matmul" else 1

    @property
    def is_alone(self) -> bool:
        """Whether its launch is its own, so that a second one may finish its work."""
        return self.siblings == 1

    @property
    def can_split(self) -> bool:
        return self.sides == 1 and self.is_alone

    def suits_lines(self, shape: Shape, target: Target) -> bool:
        """Whether it has one row, and each line of the right operand is together in memory, as in a linear layer."""
        right = self.code.placed(self.code.heavy.operands[1][2])
        one = self.code.extents[1] == 1 or (shape.m == 1 and self.has_few_rows and not self.code.heavy.sums_runs)
        return not target.is_cpu and self.name == "matmul" and one and (right is None or right.strides[1] == 1)

    def functions(self, tiling: Tiling) -> list[str | None]:
        """The generated ones that the template takes."""
        if tiling.specialised:
            return ["rounded", "finish_rounded"]
        return ["left", "right", self.second_loader(tiling), "preload", "finish"]

    def options(self, tiling: Tiling) -> dict[str, Any]:
        own = {"maxnreg": tiling.registers} if tiling.language == "gluon" else {"num_stages": tiling.stages}
        return own | {"num_warps": tiling.warps, "enable_reflect_ftz": self.may_flush}

    def programs(self, tiling: Tiling) -> Expr:
        batch, m, n, _, _ = self.extents
        tiles = expr_of(batch * blocks_of(m, tiling.m) * blocks_of(n, tiling.n) * tiling.splits)
        return smallest(tiles, tiling.programs) if tiling.programs else tiles

    def call(self, tiling: Tiling, bits: int, *, partial: bool = False) -> KernelCall:
        """With `partial`, it does only what the library does, and stands in where that is missing."""
        return self._call(
            tiling, bits, {"out": Constant(None)} if partial else {}, self.programs(tiling), partial=partial
        )

    def _call(
        self, tiling: Tiling, bits: int, changes: dict[str, Leaf], grid: Expr, *, partial: bool = False
    ) -> KernelCall:
        functions = [*self.functions(tiling)[:-1], "partial"] if partial else self.functions(tiling)
        return self.code.through(
            tiling.template, ", ".join(map(str, functions)),
            self.code.parameters(bits, scratch=partial),
            arguments(self, tiling, bits) | changes, grid,
            language=tiling.language, **self.options(tiling),
        )  # fmt: skip

    def _rest(self, bits: int, splits: int) -> KernelCall:
        """It follows so many programs for each tile, or else the library."""
        batch, m, n, _, _ = self.code.extents
        columns = max(math.gcd(n, 256), fit(n, 64)) if isinstance(n, int) else 128
        rows = (_REST_BLOCK if splits == 1 else _PARTS_BLOCK) // columns
        more: dict[str, Leaf] = {"m": extent(m, bits, align=False), "n": extent(n, bits, align=True)}
        more |= {"INDEX": index_type(bits), "ROWS": Constant(rows), "COLUMNS": Constant(columns)}
        more |= {"parts": parts_of(self), "SPLITS": Constant(splits)} if splits > 1 else {}
        return self.code.through(
            *(("after_library", "rest") if splits == 1 else ("after_splits", "preload, finish")),
            self.code.parameters(bits, scratch=splits == 1), more,
            batch * blocks_of(m, rows) * blocks_of(n, columns), f"rest_of_{self.code.kernel.name}",
            num_warps=8 if splits == 1 else 4, num_stages=1,
        )  # fmt: skip

    def _with_tails(self, choice: Choice) -> list[tuple[Expr, KernelCall, KernelCall]]:
        """Where the last turn of a persistent kernel would leave most SMs idle, smaller tiles take its rows.

        Gives each condition, with its two calls.
        """
        (_, m, n, _, _), tiling = self.extents, choice.tiling
        if choice.took is None or choice.library or not (tiling.programs and self.is_alone and symbols_of(m)):
            return []
        across = blocks_of(n, tiling.n)
        turns = quotient(blocks_of(m, tiling.m) * across, tiling.programs)
        rows = expr_of(quotient(turns * tiling.programs, across) * tiling.m)
        left, first = expr_of(m - rows), extent(rows, 32, align=False)
        main, found = self._call(tiling, 32, {"m": first}, self.programs(tiling)), []
        for small, each in _TAILS:
            most = each * tiling.programs // blocks_of(n, small.n) * small.m
            if most > 0 and 2 * each * small.m * small.n <= tiling.m * tiling.n:
                tail = self._call(
                    self.fitted(small), 32, {"skipped": first}, blocks_of(left, small.m) * blocks_of(n, small.n)
                )
                found.append(
                    (expr_of(sympy.And(sympy.Gt(rows, 0), sympy.Gt(left, 0), sympy.Le(left, most))), main, tail)
                )
        return found

    def scratch(self, *, wanted: bool = True) -> list[steps.Operand]:
        size = expr_of(math.prod(self.extents[:3]) * self.dtype.itemsize) if wanted else 0
        return [steps.Operand(steps.Buffer("temp", size), access="rw")] * (len(self.dtypes) - len(self.operands))

    def launches_for(self, chosen: list[tuple[Expr, Choice]], wide: Tiling | None = None) -> list[steps.Step]:
        """The matmul; and a step for what a library leaves of the epilogue, for all of it after a split, or for a tail.

        `wide` serves the sizes whose addresses do not fit in 32 bits.
        """
        (narrow, bits), ends = self.widths[0], self.code.heavy.library
        partial = bool(ends and not ends[-1] and any(choice.library for _, choice in chosen))
        paths: list[steps.Path] = []
        after: list[steps.Path] = []
        tails = False
        for within, choice in chosen:
            when, splits = expr_of(sympy.And(narrow, within)) if wide else within, choice.tiling.splits
            for leaves, main, tail in self._with_tails(choice):
                paths.append((expr_of(sympy.And(when, leaves)), main))
                after.append((paths[-1][0], tail))
                tails = True
            paths += [(when, self.library)] if choice.library else []
            paths.append((when, self.call(choice.tiling, bits, partial=partial and choice.library)))
            after.append((when, self._rest(bits, splits) if splits > 1 or (partial and choice.library) else None))
        if wide:
            paths, after = [*paths, (True, self.call(wide, 64))], [*after, (True, None)]
        operands = [*self.operands, *(self.scratch() if partial else [])]
        if self.slack and any(choice.tiling.tma for _, choice in chosen):
            operands[self.left] = dataclasses.replace(operands[self.left], slack=self.slack)
        if elements := max(choice.parts for _, choice in chosen):
            parts = steps.Operand(steps.Buffer("temp", elements * max(self.dtype.itemsize, 4)), access="rw")
            operands = [*operands, *([] if partial else self.scratch(wanted=False)), parts]
        first = steps.Launch(self.name, self.source, operands, paths, flops=self.flops)
        if not any(call for _, call in after):
            return [first]
        operands = [dataclasses.replace(o, access="rw") if "w" in o.access else o for o in operands]
        return [
            first,
            steps.Launch("epilogue", self.source, operands, after, follows_library=partial and not (elements or tails)),
        ]

    def _slack(self) -> int:
        left = self.code.placed(self.code.heavy.operands[0][2])
        if not (left and self.operands[self.left].buffer.kind == "temp" and isinstance(left.strides[1], int)):
            return 0
        wanted = tilings.LARGEST_TILE * left.strides[1] * self.dtype.itemsize
        return wanted if left.strides[2] == 1 and wanted <= _MOST_SLACK else 0

    def launches(self, env: SizeEnv, target: Target, allowed: Collection[str], tuner: Any) -> list[steps.Step]:
        call = (libraries.matmul if self.name == "matmul" else libraries.convolution)(self.code) if allowed else None
        call = call if call and call.library in allowed else None
        step = dataclasses.replace(self, library=call, ptx=target.is_nvidia)
        step.slack = self._slack() if self.name == "matmul" else 0
        batch, m, n, k, taps = (size if isinstance(size, int) else 1 << 16 for size in self.extents)
        wide = self.fitted(tilings.default_tiling(Shape(batch, m, n, k * taps), self.dtype, target))
        return step.launches_for(choices.by_rows(step, env, target, tuner), wide if len(self.widths) > 1 else None)


def step_of(source: Source, operands: list[steps.Operand]) -> steps.Template:
    return Matmul(source.heavy.op, source.kernel.line, operands, source)
