"""Triton launches as data: intercepting, specialising, compiling and running them."""
