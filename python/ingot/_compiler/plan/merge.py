"""Runs independent launches of one kernel as a single launch, whose third grid axis picks the arguments.

The kernel itself is unchanged: a small wrapper selects among the members' arguments and calls it.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from typing import Any

import sympy

from ingot._compiler.plan import order, wrap
from ingot._compiler.plan.steps import Launch, Library, Operand, Path, Step, Template
from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.sizes.exprs import Expr, expr_of, symbols_of, value_at
from ingot._compiler.triton import residency
from ingot._compiler.triton.binaries import always_multiple
from ingot._compiler.triton.call import Constant, Descriptor, KernelCall, Pointer, Scalar, specialize
from ingot._compiler.triton.compiler import uses_last_axis
from ingot._compiler.triton.targets import Target
from ingot._compiler.triton.written import is_generated

# A kernel's parameters must fit in 4 KB.
_PARAMETERS = 400
_MEMBERS = 64
# A descriptor, with its sizes, strides and padding, takes the room of so many.
_DESCRIPTOR = 26
_BY_SELECT = "{name} = tl.where(member == {member}, {name}_{member}, {name})"
_BY_BRANCH = "if member == {member}: {name} = {name}_{member}"
# Members' results all live at once, so large launches stay apart; launching costs them little anyway.
_BYTES = 64 << 20


def _likeness(step: Step) -> Any:
    """Equal for steps that can share a launch, and None for one that cannot."""
    if not isinstance(step, Launch):
        return None
    found = []
    for condition, call in step.paths:
        if not isinstance(call, KernelCall) or call.grid[2] != 1 or not wrap.can_wrap(call):
            return None

        def aligned(leaf: Scalar | Pointer) -> bool:
            if isinstance(leaf, Scalar):
                return always_multiple(leaf.value)
            # Arrays of indices gain too little from wide loads to be worth a launch of their own.
            return leaf.type != "*i64" and always_multiple(step.operands[leaf.base].offset + leaf.offset)

        found.append((condition, call.grid, specialize(call, aligned).key))
    return tuple(found)


def _merged_call(calls: list[KernelCall]) -> KernelCall:
    kernel, count = calls[0].kernel, len(calls)
    parameters, names, args = [], [], []
    first = ["member = tl.program_id(2)"]
    for index, column in enumerate(zip(*(call.args for call in calls))):
        constant = isinstance(column[0], Constant)
        names.append(name := wrap.parameter(kernel, index, constant=constant))
        if constant or all(leaf == column[0] for leaf in column):
            parameters.append(f"{name}: tl.constexpr" if constant else name)
            args.append(column[0])
        else:
            parameters += [name, *(f"{name}_{member}" for member in range(1, count))]
            choice = _BY_BRANCH if isinstance(column[0], Descriptor) else _BY_SELECT
            first += [choice.format(name=name, member=member) for member in range(1, count)]
            args += column
    merged = wrap.wrapper(kernel, f"{kernel.__name__}_x{count}", tuple(parameters), tuple(first), tuple(names))
    return KernelCall(merged, tuple(args), calls[0].options, (*calls[0].grid[:2], count))


def moved(call: KernelCall, step: Step, operands: list[Operand]) -> KernelCall:
    """The step's call, for a step that has these operands in place of its own."""
    return call.mapped(lambda pointer: dataclasses.replace(pointer, base=operands.index(step.operands[pointer.base])))


def _merged(members: list[Any]) -> Launch:
    operands = list(dict.fromkeys(operand for step in members for operand in step.operands))

    def candidates(index: int, point: dict[Any, Any]) -> list[Path]:
        """Those that every member has alike."""
        offered = [
            {_likeness(dataclasses.replace(step, paths=[path])): path for path in step.candidates(index, point)}
            for step in members
        ]
        return [
            (when, _merged_call([moved(found[key][1], step, operands) for step, found in zip(members, offered)]))
            for key, (when, _) in offered[0].items()
            if key and all(key in found for found in offered)
        ]

    first = members[0]
    paths: list[Any] = [
        (condition, _merged_call([moved(step.paths[index][1], step, operands) for step in members]))
        for index, (condition, _) in enumerate(first.paths)
    ]
    flops = None if first.flops is None else sum(step.flops or 0 for step in members)
    name, others = f"{first.name} x{len(members)}", candidates if all(step.candidates for step in members) else None
    free = all(step.free_warps for step in members)
    merged = Launch(name, first.source, operands, paths, first.generated, flops=flops, candidates=others)
    return dataclasses.replace(merged, free_warps=free, shortcuts=first.shortcuts)


