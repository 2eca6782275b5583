"""Every private name of PyTorch's and Triton's that Ingot uses, and every patch of theirs."""
