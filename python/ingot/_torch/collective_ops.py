"""Adapter over PyTorch's collective ops: says each in one form, whose meaning is a plan's `collective` step."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeWork

from ingot._base.source import user_line
from ingot._torch import functional_collectives
from ingot.errors import ExportError

Tensors = Sequence[torch.Tensor]

_UNREDUCED = (torch.int16, torch.uint16, torch.float8_e4m3fn, torch.float8_e5m2)
_ON_TRUTH = {"sum": "max", "max": "max", "product": "min", "min": "min"}


@dataclasses.dataclass(frozen=True)
class Collective:
    """The counts are an all-to-all's elements for each rank. A `premultiplied` sum was asked for with `premul_sum`."""

    kind: str
    group: dist.ProcessGroup
    reduction: str | None = None
    root: int | None = None
    send_counts: tuple[Any, ...] = ()
    receive_counts: tuple[Any, ...] = ()
    premultiplied: bool = False


# Runs or records a collective, from contiguous tensors into others. Only `reduce` looks at what those held.
Perform = Callable[[Collective, Tensors, Tensors], None]


def is_collective(op: Any) -> bool:
    return op.namespace in ("c10d", "_c10d_functional") or op._schema.name in _FUNCTIONAL


def _group(given: Any) -> dist.ProcessGroup:
    return (
        dist.ProcessGroup.unbox(given)
        if isinstance(given, torch.ScriptObject)
        else functional_collectives.group_named(given)
    )


def _reduction(given: Any, tensors: Tensors) -> str:
    name = given if isinstance(given, str) else dist.ReduceOp.RedOpType(given.op()).name.lower()
    if name == "premul_sum":
        raise ExportError(f"{user_line()}: PyTorch hides this op's factor; use ingot.dist.premul_sum and ingot.dist")
    truth = all(tensor.dtype == torch.bool for tensor in tensors)
    for dtype in (tensor.dtype for tensor in tensors):
        known = _ON_TRUTH if truth else ("sum", "avg") if dtype.is_complex else functional_collectives.REDUCTIONS
        if name not in known or dtype in _UNREDUCED or (dtype == torch.bool and not truth):
            raise ExportError(f"{user_line()}: a package has no {name!r} of {dtype} across ranks")
    return _ON_TRUTH[name] if truth else name


def _reducing(kind: str, group: Any, op: Any, tensors: Tensors, root: int | None = None) -> Collective:
    return Collective(
        kind, _group(group), _reduction(op, tensors), root, premultiplied=functional_collectives.is_premul_name(group)
    )


def _as_real(tensors: Tensors) -> Tensors:
    return [torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in tensors]


