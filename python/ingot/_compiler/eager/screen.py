"""Runs a call whose values may be invalid, and stops it before they can fault on a GPU or keep a loop going.

The CPU checks every index, in PyTorch's ops and in the CPU device's kernels, so on a GPU a step first runs there.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ingot._compiler.eager import kernels
from ingot._compiler.eager.budget import Budget, launch_price
from ingot._compiler.eager.reference import Executor, tensors_in
from ingot._compiler.triton import targets
from ingot._compiler.triton.call import KernelCall, specialize
from ingot._compiler.triton.compiler import is_steered, scatters
from ingot._compiler.triton.eager import EagerLauncher
from ingot._torch import pytree
from ingot._torch.dispatch import schema_of
from ingot.errors import DeviceError

_ALONG_AN_AXIS = {
    *("gather", "index_select", "index_add", "index_copy", "index_fill", "index_reduce"),
    *("scatter", "scatter_add", "scatter_reduce"),
}
_INDEXING = {"index", "_unsafe_index", "index_put", "_index_put_impl", "_unsafe_index_put"}
# On a GPU these assert something of floats or masks.
_ASSERTING = {"_assert_async", "multinomial", "bernoulli", "binary_cross_entropy", "masked_scatter", "poisson"}
_ALLOCATING = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_DIVIDING = {"floor_divide", "remainder", "fmod", "div"}
_INDEX_TYPES = (torch.int32, torch.int64)
# The bytes of one step that may be copied to the CPU.
_STEP_BYTES = 256 << 20


class Stopped(Exception):
    """The call is invalid, or cannot be shown to be safe."""


@functools.cache
def name_of(op: Any) -> str:
    """The same for all overloads of one of PyTorch's ops, in place or not."""
    return str(schema_of(op).name).removeprefix("aten::").removesuffix("_")


@dataclasses.dataclass
class Rehearsals:
    """Runs launches on the CPU device, on copies. `passed` has the signatures of those that kept within bounds."""

    budget: Budget = dataclasses.field(default_factory=Budget)
    launcher: EagerLauncher = dataclasses.field(default_factory=lambda: EagerLauncher(targets.CPU, "cpu"))
    passed: set[Any] = dataclasses.field(default_factory=set)

    def can_take(self, call: KernelCall) -> bool:
        return kernels.bytes_given(call) <= _STEP_BYTES and launch_price(call, "cpu") <= self.budget.left

    def run(self, call: KernelCall) -> dict[int, torch.Tensor]:
        """Gives the copy that stood for each memory. Raises `DeviceError` for an access that is out of bounds."""
        self.budget.left -= launch_price(call, "cpu")
        copies = {key: kernels.whole(tensor).to("cpu", copy=True) for key, tensor in kernels.memories(call).items()}
        self.launcher.launch(kernels.redirected(call, copies))
        return copies


def signature(call: KernelCall) -> Any:
    """Equal for launches that differ at most in the values of their tensors."""
    extents = [(p.base.storage_offset(), p.base.untyped_storage().nbytes()) for p in call.pointers()]
    return specialize(call).key, *call.numbers(), *extents


def _indexed_axes(x: torch.Tensor, indices: list[Any]) -> Iterator[tuple[torch.Tensor, int]]:
    axis = 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            yield index, x.shape[axis]
        axis += index.ndim if is_mask else 1


def _ranges(name: str, args: tuple[Any, ...]) -> list[tuple[torch.Tensor, int, int]] | None:
    """Each index with its bounds, for the ops whose tables are too large to copy, or that the CPU does not check."""
    if name in _ALONG_AN_AXIS:
        size = args[0].shape[args[1]] if args[0].ndim else 1
        return [(args[2], -size if name == "index_fill" else 0, size)]
    if name in _INDEXING:
        return [(index, -size, size) for index, size in _indexed_axes(args[0], args[1])]
    if name == "torchvision::roi_align":
        return [(args[1][:, 0], 0, len(args[0]))]
    if name == "embedding":
        return [(args[1], 0, len(args[0]))]
    if name in ("_embedding_bag", "_embedding_bag_forward_only"):
        count, offsets = len(args[1]), args[2]
        return [
            (args[1], 0, len(args[0])),
            (offsets[:1], 0, 1),
            (offsets, 0, count + 1),
            (offsets.diff(), 0, count + 1),
        ]
    return None


