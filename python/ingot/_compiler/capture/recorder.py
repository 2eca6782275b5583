"""The dispatch mode that writes a tape: every tensor lives on one fake GPU, and every op is recorded or expanded."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ingot._base.source import is_inside, running_module, user_line
from ingot._compiler.capture import constants, views
from ingot._compiler.capture.tape import Layout, Op, Read, Step, Storage, Tape, Value, View
from ingot._compiler.capture.weights import Weight, Weights, memory_of
from ingot._compiler.sizes.env import SizeEnv
from ingot._compiler.sizes.exprs import expr_of
from ingot._torch import pytree
from ingot._torch.dispatch import DisableTorchFunction, TorchDispatchMode, disable_current_modes, schema_of
from ingot._torch.fake import (
    DynamicOutputShapeException,
    FakeTensor,
    TracingMode,
    UnsupportedOperatorException,
    is_fake,
    unset_fake_temporarily,
)
from ingot._torch.subclasses import any_wrapper, is_transparent, is_wrapper, with_parts
from ingot.errors import ExportError

aten = torch.ops.aten
DEVICE = torch.device("cuda", 0)

# Gives an op's result in terms of other ops, or NotImplemented to have the op itself recorded.
Rewrite = Callable[["Recorder", Any, tuple[Any, ...], dict[str, Any]], Any]


def shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return memory_of(a) == memory_of(b)


def _same(a: Any, b: Any) -> bool:
    return bool(expr_of(a) == expr_of(b) or statically_known_true(a == b))


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return memory_of(tensor), tensor.dtype, *map(expr_of, (tensor.storage_offset(), *tensor.shape, *tensor.stride()))


def dense_order(layout: Layout) -> tuple[int, ...] | None:
    """The axes from outermost to innermost, if the elements fill their memory exactly."""
    left = [axis for axis, size in enumerate(layout.sizes) if not _same(size, 1)]
    order = [axis for axis in range(len(layout.sizes)) if axis not in left]
    if any(_same(size, 0) for size in layout.sizes):
        return tuple(range(len(layout.sizes)))
    inner: list[int] = []
    strides: tuple[Any, Any] = (1, 1)
    while left:
        # Where a size may be 0, PyTorch's strides count it as 1.
        axis = next((a for a in reversed(left) if any(_same(layout.strides[a], s) for s in strides)), None)
        if axis is None:
            return None
        left.remove(axis)
        inner.insert(0, axis)
        strides = (strides[0] * layout.sizes[axis], strides[1] * torch.sym_max(1, layout.sizes[axis]))
    return tuple(range(len(layout.sizes))) if inner == sorted(inner) else (*order, *inner)


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    given = dict(zip((argument.name for argument in schema_of(op).arguments), args, strict=False)) | kwargs
    names = [a.name for a in schema_of(op).arguments if a.alias_info is not None and a.alias_info.is_write]
    if torch.Tag.inplace_view in op.tags:
        names = []
    # These update their running statistics without saying so in their schema.
    if op in (aten.native_batch_norm.default, aten.cudnn_batch_norm.default) and given["training"]:
        names = ["running_mean", "running_var"]
    return [t for t in pytree.tree_leaves([given.get(name) for name in names]) if isinstance(t, torch.Tensor)]


class _Scope:
    """One tape, and which of its values and storages each fake tensor is."""

    def __init__(self, parent: _Scope | None) -> None:
        self.parent = parent
        self.tape = Tape()
        self.values: dict[int, tuple[Value, torch.Tensor]] = {}
        self.storages: dict[int, Storage] = {}
        # The op that made each view, with which a nested tape makes it again.
        self.viewed: dict[Value, tuple[Op, torch.Tensor]] = {}
        self.reshaped: set[Value] = set()
        self.makers: dict[Value, Op] = {}

    def define(self, tensor: torch.Tensor, origin: Any = None) -> Value:
        value = Value(Layout.of(tensor))
        self.values[id(tensor)] = value, tensor
        if memory_of(tensor) not in self.storages:
            order, elements = dense_order(value.layout), tensor.untyped_storage().nbytes() // tensor.element_size()
            # PyTorch's formula for a tensor with gaps is negative at sizes where that is empty.
            elements = torch.sym_max(elements, 0) if order is None else elements
            self._own(memory_of(tensor), Storage(value, order, elements, origin))
        self.tape.storages[value] = self.storages[memory_of(tensor)]
        return value

    def knows(self, tensor: torch.Tensor) -> bool:
        """False too for a tensor that an op such as `t_()` has just given another layout."""
        if id(tensor) not in self.values:
            return False
        value = self.values[id(tensor)][0]
        return self.tape.storages[value] is self.storages.get(memory_of(tensor)) and value.layout.equals(tensor)

    def _own(self, memory: int, storage: Storage) -> None:
        self.storages[memory] = self.tape.storages[storage.owner] = storage
        if storage.origin is not None:
            self.tape.inputs.append(storage)

    def find(self, tensor: torch.Tensor) -> Value | None:
        """The tensor's value on this tape. One from an enclosing tape is remade here from its storage."""
        if id(tensor) in self.values:
            return self.values[id(tensor)][0]
        outer = self.parent.find(tensor) if self.parent else None
        if self.parent is None or outer is None:
            return None
        storage = self.storage(memory_of(tensor))
        if outer is storage.origin.owner and outer not in self.parent.reshaped:
            self.values[id(tensor)] = storage.owner, tensor
            return storage.owner
        if outer not in self.parent.viewed or outer in self.parent.reshaped:
            return None
        op, viewed = self.parent.viewed[outer]
        if (base := self.find(viewed)) is None:
            return None
        value = self.define(tensor)
        results = [value if result is outer else None for result in op.results]
        self.tape.records.append(again := Op(op.op, (base, *op.args[1:]), op.kwargs, results, op.source))
        self.viewed[value] = again, viewed
        return value

    def storage(self, memory: int) -> Storage:
        if memory not in self.storages:
            if self.parent is None:
                raise ExportError("the model uses a tensor that an earlier trace or a finished branch left behind")
            outer = self.parent.storage(memory)
            self._own(memory, Storage(Value(outer.owner.layout), outer.order, outer.elements, outer))
        return self.storages[memory]


