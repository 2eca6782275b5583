"""Runs small generated kernels that are independent as one launch, in which each has its own part of the grid."""

from __future__ import annotations

import collections
import itertools

from ingot._compiler.generate.calls import defined, extent
from ingot._compiler.plan import merge, order
from ingot._compiler.plan.steps import Launch, Step
from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.sizes.exprs import expr_of
from ingot._compiler.triton.call import Constant, KernelCall, Leaf

_MEMBERS, _WARPS = 8, 4
# A launch matters only to a short kernel, and the results of all members are alive at once.
_BYTES = 2 << 20
_BLOCKS = (2**31 - 1) // _MEMBERS
# A kernel's parameters must fit in 4 KB.
_PARAMETERS = 400 // _MEMBERS
_OWN_BLOCK = "    block = tl.program_id(0)\n"


def _call_of(step: Step, env: SizeEnv) -> KernelCall | None:
    """Its one call, if it can share a launch."""
    if not (isinstance(step, Launch) and step.generated and len(step.paths) == step.shortcuts + 1):
        return None
    when, call = step.paths[-1]
    if when is not True or not isinstance(call, KernelCall) or _OWN_BLOCK not in call.kernel.src:
        return None
    blocks = env.bounds(call.grid[0])[1]
    small = blocks is not None and blocks <= _BLOCKS and merge.written(step, env) <= _BYTES
    return call if small and call.options["num_warps"] <= _WARPS and len(call.args) < _PARAMETERS else None


def _together(members: list[tuple[Step, KernelCall]]) -> Launch:
    operands = list(dict.fromkeys(operand for step, _ in members for operand in step.operands))
    ends = list(map(expr_of, itertools.accumulate(call.grid[0] for _, call in members)))
    args: dict[str, Leaf] = {f"end{number}": extent(end, 32, align=False) for number, end in enumerate(ends[:-1])}
    parts, branches = [], []
    for number, (step, call) in enumerate(members):
        moved = merge.moved(call, step, operands)
        own = {f"{name}_{number}": arg for name, arg in moved.named().items()}
        source = call.kernel.src.replace(f"def {call.name}(", f"def part{number}(block, ", 1).replace(_OWN_BLOCK, "", 1)
        parts.append(f"@triton.jit\n{source}\n\n")
        test = "else" if number == len(members) - 1 else f"{'elif' if number else 'if'} block < end{number}"
        block = f"block - end{number - 1}" if number else "block"
        branches.append(f"    {test}:\n        part{number}({block}, {', '.join(own)})\n")
        args |= own
    (first, call), name = members[0], f"{members[0][0].name}_and_{len(members) - 1}_more"
    parameters = ", ".join(f"{key}: tl.constexpr" if isinstance(arg, Constant) else key for key, arg in args.items())
    source = "".join([*parts, f"@triton.jit\ndef {name}({parameters}):\n", _OWN_BLOCK, *branches])
    options = call.options | {"num_warps": _WARPS, "debug": any(each.options["debug"] for _, each in members)}
    call = KernelCall(defined(source, name), tuple(args.values()), options, (ends[-1], 1, 1))
    return Launch(name, first.source, operands, [(True, call)], generated=True)


def _within(run: list[Step], env: SizeEnv) -> list[Step]:
    calls = {index: call for index, step in enumerate(run) if (call := _call_of(step, env))}
    if len(calls) < 2:
        return run
    before, levels = order.predecessors(run), collections.defaultdict(list)
    for index, depth in enumerate(order.depths(before)):
        levels[depth, index in calls or -index].append(index)
    groups = [level[start : start + _MEMBERS] for level in levels.values() for start in range(0, len(level), _MEMBERS)]
    return [
        run[group[0]] if len(group) == 1 else _together([(run[index], calls[index]) for index in group])
        for group in order.in_order(groups, before)
    ]


def launches(block: list[Step], env: SizeEnv) -> list[Step]:
    return order.by_runs(block, lambda run: _within(run, env))
