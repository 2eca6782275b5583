"""Makes other calls from a sample: on views, on edge values, and of its gradient."""

import dataclasses
import math

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree

_FINITE = (0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, 2.5, 3.0, -3.0, 0.1, 41.0, -100.0)
_INTEGERS = (0, 1, -1, 2, -2, 3, -7, 41, 63, 64, 2**31, -(2**31) - 1, 2**53 + 1, 2**63 - 1, 1 - 2**63)
# Eager reads outside its tensors unless their random samples are in [0, 1).
_KEEP_THEIR_VALUES = ("nn.functional.fractional_max_pool2d", "nn.functional.fractional_max_pool3d")
# C++ does not define these casts of a NaN or an infinity.
_CASTS = ("byte", "char", "short", "int", "long")
# Eager sorts by `<`, which is no order on NaNs.
_NO_NAN = (*_CASTS, "mode", "unique")
# Eager's GELU of infinity depends on the strides, and its running mean on where the infinity stands.
_NO_INFINITY = (*_CASTS, "nn.functional.gelu", "native_layer_norm", "native_group_norm", "var_mean", "std_mean")
# What a grid that is not finite samples depends on the device.
_FINITE_GRID = ("grid_sampler_2d", "grid_sampler_3d", "nn.functional.grid_sample")


def strided(sample):
    """Each input is transposed, and the op gets every other element of it, from the second."""

    def spaced(tensor):
        pairs = torch.stack([torch.zeros_like(tensor), tensor], -1)
        order = [*reversed(range(tensor.ndim)), -1]
        return pairs.permute(order).contiguous().permute(order)

    return [sample.mapped(spaced, prepare=lambda pairs: pairs[..., 1])]


def is_elementwise(op):
    return isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo)


def _not_finite(op):
    return (*([] if op.name in _NO_NAN else [math.nan]), *([] if op.name in _NO_INFINITY else [math.inf, -math.inf]))


def _grids(sample):
    """Each edge value against each other, and again with no 0 in the second tensor, by which eager may not divide."""
    like = sample.tensors[0]
    floats = (*_FINITE, *_not_finite(sample.op))
    edges = like.new_tensor(floats if like.is_floating_point() else _INTEGERS)
    for second in (edges, edges[edges != 0])[: 1 if like.is_floating_point() else len(sample.tensors)]:
        grid = iter(torch.meshgrid(edges, second, indexing="ij") if len(sample.tensors) > 1 else [edges])
        yield sample.mapped(lambda tensor, grid=grid: next(grid).clone())


def _sprinkled(tensor, values, share):
    if not tensor.is_floating_point():
        return tensor
    chosen = tensor.new_tensor(values)[torch.randint(len(values), tensor.shape)]
    return torch.where(torch.rand(tensor.shape, device=tensor.device) < share, chosen, tensor)


def edges(sample):
    """Ties, zeros and exact multiples; and a few NaNs and infinities, since many would hide each other in a sum."""
    if sample.op.name in _KEEP_THEIR_VALUES:
        return []
    if is_elementwise(sample.op) and len(sample.tensors) <= 2:
        return list(_grids(sample))
    if not sample.tensors[0].is_floating_point():
        return []
    spared = sample.tensors[1] if sample.op.name in _FINITE_GRID else None
    finite = sample.mapped(lambda t: _sprinkled(t, _FINITE, 0.8))
    wild = sample.mapped(lambda t: t if t is spared else _sprinkled(t, _not_finite(sample.op), 0.1))
    return [finite, wild]


def gradient(sample):
    """The ops of the forward and the backward pass as one graph, which also takes a gradient for each result."""

    def results(tensors):
        tensors = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]
        found = pytree.tree_leaves(sample([t.clone() for t in tensors]))
        return [t for t in tensors if t.requires_grad], [t for t in found if getattr(t, "requires_grad", False)]

    def gradients(tensors, weights):
        inputs, outputs = results(tensors)
        return [g for g in torch.autograd.grad(outputs, inputs, weights, allow_unused=True) if g is not None]

    try:
        with torch.enable_grad():
            weights = [torch.randn_like(result) for result in results(sample.fresh())[1]]
            graph = make_fx(gradients)(sample.fresh(), weights)
    except (AssertionError, RuntimeError, ValueError, TypeError):
        return []
    leaves, tree = pytree.tree_flatten(((sample.fresh(), weights), {}))
    return [dataclasses.replace(sample, leaves=leaves, tree=tree, function=graph)]
