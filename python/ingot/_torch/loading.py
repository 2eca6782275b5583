"""The little that a loaded package needs of PyTorch's private names. It works on any release."""

from __future__ import annotations

from typing import Any

import torch

increment_version = torch._C._increment_version
parse_schema = torch._C.parse_schema


def schema_of(op: Any) -> Any:
    return op._schema


def allocator(device_type: str) -> Any:
    """Inductor's `empty_strided`, if there is one. It skips the dispatcher, which is most of the cost of `torch.empty`.

    Unlike DLPack's, its tensors are ordinary ones, which can be resized and for which `record_stream` works.
    """
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device_type}", None)
