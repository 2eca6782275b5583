"""Picks the specializations that each launch needs, and compiles them in parallel, each once."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import functools
from typing import Any

import sympy

from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.sizes.exprs import Expr, symbols_of, value_at
from ingot._compiler.triton.call import KernelCall, Pointer, Request, Scalar, specialize
from ingot._compiler.triton.compiler import Binary, compile_kernel
from ingot._compiler.triton.helpers import Pool
from ingot._compiler.triton.targets import Target

_INT32 = 2**31


@dataclasses.dataclass(frozen=True)
class Specialization:
    """One way to run a call. If an `optional` one does not compile, its sizes are refused at run time."""

    when: Expr
    request: Request
    optional: bool = False


def _number(leaf: Scalar | Pointer) -> Expr:
    return leaf.offset if isinstance(leaf, Pointer) else leaf.value


@functools.lru_cache(maxsize=4096)
def _multiple_at(expr: Expr, value: int) -> bool:
    return bool(value_at(expr, dict.fromkeys(symbols_of(expr), value)) % 16 == 0)


def always_multiple(expr: Expr) -> bool:
    """Whether the shape of the expression alone shows it to be a multiple of 16."""
    if not isinstance(expr, sympy.Basic):
        return bool(expr % 16 == 0)
    if expr.is_Add or type(expr).__name__ in ("Max", "Min"):
        return all(map(always_multiple, expr.args))
    if expr.is_Mul:
        return all(factor.is_integer for factor in expr.args) and any(map(always_multiple, expr.args))
    return bool(expr.is_Integer and expr % 16 == 0)


@functools.lru_cache(maxsize=4096)
def _all_narrow(*values: Expr) -> Expr:
    return sympy.And(*(sympy.And(value >= -_INT32, value < _INT32) for value in values))


def specializations(call: KernelCall, env: SizeEnv, *, marks: bool, generated: bool = False) -> list[Specialization]:
    """At most three, however many arguments vary: all aligned, plain, and with 64-bit integers.

    Without `marks`, no argument is marked as a multiple of 16.
    """
    leaves = [leaf for _, leaf in call.leaves() if isinstance(leaf, Scalar | Pointer)]

    def fits(value: Expr) -> bool:
        low, high = env.bounds(value)
        return low is not None and high is not None and low >= -_INT32 and high < _INT32

    def known(leaf: Scalar | Pointer) -> bool:
        return marks and always_multiple(_number(leaf))

    integers = [leaf.value for leaf in leaves if isinstance(leaf, Scalar) and not leaf.type and symbols_of(leaf.value)]
    risky = [value for value in dict.fromkeys(integers) if not fits(value)]
    narrow = _all_narrow(*risky)
    found = [Specialization(narrow, specialize(call, known))]
    if risky:
        found.append(Specialization(True, specialize(call, known, fits), optional=True))
    # Worth a specialization are the numbers that are multiples of 16 whenever the sizes are.
    numbers = [] if generated or not marks else [_number(leaf) for leaf in leaves if leaf.align and not known(leaf)]
    hoped = [n for n in dict.fromkeys(numbers) if symbols_of(n) and _multiple_at(n, 16) and _multiple_at(n, 48)]
    if hoped:
        aligned = sympy.And(narrow, *(sympy.Eq(sympy.Mod(n, 16, evaluate=False), 0, evaluate=False) for n in hoped))
        found.insert(
            0, Specialization(aligned, specialize(call, lambda leaf: known(leaf) or _number(leaf) in hoped), True)
        )
    return found


class Binaries:
    def __init__(self, target: Target, pool: Pool) -> None:
        self.target = target
        self._pool = pool
        self._started: dict[str, concurrent.futures.Future[Binary]] = {}

    def start(self, request: Request) -> concurrent.futures.Future[Binary]:
        key = request.key
        if key not in self._started:
            self._started[key] = self._pool.submit(compile_kernel, request, self.target, self._pool)
        return self._started[key]

    def futures(self) -> list[Any]:
        return list(self._started.values())
