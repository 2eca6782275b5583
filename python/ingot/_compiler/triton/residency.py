"""Finds the launches that rely on the number of SMs.

Most do not, even where the grid is that number: their blocks give the same results one after another. It matters to a
cooperative launch and to blocks that wait for each other, which must all be resident, and to code that reads its
SM's id.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import sympy

from ingot._compiler.tile import ir
from ingot._compiler.triton import fake_device, targets
from ingot._compiler.triton.call import KernelCall, Request
from ingot._compiler.triton.compiler import Foreign, ir_fact
from ingot._compiler.triton.targets import Target

_SM_ID = re.compile(r"%n?smid\b|sreg\.n?smid")
# How PTX reads what another block may be writing.
_SHARED_READ = re.compile(r"\b(?:atom|ld\.(?:global\.)?(?:volatile|acquire|relaxed|cv))\.[\w.:]+\s+\{?\s*([%$]?\w+)")
_LABEL = re.compile(r"([$\w]+):\s")
_BLOCKS_ON_AN_SM = 32
# How the IR writes an atomic addition, and the cache modifier ".cv".
_ADD, _CV = 4, "7 "


def _ptx_waits(ptx: str) -> bool:
    """Whether a loop reads, and uses, what another block may be writing."""
    for label in _LABEL.finditer(ptx):
        jumps = list(re.compile(rf"\bbra(?:\.uni)?\s+{re.escape(label[1])}\s*;").finditer(ptx, label.end()))
        for read in _SHARED_READ.finditer(ptx, label.end(), jumps[-1].end() if jumps else 0):
            if len(re.findall(rf"{re.escape(read[1])}\b", ptx)) > 1:
                return True
    return False


def _ir_traits(module: Any) -> list[bool]:
    parsed = ir.parse(module)
    ops = [op for function in parsed.functions.values() for op in function.walk()]
    used = {value for op in ops for value in op.operands}
    constants = {op.results[0]: op.attributes["value"] for op in ops if op.name == "arith.constant"}

    def inside(op: ir.Op, entered: frozenset[str] = frozenset()) -> Iterator[ir.Op]:
        for inner in op.walk():
            yield inner
            if inner.name == "tt.call" and (name := inner.string("callee")) not in entered:
                yield from inside(parsed.functions[name], entered | {name})

    def polls(op: ir.Op) -> bool:
        if op.name == "tt.atomic_rmw" and op.integer("atomic_rmw_op") == _ADD:
            # Adding something takes the next piece of work from a queue, which waits for nobody.
            return not re.match(r"(dense<)?[1-9]", constants.get(op.operands[1], ""))
        volatile = op.attributes.get("isVolatile") == "true" or op.attributes.get("cache", "").startswith(_CV)
        return volatile or op.name.startswith("tt.atomic") or op.attributes.get("pure") == "false"

    loops = (inner for op in ops if op.name == "scf.while" for inner in inside(op))
    texts = [op.string(name) for op in ops for name in ("asm_string", "symbol") if name in op.attributes]
    waits = any(polls(op) and not used.isdisjoint(op.results) for op in loops) or any(map(_ptx_waits, texts))
    return [waits, any(map(_SM_ID.search, texts))]


def _traits(call: KernelCall, request: Request, target: Target) -> list[bool]:
    """Whether the blocks may wait for each other, and whether they read their SM's id. Only a user's kernel can."""
    if isinstance(request.kernel, Foreign):
        ptx = request.kernel.ptx(target)
        return [_ptx_waits(ptx), bool(_SM_ID.search(ptx))]
    if call.traced is None or request.kernel.module.startswith("ingot."):
        return [False, False]
    return list(ir_fact("residency", request, target, _ir_traits))


def depends_on_placement(call: KernelCall, request: Request, target: Target) -> bool:
    return any(_traits(call, request, target))


def _count_in(grid: tuple[Any, ...], target: Target) -> int | None:
    """The SM count of a card, if the grid is made of it. It may date from import time, or from another target."""
    numbers = [int(n) for extent in (*grid, math.prod(grid)) for n in sympy.sympify(extent).atoms(sympy.Integer)]
    told = sorted(fake_device.SM_COUNTS_TOLD - {targets.CPU.sm_count})
    counts = [*(card.sm_count for card in (target, *targets.attached().values())), *told]
    return next((count for count in counts if any(n > 0 and n % count == 0 for n in numbers)), None)


def fields(
    call: KernelCall, request: Request, target: Target, upper_bound: Callable[[Any], int | None]
) -> dict[str, Any]:
    """What the kernel's record in a plan says about the cards that it may run on."""
    if call.traced is None or target.is_cpu:
        return {}
    waits, reads_id = _traits(call, request, target)
    count = _count_in(call.grid, target) or (target.sm_count if call.traced.told_sm_count else None)
    if reads_id and count:
        return {"sm_count": count, "sm_exact": True}
    if not (waits or call.options.get("launch_cooperative_grid")):
        return {}
    blocks = upper_bound(math.prod(call.grid) * call.options.get("num_ctas", 1))
    if call.options.get("launch_cooperative_grid"):
        count = count or target.sm_count
    elif count is None or blocks is None or blocks > count * _BLOCKS_ON_AN_SM:
        # Such a grid was never meant to be resident all at once, as with a lock.
        return {}
    needed = count if blocks is None else min(count, blocks)
    return {"sm_count": needed} if needed > 1 else {}


def notes(plan: dict[str, Any]) -> list[str]:
    """For the report: each kernel that ties the plan to some cards."""
    tied = {(k["name"], k["sm_count"], "sm_exact" in k) for k in plan["kernels"] if "sm_count" in k}
    return [
        f"kernel {name} relies on the number of SMs, so the {plan['target']} plan loads only on a card with "
        f"{'exactly' if exact else 'at least'} {count}"
        for name, count, exact in sorted(tied)
    ]
