"""Runs independent launches of one kernel as a single launch, whose third grid axis picks the arguments.

The kernel itself is unchanged: a small wrapper selects among the members' arguments and calls it.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import linecache
from typing import Any

import triton
import triton.language as tl

from ingot.launch.call import Constant, KernelCall, Pointer, Scalar, specialize
from ingot.launch.compiler import uses_last_axis
from ingot.launch.targets import Target
from ingot.lower.binaries import always_multiple
from ingot.lower.steps import Copy, Fill, Launch, Step
from ingot.passes import order
from ingot.sizes.env import SizeEnv
from ingot.sizes.exprs import symbols_of, value_at

# A kernel's parameters must fit in 4 KB.
_PARAMETERS = 400
_MEMBERS = 64
# Members' results all live at once, so large launches stay apart; launching costs them little anyway.
_BYTES = 64 << 20
_PLAIN_OPTIONS = {"num_warps", "num_stages", "debug", "sanitize_overflow", "enable_fp_fusion", "enable_reflect_ftz"}


def _likeness(step: Step) -> Any:
    """Equal for steps that can share a launch, and None for one that cannot."""
    if not isinstance(step, Launch):
        return None
    found = []
    for condition, call in step.paths:
        if not isinstance(call, KernelCall) or call.grid[2] != 1 or call.options.keys() - _PLAIN_OPTIONS:
            return None
        if call.kernel.is_gluon() or not all(isinstance(arg, Constant | Scalar | Pointer) for arg in call.args):
            return None

        def aligned(leaf: Scalar | Pointer) -> bool:
            if isinstance(leaf, Scalar):
                return always_multiple(leaf.value)
            # Arrays of indices gain too little from wide loads to be worth a launch of their own.
            return leaf.type != "*i64" and always_multiple(step.operands[leaf.base].offset + leaf.offset)

        found.append((condition, call.grid, specialize(call, aligned).key))
    return tuple(found)


@functools.cache
def _wrapper(kernel: Any, members: int, kinds: tuple[str, ...]) -> Any:
    """`kinds` has "constant", "shared" or "each" for each of the kernel's parameters."""
    name = f"{kernel.__name__}_x{members}"
    parameters, body = [], ["member = tl.program_id(2)"]
    for index, kind in enumerate(kinds):
        if kind == "each":
            parameters += [f"a{index}_{member}" for member in range(members)]
            body.append(f"a{index} = a{index}_0")
            body += [f"a{index} = tl.where(member == {m}, a{index}_{m}, a{index})" for m in range(1, members)]
        else:
            parameters.append(f"a{index}" if kind == "shared" else f"{kernel.arg_names[index]}_: tl.constexpr")
    names = (f"{kernel.arg_names[index]}_" if kind == "constant" else f"a{index}" for index, kind in enumerate(kinds))
    body.append(f"kernel({', '.join(names)})")
    lines = [f"def {name}({', '.join(parameters)}):\n", *(f"    {line}\n" for line in body)]
    # Triton reads a kernel's source back through `inspect`.
    filename = f"<merged {name} {kernel.cache_key[:8]} {''.join(kind[0] for kind in kinds)}>"
    linecache.cache[filename] = (0, None, lines, filename)
    scope = {"tl": tl, "kernel": kernel, "__name__": __name__}
    exec(compile("".join(lines), filename, "exec"), scope)
    return triton.jit(scope[name])


def _merged_call(calls: list[KernelCall]) -> KernelCall:
    kinds, args = [], []
    for column in zip(*(call.args for call in calls), strict=True):
        shared = isinstance(column[0], Constant) or all(leaf == column[0] for leaf in column)
        kinds.append("constant" if isinstance(column[0], Constant) else "shared" if shared else "each")
        args += column[:1] if shared else column
    first = calls[0]
    return KernelCall(
        _wrapper(first.kernel, len(calls), tuple(kinds)), tuple(args), first.options, (*first.grid[:2], len(calls))
    )


def _merged(members: list[Any]) -> Launch:
    operands = list(dict.fromkeys(operand for step in members for operand in step.operands))
    number = {operand: index for index, operand in enumerate(operands)}

    def moved(step: Launch, call: KernelCall) -> KernelCall:
        return call.mapped(lambda pointer: dataclasses.replace(pointer, base=number[step.operands[pointer.base]]))

    first = members[0]
    paths: list[Any] = [
        (condition, _merged_call([moved(step, step.paths[index][1]) for step in members]))
        for index, (condition, _) in enumerate(first.paths)
    ]
    return Launch(f"{first.name} x{len(members)}", first.source, operands, paths, first.generated)


def _written(step: Step, env: SizeEnv) -> int:
    sizes = [
        operand.buffer.bytes for operand in step.operands if "w" in operand.access and operand.buffer.kind == "temp"
    ]
    return sum(value_at(size, {symbol: env.point.get(symbol, 1) for symbol in symbols_of(size)}) for size in sizes)


def _split(indices: list[int], run: list[Any], env: SizeEnv, target: Target) -> list[list[int]]:
    first = run[indices[0]]
    if len(indices) == 1 or any(uses_last_axis(specialize(call), target) for _, call in first.paths):
        return [[index] for index in indices]
    varying = max(sum(not isinstance(arg, Constant) for arg in call.args) for _, call in first.paths)
    # Slices of one buffer add nothing to what is live.
    apart = {o.buffer for index in indices for o in run[index].operands if "w" in o.access}
    fits = _BYTES // max(_written(first, env), 1) if len(apart) >= len(indices) else _MEMBERS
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
    """Nothing moves across a read, a branch, a loop or a host call."""
    runs = itertools.groupby(block, key=lambda step: isinstance(step, Launch | Fill | Copy))
    return [step for movable, run in runs for step in (_within(list(run), env, target) if movable else run)]
