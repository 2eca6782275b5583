"""Annotations for the parameters of kernels. Triton gives them no meaning: it types a parameter by its argument."""

import triton.language as tl

Ptr = tl.tensor
Int = tl.tensor
Float = tl.tensor
Tile = tl.tensor
