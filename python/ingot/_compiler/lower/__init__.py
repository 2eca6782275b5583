"""From a tape to the IR. Importing a family of ops adds it to `table.TABLE`."""

from ingot._compiler.lower import (
    activations,
    arithmetic,
    attention,
    convolution,
    creation,
    indexing,
    matmul,
    movement,
    norms,
    pooling,
    random,
    reductions,
)

__all__ = [
    "activations",
    "arithmetic",
    "attention",
    "convolution",
    "creation",
    "indexing",
    "matmul",
    "movement",
    "norms",
    "pooling",
    "random",
    "reductions",
]
