"""What must be caught above the dispatcher: real tensors, reads of values, control flow and custom ops' bodies."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, cast

import torch
from torch.nn.attention.bias import CausalBias
from torch.overrides import TorchFunctionMode

from ingot._base.source import user_line
from ingot._compiler.capture import builtins, control, flex, recurrent, usage
from ingot._compiler.capture.address import Address
from ingot._compiler.capture.bodies import python_body
from ingot._compiler.capture.loops import Loops
from ingot._compiler.capture.recorder import DEVICE, Recorder
from ingot._compiler.capture.rewrite import Rewriter
from ingot._compiler.capture.state import State
from ingot._compiler.capture.strided import InputLayouts
from ingot._compiler.kernels.ramps import linspace
from ingot._compiler.sizes.numbers import as_tensor_data, fixed
from ingot._torch import pytree
from ingot._torch.dispatch import HigherOrderOperator, OpOverload, OpOverloadPacket, is_functorch_wrapped_tensor
from ingot._torch.fake import FakeTensor
from ingot._torch.layers import without_causal_bias
from ingot._torch.subclasses import any_wrapper, own_handler
from ingot._torch.tensors import tensor_from_symbols
from ingot.errors import ExportError

higher_order = torch.ops.higher_order
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_TRANSFERS = (torch.Tensor.cpu, torch.Tensor.cuda, torch.Tensor.to, torch.Tensor.type_as, torch.as_tensor)
_UNBINDS = (torch.Tensor.unbind, torch.unbind)
_PLACES = (torch.device, str, torch.Tensor)
_NOTHING_REAL = (FakeTensor, int, float, torch.dtype, *_SYMBOLIC)


def _in_dtype(op: Any, dtype: torch.dtype, *args: Any) -> torch.Tensor:
    """`out_dtype`, with which quantised layers ask for sums that are wider than their operands."""
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    if op is torch.ops.aten.mm.default and dtype == torch.int32 and all(x.dtype == torch.int8 for x in tensors):
        return torch.ops.aten._int_mm(*args)
    wide = functools.reduce(torch.promote_types, (x.dtype for x in tensors), dtype)
    return op(*(arg.to(wide) if isinstance(arg, torch.Tensor) else arg for arg in args)).to(dtype)


def custom_body(function: Any, rewriter: Rewriter) -> Any:
    """The Python body to run in place of a call of a custom op, if it has one."""
    if isinstance(function, HigherOrderOperator) and function.name() == "out_dtype":
        return _in_dtype
    if isinstance(function, OpOverloadPacket):
        function = getattr(function, "default", None)
    if isinstance(function, OpOverload) and not rewriter.on_host(function):
        return python_body(function)
    return None


def _is_plain_tensor(value: Any) -> bool:
    """Under `vmap` a tensor is a wrapper, and what it wraps reaches the recorder later."""
    return isinstance(value, torch.Tensor) and not is_functorch_wrapped_tensor(value)


def _is_used_text(frame: FrameType | None) -> bool:
    """Whether the model formats a tensor for more than a message, as for a key."""
    while frame is not None and frame.f_globals.get("__name__", "").startswith("torch."):
        frame = frame.f_back
    return frame is not None and not usage.makes_message(frame)


def _holds_symbols(data: Any) -> bool:
    leaves = () if isinstance(data, torch.Tensor) else pytree.tree_leaves(data)
    return any(isinstance(leaf, (*_SYMBOLIC, torch.Tensor)) for leaf in leaves)


def _nest(items: list[Any], sizes: list[int]) -> Any:
    if not sizes:
        return items[0]
    stride = math.prod(sizes[1:])
    return [_nest(items[i * stride : (i + 1) * stride], sizes[1:]) for i in range(sizes[0])]


class Functions(TorchFunctionMode):
    """`on_host` tells the tensors that eager has in host memory. It is None where the model is on the CPU."""

    def __init__(
        self,
        recorder: Recorder,
        rewriter: Rewriter,
        state: State,
        layouts: InputLayouts,
        loops: Loops,
        on_host: Callable[[torch.Tensor], bool] | None,
    ) -> None:
        super().__init__()
        self._recorder = recorder
        self._rewriter = rewriter
        self._state = state
        self._layouts = layouts
        self._loops = loops
        self._on_host = on_host

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        if isinstance(function, HigherOrderOperator) and function.name() in control.OPERATORS:
            with self, self._state.unchanged(f"{user_line()}: a body of torch.{function.name()}"):
                return control.OPERATORS[function.name()](recorder, *args)
        if function is higher_order.flex_attention:
            with self:
                return flex.attention(recorder, *args, **kwargs)
        if body := custom_body(function, self._rewriter):
            with self:
                return body(*args, **kwargs)
        if function is torch.nn.functional.scaled_dot_product_attention:
            args, kwargs = without_causal_bias(*args, **kwargs)
            types = tuple(kind for kind in types if kind is not CausalBias)
        with builtins.suspended():
            if not all(isinstance(value, _NOTHING_REAL) for value in (*args, *kwargs.values())):
                args, kwargs = pytree.tree_map_only(_is_plain_tensor, recorder.fake, (args, kwargs))
            self._layouts.check(function, args, kwargs)
            if any_wrapper(types) and (handler := own_handler(types)):
                with self:
                    return handler(function, types, args, kwargs)
            if (
                function in _UNBINDS
                and "input" not in kwargs
                and (parts := self._loops.unbind(sys._getframe(1), *args, **kwargs))
            ):
                return parts
            if function is torch.Tensor.__format__ and not args[0].ndim and _is_used_text(sys._getframe(1)):
                return format(fixed(args[0].item()), *args[1:])
            result = self._call(function, args, kwargs)
            if args and result is args[0] and self._changes_device(function, args, kwargs):
                result = result.clone()
            self._layouts.note(function, args, kwargs, result)
            return result

    def _changes_device(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """A trace has one device, but in eager such a call gives a copy, whose writes the original does not see."""
        if self._on_host is None or function not in _TRANSFERS or not _is_plain_tensor(args[0]):
            return False
        if function is torch.Tensor.cpu:
            return not self._on_host(args[0])
        places: Any = (value for value in (*args[1:], *kwargs.values()) if isinstance(value, _PLACES))
        on_gpu = (not (_is_plain_tensor(place) and self._on_host(place)) for place in places)
        return self._on_host(args[0]) and (function is torch.Tensor.cuda or any(on_gpu))

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function is torch.Tensor.tolist:
            return _nest(self._recorder.read(args[0]), [int(size) for size in args[0].shape])
        if function is torch.Tensor.__bool__ and args[0].dtype != torch.bool:
            # PyTorch would ask for the whole number, and not only whether it is 0.
            return function(args[0] != 0)
        if function == _SET_DATA:
            return self._recorder.rebind(*args)
        if function is torch.Tensor.data_ptr:
            return Address(self._recorder.storage(args[0]), args[0].storage_offset() * args[0].element_size())
        if function in (torch.Tensor.cpu, torch.Tensor.cuda, torch.Tensor.pin_memory, torch.Tensor.record_stream):
            return args[0]
        if function in (torch.Tensor.numpy, torch.Tensor.__array__):
            raise ExportError(f"{user_line()}: the model hands a tensor to NumPy, which a package cannot do")
        if function in (torch.tensor, torch.as_tensor) and args and _holds_symbols(args[0]):
            return tensor_from_symbols(pytree.tree_map(as_tensor_data, args[0]), *args[1:], **kwargs)
        if kwargs.get("generator", True) is None:
            # The overloads that take a generator take only plain sizes.
            kwargs = {name: value for name, value in kwargs.items() if name != "generator"}
        if function is torch.linspace:
            return linspace(*args, **kwargs)
        if function in recurrent.CELLS and recurrent.needs_loop(args):
            return recurrent.run(self._recorder, recurrent.CELLS[function], *args)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            args = (*_selected(args[0], _read_bounds(args[1])), *args[2:])
        return function(*args, **kwargs)


def _as_index(items: Any) -> Any:
    """PyTorch would make a real tensor of a sequence in an index."""
    return tensor_from_symbols(items, device=DEVICE) if _holds_symbols(items) else items


def _read_bounds(index: Any) -> Any:
    """Python's slicing would fix a bound that is a tensor to the example's value."""
    if isinstance(index, tuple):
        return tuple(_as_index(item) if type(item) in (list, tuple) else _read_bounds(item) for item in index)
    if isinstance(index, slice):
        bounds = (index.start, index.stop, index.step)
        return slice(*(bound.item() if isinstance(bound, torch.Tensor) else bound for bound in bounds))
    return index


def _selected(tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """Applies the symbolic integers of an index, which Python's indexing would fix too, and gives the rest."""

    def is_integer(item: Any) -> bool:
        is_scalar = _is_plain_tensor(item) and item.ndim == 0 and item.dtype in (torch.int32, torch.int64)
        return is_scalar or isinstance(item, torch.SymInt)

    def axes(item: Any) -> int:
        if isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8):
            return item.ndim
        return 0 if item is None or item is Ellipsis or isinstance(item, bool) else 1

    items = list(index) if isinstance(index, tuple) else [index]
    if not any(map(is_integer, items)):
        return tensor, index
    skipped = tensor.ndim - sum(map(axes, items))
    for position, item in reversed(list(enumerate(items))):
        if is_integer(item):
            axis = sum(skipped if before is Ellipsis else axes(before) for before in items[:position])
            tensor = tensor.select(axis, cast(int, item.item()) if isinstance(item, torch.Tensor) else item)
            del items[position]
    return tensor, tuple(items) or Ellipsis
