"""The real tensors that a model uses besides its inputs, under the names that the package gives them."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ingot._torch.fake import unset_fake_temporarily
from ingot._torch.subclasses import plain_parts
from ingot._torch.tensors import is_dense, storage_id
from ingot.errors import ExportError


@dataclasses.dataclass(eq=False)
class Weight:
    """`named` is false for a tensor that the `state_dict` lacks. A derived weight's `tensor` is only a layout."""

    name: str
    tensor: torch.Tensor
    named: bool = True
    aliases: list[str] = dataclasses.field(default_factory=list)
    state: bool = False
    derived: bool = False
    # The names of tensors that were computed from it before export.
    copies: list[str] = dataclasses.field(default_factory=list)

    @property
    def strides(self) -> tuple[int, ...]:
        """The layout on the device: the tensor's own where that is dense."""
        if is_dense(self.tensor):
            return tuple(self.tensor.stride())
        return tuple(torch.empty(self.tensor.shape, device="meta").stride())


def derived_weight(
    known: dict[str, Weight], key: str, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Weight:
    """The weight that the computation named by `key` gives. `known` has those made so far, and gains a new one."""
    with unset_fake_temporarily():
        layout = torch.empty_strided(sizes, strides, dtype=dtype, device="meta")
    return known.setdefault(key, Weight(f"derived.{key[:16]}", layout, named=False, derived=True))


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return (
        tensor.detach()
        if type(tensor) in (torch.Tensor, torch.nn.Parameter)
        else tensor.as_subclass(torch.Tensor).detach()
    )


def memory_of(tensor: torch.Tensor) -> int:
    return storage_id(tensor)


def identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    return memory_of(tensor), tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.dtype


def extent(tensor: torch.Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    begin = int(tensor.storage_offset()) * tensor.element_size()
    return range(begin, begin + (last + 1) * tensor.element_size() if tensor.numel() else begin)


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether the stretches of memory that two tensors span have a byte in common."""
    if memory_of(a) != memory_of(b):
        return False
    first, second = extent(a), extent(b)
    return max(first.start, second.start) < min(first.stop, second.stop)


def viewing(tensor: torch.Tensor, start: int, dtype: torch.dtype, sizes: Any, strides: Any) -> torch.Tensor:
    """Another view of the tensor's storage, from byte `start` on."""
    view = torch.empty(0, dtype=dtype, device=tensor.device)
    return view.set_(tensor.untyped_storage(), start // dtype.itemsize, sizes, strides)


class Weights:
    def __init__(self, modules: dict[str, torch.nn.Module], paths: Mapping[int, str] | None = None) -> None:
        """`modules` maps a prefix of names to the module that owns them. `paths` names other tensors, by their ids."""
        self.modules = modules
        self._paths = {} if paths is None else paths
        self._names: set[str] = set()
        self._known: dict[tuple[Any, ...], Weight] = {}
        self._by_memory: dict[int, list[Weight]] = {}
        # What is computed from the weights at load, by a hash of the computation.
        self.derived: dict[str, Weight] = {}
        # The stored integers whose values some trace has made part of its sizes.
        self.settings: set[Weight] = set()
        self._literals: dict[tuple[Any, ...], Weight] = {}
        for prefix, module in modules.items():
            saved = module.state_dict(keep_vars=True)
            every = dict(module.named_parameters(remove_duplicate=False)) | dict(
                module.named_buffers(remove_duplicate=False)
            )
            parts = ((whole, *part) for whole, tensor in every.items() for part in plain_parts(whole, tensor))
            for whole, name, tensor in parts:
                if torch.nn.parameter.is_lazy(tensor):
                    raise ExportError(f"weight {name!r} has no values yet; call the model once before export")
                self._names.add(prefix + name)
                if tensor.is_meta:
                    raise ExportError(f"weight {name!r} is on the meta device, so it has no values to store")
                if identity(tensor) in self._known:
                    self._known[identity(tensor)].aliases.append(prefix + name)
                else:
                    self._add(Weight(prefix + name, _plain(tensor), named=whole in saved))
        self.registered = set(self)
        found = ((prefix, *named) for prefix, root in modules.items() for named in root.named_modules())
        self.module_paths = {id(module): prefix + name for prefix, name, module in found if name}

    def __iter__(self) -> Iterator[Weight]:
        return iter(self._known.values())

    def captured(self) -> int:
        """How many tensors the model has used, besides its inputs and the literals in its code."""
        return len(self._known) - len(self._literals)

    def _add(self, weight: Weight) -> Weight:
        self._known[identity(weight.tensor)] = weight
        self._by_memory.setdefault(memory_of(weight.tensor), []).append(weight)
        return weight

    def locate(self, tensor: torch.Tensor, name: str = "") -> tuple[Weight, int | None]:
        """The weight that is this tensor; or one that holds it, with the tensor's offset there in its own elements."""
        if weight := self._known.get(identity(tensor)):
            return weight, None
        wanted, item = extent(tensor), tensor.element_size()
        for weight in self._by_memory.get(memory_of(tensor), ()):
            held = extent(weight.tensor)
            inside = held.start <= wanted.start and wanted.stop <= held.stop
            if inside and weight.strides == weight.tensor.stride() and held.start % item == held.stop % item == 0:
                return weight, (wanted.start - held.start) // item
        name = name or self._paths.get(id(tensor), "")
        if not name or name in self._names or not name.isprintable() or name.startswith("__"):
            name = f"constant.{len(self._names)}"
        self._names.add(name)
        return self._add(Weight(name, _plain(tensor), named=False)), None

    def literal(self, tensor: torch.Tensor) -> torch.Tensor:
        """One tensor for all `torch.tensor(...)` calls with these values, since each trace makes them anew."""
        content = hashlib.sha256(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()).digest()
        key = (content, tensor.dtype, tuple(tensor.shape))
        if key not in self._literals:
            self._literals[key] = self.locate(tensor.clone())[0]
        return self._literals[key].tensor

    def may_be_setting(self, weight: Weight) -> bool:
        """Whether it is an integer that an exported model keeps and no checkpoint has, such as a stride."""
        is_own = weight in self.settings or not weight.name.startswith("constant.")
        return is_own and not (weight.named or weight.state) and weight.tensor.dtype in (torch.int32, torch.int64)

    def conceal_settings(self) -> None:
        """Takes their names, so that no update can reach them."""
        for weight in (w for w in self if w in self.settings and not w.state and not w.name.startswith("constant.")):
            weight.name, weight.aliases = f"constant.{len(self._names)}", []
            self._names.add(weight.name)

    def is_literal(self, weight: Weight) -> bool:
        return weight in self._literals.values()

    def join_overlapping(self, used: set[Weight]) -> bool:
        """A write must reach every view of its memory, so such views become one weight. True if some did."""
        for state in (weight for weight in self if weight.state and weight in used):
            group = [
                w for w in self._by_memory[memory_of(state.tensor)] if w in used and overlap(state.tensor, w.tensor)
            ]
            if len(group) < 2:
                continue
            start, stop = min(extent(w.tensor).start for w in group), max(extent(w.tensor).stop for w in group)
            if any(w in self.registered or w.tensor.dtype != state.tensor.dtype for w in group):
                other = next(w for w in group if w is not state)
                raise ExportError(
                    f"the model writes {state.name!r}, which overlaps {other.name!r} in memory; "
                    "register the whole tensor as one buffer and take views of it in forward"
                )
            for weight in group:
                del self._known[identity(weight.tensor)]
                self._by_memory[memory_of(weight.tensor)].remove(weight)
            whole = viewing(state.tensor, start, state.tensor.dtype, ((stop - start) // state.tensor.itemsize,), (1,))
            self._add(Weight(state.name, whole, named=False, state=True))
            return True
        return False
