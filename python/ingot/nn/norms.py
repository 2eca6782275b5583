"""LayerNorm and RMSNorm."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ingot.nn import chain
from ingot.nn.arguments import Device, autocast, check_device, check_float, one_of, placement, refuse
from ingot.nn.base import Layer
from ingot.nn.kernels.norm import MAX_WIDTH, norm


def norm_parameters(owner: str, normalization: str, shape: tuple[int, ...], where: Any) -> tuple[Any, Any]:
    """The weight and the bias, which is None for RMSNorm."""
    one_of(owner, "normalization", normalization, ("LayerNorm", "RMSNorm"))
    if not shape or not 0 < math.prod(shape) <= MAX_WIDTH:
        raise ValueError(f"{owner}: expected to normalize 1 to {MAX_WIDTH} elements, got shape {list(shape)}")
    weight = torch.nn.Parameter(torch.empty(shape, **where))
    return weight, torch.nn.Parameter(torch.empty_like(weight)) if normalization == "LayerNorm" else None


def reset_norm(weight: Tensor, bias: Tensor | None, zero_centered_gamma: bool) -> None:
    torch.nn.init.constant_(weight, 0.0 if zero_centered_gamma else 1.0)
    if bias is not None:
        torch.nn.init.zeros_(bias)


class Normalization(Layer):
    weight: torch.nn.Parameter
    bias: torch.nn.Parameter | None
    _kind: str

    def __init__(
        self, normalized_shape: int | Iterable[int] | None = None, eps: float = 1e-5, *,
        params_dtype: torch.dtype | None = None, zero_centered_gamma: bool = False, device: Device = None,
        dtype: torch.dtype | None = None, hidden_size: int | None = None, **unsupported: Any,
    ) -> None:  # fmt: skip
        super().__init__()
        refuse(self._kind, unsupported, {"sequence_parallel": False, "sm_margin": 0})
        shape = hidden_size if normalized_shape is None else normalized_shape
        if shape is None or (normalized_shape is not None and hidden_size is not None):
            raise TypeError(f"{self._kind} takes exactly one of normalized_shape and its old name hidden_size")
        self.normalized_shape = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        self.eps = float(eps)
        self.zero_centered_gamma = zero_centered_gamma
        where = placement(self._kind, device, dtype, params_dtype)
        self.weight, bias = norm_parameters(self._kind, self._kind, self.normalized_shape, where)
        self.register_parameter("bias", bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_norm(self.weight, self.bias, self.zero_centered_gamma)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"

    def _norm(self) -> chain.Norm:
        if self.weight.dim() == 1:
            return chain.Norm(self.weight, self.bias, self.eps, self.zero_centered_gamma)
        bias = None if self.bias is None else self.bias.flatten()
        return chain.Norm(self.weight.flatten(), bias, self.eps, self.zero_centered_gamma)

    def forward(self, inp: Tensor) -> Tensor:
        x, axes = autocast(inp), self.weight.dim()
        check_float(self._kind, "an input", x)
        check_device(self._kind, "the weight", self.weight, x)
        if x.shape[-axes:] != self.weight.shape:
            expected = list(self.weight.shape)
            raise ValueError(f"{self._kind}: expected an input whose shape ends in {expected}, got {list(x.shape)}")
        return norm(x, *self._norm())[0] if axes == 1 else norm(x.flatten(-axes), *self._norm())[0].view(x.shape)


class LayerNorm(Normalization):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`. `zero_centered_gamma` multiplies by `1 + weight`."""

    _kind = "LayerNorm"


class RMSNorm(Normalization):
    """`x / sqrt(mean(x ** 2) + eps) * weight`. `zero_centered_gamma` multiplies by `1 + weight`."""

    _kind = "RMSNorm"
