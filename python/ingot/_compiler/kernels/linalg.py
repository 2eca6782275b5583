"""Determinants, inverses, solves and factorisations, for matrices that are known to be small."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ingot._compiler.kernels import factors
from ingot._compiler.kernels.factors import solve_triangle
from ingot._compiler.kernels.registry import Function, decomposes
from ingot._compiler.kernels.sizes import dense, require

aten = torch.ops.aten


def _small(op: Any, matrix: int = 0) -> Callable[[Function], Function]:
    """`matrix` is the position of the argument that must be small."""

    def register(function: Function) -> Function:
        @decomposes(op)
        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            require(args[matrix].dim() >= 2, f"{op}: expected matrices, got a tensor of rank {args[matrix].dim()}")
            usable = factors.is_small(args[matrix]) and kwargs.pop("pivot", True)
            return function(*args, **kwargs) if usable else NotImplemented

        return function

    return register


def _by_columns(x: Tensor) -> Tensor:
    """LAPACK's layout, which eager's results have."""
    return dense(x.mT).mT


def _square(a: Tensor) -> Tensor:
    require(a.shape[-1] == a.shape[-2], "expected square matrices")
    return a


def _eye(like: Tensor, rows: int, columns: int) -> Tensor:
    return torch.eye(rows, columns, dtype=like.dtype, device=like.device)


@decomposes(aten._linalg_check_errors.default)
def check_errors(info: Tensor, api_name: str, *, is_matrix: bool = False) -> None:
    """Waits for the device, as eager does. The `_ex` functions do not."""
    require(info.count_nonzero().item() == 0, f"{api_name}: a matrix is singular, or not positive definite")


def _checked(info: Tensor, wanted: bool) -> Tensor:
    if wanted:
        check_errors(info, "linalg")
    return info


@_small(aten.linalg_lu_factor_ex.default)
def lu_factor_ex(a: Tensor, *, check_errors: bool = False) -> tuple[Tensor, ...]:
    both, pivots, info = factors.lu(a)
    return _by_columns(both), pivots, _checked(info, check_errors)


@_small(aten.lu_unpack.default)
def lu_unpack(both: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True) -> tuple[Tensor, ...]:
    m, steps = both.shape[-2], torch.sym_min(*both.shape[-2:])
    permutation, lower, upper = (both.new_empty(0) for _ in range(3))
    if unpack_pivots:
        rows = torch.arange(m, device=both.device)
        permutation = (rows[:, None] == factors.row_order(pivots, m)[..., None, :]).to(both.dtype)
    if unpack_data:
        lower, upper = dense(both[..., :steps].tril(-1) + _eye(both, m, steps)), dense(both[..., :steps, :].triu())
    return permutation, lower, upper


@_small(aten.linalg_lu.default)
def lu(a: Tensor) -> Any:
    return lu_unpack(*factors.lu(a)[:2])


@_small(aten.linalg_lu_solve.default)
def lu_solve(both: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    if not left:
        return dense(lu_solve(both, pivots, b.mT, adjoint=not adjoint).mT)
    n = _square(both).shape[-1]
    require(b.shape[-2] == n, "solve: the two sides differ in size")
    order, b = torch.broadcast_tensors(factors.row_order(pivots, n)[..., None], b)
    if adjoint:
        x = solve_triangle(both.mT, solve_triangle(both.mT, b, upper=False), upper=True, unit=True)
        return _by_columns(x.scatter(-2, order, x))
    halfway = solve_triangle(both, b.gather(-2, order), upper=False, unit=True)
    return _by_columns(solve_triangle(both, halfway, upper=True))


@_small(aten._linalg_solve_ex.default)
def solve_ex(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    both, pivots, info = lu_factor_ex(a, check_errors=check_errors)
    if b.dim() == 1 or b.shape == a.shape[:-1]:
        return lu_solve(both, pivots, b[..., None], left=left)[..., 0], both, pivots, info
    return lu_solve(both, pivots, b, left=left), both, pivots, info


@_small(aten.linalg_inv_ex.default)
def inv_ex(a: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    both, pivots, info = lu_factor_ex(a, check_errors=check_errors)
    return lu_solve(both, pivots, _eye(a, *a.shape[-2:])), info


def _signed_diagonal(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The numbers whose product is the determinant, and the factorisation that they come from."""
    # Eager factors the transpose of a contiguous matrix, and its gradient relies on that.
    both, pivots, _ = lu_factor_ex(_square(a).mT if a.is_contiguous() else _square(a))
    diagonal = both.diagonal(0, -2, -1)
    stayed = pivots == torch.arange(1, a.shape[-1] + 1, device=a.device)
    return torch.where(stayed, diagonal, -diagonal), both, pivots


@_small(aten._linalg_det.default)
def det(a: Tensor) -> tuple[Tensor, ...]:
    diagonal, *rest = _signed_diagonal(a)
    return diagonal.prod(-1), *rest


@_small(aten._linalg_slogdet.default)
def slogdet(a: Tensor) -> tuple[Tensor, ...]:
    diagonal, *rest = _signed_diagonal(a)
    return diagonal.sign().prod(-1), diagonal.abs().log().sum(-1), *rest


@_small(aten.linalg_solve_triangular.default)
def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    require(_square(a).shape[-1] == b.shape[-2 if left else -1], "solve: the two sides differ in size")
    if left:
        return _by_columns(solve_triangle(a, b, upper=upper, unit=unitriangular))
    return solve_triangle(a.mT, b.mT, upper=not upper, unit=unitriangular).mT


@_small(aten.triangular_solve.default, matrix=1)
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    x = solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular)
    return x, _by_columns(a.expand([*x.shape[:-2], *a.shape[-2:]]).clone())


@_small(aten.linalg_cholesky_ex.default)
def cholesky_ex(a: Tensor, *, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    lower, info = factors.cholesky(_square(a.mT if upper else a))
    return _by_columns(lower.mT if upper else lower), _checked(info, check_errors)


def cholesky(a: Tensor, upper: bool = False) -> Any:
    return cholesky_ex(a, upper=upper, check_errors=True)[0]


# PyTorch 2.14 removed it.
if hasattr(aten, "cholesky"):
    _small(aten.cholesky.default)(cholesky)


@_small(aten.cholesky_solve.default, matrix=1)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Any:
    lower = factor.mT if upper else factor
    return solve_triangular(lower.mT, solve_triangular(lower, b, upper=False), upper=True)


@_small(aten.cholesky_inverse.default)
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Any:
    return cholesky_solve(_eye(factor, *factor.shape[-2:]), factor, upper)