class Recorder(TorchDispatchMode):
    def __init__(self, env: SizeEnv, weights: Weights, rewrite: Rewrite) -> None:
        super().__init__()
        self.env = env
        self.weights = weights
        self.fake_mode = TracingMode(shape_env=env, allow_fallback_kernels=False, allow_non_fake_inputs=True)
        self.unsupported: list[tuple[str, str]] = []
        self.asked_rank = self.asked_world_size = False
        self.last_writes: dict[Storage, int] = {}
        # The storages that may not be written, each with what to do if it is.
        self.frozen: dict[Storage, Callable[[], None]] = {}
        self._rewrite = rewrite
        self._top = self._scope = _Scope(None)
        self._lifted: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._wrappers: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._placed: dict[int, tuple[Any, ...]] = {}
        self._weights: dict[Weight, torch.Tensor] = {}
        # The memory of each NumPy array that the model has wrapped in a tensor, and the storage that has its values.
        self.wrapped: list[tuple[int, Storage]] = []
        # For what `nonzero` has found in a vector: that vector's length.
        self.places: dict[Storage, Any] = {}
        # Those of `weights.settings` that this trace relies on.
        self.settings: set[Weight] = set()

    @property
    def tape(self) -> Tape:
        return self._scope.tape

    @property
    def position(self) -> int:
        """How many records the outermost tape has."""
        return len(self._top.tape.records)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, tensors are fake and nothing is recorded."""
        with DisableTorchFunction(), disable_current_modes(), self.fake_mode:
            yield

    @contextlib.contextmanager
    def nested(self) -> Iterator[Tape]:
        """Records onto a new tape, whose inputs are the storages that it takes from the enclosing one."""
        outer, self._scope = self._scope, _Scope(self._scope)
        self.env.bodies += 1
        try:
            yield self.tape
        finally:
            self.env.bodies -= 1
            self._scope = outer

    @contextlib.contextmanager
    def enclosing(self) -> Iterator[None]:
        """Records onto the enclosing tape, ahead of the step that the current one will belong to."""
        inner = self._scope
        self._scope = inner.parent or inner
        try:
            yield
        finally:
            self._scope = inner

    def add_input(self, layout: Layout, origin: Any) -> torch.Tensor:
        with self.paused():
            tensor = torch.empty_strided(layout.sizes, layout.strides, dtype=layout.dtype, device=DEVICE)
        self._top.define(tensor, origin)
        return tensor

    def fake(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor itself if it is fake; otherwise the stand-in of that weight or constant."""
        if isinstance(tensor, FakeTensor):
            return tensor
        if is_wrapper(tensor):
            return self._wrapper(tensor)
        if id(tensor) not in self._lifted:
            with DisableTorchFunction(), disable_current_modes():
                if tensor.layout != torch.strided or tensor.is_quantized:
                    raise ExportError(f"only dense, plain tensors can be stored, not this {type(tensor).__name__}")
                if not is_transparent(type(tensor)):
                    raise ExportError(
                        f"{user_line()}: a {type(tensor).__name__} changes what ops do, so to be stored it must name "
                        "the plain tensors inside it, with __tensor_flatten__ and __tensor_unflatten__"
                    )
                if tensor.is_conj() or tensor.is_neg():
                    raise ExportError(
                        f"{user_line()}: a lazily conjugated or negated tensor cannot be stored; "
                        "use its resolve_conj() or resolve_neg()"
                    )
                weight, offset = self.weights.locate(tensor)
                whole = Layout(weight.tensor.dtype, tuple(weight.tensor.shape), weight.strides)
                sizes, strides, dtype = tensor.shape, tensor.stride(), tensor.dtype
            if weight not in self._weights:
                self._weights[weight] = self.add_input(whole, weight)
            fake = self._weights[weight]
            if offset is not None:
                with self.paused():
                    if dtype != whole.dtype:
                        fake = fake.as_strided((math.prod(whole.sizes),), (1,)).view(dtype)
                    fake = fake.as_strided(sizes, strides, offset)
            self._lifted[id(tensor)] = fake, tensor
            with DisableTorchFunction():
                self._placed[id(tensor)] = _place(fake)
        return self._lifted[id(tensor)][0]

    def _wrapper(self, tensor: torch.Tensor) -> torch.Tensor:
        """One of its class around the stand-ins of its parts. The class then turns its ops into ops on those."""
        if is_fake(tensor):
            return tensor
        if id(tensor) not in self._wrappers:
            with self.paused():
                self._wrappers[id(tensor)] = with_parts(tensor, self.fake), tensor
        return self._wrappers[id(tensor)][0]

    def rebind(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        """`tensor.data = data`. Views that were taken earlier keep the old memory."""
        storage, old, new = self.storage(tensor), self.value(tensor), self.value(data)
        if self._scope is not self._top or (isinstance(storage.origin, int) and old is storage.owner):
            raise ExportError(f"{user_line()}: a package cannot assign to .data of an input, or in a branch or a loop")
        with self.paused():
            former = tensor.detach()
            tensor.data = data
        self._top.values |= {id(former): (old, former), id(tensor): (new, tensor)}
        self._weights = {weight: former if fake is tensor else fake for weight, fake in self._weights.items()}

    def moved(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each real tensor that was given other memory or another layout, with its stand-in. Then all start afresh."""
        with DisableTorchFunction():
            found = [(real, fake) for fake, real in self._lifted.values() if _place(fake) != self._placed[id(real)]]
        for real, _ in found:
            del self._lifted[id(real)]
        return found

    def storage(self, tensor: torch.Tensor, *, write: bool = False) -> Storage:
        with DisableTorchFunction():
            storage = self._scope.storage(memory_of(self.fake(tensor)))
        outer: Any = storage
        while write and isinstance(outer, Storage):
            if outer in self.frozen:
                self.frozen[outer]()
            outer.written, self.last_writes[outer] = True, self.position
            outer = outer.origin
        return storage

    def outermost(self, tensor: torch.Tensor) -> Storage:
        """The tensor's storage on the outermost tape that has it."""
        storage = self.storage(tensor)
        while isinstance(storage.origin, Storage):
            storage = storage.origin
        return storage

    def is_seen(self, storage: Storage, since: int) -> bool:
        """Whether the caller, or the outermost tape from that place on, may see what the storage holds."""
        tape = self._top.tape
        if storage.origin is not None or storage.owner not in tape.storages:
            return True
        later = tape.records[since:]
        values = pytree.tree_leaves([tape.outputs, *((op.args, op.kwargs) for op in later if isinstance(op, Op))])
        used = [tape.storages[value] for value in values if isinstance(value, Value)]
        return storage in used or any(storage in step.storages for step in later if isinstance(step, Step))

    def value(self, tensor: torch.Tensor) -> Value:
        tensor = self.fake(tensor)
        with DisableTorchFunction():
            if (value := self._scope.find(tensor)) is None:
                self.tape.records.append(View(self.storage(tensor), value := self._scope.define(tensor), user_line()))
        return value

    def tensor(self, value: Value) -> torch.Tensor:
        """The inverse of `value`, for a value of the current tape."""
        return next(tensor for known, tensor in reversed(self._scope.values.values()) if known is value)

    def add(self, step: Step) -> None:
        step.module = self._module()
        self.tape.records.append(step)

    def _module(self) -> str:
        return self.weights.module_paths.get(id(running_module()), "")

    def maker(self, value: Value) -> Op | None:
        """The op of the current tape that gave the value."""
        return self._scope.makers.get(value)

    def weight_of(self, value: Value) -> Weight | None:
        """The weight that the value is, and not only views."""
        origin = storage = self.tape.storages[value]
        while isinstance(origin, Storage):
            origin = origin.origin
        return origin if value is storage.owner and isinstance(origin, Weight) else None

    def _literal_of(self, value: Value) -> torch.Tensor | None:
        weight = self.weight_of(value)
        return weight.tensor if weight and self.weights.is_literal(weight) else None

    def read(self, tensor: torch.Tensor) -> list[Any]:
        """The elements in row-major order: symbolic numbers, unless they are the same in every call."""
        value, scope = self.value(tensor), self._scope
        if known := constants.values_of(value, scope.tape, scope.makers, scope.reshaped, self._literal_of):
            return known
        if is_inside("transformers.generation.utils"):
            raise ExportError(
                "`generate` loops in Python until a token stops it, so a trace would fit only the example's tokens. "
                "Export the model with ingot.lm.export, whose package has a loop of its own"
            )
        flat = tensor.reshape(-1).clone(memory_format=torch.contiguous_format)
        if flat.dtype not in (torch.int32, torch.int64, torch.float32, torch.float64):
            flat = flat.to(torch.float32 if flat.is_floating_point() else torch.int64)
        numbers = [self.env.unknown(real=flat.is_floating_point()) for _ in range(int(flat.numel()))]
        if numbers:
            self.add(Read(user_line(), [self.storage(flat)], ["r"], [expr_of(n) for n in numbers]))
        return [n != 0 for n in numbers] if tensor.dtype == torch.bool else numbers

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if any_wrapper(types):
            return NotImplemented
        kwargs = dict(kwargs or {})
        if op in _QUERIES:
            return op(*args, **kwargs)
        if op in (aten.lift_fresh.default, aten.lift_fresh_copy.default) and not isinstance(args[0], FakeTensor):
            return self._literal(args[0])
        if op.namespace == "profiler":
            with unset_fake_temporarily():
                return op(*args, **kwargs)
        args, kwargs = pytree.tree_map_only(torch.Tensor, self.fake, (args, kwargs))
        if op is aten._to_copy.default and not isinstance(args[0], torch.Tensor):
            # `torch.vmap` casts a plain number in this way.
            op, kwargs = aten.scalar_tensor.default, {"dtype": kwargs.get("dtype")}
        if _takes_device(op) and str(kwargs.get("device")) != "meta":
            kwargs["device"] = DEVICE
            kwargs.pop("pin_memory", None)
        with self:
            result = self._rewrite(self, op, args, kwargs)
        return self.record(op, args, kwargs) if result is NotImplemented else result

    def record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        named_args, named_kwargs = pytree.tree_map_only(torch.Tensor, self.value, (args, kwargs))
        for tensor in written_arguments(op, args, kwargs):
            self.storage(tensor, write=True)
        try:
            found = views.layout(self.env, *args) if op in _VIEWS else None
            result = op(*args, **kwargs) if found is None else aten.as_strided.default(args[0], *found)
        except (UnsupportedOperatorException, DynamicOutputShapeException):
            raise ExportError(
                f"{user_line()}: {op} cannot be packaged. It cannot be a host op either, since "
                "PyTorch cannot tell the shape of its result; rewrite it with other ops."
            ) from None
        if self.env.pending_fresh_unbacked_symbols:
            self.env.pending_fresh_unbacked_symbols.clear()
            self.unsupported.append((f"{op} (the size of its result depends on data)", user_line()))
        leaves = pytree.tree_leaves(result)
        fresh = [isinstance(leaf, torch.Tensor) and not self._scope.knows(leaf) for leaf in leaves]
        results = [self._scope.define(leaf) if new else None for leaf, new in zip(leaves, fresh, strict=True)]
        self.tape.records.append(record := Op(op, named_args, named_kwargs, results, user_line(), self._module()))
        self._scope.makers.update({value: record for value in results if value})
        if torch.Tag.inplace_view in op.tags:
            self._scope.reshaped.add(named_args[0])
        elif op.is_view:
            self._scope.viewed.update({value: (record, args[0]) for value in results if value})
        return result

    def _literal(self, tensor: torch.Tensor) -> torch.Tensor:
        with disable_current_modes(), DisableTorchFunction():
            number = tensor.item() if tensor.numel() == 1 and not tensor.is_complex() else None
            stored = tensor if number is not None or tensor.numel() == 0 else self.weights.literal(tensor.cpu())
            address = None if tensor.untyped_storage().resizable() else tensor.data_ptr()
        with self:
            if stored is tensor:
                made = torch.full(tensor.shape, 0 if number is None else number, dtype=tensor.dtype, device=DEVICE)
            else:
                made = self.fake(stored).clone()
        self.wrapped += [] if address is None else [(address, self.storage(made))]
        return made


@functools.cache
def _takes_device(op: Any) -> bool:
    return any(argument.name == "device" and argument.kwarg_only for argument in schema_of(op).arguments)


_VIEWS = (aten.view.default, aten._unsafe_view.default)
_QUERIES = frozenset(
    {
        torch.ops.prim.device.default,
        torch.ops.prim.layout.default,
        aten.is_contiguous.default,
        aten.is_contiguous.memory_format,
        aten.sym_is_contiguous.default,
        aten.is_strides_like_format.default,
        aten.is_non_overlapping_and_dense.default,
        aten.is_same_size.default,
        aten.is_pinned.default,
        aten.dim.default,
        aten.size.default,
        aten.stride.default,
        aten.numel.default,
        aten.storage_offset.default,
        aten.sym_size.default,
        aten.sym_size.int,
        aten.sym_stride.default,
        aten.sym_stride.int,
        aten.sym_numel.default,
        aten.sym_storage_offset.default,
    }
)
