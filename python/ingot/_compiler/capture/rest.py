"""What a list holds in place of the tensors that a loop of the plan collects."""

from __future__ import annotations

from typing import Any

import torch


class Rest:
    """Stands in a list for the tensors of all turns but the first, which `tensor` has along its first axis."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        (items, *dims), options = args, dict(kwargs or {})
        dim = dims[0] if dims else options.pop("dim", options.pop("axis", 0))

        def part(item: Any) -> torch.Tensor:
            if not isinstance(item, Rest):
                return item.unsqueeze(dim) if function is torch.stack else item
            if function is torch.stack:
                return item.tensor.movedim(0, dim)
            axis = range(item.tensor.ndim - 1)[dim]
            return item.tensor.movedim(0, axis).flatten(axis, axis + 1)

        return torch.cat(list(map(part, items)), dim, **options).contiguous()
