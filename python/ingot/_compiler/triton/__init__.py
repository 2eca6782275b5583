"""Triton launches as data: intercepting, specialising, compiling and running them."""

from ingot._torch import parsing

parsing.take_turns()
