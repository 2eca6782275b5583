"""Matmuls, norms and distances that are a few plain ops."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ingot._compiler.kernels.registry import decomposes
from ingot._compiler.kernels.sizes import dense, require

aten = torch.ops.aten


@decomposes(aten.addbmm.default, in_place=aten.addbmm_.default)
def addbmm(x: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    (batch, m, k), n = batch1.shape, batch2.shape[2]
    left, right = dense(batch1.transpose(0, 1)).view(m, batch * k), dense(batch2).view(batch * k, n)
    return torch.addmm(x, left, right, beta=beta, alpha=alpha)


@decomposes(aten._addmm_activation.default)
def addmm_activation(
    x: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1, use_gelu: bool = False
) -> Tensor:
    out = torch.addmm(x, mat1, mat2, beta=beta, alpha=alpha)
    return torch.nn.functional.gelu(out, approximate="tanh") if use_gelu else out.relu()


@decomposes(aten._weight_int8pack_mm.default)
def weight_int8pack_mm(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    require(weight.dtype == torch.int8, f"_weight_int8pack_mm: expected an int8 weight, got {weight.dtype}")
    return x @ (weight.float() * scales.float()[:, None]).to(x.dtype).T


@decomposes(aten._trilinear.default)
def trilinear(
    i1: Tensor, i2: Tensor, i3: Tensor, expand1: Sequence[int], expand2: Sequence[int], expand3: Sequence[int],
    sumdim: Sequence[int], unroll_dim: int = 1,
) -> Tensor:  # fmt: skip
    rank = i1.dim() + len(expand1)
    others = [
        [axis for axis in range(rank) if axis not in {a % rank for a in axes}]
        for axes in (expand1, expand2, expand3, sumdim)
    ]
    return dense(torch.einsum(i1, others[0], i2, others[1], i3, others[2], others[3]))


@decomposes(aten.linalg_vector_norm.default)
def vector_norm(x: Tensor, ord: float = 2, dim: Sequence[int] | None = None, *args: Any, **kwargs: Any) -> Any:
    """Tracing fails to drop an axis of size 1 that is counted from the end."""
    if x.dim() == 0 or all(axis >= 0 for axis in dim or ()):
        return NotImplemented
    axes = [axis + x.dim() if -x.dim() <= axis < 0 else axis for axis in dim or ()]
    require(min(axes) >= 0, f"vector_norm: expected axes of a tensor of rank {x.dim()}, got {dim}")
    return aten.linalg_vector_norm.default(x, ord, axes, *args, **kwargs)


def _norm(difference: Tensor, p: float) -> Tensor:
    if p == math.inf:
        # The zero gives a maximum to vectors of no elements.
        return torch.constant_pad_nd(difference.abs(), [0, 1]).amax(-1)
    return torch.linalg.vector_norm(difference, p, -1)


@decomposes(aten._cdist_forward.default)
def cdist(x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Tensor:
    difference = x1[..., :, None, :] - x2[..., None, :, :]
    # Eager's maximum passes over NaN.
    return dense(_norm(difference.masked_fill(difference.isnan(), 0) if p == math.inf else difference, p))


@decomposes(aten._pdist_forward.default)
def pdist(x: Tensor, p: float = 2.0) -> Tensor:
    rows = x.shape[0]
    pair = torch.arange(rows * (rows - 1) // 2, device=x.device)
    # Counted from the end, the pairs of each row follow the triangular numbers.
    back = pair.shape[0] - 1 - pair
    later = (((8 * back + 1).double().sqrt() - 1) / 2).long()
    return _norm(x[rows - 2 - later] - x[rows - 1 - back + later * (later + 1) // 2], p)
