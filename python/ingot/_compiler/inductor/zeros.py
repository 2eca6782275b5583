"""Adapter over Inductor's Triton code: keeps the sign of a zero, which `copysign`, `1 / x` and `atan2` reveal."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from torch._inductor.codegen import triton
from torch._inductor.codegen.simd import constant_repr
from torch._inductor.index_propagation import SymPyOps

from ingot._torch.patching import in_this_thread

_masked = triton.TritonKernelOverrides.masked
_neg, _mul = SymPyOps.neg, SymPyOps.mul


class _Truthy(float):
    """Inductor takes a false value for masked elements as no value, and then loads +0."""

    def __bool__(self) -> bool:
        return True


def _is_negative_zero(value: Any) -> bool:
    return isinstance(value, float) and value == 0 and math.copysign(1, value) < 0


def _constant(value: Any) -> str:
    """Triton makes +0 of any constant that equals 0."""
    return "(tl.full([], -1.0, tl.float32) * 0.0)" if _is_negative_zero(value) else constant_repr(value)


def _padded(mask: Any, body: Any, other: Any) -> Any:
    return _masked(mask, body, _Truthy(other) if _is_negative_zero(other) else other)


def _negated(x: Any) -> str:
    """Triton's minus subtracts from 0, which leaves +0 as it is."""
    dtype = getattr(x, "dtype", None)
    return f"{x} * -1.0" if dtype is not None and dtype.is_floating_point else f"-{x}"


def _negated_index(x: Any) -> Any:
    """Inductor folds arithmetic on `arange` into SymPy expressions, which have one zero."""
    return NotImplemented if x.dtype.is_floating_point and not x.is_constant() else _neg(x)


def _scaled_index(x: Any, y: Any) -> Any:
    factors = [side for side in (x, y) if side.is_constant()]
    flips = len(factors) == 1 and factors[0].dtype.is_floating_point and factors[0].expr <= 0
    return NotImplemented if flips else _mul(x, y)


@contextlib.contextmanager
def signed() -> Iterator[None]:
    with (
        in_this_thread(triton, constant_repr=_constant),
        in_this_thread(triton.TritonKernelOverrides, masked=staticmethod(_padded)),
        in_this_thread(triton.TritonOverrides, neg=staticmethod(_negated)),
        in_this_thread(SymPyOps, neg=staticmethod(_negated_index), mul=staticmethod(_scaled_index)),
    ):
        yield
