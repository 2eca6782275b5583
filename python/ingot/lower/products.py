"""Chooses how a matrix product runs: for each range of row counts, a tiling of our kernel, or cuBLASLt."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import sympy
import torch
from triton._utils import canonicalize_dtype

from ingot.kernels.matmul import activate, matmul, matmul_tma
from ingot.launch.call import Constant, Descriptor, KernelCall, Pointer, Scalar
from ingot.launch.targets import Target
from ingot.lower.binaries import always_multiple
from ingot.lower.steps import Launch, Library, Operand, Product, Region, Sized, Step, dtype_name
from ingot.sizes.env import SizeEnv
from ingot.sizes.exprs import Expr, expr_of, symbols_of, value_at

# Upper ends of the ranges of row counts. The last also serves all above it.
_BUCKETS = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 16384)
_UNTUNED_BUCKETS = (32, 256, 4096)
# Untuned, the library takes over at this many multiply-adds. Opening it costs far more than a small product saves.
_LIBRARY_WORK = 1 << 30
# Up to here requests tend to differ in size, and a graph that holds a library call serves only one.
FEW_ROWS = 256
_UNKNOWN_SIZE = 256
_TMA_ARCH = 90
_LIBRARY_ACTIVATIONS = ("", "relu")
_ACTIVATION_BLOCK = 1024


@dataclasses.dataclass(frozen=True, order=True)
class Tiling:
    m: int
    n: int
    k: int
    warps: int = 4
    stages: int = 4
    shares: int = 1
    tma: bool = False
    programs: int = 0


@dataclasses.dataclass(frozen=True)
class Choice:
    """`tiling` serves alone, or where the library is missing."""

    tiling: Tiling
    library: bool = False


@dataclasses.dataclass(frozen=True)
class Shape:
    batch: int
    m: int
    n: int
    k: int


# Measures the candidates for a product at given sizes, and gives the best, or None if it cannot.
Tuner = Callable[[Product, dict[sympy.Symbol, int], Shape], Choice | None]


def regions(step: Product) -> list[Region]:
    return [operand.region for operand in step.operands if operand.region is not None]


def _sizes(step: Product) -> tuple[Expr, Expr, Expr, Expr]:
    a, _, out = regions(step)[:3]
    return (*out.sizes, a.sizes[2])


def fit(size: int, largest: int) -> int:
    return max(16, min(largest, 1 << max(size - 1, 0).bit_length()))


def default_tiling(shape: Shape, dtype: torch.dtype, target: Target) -> Tiling:
    """The largest tile that still gives most SMs a program."""
    if target.is_cpu:
        return Tiling(fit(shape.m, 64) if shape.m <= 16 else 64, 64, 64)
    wide = dtype.itemsize > 2
    for m, n in ((64, 64), (32, 32), (16, 16)) if wide else ((128, 128), (64, 128), (64, 64), (32, 32), (32, 16)):
        m, n = fit(shape.m, m), fit(shape.n, n)
        if shape.batch * -(-shape.m // m) * -(-shape.n // n) >= target.sm_count * 3 // 4:
            break
    depth = fit(shape.k, 32 if wide else 64 if m * n > 1024 else 128)
    return Tiling(m, n, depth, 8 if m * n > 8192 else 4, 3 if wide or m * n > 8192 else 4)


def suits_tma(step: Product, target: Target) -> bool:
    """Whether tensor descriptors can describe the operands at every size. A launch that has them merges with no other."""
    batch, _, n, k = _sizes(step)

    def describable(operand: Operand, region: Region) -> bool:
        (_, inner), (outer, _) = sorted(
            zip(region.strides[1:], region.sizes[1:], strict=True), key=lambda axis: axis[0] != 1
        )
        numbers = isinstance(inner, int) and isinstance(outer, int)
        return (
            numbers
            and 1 in region.strides[1:]
            and 0 < inner <= outer
            and inner % 8 == outer % 8 == 0
            and always_multiple(operand.offset)
        )

    plain = step.dtype.itemsize == 2 and batch == step.siblings == 1 and regions(step)[2].strides[2] == 1
    fixed = all(isinstance(size, int) and size > 0 for size in (n, k))
    return target.arch >= _TMA_ARCH and plain and fixed and all(map(describable, step.operands[:3], regions(step)))


def _tma_call(step: Product, tiling: Tiling) -> KernelCall:
    _, m, n, k = _sizes(step)
    kind, found = canonicalize_dtype(step.dtype), regions(step)
    turned = [region.strides[2] != 1 for region in found[:3]]

    def described(index: int, *block: int) -> Descriptor:
        order = slice(2, 0, -1) if turned[index] else slice(1, 3)
        shape = list((0, *block)[order])
        sizes, strides = found[index].sizes[order], found[index].strides[order]
        return Descriptor(Pointer(index, "*" + kind), f"tensordesc<{kind}{shape}>", sizes, strides, False)

    c_row, c_column = found[3].strides[1:] if len(found) > 3 else (0, 0)
    args = (
        described(0, tiling.m, tiling.k),
        described(1, tiling.k, tiling.n),
        described(2, tiling.m, tiling.n),
        Pointer(3, "*" + kind) if len(found) > 3 else Constant(None),
        Scalar(m, specialize=False, align=False),
        Scalar(n, specialize=False),
        Scalar(k, specialize=False),
        Constant(None) if c_row == 0 else Scalar(c_row),
        Scalar(c_column),
        *map(
            Constant,
            (step.alpha, step.beta, step.activation, *turned[:2], tiling.m, tiling.n, tiling.k, tiling.programs),
        ),
    )
    programs = tiling.programs or expr_of(((m + tiling.m - 1) // tiling.m) * ((n + tiling.n - 1) // tiling.n))
    return KernelCall(matmul_tma, args, {"num_warps": tiling.warps, "num_stages": tiling.stages}, (programs, 1, 1))


def kernel_call(step: Product, tiling: Tiling) -> KernelCall:
    if tiling.tma:
        return _tma_call(step, tiling)
    batch, m, n, k = _sizes(step)
    kind = "*" + canonicalize_dtype(step.dtype)
    added = len(step.operands) > 3
    strides = [
        # A stride along an axis of size 1 is never used, and 0 is the value that specialises best.
        0 if size == 1 else stride
        for region in regions(step)
        for size, stride in zip(region.sizes, region.strides, strict=True)
    ]
    args = (
        *(Pointer(index, kind) for index in range(3)),
        Pointer(3, kind) if added else Constant(None),
        Scalar(m, specialize=False, align=regions(step)[0].strides[1] == 1),
        Scalar(n, specialize=False),
        Scalar(k, specialize=False),
        *(Constant(0) if stride == 0 else Scalar(stride) for stride in (*strides, 0, 0, 0)[:12]),
        *map(Constant, (step.alpha, step.beta, step.activation, "tf32" if step.tf32 else "ieee")),
        *map(Constant, (isinstance(k, int) and k % tiling.k == 0, tiling.m, tiling.n, tiling.k, tiling.shares)),
    )
    programs = batch * ((m + tiling.m - 1) // tiling.m) * ((n + tiling.n - 1) // tiling.n)
    return KernelCall(matmul, args, {"num_warps": tiling.warps, "num_stages": tiling.stages}, (expr_of(programs), 1, 1))


def library_call(step: Product) -> Library | None:
    """None where cuBLASLt cannot express the product."""
    batch, m, n, k = _sizes(step)
    found = regions(step)
    is_bias = len(found) > 3 and found[3].strides == (0, 0, 1) and step.beta == 1
    matrices = found[:3] if is_bias else found

    def plain(region: Region) -> bool:
        return 1 in region.strides[1:] and 0 not in region.strides[1:]

    if not all(map(plain, matrices)) or k == 0:
        return None
    operands: list[Any] = [{"operand": i, "strides": list(map(Sized, r.strides))} for i, r in enumerate(matrices)]
    params = {
        **{name: Sized(size) for name, size in (("batch", batch), ("m", m), ("n", n), ("k", k))},
        **dict(zip(("a", "b", "out", "c"), (*operands, None), strict=False)),
        "dtype": dtype_name(step.dtype),
        "tf32": step.tf32,
        "alpha": step.alpha,
        "beta": step.beta if len(matrices) > 3 else 0.0,
        "bias": 3 if is_bias else None,
        "activation": "relu" if step.activation == "relu" else None,
    }
    return Library("cublaslt", "matmul", params)


def point_near(rows: Expr, bucket: int, others: list[Expr], env: SizeEnv) -> dict[sympy.Symbol, int]:
    """Sizes near the examples' at which `rows` is about `bucket`."""
    start = {s: max(env.point.get(s, _UNKNOWN_SIZE), 1) for s in symbols_of(rows, *others)}
    point = dict(start)
    for symbol in sorted(symbols_of(rows), key=lambda s: (start[s], str(s)), reverse=True):
        low, high = env.bounds(symbol)
        wanted = round(point[symbol] * bucket / max(value_at(rows, point), 1))
        point[symbol] = min(max(wanted, low or 1, 1), high or wanted or 1)
    return point


