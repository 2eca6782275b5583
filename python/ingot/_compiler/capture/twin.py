"""A copy of a model that export may change."""

import copy
from typing import TypeVar

import torch

_Module = TypeVar("_Module", bound=torch.nn.Module)


def twin(model: _Module) -> _Module:
    """It shares the model's parameters and buffers, so it takes no memory; replace them, and never write them."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
