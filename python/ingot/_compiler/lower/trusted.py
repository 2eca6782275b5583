"""Which decomposition an op has, if the table lacks it.

Some of PyTorch's differ from eager, so only those that are named here are used. The OpInfo sweep checks them on edge
values, and the tests check those that it does not reach.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ingot._compiler.lower import foreach
from ingot._compiler.overloads import functional
from ingot._torch.decompositions import decomposition_table

aten = torch.ops.aten
_ELEMENTWISE = """
    addcdiv addcmul celu deg2rad elu glu hardsigmoid hardswish heaviside isneginf isposinf leaky_relu lerp
    log_sigmoid_forward logaddexp2 logit mish mvlgamma nan_to_num _prelu_kernel rad2deg sinc softplus softshrink
    special_entr special_log_ndtr special_xlog1py threshold xlogy
"""
_MOVEMENT = """
    block_diag channel_shuffle _chunk_cat col2im diag_embed diagonal_scatter eye im2col logspace pixel_shuffle
    pixel_unshuffle rot90 tril_indices triu_indices _unsafe_masked_index _unsafe_masked_index_put_accumulate
    affine_grid_generator upsample_bicubic2d upsample_bilinear2d
"""
_SUMS = """
    addmv addr aminmax count_nonzero dist dot _euclidean_dist linalg_cross mv nansum norm renorm std_mean trace vdot
"""
_NORMS = """
    _batch_norm_with_update_functional cudnn_batch_norm native_batch_norm
    _native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training native_group_norm
"""
_LOSSES = """
    binary_cross_entropy_with_logits huber_loss mse_loss smooth_l1_loss soft_margin_loss
"""
_RANDOM = "cauchy log_normal"
_GRADIENTS = """
    batch_norm binary_cross_entropy cudnn_batch_norm diagonal elu embedding_dense _fused_rms_norm gelu glu hardsigmoid
    hardswish hardtanh huber_loss leaky_relu log_sigmoid logit mse_loss native_batch_norm native_dropout
    native_group_norm native_layer_norm _prelu_kernel reflection_pad1d reflection_pad2d reflection_pad3d
    rrelu_with_noise sigmoid silu smooth_l1_loss softplus tanh threshold unfold mish miopen_batch_norm
"""
TRUSTED = frozenset(
    (
        *" ".join((_ELEMENTWISE, _MOVEMENT, _SUMS, _NORMS, _LOSSES, _RANDOM)).split(),
        *(f"{name}_backward" for name in _GRADIENTS.split()),
        "_log_softmax_backward_data",
    )
)


def _copy_of_view(name: str) -> Callable[..., Any]:
    view = getattr(aten, name.removesuffix("_copy"))

    def copy(*args: Any, **kwargs: Any) -> Any:
        found = view(*args, **kwargs)
        return found.clone() if isinstance(found, torch.Tensor) else [part.clone() for part in found]

    return copy


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    name = op.overloadpacket.__name__
    if op.namespace != "aten":
        return None
    if foreach.is_foreach(op):
        return foreach.decomposition(op) if functional(op) is op else None
    if torch.Tag.view_copy in op.tags and functional(op) is op:
        return _copy_of_view(name)
    return decomposition_table.get(op) if name.removesuffix("_") in TRUSTED else None
