"""Symbolic sizes: their expressions, their ranges, and what tracing assumed about them."""
