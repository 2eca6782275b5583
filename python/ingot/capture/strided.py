"""Guards the model's own calls of `as_strided`, which see the memory around a tensor where other ops see its values."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from ingot._compat import is_dense
from ingot.capture.recorder import Recorder
from ingot.errors import ExportError
from ingot.source import user_line

_NAMES = ("as_strided", "as_strided_", "as_strided_copy")
_VIEWS = {getattr(owner, name, None) for owner in (torch, torch.Tensor) for name in _NAMES}
_PARAMETERS = ("input", "size", "stride", "storage_offset")


@dataclasses.dataclass
class StridedViews:
    """A package sees each input densely packed at the start of its own memory, however the example lay."""

    recorder: Recorder
    examples: Sequence[Any]
    # Numbers that the model works out from the layout that it asked for fit the packed tensor too.
    asked: set[Any] = dataclasses.field(default_factory=set)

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
            if shifted or (gapped and torch.Tensor.stride not in self.asked):
                raise ExportError(
                    f"{user_line()}: as_strided depends on where an input lies in a larger tensor, which a package "
                    "cannot see; pass the larger tensor, and take the view inside the model"
                )
        last = tensor.storage_offset() if offset is None else offset
        empty: Any = False
        for size, stride in zip(sizes, strides, strict=True):
            last, empty = last + (size - 1) * stride, empty | (size == 0)
        inside = last * tensor.element_size() < storage.elements * storage.owner.layout.dtype.itemsize
        torch._check(empty | inside, lambda: "as_strided: the view reaches past the end of the tensor's memory")
