"""Offers other numbers of warps for a user's launch that names none, where the kernel's IR shows that it is free.

Warps only share out a tile's lanes. That can show in a result through assembly, a dot, memory that the launch both
reads and writes, stores that meet, or a combiner of the user's. Without those, only the order of a sum can change.
"""

from __future__ import annotations

import dataclasses
import functools
import math

from ingot._compiler.capture.weights import Weight
from ingot._compiler.lift.kernel import module_of, plain_combiner
from ingot._compiler.pipeline.programs import Programs
from ingot._compiler.plan.program import Program
from ingot._compiler.plan.steps import Collective, Host, Launch, Path, Step, blocks
from ingot._compiler.plan.tilings import point_near
from ingot._compiler.sizes.exprs import value_at
from ingot._compiler.tile import ir
from ingot._compiler.tile.access import Flow
from ingot._compiler.triton.call import Descriptor, KernelCall, specialize
from ingot._compiler.triton.compiler import Foreign
from ingot._compiler.triton.targets import Target
from ingot._compiler.tune import buckets
from ingot._compiler.tune.trial import Point, Trial

# Beside Triton's default of 4.
_WARPS = (1, 2, 8)
_OWN_CHOICES = ("num_warps", "num_ctas", "maxnreg", "launch_pdl", "launch_cooperative_grid")
_BLIND_OPS = (
    *("arith.", "math.", "scf.", "cf.", "ub.poison", "llvm.intr.assume", "tt.func", "tt.return", "tt.get_"),
    *("tt.make_range", "tt.splat", "tt.broadcast", "tt.expand_dims", "tt.reshape", "tt.trans", "tt.join", "tt.split"),
    *("tt.addptr", "tt.load", "tt.store", "tt.reduce", "tt.bitcast", "tt.fp_to_fp", "tt.clampf", "tt.precise_"),
    *("tt.mulhiui", "tt.extern_elementwise"),
)
_MOST_BYTES = 2 << 30
# So many programs fill any GPU several times over.
_FULL_GRID, _LEAST_REPEATS = 16384, 4


def _is_blind(op: ir.Op, ops: list[ir.Op]) -> bool:
    if op.name == "tt.reduce":
        return plain_combiner(op) is not None
    if "allow_reorder" in op.attributes:
        users = (user.name for user in ops if op.results[0] in user.operands)
        return len(op.results[0].shape) == 1 and all(name == "tt.reduce" for name in users)
    if op.name in ("scf.for", "scf.while"):
        return not any(inner.name == "tt.store" for inner in op.walk())
    odd = op.attributes.get("isVolatile") == "true" or op.attributes.get("pure") == "false"
    return op.name.startswith(_BLIND_OPS) and not odd


def _with_warps(call: KernelCall, warps: int) -> KernelCall:
    return dataclasses.replace(call, options=call.options | {"num_warps": warps})


def _is_free(call: KernelCall, step: Launch, target: Target) -> bool:
    kernel = call.kernel
    if call.traced is None or isinstance(kernel, Foreign) or kernel.is_gluon() or kernel.module.startswith("ingot."):
        return False
    if any(name in call.options for name in _OWN_CHOICES) or any(isinstance(x, Descriptor) for _, x in call.leaves()):
        return False
    module = module_of(call, target)
    ops = list(module.entry.walk())
    if not all(_is_blind(op, ops) for op in ops):
        return False
    origins, arguments = Flow(module).origins(), specialize(call).arguments
    stored = [arguments[origin].base for op in ops if op.name == "tt.store" for origin in origins[op.operands[0]]]  # type: ignore[union-attr]
    if len(set(stored)) < len(stored) or any(step.operands[base].access != "w" for base in stored):
        return False
    # A kernel can ask how many warps it has. Equal texts are parsed once.
    return all(module_of(_with_warps(call, warps), target) is module for warps in _WARPS)


def _candidates(step: Launch, index: int, point: Point) -> list[Path]:
    call = step.paths[index][1]
    return [(True, _with_warps(call, warps)) for warps in _WARPS] if isinstance(call, KernelCall) else []


def have_effect(target: Target) -> bool:
    return target.is_nvidia


def _can_run_here(programs: list[Program]) -> bool:
    """To measure on real values takes a trial package, with a copy of the weights and nothing from outside."""
    origins = (storage.origin for program in programs for storage in program.trace.tape.inputs)
    weights = {origin for origin in origins if isinstance(origin, Weight)}
    every = (step for program in programs for block in blocks(program.steps) for step in block)
    light = sum(weight.tensor.numel() * weight.tensor.itemsize for weight in weights) <= _MOST_BYTES
    return light and not any(isinstance(step, Host | Collective) for step in every)


def _offer(step: Step, target: Target) -> Step:
    if not isinstance(step, Launch) or step.generated or step.candidates:
        return step
    calls = [call for _, call in step.paths if call is not None]
    if not (calls and all(isinstance(call, KernelCall) and _is_free(call, step, target) for call in calls)):
        return step
    return dataclasses.replace(step, candidates=functools.partial(_candidates, step), free_warps=True)


def offered(programs: Programs, target: Target) -> Programs:
    """With candidates for each such launch outside branches and loops."""
    if not (have_effect(target) and _can_run_here([program for _, found in programs for program in found])):
        return programs
    return [
        (entry, [dataclasses.replace(p, steps=[_offer(step, target) for step in p.steps]) for p in found])
        for entry, found in programs
    ]


def under_load(trial: Trial) -> tuple[Point, Trial] | None:
    """Larger sizes than an example's, and a trial that stands for those: each of the example's programs, many times.

    The best number of warps for a full GPU is often not the best for a few programs. Running a program again does no
    harm, since the launch reads nothing that it writes.
    """
    if not trial.step.free_warps:
        return None
    step, size = trial.step, buckets.size_of(trial.step, trial.env)
    programs, seen = (max(int(value_at(n, trial.point)), 1) for n in (math.prod(trial.call.grid), size))
    point = trial.point | point_near(size, seen * (_FULL_GRID // programs), [], trial.env)
    repeats = value_at(size, point) // seen
    if repeats < _LEAST_REPEATS or buckets.path_at(step, point) != trial.index:
        return None
    asks = (op for op in module_of(trial.call, trial.target).entry.walk() if op.name.startswith("tt.get_"))
    if trial.call.grid[1] != 1 or any(op.integer("axis") == 1 for op in asks):
        return None

    def repeated(paths: list[Path]) -> list[Path]:
        return [
            (when, dataclasses.replace(call, grid=(call.grid[0], repeats, call.grid[2])))
            if isinstance(call, KernelCall)
            else (when, call)
            for when, call in paths
        ]

    others = list(trial.candidates.values())
    loaded = dataclasses.replace(step, paths=repeated(step.paths), candidates=lambda index, point: repeated(others))
    return point, dataclasses.replace(trial, step=loaded)
