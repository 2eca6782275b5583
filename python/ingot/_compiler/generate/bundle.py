"""Runs matmuls of one left operand as one launch, though their widths and epilogues differ, as those of Q, K and V do.

Each has a range of the grid. Unless that is persistent, all share the template's loop, and a program branches only to
finish its tile.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from typing import Any

import sympy
import torch

from ingot._compiler.generate import bundle_source
from ingot._compiler.generate.calls import extent
from ingot._compiler.generate.matmul import Matmul
from ingot._compiler.generate.matmul_arguments import arguments
from ingot._compiler.plan import order, steps
from ingot._compiler.plan.tilings import FEW_ROWS, Tiling
from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.sizes.exprs import Expr, expr_of
from ingot._compiler.triton.call import Constant, Descriptor, KernelCall, Leaf, Pointer, Scalar
from ingot._compiler.triton.targets import Target

_MEMBERS = 4


def _moved(leaf: Leaf, places: list[int]) -> Leaf:
    if isinstance(leaf, Descriptor):
        return dataclasses.replace(leaf, pointer=dataclasses.replace(leaf.pointer, base=places[leaf.pointer.base]))
    return dataclasses.replace(leaf, base=places[leaf.base]) if isinstance(leaf, Pointer) else leaf


@dataclasses.dataclass(eq=False)
class Bundle(Matmul):
    """`code` is the first member's, and the operands are those of each in turn."""

    members: list[Matmul] = dataclasses.field(default_factory=list)
    is_alone = False

    @functools.cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(len(member.operands) for member in self.members)]

    @functools.cached_property
    def _places(self) -> list[int]:
        """For each operand, the one that stands for it. What several members read is one, so their loads can be too."""
        typed = list(zip((operand for member in self.members for operand in member.operands), self.dtypes, strict=True))
        return [typed.index(each) if each[0].access == "r" else index for index, each in enumerate(typed)]

    @property
    def dtypes(self) -> list[torch.dtype]:
        return [dtype for member in self.members for dtype in member.dtypes[: len(member.operands)]]

    @functools.cached_property
    def widths(self) -> list[tuple[Expr, int]]:
        narrow = expr_of(sympy.And(*(member.widths[0][0] for member in self.members)))
        return [(True, 32)] if narrow is True else [(narrow, 32), (True, 64)]

    @property
    def extents(self) -> list[Expr]:
        batch, m, _, k, taps = self.code.extents
        return [batch, m, sum(member.extents[2] for member in self.members), k, taps]

    @functools.cached_property
    def numbers(self) -> list[Expr]:
        return [number for member in self.members for number in member.numbers]

    @functools.cached_property
    def reaches(self) -> list[tuple[int, Expr, Expr]]:
        found = [
            (self._places[start + i], a, b) for m, start in zip(self.members, self._starts) for i, a, b in m.reaches
        ]
        return found if all(member.reaches for member in self.members) else []

    def likeness(self) -> Any:
        return id(self)

    def suits_tma(self, target: Target) -> bool:
        return all(member.suits_tma(target) for member in self.members)

    def suits_specialised(self, target: Target) -> bool:
        return all(member.suits_specialised(target) for member in self.members)

    def suits_unrolled(self, target: Target, *, staged: bool) -> bool:
        return all(member.suits_unrolled(target, staged=staged) for member in self.members)

    def suits_one_row(self, target: Target) -> bool:
        return all(member.suits_one_row(target) for member in self.members)

    def fitted(self, tiling: Tiling) -> Tiling:
        """Triton can neither pipeline a persistent loop around a branch, nor let several share their buffers."""
        return super().fitted(tiling if tiling.specialised else dataclasses.replace(tiling, programs=0))

    def _own(self) -> list[Matmul]:
        """The members, on this step's operands, which a trial replaces."""
        spans = zip(self.members, itertools.pairwise(self._starts))
        return [
            dataclasses.replace(each, operands=self.operands[a:b], ptx=self.ptx, slack=self.slack)
            for each, (a, b) in spans
        ]

    def _shares(self, tiling: Tiling) -> list[Tiling]:
        """A persistent grid is divided in proportion to the members' columns."""
        spare, ends = tiling.programs - len(self.members), itertools.accumulate(m.extents[2] for m in self.members)
        starts = [0, *(spare * end // self.extents[2] + number for number, end in enumerate(ends, 1))]
        shares = (max(end - start, 1) * bool(tiling.programs) for start, end in itertools.pairwise(starts))
        return [dataclasses.replace(tiling, programs=share) for share in shares]

    def call(self, tiling: Tiling, bits: int, *, partial: bool = False) -> KernelCall:
        members, shares = self._own(), self._shares(tiling)
        given = [arguments(member, share, bits) for member, share in zip(members, shares)]
        ends = list(map(expr_of, itertools.accumulate(map(Matmul.programs, members, shares))))
        for member, own, before, start in zip(members, given, (0, *ends), self._starts):
            own |= zip(member.code.kernel.parameters, member.code.parameters(bits), strict=True)
            own |= {name: _moved(leaf, self._places[start:]) for name, leaf in own.items()} | {
                "before": extent(before, 32, align=False)
            }
        name = f"{self.code.kernel.name}_and_{len(members) - 1}_more"
        entry = bundle_source.Entry(name, [member.code.kernel for member in members], given, self.functions(tiling))
        if tiling.specialised:
            source, args = entry.with_own_loops()
        elif tiling.unrolled:
            source, args = entry.with_one_loop(tiling.template, "gluon", early=True, stores=False)
        else:
            if not (stores := all(isinstance(own["out"], Descriptor) for own in given)):
                entry.given = [own | {"out": Constant(None)} for own in given]
            source, args = entry.with_one_loop(
                "matmul", "triton", early=given[0]["EARLY"] == Constant(True), stores=stores
            )
        options = self.options(tiling) | {"enable_reflect_ftz": all(member.may_flush for member in members)}
        return self.code.call(args, ends[-1], source, name, **options)

    def launches(self, env: SizeEnv, target: Target, allowed: Any, tuner: Any) -> list[steps.Step]:
        (launch,) = super().launches(env, target, (), tuner)
        return [dataclasses.replace(launch, name=f"matmul x{len(self.members)}")]


def _loop_of(step: steps.Step, env: SizeEnv) -> Any:
    """Equal for the steps that can share a loop. One that a library could serve at its sizes stays apart."""
    if not isinstance(step, Matmul) or step.name != "matmul":
        return None
    (batch, m, n, k, _), heavy = step.code.extents, step.code.heavy
    left, right = (step.code.placed(at) for _, _, at in heavy.operands[:2])
    few = (step.within.get(m, env.bounds(m))[1] or FEW_ROWS + 1) <= FEW_ROWS
    if not (left and batch == 1 and isinstance(n, int) and step.widths[0][1] == 32 and not heavy.second):
        return None
    if heavy.sums_runs or (heavy.library and not few):
        return None
    text, used = bundle_source.loaders_of(step.code.kernel)
    named = zip(step.code.kernel.parameters, step.code.parameters(32), strict=True)
    types = tuple(leaf.type for name, leaf in named if name in used and isinstance(leaf, Pointer | Scalar))
    operand = step.operands[left.pointer.base]
    return operand, left, right and right.strides, m, k, heavy.distance, heavy.exact, text, types


def _within(run: list[steps.Step], env: SizeEnv) -> list[steps.Step]:
    loops = [_loop_of(step, env) for step in run]
    if len(set(filter(None, loops))) == len(list(filter(None, loops))):
        return run
    before, alike = order.predecessors(run), collections.defaultdict(list)
    for index, (loop, depth) in enumerate(zip(loops, order.depths(before), strict=True)):
        alike[depth, loop or index].append(index)

    def bundled(members: list[Any]) -> steps.Step:
        first, operands = members[0], [operand for member in members for operand in member.operands]
        return Bundle("matmul", first.source, operands, first.code, members=members, within=first.within)

    # Those that are alike in all can merge, and stay free to call a library.
    groups: list[list[int]] = []
    for indices in alike.values():
        unlike = 1 < len(indices) <= _MEMBERS and len({run[index].likeness() for index in indices}) > 1  # type: ignore[attr-defined]
        groups += [indices] if unlike else [[index] for index in indices]
    return [run[g[0]] if len(g) == 1 else bundled([run[i] for i in g]) for g in order.in_order(groups, before)]


def bundles(block: list[steps.Step], env: SizeEnv) -> list[steps.Step]:
    return order.by_runs(block, lambda run: _within(run, env))
