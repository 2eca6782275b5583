"""`ingot.op`: any function as one op of PyTorch's compiler. A bare Triton launch is one op too."""
