"""Puts collectives on a tape."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from ingot._base.source import user_line
from ingot._compiler.capture import tape
from ingot._compiler.capture.recorder import Recorder
from ingot._compiler.sizes.exprs import expr_of
from ingot._torch.collective_ops import Collective, Tensors, translate
from ingot._torch.dispatch import schema_of
from ingot._torch.distributed import all_groups, questions_watched

aten = torch.ops.aten
_RANK = re.compile(r"(?:\w*_)?rank(?:_\w*)?", re.IGNORECASE)


def _maker(recorder: Recorder, tensor: torch.Tensor) -> tape.Op | None:
    """The op that made the tensor, unless anything has been written since."""
    value = recorder.value(tensor)
    for record in reversed(recorder.tape.records):
        if not isinstance(record, tape.Op) or schema_of(record.op).is_mutable or "batch_norm" in record.op.name():
            return None
        if value in record.results:
            return record
    return None


def _survives_rounding(factor: Any, dtype: torch.dtype) -> bool:
    """NCCL rounds a factor to the data's dtype, where a kernel would keep it in float32."""
    if dtype.itemsize >= 4:
        return True
    limits = torch.finfo(dtype)
    normal = type(factor) in (int, float) and limits.tiny <= abs(factor) <= limits.max
    return normal and (2 * math.frexp(factor)[0] / limits.eps).is_integer()


def _as_product(recorder: Recorder, tensor: torch.Tensor) -> tuple[torch.Tensor, Any] | None:
    """The data and the factor, if the tensor is one of the two products that `premul_sum` makes."""
    made = _maker(recorder, tensor)
    if made is None or made.op not in (aten.mul.Scalar, aten.mul.Tensor):
        return None
    data, factor = (recorder.tensor(x) if isinstance(x, tape.Value) else x for x in made.args)
    if isinstance(factor, torch.Tensor):
        fits = factor.ndim == 0 and factor.dtype == tensor.dtype
    else:
        fits = _survives_rounding(factor, tensor.dtype)
    same = isinstance(data, torch.Tensor) and data.dtype == tensor.dtype
    return (data, factor) if fits and same and data.is_contiguous() else None


def _factored(recorder: Recorder, sends: Tensors) -> tuple[Tensors, Any]:
    """Takes a factor out of what is summed, if all of it has the same one. Otherwise the factor is 1."""

    def identity(data: torch.Tensor, factor: Any) -> Any:
        if isinstance(factor, torch.Tensor):
            return data.dtype, recorder.storage(factor), expr_of(factor.storage_offset())
        return data.dtype, expr_of(factor)

    products = [product for send in sends if (product := _as_product(recorder, send))]
    if len(products) < len(sends) or len({identity(*product) for product in products}) > 1:
        return sends, 1.0
    return [data for data, _ in products], products[0][1]


def _add(recorder: Recorder, collective: Collective, sends: Tensors, receives: Tensors) -> None:
    sends, factor = _factored(recorder, sends) if collective.premultiplied else (sends, None)
    step = tape.Exchange(user_line(), [], [], collective, [], [], factor)

    def operand(tensor: torch.Tensor, access: str) -> tape.TensorArgument:
        return tape.TensorArgument(
            step.use(recorder.storage(tensor, write="w" in access), access), tape.Layout.of(tensor)
        )

    step.sends = [operand(tensor, "r") for tensor in sends]
    step.receives = [operand(tensor, "rw" if collective.kind == "reduce" else "w") for tensor in receives]
    if isinstance(factor, torch.Tensor):
        step.factor = operand(factor, "r")
    recorder.add(step)


def record(recorder: Recorder, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return translate(op, args, kwargs, functools.partial(_add, recorder))


def _shapes_the_trace(asker: FrameType) -> bool:
    """PyTorch and Ingot also ask, to label logs and to check the arguments of collectives."""
    while asker.f_globals is vars(dist.distributed_c10d):
        if asker.f_code.co_name not in ("get_rank", "get_world_size", "_get_group_size") or asker.f_back is None:
            return False
        asker = asker.f_back
    module: str = asker.f_globals.get("__name__", "")
    return not module.startswith(("torch.", "ingot.")) or module.startswith("torch.distributed.")


@contextlib.contextmanager
def watching_rank(recorder: Recorder) -> Iterator[None]:
    """Notes on the recorder when the model asks for its rank or for the number of ranks. The answer is in its trace."""

    def watched(original: Callable[..., Any], note: str) -> Callable[..., Any]:
        def ask(*args: Any, **kwargs: Any) -> Any:
            if _shapes_the_trace(sys._getframe(1)):
                setattr(recorder, note, True)
            return original(*args, **kwargs)

        return ask

    with questions_watched(watched):
        yield


def reads_stored_rank(names: Collection[str], stored: Iterable[tuple[str, Any]]) -> bool:
    """Whether code that uses these names can have read a rank that was asked for earlier, as in `__init__`.

    `stored` has the path and the value of all that the model can reach. An int does not say where it came from, so it
    counts if it is named like `tp_rank`, and is this process's rank in one of its groups.
    """
    if not dist.is_initialized() or not (read := {name for name in names if _RANK.fullmatch(name)}):
        return False
    ranks = {group.rank() for group in all_groups() if group.size() > 1}
    return any(type(value) is int and value in ranks and path.rpartition(".")[2] in read for path, value in stored)
