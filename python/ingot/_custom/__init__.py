"""`ingot.op`: any function as one op of PyTorch's compiler."""