def _choices(
    step: Product, env: SizeEnv, target: Target, *, library: bool, tuner: Tuner | None
) -> list[tuple[Expr, Choice]]:
    batch, m, n, k = _sizes(step)
    rows = expr_of(batch * m)
    low, high = env.bounds(rows)
    limits = _BUCKETS if tuner else _UNTUNED_BUCKETS
    numbers = [n for region in regions(step) for n in (*region.sizes, *region.strides)]
    found: list[tuple[Expr, Choice]] = []
    for before, bucket in zip((-1, *limits), limits):
        if (high is not None and before >= high) or (bucket < (low or 0) and bucket != limits[-1]):
            continue
        point = point_near(rows, bucket, numbers, env)
        shape = Shape(*(value_at(size, point) for size in (batch * step.siblings, m, n, k)))
        large = library and bucket > FEW_ROWS and math.prod(dataclasses.astuple(shape)) >= _LIBRARY_WORK
        measured = tuner(step, point, shape) if tuner else None
        choice = measured or Choice(default_tiling(shape, step.dtype, target), large)
        if found and found[-1][1] == choice:
            found.pop()
        found.append((sympy.Le(rows, bucket), choice))
    return [*found[:-1], (True, found[-1][1])]


def launches(step: Product, choices: list[tuple[Expr, Choice]]) -> list[Launch]:
    """The product; and, where the library runs it but lacks its activation, a step that applies that in place."""
    bare = step if step.activation in _LIBRARY_ACTIVATIONS else dataclasses.replace(step, activation="")
    vendor = library_call(step)
    paths: list[tuple[Expr, KernelCall | Library | None]] = []
    for when, choice in choices:
        if choice.library:
            paths.append((when, vendor))
        paths.append((when, kernel_call(bare if choice.library else step, choice.tiling)))
    found = [Launch(step.name, step.source, step.operands, paths, flops=expr_of(2 * math.prod(_sizes(step))))]
    if bare is not step and any(choice.library for _, choice in choices):
        out = dataclasses.replace(step.operands[2], access="rw")
        after = [(when, _activation_call(step) if choice.library else None) for when, choice in choices]
        found.append(Launch(step.activation, step.source, [out], list(after), generated=True, follows_library=True))
    return found


def _activation_call(step: Product) -> KernelCall:
    batch, m, n, _ = _sizes(step)
    out = Pointer(0, "*" + canonicalize_dtype(step.dtype))
    numbers = (
        Scalar(m, specialize=False, align=False),
        Scalar(n, specialize=False),
        *map(Scalar, regions(step)[2].strides),
    )
    programs = expr_of(batch * m * ((n + _ACTIVATION_BLOCK - 1) // _ACTIVATION_BLOCK))
    return KernelCall(
        activate, (out, *numbers, Constant(step.activation), Constant(_ACTIVATION_BLOCK)), {}, (programs, 1, 1)
    )


def choose(step: Product, env: SizeEnv, target: Target, *, library: bool, tuner: Tuner | None) -> list[Launch]:
    usable = library and target.is_nvidia and library_call(step) is not None
    return launches(step, _choices(step, env, target, library=usable, tuner=tuner))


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
