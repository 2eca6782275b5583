"""The calls that can run a matrix product: each of our kernels at a tiling, and cuBLASLt."""

from __future__ import annotations

import dataclasses
from typing import Any

from ingot._compiler.kernels.matmul import activate, matmul, matmul_tma
from ingot._compiler.plan.steps import Library, Product, Region, Sized, dtype_name
from ingot._compiler.sizes.exprs import Expr, blocks_of, expr_of, smallest
from ingot._compiler.triton.binaries import always_multiple
from ingot._compiler.triton.call import Constant, Descriptor, KernelCall, Pointer, Scalar
from ingot._compiler.triton.targets import Target
from ingot._torch.triton import canonicalize_dtype

_TMA_ARCH = 90
_ACTIVATION_BLOCK = 1024


@dataclasses.dataclass(frozen=True, order=True)
class Tiling:
    """`shares` is for the plain kernel. `tma` picks the other, which `programs` makes persistent."""

    m: int
    n: int
    k: int
    warps: int = 4
    stages: int = 4
    shares: int = 1
    tma: bool = False
    programs: int = 0


def regions(step: Product) -> list[Region]:
    return [operand.region for operand in step.operands if operand.region is not None]


def sizes(step: Product) -> tuple[Expr, Expr, Expr, Expr]:
    a, _, out = regions(step)[:3]
    return (*out.sizes, a.sizes[2])


def _describable(region: Region) -> bool:
    """Lines of a fixed length and stride, which are both multiples of 16 bytes."""
    inner, outer = (2, 1) if region.strides[2] == 1 else (1, 2)
    length, stride = region.sizes[inner], region.strides[outer]
    fixed = isinstance(length, int) and isinstance(stride, int)
    return fixed and region.strides[inner] == 1 and 0 < length <= stride and length % 8 == stride % 8 == 0


def suits_tma(step: Product, target: Target) -> bool:
    """Whether tensor descriptors can describe the operands at every size."""
    (batch, _, n, k), found = sizes(step), regions(step)[:3]
    plain = step.dtype.itemsize == 2 and batch == 1 and found[2].strides[2] == 1
    fixed = all(isinstance(size, int) and size > 0 for size in (n, k))
    aligned = all(always_multiple(operand.offset) for operand in step.operands[:3])
    return target.arch >= _TMA_ARCH and plain and fixed and aligned and all(map(_describable, found))


def _tma_call(step: Product, tiling: Tiling) -> KernelCall:
    (_, m, n, k), found = sizes(step), regions(step)
    kind = canonicalize_dtype(step.dtype)
    turned = [region.strides[2] != 1 for region in found[:3]]

    def described(index: int, *block: int) -> Descriptor:
        order, region = -1 if turned[index] else 1, found[index]
        name = f"tensordesc<{kind}{list(block[::order])}>"
        return Descriptor(
            Pointer(index, "*" + kind), name, region.sizes[1:][::order], region.strides[1:][::order], False
        )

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
        *map(Constant, (step.alpha, step.beta, step.activation, *turned[:2])),
        *map(Constant, (tiling.m, tiling.n, tiling.k, tiling.programs)),
    )
    tiles = expr_of(blocks_of(m, tiling.m) * blocks_of(n, tiling.n))
    grid = smallest(tiles, tiling.programs) if tiling.programs else tiles
    return KernelCall(matmul_tma, args, {"num_warps": tiling.warps, "num_stages": tiling.stages}, (grid, 1, 1))


def _number(value: Expr, *, specialize: bool = True) -> Constant | Scalar:
    """Triton marks only multiples of 16, so it loads a line of 516 element by element unless it sees the number."""
    partly_aligned = isinstance(value, int) and value > 16 and value % 16 != 0 and value % 2 == 0
    return Constant(value) if partly_aligned else Scalar(value, specialize=specialize)


def kernel_call(step: Product, tiling: Tiling) -> KernelCall:
    if tiling.tma:
        return _tma_call(step, tiling)
    batch, m, n, k = sizes(step)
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
        _number(n, specialize=False),
        _number(k, specialize=False),
        *(Constant(0) if stride == 0 else _number(stride) for stride in (*strides, 0, 0, 0)[:12]),
        *map(Constant, (step.alpha, step.beta, step.activation, "tf32" if step.tf32 else "ieee")),
        *map(Constant, (isinstance(k, int) and k % tiling.k == 0, tiling.m, tiling.n, tiling.k, tiling.shares)),
    )
    programs = batch * ((m + tiling.m - 1) // tiling.m) * ((n + tiling.n - 1) // tiling.n)
    return KernelCall(matmul, args, {"num_warps": tiling.warps, "num_stages": tiling.stages}, (expr_of(programs), 1, 1))


def library_call(step: Product) -> Library | None:
    """None where cuBLASLt cannot express the product."""
    batch, m, n, k = sizes(step)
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


def activation_call(step: Product) -> KernelCall:
    batch, m, n, _ = sizes(step)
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
