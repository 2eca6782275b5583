"""Triton source that generated kernels call, or that calls generated functions."""
