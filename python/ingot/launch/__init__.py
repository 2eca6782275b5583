"""Triton launches as data: intercepting, specialising, compiling and running them."""

from ingot import _needs_torch, _parsing  # noqa: F401

_parsing.take_turns()
