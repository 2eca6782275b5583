"""Triton launches as data: intercepting, specialising, compiling and running them."""

from ingot import _parsing

_parsing.take_turns()
