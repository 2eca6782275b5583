"""What a chain computes, as callers describe it and as its passes see it."""

from typing import Any, NamedTuple

from torch import Tensor

from ingot.nn.fp8 import Region, Scaling
from ingot.nn.kernels.curves import Activation


class Norm(NamedTuple):
    """LayerNorm, or RMSNorm where there is no bias."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    zero_centered_gamma: bool


class Matmul(NamedTuple):
    """A linear layer and its activation. Several weights give as many results, which must end the chain.

    `biases` is empty or has one for each weight. `scaling` is None unless the matmul runs in FP8.
    """

    weights: tuple[Tensor, ...]
    biases: tuple[Tensor, ...]
    activation: Activation | None
    scaling: Scaling | None


class Stage(NamedTuple):
    """A matmul without its parameters, which autograd must be handed one by one. The states are None outside FP8."""

    widths: tuple[int, ...]
    biased: bool
    activation: Activation | None
    forward_state: Any
    backward_state: Any
    to_input: bool
    to_weights: bool
    to_biases: bool


class Plan(NamedTuple):
    eps: float
    zero_centered_gamma: bool
    stages: tuple[Stage, ...]
    region: Region | None
    give_stream: bool
    give_normed: bool


def parameters_by_stage(stages: tuple[Stage, ...], flat: tuple[Tensor, ...]) -> list[tuple[list[Tensor], list[Tensor]]]:
    """Each stage's weights and biases."""
    found, start = [], 0
    for stage in stages:
        middle = start + len(stage.widths)
        end = middle + len(stage.widths) * stage.biased
        found.append((list(flat[start:middle]), list(flat[middle:end])))
        start = end
    return found