def written(step: Step, env: SizeEnv) -> int:
    """The bytes of the temporaries that it writes, at the example's sizes."""
    sizes = [
        operand.buffer.bytes for operand in step.operands if "w" in operand.access and operand.buffer.kind == "temp"
    ]
    return sum(value_at(size, {symbol: env.point.get(symbol, 1) for symbol in symbols_of(size)}) for size in sizes)


def _room(arg: Any) -> int:
    return _DESCRIPTOR if isinstance(arg, Descriptor) else int(not isinstance(arg, Constant))


def _must_run_alone(call: KernelCall, target: Target) -> bool:
    """Blocks that wait for each other need not all be resident in a grid that is several times as large."""
    if is_generated(call.kernel):
        return False
    request = specialize(call)
    return uses_last_axis(request, target) or residency.depends_on_placement(call, request, target)


def _split(indices: list[int], run: list[Any], env: SizeEnv, target: Target) -> list[list[int]]:
    first = run[indices[0]]
    if len(indices) == 1 or any(_must_run_alone(call, target) for _, call in first.paths):
        return [[index] for index in indices]
    varying = max(sum(map(_room, call.args)) for _, call in first.paths)
    # Slices of one buffer add nothing to what is live.
    apart = {o.buffer for index in indices for o in run[index].operands if "w" in o.access}
    fits = _BYTES // max(written(first, env), 1) if len(apart) >= len(indices) else _MEMBERS
    size = max(1, min(_MEMBERS, _PARAMETERS // max(varying, 1), fits))
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def _within(run: list[Step], env: SizeEnv, target: Target) -> list[Step]:
    before = order.predecessors(run)
    alike = collections.defaultdict(list)
    for index, (step, depth) in enumerate(zip(run, order.depths(before), strict=True)):
        alike[depth, _likeness(step) or index].append(index)
    groups = [group for indices in alike.values() for group in _split(indices, run, env, target)]
    return [
        run[group[0]] if len(group) == 1 else _merged([run[i] for i in group])
        for group in order.in_order(groups, before)
    ]


def launches(block: list[Step], env: SizeEnv, target: Target) -> list[Step]:
    return order.by_runs(block, lambda run: _within(run, env, target))


def count_siblings(block: list[Step]) -> list[Step]:
    """Tells each matmul how many it may be merged with, which is what its tiling should suit."""
    depths = order.depths(order.predecessors(block))
    keys = [isinstance(step, Template) and (depth, step.likeness()) for step, depth in zip(block, depths)]
    counts = collections.Counter(keys)
    return [
        dataclasses.replace(step, siblings=min(counts[key], _MEMBERS)) if isinstance(step, Template) else step
        for step, key in zip(block, keys)
    ]


def before_library(block: list[Step]) -> tuple[Expr, list[Step]]:
    """The condition under which every launch takes a path ahead of any library call, and the steps with only those."""
    conditions: list[Expr] = []
    found: list[Step] = []
    for step in block:
        if isinstance(step, Launch) and any(isinstance(call, Library) for _, call in step.paths):
            paths = list(itertools.takewhile(lambda path: not isinstance(path[1], Library), step.paths))
            if not paths:
                return False, []
            conditions.append(paths[-1][0])
            found.append(dataclasses.replace(step, paths=[*paths[:-1], (True, paths[-1][1])]))
        elif not (isinstance(step, Launch) and step.follows_library):
            found.append(step)
    return expr_of(sympy.And(*conditions)), found


def _implies(condition: Expr, other: Expr) -> bool:
    """As far as upper bounds on one expression show it."""

    def within(a: Any, b: Any) -> bool:
        bounds = isinstance(a, sympy.Le) and isinstance(b, sympy.Le) and a.lhs == b.lhs
        return bool(a == b or (bounds and (b.rhs - a.rhs).is_nonnegative))

    return all(any(within(a, b) for a in sympy.And.make_args(condition)) for b in sympy.And.make_args(other))


def beyond(served: Expr, block: list[Step]) -> list[Step]:
    """The steps without the paths for sizes that an earlier variant serves, whose kernels need not be compiled."""
    return [
        dataclasses.replace(step, paths=[path for path in step.paths if not _implies(path[0], served)])
        if isinstance(step, Launch)
        else step
        for step in block
    ]