@dataclasses.dataclass
class _Ops:
    """The collectives as functions that give new tensors."""

    perform: Perform

    def _run(self, collective: Collective, inputs: Tensors, shapes: Sequence[Sequence[Any]]) -> list[torch.Tensor]:
        outputs = [x.new_empty(shape) for x, shape in zip(inputs, shapes, strict=True)]
        if inputs:
            self.perform(collective, _as_real([x.contiguous() for x in inputs]), _as_real(outputs))
        return outputs

    def all_reduce(self, inputs: Tensors, op: Any, group: Any) -> list[torch.Tensor]:
        return self._run(_reducing("all_reduce", group, op, inputs), inputs, [x.shape for x in inputs])

    def reduce(self, x: torch.Tensor, elsewhere: torch.Tensor, op: Any, root: int, group: Any) -> torch.Tensor:
        output = elsewhere.clone(memory_format=torch.contiguous_format)
        self.perform(_reducing("reduce", group, op, [x], root), _as_real([x.contiguous()]), _as_real([output]))
        return output

    def broadcast(self, x: torch.Tensor, root: int, group: Any) -> torch.Tensor:
        return self._run(Collective("broadcast", _group(group), root=root), [x], [x.shape])[0]

    def all_gather(self, inputs: Tensors, group: Any) -> list[torch.Tensor]:
        ranks = _group(group)
        shapes = [(ranks.size() * (x.shape[0] if x.ndim else 1), *x.shape[1:]) for x in inputs]
        return self._run(Collective("all_gather", ranks), inputs, shapes)

    def reduce_scatter(self, inputs: Tensors, op: Any, group: Any) -> list[torch.Tensor]:
        shapes = [(_share(x, _group(group).size()), *x.shape[1:]) for x in inputs]
        return self._run(_reducing("reduce_scatter", group, op, inputs), inputs, shapes)

    def all_to_all(self, x: torch.Tensor, received: Sequence[Any], sent: Sequence[Any], group: Any) -> torch.Tensor:
        """The two lists count rows."""
        ranks = _group(group)
        sent = sent or [_share(x, ranks.size())] * ranks.size()
        received = received or [_share(x, ranks.size())] * ranks.size()
        if len(sent) != ranks.size() or len(received) != ranks.size():
            raise ExportError(f"{user_line()}: all_to_all: expected a split size for each of {ranks.size()} ranks")
        for rows in (*sent, *received):
            torch._check(rows >= 0, lambda: "all_to_all: a split size is negative")
        torch._check(sum(sent) == x.shape[0], lambda: "all_to_all: the split sizes do not add up to the input's rows")
        row = math.prod(x.shape[1:]) * (2 if x.is_complex() else 1)
        sends, receives = (tuple(rows * row for rows in side) for side in (sent, received))
        collective = Collective("all_to_all", ranks, send_counts=sends, receive_counts=receives)
        return self._run(collective, [x], [(sum(received), *x.shape[1:])])[0]

    def reshard(self, x: torch.Tensor, gather_dim: int, shard_dim: int, group: Any) -> torch.Tensor:
        pieces = x.unflatten(shard_dim, (_group(group).size(), -1)).movedim(shard_dim % x.ndim, 0)
        return torch.cat(self.all_to_all(pieces, (), (), group).unbind(), gather_dim)


def _share(x: torch.Tensor, ranks: int) -> Any:
    torch._check(x.shape[0] % ranks == 0, lambda: f"the first size of a tensor does not divide among {ranks} ranks")
    return x.shape[0] // ranks


def _into(outputs: Tensors, results: Tensors) -> list[torch.Tensor]:
    return [out.copy_(result.reshape(out.shape)) for out, result in zip(outputs, results, strict=True)]


def _flat(tensors: Tensors) -> Tensors:
    return [tensor.reshape(-1) for tensor in tensors]


def _all_to_all_base(o: _Ops, out: torch.Tensor, x: torch.Tensor, group: Any, received: Any, sent: Any) -> Any:
    size = _group(group).size()
    return _into([out], [o.all_to_all(x, received or [_share(out, size)] * size, sent, group)])


def _all_to_all_lists(o: _Ops, outputs: Tensors, inputs: Tensors, group: Any) -> Any:
    received, sent = ([tensor.numel() for tensor in side] for side in (outputs, inputs))
    return _into(outputs, o.all_to_all(torch.cat(list(_flat(inputs))), received, sent, group).split(received))


def _all_gather_list(o: _Ops, outputs: Sequence[Tensors], inputs: Tensors, group: Any) -> Any:
    gathered = o.all_gather([x.unsqueeze(0) for x in inputs], group)
    return [_into(pieces, whole.unbind()) for pieces, whole in zip(outputs, gathered, strict=True)]


def _reduce_scatter_list(o: _Ops, outputs: Tensors, inputs: Sequence[Tensors], group: Any, op: Any) -> Any:
    return _into(outputs, o.reduce_scatter([torch.stack(list(pieces)) for pieces in inputs], op, group))


