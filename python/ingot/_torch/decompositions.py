"""PyTorch's own Python forms of its ops."""

from torch._decomp import decomposition_table
from torch._decomp.decompositions import lstm_impl
from torch._higher_order_ops.flex_attention import math_attention
