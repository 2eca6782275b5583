"""Knows a tensor's one value in terms of sizes, where the model does its arithmetic on sizes in tensors.

Nothing is then read, and a branch on the value is a guard. So each rule gives exactly what eager gives, or nothing.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import torch

from ingot._compiler.capture import positions
from ingot._compiler.capture.recorder import Recorder
from ingot._compiler.capture.tape import Op, Value
from ingot._compiler.capture.weights import Weight
from ingot._compiler.kernels.sizes import known
from ingot._compiler.sizes.exprs import expr_of, symbols_of
from ingot._torch.dispatch import DisableTorchFunction, disable_current_modes

aten = torch.ops.aten
_MOST_OPS = 64
# Below this, float32 holds every integer, and two roundings of n / d stay closer to it than 1 / d.
_SMALL, _MOST_ROUNDINGS = 2**23, 2
# A product stays below the second. One that the example takes past the first is a hash, which is meant to wrap.
_HASH, _LARGE = 2**40, 2**62
_DTYPES = (torch.int32, torch.int64, torch.float32, torch.float64)


class _UnknownError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class _Ratio:
    """A float that is `top / bottom` but for its roundings. Where that is an integer, none of them has changed it."""

    top: Any
    bottom: int
    roundings: int = 1


def _divisor(value: Any) -> int:
    if type(value := expr_of(value)) is not int or value <= 0:
        raise _UnknownError
    return value


def _truncated(top: Any, bottom: int) -> Any:
    return top // bottom if known(top >= 0) else torch.sym_max(top, 0) // bottom - torch.sym_max(-top, 0) // bottom


def _divided(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    return {None: _Ratio, "floor": operator.floordiv, "trunc": _truncated}[rounding_mode](a, _divisor(b))


_COMPARISONS = {getattr(aten, name): getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_OF_INTEGERS: dict[Any, Callable[..., Any]] = {
    aten.add: lambda a, b, alpha=1: a + alpha * b,
    aten.sub: lambda a, b, alpha=1: a - alpha * b,
    aten.rsub: lambda a, b, alpha=1: b - alpha * a,
    aten.mul: operator.mul,
    aten.neg: operator.neg,
    aten.div: _divided,
    aten.floor_divide: lambda a, b: a // _divisor(b),
    aten.remainder: lambda a, b: a % _divisor(b),
    aten.maximum: torch.sym_max,
    aten.minimum: torch.sym_min,
    **dict.fromkeys((aten.floor, aten.ceil), lambda a: a),
    **_COMPARISONS,
}
_OF_A_RATIO: dict[Any, Callable[..., Any]] = {
    aten.add: lambda a, b: _Ratio(a.top + b * a.bottom, a.bottom, a.roundings + 1),
    aten.sub: lambda a, b: _Ratio(a.top - b * a.bottom, a.bottom, a.roundings + 1),
    aten.floor: lambda a: a.top // a.bottom,
    aten.ceil: lambda a: (a.top + a.bottom - 1) // a.bottom,
}
# For each op that only hands a value on, the argument that has it.
_COPIES = {aten.full: 1} | dict.fromkeys(
    (aten.scalar_tensor, aten._to_copy, aten.clone, aten.detach, aten.alias, aten.view, aten.unsqueeze, aten.select), 0
)


class _Scalars:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._known: dict[Value, Any] = {}
        self.settings: set[Weight] = set()
        self.has_sizes = False
        # Each integer that must stay below some magnitude, with that.
        self.limits: list[tuple[Any, int]] = []

    def number(self, leaf: Any) -> Any:
        if isinstance(leaf, Value):
            if leaf not in self._known:
                self._known[leaf] = None
                self._known[leaf] = self._held(leaf)
            return self._known[leaf]
        symbols = symbols_of(expr_of(leaf))
        if type(leaf) not in (int, torch.SymInt) or not symbols <= self._recorder.env.point.keys():
            raise _UnknownError
        self.has_sizes |= type(leaf) is not int
        return leaf

    def _held(self, value: Value) -> Any:
        is_scalar = all(type(size) is int and size == 1 for size in value.layout.sizes)
        if not is_scalar or self._recorder.tape.storages[value].written or len(self._known) > _MOST_OPS:
            raise _UnknownError
        if (greatest := positions.number_in(self._recorder, value)) is not None:
            return self.number(greatest)
        record = self._recorder.maker(value)
        return self._made(record, value.layout.dtype) if record else self._setting(value)

    def _setting(self, value: Value) -> int:
        weight = self._recorder.weight_of(value)
        if weight is None or not self._recorder.weights.may_be_setting(weight):
            raise _UnknownError
        self.settings.add(weight)
        with DisableTorchFunction(), disable_current_modes():
            return int(weight.tensor)

    def _made(self, record: Op, dtype: torch.dtype) -> Any:
        kind, is_copy = record.op.overloadpacket, record.op.overloadpacket in _COPIES
        given = [record.args[_COPIES[kind]]] if is_copy else record.args
        dtypes = {leaf.layout.dtype for leaf in given if isinstance(leaf, Value)} | {dtype}
        if not dtypes - ({torch.bool} if kind in _COMPARISONS else set()) <= set(_DTYPES):
            raise _UnknownError
        # CUDA divides by a plain number through its reciprocal, which rounds once more.
        if kind is aten.div and dtype.is_floating_point and not isinstance(given[1], Value):
            raise _UnknownError
        if not (is_copy or kind in _OF_INTEGERS) or record.op is aten.view.dtype:
            raise _UnknownError
        if record.kwargs and not is_copy and dtype.is_floating_point:
            raise _UnknownError
        first, *rest = map(self.number, given)
        if not all(type(other) in (int, torch.SymInt) for other in (*rest, getattr(first, "top", first))):
            raise _UnknownError
        if isinstance(first, _Ratio):
            if is_copy and not dtype.is_floating_point:
                return _truncated(first.top, first.bottom)
            if kind not in _OF_A_RATIO or first.roundings + len(rest) > _MOST_ROUNDINGS or len(rest) > 1:
                raise _UnknownError
            found = _OF_A_RATIO[kind](first, *rest)
        else:
            options = {k: self.number(v) if k == "alpha" else v for k, v in record.kwargs.items()}
            found = first if is_copy else _OF_INTEGERS[kind](first, *rest, **options)
        numbers = [getattr(n, "top", n) for n in (first, *rest, found) if type(n) not in (bool, torch.SymBool)]
        if any(abs(self._recorder.env.current_value(expr_of(n))) >= _HASH for n in numbers):
            raise _UnknownError
        if not dtypes <= {torch.int64, torch.bool}:
            self.limits += [(n, _SMALL) for n in numbers]
        elif kind is aten.mul:
            self.limits.append((found, _LARGE))
        return found


def _evaluated(recorder: Recorder, value: Value) -> tuple[Any, _Scalars]:
    scalars = _Scalars(recorder)
    try:
        return scalars.number(value), scalars
    except _UnknownError:
        return None, scalars


def _have_met_sizes(recorder: Recorder, settings: set[Weight]) -> bool:
    """Whether each has been in arithmetic with a size, lately or in a value that any trace has known."""
    ops = (record for record in recorder.tape.records[-_MOST_OPS:] if isinstance(record, Op))
    lately = (_evaluated(recorder, value) for op in ops for value in op.results if value)
    met = (scalars.settings for found, scalars in lately if found is not None and scalars.has_sizes)
    return bool(settings) and settings <= recorder.weights.settings.union(*met)


def value_of(recorder: Recorder, tensor: torch.Tensor) -> Any:
    """The integer or bool in the tensor, or None.

    A setting is taken for a constant only once it has met a size. Any other is read, so that an update may change it.
    """
    if tensor.is_floating_point():
        return None
    found, scalars = _evaluated(recorder, recorder.value(tensor))
    if found is None or not (scalars.has_sizes or _have_met_sizes(recorder, scalars.settings)):
        return None
    if not all(-limit < n < limit for n, limit in scalars.limits):
        return None
    recorder.settings |= scalars.settings
    recorder.weights.settings |= scalars.settings
    return found
