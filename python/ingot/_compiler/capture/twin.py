"""A copy of a model that export may change."""

import copy
from typing import Any, TypeVar

import torch

_Module = TypeVar("_Module", bound=torch.nn.Module)


def twin(model: _Module, copies: dict[int, Any] | None = None) -> _Module:
    """It shares the model's parameters and buffers, so it takes no memory; replace them, and never write them.

    `copies` is the memo of `copy.deepcopy`, for several modules that have parts in common.
    """
    copies = {} if copies is None else copies
    copies.update({id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
    return copy.deepcopy(model, copies)
