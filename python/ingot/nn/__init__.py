"""Transformer Engine's layers on Ingot's kernels. They run eagerly, compile without a graph break, and export."""

from ingot import _needs_torch  # noqa: F401
from ingot.nn import sharding  # noqa: F401
from ingot.nn.activations import (
    GEGLU,
    GELU,
    GLU,
    QGEGLU,
    QGELU,
    ClampedSwiGLU,
    ReGLU,
    ReLU,
    SiLU,
    SReGLU,
    SReLU,
    SwiGLU,
)
from ingot.nn.attention import DotProductAttention
from ingot.nn.fp8 import fp8_autocast
from ingot.nn.linear import LayerNormLinear, LayerNormMLP, Linear
from ingot.nn.moe import moe_permute, moe_unpermute
from ingot.nn.norms import LayerNorm, RMSNorm
from ingot.nn.recipe import DelayedScaling, Format
from ingot.nn.rotary import RotaryPositionEmbedding, apply_rotary_pos_emb
from ingot.nn.sequential import AddExtraInput, BasicLinear, Bias, MakeExtraOutput, Sequential
from ingot.nn.transformer import TransformerLayer

__all__ = [
    "GEGLU",
    "GELU",
    "GLU",
    "QGEGLU",
    "QGELU",
    "AddExtraInput",
    "BasicLinear",
    "Bias",
    "ClampedSwiGLU",
    "DelayedScaling",
    "DotProductAttention",
    "Format",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MakeExtraOutput",
    "RMSNorm",
    "ReGLU",
    "ReLU",
    "RotaryPositionEmbedding",
    "SReGLU",
    "SReLU",
    "Sequential",
    "SiLU",
    "SwiGLU",
    "TransformerLayer",
    "apply_rotary_pos_emb",
    "fp8_autocast",
    "moe_permute",
    "moe_unpermute",
]
