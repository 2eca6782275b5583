"""Triton's IR: reading it, finding what a kernel touches, and translating it for the CPU device."""

from ingot._compiler.tile.control import TileProgram, translate

__all__ = ["TileProgram", "translate"]
