"""From a tape to the IR. Importing a family of ops adds it to `table.TABLE`."""

from ingot._compiler import kernels  # noqa: F401 (it defines the ops of ours that have rules)
from ingot._compiler.lower import (
    activations,
    arithmetic,
    attention,
    convolution,
    creation,
    functions,
    grid_sample,
    indexing,
    losses,
    matmul,
    movement,
    norms,
    pooling,
    quantized,
    random,
    reductions,
    resizing,
    searching,
)

__all__ = [
    "activations",
    "arithmetic",
    "attention",
    "convolution",
    "creation",
    "functions",
    "grid_sample",
    "indexing",
    "losses",
    "matmul",
    "movement",
    "norms",
    "pooling",
    "quantized",
    "random",
    "reductions",
    "resizing",
    "searching",
]
