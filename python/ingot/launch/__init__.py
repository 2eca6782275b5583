"""Triton launches as data: intercepting, specialising, compiling and running them."""

from ingot import _parsing, _versions

_versions.require("Ingot's compiler")
_parsing.take_turns()
