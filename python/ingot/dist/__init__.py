"""Collectives that take a pre-multiplied sum, eagerly, under `torch.compile` and in a package."""

from ingot.dist.reductions import all_reduce, premul_sum, reduce, reduce_scatter

__all__ = ["all_reduce", "premul_sum", "reduce", "reduce_scatter"]
