"""Collectives that take a pre-multiplied sum, eagerly, under `torch.compile` and in a package."""

from ingot import _needs_torch  # noqa: F401
from ingot.dist.reductions import all_reduce, premul_sum, reduce, reduce_scatter

__all__ = ["all_reduce", "premul_sum", "reduce", "reduce_scatter"]
