"""Knows the greatest position while tracing, where positions follow from a size alone.

A learned position embedding limits the length, and some rotary ones change beyond a length. Left to a check of the
tensor's values, either would show only in a call.
"""

from __future__ import annotations

from typing import Any

import torch

from ingot._compiler.capture.recorder import Recorder
from ingot._compiler.capture.tape import Value
from ingot._compiler.sizes.exprs import expr_of, symbols_of

aten = torch.ops.aten
# These give every element of their operand, and no other.
_KEEPING = (
    aten.unsqueeze,
    aten.view,
    aten._unsafe_view,
    aten.expand,
    aten.alias,
    aten.detach,
    aten.clone,
    aten._to_copy,
)
_INTEGERS = (int, torch.SymInt)


def _last(recorder: Recorder, value: Value) -> Any:
    """The greatest element of an `arange` or a number that has only been reshaped, shifted and reduced, or None."""
    shift: Any = 0
    wide = True
    while record := recorder.maker(value):
        kind, args = record.op.overloadpacket, record.args
        if value.layout.dtype not in (torch.int32, torch.int64) or recorder.tape.storages[value].written:
            return None
        wide = wide and value.layout.dtype == torch.int64
        # Other bits, or a number that 32 of them may not hold.
        if record.op is aten.view.dtype or (not wide and any(type(n) is int and abs(n) >= 2**30 for n in args)):
            return None
        if kind is aten.arange:
            in_ones = all(isinstance(n, _INTEGERS) for n in args) and args[2:] in ((), (1,))
            return args[:2][-1] - 1 + shift if in_ones else None
        if wide and kind is aten.full:
            return args[1] + shift if isinstance(args[1], _INTEGERS) and not value.layout.sizes else None
        if kind is aten.add and isinstance(args[1], _INTEGERS) and not record.kwargs and len(args) == 2:
            shift += args[1]
        elif kind not in _KEEPING and record.op is not aten.max.default:
            return None
        value = args[0]
    return None


def number_in(recorder: Recorder, value: Value) -> Any:
    """The one element of a tensor with no axes, if sizes and counts alone give it. Otherwise None."""
    last = None if value.layout.sizes else _last(recorder, value)
    return last if last is not None and symbols_of(expr_of(last)) <= recorder.env.point.keys() else None


def check(recorder: Recorder, op: Any, args: tuple[Any, ...]) -> None:
    if op is aten.embedding.default:
        rows, index = args[0].shape[0], args[1]
    elif op is aten.index_select.default and args[0].ndim:
        rows, index = args[0].shape[args[1]], args[2]
    elif op is aten.index.Tensor and len(args[1]) == 1:
        rows, index = args[0].shape[0], args[1][0]
    else:
        return
    if index is None or symbols_of(expr_of(rows)) or 0 in map(expr_of, index.shape):
        return
    last = _last(recorder, recorder.value(index))
    # A limit on a sum, such as a position plus a length, is no end of any one range.
    if last is not None and len(symbols := symbols_of(expr_of(last))) == 1 and symbols <= recorder.env.point.keys():
        torch._check_index(last < rows, lambda: f"a position is out of range for a table of {rows} rows")
