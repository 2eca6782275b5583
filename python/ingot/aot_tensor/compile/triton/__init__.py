"""Options for compiling Triton kernels."""
