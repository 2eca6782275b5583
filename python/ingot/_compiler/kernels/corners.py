"""Corners of ordinary ops, where PyTorch's compiler fails, declines or differs from eager."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ingot._compiler.kernels.sizes import flat, known
from ingot._compiler.kernels.table import form

aten = torch.ops.aten


@form(aten.var_mean.correction)
def var_mean(x: Tensor, dim: Sequence[int] | None = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    """Inductor's running mean of no elements is 0, where eager's is NaN."""
    if x.dim() == 0 or known(math.prod(x.shape[axis] for axis in dim or range(x.dim())) > 0):
        return NotImplemented
    return aten.var.correction(x, dim, correction=correction, keepdim=keepdim), aten.mean.dim(x, dim, keepdim)


@form(aten.std_mean.correction)
def std_mean(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    found = var_mean(x, *args, **kwargs)
    return found if found is NotImplemented else (found[0].sqrt(), found[1])


@form(aten.take.default)
def take(x: Tensor, index: Tensor) -> Tensor:
    """Python's indexing would read a 0-d index as a number."""
    return flat(x)[flat(index)].view(index.shape)


@form(aten.embedding.default)
def embedding(weight: Tensor, indices: Tensor, *gradient_options: Any) -> Any:
    """Inductor declines sparse gradients, which make no difference to the result."""
    return aten.embedding.default(weight, indices) if any(gradient_options[1:]) else NotImplemented


@form(aten.tensor_split.tensor_indices_or_sections)
def tensor_split(x: Tensor, where: Tensor, dim: int = 0) -> Any:
    """PyTorch wants `where` on the CPU, and every traced tensor is on the device."""
    if where.dim() == 0:
        return aten.tensor_split.sections(x, int(where.item()), dim)
    return aten.tensor_split.indices(x, [index.item() for index in where.unbind()], dim)


def _window(length: int, periodic: bool, alpha: float, beta: float, options: dict[str, Any]) -> Tensor:
    at = torch.arange(length, dtype=torch.float64, device=options.get("device"))
    steps = at.new_full((), length if periodic else length - 1)
    window = torch.where(at.new_full((), length) == 1, 1, alpha - beta * (2 * math.pi * at / steps).cos())
    return window.to(options.get("dtype") or torch.get_default_dtype())


@form(aten.hann_window.default, aten.hann_window.periodic)
def hann_window(length: int, periodic: bool = True, **options: Any) -> Tensor:
    return _window(length, periodic, 0.5, 0.5, options)


@form(aten.hamming_window.default, aten.hamming_window.periodic)
def hamming_window(length: int, periodic: bool = True, **options: Any) -> Tensor:
    return _window(length, periodic, 0.54, 0.46, options)
