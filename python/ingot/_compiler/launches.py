"""Makes a generated kernel's source into a launch, with a path for each width of address and each config."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import linecache
import math
from typing import Any

import sympy
import torch
import triton.language as tl
from triton._utils import canonicalize_dtype

from ingot._compiler import _ir
from ingot._compiler.lower.sizes import Sizes
from ingot._compiler.templates import matmul, prelude
from ingot.launch.call import Constant, KernelCall, Pointer, Scalar
from ingot.launch.targets import Target
from ingot.lower import products, steps
from ingot.sizes.env import SizeEnv
from ingot.sizes.exprs import Expr, blocks_of, expr_of, value_at

_MATMUL = """

@triton.jit
def {name}({parameters}, m, n, k, {annotated}):
    matmul(left, right, finish, ({parameters},), m, n, k, {constants})
"""
_MATMUL_CONSTANTS = ("INDEX", "SUM", "PRECISION", "WHOLE_DEPTH", "ROWS", "COLUMNS", "DEPTH")


@functools.lru_cache(maxsize=4096)
def _defined(source: str, name: str) -> Any:
    # Triton reads a kernel's source back through `inspect`.
    filename = f"<{name} {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = (0, None, source.splitlines(keepends=True), filename)
    scope = vars(prelude) | {"matmul": matmul.matmul}
    exec(compile(source, filename, "exec"), scope)
    return scope[name]


@dataclasses.dataclass
class Generated:
    kernel: _ir.Kernel
    sizes: Sizes
    operands: list[steps.Operand]

    def __post_init__(self) -> None:
        self.extents = list(map(self.sizes.expr, self.kernel.extents))
        self.tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"

    @functools.cached_property
    def widths(self) -> list[tuple[Expr, int]]:
        """The bits of an address, each with its condition."""
        if (margins := self.kernel.narrow_where) is None:
            return [(True, 64)]
        narrow = expr_of(sympy.And(*(sympy.Ge(self.sizes.expr(margin), 0, evaluate=False) for margin in margins)))
        return [(True, 32)] if narrow is True else [(narrow, 32), (True, 64)]

    def _call(self, source: str, bits: int, more: list[Any], grid: Expr, **options: Any) -> KernelCall:
        kernel, sizes = self.kernel, self.sizes
        pointers = (
            Pointer(index, "*" + canonicalize_dtype(getattr(torch, dtype)))
            for index, (_, dtype, _) in enumerate(kernel.pointers)
        )
        numbers = [
            *(Scalar(sizes.expr(size), f"i{bits}", align=False) for size in kernel.sizes),
            *(Scalar(sizes.expr(integer), "i64", align=False) for integer in kernel.integers),
            *(Scalar(sizes.reals[number], "fp64", align=False) for number in kernel.reals),
        ]
        # Eager rounds each product, and keeps subnormal numbers.
        options |= {"enable_fp_fusion": False, "enable_reflect_ftz": False}
        options |= {"debug": kernel.has_checks, "sanitize_overflow": False}
        return KernelCall(_defined(source, kernel.name), (*pointers, *numbers, *more), options, (expr_of(grid), 1, 1))

    def _blocked(self, bits: int, rows: int, columns: int, warps: int) -> KernelCall:
        grid = blocks_of(self.extents[0], rows)
        grid = grid * blocks_of(self.extents[1], columns) if self.kernel.kind == "tiled" else grid
        constants = [Constant(value) for value in (getattr(tl, f"int{bits}"), rows, columns)]
        return self._call(self.kernel.source, bits, constants, grid, num_warps=warps, num_stages=1)

    def _rivals(self, index: int, point: dict[sympy.Symbol, Any]) -> list[steps.Path]:
        configs = self.kernel.configs(*(value_at(extent, point) for extent in self.extents))
        return [(True, self._blocked(self.widths[index][1], *config)) for config in configs]

    def _tiled(self, bits: int, tiling: Any) -> KernelCall:
        (batch, m, n, k), wide = self.extents, self.kernel.pointers[0][1] == "float64"
        source = self.kernel.source + _MATMUL.format(
            name=self.kernel.name,
            parameters=", ".join(self.kernel.parameters),
            annotated=", ".join(f"{name}: tl.constexpr" for name in _MATMUL_CONSTANTS),
            constants=", ".join(_MATMUL_CONSTANTS),
        )
        types = getattr(tl, f"int{bits}"), tl.float64 if wide else tl.float32, "tf32" if self.tf32 else "ieee"
        constants = (*types, isinstance(k, int) and k % tiling.k == 0, tiling.m, tiling.n, tiling.k)
        more = [*(Scalar(size, f"i{bits}") for size in (m, n, k)), *map(Constant, constants)]
        grid = batch * blocks_of(m, tiling.m) * blocks_of(n, tiling.n)
        return self._call(source, bits, more, grid, num_warps=tiling.warps, num_stages=tiling.stages)

    def _matmul(self, env: SizeEnv, target: Target) -> list[steps.Step]:
        dtype = getattr(torch, self.kernel.pointers[0][1])
        paths: list[steps.Path] = []
        for narrow, bits in self.widths:
            tilings = products.default_tilings(self.extents, dtype, env, target)
            for when, tiling in tilings if bits == self.widths[0][1] else tilings[-1:]:
                paths.append((expr_of(sympy.And(narrow, when)), self._tiled(bits, tiling)))
        flops = expr_of(2 * math.prod(self.extents))
        return [steps.Launch("matmul", self.kernel.line, self.operands, paths, generated=True, flops=flops)]

    def step(self) -> steps.Step:
        kernel = self.kernel
        if kernel.kind == "matmul":
            return steps.Template("matmul", kernel.line, self.operands, self._matmul)
        config = kernel.configs(*(extent.hint for extent in kernel.extents))[0]
        paths: list[steps.Path] = [(when, self._blocked(bits, *config)) for when, bits in self.widths]
        return steps.Launch(kernel.name, kernel.line, self.operands, paths, generated=True, rivals=self._rivals)