_F = "_c10d_functional::"
_FUNCTIONAL: dict[str, Callable[..., Any]] = {
    _F + "wait_tensor": lambda o, x: x,
    _F + "all_reduce": lambda o, x, op, g: o.all_reduce([x], op, g)[0],
    _F + "all_reduce_": lambda o, x, op, g: x.copy_(o.all_reduce([x], op, g)[0]),
    _F + "all_reduce_coalesced": _Ops.all_reduce,
    _F + "all_reduce_coalesced_": lambda o, xs, op, g: _into(xs, o.all_reduce(xs, op, g)),
    _F + "all_gather_into_tensor": lambda o, x, n, g: o.all_gather([x], g)[0],
    _F + "all_gather_into_tensor_out": lambda o, x, n, g, out: _into([out], o.all_gather([x], g))[0],
    _F + "all_gather_into_tensor_coalesced": lambda o, xs, n, g: o.all_gather(xs, g),
    _F + "reduce_scatter_tensor": lambda o, x, op, n, g: o.reduce_scatter([x], op, g)[0],
    _F + "reduce_scatter_tensor_out": lambda o, x, op, n, g, out: _into([out], o.reduce_scatter([x], op, g))[0],
    _F + "reduce_scatter_tensor_coalesced": lambda o, xs, op, n, g: o.reduce_scatter(xs, op, g),
    _F + "all_to_all_single": _Ops.all_to_all,
    _F + "broadcast": _Ops.broadcast,
    _F + "broadcast_": lambda o, x, root, g: x.copy_(o.broadcast(x, root, g)),
    "_dtensor::shard_dim_alltoall": _Ops.reshard,
    "ingot::reduce": _Ops.reduce,
}
# `torch.distributed`'s own ops write their first argument, and end in options that do not matter here.
_IN_PLACE: dict[str, Callable[..., Any]] = {
    "allreduce_": lambda o, xs, g, op, *_: _into(xs, o.all_reduce(xs, op, g)),
    "allreduce_coalesced_": lambda o, xs, g, op, *_: _into(xs, o.all_reduce(xs, op, g)),
    "reduce_": lambda o, xs, g, op, root, *_: _into(xs, [o.reduce(x, x, op, root, g) for x in xs]),
    "broadcast_": lambda o, xs, g, root, *_: _into(xs, [o.broadcast(x, root, g) for x in xs]),
    "allgather_": lambda o, outs, xs, g, *_: _all_gather_list(o, outs, xs, g),
    "_allgather_base_": lambda o, out, x, g, *_: _into([out], o.all_gather([x], g)),
    "allgather_into_tensor_coalesced_": lambda o, outs, xs, g, *_: _into(outs, o.all_gather(xs, g)),
    "reduce_scatter_": lambda o, outs, xs, g, op, *_: _reduce_scatter_list(o, outs, xs, g, op),
    "_reduce_scatter_base_": lambda o, out, x, g, op, *_: _into([out], o.reduce_scatter(_flat([x]), op, g)),
    "reduce_scatter_tensor_coalesced_": lambda o, outs, xs, g, op, *_: _into(outs, o.reduce_scatter(_flat(xs), op, g)),
    "alltoall_base_": lambda o, out, x, g, received, sent, *_: _all_to_all_base(o, out, x, g, received, sent),
    "alltoall_": lambda o, outs, xs, g, *_: _all_to_all_lists(o, outs, xs, g),
}


def translate(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], perform: Perform) -> Any:
    """The result of a collective op, whose work goes to `perform`."""
    name = op._schema.name
    if name in _FUNCTIONAL:
        return _FUNCTIONAL[name](_Ops(perform), *args, **kwargs)
    if (form := _IN_PLACE.get(name.removeprefix("c10d::"))) is None:
        raise ExportError(
            f"{user_line()}: {op} cannot be packaged. A plan's collectives are all_reduce, reduce, "
            "all_gather, reduce_scatter, all_to_all and broadcast."
        )
    form(_Ops(perform), *args)
    done = FakeWork().boxed()
    return done if len(op._schema.returns) == 1 else (args[0], done)
