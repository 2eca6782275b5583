"""Puts collectives on a tape."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ingot.capture import tape
from ingot.capture.recorder import Recorder
from ingot.dist.translate import Collective, Tensors, translate
from ingot.sizes.exprs import expr_of
from ingot.source import user_line

aten = torch.ops.aten
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _maker(recorder: Recorder, tensor: torch.Tensor) -> tape.Op | None:
    """The op that made the tensor, unless anything has been written since."""
    value = recorder.value(tensor)
    for record in reversed(recorder.tape.records):
        if not isinstance(record, tape.Op) or record.op._schema.is_mutable or "batch_norm" in record.op.name():
            return None
        if value in record.results:
            return record
    return None


def _survives_rounding(factor: Any, dtype: torch.dtype) -> bool:
    """NCCL rounds a factor to the data's dtype, where a kernel would keep it in float32."""
    limits = torch.finfo(dtype)
    return dtype.itemsize >= 4 or (isinstance(factor, int | float) and limits.tiny <= abs(factor) <= limits.max)


def _as_product(recorder: Recorder, tensor: torch.Tensor) -> tuple[torch.Tensor, Any] | None:
    """The data and the factor, if the tensor is one of the two products that `premul_sum` makes."""
    made = _maker(recorder, tensor) if tensor.dtype in _FLOATS else None
    if made is None or made.op not in (aten.mul.Scalar, aten.mul.Tensor):
        return None
    data, factor = (recorder.tensor(x) if isinstance(x, tape.Value) else x for x in made.args)
    if made.op is aten.mul.Scalar:
        fits = _survives_rounding(factor, tensor.dtype)
    else:
        fits = isinstance(factor, torch.Tensor) and factor.ndim == 0 and factor.dtype == tensor.dtype
    same = isinstance(data, torch.Tensor) and data.dtype == tensor.dtype
    return (data, factor) if fits and same and data.is_contiguous() else None


def _factored(recorder: Recorder, sends: Tensors) -> tuple[Tensors, Any]:
    """Takes a factor out of what is summed, if all of it has the same one."""

    def identity(data: torch.Tensor, factor: Any) -> Any:
        if isinstance(factor, torch.Tensor):
            return data.dtype, recorder.storage(factor), expr_of(factor.storage_offset())
        return data.dtype, expr_of(factor)

    products = [product for send in sends if (product := _as_product(recorder, send))]
    if len(products) < len(sends) or len({identity(*product) for product in products}) > 1:
        return sends, None
    return [data for data, _ in products], products[0][1]


def _add(recorder: Recorder, collective: Collective, sends: Tensors, receives: Tensors) -> None:
    sends, factor = _factored(recorder, sends) if collective.reduction == "sum" else (sends, None)
    step = tape.Exchange(user_line(), [], [], collective, [], [], factor)

    def operand(tensor: torch.Tensor, access: str) -> tape.Operand:
        return tape.Operand(step.use(recorder.storage(tensor, write="w" in access), access), tape.Layout.of(tensor))

    step.sends = [operand(tensor, "r") for tensor in sends]
    step.receives = [operand(tensor, "rw" if collective.kind == "reduce" else "w") for tensor in receives]
    if isinstance(factor, torch.Tensor):
        step.factor = operand(factor, "r")
    recorder.add(step)


def record(recorder: Recorder, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return translate(op, args, kwargs, functools.partial(_add, recorder))


def _shapes_the_trace(asker: FrameType) -> bool:
    """PyTorch also asks for the rank to label its logs, and to check the arguments of its collectives."""
    if asker.f_globals is vars(dist.distributed_c10d):
        if asker.f_code.co_name != "get_rank" or asker.f_back is None:
            return False
        asker = asker.f_back
    module: str = asker.f_globals.get("__name__", "")
    return not module.startswith("torch.") or module.startswith("torch.distributed.")


@contextlib.contextmanager
def watching_rank(recorder: Recorder) -> Iterator[None]:
    """Notes on the recorder when the model asks which rank this is, as its trace may then be wrong for any other."""

    def watched(original: Callable[..., Any]) -> Callable[..., Any]:
        def ask(*args: Any) -> Any:
            recorder.asked_rank |= _shapes_the_trace(sys._getframe(1))
            return original(*args)

        return ask

    questions = ((dist.ProcessGroup, "rank"), (DeviceMesh, "get_coordinate"), (DeviceMesh, "_sym_get_coordinate"))
    with contextlib.ExitStack() as stack:
        for owner, name in questions if dist.is_initialized() else ():
            if hasattr(owner, name):
                stack.enter_context(mock.patch.object(owner, name, watched(getattr(owner, name))))
        yield