def _check_indices(name: str, args: tuple[Any, ...]) -> bool:
    """Gives False for an op whose bounds are not known here."""
    ranges = _ranges(name, args)
    if any(((index < low) | (index >= end)).any() for index, low, end in ranges or ()):
        raise Stopped(f"an index of {name} is out of range")
    return ranges is not None


class Bounded(Executor):
    """For a call that is taken to be valid. A wrong index is an error on the CPU, but would end a GPU's context."""

    def apply(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not all(tensor.is_cpu for tensor in tensors_in(args[:1])):
            _check_indices(name_of(op), args)
        return super().apply(op, args, kwargs)


def _is_unspecified(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether PyTorch leaves the result open for these values."""
    if name in ("scatter", "index_copy") and isinstance(args[3], torch.Tensor) and args[2].ndim:
        axis = args[1] if name == "scatter" else 0
        return "reduce" not in kwargs and bool((args[2].sort(axis).values.diff(dim=axis) == 0).any())
    if "index_put" in name and not any(args[3:4]) and args[2].numel() > 1:
        indices = [index.to(args[0].device) % size for index, size in _indexed_axes(args[0], args[1])]
        places = torch.stack(torch.broadcast_tensors(*indices)).flatten(1) if indices and indices[0].ndim else None
        return places is not None and places.numel() > 0 and places.unique(dim=1).shape != places.shape
    if name in ("searchsorted", "bucketize") and kwargs.get("sorter") is None:
        return bool((args[name == "bucketize"].diff() < 0).any())
    return False


def _check_arithmetic(name: str, args: tuple[Any, ...], result: Any) -> None:
    """Devices differ in what these give, and the package might go on to use that as an index."""
    if not isinstance(result, torch.Tensor) or result.is_floating_point() or result.is_complex():
        return
    source = args[name == "copy"] if name in ("_to_copy", "copy") and result.dtype != torch.bool else None
    if isinstance(source, torch.Tensor) and source.is_floating_point():
        info, source = torch.iinfo(result.dtype), source.double()
        if not ((source > info.min - 1.0) & (source < info.max + 1.0)).all():
            raise Stopped(f"a float does not fit {result.dtype}")
    if name in _DIVIDING and isinstance(args[1], torch.Tensor) and not args[1].all():
        raise Stopped("an integer is divided by 0")


def plain_attention(op: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The fused forms take only some dtypes and strides."""
    given = dict(zip((argument.name for argument in schema_of(op).arguments), args)) | kwargs
    query, key, value = args[:3]
    mask = given.get("attn_bias", given.get("attn_mask"))
    options = {"is_causal": given.get("is_causal", False), "scale": given.get("scale")}
    grouped = query.shape[-3] != key.shape[-3]
    found = torch.ops.aten._scaled_dot_product_attention_math(query, key, value, mask, enable_gqa=grouped, **options)
    return found[0]


def _without_cudnn(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """cuDNN would take half a second to compile its attention for these sizes. Only a backward pass needs the rest."""
    query, key, value = args[:3]
    found = plain_attention(op, *args, **kwargs)
    out = torch.empty_like(query).copy_(found) if value.shape[-1] == query.shape[-1] else found
    rest = [query.new_empty(0) for _ in schema_of(op).returns]
    return out, *rest[1:4], query.shape[2], key.shape[2], *rest[6:]


@dataclasses.dataclass
class Screen(Executor):
    """`unspecified` comes to say why the call's result is open, if it is."""

    rehearsals: Rehearsals = dataclasses.field(default_factory=Rehearsals)
    ops_left: float = math.inf
    # Whether the sizes are not the example's, and whether they are inside a declared range.
    resized: bool = True
    promised: bool = False
    # Offsets or lengths describe longer parts than the example's, and a kernel may have been told a limit.
    stretched: bool = False
    # Some indices are equal, unlike the example's.
    repeated: bool = False
    # False while the values are known to be valid.
    suspicious: bool = True
    # What fills a new float tensor, so that an element which nothing writes shows.
    blank: float = math.nan
    unspecified: str = ""

    def _count(self) -> None:
        self.ops_left -= 1
        if self.ops_left < 0:
            raise Stopped("it takes many more steps than the example")

    def apply(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._count()
        name = name_of(op)
        if self.suspicious and not op.is_view:
            self._check(op, name, args, kwargs)
        if self.resized and name == "_scaled_dot_product_cudnn_attention" and not any(args[4:6]):
            return _without_cudnn(op, args, kwargs)
        result = super().apply(op, args, kwargs)
        if name in _ALLOCATING and tensors_in(result) and not result.is_meta:
            memory = kernels.whole(result)
            memory.fill_(self.blank) if memory.is_floating_point() else memory.view(torch.uint8).fill_(
                self._byte(result)
            )
        if self.suspicious:
            _check_arithmetic(name, args, result)
        return result

    def _byte(self, tensor: torch.Tensor) -> int:
        """An integer that nothing writes is 0 in one run, and in another one that no index can be."""
        if math.isnan(self.blank) or not self.suspicious:
            return 0
        return 1 if tensor.dtype == torch.bool else 0x3F

    def _check(self, op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        on_gpu = not all(t.is_cpu for t in tensors_in(args))
        if not _check_indices(name, args) and on_gpu and torch.Tag.pointwise not in op.tags:
            tensors = tensors_in([args, list(kwargs.values())])
            if name in _ASSERTING or any(t.dtype in _INDEX_TYPES for t in tensors):
                if op.namespace != "aten" or sum(t.nbytes for t in tensors) > _STEP_BYTES:
                    raise Stopped(f"the arguments of {name} cannot be checked on the CPU")
                copies = pytree.tree_map_only(torch.Tensor, lambda t: t.to("cpu", copy=True), (args, kwargs))
                op(*copies[0], **copies[1] | ({"device": "cpu"} if "device" in kwargs else {}))
        if _is_unspecified(name, args, kwargs):
            self.unspecified = f"PyTorch does not define {name} for them"

    def choose(
        self, launcher: EagerLauncher, tuner: Any, key: Any, configs: list[Any], calls: Callable[[Any], Any]
    ) -> Any:
        """Measures nothing, and leaves the examples' winners as they are."""
        winners = launcher.winners.get(tuner, {})
        known = [config for config in (winners.get(key), *winners.values()) if config and config in configs]
        return known[0] if known else next((c for c in configs if launcher.fits(calls(c))), configs[0])

    def launch(self, launcher: EagerLauncher, call: KernelCall) -> None:
        self._count()
        if self.suspicious:
            self.check_loops(call)
            if self.stretched and not kernels.is_ours(call) and is_steered(specialize(call)):
                self.unspecified = f"kernel {call.name} may not take parts as long as these"
            if self.repeated and not kernels.is_ours(call, "ingot._compiler.kernels.") and scatters(specialize(call)):
                self.unspecified = f"kernel {call.name} may store twice to one place"
            if not launcher.target.is_cpu:
                self.check_bounds(call)
        launcher.launch(call)

    def check_loops(self, call: KernelCall) -> None:
        if not kernels.is_ours(call) and kernels.has_while_loop(call) and is_steered(specialize(call)):
            raise Stopped(f"kernel {call.name} might not end on other values")

    def check_bounds(self, call: KernelCall) -> None:
        steered, rehearsals = is_steered(specialize(call)), self.rehearsals
        if not steered and (not self.resized or kernels.is_ours(call) or signature(call) in rehearsals.passed):
            return
        if rehearsals.can_take(call):
            try:
                rehearsals.run(call)
            except DeviceError as error:
                raise Stopped(str(error)) from error
            except Exception:
                # The kernel has no CPU form.
                pass
            else:
                rehearsals.passed.add(signature(call))
                return
        if steered or not self.promised:
            raise Stopped(f"the accesses of kernel {call.name} cannot be checked on the CPU device")
