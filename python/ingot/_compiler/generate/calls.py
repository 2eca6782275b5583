"""Makes calls of a generated kernel's source, alone or through a template."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch
import triton
import triton.language as tl

from ingot._compiler import _ir
from ingot._compiler.lower.sizes import Sizes
from ingot._compiler.sizes.exprs import Expr, expr_of
from ingot._compiler.templates import prelude
from ingot._compiler.triton.call import Constant, Descriptor, KernelCall, Leaf, Pointer, Scalar
from ingot._compiler.triton.targets import Target
from ingot._compiler.triton.written import kernel_from
from ingot._torch.triton import canonicalize_dtype

_ENTRY = """

@{language}.jit
def {name}({parameters}, {annotated}):
    {template}_template({functions}, ({parameters},), {names})
"""


def defined(source: str, name: str) -> Any:
    if "@gluon.jit" not in source:
        return kernel_from(source, name, prelude.__name__)
    return kernel_from(source.replace("tl.full(", "gl.full("), name, "ingot._compiler.templates.hopper.prelude")


def has_specialised_templates(target: Target) -> bool:
    """They are written in the Gluon of Triton 3.6, which later releases change."""
    return target.name == "sm_90" and triton.__version__.startswith("3.6.")


def described(pointer: Pointer, sizes: Sequence[Expr], strides: Sequence[Expr], block: Sequence[int]) -> Descriptor:
    """For Gluon, which is told how a block of 16-bit numbers lies in shared memory."""
    from triton.experimental.gluon.language import NVMMASharedLayout

    layout = NVMMASharedLayout(min(2 * block[-1], 128), 16, len(block))
    return Descriptor(
        pointer, f"tensordesc<{pointer.type[1:]}{list(block)},{layout!r}>", tuple(sizes), tuple(strides), False
    )


def index_type(bits: int) -> Constant:
    return Constant(getattr(tl, f"int{bits}"))


def extent(size: Expr, bits: int, *, align: bool) -> Constant | Scalar:
    """`align` says that loads along this axis would be wider if it were a multiple of 16."""
    return Constant(size) if isinstance(size, int) else Scalar(size, f"i{bits}", align=align)


@dataclasses.dataclass(frozen=True)
class Placement:
    """Elements at fixed strides. The stride along an axis of size 1 is 0."""

    pointer: Pointer
    strides: tuple[Expr, ...]


@dataclasses.dataclass(eq=False)
class Source:
    """The operands of its step are the kernel's pointers, and then perhaps its scratch memory."""

    kernel: _ir.Kernel
    sizes: Sizes

    @functools.cached_property
    def extents(self) -> list[Expr]:
        return list(map(self.sizes.expr, self.kernel.extents))

    @functools.cached_property
    def dtypes(self) -> list[torch.dtype]:
        scratch = [self.heavy.operands[0][0]] if "scratch" in self.kernel.parameters else []
        return [getattr(torch, name) for name in (*(dtype for _, dtype, _ in self.kernel.pointers), *scratch)]

    @functools.cached_property
    def heavy(self) -> _ir.Heavy:
        assert self.kernel.heavy is not None
        return self.kernel.heavy

    @functools.cached_property
    def widths(self) -> list[tuple[Expr, int]]:
        """The bits of an address, each with its condition."""
        if (margins := self.kernel.narrow_where) is None:
            return [(True, 64)]
        narrow = expr_of(sympy.And(*(sympy.Ge(self.sizes.expr(margin), 0, evaluate=False) for margin in margins)))
        return [(True, 32)] if narrow is True else [(narrow, 32), (True, 64)]

    def pointer(self, index: int, offset: Expr = 0) -> Pointer:
        dtype = self.dtypes[index]
        return Pointer(index % len(self.dtypes), "*" + canonicalize_dtype(dtype), expr_of(offset * dtype.itemsize))

    def placed(self, found: _ir.Placement | None) -> Placement | None:
        if found is None:
            return None
        index, offset, strides = found
        return Placement(self.pointer(index, self.sizes.expr(offset)), tuple(map(self.sizes.expr, strides)))

    def parameters(self, bits: int, *, scratch: bool = False) -> list[Leaf]:
        kernel, sizes = self.kernel, self.sizes
        found: list[Leaf] = [
            *map(self.pointer, range(len(kernel.pointers))),
            *(Scalar(sizes.expr(size), f"i{bits}", align=kernel.kind == "heavy") for size in kernel.sizes),
            *(Scalar(sizes.expr(integer), "i64", align=False) for integer in kernel.integers),
            *(Scalar(sizes.reals[number], "fp64", align=False) for number in kernel.reals),
        ]
        return [*found, self.pointer(-1) if scratch else Constant(0)] if "scratch" in kernel.parameters else found

    def call(self, args: Sequence[Leaf], grid: Expr, source: str = "", name: str = "", **options: Any) -> KernelCall:
        # Eager rounds each product, and keeps subnormal numbers.
        exact = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
        options = exact | {"debug": self.kernel.has_checks, "sanitize_overflow": False} | options
        function = defined(source or self.kernel.source, name or self.kernel.name)
        return KernelCall(function, tuple(args), options, (expr_of(grid), 1, 1))

    def through(
        self, template: str, functions: str, parameters: list[Leaf], more: dict[str, Leaf], grid: Expr,
        name: str = "", language: str = "triton", **options: Any,
    ) -> KernelCall:  # fmt: skip
        """A call of a kernel that hands these generated functions, its parameters, and `more` to the template."""
        entry = _ENTRY.format(
            name=name or self.kernel.name,
            language=language,
            template=template,
            functions=functions,
            parameters=", ".join(self.kernel.parameters),
            annotated=", ".join(f"{key}: tl.constexpr" if key.isupper() else key for key in more),
            names=", ".join(f"{key}={key}" for key in more),
        )
        return self.call([*parameters, *more.values()], grid, self.kernel.source + entry, name, **options)
