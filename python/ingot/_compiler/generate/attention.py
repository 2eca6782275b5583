"""The launch of the attention template, and the other tilings that the tuner may try."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import sympy

from ingot._compiler.generate import libraries
from ingot._compiler.generate.calls import Source, described, extent, has_specialised_templates, index_type
from ingot._compiler.kernels.attention import MAX_HEAD
from ingot._compiler.plan import steps
from ingot._compiler.plan.tilings import fit
from ingot._compiler.sizes.exprs import Expr, blocks_of, expr_of, largest, quotient
from ingot._compiler.triton.binaries import always_multiple
from ingot._compiler.triton.call import Constant, Descriptor, KernelCall, Leaf
from ingot._compiler.triton.targets import Target

# Queries and keys in a block, warps and stages.
_Tiling = tuple[int, int, int, int]
# Those that outgrow the shared memory drop out when they compile.
_TILINGS = ((16, 64, 4, 3), (64, 32, 4, 3), (64, 64, 4, 3), (64, 128, 4, 3), (128, 64, 4, 3), (128, 64, 8, 3))


# By the width of a head: queries and keys in a block, stages, a thread's registers at the start, and a second group's.
_SPECIALISED = {64: (64, 64, 3, 80, 0), 128: (128, 128, 2, 168, 240)}
_MANY_KEYS, _MANY_PADDED_KEYS, _MANY_QUERIES = 1024, 2048, 256
# With one block of keys and so few queries in all, the time is that of the loads, and more programs share those.
_SHORT, _SHORT_QUERIES = (16, 64, 4, 1), 2048
# The keys of the kernels that take them all at once. Fewer queries get a tile of 16.
_BLOCKS, _FEWEST_QUERIES = (32, 64, 128), 17
# With enough queries to fill a GPU twice over, taller blocks halve the reads of keys and values.
_TALL, _TALL_QUERIES, _TALL_IN_ALL = (128, 64, 8, 3), 384, 1 << 16


def _cpu_tiling(source: Source) -> _Tiling:
    """The scores of a block fill the first cache."""
    queries, keys = (source.sizes.env.bounds(source.extents[index])[1] or 128 for index in (1, 4))
    return fit(queries, 64), fit(keys, 128), 4, 1


def _default_tiling(source: Source) -> _Tiling:
    """It keeps the kernel within 100 KB of shared memory."""
    _, queries, dv, d, _ = source.extents
    width, operands = max(d, dv), source.heavy.operands
    if operands[0][0] == "float32":
        rows, step, stages = 32, 32 if width <= 64 else 16, 2
    elif width <= 64:
        rows, step, stages = 64, 64, 3
    elif width <= 128:
        rows, step, stages = (128, 64, 2) if len(operands) == 3 else (64, 32, 3)
    else:
        rows, step, stages = 32, 32, 2
    most = source.sizes.env.bounds(queries)[1]
    rows = rows if most is None else fit(most, rows)
    return rows, step, 8 if rows == 128 else 4, stages


def _counts(source: Source, bits: int) -> dict[str, Leaf]:
    heavy, (_, queries, _, _, keys) = source.heavy, source.extents
    return {
        "query_count": extent(queries, bits, align=False),
        "key_count": extent(keys, bits, align=len(heavy.operands) > 3),
        "diagonal": extent(source.sizes.expr(heavy.diagonal[0]) if heavy.diagonal else 0, bits, align=False),
    }


def _call(source: Source, bits: int, rows: int, step: int, warps: int, stages: int) -> KernelCall:
    heavy, (matrices, queries, dv, d, keys) = source.heavy, source.extents
    extra = [dtype for dtype, _, _ in heavy.operands[3:]]
    constants = {
        "PRECISION": "ieee" if heavy.exact else "tf32",
        "SCALE": heavy.scale,
        "NATURAL": heavy.rescored or (bool(extra) and extra[0] != "bool"),
        "CAUSAL": bool(heavy.diagonal),
        "SKIPS": heavy.masks_keys and (source.sizes.env.bounds(keys)[1] or math.inf) > 2 * step,
        "BY_ROW": heavy.masks_rows,
        "D": d,
        "DV": dv,
        "DEPTH": fit(d, MAX_HEAD),
        "COLUMNS": fit(dv, MAX_HEAD),
        "ROWS": rows,
        "STEP": step,
    }
    more: dict[str, Leaf] = {
        **_counts(source, bits),
        "INDEX": index_type(bits),
        **{name: Constant(value) for name, value in constants.items()},
    }
    given = {"mask": bool(extra), "factor": len(extra) > 1 and not heavy.rescored, "rescore": heavy.rescored}
    optional = (name if is_given else "None" for name, is_given in given.items())
    return source.through(
        "attention", f"query, keys, values, {', '.join(optional)}, finish", source.parameters(bits), more,
        matrices * blocks_of(queries, rows), num_warps=warps, num_stages=stages,
        # To keep a subnormal weight would take each exponential three more instructions.
        enable_reflect_ftz=True,
    )  # fmt: skip


def _descriptor(source: Source, operand: int, step: int) -> Descriptor | None:
    _, shape, at = source.heavy.operands[operand]
    if not (placement := source.placed(at)) or placement.strides[3] != 1:
        return None
    sizes = list(map(source.sizes.expr, shape))
    strides = [sizes[3] if size == 1 else stride for size, stride in zip(sizes[:3], placement.strides)]
    aligned = all(map(always_multiple, (placement.pointer.offset, *(2 * stride for stride in strides))))
    lows = [source.sizes.env.bounds(stride)[0] for stride in strides]
    forward = 0 not in strides and all(low is not None and low >= 0 for low in lows)
    return described(placement.pointer, sizes, (*strides, 1), (1, 1, step, sizes[3])) if aligned and forward else None


def _may_reach(source: Source, floors: Iterable[tuple[Expr, int]]) -> bool:
    return all((source.sizes.env.bounds(size)[1] or least) >= least for size, least in floors)


def _specialised(source: Source) -> list[steps.Path]:
    """For long sequences of 16-bit numbers, with no mask but a causal one or one of padding."""
    heavy, (matrices, queries, dv, d, keys), (narrow, bits) = source.heavy, source.extents, source.widths[0]
    heads, own = (shape[1].constant for _, shape, _ in heavy.operands[:2])
    extra = [dtype for dtype, _, _ in heavy.operands[3:]]
    padded = extra == ["bool"] and heavy.masks_keys and not heavy.masks_rows
    plain = (padded or not extra) and heavy.operands[0][0] != "float32" and heavy.scale > 1e-30 and bits == 32
    floors = (keys, _MANY_PADDED_KEYS if padded else _MANY_KEYS), (queries, _MANY_QUERIES)
    if not (plain and _may_reach(source, floors) and heads and own and d == dv and d in _SPECIALISED):
        return []
    rows, step, stages, registers, second = _SPECIALISED[d]
    k, v = (_descriptor(source, operand, step) for operand in (1, 2))
    if not (k and v):
        return []
    constants = {"HEADS": heads, "GROUP": heads // own, "SCALE": heavy.scale, "CAUSAL": bool(heavy.diagonal)}
    constants |= {"ROWS": rows, "STAGES": stages, "REGISTERS": second}
    more = {"k": k, "v": v} | _counts(source, bits) | {name: Constant(value) for name, value in constants.items()}
    call = source.through(
        "attention", f"query, {'mask' if padded else None}, finish", source.parameters(bits), more,
        matrices * blocks_of(queries, rows), language="gluon", num_warps=4, maxnreg=registers, enable_reflect_ftz=True,
    )  # fmt: skip
    return [(expr_of(sympy.And(narrow, *itertools.starmap(sympy.Ge, floors))), call)]


def _one_block(source: Source) -> list[steps.Path]:
    """For short sequences of 16-bit numbers. Each kernel serves up to a number of keys."""
    heavy, (matrices, queries, dv, d, keys), (narrow, bits) = source.heavy, source.extents, source.widths[0]
    extra, width = [dtype for dtype, _, _ in heavy.operands[3:]], max(fit(max(d, dv), MAX_HEAD), 32)
    plain = heavy.operands[0][0] != "float32" and len(extra) <= 1 and not heavy.rescored and heavy.scale > 1e-30
    lines = all((at := source.placed(each[2])) and at.strides[3] == 1 for each in heavy.operands[:3])
    if not (plain and lines and bits == 32 and width <= 128 and _may_reach(source, [(queries, _FEWEST_QUERIES)])):
        return []
    constants = {"SCALE": heavy.scale, "ADDED": bool(extra) and extra != ["bool"], "CAUSAL": bool(heavy.diagonal)}
    constants |= {"BY_ROW": bool(extra) and heavy.masks_rows, "D": d, "DV": dv, "WIDTH": width}
    counts = _counts(source, bits) | {"key_count": extent(keys, bits, align=bool(constants["BY_ROW"]))}
    (low, high), programs = source.sizes.env.bounds(keys), expr_of(matrices * blocks_of(queries, 64))
    found: list[steps.Path] = []
    for before, step in itertools.pairwise((-1, *_BLOCKS)):
        if (low or 0) > step or (high is not None and high <= before):
            continue
        more = counts | {name: Constant(value) for name, value in (constants | {"STEP": step}).items()}
        call = source.through(
            "short_attention", f"query, keys, values, {'mask' if extra else None}, finish", source.parameters(bits),
            more, programs, language="gluon", num_warps=4, enable_reflect_ftz=True,
        )  # fmt: skip
        found.append((expr_of(sympy.And(narrow, sympy.Le(keys, step))), call))
    return found


def _short(source: Source) -> list[steps.Path]:
    (matrices, queries, dv, d, keys), (narrow, bits) = source.extents, source.widths[0]
    ceilings = (keys, _SHORT[1]), (expr_of(matrices * queries), _SHORT_QUERIES)
    reached = all((source.sizes.env.bounds(size)[0] or 0) <= most for size, most in ceilings)
    if not reached or source.heavy.operands[0][0] == "float32" or max(d, dv) > 128:
        return []
    return [
        (expr_of(sympy.And(narrow, *(sympy.Le(size, most) for size, most in ceilings))), _call(source, bits, *_SHORT))
    ]


def _tall(source: Source) -> list[steps.Path]:
    (matrices, queries, dv, d, _), (narrow, bits), heavy = source.extents, source.widths[0], source.heavy
    floors = (queries, _TALL_QUERIES), (expr_of(matrices * queries), _TALL_IN_ALL)
    plain = heavy.operands[0][0] != "float32" and not (heavy.diagonal or heavy.masks_rows or heavy.rescored)
    if not (plain and max(d, dv) <= 64 and _may_reach(source, floors)):
        return []
    return [(expr_of(sympy.And(narrow, *itertools.starmap(sympy.Ge, floors))), _call(source, bits, *_TALL))]


def _flops(source: Source) -> Expr:
    matrices, queries, dv, d, keys = source.extents
    pairs = queries * keys
    for diagonal in map(source.sizes.expr, source.heavy.diagonal):
        # The hidden pairs are a triangle, less the parts of it that stick out past the last query and the first key.
        side = largest(keys - 1 - diagonal, 0)
        triangles = side, largest(side - queries, 0), largest(side - keys, 0)
        whole, below, before = (quotient(n * (n + 1), 2) for n in triangles)
        pairs = largest(pairs - (whole - below - before), 0)
    return expr_of(2 * matrices * pairs * (d + dv))


def step_of(source: Source, operands: list[steps.Operand]) -> steps.Launch:
    def paths(tiling: Callable[[Source], _Tiling]) -> list[steps.Path]:
        return [(when, _call(source, bits, *tiling(source))) for when, bits in source.widths]

    def for_target(target: Target, tuned: bool) -> steps.Launch:
        if target.is_cpu:
            return dataclasses.replace(launch, paths=paths(_cpu_tiling))
        if not (tuned and target.is_nvidia):
            return launch
        short, long = (_one_block(source), _specialised(source)) if has_specialised_templates(target) else ([], [])
        return launch.with_shortcuts([*(short or _short(source)), *long, *_tall(source)])

    def candidates(index: int, point: dict[sympy.Symbol, Any]) -> list[steps.Path]:
        if source.heavy.operands[0][0] == "float32":
            return []
        tilings: list[steps.Path] = [(True, _call(source, source.widths[index][1], *tiling)) for tiling in _TILINGS]
        return [*tilings, *libraries.attention(source, point)]

    own = paths(_default_tiling)
    launch = steps.Launch("attention", source.kernel.line, operands, own, flops=_flops(source), candidates=candidates)
    return dataclasses.replace(launch, for_target=for_target)
