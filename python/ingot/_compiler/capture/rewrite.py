"""Decides what becomes of each op: a decomposition of ours, its Python body, a host call, or itself."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ingot._base.source import user_line
from ingot._compiler.capture import collectives, positions, scalars
from ingot._compiler.capture.bodies import python_body
from ingot._compiler.capture.recorder import Recorder, shares_memory, written_arguments
from ingot._compiler.capture.tape import HostCall, Layout, TensorArgument
from ingot._compiler.kernels.registry import BY_NAME, DECOMPOSITIONS
from ingot._compiler.kernels.sizes import known
from ingot._compiler.sizes.exprs import expr_of
from ingot._torch import pytree
from ingot._torch.collective_ops import is_collective
from ingot._torch.dispatch import is_composite, schema_of
from ingot._torch.tensors import assert_async
from ingot.errors import ExportError

aten = torch.ops.aten


def _squeeze(recorder: Recorder, op: Any, tensor: torch.Tensor, *dims: Any) -> Any:
    """The result's rank depends on which sizes are 1, so that is a real condition."""
    for dim in pytree.tree_leaves(dims) if dims else range(tensor.ndim):
        if tensor.ndim:
            bool(tensor.shape[dim] == 1)
    return NotImplemented


def _slice(
    recorder: Recorder, op: Any, x: torch.Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Any:
    """Clamps bounds that are read at run time here; PyTorch would give the slice a size that nothing defines."""
    size = x.shape[dim]
    if not free_unbacked_symbols([n for n in (size, start, end) if n is not None]):
        return NotImplemented

    def clamp(index: Any) -> Any:
        if index >= 0 and (known(index <= size) or recorder.env.in_every_turn(expr_of(index <= size))):
            return index
        return torch.sym_max(index + size, 0) if index < 0 else torch.sym_min(index, size)

    first = 0 if start is None or known(start == 0) else clamp(start)
    last = size if end is None or (isinstance(end, int) and end >= 2**62) else clamp(end)
    if not (known(last >= first) or recorder.env.in_every_turn(expr_of(last >= first))):
        last = torch.sym_max(last, first)
    for fact in (first >= 0, first <= size, last >= 0, last >= first, last <= size):
        torch._check(fact)
    with recorder.paused():
        return recorder.record(op, (x, dim, first, last, step), {})


def _select(recorder: Recorder, op: Any, x: torch.Tensor, dim: int, index: Any) -> Any:
    """PyTorch leaves a symbolic index unchecked, and it would then reach into a neighbouring row."""
    if isinstance(index, torch.SymInt) or isinstance(x.shape[dim], torch.SymInt):
        inside = index >= -x.shape[dim] if index < 0 else index < x.shape[dim]
        torch._check_index(inside, lambda: f"an index is out of range for dimension {dim}")
    return NotImplemented


def _unbind(recorder: Recorder, op: Any, x: torch.Tensor, dim: int = 0) -> Any:
    """Where the size is read at run time, PyTorch's parts would keep the axis."""
    if not x.ndim or not free_unbacked_symbols(x.shape[dim]):
        return NotImplemented
    return [x.select(dim, index) for index in range(x.shape[dim])]


def _item(recorder: Recorder, op: Any, x: torch.Tensor) -> Any:
    return recorder.read(x)[0] if (found := scalars.value_of(recorder, x)) is None else found


def _nonzero(recorder: Recorder, op: Any, x: torch.Tensor) -> Any:
    found = DECOMPOSITIONS[op](x)
    if x.ndim == 1:
        recorder.places[recorder.storage(found)] = x.shape[0]
    return found


def _check(recorder: Recorder, op: Any, condition: Any, message: str = "") -> None:
    torch._check(condition, lambda: message)


def _constrain(recorder: Recorder, op: Any, size: Any, min: Any = None, max: Any = None) -> None:
    if min is not None or op is aten.sym_constrain_range_for_size.default:
        torch._check(size >= (min or 0))
    if max is not None:
        torch._check(size <= max)


def _set(recorder: Recorder, op: Any, tensor: torch.Tensor, source: Any = None, *args: Any, **kwargs: Any) -> Any:
    if op is aten.set_.source_Tensor:
        recorder.rebind(tensor, source)
        return tensor
    if recorder.outermost(tensor).origin is not None:
        raise ExportError(f"{user_line()}: set_ on an input or a weight must be given a tensor, and nothing else")
    return NotImplemented


_SPECIAL: dict[Any, Callable[..., Any]] = {
    aten._local_scalar_dense.default: _item,
    aten.equal.default: lambda recorder, op, a, b: bool(a.shape == b.shape and (a == b).all().item()),
    aten.allclose.default: lambda recorder, op, *args, **kwargs: bool(torch.isclose(*args, **kwargs).all().item()),
    aten._assert_tensor_metadata.default: lambda *args, **kwargs: None,
    aten._assert_scalar.default: _check,
    aten._assert_async.default: lambda recorder, op, x: assert_async(x, f"{user_line()}: an assertion failed"),
    aten._is_all_true.default: lambda recorder, op, x: x.all(),
    aten._is_any_true.default: lambda recorder, op, x: x.any(),
    **dict.fromkeys((getattr(aten.set_, name) for name in aten.set_.overloads()), _set),
    aten.sym_constrain_range.default: _constrain,
    aten.sym_constrain_range_for_size.default: _constrain,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.unbind.int: _unbind,
    **dict.fromkeys((aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims), _squeeze),
    **dict.fromkeys((aten.squeeze_.default, aten.squeeze_.dim, aten.squeeze_.dims), _squeeze),
}


def expand_composite(recorder: Recorder, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The part of rewriting that launches nothing."""
    if op in _SPECIAL:
        return _SPECIAL[op](recorder, op, *args, **kwargs)
    return op.decompose(*args, **kwargs) if is_composite(op) else NotImplemented


class Rewriter:
    """`expansions` take the place of PyTorch's while a trace runs. They are as `expanded_by` takes them."""

    def __init__(self, host_ops: Collection[Any], expansions: Mapping[Any, Any]) -> None:
        self.expansions = expansions
        names = (str(getattr(op, "_qualname", op)).replace("::", ".") for op in host_ops)
        self._host = {name.removeprefix("torch.ops.") for name in names}

    def on_host(self, op: Any) -> bool:
        if isinstance(op, str):
            return op.replace("::", ".") in self._host
        return str(op) in self._host or str(op.overloadpacket) in self._host

    def __call__(self, recorder: Recorder, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.on_host(op):
            return _host_call(recorder, op, args, kwargs)
        if is_collective(op):
            return collectives.record(recorder, op, args, kwargs)
        positions.check(recorder, op, args)
        if op is aten.nonzero.default:
            return _nonzero(recorder, op, *args)
        if op in _SPECIAL or is_composite(op):
            return expand_composite(recorder, op, args, kwargs)
        if function := DECOMPOSITIONS.get(op) or BY_NAME.get(op.name()) or python_body(op):
            return function(*args, **kwargs)
        return NotImplemented


def _host_call(recorder: Recorder, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with recorder.paused():
        shaped = op(*args, **kwargs)
    if recorder.env.pending_fresh_unbacked_symbols:
        raise ExportError(f"{user_line()}: host op {op} gives a result whose size depends on data")
    given = [t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    results: list[torch.Tensor] = []

    def allocate(like: Any) -> Any:
        if like is None or any(like is tensor for tensor in given):
            return like
        if not isinstance(like, torch.Tensor) or any(shares_memory(like, tensor) for tensor in given):
            raise ExportError(f"{user_line()}: host op {op} must return new tensors, not views or numbers")
        results.append(torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device))
        return results[-1]

    returned = pytree.tree_map(allocate, shaped)
    written = [*written_arguments(op, args, kwargs), *results]
    step = HostCall(user_line(), [], [], op, [], len(results))

    def operand(tensor: torch.Tensor) -> TensorArgument:
        write = any(tensor is other for other in written)
        return TensorArgument(
            step.use(recorder.storage(tensor, write=write), "rw" if write else "r"), Layout.of(tensor)
        )

    rest = schema_of(op).arguments[len(args) :]
    step.arguments = pytree.tree_map_only(
        torch.Tensor, operand, [*args, *(kwargs.get(a.name, a.default_value) for a in rest), *results]
    )
    recorder.add(step)
    return returned
