"""Lowering, exporting and loading. Only loading works without PyTorch and Triton."""
