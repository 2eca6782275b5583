"""Guards the ops whose effect depends on how an input lies in memory, where other ops see only its values."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from ingot._base.source import user_line
from ingot._compiler.capture.recorder import Recorder
from ingot._compiler.capture.shared_at_one import Copy
from ingot._compiler.capture.tape import Layout, Storage
from ingot._torch.fake import FakeTensor
from ingot._torch.tensors import is_dense
from ingot.errors import ExportError

_NAMES = ("as_strided", "as_strided_", "as_strided_copy")
_VIEWS = {getattr(owner, name, None) for owner in (torch, torch.Tensor) for name in _NAMES}
# Each gives a view or a copy, as the strides allow.
_RESHAPES = {
    getattr(owner, name, None)
    for owner in (torch, torch.Tensor)
    for name in ("reshape", "reshape_as", "flatten", "ravel")
}
_EITHER = {*_RESHAPES, torch.Tensor.contiguous}
_PARAMETERS = ("input", "size", "stride", "storage_offset")


@dataclasses.dataclass
class InputLayouts:
    """A package sees each input densely packed at the start of its own memory, however the example lay."""

    recorder: Recorder
    examples: Sequence[Any]
    # Numbers that the model works out from the layout that it asked for fit the packed tensor too.
    asked: set[Any] = dataclasses.field(default_factory=set)

    _exact: set[int] = dataclasses.field(default_factory=set)
    # For each view or copy of an input: its storage, the result's, and how long the tape then was.
    _forks: list[tuple[Storage, Storage, int]] = dataclasses.field(default_factory=list)
    copies: list[Copy] = dataclasses.field(default_factory=list)

    def note(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        either = function in _EITHER or (function is torch.Tensor.to and "memory_format" in kwargs)
        if not (either and args and isinstance(args[0], FakeTensor) and args[0].dtype == result.dtype):
            return
        source, made, at = self.recorder.outermost(args[0]), self.recorder.outermost(result), self.recorder.position
        if isinstance(source.origin, int):
            self._forks.append((source, made, at))
        if made is not source:
            self.copies.append(Copy(source, made, (Layout.of(args[0]), Layout.of(result)), function in _RESHAPES, at))

    def exact(self) -> set[int]:
        """The inputs that must have the example's strides: with others, a write would reach other tensors."""
        last = self.recorder.last_writes
        return self._exact | {a.origin for a, b, at in self._forks if max(last.get(a, -1), last.get(b, -1)) >= at}

    def check(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if function in (torch.Tensor.stride, torch.Tensor.storage_offset):
            self.asked.add(function)
        elif function in _VIEWS:
            given = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
            self._check(*(given.get(name) for name in _PARAMETERS))

    def _check(self, tensor: Any, sizes: Any, strides: Any, offset: Any) -> None:
        storage = self.recorder.storage(tensor)
        if isinstance(storage.origin, int):
            example = self.examples[storage.origin]
            shifted = offset is not None and example.storage_offset() and torch.Tensor.storage_offset not in self.asked
            gapped = not is_dense(example)
            self._exact |= set() if torch.Tensor.stride in self.asked else {storage.origin}
            if shifted or (gapped and torch.Tensor.stride not in self.asked):
                raise ExportError(
                    f"{user_line()}: as_strided depends on where an input lies in a larger tensor, which a package "
                    "cannot see; pass the larger tensor, and take the view inside the model"
                )
        last = tensor.storage_offset() if offset is None else offset
        empty: Any = False
        for pair in zip(sizes, strides, strict=True):
            size, stride = (number.item() if isinstance(number, torch.Tensor) else number for number in pair)
            last, empty = last + (size - 1) * stride, empty | (size == 0)
        inside = last * tensor.element_size() < storage.elements * storage.owner.layout.dtype.itemsize
        torch._check(empty | inside, lambda: "as_strided: the view reaches past the end of the tensor's memory")
