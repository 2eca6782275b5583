"""Triton forms of the ops that Inductor leaves to libtorch. Importing a family adds its forms to `table.FORMS`."""

from ingot.kernels import attention, convolution, embedding_bag

__all__ = ["attention", "convolution", "embedding_bag"]
