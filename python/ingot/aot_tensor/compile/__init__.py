"""Options for compiling kernels."""
