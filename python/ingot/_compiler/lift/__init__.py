"""Lifts a user's Triton launch into the IR, where the kernel's own IR proves that the results stay the same."""

from ingot._compiler.lift.launches import Lifter

__all__ = ["Lifter"]
