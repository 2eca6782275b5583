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

from ingot.kernels.matmul import matmul
from ingot.launch.call import Constant, KernelCall, Pointer, Scalar
from ingot.launch.targets import Target
from ingot.lower.steps import Launch, Library, Product, Region, Sized, dtype_name
from ingot.sizes.env import SizeEnv
from ingot.sizes.exprs import Expr, expr_of, symbols_of, value_at

# Upper ends of the ranges of row counts. The last also serves all above it.
_BUCKETS = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_UNTUNED_BUCKETS = (32, 256, 4096)
# Untuned, the library takes over at this many multiply-adds. Opening it costs far more than a small product saves.
_LIBRARY_WORK = 1 << 30
# Up to here requests tend to differ in size, and a graph that holds a library call serves only one.
FEW_ROWS = 256
_UNKNOWN_SIZE = 256


@dataclasses.dataclass(frozen=True, order=True)
class Tiling:
    m: int
    n: int
    k: int
    warps: int = 4
    stages: int = 4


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


# Measures the candidates for a product at given sizes, and gives the best.
Tuner = Callable[[Product, dict[sympy.Symbol, int], Shape], Choice]


def regions(step: Product) -> list[Region]:
    return [operand.region for operand in step.operands if operand.region is not None]


def _sizes(step: Product) -> tuple[Expr, Expr, Expr, Expr]:
    a, _, out = regions(step)[:3]
    return (*out.sizes, a.sizes[2])  # type: ignore[return-value]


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


def kernel_call(step: Product, tiling: Tiling) -> KernelCall:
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
        *map(Constant, (isinstance(k, int) and k % tiling.k == 0, tiling.m, tiling.n, tiling.k)),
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

    if step.activation not in ("", "relu") or not all(map(plain, matrices)) or k == 0:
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
        "activation": step.activation or None,
    }
    return Library("cublaslt", "matmul", params)


def _point(rows: Expr, bucket: int, others: list[Expr], env: SizeEnv) -> dict[sympy.Symbol, int]:
    """Sizes near the examples' at which the product has about `bucket` rows."""
    start = {s: max(env.point.get(s, _UNKNOWN_SIZE), 1) for s in symbols_of(rows, *others)}
    point = dict(start)
    for symbol in sorted(symbols_of(rows), key=lambda s: (start[s], str(s)), reverse=True):
        low, high = env.bounds(symbol)
        wanted = round(point[symbol] * bucket / max(value_at(rows, point), 1))
        point[symbol] = min(max(wanted, low or 1, 1), high or wanted or 1)
    return point


def choose(step: Product, env: SizeEnv, target: Target, *, library: bool, tuner: Tuner | None) -> Launch:
    batch, m, n, k = _sizes(step)
    rows = expr_of(batch * m)
    low, high = env.bounds(rows)
    low, high = low or 0, math.inf if high is None else high  # type: ignore[assignment]
    limits = _BUCKETS if tuner else _UNTUNED_BUCKETS
    buckets = [
        b for before, b in zip((-1, *limits), limits, strict=False) if before < high and (b >= low or b == limits[-1])
    ]
    vendor = library_call(step) if library and not target.is_cpu else None
    numbers = [n for region in regions(step) for n in (*region.sizes, *region.strides)]
    choices: list[tuple[int, Choice]] = []
    for bucket in buckets:
        # The last range has no end, so it is measured at the example's size where that is larger.
        example = value_at(rows, {s: env.point.get(s, 1) for s in symbols_of(rows)})
        point = _point(rows, max(bucket, example) if bucket == limits[-1] else bucket, numbers, env)
        shape = Shape(*(value_at(size, point) for size in (batch * step.siblings, m, n, k)))
        large = vendor is not None and bucket > FEW_ROWS and math.prod(dataclasses.astuple(shape)) >= _LIBRARY_WORK
        choice = tuner(step, point, shape) if tuner else Choice(default_tiling(shape, step.dtype, target), large)
        if choices and choices[-1][1] == choice:
            choices.pop()
        choices.append((bucket, choice))
    paths: list[tuple[Expr, KernelCall | Library | None]] = []
    for index, (bucket, choice) in enumerate(choices):
        when = True if index == len(choices) - 1 else sympy.Le(rows, bucket)
        if choice.library and vendor is not None:
            paths.append((when, vendor))
        paths.append((when, kernel_call(step, choice.tiling)))
    return Launch(step.name, step.source, step.operands, paths)


def before_library(step: Launch) -> tuple[Expr, Launch]:
    """The condition under which one of the paths ahead of any library call runs, and the step with only those."""
    paths = list(itertools.takewhile(lambda path: not isinstance(path[1], Library), step.paths))
    if len(paths) == len(step.paths) or not paths:
        return bool(paths), step
    return paths[-1][0], dataclasses.replace(step, paths=[*paths[:-1], (True, paths[-1][1])])
