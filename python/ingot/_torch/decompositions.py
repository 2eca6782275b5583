"""PyTorch's own decompositions of its ops."""

from torch._decomp import decomposition_table, get_decompositions
from torch._decomp.decompositions import lstm_impl
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._higher_order_ops.flex_attention import math_attention
