"""Triton forms of the ops that Inductor leaves to libtorch. Importing a family adds its forms to `table.FORMS`."""

from ingot.kernels import (
    attention,
    convolution,
    counting,
    embedding_bag,
    pooling,
    products,
    quantized,
    sampling,
    scans,
    scatter,
    segments,
    selection,
    sorting,
    special,
)

__all__ = [
    "attention",
    "convolution",
    "counting",
    "embedding_bag",
    "pooling",
    "products",
    "quantized",
    "sampling",
    "scans",
    "scatter",
    "segments",
    "selection",
    "sorting",
    "special",
]
